"""A measured fix, and the one search for it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

from tcwork.diagnosis.failure_mode import Change, Finding
from tcwork.diagnosis.thresholds import is_clearly_faster
from tcwork.kinds.operators import Workload
from tcwork.model.display import Displayable
from tcwork.model.errors import BadInput, MissingPackage
from tcwork.model.experiment import Experiment, Key, describe_fields
from tcwork.model.fields import Value
from tcwork.model.measurement import Measurement, warnings_about
from tcwork.sources.choice import Source

if TYPE_CHECKING:
    from tcwork.results.result import Result

_MOST_RUNS = 16
_SEVERAL_TIMES = 3
_FAST_SETTINGS = (
    *(Change({"dtype": dtype}) for dtype in ("fp16", "bf16")),
    *(Change({"layout": layout}) for layout in ("NHWC", "NCHW")),
    Change({"backend": "auto"}),
    Change({"mask": "causal"}, "The result is the same only if the mask is the causal one, and hides no padding."),
)


@dataclass(frozen=True, repr=False, eq=False)
class Fix(Displayable):
    """The best change that was run for a result.

    Attributes:
        before: The result that was to be fixed.
        after: The result with the change. If `worked` is false, the one that came closest, or None.
        costs: What the user pays for the change, as sentences.
        lines: The change as PyTorch code, where it is one.
    """

    before: Result
    after: Result | None
    costs: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()

    @property
    def changes(self) -> dict[str, Value]:
        """The fields that were changed, with their new values."""
        return self.after.experiment.changes_from(self.before.experiment) if self.after else {}

    @property
    def speedup(self) -> float | None:
        """The kernel time before the change, divided by the kernel time after it."""
        return _speedup(self.before, self.after)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Reasons to doubt the two times, or their ratio."""
        return warnings_about(*(run.measurement for run in (self.before, self.after) if run))

    @property
    def worked(self) -> bool:
        """Whether the numbers are right, and the fault is gone or the call is clearly faster."""
        before, after = self.before, self.after
        if after is None or not after.correct:
            return False
        if before.error and any(finding.harm == "inexact" for finding in before.findings):
            return after.error is not None and after.error < before.error / 2
        remaining = {finding.id for finding in after.findings}
        removed_a_bug = any(finding.harm == "wrong" and finding.id not in remaining for finding in before.findings)
        return not before.correct or removed_a_bug or is_clearly_faster(before.gpu_us, after.gpu_us)

    def to_dict(self) -> dict[str, Any] | None:
        """The `measured_fix` of `tcwork run --json`; None if nothing was run."""
        if self.after is None:
            return None
        return _summary(self) | {name: getattr(self.after, name) for name in ("verdict", "gpu_us", "error")}

    def to_comparison(self) -> dict[str, Any]:
        return {
            "device": self.before.device.name,
            "experiment": self.before.experiment.to_dict(),
            "changes": self.changes,
            "before_us": self.before.gpu_us,
            "after_us": self.after and self.after.gpu_us,
        }

    def __repr__(self) -> str:
        if self.worked:
            return f"Fix: {describe_fields(self.changes)} -> {self.after}"
        if not self.before.source:
            return "This choice was not recorded, so no fix was measured."
        return "No measured change helps." if self.before.findings else "There is nothing to fix."


@dataclass(frozen=True, repr=False, eq=False)
class ReplayedFix:
    """A change that was timed on a replay of one operator call, on random data. It reads like a `Fix`."""

    before: Measurement
    after: Measurement
    changes: dict[str, Value]
    costs: tuple[str, ...]
    lines: tuple[str, ...]
    source: Literal["live", "recorded"]

    @property
    def speedup(self) -> float | None:
        return _speedup(self.before, self.after)

    @property
    def warnings(self) -> tuple[str, ...]:
        return warnings_about(self.before, self.after)

    @property
    def worked(self) -> bool:
        return is_clearly_faster(self.before.gpu_us, self.after.gpu_us)

    def to_dict(self) -> dict[str, Any]:
        return _summary(self) | {"verdict": "unknown", "gpu_us": self.after.gpu_us, "error": None}

    def __repr__(self) -> str:
        return f"Replayed fix: {self.changes}, which {'helps' if self.worked else 'does not help'}"


def replay_fix(workload: Workload, change: Change, source: Source) -> ReplayedFix:
    """Times an operator call that no experiment makes exactly, with and without the change."""
    before, after = source.replay(workload), source.replay(workload.changed(change.fields))
    return ReplayedFix(before, after, dict(change.fields), _with((), change.cost), _with((), change.line), source.name)


class FixSearch:
    """Runs the changes that the findings propose. With `only`, just that finding's, and each by itself."""

    def __init__(self, result: Result, run: Callable[[Experiment], Result], only: Finding | None = None) -> None:
        self._result, self._run, self._only = result, run, only
        self._found: Fix | None = None
        self._late_types: list[Change] = []  # the changes of type that came on top of other changes

    def finish(self) -> Fix:
        for _ in self.steps():
            pass
        assert self._found
        return self._found

    def steps(self) -> Iterator[None]:
        """Searches, with a pause after each run, so that a playground can drop the search."""
        if self._found:
            return
        findings = [self._only] if self._only else self._result.findings
        found = yield from self._search([change for finding in findings for change in finding.changes])
        late = next((each for each in self._late_types if each.fields["dtype"] == found.changes.get("dtype")), None)
        if late:
            direct = yield from self._search([late])
            is_smaller = len(direct.changes) < len(found.changes) and not _beats(found, direct)
            if direct.worked and _is_sound(direct) and (is_smaller or _beats(direct, found)):
                found = direct
        self._found = found

    def _search(self, changes: Sequence[Change]) -> Generator[None, None, Fix]:
        start = Fix(self._result, self._result)
        correct: list[Fix] = []
        for attempt in islice(self._attempts(start, changes, {self._result.experiment.key}), _MOST_RUNS):
            assert attempt.after
            if attempt.worked and not self._further_changes(attempt.after):
                faster = (each for each in correct if each.worked and _is_sound(each) and _beats(each, attempt))
                # The last steps removed a finding, but must not have cost time.
                return min((each for each in faster if _leads_to(each, attempt)), key=_shortcoming, default=attempt)
            if attempt.after.correct:
                correct.append(attempt)
            yield
        return min(correct, key=_shortcoming, default=Fix(self._result, None))

    def _attempts(self, so_far: Fix, changes: Sequence[Change], visited: set[Key]) -> Iterator[Fix]:
        """Runs the changes depth first, so that the preferred one is carried through before another is tried."""
        assert so_far.after
        for experiment, change in candidates(so_far.after.experiment, changes):
            if "dtype" in change.fields and so_far.changes:  # the steps so far may have served only the old type
                self._late_types.append(change)
            if experiment.key in visited:
                continue
            visited.add(experiment.key)
            try:
                after = self._run(experiment)
            except MissingPackage:  # which must not hide the result itself, or the other changes
                continue
            attempt = Fix(self._result, after, _with(so_far.costs, change.cost), _with(so_far.lines, change.line))
            yield attempt
            yield from self._attempts(attempt, self._further_changes(after), visited)

    def _further_changes(self, result: Result) -> list[Change]:
        if self._only:
            return []
        return [change for finding in result.findings for change in finding.changes if not change.is_trade]


def candidates(experiment: Experiment, changes: Iterable[Change]) -> Iterator[tuple[Experiment, Change]]:
    """The experiment with each of the changes."""
    for change in changes:
        fields = {experiment.field_name(name): value for name, value in change.fields.items()}
        try:
            changed = experiment.replace(**fields)
        except BadInput:  # a change that is right in general may clash with another field
            continue
        yield changed, change


def far_faster_setting(result: Result, run: Callable[[Experiment], Result]) -> Fix | None:
    """The fastest run that does the same work with one other menu, if it is several times as fast."""
    ours = result.experiment
    changes = [change for change in _FAST_SETTINGS if change.fields.keys() <= ours.active_fields().keys()]
    others = [(run(other), each) for other, each in candidates(ours, changes) if other.operations == ours.operations]
    fixes = [Fix(result, other, _with((), each.cost)) for other, each in others if other.correct]
    return min((fix for fix in fixes if (fix.speedup or 0) >= _SEVERAL_TIMES), key=_shortcoming, default=None)


def _beats(fix: Fix, other: Fix) -> bool:
    return bool(fix.after and other.after and is_clearly_faster(other.after.gpu_us, fix.after.gpu_us))


def _is_sound(fix: Fix) -> bool:
    """Whether the findings that it leaves are only about speed."""
    return fix.after is not None and all(finding.harm == "slow" for finding in fix.after.findings)


def _leads_to(fix: Fix, other: Fix) -> bool:
    return fix.changes.items() < other.changes.items()


def _speedup(before: Result | Measurement, after: Result | Measurement | None) -> float | None:
    return before.gpu_us / after.gpu_us if after and after.gpu_us and before.gpu_us else None


def _summary(fix: Fix | ReplayedFix) -> dict[str, Any]:
    return {name: getattr(fix, name) for name in ("worked", "changes", "speedup", "costs", "warnings")}


def _with(texts: tuple[str, ...], another: str) -> tuple[str, ...]:
    return (*texts, another) if another and another not in texts else texts


def _shortcoming(fix: Fix) -> tuple[bool, float]:
    assert fix.after
    return not fix.worked, fix.after.gpu_us or 0
