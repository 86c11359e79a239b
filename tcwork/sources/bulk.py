"""Adds the slower evidence to thousands of timings. A counter reading takes 0.2 s, nearly whatever it covers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from tqdm import tqdm

from tcwork.kinds import kind_of
from tcwork.model.errors import CountersUnavailable
from tcwork.model.experiment import Experiment
from tcwork.model.measurement import Measurement
from tcwork.sources.live import Live

T = TypeVar("T")
Timed = tuple[Experiment, Measurement]
_MOST_WAITING = 1000  # an interrupt loses them
_MOST_TOGETHER, _MOST_LAUNCHES_EACH = 24, 16


def counted_off(runs: Sequence[T], title: str) -> Iterator[T]:
    yield from tqdm(runs, title, unit="run", mininterval=2, disable=not runs)


def with_evidence(live: Live, timings: Iterable[Timed]) -> Iterator[Timed]:
    """A timing with a library kernel that has not been counted waits for others, so the order changes."""
    waiting: list[Timed] = []
    to_count: list[Experiment] = []
    covered: set[str] = set()
    for experiment, measurement in timings:
        unknown = live.kernels_to_count(measurement)
        if not unknown or not _can_be_counted_together(experiment, measurement):
            yield _finished(live, experiment, measurement)
            continue
        waiting.append((experiment, measurement))
        if not unknown <= covered:
            to_count.append(experiment)
            covered |= unknown
        if len(to_count) == _MOST_TOGETHER or len(waiting) == _MOST_WAITING:
            yield from _counted(live, to_count, waiting)
            waiting, to_count, covered = [], [], set()
    yield from _counted(live, to_count, waiting)


def _can_be_counted_together(experiment: Experiment, measurement: Measurement) -> bool:
    """Our own kernels share their names, and the next torch.compile discards the last one's kernels."""
    return (
        measurement.source_hash is None
        and not kind_of(experiment).uses_torch_compile(experiment)
        and sum(kernel.launches for kernel in measurement.kernels) <= _MOST_LAUNCHES_EACH
    )


def _counted(live: Live, to_count: list[Experiment], waiting: list[Timed]) -> Iterator[Timed]:
    """Whatever the joint reading misses is then read alone."""
    if len(to_count) > 1:
        with suppress(CountersUnavailable):
            live.counted.add(live.worker.count_together(to_count))
    return (_finished(live, experiment, measurement) for experiment, measurement in waiting)


def _finished(live: Live, experiment: Experiment, measurement: Measurement) -> Timed:
    *_, last = live.stages_after_timing(experiment, measurement)
    return experiment, last
