"""Failure modes of convolutions."""

from __future__ import annotations

from tcwork.diagnosis.failure_mode import Change, Report, change, failure_mode, sign
from tcwork.diagnosis.observation import Observation
from tcwork.experiments import Conv
from tcwork.experiments.base import round_up
from tcwork.experiments.conv import ALGORITHMS
from tcwork.experiments.presets import INT8, INT8X32
from tcwork.experiments.vocabulary import ITEM_BYTES, VECTOR_WIDTH

_RELAYOUT = "Storing the tensors in the new layout is paid once."
_COPYING = "Copying the images into the padded buffer is in the time."
_TO_FP16 = change("The layer runs in fp16, with twice the bytes.", dtype="fp16")
_HOPPER = (9, 0)


def _is_vector(seen: Observation) -> bool:
    return seen["dtype"] in VECTOR_WIDTH


def _layout_fits(seen: Observation) -> bool:
    if seen["dtype"] == "int8":
        return bool(seen["layout"] == "NHWC")
    return _is_vector(seen) == bool(seen["layout"] == "NCHW_VECT_C")


def _is_depthwise(seen: Observation) -> bool:
    return bool(seen["groups"] > 1 and seen["c"] == seen["groups"])


def _could_use_tensor_cores(seen: Observation) -> bool:
    """Whether cuDNN has Tensor Core kernels at all for this type, layout and card."""
    if seen["dtype"] in ("fp64", "int8x4") or _is_depthwise(seen) or not _layout_fits(seen):
        return False
    return seen.card_takes_dtype and (seen["dtype"] != "int8x32" or seen.device.capability < _HOPPER)


def _math_forbids(seen: Observation) -> bool:
    math = seen.facts.get("math")
    return math == "FMA_MATH" or (math == "DEFAULT_MATH" and seen["dtype"] != "fp32")


def _odd_channels(seen: Observation, multiple: int) -> list[str]:
    return [name for name in "ck" if seen[name] // seen["groups"] % multiple]


def _descriptors_fit(seen: Observation) -> bool:
    """Whether any algorithm could take these types and sizes."""
    needed = VECTOR_WIDTH.get(seen["dtype"], 4 if seen["dtype"] == "int8" else 1)
    has_float_x32 = seen["dtype"] == "int8x32" and seen["out_dtype"] == "fp32"
    is_ragged = (seen["c"] % needed or seen["k"] % needed) if _is_depthwise(seen) else _odd_channels(seen, needed)
    return _layout_fits(seen) and not has_float_x32 and not is_ragged


def _to_nhwc(seen: Observation) -> Change:
    wanted = {"layout": "NHWC", "dtype": "int8" if _is_vector(seen) else seen["dtype"]}
    if _math_forbids(seen) and seen.card_takes_dtype:
        wanted["math"] = "TENSOR_OP_MATH"
    changed = {name: value for name, value in wanted.items() if value != seen[name]}
    return Change(changed, _RELAYOUT if "layout" in changed else "")


@failure_mode(
    "filter-reorder", "conv", harm="wrong", lesson="01",
    title="The filter is not in the order that cuDNN was told",
    cause="INT8x32 kernels read the filter in a permuted order. Either cuDNN permutes it (`DEFAULT_REORDER`), or you "
    "call `cudnnReorderFilterAndBias` once and set `NO_REORDER`. Mix the two, and the call still reports success.",
    holds_on="Any GPU with INT8x32. Measured on an H100.",
    reproducer=INT8X32.replace(reorder="NO_REORDER"),
)  # fmt: skip
def filter_reorder(seen: Observation) -> Report:
    mistakes = {
        "NO_REORDER": "`NO_REORDER` is set on a filter in natural order.",
        "twice": "The filter is permuted twice.",
    }
    if seen.may_have_run and not seen.correct and _layout_fits(seen) and seen["reorder"] in mistakes:
        return mistakes[seen["reorder"]], [change(reorder="DEFAULT_REORDER")]
    return None


@failure_mode(
    "layout-dtype", "conv", harm="refused", lesson="01",
    title="This type does not go with this layout",
    cause="The legacy API pairs them strictly: plain int8 needs NHWC, int8x4 and int8x32 need NCHW_VECT_C, and "
    "floating-point types need NCHW or NHWC. The status names neither, and one mismatch even runs, "
    "with wrong numbers.",
    holds_on="Every GPU: it is a rule of the API.",
    reproducer=INT8.replace(layout="NCHW"),
    signs=[
        sign("INVALID_DATA_CONFIG", "cuDNN has no convolution for this combination of types and layouts."),
    ],
)  # fmt: skip
def layout_dtype(seen: Observation) -> Report:
    if seen["api"] == "cudnn" and not _layout_fits(seen) and (seen.may_be_refused or seen.correct is False):
        return f"cuDNN has no {seen['dtype']} convolution in {seen['layout']}.", [_to_nhwc(seen)]
    return None


@failure_mode(
    "vector-layout", "conv", harm="slow", lesson="01",
    title="The vector layout leads to plain cores",
    cause="INT8x4 feeds `dp4a`, a four-way dot product on the plain cores. INT8x32 was the way to Tensor Cores on "
    "Turing and Ampere, but on Hopper cuDNN serves it with a general kernel. There the fast int8 kernels read NHWC.",
    holds_on="Measured on an H100. On an RTX 3090, INT8x32 is reported to be the cure: run both there.",
    reproducer=INT8X32,
)  # fmt: skip
def vector_layout(seen: Observation) -> Report:
    if not (_is_vector(seen) and _descriptors_fit(seen) and seen.may_be_plain and seen.card_takes_dtype):
        return None
    is_older = seen.device.capability < _HOPPER
    if seen["dtype"] == "int8x32" and is_older and (not seen.has_run or _math_forbids(seen)):
        return None
    changes = [_to_nhwc(seen)]
    if seen["dtype"] == "int8x4" and is_older:
        changes.append(change(_RELAYOUT, dtype="int8x32"))
    return f"{seen['dtype']} in NCHW_VECT_C gets no Tensor Core kernel on this card.", changes


@failure_mode(
    "math-type", "conv", harm="slow", lesson="01",
    title="The math type forbids Tensor Cores",
    cause="A new convolution descriptor has `DEFAULT_MATH`, which allows TF32 and no other Tensor Core type. "
    "`FMA_MATH` allows none. `TENSOR_OP_MATH` is permission, not a promise: the kernel that ran is the evidence.",
    holds_on="The legacy API. Measured on an H100 with cuDNN 9.",
    reproducer=INT8.replace(math="DEFAULT_MATH"),
    signs=[
        sign(r"^(?!.*TENSOR_OP_MATH)(?=.*val=CUDNN_DATA_(?:HALF|INT8|BFLOAT16)).*val=CUDNN_(?:DEFAULT|FMA)_MATH",
             "The log shows a narrow type, and no math type that allows Tensor Cores.", change(math="TENSOR_OP_MATH")),
    ],
)  # fmt: skip
def math_type(seen: Observation) -> Report:
    if _math_forbids(seen) and seen.may_be_plain and _could_use_tensor_cores(seen):
        cost = "Inputs are rounded to TF32." if seen["dtype"] == "fp32" else ""
        return f"`{seen['math']}` keeps {seen['dtype']} on the plain cores.", [change(cost, math="TENSOR_OP_MATH")]
    return None


@failure_mode(
    "algorithm", "conv", harm="slow", lesson="01",
    title="The algorithm is the wrong one",
    cause="Only forward algorithms 1 and 7 have Tensor Core kernels, and most others take few types and layouts. "
    "The v7 list includes unsupported entries, so read each status; its `mathType` does not say what will run.",
    holds_on="The legacy API. Measured on an H100 with cuDNN 9.",
    reproducer=INT8.replace(algo=0),
)  # fmt: skip
def algorithm(seen: Observation) -> Report:
    if seen["algo"] in ("auto", 1) or not _descriptors_fit(seen) or (seen["algo"] == 7 and not seen.has_run):
        return None
    name = f"Algorithm {seen['algo']}, `{ALGORITHMS[seen['algo']]}`,"
    if seen.has_run and seen.may_be_refused:
        return f"{name} does not support {seen['dtype']} in {seen['layout']} at this shape.", [change(algo=1)]
    if seen.may_be_plain and _could_use_tensor_cores(seen):
        return f"{name} has no Tensor Core kernel for this call.", [change(algo=1)]
    return None


@failure_mode(
    "channel-multiple", "conv", harm="slow", lesson="01",
    title="The channels do not fill 16-byte loads",
    cause="Tensor Core kernels read channels 16 bytes at a time: 16 int8, 8 halves or 4 floats. For floating-point "
    "types cuDNN pads on every call, or takes a slower Tensor Core kernel. For int8 it does neither: it falls back "
    "to plain cores, and refuses counts that are no multiple of 4.",
    holds_on="Measured on an H100 with cuDNN 9.",
    reproducer=INT8.replace(c=132),
    signs=[
        sign(r"Reason: c % (?:4|32)\b", "The channels do not fill whole vectors.", change(pad_to=32)),
    ],
)  # fmt: skip
def channel_multiple(seen: Observation) -> Report:
    if not _layout_fits(seen) or (seen["api"], seen["dtype"]) == ("torch", "int8"):
        return None
    multiple = VECTOR_WIDTH.get(seen["dtype"]) or 16 // ITEM_BYTES[seen["dtype"]]
    odd = _odd_channels(seen, multiple)
    if not (odd and _channels_hurt(seen)):
        return None
    counts = " and ".join(f"{name.upper()} = {seen[name] // seen['groups']}" for name in odd)
    per_group = " in each group" if seen["groups"] > 1 else ""
    detail = f"{counts}{per_group}: {seen['dtype']} wants multiples of {multiple}."
    if _is_vector(seen):
        return detail, [_to_nhwc(seen)]
    if seen["groups"] > 1:
        return detail, [_TO_FP16] if seen["dtype"] == "int8" else []
    if seen["layout"] == "NCHW":
        return detail, [change(_RELAYOUT, layout="NHWC")]
    widened = Change(
        {name: round_up(seen[name], multiple) for name in odd},
        "The layer itself gets the extra channels, which is paid once.",
    )
    padded = change(_COPYING, pad_to=multiple)
    # cuDNN already pads floats on every call, so only int8 gains by a copy of ours.
    return detail, [padded, widened] if seen["dtype"] == "int8" else [widened]


def _channels_hurt(seen: Observation) -> bool:
    if _is_vector(seen):
        return seen.may_be_refused or seen.status == "crashed"  # a part of a vector in a group can kill cuDNN
    if seen["dtype"] == "int8" and seen.may_be_refused and not _descriptors_fit(seen):
        return True
    if not _could_use_tensor_cores(seen):
        return False
    if seen["dtype"] == "int8":
        return seen.may_be_plain
    # From NCHW, the transposes pad for free.
    return seen.may_have_run if seen["layout"] == "NHWC" else seen.has_run and seen.may_be_plain


@failure_mode(
    "int8-shape", "conv", harm="slow", lesson="01",
    title="No int8 Tensor Core kernel covers this shape",
    cause="Multiples of 16 are needed, but not always enough. Each kernel covers a range of shapes, and outside all "
    "of them cuDNN falls back to a general one without a word. The 16-bit kernels cover far more.",
    holds_on="Seen on an H100 with cuDNN 9.19 for 7 × 7 filters, small groups, and 144 channels in narrow images.",
    reproducer=INT8.replace(r=7),
)  # fmt: skip
def int8_shape(seen: Observation) -> Report:
    if seen["dtype"] != "int8" or not seen.may_be_plain or not _could_use_tensor_cores(seen):
        return None
    if seen["r"] > 5:
        return f"A {seen['r']} × {seen['r']} filter.", [_TO_FP16]
    other_causes = (math_type, algorithm, channel_multiple, output_dtype)
    if seen.verdict != "cuda-cores" or any(rule(seen) for rule in other_causes):
        return None
    changes = []
    if seen["groups"] == 1 and _odd_channels(seen, 32):
        changes.append(change(_COPYING, pad_to=32))
    if seen.device.capability < _HOPPER and not _odd_channels(seen, 32):
        changes.append(change(_RELAYOUT, layout="NCHW_VECT_C", dtype="int8x32"))
    return "Nothing in the settings forbids Tensor Cores.", [*changes, _TO_FP16]


@failure_mode(
    "output-dtype", "conv", harm="slow", lesson="01",
    title="Float output rules out the int8 Tensor Core kernels",
    cause="The legacy API's int8 Tensor Core kernels scale their int32 sums by alpha and write int8. Asking for "
    "float output selects a general kernel, and with INT8x32 it is refused.",
    holds_on="Measured on an H100 with cuDNN 9.",
    reproducer=INT8.replace(out_dtype="fp32"),
)  # fmt: skip
def output_dtype(seen: Observation) -> Report:
    if seen["out_dtype"] != "fp32" or not _layout_fits(seen):
        return None
    if seen.may_be_refused if seen["dtype"] == "int8x32" else seen.may_be_plain and seen.card_takes_dtype:
        return f"{seen['dtype']} in, fp32 out.", [change("Outputs are rounded to int8.", out_dtype="same")]
    return None


@failure_mode(
    "layout-transposes", "conv", harm="slow", lesson="01",
    title="cuDNN converts the layout on every call",
    cause="The Tensor Core kernels want the channels innermost. Given NCHW, cuDNN transposes the inputs, convolves "
    "and transposes back. In PyTorch, `.to(memory_format=torch.channels_last)` on model and input avoids that.",
    holds_on="Documented from Volta on. Measured on an H100.",
    reproducer=Conv(layout="NCHW"),
)  # fmt: skip
def layout_transposes(seen: Observation) -> Report:
    if seen.facts.get("layout", "NCHW") != "NCHW":
        return None
    if not seen.has_run and (not _could_use_tensor_cores(seen) or _math_forbids(seen)):
        return None
    if seen.known_device and "math_dtype" in seen.facts and not seen.card_takes_dtype:
        return None  # some plain kernels transpose too, and another layout would not help them
    if seen.may_have_launched("nchwToNhwc", "nhwcToNchw"):
        return "Transposes to and from NHWC surround the convolution.", [change(_RELAYOUT, layout="NHWC")]
    return None


@failure_mode(
    "depthwise", "conv", harm="slow", lesson="01",
    title="A depthwise convolution holds no matrix product",
    cause="Each output channel reads one input channel, so there is no sum over channels to give to Tensor Cores. "
    "The work is bound by memory, and plain cores are the right tool. The layout still matters.",
    holds_on="Every GPU. Measured on an H100.",
    reproducer=Conv(layout="NCHW", groups=128),
)  # fmt: skip
def depthwise(seen: Observation) -> Report:
    if _is_depthwise(seen) and seen.may_be_plain and _layout_fits(seen):
        changes = [change(_RELAYOUT, layout="NHWC")] if seen["layout"] == "NCHW" else []
        return f"{seen['groups']} groups of one channel each.", changes
    return None


@failure_mode(
    "cudnn-bypassed", "conv", harm="slow", lesson="01",
    title="PyTorch does not use cuDNN",
    cause="With `torch.backends.cudnn.enabled = False`, PyTorch unfolds each image into a matrix and multiplies "
    "that. The product may be on Tensor Cores, but the unfolding costs more than it does.",
    holds_on="Every GPU. Measured on an H100.",
    reproducer=Conv(api="torch", cudnn=False),
)  # fmt: skip
def cudnn_bypassed(seen: Observation) -> Report:
    if not seen["cudnn"] and seen.may_have_run:
        return "cuDNN is disabled.", [change(cudnn=True)]
    return None
