"""Compiles run-time kernels in several workers at once, so that the one worker that times them finds them cached."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

from tqdm import tqdm

from tcwork.kinds import kind_of
from tcwork.model.errors import TcworkError
from tcwork.model.experiment import Experiment
from tcwork.model.measurement import Measurement
from tcwork.sources.live import opcodes_of
from tcwork.sources.worker.client import Worker

_MOST_WORKERS, _CPUS_EACH = 12, 1.3
_BYTES_EACH = 4 * 2**30  # half for an experiment, and the rest for a context and the libraries' workspaces
_FEWEST_WORTH_STARTING = 100  # a worker takes as long to start as a dozen kernels take to compile
_QUIET_SECONDS = 1.1  # the driver's accounts of who used the GPU cover the last second


class Precompiler:
    def __init__(self, timing_worker: Worker) -> None:
        self._timing_worker = timing_worker
        self._workers: list[Worker] = []

    def failures(self, experiments: Iterable[Experiment]) -> Generator[tuple[Experiment, Measurement], None, None]:
        """Those that are refused or crash, which have no time to measure. Afterwards the GPU is quiet again."""
        tried = [e for e in experiments if kind_of(e).compiles_at_run_time(e) and e.memory_bytes < _BYTES_EACH / 2]
        if not self._workers and len(tried) >= _FEWEST_WORTH_STARTING:
            self._workers = [self._timing_worker.sibling() for _ in range(self._room_for_workers())]
        if not self._workers or not tried:
            return

        random.Random(0).shuffle(tried)  # neighbours often share a kernel, and would all compile it at once
        idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self._workers:
            idle.put(worker)
        pool = ThreadPoolExecutor(len(self._workers))
        try:
            outcomes = pool.map(lambda experiment: _try(experiment, idle), tried)
            for experiment, outcome in zip(tqdm(tried, "Compiling", unit="run", mininterval=2), outcomes, strict=True):
                if outcome and outcome.status != "ran" and not outcome.is_out_of_memory:
                    yield experiment, outcome
            list(pool.map(_rest, self._workers))  # which also waits for any that is replacing a crashed one
        finally:
            pool.shutdown(cancel_futures=True)
        time.sleep(_QUIET_SECONDS)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def _room_for_workers(self) -> int:
        by_cpus = int(len(os.sched_getaffinity(0)) / _CPUS_EACH)
        count = min(_MOST_WORKERS, by_cpus, self._timing_worker.rest() // _BYTES_EACH)
        return count if count > 1 else 0


def _try(experiment: Experiment, idle: SimpleQueue[Worker]) -> Measurement | None:
    worker = idle.get()
    try:
        outcome = worker.try_once(experiment)
    except TcworkError:  # the timing worker will meet it too, and report it
        return None
    finally:
        idle.put(worker)
    if outcome.status == "ran":
        opcodes_of(experiment, outcome.device)  # remembered
    return outcome


def _rest(worker: Worker) -> None:
    with suppress(TcworkError):
        worker.rest()
