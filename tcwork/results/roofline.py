"""The least time that a GPU's published figures allow an experiment. It is a bound, and never a measurement."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tcwork.model import gpus
from tcwork.model.experiment import Experiment
from tcwork.model.measurement import Device

Limit = Literal["math", "memory"]


@dataclass(frozen=True)
class Bound:
    """The roofline's least time on one kind of cores."""

    cores: Literal["tensor-cores", "cuda-cores"]
    dtype: str  # that they multiply
    math_us: float
    memory_us: float

    @property
    def us(self) -> float:
        return max(self.math_us, self.memory_us)

    @property
    def by(self) -> Limit:
        return "math" if self.math_us >= self.memory_us else "memory"


def bounds(experiment: Experiment, device: Device) -> tuple[Bound, ...]:
    """The bounds on Tensor Cores, if they take its type, and on CUDA cores, the least first; none without figures."""
    bandwidth = gpus.bandwidth_gb_s(device)
    if bandwidth is None:
        return ()
    fields, dtype = experiment.active_fields(), experiment.math_dtype
    may_narrow = dtype == "tf32" and fields.get("math") == "TENSOR_OP_MATH_ALLOW_CONVERSION"
    narrowest = "fp16" if may_narrow else dtype
    memory_us = experiment.least_bytes / bandwidth / 1e3
    found = []
    if peak := gpus.tensor_peak_tflops(device, narrowest, str(fields.get("accumulate", "fp32"))):
        found.append(Bound("tensor-cores", narrowest, experiment.operations / peak / 1e6, memory_us))
    if peak := gpus.cuda_core_peak_tflops(device, dtype):
        found.append(Bound("cuda-cores", dtype, experiment.operations / peak / 1e6, memory_us))
    return tuple(sorted(found, key=lambda bound: bound.us))
