"""The one timer: kernel durations as the GPU reports them, after a warm-up. Without CUPTI, CUDA events.

L2 is cleared before each timed call, since a layer in a model does not find its weights there.
"""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tcwork.cuda import device
from tcwork.model.measurement import COLD_L2, Kernel, TimingMethod

KernelTimes = list[tuple[str, float]]  # kernel name and microseconds, in launch order
Work = Callable[[], object]

_BUDGET_US = 3000  # for the warm-up, and again for the timed calls; longer heavy work would lower the GPU's clock
_RACE_BUDGET_US = 15_000  # there, both calls see the same clock
_FEWEST_CALLS, _MOST_CALLS = 5, 30
_CALLS_IF_LONG = 3  # for one that is longer than the budget
_LONGEST_PAUSE_US = 1000
_REST_SECONDS = 0.05


@dataclass(frozen=True)
class Timing:
    kernels: tuple[Kernel, ...]  # none, if it was timed by CUDA events
    gpu_us: float
    quartiles_us: tuple[float, float]
    wall_us: float
    timed_calls: int
    timing_method: TimingMethod = COLD_L2


def time_call(call: Work, synchronize: Work, capture: Callable[[Work], KernelTimes]) -> Timing:
    count, wall_us = warm_up(call, synchronize, _BUDGET_US)
    pause_seconds = min(wall_us, _LONGEST_PAUSE_US) / 1e6

    def call_and_pause() -> None:
        """Makes a call, and idles as long as it took. That keeps the GPU's clock up, whatever the host's pace."""
        call()
        synchronize()
        end = time.perf_counter() + pause_seconds
        while time.perf_counter() < end:  # sleeping would take far longer
            pass

    clear = device.l2_clearer()
    device.wait_for_full_speed()
    if calls := _captured(clear, call_and_pause, count, capture):
        return summarize(calls, wall_us)
    return _timing((), device.queued_times_us(call, count, clear), wall_us)


def time_in_turns(
    first: Work, second: Work, rounds: int, synchronize: Work, capture: Callable[[Work], KernelTimes]
) -> list[float]:
    """The median times of two calls.

    They alternate call by call: at its power limit a GPU changes its clock within milliseconds, so separate
    bursts would not see the same one.
    """

    def both() -> None:
        first()
        clear()
        second()

    clear = device.l2_clearer()
    second()
    last = len(capture(second))
    times = []
    for _ in range(rounds):
        time.sleep(_REST_SECONDS)
        count, _ = warm_up(both, synchronize, _RACE_BUDGET_US)
        if calls := last and _captured(clear, both, count, capture):
            times += [[_total(launches[: -last - 1]), _total(launches[-last:])] for launches in calls]
        else:
            times += [[device.queued_times_us(call, 1, clear)[0] for call in (first, second)] for _ in range(count)]
    return [_median(list(column)) for column in zip(*times, strict=True)]


def warm_up(call: Work, synchronize: Work, budget_us: float) -> tuple[int, float]:
    """How many calls to time, and the wall time of one. It is taken untraced, since tracing slows launches."""

    def wall_us(count: int) -> float:
        synchronize()
        start = time.perf_counter()
        repeat(call, count)
        synchronize()
        return (time.perf_counter() - start) * 1e6 / count

    count = min(max(int(budget_us / wall_us(1)), 1), _MOST_CALLS)
    each_us = wall_us(count)
    return (max(count, _FEWEST_CALLS) if each_us < budget_us else _CALLS_IF_LONG), each_us


def _captured(clear: Work, call: Work, count: int, capture: Callable[[Work], KernelTimes]) -> list[KernelTimes]:
    """The launches of each call, after a clearing. Empty if CUPTI reports no times, as under WSL2.

    The clearing is left out by its place and not by its name, since the call may launch the same kernel.
    """

    def cold_call() -> None:
        clear()
        call()

    launches = capture(lambda: repeat(cold_call, count))
    if not _total(launches):
        return []
    calls = [each[1:] for each in _split(launches, count) or [capture(cold_call) for _ in range(count)]]
    return calls if any(calls) else []


def repeat(call: Work, count: int) -> None:
    for _ in range(count):
        call()


def summarize(calls: list[KernelTimes], wall_us: float) -> Timing:
    by_kernel: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(calls))
    for index, launches in enumerate(calls):
        for name, microseconds in launches:
            by_kernel[name][index] += microseconds
    counts = Counter(name for name, _ in calls[-1])
    kernels = (Kernel(name, _median(times), counts[name] or 1) for name, times in by_kernel.items())
    return _timing(tuple(kernels), [_total(launches) for launches in calls], wall_us)


def _total(launches: KernelTimes) -> float:
    return sum(microseconds for _, microseconds in launches)


def _timing(kernels: tuple[Kernel, ...], totals: list[float], wall_us: float) -> Timing:
    low, _, high = statistics.quantiles(totals, method="inclusive")
    return Timing(kernels, _median(totals), (round(low, 3), round(high, 3)), round(wall_us, 1), len(totals))


def _median(times: list[float]) -> float:
    return round(statistics.median(times), 3)  # the GPU's clock counts nanoseconds


def _split(launches: KernelTimes, count: int) -> list[KernelTimes] | None:
    """One list per call, if every call launched the same kernels."""
    length, rest = divmod(len(launches), count)
    calls = [launches[index * length : (index + 1) * length] for index in range(count)]
    sequences = {tuple(name for name, _ in call) for call in calls}
    return calls if not rest and len(sequences) == 1 else None
