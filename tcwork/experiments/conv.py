"""A forward 2-D convolution, through cuDNN's legacy API or through PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from tcwork.errors import BadInput
from tcwork.experiments.base import Experiment, checked_memory, round_up
from tcwork.experiments.fields import choice, flag, size
from tcwork.experiments.vocabulary import DTYPES, MATH_TYPES, TENSOR_LAYOUTS, VECTOR_WIDTH, canonical, dtypes

ALGORITHMS = (
    "IMPLICIT_GEMM", "IMPLICIT_PRECOMP_GEMM", "GEMM", "DIRECT",
    "FFT", "FFT_TILING", "WINOGRAD", "WINOGRAD_NONFUSED",
)  # fmt: skip


def _is_legacy(conv: Conv) -> bool:
    return conv.api == "cudnn"


@dataclass(frozen=True, kw_only=True, repr=False)
class Conv(Experiment):
    """K square filters over N images of C channels, by default with r // 2 zeros around each image."""

    kind: ClassVar[str] = "conv"
    shape_fields: ClassVar[tuple[str, ...]] = ("n", "c", "h", "w", "k", "r")

    layout: str = choice("NHWC", "Layout", "The order of the elements in memory", TENSOR_LAYOUTS)
    dtype: str = choice(
        "fp16", "Data type", "The type of the images and the filters",
        dtypes("fp64", "fp32", "fp16", "bf16", "int8", "int8x4", "int8x32"),
    )  # fmt: skip
    math: str = choice("TENSOR_OP_MATH", "Math type", "What cuDNN is allowed to use", MATH_TYPES, when=_is_legacy)
    algo: int | str = choice(
        "auto", "Algorithm", "auto takes the first supported entry of cuDNN's v7 list",
        {"auto": "v7 heuristic"} | {str(index): name for index, name in enumerate(ALGORITHMS)},
        when=_is_legacy,
    )  # fmt: skip
    out_dtype: str = choice(
        "same", "Output type", "An integer convolution may write floats",
        {"same": "auto none", **dtypes("fp32")},
        when=lambda conv: _is_legacy(conv) and conv.dtype.startswith("int8"),
    )  # fmt: skip
    reorder: str = choice(
        "DEFAULT_REORDER", "Filter order",
        "DEFAULT_REORDER: cuDNN permutes the filter. once: we do, and say so. "
        "NO_REORDER: we say so, but do not. twice: we do, and do not say so",
        {"DEFAULT_REORDER": "default auto", "once": "reordered", "NO_REORDER": "skipped", "twice": ""},
        when=lambda conv: _is_legacy(conv) and conv.dtype == "int8x32",
    )  # fmt: skip
    api: str = choice(
        "cudnn", "API", "cudnnConvolutionForward, or PyTorch's conv2d",
        {"cudnn": "legacy", "torch": "pytorch"},
    )  # fmt: skip
    border: str = choice(
        "half", "Border", "Zeros around each image: half the filter, or none", {"half": "same", "none": "valid 0"},
        when=lambda conv: not _is_legacy(conv),
    )  # fmt: skip
    tf32: bool = flag(
        True, "Allow TF32", "PyTorch allows it for convolutions by default",
        when=lambda conv: not _is_legacy(conv) and conv.dtype == "fp32",
    )  # fmt: skip
    cudnn: bool = flag(True, "cuDNN enabled", "torch.backends.cudnn.enabled", when=lambda conv: not _is_legacy(conv))
    n: int = size(32, "N images", "The batch size")
    c: int = size(128, "C in", "Input channels")
    k: int = size(128, "K out", "Output channels")
    h: int = size(56, "H", "Image height")
    w: int = size(56, "W", "Image width")
    r: int = size(3, "R filter", "Filter height and width", most=63)
    stride: int = size(1, "Stride", "The step between filter positions")
    groups: int = size(1, "Groups", "Channel groups that do not mix; groups = C is depthwise")
    pad_to: int = size(
        1, "Pad to", "Zero-pad C and K to a multiple of this; copying the images is timed too",
        most=1024, when=lambda conv: conv.groups == 1,
    )  # fmt: skip

    def __post_init__(self) -> None:
        if self.out_dtype != "same" and (produced := canonical(self.out_dtype, DTYPES)):
            given = canonical(self.dtype, DTYPES)
            if produced == given or (produced == "int8" and given in VECTOR_WIDTH):
                object.__setattr__(self, "out_dtype", "same")  # the input's type, spelt out
        super().__post_init__()

    def _validate(self) -> None:
        if self.c % self.groups or self.k % self.groups:
            raise BadInput(f"groups must divide c and k; got groups={self.groups}, c={self.c}, k={self.k}.")
        if min(self.out_size) < 1:
            raise BadInput(f"With border=none the filter must fit the image; got r={self.r}, h={self.h}, w={self.w}.")
        if self.api == "torch" and (self.layout == "NCHW_VECT_C" or self.dtype in VECTOR_WIDTH):
            raise BadInput(
                f"PyTorch has no vector layout or vector type; got layout={self.layout}, dtype={self.dtype}. "
                "Use api=cudnn, or NCHW or NHWC with a plain type."
            )

    def facts(self) -> dict[str, Any]:
        return super().facts() | dict(zip("ck", self.padded_channels, strict=True))

    @property
    def is_integer(self) -> bool:
        return self.dtype.startswith("int8")

    @property
    def padding(self) -> int:
        return 0 if self.border == "none" and not _is_legacy(self) else self.r // 2

    @property
    def out_size(self) -> tuple[int, int]:
        margin = 2 * self.padding - self.r
        return (self.h + margin) // self.stride + 1, (self.w + margin) // self.stride + 1

    @property
    def padded_channels(self) -> tuple[int, int]:
        """C and K as the library sees them."""
        multiple = self.pad_to if self.groups == 1 else 1
        return round_up(self.c, multiple), round_up(self.k, multiple)

    @property
    def terms(self) -> int:
        """Products summed into one output."""
        return self.c // self.groups * self.r**2

    @property
    def operations(self) -> int:
        p, q = self.out_size
        return 2 * self.n * self.k * p * q * self.terms

    @property
    def math_dtype(self) -> str:
        return "int8" if self.is_integer else "tf32" if self.dtype == "fp32" else self.dtype

    @property
    def memory_bytes(self) -> int:
        (c, k), (p, q) = self.padded_channels, self.out_size
        images = self.n * c * (self.h + self.r) * (self.w + self.r)
        return checked_memory(images + k * c // self.groups * self.r**2, self.n * k * p * q)
