"""The layout of a script's tuning."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tcwork.tuning.report import ScriptTuning, Trial
from tcwork.ui import blocks, tunings, words
from tcwork.ui.blocks import NOTHING, Block, Tone
from tcwork.ui.tunings import duration

_HEADER = ("Kept", "The edit", "An iteration", "Precision")
_OF_THE_SEARCH = "A change that the search rejected has the times of an iteration without its loading."


def script_report(tuning: ScriptTuning) -> str:
    return report_without_the_diff(tuning) + (f"\n{tuning.diff}" if tuning.diff else "")


def report_without_the_diff(tuning: ScriptTuning) -> str:
    """The text up to the diff, which must follow it unindented for `patch` to find it."""
    text = (summary(tuning) + details(tuning) + (edits(tuning) if _is_a_notebook(tuning) else NOTHING)).text
    return f"{text}\n\n{_how_to_apply(tuning, 'this output')}:\n" if tuning.diff else text


def summary(tuning: ScriptTuning) -> Block:
    runs = f"{words.counted(tuning.runs, 'run')} of the script in {tuning.seconds:.0f} s"
    remarks = [
        f"Live on {tuning.gpu}: {runs}, with {tuning.startup_seconds:.0f} s of start-ups. No file was changed.",
        "The times are those of the script's own loop, with its loading, each in a new process.",
        *([f"torch.compile took {tuning.compile_seconds:.0f} s in the search."] if tuning.compile_seconds else []),
        *([tuning.limit] if tuning.limit else []),
    ]
    return (
        blocks.banner(*_headline(tuning), remarks)
        + blocks.note("bad", tuning.problem)
        + blocks.warnings(tuning.warnings)
    )


def details(tuning: ScriptTuning) -> Block:
    rows = [row for together in measured_together(tuning.changes) for row in _kept_rows(together)]
    shown = blocks.spaced(blocks.div("tcw-trials", blocks.table(_HEADER, rows))) if rows else NOTHING
    first_with = {change.reason: change.title for change in reversed(tuning.changes) if change.reason}
    shown += blocks.joined(blocks.soft(f"{title}: {reason}") for reason, title in reversed(first_with.items()))
    rejected = list(map(_with_its_place, tuning.rejected))
    return shown + tunings.details(replace(tuning, changes=[], rejected=rejected), f" {_OF_THE_SEARCH}")


def edits(tuning: ScriptTuning) -> Block:
    """The edits, for a notebook. Those for another notebook are lines to paste, since its diff is one of JSON."""
    if not tuning.diff:
        return NOTHING
    if _is_a_notebook(tuning):
        return blocks.listing("Make these edits", tuning.code, "python", "tcw-whole")
    how = blocks.soft(_how_to_apply(tuning, "this report's `diff`") + ".")
    return blocks.listing("The edits", tuning.diff, "diff", "tcw-whole") + how


def measured_together(changes: Sequence[Trial]) -> Iterator[Sequence[Trial]]:
    """The changes in groups, each of which was timed as one."""
    start = 0
    for end, change in enumerate(changes, 1):
        if change.wall_us is not None:
            yield changes[start:end]
            start = end


def _with_its_place(trial: Trial) -> Trial:
    has_its_own = trial.line.startswith("# before ")
    return trial if has_its_own else replace(trial, line=f"# {trial.where}\n{trial.line}")


def _is_a_notebook(tuning: ScriptTuning) -> bool:
    return tuning.script.lower().endswith(".ipynb")


def _how_to_apply(tuning: ScriptTuning, what: str) -> str:
    folder = "" if Path(tuning.folder) == Path.cwd() else f" in {tuning.folder}"
    return f"Make these edits by hand, or save {what} to a file and run `patch -p1 --binary < FILE`{folder}"


def _headline(tuning: ScriptTuning) -> tuple[Tone, str]:
    name, before = Path(tuning.script).name, duration(tuning.before_us)
    if tuning.changes:
        speedup = tuning.before_us / tuning.after_us
        return (
            "good",
            f"With these edits, {name} is {speedup:.2f}× faster: {before} → {duration(tuning.after_us)} an iteration.",
        )
    if tuning.problem:
        return "bad", f"{name} takes {before} an iteration, and could not be tuned."
    if not any(trial.was_tried for trial in tuning.rejected):
        return "neutral", f"{name} takes {before} an iteration. tcwork tried no change on it."
    return "neutral", f"{name} takes {before} an iteration. No change that was tried is both faster and right."


def _kept_rows(together: Sequence[Trial]) -> Iterator[list[blocks.Cell]]:
    for change in together:
        times = "timed with the next"
        if change.wall_us is not None:
            times = f"{duration(change.baseline_us or 0)} → {duration(change.wall_us)}"
            times += "" if len(together) == 1 else " for both" if len(together) == 2 else f" for all {len(together)}"
        count = change.line.count("\n") + 1
        what = f"`{change.line}`" if count == 1 else f"{count} lines"
        edit = blocks.div("", blocks.prose(what)) + blocks.div("tcw-soft", blocks.prose(change.where))
        yield [change.title, edit, times, "lower" if change.costs_precision else "the same"]
