"""The playground's starting points."""

from tcwork.kinds.kind import Preset
from tcwork.kinds.triton.experiment import Triton

SMALL = Triton(m=256, n=256, k=128, block_m=64, block_n=64, block_k=32, num_warps=4)
WIDE = Triton(block_n=256, num_warps=4)  # which lesson 11 suggests trying
PRESETS = (
    Preset("K is a multiple of 8, but not of 16", Triton(k=4104), "tensor-cores"),
    Preset("Too few rows for wgmma", Triton(block_m=32), "tensor-cores"),
    Preset("Too few warps for wgmma", Triton(block_m=64, block_n=64, num_warps=2), "tensor-cores"),
    Preset("fp32, silently in TF32", Triton(dtype="fp32", block_k=32), "tensor-cores"),
    Preset("fp32 with ieee precision", Triton(dtype="fp32", block_k=32, precision="ieee"), "cuda-cores"),
    Preset("A cast before the dot", Triton(cast=True), "tensor-cores"),
    Preset("fp8 with a row-major B", Triton(dtype="fp8", block_k=128, b_layout="row_major"), "tensor-cores"),
    Preset("Blocks that spill", Triton(block_m=256, block_n=256, block_k=32, num_warps=4), "tensor-cores"),
    Preset("Too much shared memory", Triton(block_k=128, num_stages=4), "refused"),
    Preset("Too small to compile", Triton(block_k=8), "refused"),
    Preset("Healthy: fp16", Triton(), "tensor-cores"),
)
