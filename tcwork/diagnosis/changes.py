"""The changes that both the rules and messages.toml offer."""

from __future__ import annotations

from dataclasses import replace

from tcwork.diagnosis.failure_mode import Change, change, padding
from tcwork.diagnosis.pasted import FP16_TRAINING_LINES
from tcwork.diagnosis.switches import AUTOCAST_FP16, MATMUL_TF32

ROUNDS_TO_TF32 = "Inputs are rounded to TF32."
ROUNDS_TO_FP16 = "Inputs are rounded to fp16, whose largest value is 65,504."
ALLOW_TF32 = MATMUL_TF32.change(ROUNDS_TO_TF32, tf32=True)
_AS_REAL_LINE = """\
left, pairs = torch.view_as_real(a).half().flatten(-2), torch.view_as_real(b).half()
turned = torch.stack([-pairs[..., 1], pairs[..., 0]], dim=-1)
right = torch.stack([pairs.flatten(-2), turned.flatten(-2)], dim=-2).flatten(-3, -2)
c = torch.view_as_complex((left @ right).float().unflatten(-1, (-1, 2)))  # for inference; see lesson 03"""
AS_REAL = Change(
    {"method": "real-fp16"},
    f"The time includes packing the inputs. {ROUNDS_TO_FP16}",
    _AS_REAL_LINE,
    training_line="",  # small gradients would underflow
)
FP16_AUTOCAST = replace(AUTOCAST_FP16.change(ROUNDS_TO_FP16, dtype="fp16"), training_line=FP16_TRAINING_LINES)

_TRANSPOSE_LINE = "b = b.mT.contiguous().mT  # once, when the weights are loaded"
TRANSPOSE_B = change("Storing B transposed is a one-time cost.", line=_TRANSPOSE_LINE, b_layout="col_major")
_LOOP_LINES = {
    "int8": "c = [torch._int_mm(x, y) for x, y in zip(a, b)]",
    "fp8": "c = [torch._scaled_mm(x, y, a_scale, b_scale, out_dtype=torch.bfloat16) for x, y in zip(a, b)]",
}

_ANY_BACKEND_LINES = """\
from torch.nn.attention import SDPBackend as Backend, sdpa_kernel
with sdpa_kernel([Backend.CUDNN_ATTENTION, Backend.FLASH_ATTENTION, Backend.EFFICIENT_ATTENTION, Backend.MATH]):
    ...  # your call as it is, in place of any sdpa_kernel block that allows fewer backends"""
ANY_BACKEND = change(line=_ANY_BACKEND_LINES, backend="auto")
_CAUSAL_LINE = """\
# Only if the mask is the causal one, and hides no padding. options: the call's other arguments, such as dropout_p.
out = F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)"""
CAUSAL_FLAG = change(line=_CAUSAL_LINE, mask="causal")
_PAD_LINE = """\
d = q.shape[-1]
options = {"scale": d**-0.5, **options}  # options: the call's other arguments, such as attn_mask or is_causal
q, k, v = (F.pad(x, (0, -d % 8)) for x in (q, k, v))
out = F.scaled_dot_product_attention(q, k, v, **options)[..., :d]"""
PAD_HEADS = padding(8, _PAD_LINE)


def loop_over_batch(dtype: str) -> Change:
    return change("Each matrix takes its own kernel launch.", line=_LOOP_LINES[dtype], method="loop")


def pad_operands(multiple: int) -> Change:
    """Pads each operand, for sizes that are unknown."""
    line = f"x = F.pad(x, (0, -x.shape[-1] % {multiple}, 0, -x.shape[-2] % {multiple}))  # each operand; then crop"
    return padding(multiple, line)


NAMED_CHANGES = {  # by their names in messages.toml
    "tf32": ALLOW_TF32,
    "as-real": AS_REAL,
    "fp16": change(ROUNDS_TO_FP16, dtype="fp16"),
    "fp16-autocast": FP16_AUTOCAST,
    "transpose-b": TRANSPOSE_B,
    "pad-to-16": pad_operands(16),
    "pad-to-32": pad_operands(32),
    "int8-loop": loop_over_batch("int8"),
    "fp8-loop": loop_over_batch("fp8"),
    "causal": CAUSAL_FLAG,
    "any-backend": ANY_BACKEND,
    "pad-heads": PAD_HEADS,
}
