"""What kernel names alone give away about the call and the card."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tcwork.diagnosis.kernel_names import input_type, moves_data, oldest_card, operator_of
from tcwork.measurement import Device


def facts_from_names(names: Iterable[str]) -> dict[str, Any]:
    products = [name for name in names if operator_of(name) and not moves_data(name) and "gcgemm" not in name]
    math_dtype = next(filter(None, map(input_type, products)), None)
    if math_dtype is None:
        return {}
    return with_math_dtype({"dtype": "fp32" if math_dtype == "tf32" else math_dtype})


def with_math_dtype(facts: dict[str, Any]) -> dict[str, Any]:
    if dtype := facts.get("dtype"):
        facts["math_dtype"] = {"fp32": "tf32", "complex64": "tf32", "complex32": "fp16"}.get(dtype, dtype)
    return facts


def likeliest_device(names: Iterable[str]) -> Device | None:
    """The oldest card that could have run them all, where newer ones would have picked other kernels."""
    names = list(names)
    number = max(filter(None, map(oldest_card, names)), default=0)
    if number >= 80:
        # Kernels for sm_80 also run on cards that have fp8, so a type in use shows more than the prefix does.
        number = max(number, 89) if "fp8" in map(input_type, names) else number
        return Device(f"card (sm_{number} or later)", divmod(number, 10), 0, 0, 0)
    if any(prefix in name for name in names for prefix in ("volta_", "turing_")):
        return Device("Volta or Turing card", (7, 5), 0, 0, 0)
    return None
