"""The views of the ladder in lessons 09, 09b and 09d: what each rung changes, what it gains, and why."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Sequence
from math import ceil
from textwrap import dedent

import plotly.graph_objects as go

from tcwork.course import predict
from tcwork.course.pictures.canvas import BLANK, GREEN, Canvas, Paint
from tcwork.course.pictures.charts import chart
from tcwork.kinds.gemm.experiment import OUR_RUNGS, RUNGS, Gemm, rung_text
from tcwork.kinds.gemm.planner import Plan, estimated_cycles
from tcwork.model import gpus
from tcwork.model.errors import BadInput
from tcwork.results.comparison import Comparison, compare
from tcwork.results.result import Result
from tcwork.ui import blocks, words
from tcwork.ui.blocks import NOTHING, Block, listing
from tcwork.ui.display import show_comparison, show_html
from tcwork.ui.plots.style import INK, axis

_FAMILIES = {
    "simt": ("CUDA cores", "#D55E00"),
    "wmma": ("WMMA", "#009E73"),
    "mma": ("mma.sync", "#56B4E9"),
    "wgmma": ("wgmma", "#0072B2"),
    "cublas": ("cuBLAS", "#999999"),
}
_REWRITTEN = 0.4  # with less than this in common, the whole source reads better than a difference
_EXCERPTS = {  # for each rung of any-shape.cu, some text that the paragraphs with its idea hold
    "edges": "unsigned steps =",
    "tiles": "//   BM, BN",
    "uniform": "(!UNIFORM)",
    "paired": "load_tile_for(",
    "inside": "INSIDE ?",
    "split": "void add_partial_sums(",
}


def step(rung: str, m: int = 4096, n: int = 4096, k: int = 4096) -> predict.Prediction:
    """Shows what this rung changes in the source, and asks what that gains."""
    below, here = _pair(Gemm(rung=rung, m=m, n=n, k=k))
    show_html(_changes(below.rung, here.rung), f"<the source of {here.rung}>", "code")
    at = "" if here == Gemm(rung=rung) else f" at {m} × {n} × {k}"
    return predict.gain(f"How does `{here.rung}` compare with `{below.rung}`{at}?", here, below)


def evidence(rung: str, m: int = 4096, n: int = 4096, k: int = 4096) -> None:
    """Shows this rung beside the one below, with their times, their resources and their counters."""
    pair = _pair(Gemm(rung=rung, m=m, n=n, k=k))
    show_comparison(compare({gemm.rung: gemm for gemm in pair}), tabulate=_evidence_table)


def overview(m: int = 4096, n: int = 4096, k: int = 4096, *, up_to: str = "split") -> None:
    """Shows each rung's rate, against cuBLAS and the GPU's published peak."""
    _, last = _pair(Gemm(rung=up_to))
    rungs = [*OUR_RUNGS[: OUR_RUNGS.index(last.rung) + 1], "cublas"]
    show_comparison(compare({rung: Gemm(rung=rung, m=m, n=n, k=k) for rung in rungs}), _rates, None)


def busy_sms(rungs: Sequence[str], m: int, n: int, k: int) -> None:
    """Draws which SMs have work under each of these rungs, from `edges` on, and how much."""
    show_comparison(compare({rung: Gemm(rung=rung, m=m, n=n, k=k) for rung in rungs}), _work_of_each_sm, None)


def planner() -> None:
    """Shows the model by which the rungs from `tiles` on choose their tile and their cluster."""
    show_html(
        listing("planner.py", inspect.getsource(estimated_cycles), "python", "tcw-whole"), "<the planner>", "code"
    )


def _changes(below: str, rung: str) -> Block:
    if RUNGS[rung].has_plan:
        paragraphs = [each for each in rung_text(rung).split("\n\n") if _EXCERPTS[rung] in each]
        return listing("From any-shape.cu", dedent("\n\n".join(paragraphs)), "cuda", "tcw-whole")
    old, new = (rung_text(name).splitlines() for name in (below, rung))
    if difflib.SequenceMatcher(None, old, new).ratio() < _REWRITTEN:
        return listing(f"{rung}.cu, rewritten from scratch", "\n".join(new), "cuda", "tcw-whole")
    lines = list(difflib.unified_diff(old, new, n=1, lineterm=""))[3:]
    changes = "\n".join("  ⋮" if line.startswith("@@") else line for line in lines)
    return listing(f"From {below}.cu to {rung}.cu", changes, "diff", "tcw-whole")


def _pair(here: Gemm) -> tuple[Gemm, Gemm]:
    names = list(RUNGS)
    if here.rung not in names[1:-1]:
        raise BadInput(f"Choose a rung from {names[1]} to {names[-2]}; got {here.rung!r}.")
    return here.replace(rung=RUNGS[here.rung].builds_on or names[names.index(here.rung) - 1]), here


def _evidence_table(runs: Comparison) -> Block:
    columns = {
        "registers": ("Registers", "{:.0f}", 1),
        "shared_bytes": ("Shared memory", "{:.0f} KB", 1024),
        "tensor_active": ("Tensor Cores busy", "{:.0f}%", 1),
        "bank_conflicts": ("Bank conflicts", "{:.1f} million", 1e6),
        "l2_bytes": ("L2 traffic", "{:.2f} GB", 1e9),
        "memory_bytes": ("DRAM traffic", "{:.2f} GB", 1e9),
    }

    def row(label: str, result: Result) -> list[str]:
        known = (result.measurement.resources or {}) | (result.measurement.profile or {})
        figures = (form.format(known[key] / unit) if key in known else "–" for key, (_, form, unit) in columns.items())
        return [label, words.rate(result) if result.correct else words.outcome(result), *figures]

    table = blocks.table(["Rung", "Rate", *(title for title, _, _ in columns.values())], map(row, runs.labels, runs))
    notes = [result.reason for result in runs if result.reason][:1]
    if not notes and not any(result.measurement.profile for result in runs):
        notes.append("The last four columns need the hardware counters, which cannot be read here.")
    below, here = (result.gpu_us for result in runs)
    gain = blocks.tagged("<p><b>{:.2f}× the speed.</b></p>", below / here) if below and here else NOTHING
    return gain + table + blocks.joined(map(blocks.soft, notes))


def _rates(runs: Comparison) -> go.Figure:
    rates = {rung: result.tflops or 0 for rung, result in zip(runs.labels, runs, strict=True)}
    captions = {
        rung: f" {rates[rung] / rates['cublas']:.0%}" if result.correct and rates["cublas"] else words.outcome(result)
        for rung, result in zip(runs.labels, runs, strict=True)
    }
    bars = [
        go.Bar(
            y=rungs,
            x=[rates[rung] for rung in rungs],
            text=[captions[rung] for rung in rungs],
            name=name,
            orientation="h",
            marker={"color": colour},
            textposition="outside",
            cliponaxis=False,
            hovertext=[RUNGS[rung].idea for rung in rungs],
            hoverinfo="x+text",
        )
        for family, (name, colour) in _FAMILIES.items()
        for rungs in [[rung for rung in rates if RUNGS[rung].family == family]]
    ]
    peak = gpus.tensor_peak_tflops(runs[0].device, "fp16")
    line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": INK, "dash": "dash", "width": 1}}
    label = {"y": 0, "text": "The GPU's peak ", "xanchor": "right", "showarrow": False}
    return chart(
        bars,
        height=100 + 21 * len(rates),
        left_margin=90,
        xaxis=axis("Rate (TFLOP/s); percentages are of cuBLAS", range=[0, 1.1 * max(peak or 0, *rates.values())]),
        yaxis={"categoryorder": "array", "categoryarray": list(rates), "autorange": "reversed", "ticksuffix": " "},
        shapes=[line | {"x0": peak, "x1": peak}] if peak else [],
        annotations=[label | {"x": peak}] if peak else [],
    )


def _launched_plan(result: Result) -> tuple[Plan | None, list[int]]:
    """The plan that ran, if one did, and the multiply-adds of each of its blocks."""
    launch, gemm = result.measurement.resources or {}, result.experiment
    if "bm" not in launch or not isinstance(gemm, Gemm):
        return None, []
    plan = Plan._make(launch[name] for name in Plan._fields)
    m, n, k = gemm.padded_sizes
    (rows, columns), clusters = plan.tiles(m, n), launch["blocks"] // plan.blocks
    each_tile = plan.bm * plan.bn * ceil(k / 64 / plan.splits)
    taken = [len(range(cluster, rows * columns, clusters)) for cluster in range(clusters)]
    return plan, [tiles * each_tile for tiles in taken for _ in range(plan.blocks)]


def _work_of_each_sm(runs: Comparison) -> go.Figure:
    canvas, sms, y = Canvas(), runs[0].device.multiprocessors or 1, 0.0
    busy, idle = Paint(GREEN, "An SM's share of the math"), Paint(BLANK.fill, "An idle SM")
    launches = [_launched_plan(result) for result in runs]
    most = max((each for _, work in launches for each in work), default=1)
    for rung, result, (plan, work) in zip(runs.labels, runs, launches, strict=True):
        said = words.duration(result.gpu_us) if result.gpu_us else words.outcome(result)
        if plan:
            splits = f", with K split {plan.splits} ways" if plan.splits > 1 else ""
            said += f". Tiles of {plan.bm} × {plan.bn}{splits}, on {len(work)} of {sms} SMs"
        canvas.text(0, y + 0.5, f"{rung}: {said}", 13, "right", bold=True)
        heights = [round(5 * each / most, 2) for each in work]
        y += 1.2 + max([0.3, *heights])
        for sm in range(sms if plan else 0):
            height, paint = (heights[sm], busy) if sm < len(work) else (0.12, idle)
            canvas.box(sm, round(y - height, 2), 1, height, paint)
        y += 0.5
    return canvas.figure((-0.005 * sms, 1.005 * sms), (0, y), int(22 * y))
