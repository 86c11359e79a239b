"""Failure modes of convolutions caused by the layout."""

from __future__ import annotations

from tcwork.diagnosis.failure_mode import Change, change
from tcwork.diagnosis.kernel_names import moves_data
from tcwork.diagnosis.observation import Observation
from tcwork.diagnosis.rules import Answer, Diagnosis, failure_mode
from tcwork.diagnosis.switches import CHANNELS_LAST
from tcwork.kinds.conv.experiment import INT8, INT8X32, Conv
from tcwork.kinds.conv.observation import ConvObservation
from tcwork.model.fields import Value
from tcwork.model.gpus import HOPPER

RELAYOUT = "Converting the tensors to the new layout is a one-time cost."
_BACKFIRES = (
    "channels_last changes the whole model. It is slower where other layers convert back to NCHW, and `.view` on a "
    "convolution's output may then raise."
)
_TRANSPOSES = ("nchwToNhwc", "nhwcToNchw")
_FAR_FROM_THE_ROOFLINE = 0.4
_SMALL_OPERATIONS, _BRIEF_US = 2**30, 10  # a few microseconds, which no layout shortens
RTX_30 = "sm_86"


def to_channels_last(seen: ConvObservation, detail: str) -> tuple[str, list[Change]]:
    """Offers channels_last, unless the rest of the step is known to make it backfire."""
    if seen.rank == 3 and (seen.step_has_depthwise_3d or (seen.knows(ConvObservation.groups) and seen.is_depthwise)):
        return f"{detail} In channels_last_3d, a depthwise Conv3d can be hundreds of times slower.", []
    if seen.step_has_group_norm:
        return f"{detail} The step also has GroupNorm, which converts back to NCHW, so channels_last can be slower.", []
    return detail, [_channels_last(seen)]


def _channels_last(seen: ConvObservation) -> Change:
    if seen.rank not in CHANNELS_LAST:
        return change(RELAYOUT, layout="NHWC")
    return CHANNELS_LAST[seen.rank].change(RELAYOUT, seen.place.model, layout="NHWC")


@failure_mode(
    "layout-transposes",
    ConvObservation,
    harm="slow",
    lesson="01",
    title="cuDNN converts the layout on every call",
    cause="The Tensor Core kernels need the channels innermost. Given NCHW, cuDNN transposes the inputs, convolves "
    "and transposes back.",
    holds_on="Documented from Volta on. Measured on an H100.",
    measured_on=HOPPER,
    reproducer=Conv(layout="NCHW"),
    backfires=_BACKFIRES,
)
def layout_transposes(seen: ConvObservation) -> Diagnosis:
    if seen.knows(ConvObservation.layout) and seen.layout != "NCHW":
        return None
    if not seen.has_run and (not seen.allows_tensor_cores or seen.is_unlike_a_layer or _may_stay_in_nchw(seen)):
        return None
    if seen.known_device and seen.knows(Observation.math_dtype) and not seen.gpu_takes_dtype:
        return None  # some CUDA core kernels transpose too, and another layout would not help them
    if seen.may_have_launched(*_TRANSPOSES):
        found = to_channels_last(seen, "Transposes to and from NHWC run before and after the convolution.")
        return Answer(*found, kernels=tuple(filter(moves_data, seen.kernel_names)))  # the math kernel runs well
    return None


def _may_stay_in_nchw(seen: ConvObservation) -> bool:
    """One image is one GEMM for a 1 × 1 filter, and was recorded to get CUDA cores in a first layer."""
    return seen.is_a_gemm_in_nchw or (seen.n == 1 and ((seen.r, seen.stride) == (1, 1) or seen.c < 4))


@failure_mode(
    "pointwise-layout",
    ConvObservation,
    harm="slow",
    lesson="01",
    title="A 1 × 1 convolution runs slowly in NCHW",
    cause="In NCHW, cuDNN can run a 1 × 1 convolution without any transpose, as one GEMM for each image. Those GEMMs "
    "are small, and in 16 bits their rows are misaligned unless H × W is a multiple of 8. In NHWC it is one large "
    "GEMM.",
    holds_on="Measured on an H100 with cuDNN 9.19.",
    measured_on=HOPPER,
    reproducer=Conv(api="torch", layout="NCHW", r=1, n=64, c=1024, k=256, h=14, w=14),
    backfires=_BACKFIRES,
)
def pointwise_layout(seen: ConvObservation) -> Diagnosis:
    if (seen.api, seen.layout, seen.r, seen.groups) != ("torch", "NCHW", 1, 1) or not seen.cudnn:
        return None
    is_brief = seen.operations < _SMALL_OPERATIONS and (not seen.has_run or seen.gpu_us < _BRIEF_US)
    if is_brief or not seen.could_use_tensor_cores:
        return None
    if not seen.has_run:
        is_misaligned = seen.allows_tensor_cores and seen.is_a_gemm_in_nchw and seen.h * seen.w % 8
        return _suspect_the_layout(seen, f"H × W is {seen.h * seen.w}.") if is_misaligned else None
    has_no_transpose = seen.status == "ran" and seen.kernel_names and not seen.may_have_launched(*_TRANSPOSES)
    if not has_no_transpose or (seen.dtype == "fp32" and not seen.tf32):
        return None
    if seen.verdict == "cuda-cores":
        return _suspect_the_layout(seen, "cuDNN chose CUDA cores, which need no transposes.")
    if seen.has_narrow_loads:
        return _suspect_the_layout(seen, "Its kernel has narrow loads.")
    if seen.roofline_share < _FAR_FROM_THE_ROOFLINE:
        return _suspect_the_layout(seen, f"It reaches {seen.roofline_share:.0%} of the GPU's roofline.")
    return _suspect_the_layout(seen, f"H × W is {seen.h * seen.w}.") if seen.h * seen.w % 8 else None


def _suspect_the_layout(seen: ConvObservation, detail: str) -> Answer:
    return Answer(*to_channels_last(seen, detail), is_suspected=True)


@failure_mode(
    "depthwise",
    ConvObservation,
    harm="slow",
    lesson="01",
    title="A depthwise convolution is not a GEMM",
    cause="Each output channel reads one input channel, so there is no reduction over channels for Tensor Cores to "
    "do, and CUDA cores are the right choice. The layout still matters.",
    holds_on="Every GPU. Measured on an H100.",
    measured_on=HOPPER,
    reproducer=Conv(layout="NCHW", groups=128),
    backfires=_BACKFIRES,
    is_limit=True,
)
def depthwise(seen: ConvObservation) -> Diagnosis:
    if not (seen.is_depthwise and seen.may_use_cuda_cores and seen.layout_fits):
        return None
    detail = f"There are {seen.groups} groups of one channel each."
    if seen.layout != "NCHW":
        return detail, []
    if not seen.has_run and not (seen.api == "torch" and seen.dtype in ("fp16", "bf16") and seen.gpu_takes_dtype):
        return f"{detail} Keep NCHW unless you time both: on an H100, cuDNN was several times slower in NHWC.", []
    return to_channels_last(seen, detail)


def to_plain_nhwc(seen: ConvObservation) -> Change:
    """Moves from a vector type or a wrong layout to NHWC, with the other settings that Tensor Cores need."""
    fields: dict[str, Value] = {}
    if seen.layout != "NHWC":
        fields["layout"] = "NHWC"
    if seen.is_vector:
        fields["dtype"] = "int8"
    if seen.math_forbids_tensor_cores and seen.gpu_takes_dtype:
        fields["math"] = "TENSOR_OP_MATH"
    return Change(fields, RELAYOUT if "layout" in fields else "")


@failure_mode(
    "filter-reorder",
    ConvObservation,
    harm="wrong",
    lesson="01",
    title="The filter is not in the order that cuDNN expects",
    cause="INT8x32 kernels read the filter in a permuted order. Either cuDNN permutes it (`DEFAULT_REORDER`), or you "
    "call `cudnnReorderFilterAndBias` once and set `NO_REORDER`. If you mix the two, the call still reports success.",
    holds_on="Any GPU with INT8x32. Measured on an H100.",
    measured_on=HOPPER,
    reproducer=INT8X32.replace(reorder="NO_REORDER"),
)
def filter_reorder(seen: ConvObservation) -> Diagnosis:
    mistakes = {
        "NO_REORDER": "`NO_REORDER` is set on a filter that was not reordered.",
        "twice": "The filter is permuted twice.",
    }
    if seen.may_have_run and not seen.correct and seen.layout_fits and seen.reorder in mistakes:
        return mistakes[seen.reorder], [change(reorder="DEFAULT_REORDER")]
    return None


@failure_mode(
    "layout-dtype",
    ConvObservation,
    harm="refused",
    lesson="01",
    title="This data type is not supported in this layout",
    cause="In the legacy API, int8 needs NHWC, int8x4 and int8x32 need NCHW_VECT_C, and floating-point types need "
    "NCHW or NHWC. The status code mentions neither the type nor the layout, and one mismatch even runs and gives "
    "wrong results.",
    holds_on="Every GPU: it is a rule of the API.",
    reproducer=INT8.replace(layout="NCHW"),
)
def layout_dtype(seen: ConvObservation) -> Diagnosis:
    if seen.api == "cudnn" and not seen.layout_fits and (seen.may_be_refused or seen.correct is False):
        return f"cuDNN has no {seen.dtype} convolution in {seen.layout}.", [to_plain_nhwc(seen)]
    return None


@failure_mode(
    "vector-layout",
    ConvObservation,
    harm="slow",
    lesson="01",
    title="The vectorized layout runs on CUDA cores",
    cause="INT8x4 uses `dp4a`, a four-element dot product on the CUDA cores. INT8x32 ran on Tensor Cores on Turing "
    "and Ampere, but on Hopper cuDNN uses a generic kernel for it. Hopper's fast int8 kernels read NHWC.",
    holds_on="Measured on an H100. On an RTX 3090, INT8x32 is reported to be the fix, so try both there.",
    measured_on=HOPPER,
    fitted_to_cudnn="9.19",
    reproducer=INT8X32,
)
def vector_layout(seen: ConvObservation) -> Diagnosis:
    if not (seen.is_vector and seen.descriptors_fit and seen.may_use_cuda_cores and seen.gpu_takes_dtype):
        return None
    if seen.dtype == "int8x32" and seen.is_before_hopper and (not seen.has_run or seen.math_forbids_tensor_cores):
        return None
    changes = [to_plain_nhwc(seen)]
    if seen.dtype == "int8x4" and seen.is_before_hopper:
        changes.insert(0 if seen.device.arch == RTX_30 else 1, change(RELAYOUT, dtype="int8x32"))
    return f"{seen.dtype} in NCHW_VECT_C gets no Tensor Core kernel.", changes
