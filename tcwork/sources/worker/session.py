"""The worker's state: the device, CUPTI, and the job that ran last."""

from __future__ import annotations

import dataclasses
import gc
import importlib.metadata
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

from tcwork.cuda.activity import DEVICE_COPY, CuptiError, capture_if_possible
from tcwork.cuda.checker import check
from tcwork.cuda.counters import PROFILE, Counters, match_counts
from tcwork.cuda.device import (
    clock_mhz,
    context_fault,
    gpu_is_shared,
    l2_clearer,
    release_local_memory,
    wait_for_full_speed,
)
from tcwork.cuda.flags import reset_flags, save_flags
from tcwork.cuda.job import Job, Journal, Refusal, refusals, require_memory
from tcwork.cuda.timer import KernelTimes, Work, time_call, time_in_turns
from tcwork.kinds import kind_of, source_hash
from tcwork.kinds.operators import Workload
from tcwork.kinds.replays import prepare_replay
from tcwork.model.errors import CountersUnavailable, OutOfGpuMemory, TcworkError
from tcwork.model.experiment import Experiment
from tcwork.model.measurement import Device, Measurement, Stage
from tcwork.model.probe import Probe, ProbeResult
from tcwork.sources.machine import cupti_wanted, find_gpu

Examine = Callable[[Job, Journal], dict[str, Any]]
_MOST_COUNTED_LAUNCHES = 512  # each costs about 4 ms
_MOST_CACHED_BYTES = 4 * 2**30  # between runs; it holds any preset, which then needs no fresh allocation
_MOST_KEPT_BYTES = 2**30
_counters = cache(Counters)


@contextmanager
def _reading_counters() -> Iterator[None]:
    """Turns CUPTI's errors, and a lost CUDA context, into CountersUnavailable."""
    try:
        yield
    except CuptiError as error:
        raise CountersUnavailable(str(error), is_permanent=error.is_forbidden) from error
    finally:
        # Another process's illegal address can kill our context during a reading, even one that seems to succeed.
        if fault := context_fault():
            raise CountersUnavailable(f"The CUDA context was lost during the reading ({fault}).")


@contextmanager
def _as_errors(subject: str) -> Iterator[None]:
    """Turns a library's refusal into an error, for work whose outcome is not a `Measurement` of an experiment."""
    try:
        with refusals(Stage.PROBE):
            yield
    except Refusal as refusal:
        is_full = refusal.stage == Stage.ALLOCATION or "CUDA error: out of memory" in refusal.reason
        error = OutOfGpuMemory if is_full else TcworkError
        raise error(f"{subject} does not run here: {refusal.reason}") from None


def _started(workload: Workload) -> Work:
    call = prepare_replay(workload.folder, dict(workload.arguments))
    call()
    return call


class GpuSession:
    def __init__(self, capture: Callable[[Work], KernelTimes]) -> None:
        self.device = _describe_device()
        self._capture = capture
        self._last: tuple[Experiment, Job] | None = None
        self._kept: dict[Experiment, tuple[Job, Journal]] = {}  # tried, and not yet measured

    def measure(self, experiment: Experiment) -> Measurement:
        return self._run(experiment, self._check_and_time)

    def time_only(self, experiment: Experiment) -> Measurement:
        return self._run(experiment, self._time)

    def try_once(self, experiment: Experiment) -> Measurement:
        """Compiles and calls it. A job with a cuDNN plan is kept for `measure`, since a plan takes up to 0.5 s."""

        def wait(job: Job, journal: Journal) -> dict[str, Any]:
            torch.cuda.synchronize()  # preparing has made the first call, whose fault would show here
            if any(attempt.chosen for attempt in journal.attempts) and torch.cuda.memory_allocated() < _MOST_KEPT_BYTES:
                self._kept[experiment] = job, journal
            return {}

        return self._run(experiment, wait)

    @_reading_counters()
    def count(self, experiment: Experiment) -> dict[str, bool]:
        job = self._job_of(experiment)
        return self._count(job.call) if job else {}

    @_reading_counters()
    def count_together(self, experiments: Sequence[Experiment]) -> dict[str, bool]:
        def call_all() -> None:
            for restore_flags, job in jobs:
                restore_flags()
                job.call()

        jobs = []
        most_bytes = torch.cuda.memory_allocated() + torch.cuda.mem_get_info()[0] // 2
        for experiment in experiments:
            fits = torch.cuda.memory_allocated() + experiment.memory_bytes < most_bytes
            if fits and (job := self._job_of(experiment)):
                jobs.append((save_flags(), job))
        self.forget()  # the flags will no longer be the last job's
        return self._count(call_all) if jobs else {}

    def _count(self, call: Work) -> dict[str, bool]:
        """Whether each kernel ran matrix instructions. Empty if the counters and the kernels do not line up."""
        launched = [name for name, _ in self._capture(call)]
        names = [name for name in launched if name != DEVICE_COPY]
        if len(names) > _MOST_COUNTED_LAUNCHES:
            return {}
        counted = match_counts(names, _counters().matrix_instructions(call, len(names) + 1))
        if counted and DEVICE_COPY in launched:
            counted[DEVICE_COPY] = False
        return counted

    @_reading_counters()
    def profile(self, experiment: Experiment) -> dict[str, float]:
        """The counters that explain the speed of the longest kernel. Empty if they do not line up with the kernels."""
        if (job := self._job_of(experiment)) is None:
            return {}
        times = [gpu_us for name, gpu_us in self._capture(job.call) if name != DEVICE_COPY]
        clear = l2_clearer()  # so that the traffic is that of the timed call
        rows = _counters(tuple(PROFILE)).read(lambda: (clear(), job.call()), len(times) + 2, skipped=[0])[1:]
        longest = rows[times.index(max(times))] if len(rows) == len(times) else {}
        return {PROFILE[metric]: round(value, 1) for metric, value in longest.items() if math.isfinite(value)}

    def race(self, baseline: Experiment, candidates: Sequence[Experiment], rounds: int) -> list[list[float] | None]:
        """For each candidate, its median time and the baseline's; None if it is refused."""

        def against_baseline(candidate: Experiment) -> list[float] | None:
            job = self._job_of(candidate)
            if job is None:
                return None
            if not check(job)[0]:
                raise TcworkError(f"{candidate} gives wrong numbers, so it is not timed.")
            return time_in_turns(job.call, reference.call, rounds, torch.cuda.synchronize, self._capture)

        reference = self._prepare(baseline, Journal())
        return [against_baseline(candidate) for candidate in candidates]

    def replay(self, workload: Workload) -> Measurement:
        """Times the operator call on random data."""
        with _as_errors("The replay"):
            timing = time_call(_started(workload), torch.cuda.synchronize, self._capture)
        return Measurement("ran", self.device, **vars(timing), gpu_was_shared=gpu_is_shared())

    @_reading_counters()
    def count_replay(self, workload: Workload) -> dict[str, bool]:
        with _as_errors("The replay"):
            call = _started(workload)
        return self._count(call)

    def probe(self, probe: Probe) -> ProbeResult:
        reset_flags()
        variables: dict[str, Any] = {"race": self.race}
        with _as_errors(f"The {probe.name} probe"):
            exec(compile(probe.text, "<probe>", "exec"), variables)
        return ProbeResult(self.device, dict(variables["readings"]), gpu_is_shared())

    def has_lost_context(self) -> bool:
        return context_fault() is not None

    def forget(self) -> None:
        self._last = None
        gc.collect()

    def free_memory(self) -> int:
        """Gives back all the memory that the runs took, and returns the bytes that are then free."""
        self.forget()
        torch.cuda.empty_cache()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()
        return int(torch.cuda.mem_get_info()[0])

    def _run(self, experiment: Experiment, examine: Examine) -> Measurement:
        job, journal = self._kept.pop(experiment, (None, Journal()))
        found: dict[str, Any]
        try:
            found = {"status": "ran"} | examine(job or self._prepare(experiment, journal), journal)
        except Exception as problem:
            if fault := context_fault():
                found = {"status": "crashed", "stage": Stage.EXECUTION, "reason": fault}
            elif isinstance(problem, Refusal):
                found = {"status": "refused", "stage": problem.stage, "reason": problem.reason}
            elif isinstance(problem, torch.OutOfMemoryError):
                found = {"status": "refused", "stage": Stage.ALLOCATION, "reason": str(problem)}
            else:
                raise
        return dataclasses.replace(
            Measurement(device=self.device, **found),
            attempts=tuple(journal.attempts),
            library_calls=tuple(journal.library_calls),
            source_hash=source_hash(experiment),
        )

    def _check_and_time(self, job: Job, journal: Journal) -> dict[str, Any]:
        correct, error = check(job)
        checked = {"correct": correct, "error": error, "reason": None if correct else job.explain()}
        return checked | self._time(job, journal)

    def _time(self, job: Job, _journal: Journal) -> dict[str, Any]:
        return vars(time_call(job.call, torch.cuda.synchronize, self._capture)) | {
            "tolerance": job.tolerance,
            "resources": job.resources,
            "compiled": job.compiled,
            "matrix_opcodes": job.matrix_opcodes,
            "cublas_us": self._cublas_us(job),
            "gpu_was_shared": gpu_is_shared(),
        }

    def _cublas_us(self, job: Job) -> float | None:
        if job.cublas is None:
            return None
        try:
            job.cublas()
        except (RuntimeError, ValueError):  # it has no kernel for this type, layout or size
            return None
        return time_call(job.cublas, torch.cuda.synchronize, self._capture).gpu_us

    def _job_of(self, experiment: Experiment) -> Job | None:
        try:
            return self._last[1] if self._last and self._last[0] == experiment else self._prepare(experiment, Journal())
        except Refusal:  # perhaps another experiment ran in between, and now the memory is gone
            return None

    def _prepare(self, experiment: Experiment, journal: Journal) -> Job:
        self.forget()
        if torch.cuda.memory_reserved() > min(self.device.memory_bytes // 4, _MOST_CACHED_BYTES):
            torch.cuda.empty_cache()  # the learner's own code may want the GPU too
        job = prepare_job(experiment, journal)
        self._last = experiment, job
        return job


class _WorkerSession(GpuSession):
    """The session of a worker, which owns its process and so may free and freeze whatever is in it."""

    _frozen_modules = 0

    def forget(self) -> None:
        super().forget()
        release_local_memory()

    def _run(self, experiment: Experiment, examine: Examine) -> Measurement:
        # Collecting after each run frees its buffers, and must not scan all of torch or CuPy too.
        if len(sys.modules) != self._frozen_modules:
            self.forget()
            gc.freeze()
            self._frozen_modules = len(sys.modules)
        return super()._run(experiment, examine)


def start_session() -> GpuSession:
    torch.ones(8, 8, device="cuda").double().square().sum().item()  # creates the context
    session = _WorkerSession(capture_if_possible() if cupti_wanted() else lambda _: [])
    wait_for_full_speed()  # which learns that speed, before any heavy work
    gc.freeze()
    return session


def prepare_job(experiment: Experiment, journal: Journal) -> Job:
    """The experiment's job, on seeded inputs. Raises a Refusal where a library, or the memory check, says no."""
    require_memory(experiment.memory_bytes)
    reset_flags()
    torch.default_generator.manual_seed(0)  # torch.manual_seed would take 0.5 ms more, for other kinds of device
    torch.cuda.manual_seed(0)
    return kind_of(experiment).prepare(experiment, journal)


def _describe_device() -> Device:
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    cudnn = torch.backends.cudnn.version()
    versions = {"driver": gpu.driver} if (gpu := find_gpu()) else {}
    versions |= {
        "CUDA": torch.version.cuda,
        "cuDNN": f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}",
        "torch": torch.__version__.split("+")[0],
    }
    with suppress(importlib.metadata.PackageNotFoundError):
        versions["CuPy"] = importlib.metadata.version(f"cupy-cuda{torch.version.cuda.split('.')[0]}x")
    capability = properties.major, properties.minor
    return Device(
        properties.name,
        capability,
        properties.multi_processor_count,
        clock_mhz(),
        properties.total_memory,
        versions,
    )
