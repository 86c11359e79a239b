"""Short cuts for recording thousands of runs: compiling in several workers, and counting many runs in one reading."""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import TypeVar

from tqdm import tqdm

from tcwork.kinds import kind_of, own_code_of
from tcwork.model.errors import CountersUnavailable, TcworkError
from tcwork.model.experiment import Experiment
from tcwork.model.measurement import Measurement
from tcwork.sources.live import Live, opcodes_of
from tcwork.sources.worker.client import Worker

T = TypeVar("T")
Timed = tuple[Experiment, Measurement]
_MOST_WAITING = 1000  # an interrupt loses them
_MOST_TOGETHER, _MOST_LAUNCHES_EACH = 24, 16
_MOST_WORKERS = 15
_BYTES_EACH = 4 * 2**30  # half for an experiment, and the rest for a context and the libraries' workspaces
_FEWEST_WORTH_STARTING = 100  # a worker takes as long to start as a dozen kernels take to compile


def with_progress(runs: Sequence[T], title: str) -> Iterator[T]:
    yield from tqdm(runs, title, unit="run", mininterval=2, disable=not runs)


def measure_again(live: Live, worker: Worker, experiment: Experiment, held: Measurement | None) -> Measurement:
    """Measures it in this worker. If it launches the kernels of a right `held` result, only their times are new.

    The check, the counters, the SASS and the wall time do not depend on the timing method.
    """
    if held and held.correct and held.kernels and not held.code_has_changed:
        timed = worker.time_only(experiment)
        if [(k.name, k.launches) for k in timed.kernels] == [(k.name, k.launches) for k in held.kernels]:
            counted = {k.name: k.counted_matrix_math for k in held.kernels if k.counted_matrix_math is not None}
            live.counted.add(counted, held.source_hash)
            timed = timed.with_counters(counted)
            return replace(
                timed, correct=True, error=held.error, wall_us=held.wall_us, matrix_opcodes=held.matrix_opcodes
            )
    return worker.measure(experiment)


def with_evidence(live: Live, timings: Iterable[Timed]) -> Iterator[Timed]:
    """Adds the counters and the SASS to each timing.

    A reading takes 0.2 s, nearly whatever it covers. So timings with new library kernels wait to be counted together,
    and the order changes.
    """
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
    # Our own kernels share their names, and the next torch.compile discards the last one's kernels.
    return (
        measurement.source_hash is None
        and not kind_of(experiment).uses_torch_compile(experiment)
        and sum(kernel.launches for kernel in measurement.kernels) <= _MOST_LAUNCHES_EACH
    )


def _counted(live: Live, to_count: list[Experiment], waiting: list[Timed]) -> Iterator[Timed]:
    """Counts the experiments in one reading, and finishes the waiting timings. What it misses is read alone."""
    if len(to_count) > 1:
        with suppress(CountersUnavailable):
            live.counted.add(live.worker.count_together(to_count))
    return (_finished(live, experiment, measurement) for experiment, measurement in waiting)


def _finished(live: Live, experiment: Experiment, measurement: Measurement) -> Timed:
    *_, last = live.stages_after_timing(experiment, measurement)
    return experiment, last


class Precompiler:
    """Compiles kernels in several workers at once, which then take turns to time them."""

    def __init__(self, main_worker: Worker, measure: Callable[[Worker, Experiment], Measurement]) -> None:
        self._main_worker, self._measure = main_worker, measure
        self._workers: list[Worker] = []

    def results(self, experiments: Iterable[Experiment]) -> Generator[Timed, None, None]:
        """Measures those that need compiling, each in the worker that has its kernel or its cuDNN plan."""
        tried = [e for e in experiments if _is_compiled(e) and e.memory_bytes < _BYTES_EACH / 2]
        if not self._workers and len(tried) >= _FEWEST_WORTH_STARTING:
            self._workers = [self._main_worker.sibling() for _ in range(self._room_for_workers())]
        if not self._workers or not tried:
            return

        random.Random(0).shuffle(tried)  # neighbours often share a kernel, and would all compile it at once
        tried.sort(key=lambda experiment: not kind_of(experiment).can_crash)  # a crash would lose the worker's plans
        planned: dict[Worker, list[Experiment]] = {worker: [] for worker in self._workers}
        idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self._workers:
            idle.put(worker)
        pool = ThreadPoolExecutor(len(self._workers))
        try:
            outcomes = pool.map(lambda experiment: _try(experiment, idle), tried)
            for experiment, (worker, outcome) in zip(with_progress(tried, "Compiling"), outcomes, strict=True):
                if outcome is None or outcome.is_out_of_memory:
                    continue
                if outcome.status != "ran":
                    yield experiment, outcome
                else:
                    planned[worker].append(experiment)
            list(pool.map(_free_memory, self._workers))  # which also waits for any that is replacing a crashed one
        finally:
            pool.shutdown(cancel_futures=True)
        yield from self._timed_in_turn(planned)

    def _timed_in_turn(self, planned: dict[Worker, list[Experiment]]) -> Iterator[Timed]:
        runs = [(worker, experiment) for worker, experiments in planned.items() for experiment in experiments]
        for worker, experiment in with_progress(runs, "Measuring"):
            if not (measurement := self._measure(worker, experiment)).is_out_of_memory:
                yield experiment, measurement
            if experiment is planned[worker][-1]:
                _free_memory(worker)  # now, and not by itself while the next one is timing

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def _room_for_workers(self) -> int:
        by_cpus = len(os.sched_getaffinity(0)) - 1
        count = min(_MOST_WORKERS, by_cpus, self._main_worker.free_memory() // _BYTES_EACH)
        return count if count > 1 else 0


def _is_compiled(experiment: Experiment) -> bool:
    kind = kind_of(experiment)
    return kind.compiles_at_run_time or kind.uses_torch_compile(experiment) or own_code_of(experiment) is not None


def _try(experiment: Experiment, idle: SimpleQueue[Worker]) -> tuple[Worker, Measurement | None]:
    worker = idle.get()
    try:
        outcome = worker.try_once(experiment)
    except TcworkError:  # the main worker will meet it too, and report it
        return worker, None
    finally:
        idle.put(worker)
    if outcome.status == "ran":
        opcodes_of(experiment, outcome.device)  # remembered
    return worker, outcome


def _free_memory(worker: Worker) -> None:
    with suppress(TcworkError):
        worker.free_memory()
