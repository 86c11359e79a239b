"""The names of dtypes, layouts and math types, and the ways in which people spell them."""

from __future__ import annotations

import re
from collections.abc import Mapping

Spellings = Mapping[str, str]  # canonical name -> its other spellings, separated by spaces

ITEM_BYTES = {
    "fp64": 8, "fp32": 4, "tf32": 4, "fp16": 2, "bf16": 2, "fp8": 1,
    "int8": 1, "int8x4": 1, "int8x32": 1, "int32": 4, "complex64": 8, "complex32": 4,
}  # fmt: skip
VECTOR_WIDTH = {"int8x4": 4, "int8x32": 32}

DTYPES: Spellings = {
    "fp64": "f64 float64 double 64f",
    "fp32": "f32 float32 float single 32f",
    "tf32": "tfloat32 tensorfloat32",
    "fp16": "f16 float16 half 16f",
    "bf16": "bfloat16 16bf",
    "fp8": "e4m3 fp8e4m3 float8 float8e4m3fn 8fe4m3",
    "int8": "s8 i8 8i char",
    "int8x4": "s8x4",
    "int8x32": "s8x32",
    "complex64": "cfloat complexfloat c64",
    "complex32": "chalf complexhalf c32",
}
TENSOR_LAYOUTS: Spellings = {
    "NCHW": "contiguous contiguous_format channels_first",
    "NHWC": "channels_last",
    "NCHW_VECT_C": "vect_c",
}
MATRIX_LAYOUTS: Spellings = {"row_major": "row c", "col_major": "col column column_major f"}
MATH_TYPES: Spellings = {
    "DEFAULT_MATH": "default 0",
    "TENSOR_OP_MATH": "tensor_op 1",
    "TENSOR_OP_MATH_ALLOW_CONVERSION": "allow_conversion tensor_op_allow_conversion 2",
    "FMA_MATH": "fma 3",
}
HEURISTIC_MODES: Spellings = {"A": "heuristic heuristics auto", "B": "", "FALLBACK": "", "INSTANT": ""}


def _geforce(series: int, *models: int) -> str:
    return " ".join(f"{series}{model}{variant}" for model in models for variant in ("", "ti", "super", "tisuper"))


ARCHITECTURES: Spellings = {
    "native": "none auto",
    "sm_70": "70 v100",
    "sm_75": f"75 t4 {_geforce(20, 60, 70, 80)}",
    "sm_80": "80 a100 a30",
    "sm_86": f"86 a10 a10g a40 {_geforce(30, 50, 60, 70, 80, 90)}",
    "sm_89": f"89 l4 l40 l40s {_geforce(40, 50, 60, 70, 80, 90)}",
    "sm_90": "90 h100 h200",
    "sm_120": f"120 {_geforce(50, 50, 60, 70, 80, 90)}",
}
BOOLEANS: Spellings = {"true": "yes on 1", "false": "no off 0"}

# Namespaces that carry no meaning, as they look once squashed.
_PREFIXES = (
    "", "torch", "cp", "cupy", "np", "numpy", "c10", "at", "nv", "wmma", "nvcudawmma", "cudar", "sdpbackend",
    "cudnn", "cudnndata", "cudnntensor", "cudnnheurmode", "heurmode", "mode", "cudnnconvolutionfwdalgo",
    "nvidia", "rtx", "geforcertx", "nvidiageforcertx", "tesla",
)  # fmt: skip


def dtypes(*names: str) -> Spellings:
    return {name: DTYPES[name] for name in names}


def architectures(*names: str) -> Spellings:
    return {name: ARCHITECTURES[name] for name in ("native", *names)}


def canonical(value: object, spellings: Spellings) -> str | None:
    """The name that `value` spells, if any. Dtype objects count by their names."""
    if value is float:
        value = "float64"  # as torch and NumPy read it; the word "float" is C's
    typed = _squash(getattr(value, "__name__", None) or str(value))
    stems = [typed.removeprefix(prefix) for prefix in _PREFIXES if typed.startswith(prefix)]
    for stem in stems:
        for name, others in spellings.items():
            if stem in map(_squash, (name, *others.split())):
                return name
    return None


def _squash(text: str) -> str:
    return re.sub(r"[\s_.:'\"]|(?<=\w)-", "", text.lower()).replace("×", "x")
