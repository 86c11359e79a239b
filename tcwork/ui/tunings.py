"""The layout of a tuning."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from tcwork.diagnosis.thresholds import is_clearly_faster
from tcwork.tuning.report import Suggestion, Trial, Tuning
from tcwork.ui import blocks, words
from tcwork.ui.blocks import NOTHING, Block, Tone

_KEPT_HEADER = ("Kept", "Where", "Step", "Change in the results", "Precision")
_REASON_WIDTH = 70
_OWN_BASELINE = "Each trial times its own baseline, with the changes that were kept until then."


def tuning_report(tuning: Tuning) -> str:
    return (summary(tuning) + details(tuning)).text


def summary(tuning: Tuning) -> Block:
    """What comes above a tuning's plot."""
    shown = blocks.banner(*_headline(tuning), _remarks(tuning))
    shown += blocks.note("neutral" if tuning.stopped_by else "bad", tuning.problem)
    return shown + blocks.warnings(tuning.warnings) + blocks.statistics(_statistics(tuning))


def details(tuning: Tuning, about_rejected_times: str = "") -> Block:
    """What comes below a tuning's plot."""
    shown = NOTHING
    if tuning.changes:
        shown += _table("tcw-trials", _KEPT_HEADER, map(_kept_row, tuning.changes))
        shown += blocks.soft(tuning.changes[-1].reason)  # the last remark is about all of them together
        shown += blocks.listing("Paste these lines once the model is built", tuning.code, "python", "tcw-whole")
    shown += blocks.joined(_suggestion(suggestion, tuning) for suggestion in tuning.suggestions)
    if tuning.rejected and not tuning.problem:
        rows = (_rejected_row(trial, tuning) for trial in tuning.rejected)
        shown += _table("tcw-trials tcw-rejected", ("Rejected", "Step", "Why"), rows)
        shown += blocks.soft(f"{_OWN_BASELINE}{about_rejected_times}" if any(map(_times, tuning.rejected)) else "")
        shown += blocks.joined(map(_inexact, tuning.rejected))
    return shown


def _table(style: str, header: Sequence[str], rows: Iterable[Sequence[blocks.Cell]]) -> Block:
    return blocks.spaced(blocks.div(style, blocks.table(header, rows)))


def _inexact(trial: Trial) -> Block:
    """A change that is faster and was rejected for its results, with its lines, so that the user can decide."""
    if not (
        trial.is_inexact and trial.wall_us and trial.baseline_us and is_clearly_faster(trial.baseline_us, trial.wall_us)
    ):
        return NOTHING
    title = f"Rejected, although {trial.baseline_us / trial.wall_us:.2f}× faster: {trial.title}."
    content = blocks.paragraph(f"{trial.reason} If that is harmless to you, add these lines.")
    return blocks.section(title, content + blocks.preformatted(trial.line), id=trial.id, is_open=False)


def _suggestion(suggestion: Suggestion, tuning: Tuning) -> Block:
    saving = f"about {duration(suggestion.saved_us)}{' more' if tuning.changes else ''}"
    title = f"An edit would save {saving}{'' if suggestion.is_of_the_step else ' in its operators'}."
    if not suggestion.saved_us:
        title = "An edit would take the place of the padding. Time the step to see what it gains."
    where = f"It is at `{suggestion.where}`." if suggestion.where else ""
    content = blocks.paragraph(" ".join(filter(None, [suggestion.title, where, suggestion.cost])))
    content += blocks.preformatted(suggestion.line) + blocks.soft(suggestion.method)
    return blocks.section(title, content, id=suggestion.id, is_open=True)


def duration(microseconds: float) -> str:
    """A time in milliseconds, so that steps are compared in one unit."""
    milliseconds = microseconds / 1000
    return f"{milliseconds:,.1f} ms" if milliseconds >= 10 else f"{milliseconds:#.3g} ms"


def _headline(tuning: Tuning) -> tuple[Tone, str]:
    if tuning.stopped_by:
        return "neutral", "Tuning stopped before a call that could not be undone."
    if tuning.problem:
        return "bad", "The step could not be tuned."
    if tuning.changes:
        times = f"{duration(tuning.before_us)} → {duration(tuning.after_us)}"
        return "good", f"The step is {tuning.before_us / tuning.after_us:.2f}× faster: {times}."
    if tuning.suggestions:
        return "slow", "No switch that was tried helps this step, but an edit may."
    if not tuning.rejected:
        return "neutral", "None of the changes that tcwork knows applies to this step."
    if not any(trial.was_tried for trial in tuning.rejected):
        return "neutral", "No change was tried, so tcwork cannot tell whether one would help."
    return "neutral", "No change that was tried is both faster and within tolerance."


def _remarks(tuning: Tuning) -> list[str]:
    calls = words.counted(tuning.runs, "call")
    said = [f"{tuning.source.capitalize()} on {tuning.gpu}: {calls} of the step in {tuning.seconds:.1f} s."]
    if tuning.compile_seconds is not None:
        said.append(f"torch.compile took {tuning.compile_seconds:.0f} s.")
    if tuning.source == "live" and not tuning.undone:
        said.append("No change is in force, but something may remain of the repeated calls: see below.")
    elif tuning.source == "live":
        undone = "All calls but the first were undone" if tuning.runs > 1 else "Everything is as after that call"
        said.append(f"{undone}, and no change is in force.")
    untried = [trial.title for trial in tuning.rejected if not trial.was_tried]
    if untried and not tuning.problem:
        said.append(f"Not tried: {'; '.join(untried)}.")
    return [*said, tuning.limit] if tuning.limit else said


def _statistics(tuning: Tuning) -> list[tuple[str, str]]:
    is_timed = not tuning.stopped_by or tuning.changes or tuning.rejected
    figures = [(duration(tuning.before_us), "as written" if is_timed else "for the first call, with its warm-up")]
    if tuning.changes:
        figures.append((duration(tuning.same_precision_us), "at the same precision"))
    if any(change.costs_precision for change in tuning.changes):
        figures.append((duration(tuning.after_us), "with the changes that cost precision"))
    return figures


def _kept_row(change: Trial) -> list[str]:
    difference = "" if change.difference is None else words.two_digits(change.difference)
    return [change.title, change.where, _times(change), difference, "lower" if change.costs_precision else "the same"]


def _rejected_row(trial: Trial, tuning: Tuning) -> list[blocks.Cell]:
    is_needed = trial.statements and any(trial.statements in change.statements for change in tuning.changes)
    why = f"{trial.reason} Its lines are there because a kept change needs them." if is_needed else trial.reason
    reason = Block(blocks.prose(why).html, tuple(textwrap.wrap(why, _REASON_WIDTH)))
    return [trial.title, _times(trial), reason]


def _times(trial: Trial) -> str:
    if trial.wall_us is None or trial.baseline_us is None:
        return ""
    return f"{duration(trial.baseline_us)} → {duration(trial.wall_us)}"
