"""A forward 2-D convolution, through cuDNN's legacy API or PyTorch: its fields, presets and program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, ClassVar

from tcwork.cuda.cudnn.constants import ALGORITHMS
from tcwork.cuda.program import Buffer, Program, random_tensor, torch_program, zeros
from tcwork.kinds.kind import Preset
from tcwork.kinds.plan import grid, single_changes
from tcwork.model.dtypes import DTYPES, dtype_named, dtype_options
from tcwork.model.errors import BadInput
from tcwork.model.experiment import Experiment, experiment_class, round_up
from tcwork.model.fields import Grid, choice, dtype_choice, flag, size
from tcwork.model.memory import checked_memory, in_a_block
from tcwork.model.spelling import Spellings, canonical

TENSOR_LAYOUTS: Spellings = {
    "NCHW": "contiguous contiguous_format channels_first",
    "NHWC": "channels_last",
    "NCHW_VECT_C": "vect_c",
}
MATH_TYPES: Spellings = {
    "DEFAULT_MATH": "default 0",
    "TENSOR_OP_MATH": "tensor_op 1",
    "TENSOR_OP_MATH_ALLOW_CONVERSION": "allow_conversion tensor_op_allow_conversion 2",
    "FMA_MATH": "fma 3",
}
_CHANNELS = (3, 4, 8, 12, 16, 20, 32, 48, 64, *range(96, 161, 4), 127, 130, 256)
_PIXELS = (7, 14, 28, 56, 112)
_MOST_COLOURS = 4  # the channels of an image file


def _is_legacy(conv: Conv) -> bool:
    return conv.api == "cudnn"


def _is_torch(conv: Conv) -> bool:
    return conv.api == "torch"


@experiment_class
class Conv(Experiment):
    """A forward convolution of K square filters over N images of C channels, by default padded with r // 2 zeros."""

    kind: ClassVar[str] = "conv"
    shape_fields: ClassVar[tuple[str, ...]] = ("n", "c", "h", "w", "k", "r")
    _input_shape: ClassVar[tuple[str, ...]] = ("n", "c", "h", "w")
    capped_sizes: ClassVar[tuple[str, ...]] = ("r", "stride")

    layout: str = choice("NHWC", "Layout", "The order of the elements in memory", TENSOR_LAYOUTS)
    dtype: str = dtype_choice(
        "fp16", "The type of the images and the filters", "fp64", "fp32", "fp16", "bf16", "int8", "int8x4", "int8x32"
    )
    math: str = choice("TENSOR_OP_MATH", "Math type", "What cuDNN is allowed to use", MATH_TYPES, when=_is_legacy)
    algo: int | str = choice(
        "auto",
        "Algorithm",
        "auto takes the first supported entry of cuDNN's v7 list",
        {"auto": "v7 heuristic"} | {str(index): name for index, name in enumerate(ALGORITHMS)},
        when=_is_legacy,
    )
    out_dtype: str = choice(
        "same",
        "Output type",
        "An integer convolution can write its output as floats",
        {"same": "auto none", **dtype_options("fp32")},
        when=lambda conv: _is_legacy(conv) and conv.dtype.startswith("int8"),
    )
    reorder: str = choice(
        "DEFAULT_REORDER",
        "Filter order",
        "Who reorders the filter. DEFAULT_REORDER: cuDNN does. once: we do, and tell cuDNN. NO_REORDER: we tell "
        "cuDNN that we did, but we did not. twice: we do, and cuDNN does it again",
        {"DEFAULT_REORDER": "default auto", "once": "reordered", "NO_REORDER": "skipped", "twice": ""},
        when=lambda conv: _is_legacy(conv) and conv.dtype == "int8x32",
    )
    api: str = choice(
        "cudnn", "API", "cudnnConvolutionForward, or PyTorch's conv2d", {"cudnn": "legacy", "torch": "pytorch"}
    )
    border: str = choice(
        "half",
        "Border",
        "The zero padding around each image: half the filter size, or none",
        {"half": "same", "none": "valid 0"},
        when=_is_torch,
        grid=Grid.KEEP,
    )
    tf32: bool = flag(
        True,
        "Allow TF32",
        "PyTorch allows it for convolutions by default",
        when=lambda conv: _is_torch(conv) and conv.dtype == "fp32",
        grid=Grid.VARY,
    )
    cudnn: bool = flag(True, "cuDNN enabled", "torch.backends.cudnn.enabled", when=_is_torch)
    n: int = size(32, "N images", "The batch size", steps=(1, 8, 32, 64))
    c: int = size(128, "C in", "Input channels", steps=_CHANNELS)
    k: int = size(128, "K out", "Output channels", steps=_CHANNELS)
    h: int = size(56, "H", "Image height", steps=_PIXELS)
    w: int = size(56, "W", "Image width", steps=_PIXELS)
    r: int = size(3, "R filter", "Filter height and width", steps=(1, 3, 5, 7), most=63)
    stride: int = size(1, "Stride", "The step between filter positions", steps=(1, 2))
    groups: int = size(1, "Groups", "Independent groups of channels; groups = C is depthwise", steps=(1, 2, 4, 32, 128))
    pad_to: int = size(
        1,
        "Pad to",
        "Zero-pad C and K to a multiple of this; the time includes copying the images",
        steps=(1, 8, 16, 32),
        most=1024,
        when=lambda conv: conv.groups == 1,
    )

    @classmethod
    def _shape_order(cls, sizes: Sequence[int], named: Mapping[str, object], text: str) -> tuple[str, ...]:
        _, second, third, last = sizes
        if "layout" in named:
            # PyTorch and cuDNN list sizes as NCHW in every layout, which shows where only that gives square images.
            is_nhwc = canonical(named["layout"], TENSOR_LAYOUTS) == "NHWC" and not second != third == last
        else:
            is_nhwc = second == third > _MOST_COLOURS >= last
        return ("n", "h", "w", "c") if is_nhwc and "torch.Size" not in text else cls._input_shape

    def __post_init__(self) -> None:
        if self.out_dtype != "same" and (produced := dtype_named(self.out_dtype)):
            given = dtype_named(self.dtype)
            if produced == given or (produced == "int8" and given in ("int8x4", "int8x32")):
                object.__setattr__(self, "out_dtype", "same")  # the input's type, spelt out
        super().__post_init__()

    def _validate(self) -> None:
        if self.c % self.groups or self.k % self.groups:
            raise BadInput(f"groups must divide c and k; got groups={self.groups}, c={self.c}, k={self.k}.")
        if min(self.out_size) < 1:
            raise BadInput(f"With border=none the filter must fit the image; got r={self.r}, h={self.h}, w={self.w}.")
        if self.api == "torch" and (self.layout == "NCHW_VECT_C" or DTYPES[self.dtype].vector_width > 1):
            raise BadInput(
                f"PyTorch has no vector layout or vector type; got layout={self.layout}, dtype={self.dtype}. "
                "Use api=cudnn, or NCHW or NHWC with a scalar type."
            )

    def facts(self) -> dict[str, Any]:
        c, k = self.padded_channels
        elements = self.n * (c * self.h * self.w + k * prod(self.out_size)) + k * self.terms
        return super().facts() | {"c": c, "k": k, "bytes": DTYPES[self.dtype].bytes_for(elements)}

    @property
    def is_integer(self) -> bool:
        """Whether the data type is int8, int8x4 or int8x32."""
        return self.dtype.startswith("int8")

    @property
    def padding(self) -> int:
        """The number of zeros on each side of an image."""
        return 0 if self.border == "none" and _is_torch(self) else self.r // 2

    @property
    def out_size(self) -> tuple[int, int]:
        """The height and width of the output."""
        margin = 2 * self.padding - self.r
        return (self.h + margin) // self.stride + 1, (self.w + margin) // self.stride + 1

    @property
    def padded_channels(self) -> tuple[int, int]:
        """C and K as the library sees them."""
        multiple = self.pad_to if self.groups == 1 else 1
        return round_up(self.c, multiple), round_up(self.k, multiple)

    @property
    def terms(self) -> int:
        """The number of multiply-adds for one output element."""
        return self.c // self.groups * self.r**2

    @property
    def may_save_operations(self) -> bool:
        return self.r > 1 and not self.is_integer  # by FFT or Winograd

    @property
    def operations(self) -> int:
        p, q = self.out_size
        return 2 * self.n * self.k * p * q * self.terms

    @property
    def least_bytes(self) -> int:
        p, q = self.out_size
        pixels = min(self.h, p * self.r) * min(self.w, q * self.r)  # a stride may skip some
        return DTYPES[self.dtype].bytes_for(self.n * (self.c * pixels + self.k * p * q) + self.k * self.terms)

    @property
    def math_dtype(self) -> str:
        return DTYPES[self.dtype].math_dtype

    @property
    def memory_bytes(self) -> int:
        c, k = self.padded_channels
        p, q = self.out_size
        image, filters = c * (self.h + self.r) * (self.w + self.r), k * c // self.groups * self.r**2
        # Drawn, padded, packed and converted; and an integer convolution may write floats.
        size = DTYPES[self.dtype].bytes_for(1)
        stored = 4 * size * (self.n * image + filters) + 3 * max(size, 4) * self.n * k * p * q
        each = max(image, k * p * q)
        return checked_memory(stored + 8 * filters, in_a_block(self.n * each, each))


INT8 = Conv(dtype="int8")
INT8X32 = Conv(dtype="int8x32", layout="NCHW_VECT_C")

PRESETS = (
    Preset("INT8 in NHWC is slow (132 channels)", INT8.replace(c=132), "cuda-cores"),
    Preset("INT8x32, the forum's fix", INT8X32, "cuda-cores"),
    Preset("INT8 with the default math type", INT8.replace(math="DEFAULT_MATH"), "cuda-cores"),
    Preset("FP16 in NCHW", Conv(layout="NCHW"), "tensor-cores"),
    Preset("Healthy INT8", INT8, "tensor-cores"),
    Preset("Healthy FP16", Conv(), "tensor-cores"),
)


def _resnet50() -> Iterator[tuple[str, int, int, int, int, int]]:
    """Each distinct convolution, with torchvision's name for its first use: C, K, the image's side, R and stride."""
    yield "conv1", 3, 64, 224, 7, 2
    yield "layer1.0.conv1", 64, 64, 56, 1, 1
    yield "layer1.0.conv2", 64, 64, 56, 3, 1
    yield "layer1.0.conv3", 64, 256, 56, 1, 1
    yield "layer1.1.conv1", 256, 64, 56, 1, 1
    for layer, width, side in (("layer2", 128, 28), ("layer3", 256, 14), ("layer4", 512, 7)):
        yield f"{layer}.0.conv1", 2 * width, width, 2 * side, 1, 1
        yield f"{layer}.0.conv2", width, width, 2 * side, 3, 2
        yield f"{layer}.0.conv3", width, 4 * width, side, 1, 1
        yield f"{layer}.0.downsample", 2 * width, 4 * width, 2 * side, 1, 2
        yield f"{layer}.1.conv1", 4 * width, width, side, 1, 1
        yield f"{layer}.1.conv2", width, width, side, 3, 1


REAL_LAYERS = {
    f"ResNet-50 {name}, {r}×{r}": Conv(api="torch", layout="NCHW", n=32, c=c, k=k, h=side, w=side, r=r, stride=stride)
    for name, c, k, side, r, stride in _resnet50()
}


def around_layers() -> Iterator[Conv]:
    """The real layers at other batch sizes, in their usual forms."""
    for layer in REAL_LAYERS.values():
        yield from grid(layer, {"n": (1, 4, 8, 16, 64, 128), "layout": ("NCHW", "NHWC"), "dtype": ("fp32", "fp16")})


def forum_cases() -> Iterator[Conv]:
    """What the question tries that is more than one change away from a preset."""
    either = ("auto", 1)
    yield from grid(INT8, {"algo": either, "c": (3, 132, 144)})
    yield from grid(INT8, {"algo": either, "k": (130, 132, 136)})
    yield from grid(INT8.replace(k=64), {"algo": either, "c": (4, 8, 12, 16, 20)})
    yield from grid(INT8X32, {"algo": either, "c": (48,)})
    yield from grid(Conv(c=127), {"algo": either})
    yield from grid(Conv(groups=128), {"layout": ("NCHW", "NHWC"), "api": ("cudnn", "torch")})
    yield from grid(INT8X32.replace(dtype="int8x4"), {"c": Conv.specs()["c"].steps})
    yield from single_changes(Conv(api="torch"))


def conv_program(conv: Conv) -> Program:
    c, k = conv.padded_channels
    order = ".to(memory_format=torch.channels_last)" if conv.layout == "NHWC" else ""
    geometry = f"stride={conv.stride}, padding={conv.padding}, groups={conv.groups}"

    inputs = []
    if not conv.cudnn:
        inputs.append("torch.backends.cudnn.enabled = False")
    if conv.dtype == "fp32" and not conv.tf32:
        inputs.append("torch.backends.cudnn.allow_tf32 = False")
    inputs += [
        f"x = {random_tensor((conv.n, conv.c, conv.h, conv.w), conv.dtype)}{order}",
        f"w = {random_tensor((conv.k, conv.c // conv.groups, conv.r, conv.r), conv.dtype)}{order}",
    ]

    call, x, w = [], "x", "w"
    if (c, k) != (conv.c, conv.k):
        w = "w_padded"
        inputs += [
            f"{w} = {zeros((k, c, conv.r, conv.r), conv.dtype)}{order}",
            f"{w}[:{conv.k}, :{conv.c}] = w  # a one-time cost",
        ]
    if c != conv.c:
        x = "x_padded"
        inputs.append(f"{x} = {zeros((conv.n, c, conv.h, conv.w), conv.dtype)}{order}")
        call.append(f"{x}[:, :{conv.c}] = x")
    call.append(f"return F.conv2d({x}, {w}, {geometry})" + (f"[:, :{conv.k}]" if k != conv.k else ""))

    check = [f"reference = F.conv2d(x.double(), w.double(), {geometry})"]
    return torch_program(["import torch", "import torch.nn.functional as F"], inputs, call, check)


def legacy_buffers(conv: Conv) -> list[Buffer]:
    c, k = conv.padded_channels
    image, window = (conv.h, conv.w), (conv.r, conv.r)
    out_dtype, out_layout = output_format(conv)
    return [
        Buffer("x", conv.dtype, (conv.n, conv.c, *image), (conv.n, c, *image), conv.layout),
        Buffer("w", conv.dtype, (conv.k, conv.c // conv.groups, *window), (k, c // conv.groups, *window), conv.layout),
        Buffer("y", out_dtype, (conv.n, conv.k, *conv.out_size), (conv.n, k, *conv.out_size), out_layout, True),
    ]


def output_format(conv: Conv) -> tuple[str, str]:
    """The data type and the layout that the legacy call writes."""
    dtype = "fp32" if conv.is_integer and conv.out_dtype == "fp32" else conv.dtype
    return dtype, "NCHW" if conv.layout == "NCHW_VECT_C" and dtype != conv.dtype else conv.layout
