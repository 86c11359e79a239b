"""Probes: programs that measure something other than one operation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tcwork.model.code_hash import Code
from tcwork.model.measurement import LEFT_IN_L2, SHARED_GPU, WARM_L2, Device, TimingMethod

Progress = Callable[[str], None]


def silent(_doing: str) -> None:
    """Shows no progress."""


@dataclass(frozen=True)
class Probe:
    name: str
    text: str  # Python, which leaves plain data in the variable `readings`
    needs_fresh_process: bool = False
    parts: tuple[str, ...] = ()  # shorter programs, which give those readings between them, and are run in its place
    cuda: str = ""  # the kernels that it holds or runs, on which its readings depend too
    uses_timer: bool = True  # false if none of its readings depends on the timing method

    @property
    def code(self) -> Code:
        return Code(self.text, self.cuda)


@dataclass(frozen=True)
class ProbeResult:
    device: Device
    values: dict[str, Any]
    gpu_was_shared: bool = False
    timing_method: TimingMethod | None = None

    @property
    def warnings(self) -> tuple[str, ...]:
        doubts = {SHARED_GPU: self.gpu_was_shared, f"Recorded with {LEFT_IN_L2}.": self.timing_method == WARM_L2}
        return tuple(doubt for doubt, holds in doubts.items() if holds)
