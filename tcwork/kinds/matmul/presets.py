"""The playground's starting points, from a forum question about autocast and complex numbers."""

from __future__ import annotations

from collections.abc import Iterator

from tcwork.kinds.kind import Preset
from tcwork.kinds.matmul.experiment import Matmul

SMALL_COMPLEX = Matmul(m=40, n=40, k=80, dtype="complex64", autocast="fp16")
IDENTITY = Matmul(dtype="fp32", tf32=True, data="identity")
LARGE_SCORES = Matmul(data="large")
FP16_ACCUMULATOR = Matmul(accumulate="fp16")
SCALED_IN_EACH_CALL = Matmul(dtype="fp8", b_layout="col_major", scale_per="tensor", quantize="eager")
WEIGHT_ONLY = Matmul(dtype="int8", b_layout="col_major", scale_per="row", quantize="weight-only")
OUTLIERS = Matmul(dtype="int8", b_layout="col_major", data="outliers", scale_per="tensor")

PRESETS = (
    Preset("complex64 under autocast", Matmul(dtype="complex64", autocast="fp16"), "cuda-cores"),
    Preset("The same, at the forum's size", SMALL_COMPLEX, "cuda-cores"),
    Preset("FP32 with default flags", Matmul(dtype="fp32"), "cuda-cores"),
    Preset("FP32 under autocast", Matmul(dtype="fp32", autocast="fp16"), "tensor-cores"),
    Preset("FP16 with an odd K", Matmul(k=4095), "tensor-cores"),
    Preset("TF32 times the identity", IDENTITY, "tensor-cores"),
    Preset("FP16 scores that overflow", LARGE_SCORES, "tensor-cores"),
    Preset("FP16 with an FP16 accumulator", FP16_ACCUMULATOR, "tensor-cores"),
    Preset("FP8, scaled in each call", SCALED_IN_EACH_CALL, "tensor-cores"),
    Preset("INT8 weights, widened in each call", WEIGHT_ONLY, "tensor-cores"),
    Preset("INT8 with outliers", OUTLIERS, "tensor-cores"),
    Preset("Healthy FP16", Matmul(), "tensor-cores"),
)

# Each model's usual type, and its linear layers with their input and output features.
_MODELS = {
    "BERT-base": (
        "fp16",
        {"Q, K, V or output": (768, 768), "MLP up": (768, 3072), "MLP down": (3072, 768), "vocabulary": (768, 30522)},
    ),
    "GPT-2": (
        "fp16",
        {
            "QKV": (768, 2304),
            "attention output": (768, 768),
            "MLP up": (768, 3072),
            "MLP down": (3072, 768),
            "vocabulary": (768, 50257),
        },
    ),
    "Llama-3-8B": (
        "bf16",
        {
            "Q or output": (4096, 4096),
            "K or V": (4096, 1024),
            "MLP gate or up": (4096, 14336),
            "MLP down": (14336, 4096),
            "vocabulary": (4096, 128256),
        },
    ),
}
_TOKENS = {1: "1 token", 512: "512 tokens", 4096: "4096 tokens"}
REAL_LAYERS = {
    f"{model} {layer}, {title}": Matmul(dtype=dtype, b_layout="col_major", m=tokens, n=outputs, k=inputs)
    for model, (dtype, layers) in _MODELS.items()
    for layer, (inputs, outputs) in layers.items()
    for tokens, title in _TOKENS.items()
} | {f"Square, {side}": Matmul(m=side, n=side, k=side) for side in (256, 512, 1000, 1024, 2048, 4096, 8192)}


def forum_cases() -> Iterator[Matmul]:
    """What the question tries that is more than one change away from a preset."""
    yield SMALL_COMPLEX.replace(dtype="fp32", method="loop", batch=4)
    yield Matmul(dtype="bf16", m=512, n=1024, k=14336)  # in the manual
