"""What each card's Tensor Cores can do. These are published figures, not our measurements."""

from __future__ import annotations

import re

from tcwork.measurement import Device

_FIRST_CAPABILITY = {
    "fp16": (7, 0),
    "int8": (7, 2),
    "bf16": (8, 0),
    "tf32": (8, 0),
    "fp64": (8, 0),
    "fp8": (8, 9),
}
_WITH_FP64_CORES = {(8, 0), (9, 0), (10, 0)}
# TU116 and TU117 report compute capability 7.5, yet have no Tensor Cores.
_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16\d\d|\bT(400|500|550|600|1000|1200|2000)\b|MX[45]50|CMP 30HX")

# Dense TFLOP/s (TOP/s for int8) at boost clock, with fp32 accumulation; by a pattern for the card's name.
_HOPPER_SXM = {"fp16": 989, "bf16": 989, "tf32": 495, "int8": 1979, "fp8": 1979, "fp64": 67}
_PEAKS: dict[str, dict[str, float]] = {
    r"H100 (80GB HBM3|SXM)|\bH200$": dict(_HOPPER_SXM),
    r"A100-SXM": {"fp16": 312, "bf16": 312, "tf32": 156, "int8": 624},
    r"\bB200\b": {"fp16": 2250, "bf16": 2250, "tf32": 1125, "int8": 4500, "fp8": 4500},
    r"V100-SXM": {"fp16": 125},
    r"\bT4$": {"fp16": 65, "int8": 130},
    r"\bL4$": {"fp16": 121, "bf16": 121},
    r"RTX 2080 Ti$": {"fp16": 53.8, "int8": 215},
    r"RTX 3090$": {"fp16": 71.2, "bf16": 71.2},
    r"RTX 4090$": {"fp16": 165, "bf16": 165, "tf32": 82.6, "int8": 661, "fp8": 330},
    r"RTX 5090$": {"fp16": 209.5, "bf16": 209.5, "tf32": 104.8, "int8": 838, "fp8": 419},
}
_GIGABYTES_A_SECOND = {
    r"H100 (80GB HBM3|SXM)": 3350, r"\bH200$": 4800, r"\bB200\b": 8000, r"V100-SXM": 900, r"\bT4$": 320,
    r"RTX 4090$": 1008, r"RTX 5090$": 1792,
}  # fmt: skip
# The most multiply-adds that one multiprocessor of any generation does in a clock without Tensor Cores.
_PLAIN_PER_CLOCK = {"fp64": 64, "tf32": 128, "fp16": 256, "bf16": 256, "fp8": 256, "int8": 512}


def has_tensor_cores(device: Device) -> bool:
    return device.capability >= (7, 0) and not _WITHOUT_TENSOR_CORES.search(device.name)


def multiplies(device: Device, dtype: str) -> bool:
    """Whether the card's Tensor Cores take this input type."""
    if dtype == "fp64":
        return device.capability in _WITH_FP64_CORES
    return has_tensor_cores(device) and compiles(device, dtype)


def compiles(device: Device, dtype: str) -> bool:
    """Whether the architecture has matrix instructions for this type, fast or not."""
    return device.capability >= _FIRST_CAPABILITY[dtype]


def tensor_peak_tflops(device: Device, dtype: str) -> float | None:
    return next((peaks.get(dtype) for pattern, peaks in _PEAKS.items() if re.search(pattern, device.name)), None)


def bandwidth_gb_s(device: Device) -> float | None:
    return next((rate for pattern, rate in _GIGABYTES_A_SECOND.items() if re.search(pattern, device.name)), None)


def plain_ceiling_tflops(device: Device, dtype: str) -> float:
    """An upper bound for the plain cores, from the card's own size and clock."""
    return 2 * _PLAIN_PER_CLOCK[dtype] * device.multiprocessors * device.clock_mhz / 1e6
