"""Pure functions from results to plotly figures."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import plotly.graph_objects as go

from tcwork.diagnosis.kernel_names import short_name
from tcwork.model import gpus
from tcwork.model.experiment import describe_fields
from tcwork.model.measurement import has_two_methods
from tcwork.results.comparison import Comparison
from tcwork.results.result import Result
from tcwork.results.roofline import Bound
from tcwork.ui import words
from tcwork.ui.plots.style import COLOURS, INK, axis, plain_text, themed

_PATTERNS = {"tensor": "", "plain": "/", "conversion": ".", "unknown": "x", "wrong": "x", "other": "|", "step": ""}
_PATTERNS |= {"saved": "/", "saved-inexactly": "x", "replayed": ".", "events": ""}
_MARKERS = {
    "Tensor Cores": ("circle", COLOURS["tensor"]),
    "CUDA cores": ("square", COLOURS["plain"]),
    "Unknown cores": ("diamond", COLOURS["unknown"]),
    "Wrong numbers": ("x", COLOURS["wrong"]),
}
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
_ROW_PIXELS, _LONGEST_LABEL = 38, 76  # the characters that fit a playground in a window of 1280 pixels
_MOST_ROWS = 4  # that fit a playground
_FEW_POINTS = 10  # each then gets a tick
_NARROW_RANGE, _WIDE_RANGE = 15, 100  # the ratios of largest to smallest value that decide on a log scale


class Segment(NamedTuple):
    role: str
    gpu_us: float
    name: str


class Bar(NamedTuple):
    label: str
    segments: Sequence[Segment]
    ending: str


def comparison_figure(comparison: Comparison) -> go.Figure:
    if comparison.swept:
        return sweep_lines(comparison.results, comparison.swept)
    return stacked_bars(_bars(comparison.results, words.labels_of(comparison)))


def has_bars(results: Sequence[Result]) -> bool:
    """Whether `kernel_bars` has a time or a bound to draw."""
    first = results[0]
    return any(run.gpu_us for run in (*results, *first.forecast.shown)) or bool(first.shown_bounds and not first.source)


def kernel_bars(results: Sequence[Result], labels: Sequence[str]) -> go.Figure:
    """One bar per result, made of its kernels in launch order.

    If the first was not recorded, its bounds and the nearest recorded runs take its place, and then as many of the
    rest as there is room for.
    """
    first = results[0]
    if first.source:
        return stacked_bars(_bars(results, labels))
    others = first.forecast.shown
    drawn = _bars([*results, *others], [*labels, *(words.other_run(first, run) for run in others)])
    bars = drawn[: len(results)]
    opening = f"{gpus.short_name(first.device.name)}: bound" if first.forecast.elsewhere else "Bound"
    in_its_place = [_bound_bar(f"{opening} on {words.cores_of(first, bound)}", bound) for bound in first.shown_bounds]
    in_its_place += [_other_bar(first, run, bar) for run, bar in zip(others, drawn[len(results) :], strict=True)]
    room = max(_MOST_ROWS - len(in_its_place), 0)
    return stacked_bars([*(in_its_place or bars[:1]), *bars[1:][:room]], "Time")


def _bars(results: Sequence[Result], labels: Sequence[str]) -> list[Bar]:
    """The bars of one plot. If they were timed by two methods, the older ones say so."""
    bars = list(map(_bar, results, labels))
    if not has_two_methods(result.measurement for result in results):
        return bars
    pairs = zip(bars, results, strict=True)
    return [bar._replace(label=bar.label + words.older_method(result.measurement)) for bar, result in pairs]


def _bar(result: Result, label: str) -> Bar:
    if not result.source and result.shown_bounds:
        return _bound_bar(f"{label}: not recorded. Its bound", result.bounds[0])
    is_wrong = result.correct is False
    segments = [Segment("wrong" if is_wrong else k.role, k.gpu_us, short_name(k.name)) for k in result.kernels]
    if result.measurement.is_timed_by_events:
        segments = [Segment("wrong" if is_wrong else "events", result.gpu_us or 0, "The whole call")]
    return Bar(label, segments, words.outcome(result))


def _other_bar(missing: Result, run: Result, bar: Bar) -> Bar:
    """A recorded run beside one that is missing. Another GPU's is pale, since the bounds do not hold for it."""
    if run.device.name == missing.device.name:
        return bar
    return bar._replace(segments=[segment._replace(role="elsewhere") for segment in bar.segments])


def _bound_bar(label: str, bound: Bound) -> Bar:
    segment = Segment("bound", bound.us, f"The least time by published peaks, on {words.CORES[bound.cores]}")
    return Bar(f"{label}, set by {bound.by}", [segment], f"≥ {words.duration(bound.us)}")


def stacked_bars(stacks: Sequence[Bar], quantity: str = "Kernel time", *, in_ms: bool = False) -> go.Figure:
    """A plot of horizontal bars made of segments, with the first bar on top."""
    segments: dict[str, list[tuple[int, float, float, str]]] = defaultdict(list)
    unit, unit_us = ("ms", 1000) if in_ms else ("µs", 1)
    annotations = []
    for row, (label, parts, ending) in enumerate(stacks):
        start = 0.0
        for role, gpu_us, name in parts:
            segments[role].append((row, start, gpu_us / unit_us, f"{plain_text(name)}<br>{words.duration(gpu_us)}"))
            start += gpu_us / unit_us
        shown = label if len(label) <= _LONGEST_LABEL else f"{label[:_LONGEST_LABEL].rsplit(' ', 1)[0]} …"
        at_row = {"y": row, "xanchor": "left", "showarrow": False}
        annotations += [
            at_row
            | {"x": 0, "yshift": 15, "text": plain_text(shown), "hovertext": plain_text(label), "font": {"size": 11}},
            at_row | {"x": start, "xshift": 3 if start else 0, "text": f"<b>{ending}</b>"},
        ]

    bars = []
    for role, name in words.BAR_ROLES.items():
        if role in segments:
            rows, starts, lengths, hovers = zip(*segments[role], strict=True)
            bars.append(
                go.Bar(
                    y=rows,
                    base=starts,
                    x=lengths,
                    name=name,
                    orientation="h",
                    width=0.38,
                    marker=_fill(role),
                    hovertext=hovers,
                    hoverinfo="text",
                )
            )
    longest = max((sum(part.gpu_us for part in stack.segments) for stack in stacks), default=0) or 1
    room_for_text = 1.5 if segments.keys() & {"wrong", "elsewhere"} else 1.2 if "bound" in segments else 1.16
    layout = themed(
        height=72 + _ROW_PIXELS * len(stacks),
        margin={"l": 8, "r": 8, "t": 26, "b": 40},
        barmode="overlay",
        annotations=annotations,
        xaxis=axis(f"{quantity} ({unit})", range=[0, longest / unit_us * room_for_text], fixedrange=True),
        yaxis={"visible": False, "range": [len(stacks) - 0.65, -0.65], "fixedrange": True},
    )
    return go.Figure(bars, layout)


def _fill(role: str) -> dict[str, Any]:
    if role == "bound":  # hollow, since only a measurement is filled
        return {"color": "rgba(0,0,0,0)", "line": {"color": INK, "width": 1.5}}
    if role == "elsewhere":
        return {"color": "rgba(128,128,128,0.3)"}  # a legend would ignore an opacity
    pattern = {"shape": _PATTERNS[role], "fgcolor": "white", "fgopacity": 0.45, "size": 7, "fillmode": "overlay"}
    return {"color": COLOURS[role], "pattern": pattern}


def sweep_lines(results: Sequence[Result], swept: Sequence[str], quantity: str = "gpu_us") -> go.Figure:
    """Time or error against the first swept field, a line for each combination of the others."""
    along, *others = swept
    spec = results[0].experiment.specs()[along]

    def position(result: Result) -> Any:
        value = getattr(result.experiment, along)
        return value if spec.control == "size" else str(value)

    lines: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        lines[describe_fields({name: getattr(result.experiment, name) for name in others})].append(result)
    traces = []
    for index, (name, line) in enumerate(lines.items()):
        ordered = sorted(line, key=position) if spec.control == "size" else line
        # A missing time breaks the line: nothing is interpolated.
        traces.append(
            go.Scatter(
                x=[position(result) for result in ordered],
                y=[getattr(result, quantity) for result in ordered],
                mode="lines",
                name=plain_text(name),
                showlegend=bool(name),
                hoverinfo="skip",
                line={"color": INK, "width": 1.5, "dash": _DASHES[index % len(_DASHES)]},
            )
        )

    timed = [result for result in results if result.gpu_us is not None]
    traces += verdict_markers(timed, position, lambda result: getattr(result, quantity))
    for status in dict.fromkeys(words.outcome(result) for result in results if result.gpu_us is None):
        symbol = "circle-open" if status == "not recorded" else "x-thin-open"
        xs = [position(result) for result in results if words.outcome(result) == status]
        traces.append(
            go.Scatter(
                x=xs,
                y=[0.04] * len(xs),
                yaxis="y2",
                mode="markers",
                name=status.capitalize(),
                hoverinfo="x+name",
                marker={"symbol": symbol, "color": INK, "size": 9},
            )
        )
    xs = [position(result) for result in results]
    x_type = "category"
    if spec.control == "size":
        x_type = "log" if max(xs) > _WIDE_RANGE * min(xs) > 0 else "linear"
    is_short_range = x_type == "linear" and len(set(xs)) <= _FEW_POINTS and _are_evenly_spaced(xs)
    ticks = {"tickvals": sorted(set(xs))} if x_type == "log" or is_short_range else {}
    layout = themed(
        height=340,
        margin={"l": 64, "r": 16, "t": 32, "b": 44},
        xaxis=axis(spec.label if spec.label.lower() == along else f"{spec.label} ({along})", type=x_type, **ticks),
        yaxis=_time_axis([result.gpu_us or 0 for result in timed]) if quantity == "gpu_us" else error_axis(),
        yaxis2={"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
    )
    return go.Figure(traces, layout)


def _are_evenly_spaced(values: Sequence[int]) -> bool:
    return len({high - low for low, high in pairwise(sorted(set(values)))}) == 1


def verdict_markers(
    results: Sequence[Result],
    x: Callable[[Result], Any],
    y: Callable[[Result], Any],
    labels: Mapping[Result, str] | None = None,
    label_position: str = "top center",
) -> list[go.Scatter]:
    """A point for each result, whose shape and colour give its verdict."""
    names = dict(zip(results, words.labels([result.experiment for result in results]), strict=True))
    return [
        go.Scatter(
            x=[x(result) for result in points],
            y=[y(result) for result in points],
            name=name,
            mode="markers+text" if labels else "markers",
            marker={"symbol": symbol, "color": colour, "size": 9},
            text=labels and [plain_text(labels[result]) for result in points],
            textposition=label_position,
            hovertext=[f"{plain_text(names[result])}<br>{words.outcome(result)}" for result in points],
            hoverinfo="text",
            cliponaxis=False,
        )
        for name, (symbol, colour) in _MARKERS.items()
        if (points := [result for result in results if _marker_name(result) == name])
    ]


def error_axis() -> dict[str, Any]:
    return axis("Relative error (log scale)", type="log", dtick="D2", tickformat=".0e")


def _time_axis(times: Sequence[float]) -> dict[str, Any]:
    if times and max(times) < _NARROW_RANGE * min(times):
        return axis("Kernel time (µs)", rangemode="tozero")
    return axis("Kernel time (µs, log scale)", type="log", dtick="D2", tickformat=",~r")


def _marker_name(result: Result) -> str:
    if not result.correct:
        return "Wrong numbers"
    return {"tensor-cores": "Tensor Cores", "cuda-cores": "CUDA cores", "unknown": "Unknown cores"}[result.verdict]
