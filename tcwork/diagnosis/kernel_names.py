"""Reads kernel names. NVIDIA promises no grammar, so this is the weakest evidence and may answer unknown."""

from __future__ import annotations

import re
from typing import Literal

Verdict = Literal["tensor-cores", "cuda-cores", "unknown"]

# Tested first: helpers and plain variants carry the name of the Tensor Core kernel that they serve.
_NEVER_MATRIX = re.compile(
    r"execute_split_k_kernel|splitKreduce|ReduceSplitK|init_device_workspace|depthwise|_ffma|simt"
    r"|combine_kernel|fmha_cutlass._f32_\w*sm[57]\d|fmha_cutlass\w*sm50"
)
_MATRIX = re.compile(
    r"tensorop|TensorOp|tensor\d+x\d+x\d+|warpgroupsize|wgmma|wmma|nvjet|fmha_cutlass|flash_(fwd|bwd_dq_dk_dv)"
    r"|(?<![a-z0-9])[hsidcz](884|1688|16816|8816|16832)|cudnn_generated\w*(matMul|sdpa)"
)
_MOVES_DATA = re.compile(
    r"nchwToNhwc|nhwcToNchw|AddPadding|nhwcSlice|[tT]ensorTransform|convertTensor|copy_kernel|CatArray"
    r"|FillFunctor|im2col|[rR]eorder|transpose|Memcpy"
)
_PLAIN = re.compile(
    r"at::native|convolve|conv2d_|grad2d_|grad_\w*engine|[sdcz]gemm|gemv|gemmSN|gemmk1|dot_kernel|reduce_1Block"
    r"|fft2d|flip_filter|pointwise_mult|winograd|precompute_indices|softmax|scalePacked|bn_[fb]w|batchnorm"
    r"|elementWise|elemWise|icudnn_int8x4|scudnn|scal_kernel"
)
_TRANSFORM = re.compile(r"fft|winograd", re.IGNORECASE)

_TOKENS = {
    r"(?<![a-z])sm(\d+)": "written for architecture sm_{0}; newer cards run it too",
    r"nvjet": "a cuBLASLt Tensor Core kernel",
    r"xmma": "an NVIDIA kernel family, with both Tensor Core and plain members",
    r"cudnn_generated": "compiled by cuDNN at run time",
    r"fprop": "forward pass",
    r"implicit_gemm": "a convolution computed as a matrix product, with no unfolded copy",
    r"(?<![a-z0-9])i8i8(?![a-z0-9])": "int8 inputs",
    r"(?<![a-z0-9])f16f16(?![a-z0-9])": "fp16 inputs",
    r"bf16bf16": "bf16 inputs",
    r"tf32f32": "fp32 values, rounded to TF32 for the multiplication",
    r"cf32cf32": "complex64 inputs",
    r"nhwckrsc": "images and filters with the channels innermost",
    r"tilesize(\d+x\d+x\d+)": "each block works on {0} (M × N × K) at a time",
    r"warpgroupsize": "wgmma, Hopper's Tensor Core instruction for four warps",
    r"wgmma": "Hopper's Tensor Core instruction for four warps",
    r"tensor(\d+x\d+x\d+)": "the Tensor Core instruction mma.sync, of shape {0}",
    r"tensorop": "CUTLASS's word for Tensor Cores",
    r"wmma": "the warp-level Tensor Core API",
    r"[hsidc](884|1688|16816|16832|161616)gemm": "accumulator type, then the instruction's m, n and k ({0})",
    r"ffma": "plain fp32 multiply-adds",
    r"simt": "CUTLASS's word for plain cores",
    r"(?<![a-z])align(\d+)": "loads {0} element(s) at a time; 16 bytes at a time is fastest",
    r"split_?[kK]": "K is divided among blocks, and a second kernel adds the parts",
    r"convolve_common_engine|grouped_direct|(?:im|ex)plicit_convolve": "cuDNN's general kernel on plain cores",
    r"nchwToNhwc|nhwcToNchw": "converts between NCHW and NHWC",
    r"AddPadding": "pads the channels to a multiple that the next kernel needs",
    r"copy_kernel": "a copy or a cast",
    r"im2col": "unfolds the image into a matrix",
}


def verdict_by_name(name: str) -> Verdict:
    if _NEVER_MATRIX.search(name):
        return "cuda-cores"
    if _MATRIX.search(name):
        return "tensor-cores"
    return "cuda-cores" if _PLAIN.search(name) or moves_data(name) else "unknown"


def moves_data(name: str) -> bool:
    """Conversion, padding or copying, rather than arithmetic."""
    return bool(_MOVES_DATA.search(name))


def is_transform(name: str) -> bool:
    """FFT and Winograd do less arithmetic than the plain count, so their rate proves nothing."""
    return bool(_TRANSFORM.search(name))


def short_name(name: str) -> str:
    """Without namespaces, template arguments, parameters and the tail that every sibling shares."""
    if name.startswith("Memcpy"):
        return name
    if wrapped := re.search(r"Kernel2?<(cutlass_\w+)>", name):
        return wrapped[1]
    if "at::native" in name and (operation := re.search(r"\w*(?:copy_kernel|_kernel_cuda)|\w*Functor\w*", name)):
        return f"torch {operation[0].removesuffix('_cuda')}"
    bare, nested = name.replace("(anonymous namespace)::", ""), 1
    while nested:
        bare, nested = re.subn(r"<[^<>]*>", "", bare)
    last = (bare.split("(")[0].split() or [name])[-1]
    own = last.split("::")[-1]
    return re.sub(r"(_execute)?(_segment_k_o\w+?)?_kernel(__5x_\w+|0_0)$", "", last if own == "kernel" else own)


def decode(name: str) -> list[tuple[str, str]]:
    """The known tokens of a name with their meanings, left to right."""
    found = [(match, meaning) for pattern, meaning in _TOKENS.items() if (match := re.search(pattern, name))]
    found.sort(key=lambda pair: pair[0].start())
    return [(match[0], meaning.format(*match.groups())) for match, meaning in found]
