"""Measurements from this machine's GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Literal, Protocol

from tcwork.cuda.compiler import CompileError, ToolchainMissing, matrix_opcodes
from tcwork.kinds import kind_of, own_code_of
from tcwork.kinds.operators import Workload
from tcwork.model.errors import CountersUnavailable
from tcwork.model.experiment import Experiment, Key
from tcwork.model.measurement import Device, Measurement
from tcwork.model.probe import Probe, ProbeResult, Progress, silent
from tcwork.sources.machine import counters_wanted
from tcwork.sources.worker.client import Worker


class Live:
    """Runs experiments in the worker, and adds the evidence of the counters and the SASS."""

    name: Literal["live"] = "live"

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.counted = CounterCache()  # audits of the user's functions share it
        self.counters_problem: CountersUnavailable | None = None
        # Some readings serve one run only, and take 0.2 s each: the profile that explains a rung's speed, and the
        # counters of a kernel that is compiled for one shape, whose SASS has already answered.
        self.is_thorough = True

    def stages(self, experiment: Experiment) -> Iterator[Measurement]:
        """The timing at once, then the same measurement again as each slower kind of evidence arrives."""
        yield from self.stages_after_timing(experiment, self.worker.measure(experiment))

    def stages_after_timing(self, experiment: Experiment, measurement: Measurement) -> Iterator[Measurement]:
        if measurement.status != "ran":
            yield measurement
            return
        if counters_wanted():
            measurement = self._with_known_counters(measurement)
        yield measurement

        if not measurement.is_counted and self._is_countable(measurement) and self._count(experiment, measurement):
            measurement = self._with_known_counters(measurement)
            yield measurement
        if self.is_thorough and kind_of(experiment).is_profiled and measurement.is_counted:
            with suppress(CountersUnavailable):
                measurement = dataclasses.replace(measurement, profile=self.worker.profile(experiment) or None)
            yield measurement
        if measurement.matrix_opcodes is None and (opcodes := opcodes_of(experiment, measurement.device)) is not None:
            yield dataclasses.replace(measurement, matrix_opcodes=opcodes)

    def probe(self, probe: Probe, progress: Progress = silent) -> ProbeResult:
        return self.worker.probe(probe, progress)

    def replay(self, workload: Workload) -> Measurement:
        return self.worker.replay(workload)

    def count_replay(self, workload: Workload) -> dict[str, bool]:
        return self.worker.count_replay(workload)

    def device(self) -> Device:
        return self.worker.device()

    def kernels_to_count(self, measurement: Measurement) -> set[str]:
        names = {kernel.name for kernel in measurement.kernels} if self._is_countable(measurement) else set()
        return names - self.counted.known(names, measurement.source_hash).keys()

    def _is_countable(self, measurement: Measurement) -> bool:
        if self.counters_problem and self.counters_problem.is_permanent:
            return False
        is_needed = self.is_thorough or measurement.matrix_opcodes is None
        return counters_wanted() and is_needed and not measurement.is_timed_by_events

    def _count(self, experiment: Experiment, measurement: Measurement) -> bool:
        """Reads the counters into the cache, and says whether that worked."""
        try:
            self.counted.add(self.worker.count(experiment), measurement.source_hash)
        except CountersUnavailable as problem:
            self.counters_problem = problem
            return False
        self.counters_problem = None
        return True

    def _with_known_counters(self, measurement: Measurement) -> Measurement:
        names = [kernel.name for kernel in measurement.kernels]
        return measurement.with_counters(self.counted.known(names, measurement.source_hash))


class Timer(Protocol):
    """What runs and times the work: the worker, or the user's own process."""

    def device(self) -> Device: ...
    def measure(self, experiment: Experiment) -> Measurement: ...
    def replay(self, workload: Workload) -> Measurement: ...


class TimingOnly:
    """A live source for an audit's many fixes. It skips the slower evidence, and repeats only a disturbed timing."""

    name: Literal["live"] = "live"

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._measured: dict[Key, Measurement] = {}
        self._replays: dict[Workload, Measurement] = {}

    def stages(self, experiment: Experiment) -> Iterator[Measurement]:
        measurement = self._measured.get(experiment.key) or self._timer.measure(experiment)
        if measurement.status == "ran" and not measurement.gpu_was_shared:
            self._measured[experiment.key] = measurement
        yield measurement

    def replay(self, workload: Workload) -> Measurement:
        measurement = self._replays.get(workload) or self._timer.replay(workload)
        if not measurement.gpu_was_shared:
            self._replays[workload] = measurement
        return measurement

    def device(self) -> Device:
        return self._timer.device()


class CounterCache:
    """The counters' readings so far: by name for a library's kernel, and by name and source hash for one of ours."""

    def __init__(self) -> None:
        self._has_matrix_math: dict[tuple[str | None, str], bool] = {}

    def add(self, counted: Mapping[str, bool], source_hash: str | None = None) -> None:
        for name, has_matrix_math in counted.items():
            self._has_matrix_math[source_hash, name] = has_matrix_math

    def known(self, names: Iterable[str], source_hash: str | None = None) -> dict[str, bool]:
        readings = self._has_matrix_math
        return {name: readings[source_hash, name] for name in names if (source_hash, name) in readings}

    def clear(self) -> None:
        self._has_matrix_math.clear()


def opcodes_of(experiment: Experiment, device: Device) -> tuple[str, ...] | None:
    """The matrix instructions of our own CUDA kernel, or the learner's. None if there is no SASS to read."""
    if (own_code := own_code_of(experiment)) and own_code.is_cuda and not own_code.needs_macros:
        with suppress(ToolchainMissing, CompileError):  # weaker evidence then stands
            return matrix_opcodes(own_code.source, own_code.arch or device.arch, own_code.kernel)
    return None
