"""What `tc.tune` gives. It is plain data, so that a recording can hold it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from tcwork.model.display import Displayable
from tcwork.model.errors import TcworkError

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True)
class Trial:
    """One change, as tried on the whole step.

    Attributes:
        id: Its name, such as "tf32" or "channels-last".
        title: The change in a few words.
        line: The Python that makes it.
        where: The modules and source lines that it concerns.
        costs_precision: Whether it computes in a narrower type.
        wall_us: The step's wall time with it and the changes kept before it. None if it did not run.
        baseline_us: The wall time without it.
        difference: The largest relative change in the outputs and gradients; for integers, the share that differs.
        reason: Why it was rejected. For a kept change, a remark or nothing.
        was_tried: False if the step was never run with it.
        is_inexact: Whether it was rejected for changing the results too much.
        definitions: The part of `line` that imports or defines what the rest needs.
        statements: That rest.
    """

    id: str
    title: str
    line: str
    where: str
    costs_precision: bool
    wall_us: float | None = None
    baseline_us: float | None = None
    difference: float | None = None
    reason: str = ""
    was_tried: bool = True
    is_inexact: bool = False
    definitions: tuple[str, ...] = ()
    statements: str = ""


@dataclass(frozen=True)
class Suggestion:
    """A change that takes an edit to the model or to the step.

    Attributes:
        id: The failure mode that it fixes, or "autocast-fp16".
        title: What is wrong.
        line: The Python to change.
        where: The modules and source lines that it concerns.
        saved_us: The time that it saved, beyond what the kept changes save.
        method: How that was measured.
        cost: What the user pays for it.
        is_of_the_step: Whether the whole step was timed with it, and not only a replay of its operators.
    """

    id: str
    title: str
    line: str
    where: str
    saved_us: float
    method: str
    cost: str = ""
    is_of_the_step: bool = False


@dataclass(frozen=True, repr=False, eq=False)
class Tuning(Displayable):
    """The changes that made a step faster and left it right, and those that did not.

    Attributes:
        gpu: The name of the GPU.
        before_us: The wall time of the step as written.
        changes: The kept `Trial`s, in the order in which they were applied.
        rejected: The other `Trial`s, each with its `reason`.
        suggestions: `Suggestion`s for the model itself.
        code: The lines to paste, once the model is built. Empty if no change was kept.
        problem: Why the step could not be tuned, or why tuning stopped early; otherwise None.
        warnings: Reasons to doubt the figures, as sentences.
        runs: How many calls of the step ran to their end.
        seconds: How long tuning took.
        compile_seconds: How much of that `torch.compile` took, if it ran.
        source: "live", or "recorded" in a lesson without a GPU.
        stopped_by: What could not have been undone, if tuning stopped for that: "iterator", "output", "native",
            "graph", "autograd", "thread", "training" or "memory".
        limit: What the step waits for, as a sentence, if that is not its kernels.
        undone: Whether all that the repeated calls could have changed is known to be as it was.
    """

    gpu: str
    before_us: float
    changes: list[Trial] = field(default_factory=list)
    rejected: list[Trial] = field(default_factory=list)
    suggestions: list[Suggestion] = field(default_factory=list)
    code: str = ""
    problem: str | None = None
    warnings: list[str] = field(default_factory=list)
    runs: int = 0
    seconds: float = 0
    compile_seconds: float | None = None
    source: Literal["live", "recorded"] = "live"
    stopped_by: str | None = None
    limit: str = ""
    undone: bool = True
    _apply: Any = None  # gives the context of `applied`

    @property
    def after_us(self) -> float:
        """The wall time with all the kept changes."""
        return self._after(self.changes)

    @property
    def same_precision_us(self) -> float:
        """The wall time with the changes that come before the first one that costs precision."""
        return self._after(list(takewhile(lambda change: not change.costs_precision, self.changes)))

    @property
    def figure(self) -> Figure:
        """The waterfall, as a plotly figure."""
        return self.views.figure(self)

    def applied(self) -> AbstractContextManager[Callable[[], object]]:
        """A context in which the kept changes are in force. It gives the step, compiled if that was kept."""
        if self._apply is None:
            raise TcworkError("This tuning was made in another process, so there is no model to apply it to.")
        context: AbstractContextManager[Callable[[], object]] = self._apply()
        return context

    def to_dict(self) -> dict[str, Any]:
        """All of it, as data that JSON can hold."""
        data = dataclasses.asdict(dataclasses.replace(self, _apply=None))
        del data["_apply"]
        return data | {"after_us": self.after_us, "same_precision_us": self.same_precision_us}

    def __repr__(self) -> str:
        """A summary without timings, so that notebook tests can compare it."""
        parts: dict[str, Sequence[Trial | Suggestion]] = {
            "kept": self.changes,
            "rejected": self.rejected,
            "suggested": self.suggestions,
        }
        listed = (f"{name}: {', '.join(each.id for each in entries) or 'none'}" for name, entries in parts.items())
        return f"Tuning: {'; '.join(listed)}"

    def __str__(self) -> str:
        return self.views.text(self)

    def _after(self, changes: list[Trial]) -> float:
        return (changes[-1].wall_us if changes else None) or self.before_us


@dataclass(frozen=True, repr=False, eq=False)
class ScriptTuning(Tuning):
    """A `Tuning` of a script. Its times are those of one iteration of the script's own loop, with the loading.

    Changes that were checked in one run share its times, which the last of them holds. `runs` counts the script's runs.

    Attributes:
        script: Its path.
        diff: The kept changes, for `patch -p1` or `git apply`. Empty if none was kept.
        folder: Where to apply the diff.
        startup_seconds: How much of `seconds` the script's own start-ups took.
    """

    script: str = ""
    diff: str = ""
    folder: str = ""
    startup_seconds: float = 0


def tuning_from_dict(data: dict[str, Any]) -> Tuning:
    """Reads what `Tuning.to_dict` wrote."""
    return msgspec.convert(data, Tuning)
