"""What people type gives the clean experiment: in Python, on the command line and in a playground."""

import re
from functools import cache

import numpy as np
import pytest

import tcwork as tc
from tcwork.commands.cli import parse_experiment

DTYPES = {
    "fp16": "fp16 f16 half float16 torch.half torch.float16 cp.float16 __half CUDNN_DATA_HALF CUDA_R_16F c10::Half",
    "bf16": "bf16 Bfloat16 torch.bfloat16 CUDNN_DATA_BFLOAT16 c10::BFloat16 __nv_bfloat16 bfloat jnp.bfloat16",
    "fp32": "float f32 float32 CUDNN_DATA_FLOAT",
    "fp64": "double",
    "int8": "int8 s8 INT-8",
    "fp8": "fp8 e4m3 torch.float8_e4m3fn tl.float8e4nv fp8e4nv",
    "complex64": "cfloat complex64",
    "complex32": "ComplexHalf",
}
VALUES = [
    *((tc.Matmul, "dtype", typed, clean) for clean, spellings in DTYPES.items() for typed in spellings.split()),
    (tc.Matmul, "dtype", np.float16, "fp16"),
    (tc.Matmul, "dtype", np.dtype("float16"), "fp16"),
    (tc.Matmul, "dtype", float, "fp64"),
    (tc.Conv, "layout", "channels_last", "NHWC"),
    (tc.Conv, "math", "tensor_op", "TENSOR_OP_MATH"),
    (tc.Conv, "math", "1", "TENSOR_OP_MATH"),
    (tc.Matmul, "b_layout", "row-major", "row_major"),
    (tc.Wmma, "target_arch", "sm_75", "sm_75"),
    (tc.Wmma, "target_arch", "RTX 4070 Ti SUPER", "sm_89"),
    (tc.Gemm, "rung", "mma.sync", "swizzled"),
    (tc.Wmma, "target_arch", "NVIDIA GeForce RTX 3090", "sm_86"),
    (tc.Conv, "dtype", "CUDNN_DATA_INT8x4", "int8x4"),
    (tc.Conv, "dtype", "Int8x32", "int8x32"),
    (tc.Conv, "layout", "channels-last", "NHWC"),
    (tc.Conv, "layout", "torch.contiguous_format", "NCHW"),
    (tc.Conv, "layout", "CUDNN_TENSOR_NCHW_VECT_C", "NCHW_VECT_C"),
    (tc.Conv, "math", "CUDNN_TENSOR_OP_MATH", "TENSOR_OP_MATH"),
    (tc.Conv, "math", 3, "FMA_MATH"),
    (tc.Conv, "algo", "CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM", 0),
    (tc.Conv, "algo", "1", 1),
    (tc.Conv, "out_dtype", "half", "same"),
    (tc.Matmul, "b_layout", "ColumnMajor", "col_major"),
    (tc.Matmul, "autocast", True, "fp16"),
    (tc.Matmul, "autocast", None, "off"),
    (tc.Matmul, "tf32", "ON", True),
    (tc.Matmul, "n", "50,257", 50257),
    (tc.Matmul, "n", " 50_257", 50257),
    (tc.Matmul, "n", np.int64(12), 12),
    (tc.GraphMatmul, "engine", "CUDNN_HEUR_MODE_FALLBACK", "FALLBACK"),
    (tc.GraphMatmul, "engine", "12", 12),
    (tc.Attention, "target_arch", "SM86", "sm_86"),
    (tc.Attention, "target_arch", 3090, "sm_86"),
    (tc.Wmma, "target_arch", "RTX 2080 ti", "sm_75"),
    (tc.Wmma, "tile", "32×8×16", "32x8x16"),
]


@cache
def panel_of(kind):
    return tc.playground(kind())


def pasted(kind, text):
    panel = panel_of(kind)
    panel.select(kind())
    panel._controls.typed.value = text
    return panel.wait().experiment


@pytest.mark.parametrize(("kind", "field", "typed", "clean"), VALUES)
def test_a_value_in_any_case_and_with_stray_spaces(kind, field, typed, clean):
    value = getattr(kind(**{field: typed}), field)
    assert (value, type(value)) == (clean, type(clean))
    if isinstance(typed, str):
        wanted, text = kind(**{field: clean}), f" {field.upper()} = {typed.swapcase()} "
        assert (kind(text), parse_experiment(kind.kind, text.split()), pasted(kind, text)) == (wanted,) * 3


@pytest.mark.parametrize("text", ["M=512, N=4,096, K=14336", "512x4096x14336", " 512 × 4096 × 14_336 "])
def test_sizes(text):
    wanted = tc.Matmul(m=512, n=4096, k=14336)
    assert tc.Matmul(M=512, N=4096, K=14336) == tc.Matmul(text) == tc.Matmul(m=1).replace(text) == wanted
    assert parse_experiment("matmul", text.split()) == pasted(tc.Matmul, text) == wanted
    assert [panel_of(tc.Matmul).controls[name].value for name in "mnk"] == [512, 4096, 14336]


@pytest.mark.parametrize(
    ("text", "message"),
    [("k=0", "k must be a whole number from 1 .* got '0'"), ("dtype=hlaf", "mean half"), ("half", "name=value")],
)
def test_a_bad_paste_is_named_and_is_left_in_the_box_and_blocks_nothing(text, message):
    with pytest.raises(tc.BadInput, match=message):
        pasted(tc.Matmul, text)
    panel = panel_of(tc.Matmul)
    assert panel._controls.typed.value == text
    panel.controls["dtype"].value = "bf16"
    assert panel.wait().experiment == tc.Matmul(dtype="bf16")


@pytest.mark.parametrize(
    "make", [lambda: tc.Matmul(m=1, M=2), lambda: tc.Matmul("k=1", k=2), lambda: tc.Matmul(512, 8)]
)
def test_a_size_given_twice_or_without_its_name_is_refused(make):
    with pytest.raises(tc.BadInput, match=r"given twice|by name"):
        make()


def test_a_sweep_without_end_is_refused():
    with pytest.raises(tc.BadInput, match="at most 1,000,000 runs"):
        tc.sweep(tc.Matmul(), m=range(1, 10**12))


def complaint(kind, **fields):
    with pytest.raises(tc.BadInput) as raised:
        kind(**fields)
    return str(raised.value)


@pytest.mark.parametrize("kind", [tc.Matmul, tc.Triton, tc.Conv, tc.Wmma, tc.Attention])
def test_a_type_that_has_no_experiment_is_not_taken_for_a_typo_of_another(kind):
    four_bits = ["fp4", "NVFP4", "mxfp4", "nf4", "torch.float4_e2m1fn_x2"]
    for dtype in [*four_bits, "fp6", "mxfp8", "uint8", "int4", "int16", "float8_e5m2fnuz", "float8_e8m0fnu"]:
        said = complaint(kind, dtype=dtype)
        assert "no experiment in this type" in said
        assert ("Did you mean" in said, "Lesson 12" in said) == (False, dtype in four_bits)
    assert "Did you mean float16?" in complaint(kind, dtype="flaot16")


@pytest.mark.parametrize(
    ("kind", "field", "dtype"),
    [(tc.Attention, "dtype", "fp8"), (tc.Triton, "dtype", "fp64"), (tc.Triton, "precision", "fp16")],
)
def test_a_type_that_is_offered_elsewhere_is_not_taken_for_a_typo(kind, field, dtype):
    assert complaint(kind, **{field: dtype}).endswith(f"got {dtype!r}.")


@pytest.mark.parametrize(
    ("kind", "dtype", "then", "settings"),
    [
        *((tc.Triton, e5m2, tc.Matmul, 4) for e5m2 in ("e5m2", "torch.float8_e5m2", "tl.float8e5")),
        (tc.Matmul, "FP8_E5M2", tc.Matmul, 4),
        (tc.Wmma, "float", tc.Wmma, 1),
    ],
)
def test_the_settings_that_are_offered_for_a_type_run(kind, dtype, then, settings):
    offered = re.findall(r"\w+=\w+", complaint(kind, dtype=dtype))
    result = tc.run(then(" ".join(offered)))
    assert (len(offered), result.correct, result.experiment.ignored_fields()) == (settings, True, [])


@pytest.mark.parametrize(("kind", "switch"), [(tc.Matmul, "tf32=True"), (tc.Triton, "precision=tf32")])
def test_tf32_as_a_data_type_leads_to_the_switch(kind, switch):
    assert switch in complaint(kind, dtype="tf32")
    assert tc.run(kind(f"dtype=fp32 {switch}")).verdict == "tensor-cores"
