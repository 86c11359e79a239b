"""A matmul through PyTorch: its fields and presets."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

from tcwork.kinds.kind import Preset
from tcwork.kinds.plan import grid, single_changes
from tcwork.model.dtypes import DTYPES, dtype_options
from tcwork.model.errors import BadInput
from tcwork.model.experiment import Experiment, experiment_class, round_up
from tcwork.model.fields import MATRIX_LAYOUTS, Grid, choice, dtype_choice, flag, size
from tcwork.model.memory import checked_memory, in_a_block

LARGE = 64  # the standard deviation of large inputs: attention's activations reach this
OUTLIER, ROWS_PER_OUTLIER = 100, 64  # among values whose standard deviation is 1
OWN_KERNEL = "weight-only-fused"
TILE = 16  # the tokens and the outputs that a block of that kernel takes, and the multiple that it needs of K
_SIZES = (1, 8, 40, 80, 256, 1000, 1024, 2048, 4088, 4092, 4094, 4095, 4096)
_FLOATS = ("fp64", "fp32", "fp16", "bf16")


def _is_plain_and_real(matmul: Matmul) -> bool:
    return matmul.method == "plain" and matmul.dtype not in ("complex64", "complex32")


def _is_plain_float(matmul: Matmul) -> bool:
    return matmul.method == "plain" and matmul.dtype in _FLOATS


def _takes_bias(matmul: Matmul) -> bool:
    return _is_plain_float(matmul) and matmul.batch == 1 and matmul.data in ("random", "converted")


def _multiplies_fp16(matmul: Matmul) -> bool:
    is_cast = matmul.autocast == "fp16" and matmul.dtype in ("fp32", "fp16", "bf16")
    return matmul.method == "plain" and (is_cast or (matmul.dtype, matmul.autocast) == ("fp16", "off"))


def _takes_scales(matmul: Matmul) -> bool:
    return matmul.method == "plain" and matmul.dtype in ("fp8", "int8")


def _is_scaled(matmul: Matmul) -> bool:
    return _takes_scales(matmul) and matmul.scale_per != "none"


def _scales_a_to_fp8(matmul: Matmul) -> bool:
    return _is_scaled(matmul) and matmul.dtype == "fp8" and matmul.quantize != "weight-only"


@experiment_class
class Matmul(Experiment):
    """A (m × k) times B (k × n), `batch` times."""

    kind: ClassVar[str] = "matmul"
    shape_fields: ClassVar[tuple[str, ...]] = ("m", "n", "k", "batch")

    dtype: str = dtype_choice(
        "fp16", "The type in which A and B are stored", *_FLOATS, "fp8", "int8", "complex64", "complex32"
    )
    autocast: str = choice(
        "off",
        "Autocast",
        "Run the call under torch.autocast, with this target type",
        {"off": "false no none 0", "fp16": DTYPES["fp16"].spellings + " true yes on 1", **dtype_options("bf16")},
    )
    method: str = choice(
        "plain",
        "Call",
        "plain: a @ b. out: with out=. loop: one call for each matrix of the batch. "
        "real-fp16: a complex matmul as one real fp16 matmul. sparse: B is pruned to 2:4 sparsity",
        {"plain": "matmul mm bmm batched", "out": "out=", "loop": "separate", "real-fp16": "real", "sparse": "2:4"},
    )
    a_layout: str = choice(
        "row_major",
        "A layout",
        "The gradient of a weight has a col_major A",
        MATRIX_LAYOUTS,
        when=_is_plain_float,
        grid=Grid.KEEP,
    )
    b_layout: str = choice(
        "row_major",
        "B layout",
        "nn.Linear's weight is a col_major B",
        MATRIX_LAYOUTS,
        when=lambda matmul: matmul.method != "sparse",
    )
    data: str = choice(
        "random",
        "Values",
        "random: drawn in the data type. converted: drawn in fp32, so that the error includes "
        "the conversion. identity: B is the identity. large: attention scores, scaled by 1/√K. "
        f"outliers: one value in every {ROWS_PER_OUTLIER}th row of A is {OUTLIER}",
        {"random": "randn", "converted": "from_fp32", "identity": "eye", "large": "big", "outliers": "outlier"},
        when=_is_plain_and_real,
    )
    scale: str = choice(
        "after",
        "Scale",
        "Apply 1/√K to the output, or to A before the matmul",
        {"after": "last", "before": "first"},
        when=lambda matmul: _is_plain_and_real(matmul) and matmul.data == "large",
    )
    scale_per: str = choice(
        "none",
        "Scale per",
        "Draw A and B in bf16, and scale them to 8 bits with one scale for each tensor, or for each token and output",
        {"none": "off", "tensor": "per_tensor tensorwise", "row": "per_row rowwise token channel"},
        when=_takes_scales,
        grid=Grid.KEEP,
    )
    quantize: str = choice(
        "once",
        "Quantize A",
        "once: before the call. eager: in each call. fused: in each call, under torch.compile. "
        "weight-only: never; B is widened to bf16 in each call. "
        "weight-only-fused: never; our own kernel widens an int8 B in registers",
        {"once": "ready", "eager": "dynamic", "fused": "compile compiled", "weight-only": "w8a16", OWN_KERNEL: ""},
        when=_is_scaled,
    )
    fp8_format: str = choice(
        "e4m3",
        "Format of A",
        "e5m2 has more range and less precision. B stays e4m3, since cuBLAS cannot multiply two e5m2 matrices",
        {"e4m3": "e4m3fn float8e4m3fn", "e5m2": "float8e5m2"},
        when=_scales_a_to_fp8,
    )
    accumulate: str = choice(
        "fp32", "Accumulator", "The type of the accumulator", dtype_options("fp32", "fp16"), when=_multiplies_fp16
    )
    tf32: bool = flag(
        False,
        "Allow TF32",
        "PyTorch disables it for matmuls by default",
        when=lambda matmul: matmul.dtype in ("fp32", "complex64"),
        grid=Grid.VARY,
    )
    bias: bool = flag(False, "Add a bias", "With torch.addmm, as nn.Linear does", when=_takes_bias)
    m: int = size(4096, "M", "Rows of A", steps=_SIZES)
    n: int = size(4096, "N", "Columns of B", steps=_SIZES)
    k: int = size(4096, "K", "Columns of A, and rows of B", steps=_SIZES)
    batch: int = size(1, "Batch", "Independent matmuls", steps=(1, 2, 4), most=65536)
    offset: int = size(
        0, "Offset", "A starts this many elements into its buffer", steps=(0, 1, 2, 4, 8), least=0, most=4096
    )
    pad_to: int = size(
        1,
        "Pad to",
        "Zero-pad M, N and K to a multiple of this; the time includes the copies",
        steps=(1, 8, 64),
        most=1024,
    )

    def _validate(self) -> None:
        if self.method == "real-fp16" and not self.is_complex:
            raise BadInput(f"method=real-fp16 is for complex64 and complex32; got dtype={self.dtype}.")
        if self.values in ("identity", "large") and self.dtype not in _FLOATS:
            raise BadInput(f"data={self.data} is for {', '.join(_FLOATS)}; got dtype={self.dtype}.")
        if self.values == "outliers" and self.dtype not in _FLOATS and not self.has_scales:
            raise BadInput(f"With dtype={self.dtype}, data=outliers needs scale_per=tensor or scale_per=row.")
        if self.has_scales:
            self._require_defaults(f"scale_per={self.scale_per}", "autocast", "batch", "offset")
            if self.data == "converted":
                raise BadInput(f"With scale_per={self.scale_per}, the error includes the conversion: leave out data.")
        if self._has_own_kernel and self.dtype != "int8":
            raise BadInput(f"quantize={OWN_KERNEL} needs dtype=int8; got {self.dtype}.")
        if self.method == "sparse":
            self._require_defaults("method=sparse", "autocast", "batch", "offset", "pad_to")
            if self.dtype not in ("fp16", "bf16"):
                raise BadInput(f"method=sparse is for fp16 and bf16; got dtype={self.dtype}.")
            if self.k % 4:
                raise BadInput(f"method=sparse keeps two of every four values along K; got k={self.k}.")

    def _require_defaults(self, setting: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) != self.defaults()[name]:
                raise BadInput(f"{setting} needs {name}={self.defaults()[name]}; got {getattr(self, name)}.")

    def facts(self) -> dict[str, Any]:
        m, n, k = self.padded_sizes
        is_cast = self.method == "real-fp16" and self.dtype == "complex64"
        is_cast |= self.is_autocast and self.autocast != self.dtype
        # The library then sees a fresh, aligned A.
        is_copied = is_cast or (m, k) != (self.m, self.k) or self.scaling == "before"
        is_scaled_in_the_call = self.has_scales and self.quantize not in ("once", OWN_KERNEL)
        spread = self.k**0.5  # the standard deviation of a sum of K products of unit size
        if self.scaling == "after":
            spread *= LARGE**2
        elif self.scaling == "before":
            spread = LARGE**2
        return super().facts() | {
            "m": m,
            "n": n,
            "k": k,
            "offset": 0 if is_copied else self.offset,
            "a_layout": "col_major" if self.is_a_column_major else "row_major",
            "data": self.values,
            "dtype": "bf16" if self._widens_b else self.dtype,
            "converts_operands": is_cast or self.method == "real-fp16" or is_scaled_in_the_call,
            "largest_sum": 4 * spread,
        }

    @property
    def values(self) -> str:
        """The `data` that is in effect: "random" where that field is ignored."""
        return self.data if _is_plain_and_real(self) else "random"

    @property
    def scaling(self) -> str | None:
        """Whether 1/√K is applied "before" or "after" the matmul; None if it is not applied."""
        return self.scale if self.values == "large" else None

    @property
    def has_scales(self) -> bool:
        return _is_scaled(self)

    @property
    def _is_fused(self) -> bool:
        return _is_scaled(self) and self.quantize == "fused"

    @property
    def _widens_b(self) -> bool:
        return _is_scaled(self) and self.quantize in ("weight-only", OWN_KERNEL)

    @property
    def _has_own_kernel(self) -> bool:
        return _is_scaled(self) and self.quantize == OWN_KERNEL

    @property
    def is_a_column_major(self) -> bool:
        """Whether A is really stored column-major, given the other fields."""
        return self.a_layout == "col_major" and _is_plain_float(self)

    @property
    def adds_bias(self) -> bool:
        """Whether a bias is really added, given the other fields."""
        return self.bias and _takes_bias(self)

    @property
    def sums_in_fp16(self) -> bool:
        """Whether the accumulator is really fp16, given the other fields."""
        return self.accumulate == "fp16" and _multiplies_fp16(self)

    @property
    def is_complex(self) -> bool:
        """Whether the data type is complex64 or complex32."""
        return self.dtype.startswith("complex")

    @property
    def is_autocast(self) -> bool:
        """Whether autocast really casts the operands."""
        return self.autocast != "off" and self.dtype in ("fp32", "fp16", "bf16") and self.method != "out"

    @property
    def padded_sizes(self) -> tuple[int, int, int]:
        """M, N and K as the kernel sees them, after padding."""
        m, n, k = (round_up(size, self.pad_to) for size in (self.m, self.n, self.k))
        return m, n, round_up(k, TILE) if self._has_own_kernel else k

    @property
    def operations(self) -> int:
        if self.method == "sparse":
            return self.m * self.n * self.k  # the zeros are skipped
        return (8 if self.is_complex else 2) * self.batch * self.m * self.n * self.k

    @property
    def least_bytes(self) -> int:
        of_b = self.k * self.n // 2 if self.method == "sparse" else self.k * self.n
        dtype = self.autocast if self.is_autocast else self.dtype  # autocast keeps its copy of a weight
        return DTYPES[dtype].bytes_for(self.batch * (self.m * self.k + of_b + self.m * self.n))

    @property
    def math_dtype(self) -> str:
        if self.is_autocast:
            return self.autocast
        if self._widens_b:
            return "bf16"
        return "fp16" if self.method == "real-fp16" else DTYPES[self.dtype].math_dtype

    @property
    def memory_bytes(self) -> int:
        m, n, k = self.padded_sizes
        size = DTYPES[self.dtype].bytes_for(1)
        is_copied = self.pad_to > 1 or self.offset or self.is_autocast or self.values != "random"
        input_bytes = 2 * size + 4 if is_copied or self.method == "real-fp16" else max(size, 3)
        is_output_copied = self.method == "loop" or self.values != "random"
        output_bytes = (4 if size == 1 else size) * (2 if is_output_copied else 1)
        converting = 0
        if self.has_scales or self.method == "sparse":
            input_bytes, output_bytes = 5, 12 if self.dtype == "int8" else 2
            converting = 9 * k * max(m, n)  # fp32 copies or indices, of one operand at a time
        stored = self.batch * (input_bytes * (m * k + k * n) + output_bytes * m * n) + converting
        widened = in_a_block(self.batch * max(m * k, k * n, m * n), k)
        return checked_memory(stored, widened, is_complex=self.is_complex)


SMALL_COMPLEX = Matmul(m=40, n=40, k=80, dtype="complex64", autocast="fp16")
IDENTITY = Matmul(dtype="fp32", tf32=True, data="identity")
LARGE_SCORES = Matmul(data="large")
FP16_ACCUMULATOR = Matmul(accumulate="fp16")
SCALED_IN_EACH_CALL = Matmul(dtype="fp8", b_layout="col_major", scale_per="tensor", quantize="eager")
WEIGHT_ONLY = Matmul(dtype="int8", b_layout="col_major", scale_per="row", quantize="weight-only")
WIDENED_IN_REGISTERS = WEIGHT_ONLY.replace(quantize=OWN_KERNEL, m=8)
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


def around_layers() -> Iterator[Matmul]:
    """Each model's layers at other token counts: all in the model's type, and the round ones in the usual types too."""
    for dtype, layers in _MODELS.values():
        for inputs, outputs in layers.values():
            layer = Matmul(dtype=dtype, b_layout="col_major", n=outputs, k=inputs)
            yield from grid(layer, {"m": (*_SIZES, 8192)})
            yield from grid(layer, {"m": [2**power for power in range(12)], "dtype": ("fp32", "fp16", "bf16")})


def free_sizes(matmul: Matmul) -> tuple[str, ...]:
    """M, unless A is contiguous along it. The 8-bit and sparse kernels have limits of their own."""
    return ("m",) if matmul.dtype in _FLOATS and matmul.method != "sparse" and not matmul.is_a_column_major else ()


def more_to_record() -> Iterator[Matmul]:
    """What is more than one change away from a preset: the forum's cases, and our kernel where it is of use."""
    yield SMALL_COMPLEX.replace(dtype="fp32", method="loop", batch=4)
    yield Matmul(dtype="bf16", m=512, n=1024, k=14336)  # in the manual
    yield from (near for near in single_changes(WIDENED_IN_REGISTERS) if near._has_own_kernel)
    for inputs, outputs in _MODELS["Llama-3-8B"][1].values():
        yield from (WIDENED_IN_REGISTERS.replace(m=tokens, n=outputs, k=inputs) for tokens in (1, 2, 4, 8, TILE))
