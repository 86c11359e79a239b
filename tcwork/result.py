"""What users hold: a measurement with its verdict and findings, and the measured fix."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, Literal

from tcwork.diagnosis import Finding, cards, diagnose
from tcwork.diagnosis.evidence import Evidence, JudgedKernel, Judgement, judge, tflops
from tcwork.diagnosis.kernel_names import Verdict
from tcwork.diagnosis.observation import observe
from tcwork.errors import BadInput, MissingPackage
from tcwork.experiments import Experiment
from tcwork.experiments.base import Key, describe_fields
from tcwork.experiments.fields import Value
from tcwork.measurement import SHARED_GPU, Device, Measurement, Status
from tcwork.programs import program_for
from tcwork.sources import Replay, Source, replay_source

_WORTHWHILE = 0.9  # a fix for slowness must bring the time below this share; less could be noise
_MOST_RUNS = 16

Costs = tuple[str, ...]


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    experiment: Experiment
    measurement: Measurement
    _origin: Source
    _fix: list[Fix] = field(default_factory=list, init=False)  # empty until the search has ended

    @property
    def status(self) -> Status:
        return self.measurement.status

    @property
    def source(self) -> Literal["live", "recorded"] | None:
        return None if self.status == "not-recorded" else self._origin.name

    @property
    def device(self) -> Device:
        return self.measurement.device

    @property
    def verdict(self) -> Verdict:
        return self._judgement.verdict

    @property
    def evidence(self) -> Evidence | None:
        return self._judgement.evidence

    @property
    def kernels(self) -> tuple[JudgedKernel, ...]:
        return self._judgement.kernels

    @property
    def gpu_us(self) -> float | None:
        return self.measurement.gpu_us

    @property
    def correct(self) -> bool | None:
        return self.measurement.correct

    @property
    def error(self) -> float | None:
        return self.measurement.error

    @property
    def reason(self) -> str | None:
        return self.measurement.reason

    @property
    def warnings(self) -> tuple[str, ...]:
        """Reasons to doubt the time."""
        return (SHARED_GPU,) * self.measurement.gpu_was_shared

    @property
    def tflops(self) -> float | None:
        return tflops(self.experiment, self.measurement)

    @property
    def peak_share(self) -> float | None:
        """The rate over the card's published Tensor Core peak for this type, where that is known."""
        peak = cards.tensor_peak_tflops(self.device, self.experiment.math_dtype)
        return self.tflops / peak if self.tflops and peak else None

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        return diagnose(observe(self.experiment, self.measurement, self.verdict))

    @cached_property
    def nearest(self) -> tuple[Experiment, ...]:
        """Recorded experiments close to one that was not recorded."""
        if isinstance(self._origin, Replay) and self.status == "not-recorded":
            return tuple(self._origin.recording.nearest(self.experiment))
        return ()

    @cached_property
    def recorded_twin(self) -> Result | None:
        """Live on a card that lacks what this experiment needs: the same experiment on the recorded card."""
        if isinstance(self._origin, Replay):
            return None
        has_type = cards.multiplies(self.device, self.experiment.math_dtype)
        if has_type and self.verdict == "tensor-cores":
            return None
        twin = run_on(self.experiment, replay_source())
        if not twin.source or twin.device.arch == self.device.arch:
            return None
        does_better = twin.verdict == "tensor-cores" or (twin.status == "ran" and self.status != "ran")
        return twin if does_better or not has_type else None

    @property
    def code(self) -> str:
        """A standalone program, or the cuDNN calls that were made."""
        program = program_for(self.experiment)
        return program.text if program else "".join(f"{call}\n" for call in self.measurement.library_calls)

    def fix(self) -> Fix:
        """Runs the candidate changes, one on top of another where one is not enough."""
        for _ in search_fix(self):
            pass
        return self._fix[0]

    def to_dict(self) -> dict[str, Any]:
        measured = self.measurement.to_dict()
        plain = ("status", "source", "verdict", "evidence", "correct", "error", "reason", "warnings")
        speed = ("gpu_us", "tflops", "peak_share")
        details = ("stage", "tolerance", "quartiles_us", "wall_us", "timed_calls", "attempts", "matrix_opcodes")
        return {
            "experiment": self.experiment.described(),
            **{name: getattr(self, name) for name in (*plain, *speed)},
            "kernels": [vars(kernel) | {"role": kernel.role} for kernel in self.kernels],
            "findings": [{"id": f.id, "fix": f.fix, "detail": f.detail, "expected": f.expected} for f in self.findings],
            **{name: measured[name] for name in (*details, "device")},
            "ignored_fields": self.experiment.ignored_fields(),
            "nearest": [experiment.to_dict() for experiment in self.nearest],
        }

    def __repr__(self) -> str:
        """No timings, so that notebook tests can compare it."""
        outcome: list[str] = [self.status, *([self.verdict] if self.status == "ran" else [])]
        if self.correct is False:
            outcome.insert(0, "WRONG NUMBERS")
        ids = ", ".join(finding.id for finding in self.findings) or "none"
        return f"{self.experiment}: {', '.join(outcome)}; {'findings' if self.source else 'expected'}: {ids}"

    def _ipython_display_(self) -> None:
        from tcwork.ui.display import show_result

        show_result(self)

    @cached_property
    def _judgement(self) -> Judgement:
        return judge(self.experiment, self.measurement)


@dataclass(frozen=True, repr=False, eq=False)
class Fix:
    """The best change that was run. If `worked` is false, `after` is the one that came closest, if any."""

    before: Result
    after: Result | None
    costs: Costs

    @property
    def changes(self) -> dict[str, Value]:
        return self.after.experiment.changes_from(self.before.experiment) if self.after else {}

    @property
    def speedup(self) -> float | None:
        if self.after and self.after.gpu_us and self.before.gpu_us:
            return self.before.gpu_us / self.after.gpu_us
        return None

    @property
    def worked(self) -> bool:
        if self.after is None or not self.after.correct:
            return False
        remaining = {finding.id for finding in self.after.findings}
        removed_risk = any(f.harm == "wrong" and f.id not in remaining for f in self.before.findings)
        if any(finding.harm == "inexact" for finding in self.before.findings) and self.before.error:
            return self.after.error is not None and self.after.error < self.before.error / 2
        return not self.before.correct or removed_risk or (self.speedup or 0) > 1 / _WORTHWHILE

    def to_dict(self) -> dict[str, Any] | None:
        if self.after is None:
            return None
        outcome = {name: getattr(self.after, name) for name in ("verdict", "gpu_us", "error")}
        return {"worked": self.worked, "changes": self.changes, "speedup": self.speedup, "costs": self.costs, **outcome}

    def __repr__(self) -> str:
        if self.worked:
            return f"Fix: {describe_fields(self.changes)} -> {self.after}"
        if not self.before.source:
            return "This choice was not recorded, so no fix was measured."
        return "No measured change helps." if self.before.findings else "There is nothing to fix."

    def _ipython_display_(self) -> None:
        from tcwork.ui.display import show_fix

        show_fix(self)


def stages(experiment: Experiment, source: Source) -> Iterator[Result]:
    """The timed result first, then the same with stronger evidence."""
    if not isinstance(experiment, Experiment):
        raise BadInput(f"Expected an experiment, such as tcwork.Conv(); got {experiment!r}.")
    return (Result(experiment, measurement, source) for measurement in source.stages(experiment))


def run_on(experiment: Experiment, source: Source) -> Result:
    *_, last = stages(experiment, source)
    return last


def candidates(experiment: Experiment, finding: Finding) -> Iterator[tuple[Experiment, str]]:
    """Each of the finding's changes applied, with its cost."""
    for change in finding.changes:
        with suppress(BadInput):  # a change that is right in general may clash with another field
            yield experiment.replace(**change.fields), change.cost


def search_fix(result: Result) -> Iterator[None]:
    """Finds `result.fix()`, pausing after each run so that a playground can drop the search."""
    if result._fix:
        return
    tried = []
    for after, costs in islice(_attempts(result, result.findings, (), {result.experiment.key}), _MOST_RUNS):
        tried.append(attempt := Fix(result, after, costs))
        if attempt.worked and not any(finding.changes for finding in _mistakes(after)):
            result._fix.append(attempt)
            return
        yield
    ranked = [((not fix.worked, fix.after.gpu_us), fix) for fix in tried if fix.after and fix.after.correct]
    result._fix.append(min(ranked, key=lambda pair: pair[0])[1] if ranked else Fix(result, None, ()))


def _mistakes(result: Result) -> list[Finding]:
    return [finding for finding in result.findings if not finding.is_limit]


def _attempts(
    result: Result, findings: Sequence[Finding], costs: Costs, visited: set[Key]
) -> Iterator[tuple[Result, Costs]]:
    """Depth first, so that the preferred change is carried through before another is tried."""
    for finding in findings:
        for experiment, cost in candidates(result.experiment, finding):
            if experiment.key in visited:
                continue
            visited.add(experiment.key)
            try:
                after = run_on(experiment, result._origin)
            except MissingPackage:  # which must not hide the result itself, or the other changes
                continue
            all_costs = costs if not cost or cost in costs else (*costs, cost)
            yield after, all_costs
            yield from _attempts(after, _mistakes(after), all_costs, visited)
