"""Lesson 00: what ran, and whether to trust a stopwatch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tcwork.course.exercises import (
    CASTS,
    EIGHT_BITS,
    MATMUL_SIZES,
    UNATTEMPTED,
    Answer,
    Exercise,
    FunctionTask,
    Mark,
    Repair,
)
from tcwork.course.pictures import charts
from tcwork.diagnosis.evidence import judge
from tcwork.diagnosis.kernel_names import decode, short_name, verdict_by_name
from tcwork.kinds.conv.experiment import Conv
from tcwork.kinds.matmul.experiment import Matmul
from tcwork.model.errors import TcworkError
from tcwork.model.probe import Probe
from tcwork.results.comparison import Comparison
from tcwork.results.result import Result, run_on
from tcwork.sources.choice import current_source, replay_source
from tcwork.sources.recording import SHIPPED
from tcwork.ui import blocks, results, words
from tcwork.ui.blocks import listing
from tcwork.ui.display import show_figure, show_html

TITLE = "Start here"
_ANSWERS = words.CORES | {"unknown": "cannot say"}
STOPWATCH_SIZES = (4096, 96)
_STOPWATCH = f"""\
import time

import torch


def host_clock(call, calls, *, wait):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    if wait:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def cuda_events(call, calls):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / calls


def time_four_ways(size):
    a, b = torch.randn(2, size, size, dtype=torch.float16, device="cuda")
    first = host_clock(lambda: a @ b, 1, wait=True)
    host_clock(lambda: a @ b, 30, wait=True)  # the warm-up
    return {{
        "first": first,
        "unsynchronized": host_clock(lambda: a @ b, 30, wait=False),
        "synchronized": host_clock(lambda: a @ b, 30, wait=True),
        "events": cuda_events(lambda: a @ b, 30),
    }}


readings = {{str(size): time_four_ways(size) for size in {STOPWATCH_SIZES}}}
"""
STOPWATCH = Probe("stopwatch", _STOPWATCH, needs_fresh_process=True, uses_timer=False)


def stopwatch() -> None:
    """Times a large and a small fp16 matmul in five ways. Live, it starts a fresh worker for the first call."""
    source = current_source()
    probed, times = source.probe(STOPWATCH), {}
    for size in STOPWATCH_SIZES:
        result = run_on(Matmul(m=size, n=size, k=size), source)
        if result.gpu_us is None:
            raise TcworkError(f"{result.experiment} has no time to compare with. {words.headline(result)[1]}")
        times[f"{size} × {size} × {size}"] = probed.values[str(size)] | {"kernels": result.gpu_us}
    show_figure(charts.stopwatch(times))
    program = blocks.folded("The timing code", listing("", STOPWATCH.text, "python"))
    origin = blocks.warnings([words.warning(probed)]) + blocks.soft(words.measured_on(source.name, probed.device))
    show_html(program + origin, "<five ways to time a call>", "code")


def evidence(runs: Comparison) -> None:
    """Shows what each level of evidence says, taken alone."""
    header = ["Run", "Counters", "SASS", "Rate", "Name", "Longest kernel"]
    rows = [[label, *_each_level(result)] for result, label in zip(runs, words.labels_of(runs), strict=True)]
    show_html(blocks.table(header, rows) + results.provenance(runs), "\n".join(" | ".join(row) for row in rows))


def _each_level(result: Result) -> list[str]:
    if not result.kernels:
        return [words.outcome(result), "", "", "", ""]
    longest = max(result.kernels, key=lambda kernel: kernel.gpu_us).name
    bare = dataclasses.replace(result.measurement.with_counters({}), matrix_opcodes=None)
    opcodes = result.measurement.matrix_opcodes
    return [
        _ANSWERS[result.verdict] if result.evidence == "counters" else "not readable",
        "not available" if opcodes is None else ", ".join(opcodes) or "CUDA cores",
        _ANSWERS["tensor-cores" if judge(result.experiment, bare).evidence == "rate" else "unknown"],
        _ANSWERS[verdict_by_name(longest)],
        words.cut(short_name(longest)),
    ]


@dataclass(frozen=True)
class KernelNames(Exercise):
    """An exercise in reading kernel names, marked against the hardware counters of the shipped recording."""

    def mark(self, answer: object) -> Mark:
        recording = replay_source(SHIPPED).recording
        runs = (
            Matmul(dtype="fp32"),
            Matmul(dtype="fp64"),
            Matmul(k=4095),
            Conv(layout="NCHW"),
            Conv(dtype="int8", c=132),
        )
        firsts = [measurement.kernels[0] for run in runs if (measurement := recording.get(run))]
        counted = {short_name(kernel.name): kernel.counted_matrix_math for kernel in firsts}
        if not isinstance(answer, Mapping) or answer.keys() != counted.keys():
            return Mark("wrong", f"Keep the {len(counted)} names as they were, and change only the values.")
        if all(value is None for value in answer.values()):
            return UNATTEMPTED
        for name, has_matrix_math in counted.items():
            if answer[name] not in (True, False):
                return Mark("wrong", f"`{name}` still needs True or False.")
            if answer[name] != has_matrix_math:
                clues = "; ".join(f"`{token}`: {meaning}" for token, meaning in decode(name))
                return Mark("wrong", f"The counters disagree about `{name}`. {clues}.")
        return Mark("solved", f"All agree with the hardware counters, recorded on an {recording.device.name}.")


class PretendGpu:
    """A simulated GPU for the timer exercise: a call costs the host a little, and finishes later.

    The first call also loads the kernel.
    """

    def __init__(self, kernel_seconds: float) -> None:
        self.kernel_seconds, self.now, self._idle_at, self._loading = kernel_seconds, 100.0, 0.0, 0.5
        self.was_busy: list[bool] = []  # at each reading of the clock
        self.calls_at: list[int] = []  # and how many calls had been made by then
        self._calls = 0

    def clock(self) -> float:
        self.calls_at.append(self._calls)
        self.was_busy.append(self._idle_at > self.now)
        return self.now

    def call(self) -> None:
        self.now += self.kernel_seconds / 100 + self._loading
        self._loading = 0
        self._calls += 1
        self._idle_at = max(self._idle_at, self.now) + self.kernel_seconds

    def synchronize(self) -> None:
        self.now = max(self.now, self._idle_at)


def _fair_timer(seconds_per_call: Answer) -> Iterator[str]:
    for gpu in (PretendGpu(200e-6), PretendGpu(3e-6)):
        reported = float(seconds_per_call(gpu.call, gpu.synchronize, gpu.clock))
        if not gpu.was_busy:
            yield "Use the `clock` that you were given: the pretend GPU keeps its own time."
        true, given = (words.duration(seconds * 1e6) for seconds in (gpu.kernel_seconds, reported))
        if mistake := _timing_mistake(gpu, reported):
            yield f"The pretend kernel takes {true}, and you report {given}. {mistake}"


def _timing_mistake(gpu: PretendGpu, reported: float) -> str:
    calls = gpu.calls_at[-1] - gpu.calls_at[0]
    if len(gpu.calls_at) < 2 or not calls:
        return "Read the clock before and after the calls."
    if not gpu.calls_at[0] and reported > 1.02 * gpu.kernel_seconds:
        return "Your time includes the first call, which loads the kernel. Warm up before you start the clock."
    if gpu.was_busy[-1]:
        return "The clock stopped while the GPU was still working."
    if gpu.was_busy[0]:
        return "The clock started while the warm-up was still running, so your time includes part of it."
    if math.isclose(reported, gpu.kernel_seconds, rel_tol=0.02):
        return ""
    if math.isclose(reported, calls * gpu.kernel_seconds, rel_tol=0.02):
        return f"That is the time of all {calls:,} calls. Divide by their number."
    if any(math.isclose(reported, unit * gpu.kernel_seconds, rel_tol=0.02) for unit in (1e3, 1e6)):
        return "Return seconds."
    return f"You timed {words.counted(calls, 'call')}. Divide the time between your two readings by that number."


EXERCISES = [
    Repair(
        "first-fix",
        "Get a matmul onto Tensor Cores",
        Matmul(dtype="fp32", m=2048, n=1024, k=3072),
        MATMUL_SIZES,
        [{"dtype": ("fp64", "fp32", "fp16", "bf16"), **CASTS}, EIGHT_BITS],
    ),
    KernelNames("kernel-names", "Read kernel names"),
    FunctionTask("fair-timer", "Write a fair timer", _fair_timer, "It warms up, and synchronizes at both ends."),
]
