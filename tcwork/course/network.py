"""Lesson 08's network: audited live where there is a GPU, and otherwise from traces that were recorded on one."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from tcwork.auditing.report import Audit
from tcwork.course.traces import FULL_BATCH, SMALLER_BATCH, LessonStep, fit_batch
from tcwork.model.code_hash import Code
from tcwork.model.errors import BadInput
from tcwork.model.files import read_source
from tcwork.model.probe import Probe, ProbeResult
from tcwork.model.spelling import suggestion
from tcwork.sources.choice import current_source
from tcwork.ui import blocks, tunings, words
from tcwork.ui.blocks import listing
from tcwork.ui.display import show_figure, show_html
from tcwork.ui.plots.results import Bar, Segment, stacked_bars
from tcwork.ui.progress import progress_line

__all__ = ["audit", "recorded_trace", "show_model", "show_steps"]

NETWORK_SOURCE = read_source(Path(__file__).with_name("tagger.py"))
FIXES = ("channels-last", "padded-vocabulary", "fused-attention", "tf32")
_CHOICES = [list(fixes) for count in (0, 1, 2, 4) for fixes in itertools.combinations(FIXES, count)]
# In a fresh process, since wall times are wanted, and the worker's profiling can slow later launches.
STEPS = Probe(
    "steps",
    f"{NETWORK_SOURCE}\n\nreadings = time_and_compare({_CHOICES})\n",
    needs_fresh_process=True,
    uses_timer=False,
    parts=tuple(f"from tcwork.course import network\nreadings = network.step_readings({fixes})" for fixes in _CHOICES),
)
TRACED = [fixes for count in range(len(FIXES) + 1) for fixes in itertools.combinations(FIXES, count)]


def show_model() -> None:
    """Shows the network's source."""
    (model,) = (node for node in ast.parse(NETWORK_SOURCE).body if isinstance(node, ast.ClassDef))
    text = (ast.get_source_segment(NETWORK_SOURCE, model) or "").replace("  # fmt: skip", "")
    show_html(listing("The network", text, "python", "tcw-whole"), "<the network's source>", "code")


def audit(*fixes: str) -> Audit:
    """Audits one training step with these fixes: "channels-last", "padded-vocabulary", "fused-attention" or "tf32"."""
    return lesson_step(fixes).audit()


def step_readings(fixes: list[str]) -> dict[str, dict[str, float]]:
    """The time of a step with these fixes, and the change in its output. The worker runs it as a part of `STEPS`."""
    from tcwork.course.tagger import time_and_compare

    batch, name = fit_batch(), " ".join(fixes)
    reading = time_and_compare([[], fixes] if fixes else [[]])[name]
    return {name: reading if batch == FULL_BATCH else reading | {"batch": batch}}


def step_times() -> ProbeResult:
    """The result of `STEPS`, live or recorded."""
    with progress_line("Timing the steps") as progress:
        return current_source().probe(STEPS, progress)


def recorded_trace(fixes: Collection[str]) -> Path:
    """The path of the recorded profiler trace of a step with these fixes."""
    return lesson_step(fixes).trace()


def show_steps() -> None:
    """Shows the wall time of a whole step with each fix, and how much its outputs change."""
    source, reading = current_source(), step_times()
    readings = reading.values
    steps = {"As written": (), **{fix: (fix,) for fix in FIXES}, "All four": FIXES}
    times = {label: readings[" ".join(fixes)] for label, fixes in steps.items()}
    bars = [
        Bar(label, [Segment("step", t["wall_us"], label)], tunings.duration(t["wall_us"])) for label, t in times.items()
    ]
    show_figure(stacked_bars(bars, "Wall time of a step", in_ms=True))
    rows = (
        [
            label,
            tunings.duration(t["wall_us"]),
            f"{readings['']['wall_us'] / t['wall_us']:.2f}×",
            *(words.two_digits(t[name]) for name in ("logits", "gradient")),
        ]
        for label, t in times.items()
    )
    table = blocks.table(["Fixes", "Step", "Speed-up", "Change in the logits", "In the first layer's gradient"], rows)
    origin = f"{words.measured_on(source.name, reading.device)}; the median of 3 rounds of 6 steps."
    doubt = blocks.warnings([words.warning(reading)])
    if batch := readings[""].get("batch"):
        origin += f" {SMALLER_BATCH.format(batch)}"
    show_html(table + doubt + blocks.soft(origin), "<the step's time and outputs, with each fix>")


def in_order(fixes: Collection[object]) -> tuple[str, ...]:
    """The names of these fixes, in the order of `FIXES`. Raises BadInput for an unknown one."""
    names = {str(fix).strip().lower().replace("_", "-") for fix in fixes}
    for name in names - set(FIXES):
        raise BadInput(f"The fixes are {', '.join(FIXES)}; got {name!r}.{suggestion(name, FIXES)}")
    return tuple(fix for fix in FIXES if fix in names)


def lesson_step(fixes: Collection[str]) -> LessonStep:
    """The training step with these fixes."""
    chosen = in_order(fixes)
    name = "all-four" if chosen == FIXES else "_".join(chosen) or "as-written"
    return LessonStep(name, Code(NETWORK_SOURCE), partial(_build, chosen), uses_the_network=True)


def _build(fixes: Collection[str]) -> Callable[[], object]:
    from tcwork.course.tagger import training_step

    fit_batch()
    return training_step(fixes)
