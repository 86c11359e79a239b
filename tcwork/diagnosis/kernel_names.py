"""Reads kernel names. NVIDIA promises no grammar, so this is the weakest evidence and may answer unknown."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, Literal

from tcwork.diagnosis import name_grammar as grammar
from tcwork.model.dtypes import DTYPES
from tcwork.model.measurement import Device

Verdict = Literal["tensor-cores", "cuda-cores", "unknown"]

_CUT_OFF = ("...", "…")
_RETURN_TYPE = re.compile(r"^void |^std::enable_if<.*?>::type ")
_LENGTH = re.compile(r"(?<!L[a-z])(?<![\dST])[1-9]\d{0,2}(?=[A-Za-z_])")  # not a literal, nor a back-reference
_TOKENS = {
    r"(?<![a-z])sm(\d+)": "written for architecture sm_{0}; newer GPUs run it too",
    r"nvjet": "a cuBLASLt Tensor Core kernel",
    r"volta_|turing_|ampere_|maxwell_": "written for that generation; newer GPUs run it too",
    r"(?<![a-z0-9])[sdcz]gemm|scudnn": "the classic GEMM or convolution on CUDA cores",
    r"gemv": "a matrix times a vector, which is memory-bound",
    r"2cta|_2sm": "two SMs share one Blackwell Tensor Core instruction",
    r"triton_(?:poi|red|per)": "torch.compile's fused elementwise work or reduction",
    r"triton_tem": "torch.compile's own GEMM; its data type decides which cores it uses",
    r"gemm_fusion|triton_gemm": "XLA's own GEMM; its data type and precision decide which cores it uses",
    r"xmma": "an NVIDIA kernel family, with both Tensor Core and CUDA core members",
    r"cudnn_generated": "compiled by cuDNN at run time",
    r"fprop": "forward pass",
    r"implicit_gemm": "a convolution computed as a GEMM, without an im2col copy",
    r"(?<![a-z0-9])i8i8(?![a-z0-9])": "int8 inputs",
    r"(?<![a-z0-9])f16f16(?![a-z0-9])": "fp16 inputs",
    r"bf16bf16": "bf16 inputs",
    r"tf32f32": "fp32 values, rounded to TF32 for the multiplication",
    r"cf32cf32": "complex64 inputs",
    r"nhwckrsc": "images and filters with the channels innermost",
    r"tilesize(\d+x\d+x\d+)": "each block works on {0} (M × N × K) at a time",
    r"warpgroupsize": "wgmma, Hopper's Tensor Core instruction for four warps",
    r"wgmma": "Hopper's Tensor Core instruction for four warps",
    r"gemm_wgmma_[a-z]+_(\d+)x(\d+)_(\d)x(\d)x(\d)": "our kernel, with tiles of {0} × {1}, in clusters of {2} block(s) "
    "down, {3} across and {4} along K",
    r"swapped$": "A and B have changed places",
    r"tensor(\d+x\d+x\d+)": "the Tensor Core instruction mma.sync, of shape {0}",
    r"tensorop": "CUTLASS's word for Tensor Cores",
    r"wmma": "the warp-level Tensor Core API",
    r"[hsidc](884|1688|16816|16832|161616)gemm": "accumulator type, then the instruction's m, n and k ({0})",
    r"ffma": "fp32 multiply-adds on CUDA cores",
    r"simt": "CUTLASS's word for CUDA cores",
    r"(?<![a-z])align(\d+)": "loads {0} element(s) at a time; 16 bytes at a time is fastest",
    r"split_?[kK]": "K is divided among blocks, and a second kernel adds the partial results",
    r"convolve_common_engine|grouped_direct|(?:im|ex)plicit_convolve": "cuDNN's generic kernel on CUDA cores",
    r"nchwToNhwc|nhwcToNchw": "converts between NCHW and NHWC",
    r"AddPadding": "pads the channels to a multiple that the next kernel needs",
    r"copy_kernel": "a copy or a cast",
    r"im2col": "unfolds the image into a matrix",
}


@lru_cache(maxsize=4096)
def verdict_by_name(name: str) -> Verdict:
    whole, own = _demangled(name), _descriptive_part(name)
    if grammar.NEVER_MATRIX.search(own):
        return "cuda-cores"
    is_cut = whole.endswith(_CUT_OFF)
    if is_cut and "xmma_wgrad" in own and "_execute_" not in own:
        return "unknown"  # only the end of the name tells these from the helper that adds their parts
    if grammar.MATRIX.search(own):
        return "tensor-cores"
    if is_cut and (types := grammar.XMMA_TYPES.search(own)):
        return "tensor-cores" if types["narrow"] else "cuda-cores"
    if grammar.CUDA_CORE_GEMM.search(own):
        return "cuda-cores"
    if grammar.GEMM_WORDS.search(own) and not re.search("helper|reduce|[sS]oftmax|at::native", own):
        return "tensor-cores" if grammar.MATRIX.search(whole) else "unknown"
    is_cuda_core_work = grammar.PLAIN.search(own) or grammar.MOVES_DATA.search(own)
    return "cuda-cores" if is_cuda_core_work and not (is_cut and own == whole and "cutlass" in own) else "unknown"


def _descriptive_part(name: str) -> str:
    """The part that says what the kernel does. The types of its arguments and its library's name do not."""
    own = own_name(name)
    if grammar.WRAPPER.search(own) and "gemvx" not in own:
        return _demangled(name)
    return own.replace("fbgemm", "fb")


def is_cut_off(name: str) -> bool:
    """Whether the name ends before its parameters, which say nothing of the kernel's work."""
    if re.match(r"[^<(]*(?:<.*> ?)?\(", name.replace("(anonymous namespace)", "")):
        return False
    # A script that slices the name leaves no ellipsis.
    lacks_alignment = re.search(r"cutlass_\d\d_\w*gemm", name) and not re.search(r"_align\d", name)
    return name.endswith(_CUT_OFF) or name.count("<") > name.count(">") or bool(lacks_alignment)


@lru_cache(maxsize=4096)
def own_name(name: str) -> str:
    """The function's name with its namespaces, but no return type, template arguments or parameters."""
    text = re.sub(r"\(anonymous namespace\)::|<unnamed>::", "", _RETURN_TYPE.sub("", _demangled(name)))
    return re.split(r"[<(]", text, maxsplit=1)[0].strip().removesuffix("...").removesuffix("…")


def _demangled(name: str) -> str:
    """Demangles as far as the grammar needs: the function's name, and then every identifier of its arguments."""
    if not name.startswith("_Z"):
        return name
    text, rest, separator = "", name[2:], "::"
    while counted := _LENGTH.search(rest):
        if text and counted.start():
            separator = ", " if "<" in text else "<"
        end = counted.end() + int(counted[0])
        text += (separator if text else "") + rest[counted.end() : end]
        rest = rest[end:]
    if text and name.endswith(_CUT_OFF) and not text.endswith(_CUT_OFF):
        text += "..."
    return text or name


def moves_data(name: str) -> bool:
    """Whether it converts, pads or copies, and does no arithmetic."""
    return bool(grammar.MOVES_DATA.search(name))


def only_converts(name: str) -> bool:
    """Whether it changes a type or a layout, or copies, by its name."""
    return verdict_by_name(name) == "cuda-cores" and (moves_data(name) or bool(grammar.CONVERTS.search(own_name(name))))


def is_elementwise(name: str) -> bool:
    """Whether it is PyTorch's own elementwise or reduction kernel: eager, or from torch.compile."""
    return bool(re.search(r"^triton_(?:poi|red|per)|at::native::(?!tinygemm)", own_name(name)))


def is_transform(name: str) -> bool:
    """Whether it is an FFT or Winograd kernel. Those save arithmetic, so their rate proves nothing."""
    return bool(grammar.TRANSFORM.search(name))


def is_matrix_vector(name: str) -> bool:
    """Whether it is a matrix-vector or outer product. Both are memory-bound, whatever the type or the flags."""
    return bool(grammar.MATRIX_VECTOR.search(name))


def is_from_a_solver(name: str) -> bool:
    """Whether it is part of a factorisation or a triangular solve, which leave most arithmetic to GEMM kernels."""
    return bool(grammar.SOLVER.search(own_name(name)))


def is_from_a_library(name: str) -> bool:
    """Whether the name is a library's. Such a name is always the same kernel, unlike a user's or torch.compile's."""
    return bool(re.search(r"::|^_Z|xmma|nvjet|cudnn|cutlass|<\w|^(?:volta|turing|ampere)_|grad2d_|conv2d_c1", name))


def is_hand_written(name: str) -> bool:
    """Whether it is matrix work under a name that no library uses, so that no library's setting changes it."""
    is_a_librarys = re.search("xmma|cutlass|cudnn|cublas|triton_[tg]em|fusion|at::|_trt|__myl", name, re.IGNORECASE)
    return bool(operator_of(name)) and verdict_by_name(name) == "unknown" and not is_a_librarys


@lru_cache(maxsize=4096)
def input_type(name: str) -> str | None:
    if re.search("e2m1|e2m3|e3m2", name, re.IGNORECASE) or grammar.FOUR_BITS.search(own_name(name)):
        return None  # the name's other types are those of the scales and the output
    for dtype in DTYPES.values():
        if dtype.kernel_pattern and re.search(dtype.kernel_pattern, name):
            return dtype.name
    return None


@lru_cache(maxsize=4096)
def operator_of(name: str) -> str | None:
    """The kind of operator that the kernel computes or serves, if its name says."""
    if is_elementwise(name):
        return None  # these name the operators that were fused into them, or around them
    descriptive = _descriptive_part(name)
    if grammar.HELPERS.search(own_name(name).rpartition("::")[2]) and verdict_by_name(name) != "tensor-cores":
        return None
    return next((operator for operator, pattern in grammar.OPERATORS.items() if re.search(pattern, descriptive)), None)


def has_narrow_loads(name: str) -> bool:
    """Whether it is a Tensor Core kernel that loads fewer than 16 bytes at a time."""
    width, dtype = re.search(r"(?<![a-z])align(\d+)(?![.…\d])", name), input_type(name)
    if not width or not dtype or dtype in ("fp64", "complex64") or "cutlass" not in name:
        return False
    return verdict_by_name(name) == "tensor-cores" and int(width[1]) < DTYPES[dtype].per_load


def oldest_sm(name: str) -> int | None:
    """The SM version of the oldest GPU that could have run it."""
    if numbered := re.search(r"(?<![a-z0-9])(?:sm|cutlass_)(\d{2,3})_", name):
        return int(numbered[1])
    return next((number for prefix, number in grammar.GENERATIONS.items() if prefix in name), None)


@lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """The name without namespaces, template arguments, parameters and the tail that every sibling shares."""
    if name.startswith("Memcpy"):
        return name
    name = _demangled(name)
    if wrapped := re.search(r"Kernel2?<(cutlass_\w+)(?![\w:])", name):
        return f"{wrapped[1]}..." if name.startswith(_CUT_OFF, wrapped.end()) else wrapped[1]
    if wrapped := re.search(r"device_kernel<(?:[\w:]*enable_sm\w+<)?(?:\w+::)*(\w+)<", name):
        return wrapped[1]
    if "at::native" in name and (operation := re.search(r"\b\w*(?:copy_kernel|_kernel_cuda)|\b\w*Functor\w*", name)):
        return f"torch {operation[0].removesuffix('_cuda')}"
    bare, nested = _RETURN_TYPE.sub("", name).replace("(anonymous namespace)::", ""), 1
    while nested:
        bare, nested = re.subn(r"<[^<>]*>", "", bare)
    last = (re.split("[(<]", bare)[0].split() or [name])[-1]
    own = last.split("::")[-1]
    return re.sub(r"(_execute)?(_segment_k_o\w+?)?_kernel(__5x_\w+|0_0)$", "", last if own == "kernel" else own)


def decode(name: str) -> list[tuple[str, str]]:
    """The known tokens of a name with their meanings, left to right."""
    found = [(match, meaning) for pattern, meaning in _TOKENS.items() if (match := re.search(pattern, name))]
    found.sort(key=lambda pair: pair[0].start())
    return [(match[0], meaning.format(*match.groups())) for match, meaning in found]


def facts_from_names(names: Iterable[str]) -> dict[str, Any]:
    for name in names:
        is_math = operator_of(name) and not moves_data(name) and "gcgemm" not in name
        if is_math and (dtype := input_type(name)):
            return with_math_dtype({"dtype": "fp32" if dtype == "tf32" else dtype})
    return {}


def with_math_dtype(facts: Mapping[str, Any]) -> dict[str, Any]:
    if dtype := facts.get("dtype"):
        return {**facts, "math_dtype": DTYPES[dtype].math_dtype}
    return dict(facts)


def library_shown_by(names: Iterable[str]) -> str | None:
    """The framework that launched these kernels, if any of them is its own."""
    names = [_demangled(name).removeprefix("void ") for name in names]
    return next((library for library, own in grammar.LIBRARIES.items() if any(map(own.search, names))), None)


def likeliest_device(names: Iterable[str]) -> Device | None:
    """The oldest GPU that could have run them all, where newer ones would have picked other kernels."""
    names = list(names)
    number = max(filter(None, map(oldest_sm, names)), default=0)
    if number >= 80:
        # Kernels for sm_80 also run on GPUs that have fp8, so a type in use shows more than the prefix does.
        number = max(number, 89) if "fp8" in map(input_type, names) else number
        return Device(f"GPU (sm_{number} or later)", divmod(number, 10), 0, 0, 0)
    if any(prefix in name for name in names for prefix in ("volta_", "turing_")):
        return Device("Volta or Turing GPU", (7, 5), 0, 0, 0)
    if number < 70 and any("maxwell_" in name for name in names):
        return Device("Maxwell or Pascal GPU", (6, 0), 0, 0, 0)
    return None
