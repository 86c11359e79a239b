"""What is known about one operation. Rules read nothing else."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tcwork.diagnosis import cards
from tcwork.diagnosis.kernel_names import Verdict
from tcwork.experiments import Experiment
from tcwork.measurement import Device, Measurement, Status

_OUR_OWN_STAGES = ("memory check", "allocation")
MIXED_LIBRARIES = re.compile(r"CUDNN_STATUS_(SUBLIBRARY_)?VERSION_MISMATCH|cuDNN version incompatibility")


class MissingFact(LookupError):
    """A rule asked for something unknown, and so has nothing to say."""


@dataclass(frozen=True)
class Observation:
    operator: str
    facts: Mapping[str, Any] = field(default_factory=dict)  # named as the operator's experiment names them
    status: Status = "not-recorded"
    verdict: Verdict = "unknown"
    correct: bool | None = None
    kernel_names: tuple[str, ...] = ()
    error_text: str = ""  # the library's words; empty if it was never asked
    known_device: Device | None = None
    is_finite: bool | None = None

    def __getitem__(self, name: str) -> Any:
        if name not in self.facts:
            raise MissingFact(name)
        return self.facts[name]

    @property
    def device(self) -> Device:
        if self.known_device is None:
            raise MissingFact("device")
        return self.known_device

    @property
    def has_run(self) -> bool:
        return self.status != "not-recorded"

    @property
    def has_mixed_libraries(self) -> bool:
        return bool(MIXED_LIBRARIES.search(self.error_text))

    # Without a run each of these holds, and the rules give what they expect.

    @property
    def may_be_refused(self) -> bool:
        is_refused = self.status == "refused" and bool(self.error_text) and not self.has_mixed_libraries
        return is_refused or not self.has_run

    @property
    def may_have_run(self) -> bool:
        return not self.has_run or self.status == "ran"

    @property
    def may_be_plain(self) -> bool:
        return self.may_have_run and self.verdict != "tensor-cores"

    @property
    def card_takes_dtype(self) -> bool:
        return cards.multiplies(self.device, self["math_dtype"])

    def may_have_launched(self, *tokens: str) -> bool:
        return not self.has_run or any(token in name for name in self.kernel_names for token in tokens)


def observe(experiment: Experiment, measurement: Measurement, verdict: Verdict) -> Observation:
    return Observation(
        operator=experiment.kind,
        facts=experiment.facts(),
        status=measurement.status,
        verdict=verdict,
        correct=measurement.correct,
        kernel_names=tuple(kernel.name for kernel in measurement.kernels),
        error_text="" if measurement.stage in _OUR_OWN_STAGES else measurement.reason or "",
        known_device=measurement.device,
        is_finite=measurement.error is not None if measurement.status == "ran" else None,
    )
