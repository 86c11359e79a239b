"""Failure modes of a whole step, which no single operator shows."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tcwork.diagnosis.failure_mode import change
from tcwork.diagnosis.observation import Fact, Observation
from tcwork.diagnosis.rules import Diagnosis, failure_mode
from tcwork.diagnosis.switches import CUDA_GRAPH, FUSED_OPTIMIZER
from tcwork.diagnosis.thresholds import LOADER_SHARE, is_host_bound

GRAPH_COST = (
    "A graph takes memory of its own. It helps only calls whose shapes and Python values repeat; the others run as "
    "written."
)
WORKER_OBSTACLES = {
    "iterable": "Each worker repeats all of an `IterableDataset`, unless it is split by `get_worker_info()`.",
    "file": "The data set holds an open file, which workers must not share. Open it in `__getitem__` first.",
    "generator": "The data set has its own random generator, which each worker would repeat. Use torch's first.",
    "state": "The data set keeps a cache or changes during an epoch, which the workers would miss or lose.",
    "cuda": "The data set is on the GPU, which workers cannot use. Index its tensors a whole batch at a time instead.",
}
_FEWEST_WORKERS, _MOST_WORKERS, _SPARE_WORKERS = 4, 16, 2  # the last is a factor
_MOST_LINES = 8
_FEWEST_LAUNCHES, _LEAST_IDLE_US = 20, 500
_MUCH_UPDATING = 0.1  # of the time in kernels
_LAUNCH_US = 100  # more idle time than this for each launch is not the cost of launching


class StepObservation(Observation):
    busy_us = Fact[float]()
    idle_us = Fact[float]()
    launches = Fact[int]()
    is_profiled = Fact[bool]()  # whether the idle time includes the profiler's own cost
    waits_for_the_gpu = Fact[bool]()
    waiting_lines = Fact[tuple[str, ...]](())
    has_backward = Fact[bool]()


class OptimizerObservation(Observation):
    update_us = Fact[float]()  # in the kernels of Adam's foreach implementation
    busy_us = Fact[float]()


class LoaderObservation(Observation):
    wait_us = Fact[float]()  # of the host, in one iteration
    wall_us = Fact[float]()
    idle_us = Fact[float]()  # of the GPU, during that wait
    workers = Fact[int]()
    cores = Fact[int]()
    obstacle = Fact[str]()  # a key of WORKER_OBSTACLES, or empty
    is_repeated = Fact[bool](False)  # whether the wait is that of a step's first call, under the profiler

    def workers_to_try(self, step_us: float) -> int:
        """How many would keep up with a step that takes so long without the loading."""
        work_us = self.wall_us * self.workers or self.wait_us
        wanted = max(2 * self.workers, _FEWEST_WORKERS, math.ceil(_SPARE_WORKERS * work_us / max(step_us, 1)))
        return min(wanted, _MOST_WORKERS, max(self.cores - 1, 2))


class NonFiniteObservation(Observation):
    operator = Fact[str]()
    value = Fact[str]()  # "inf" or "NaN"
    origin = Fact[str]()  # "operator", "input" or "mask"
    is_backward = Fact[bool]()
    has_autocast = Fact[bool]()

    @property
    def opening(self) -> str:
        phase = " in the backward pass" if self.is_backward else ""
        return f"The first {self.value} comes from `{self.operator}`{phase}"

    @property
    def is_fp16_overflow(self) -> bool:
        """Whether an fp16 operator made the inf. A logarithm or a division reaches inf from a zero, in any type."""
        has_pole = self.operator.startswith(("log", "div", "rsqrt", "reciprocal"))
        is_fp16 = self.knows(Observation.dtype) and self.dtype == "fp16"
        return is_fp16 and (self.value, self.origin) == ("inf", "operator") and not has_pole


def describe_waits(lines: Sequence[str]) -> str:
    named = ", ".join(f"`{line}`" for line in lines[:_MOST_LINES])
    more = f" and {len(lines) - _MOST_LINES} more lines" if len(lines) > _MOST_LINES else ""
    where = f" at {named}{more}" if lines else ""
    return f"The host waits for the GPU{where}, to read a value back or copy one over. That rules out one CUDA graph."


@failure_mode(
    "host-bound",
    StepObservation,
    harm="slow",
    lesson="10",
    title="The GPU waits for the host",
    cause="Python and PyTorch take 5 to 20 µs to launch a kernel. When the kernels are shorter than that, faster "
    "kernels do not shorten the step, and autocast's casts lengthen it. Use a larger batch, or launch less often, with "
    "a CUDA graph or `torch.compile`.",
    holds_on="Every GPU. The faster the GPU, the more steps it affects.",
    reproducer=None,
    backfires="A CUDA graph that you capture by hand replays exactly what it captured, with the same batch and "
    "learning rate. `graphed` copies new ones in.",
)
def host_bound(seen: StepObservation) -> Diagnosis:
    is_notable = seen.launches >= _FEWEST_LAUNCHES and seen.idle_us >= _LEAST_IDLE_US
    if not (is_notable and is_host_bound(seen.idle_us + seen.busy_us, seen.busy_us)):
        return None
    share = seen.idle_us / (seen.idle_us + seen.busy_us)
    detail = f"The GPU is idle {share:.0%} of the time, between {seen.launches:,} kernels"
    detail += f" that take {seen.busy_us / seen.launches:,.1f} µs on average."
    if seen.is_profiled:
        detail += " The profiler slows the host too, so compare this with the time of a step without it."
    is_more_than_launches = seen.idle_us > _LAUNCH_US * seen.launches
    if is_more_than_launches:
        detail += " That is more than launches cost: look for data loading or other work on the CPU."
    if seen.waits_for_the_gpu:
        detail += f" {describe_waits(seen.waiting_lines)}"
    if is_more_than_launches or seen.waits_for_the_gpu or seen.has_backward or seen.library != "torch":
        return detail, []  # capturing a training step takes changes to its optimizer
    return detail, [CUDA_GRAPH.change(GRAPH_COST, "step")]


@failure_mode(
    "unfused-optimizer",
    OptimizerObservation,
    harm="slow",
    lesson="08",
    title="The optimizer makes many passes over the weights",
    cause="By default, Adam and AdamW read and write the weights and their state in about eight separate passes. With "
    "`fused=True`, one kernel does it all. Tensor Cores cannot speed up this work, so AMP makes its share grow.",
    holds_on="Every GPU.",
    reproducer=None,
    backfires="It takes no complex weights. Loading an older checkpoint of the optimizer switches it off again.",
)
def unfused_optimizer(seen: OptimizerObservation) -> Diagnosis:
    if seen.update_us <= _MUCH_UPDATING * seen.busy_us:
        return None
    detail = f"Adam's update takes {seen.update_us / seen.busy_us:.0%} of the time in kernels."
    return detail, [FUSED_OPTIMIZER.change(model="optimizer")]


@failure_mode(
    "data-loader",
    LoaderObservation,
    harm="slow",
    lesson="10",
    title="The GPU waits for the data loader",
    cause="Without workers, a `DataLoader` prepares each batch between two steps, one sample at a time. Faster kernels "
    "do not shorten that. Worker processes prepare the next batches while the GPU works.",
    holds_on="Every GPU.",
    reproducer=None,
    backfires="Workers copy the data set at the start of each epoch, and miss changes to it until the next. "
    "`persistent_workers=True` saves their start, but then they miss all changes.",
)
def data_loader(seen: LoaderObservation) -> Diagnosis:
    if seen.idle_us < max(LOADER_SHARE * seen.wall_us, _LEAST_IDLE_US):
        return None
    detail = f"A `DataLoader` with `num_workers={seen.workers}` takes {seen.wait_us / 1e3:,.1f} ms"
    detail += f" of each iteration's {seen.wall_us / 1e3:,.1f} ms."
    if seen.is_repeated:
        detail += " That is from one call under the profiler; `with tc.watch():` around your loop times it exactly."
    if seen.obstacle:
        return f"{detail} {WORKER_OBSTACLES[seen.obstacle]}", []
    if (workers := seen.workers_to_try(seen.wall_us - seen.wait_us)) <= seen.workers:
        return f"{detail} More workers would not help here, so prepare the data ahead of time, or on the GPU.", []
    line = f"num_workers={workers}, pin_memory=True  # in DataLoader(...)"
    return detail, [change(line=line)]


@failure_mode(
    "non-finite",
    NonFiniteObservation,
    harm="wrong",
    lesson="10",
    title="The step gives inf or NaN",
    cause="One inf or NaN spreads to all that is computed from it, so the operator where you notice it is rarely the "
    "one that made it.",
    holds_on="Every GPU.",
    reproducer=None,
)
def non_finite(seen: NonFiniteObservation) -> Diagnosis:
    if seen.is_fp16_overflow:
        return None
    if seen.origin == "input":
        return f"`{seen.operator}` is given an inf or NaN from before the step. Check the batch and the weights.", []
    if seen.origin == "mask":
        line = "scores = scores.clamp_min(torch.finfo(scores.dtype).min)  # after masking"
        cause = "which is given -inf on purpose. A softmax gives NaN for a row that is masked entirely."
        return f"{seen.opening}, {cause}", [change(line=line)] if "softmax" in seen.operator else []
    advice = "Look for a zero or a negative value in a logarithm, a root or a division, or for a value too large."
    return f"{seen.opening}, whose inputs are finite. {advice}", []
