"""Reads the arguments of PyTorch's operators as the facts that rules need, and as an experiment where one is exact."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from tcwork.auditing.trace import Call
from tcwork.diagnosis.inference import with_math_dtype
from tcwork.errors import BadInput
from tcwork.experiments import Attention, Conv, Experiment, Matmul
from tcwork.experiments.vocabulary import DTYPES, canonical

Facts = dict[str, Any]

# By operator, the place of A or of the images among its arguments. B, or the filter, follows.
PRODUCTS = {
    "mm": 0, "bmm": 0, "_int_mm": 0, "_scaled_mm": 0, "_scaled_mm_v2": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1,
    "baddbmm_": 1, "_addmm_activation": 1,
}  # fmt: skip
CONVOLUTIONS = {"convolution": 0, "_convolution": 0, "cudnn_convolution": 0, "convolution_backward": 1}
_OTHER_MATRIX_WORK = re.compile(r"(add)?mv_?|addbmm_?|v?dot|_cudnn_rnn\w*|\w*grouped_mm\w*|_weight_int\w+_mm")
_TYPE_NAMES = {"signed char": "int8", "c10::complex<float>": "complex64", "c10::complex<c10::Half>": "complex32"}


class Tensor(NamedTuple):
    dims: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: str | None


@dataclass(frozen=True)
class Reading:
    facts: Facts
    experiment: Experiment | None = None
    shapes: str = ""

    def repeated(self, calls: int) -> Reading:
        """The same product, as one of a loop of them."""
        loop = {"method": "loop", "batch": calls}
        return Reading(self.facts | loop, self.experiment and _experiment(Matmul, self.facts | loop), self.shapes)


def kind_of(call: Call) -> str | None:
    """matmul, conv or attention; "other" for matrix work that no rule covers."""
    name = call.name.removeprefix("aten::")
    if name == call.name:
        return None
    if name in PRODUCTS:
        return "matmul"
    if "scaled_dot_product" in name or re.match("_(flash|efficient|cudnn)_attention_", name):
        return "attention"
    if re.search("convolution|conv_depthwise|slow_conv|thnn_conv", name):
        return "conv"
    return "other" if _OTHER_MATRIX_WORK.fullmatch(name) else None


def tensors(call: Call) -> list[Tensor]:
    found = (_tensor(call, place) for place in range(len(call.dims)))
    return [tensor for tensor in found if tensor]


def read(call: Call, known: Mapping[str, Any]) -> Reading:
    """`known` holds the facts that the arguments do not: flags and addresses, or a type read from a kernel's name."""
    reader = {"matmul": _product, "conv": _convolution, "attention": _attention}.get(kind_of(call) or "")
    with suppress(TypeError, ValueError, IndexError, ZeroDivisionError):  # arguments of an unknown form
        if reader and (reading := reader(call, dict(known))):
            return reading
    return Reading(with_math_dtype(dict(known)), shapes=", ".join(shape_text(t.dims) for t in tensors(call)[:3]))


def _product(call: Call, facts: Facts) -> Reading | None:
    name = call.name.removeprefix("aten::")
    a, b = _tensor(call, PRODUCTS[name]), _tensor(call, PRODUCTS[name] + 1)
    if not (a and b and (dtype := a.dtype or facts.get("dtype"))):
        return None
    (*batches, m, k), n = a.dims, b.dims[-1]
    batch = math.prod(batches)
    facts = {"method": "plain", "data": "random"} | facts | {"dtype": dtype, "m": m, "n": n, "k": k, "batch": batch}
    shapes = f"{f'{batch} of ' * (batch > 1)}{m}×{k} by {k}×{n}"
    is_exact = name in ("mm", "bmm", "_int_mm", "_scaled_mm") and a.dtype == b.dtype and not facts.get("b_offset")
    if name == "addmm" and (bias := _tensor(call, 0)):
        is_exact = facts["bias"] = bias.dims == (n,) and not facts.get("b_offset")
    if a.strides and b.strides:
        (facts["a_layout"], a_pitch), (facts["b_layout"], b_pitch) = _matrix_layout(a), _matrix_layout(b)
        facts["pitches"] = [pitch for pitch in (a_pitch, b_pitch) if pitch]
        is_exact = is_exact and all(map(_is_packed, (a, b)))
    is_exact = is_exact and "a_layout" in facts and ("tf32" in facts or dtype not in ("fp32", "complex64"))
    return Reading(with_math_dtype(facts), _experiment(Matmul, facts) if is_exact else None, shapes)


def _matrix_layout(matrix: Tensor) -> tuple[str, int]:
    """And the distance between its lines, if that is not their length."""
    assert matrix.strides
    (rows, columns), (down, across) = matrix.dims[-2:], matrix.strides[-2:]
    if down == 1 and across != 1 and rows > 1:
        return "col_major", across if across != rows and columns > 1 else 0
    # PyTorch packs a matrix that is contiguous in neither direction.
    return "row_major", down if across == 1 and down != columns and rows > 1 else 0


def _is_packed(tensor: Tensor) -> bool:
    assert tensor.strides
    ordered = sorted((stride, size) for size, stride in zip(tensor.dims, tensor.strides, strict=True) if size > 1)
    is_dense = all(stride == math.prod(size for _, size in ordered[:at]) for at, (stride, _) in enumerate(ordered))
    return is_dense and (len(tensor.dims) != 3 or tensor.dims[0] == 1 or tensor.strides[0] == ordered[-1][0])


def _convolution(call: Call, facts: Facts) -> Reading | None:
    name = call.name.removeprefix("aten::")
    if name not in CONVOLUTIONS:
        return None
    at = CONVOLUTIONS[name]
    images, filters = _tensor(call, at), _tensor(call, at + 1)
    if not (images and filters and (dtype := images.dtype or facts.get("dtype"))):
        return None
    settings = call.values[at + 3 :] if name != "cudnn_convolution" else []
    (n, c, *extents), (k, per_group, *window) = images.dims, filters.dims
    stride, border, dilation = [_numbers(text) for text in settings[:3]] or ([], [], [])
    is_transposed = "True" in settings[3:4]
    groups = int(settings[5]) if settings[5:] else max(c // per_group, 1)
    k = per_group * groups if is_transposed else k
    facts |= {"api": "torch", "dtype": dtype, "c": c, "k": k, "groups": groups, "r": max(window), "rank": len(window)}
    if stride:
        outputs = math.prod(extents) // (1 if is_transposed else math.prod(stride))
        facts["operations"] = 2 * n * k * outputs * c // groups * math.prod(window)
    if images.strides:
        facts["layout"] = "NHWC" if any(map(_is_channels_last, (images, filters))) else "NCHW"
    shapes = f"{shape_text(images.dims)} with {shape_text(filters.dims)}" + f", {groups} groups" * (groups > 1)

    is_forward_2d = name == "convolution" and len(window) == 2 and not is_transposed and set(dilation) == {1}
    is_square = len(set(window)) == len(set(stride)) == len(set(border)) == 1
    if not (is_forward_2d and is_square and border[0] in (0, window[0] // 2) and images.strides and _is_packed(images)):
        return Reading(with_math_dtype(facts), shapes=shapes)
    fields = facts | {"n": n, "h": extents[0], "w": extents[1], "stride": stride[0]}
    fields["border"] = "half" if border[0] == window[0] // 2 else "none"
    return Reading(with_math_dtype(facts), _experiment(Conv, fields), shapes)


def _is_channels_last(tensor: Tensor) -> bool:
    return bool(tensor.strides and tensor.strides[1] == 1 and tensor.strides[-1] == tensor.dims[1] > 1)


def _attention(call: Call, facts: Facts) -> Reading | None:
    at = int("backward" in call.name)
    q, k, v = (_tensor(call, at + place) for place in range(3))
    if not (q and k and v and q.dtype and len(q.dims) == 4):
        typed = {"dtype": q.dtype} if q and q.dtype else {}
        return Reading(with_math_dtype({"backend": "auto"} | facts | typed), shapes=shape_text(q.dims) if q else "")
    batch, heads, seq, head_dim = q.dims
    is_whole_call = call.name == "aten::scaled_dot_product_attention"
    mask = "tensor" if _tensor(call, 3) else "causal" if call.values[5:6] == ["True"] else "none"
    facts = {"backend": "auto"} | facts | {"path": "torch", "dtype": q.dtype, "head_dim": head_dim}
    facts |= {"mask": mask} if is_whole_call else {}
    shapes = f"{batch} × {heads} heads of {seq}×{head_dim}" + f", {k.dims[2]} keys" * (k.dims[2] != seq)
    # The experiment has no dropout, and its mask tensor is the causal triangle.
    is_exact = is_whole_call and q.dims == k.dims == v.dims and mask != "tensor" and call.values[4:5] == ["0."]
    experiment = _experiment(Attention, facts | {"batch": batch, "heads": heads, "seq": seq}) if is_exact else None
    return Reading(with_math_dtype(facts), experiment, shapes)


def _experiment(kind: type[Experiment], facts: Facts) -> Experiment | None:
    """None if a value is out of range, or a layout or a bias would be ignored."""
    with suppress(BadInput):
        whole = kind(**{name: value for name, value in facts.items() if name in kind.specs()})
        if not {"a_layout", "bias"} & set(whole.ignored_fields()):
            return kind.from_fields(whole.active_fields())
    return None


def _tensor(call: Call, place: int) -> Tensor | None:
    dims, strides = (_sizes(given[place]) if place < len(given) else None for given in (call.dims, call.strides))
    if not dims:
        return None
    typed = str(call.types[place]) if place < len(call.types) else ""
    dtype = _TYPE_NAMES.get(typed) or ("fp8" if "float8" in typed.lower() else canonical(typed, DTYPES))
    return Tensor(dims, strides if strides and len(strides) == len(dims) else None, dtype)


def _sizes(given: object) -> tuple[int, ...] | None:
    return tuple(given) if isinstance(given, list) and all(type(size) is int for size in given) else None


def _numbers(text: object) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", str(text))]


def shape_text(dims: Sequence[int]) -> str:
    return "×".join(map(str, dims))
