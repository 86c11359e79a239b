"""Audits and tunings as plotly figures."""

from __future__ import annotations

from collections import defaultdict

from plotly.graph_objects import Figure

from tcwork.auditing.report import Audit
from tcwork.auditing.rows import Row
from tcwork.diagnosis.kernel_names import short_name
from tcwork.results.comparison import Comparison
from tcwork.tuning.report import Tuning
from tcwork.ui import audits, words
from tcwork.ui.plots.results import Bar, Segment, comparison_figure, stacked_bars
from tcwork.ui.script_tunings import measured_together
from tcwork.ui.tunings import duration

_MOST_BARS = 8
_ROOM_FOR_TEXT = 1.25


def figure_of(report: Comparison | Audit | Tuning) -> Figure:
    if isinstance(report, Comparison):
        return comparison_figure(report)
    return operator_bars(report) if isinstance(report, Audit) else waterfall(report)


def operator_bars(audit: Audit) -> Figure:
    """A plot with one bar for all of an audit's time, and one for each of its largest operators."""
    bars = [Bar(audits.label(row), _segments(row), words.duration(row.gpu_us)) for row in audit.rows[:_MOST_BARS]]
    if len(audit.rows) == 1:
        return stacked_bars(bars)
    by_role: dict[str, float] = defaultdict(float)
    for row in audit.rows:
        for segment in _segments(row):
            by_role[segment.role] += segment.gpu_us
    whole = [Segment(role, by_role[role], name) for role, name in words.BAR_ROLES.items() if role in by_role]
    return stacked_bars([Bar("All operators", whole, words.duration(audit.gpu_us)), *bars])


def _segments(row: Row) -> list[Segment]:
    return [
        Segment("other" if row.could_use is False else kernel.role, kernel.gpu_us, short_name(kernel.name))
        for kernel in row.kernels
    ]


def waterfall(tuning: Tuning) -> Figure:
    """A plot from the step as written down to the best found. Suggestions can overlap, so each starts from that."""
    bars = [Bar("As written", [Segment("step", tuning.before_us, "As written")], duration(tuning.before_us))]
    for together in measured_together(tuning.changes):
        role = "saved-inexactly" if any(change.costs_precision for change in together) else "saved"
        title = f"+ {together[0].title}" + (f" and {len(together) - 1} more" if together[1:] else "")
        bars.append(_bar(title, role, together[-1].baseline_us or 0, together[-1].wall_us or 0, "→ "))
    for suggestion in (each for each in tuning.suggestions if each.saved_us):
        after_us = max(tuning.after_us - suggestion.saved_us, 0)
        bars.append(_bar(f"With an edit: {suggestion.id}", "replayed", tuning.after_us, after_us, "→ about "))
    figure = stacked_bars(bars, "Wall time of a step", in_ms=True)
    figure.layout.xaxis.range = (0, _ROOM_FOR_TEXT * tuning.before_us / 1000)
    return figure


def _bar(label: str, role: str, before_us: float, after_us: float, prefix: str) -> Bar:
    segments = [Segment("step", after_us, "The step"), Segment(role, max(before_us - after_us, 0), "Saved")]
    return Bar(label, segments, prefix + duration(after_us))
