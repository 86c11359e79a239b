"""Where measurements come from: this machine's GPU, or a recording."""

from __future__ import annotations

import dataclasses
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Literal

from tcwork.errors import BadInput, TcworkError
from tcwork.experiments import Experiment, Gemm
from tcwork.experiments.base import Key
from tcwork.gpu.client import Worker
from tcwork.kernels import compiled_arch, kernel_source
from tcwork.kernels.toolchain import CompileError, ToolchainMissing, matrix_opcodes
from tcwork.machine import Absence, find_gpu, gpu_extra, has_torch, survey, too_old
from tcwork.measurement import Device, Measurement, Reading
from tcwork.programs.probes import Probe
from tcwork.recordings import SHIPPED, Recording

_creating = threading.Lock()  # several playgrounds may ask at once, and must share one worker


class Live:
    name: Literal["live"] = "live"

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.counters_problem: str | None = None
        self._counted: dict[tuple[str | None, str], bool] = {}  # by source hash and kernel name

    def stages(self, experiment: Experiment) -> Iterator[Measurement]:
        """The timing at once, then the same measurement again as each slower kind of evidence arrives."""
        measurement = self.worker.measure(experiment)
        if measurement.status != "ran":
            yield measurement
            return
        use_counters = counters_wanted()
        if use_counters:
            measurement = self._with_known_counters(measurement)
        yield measurement

        is_forbidden = "PRIVILEGES" in (self.counters_problem or "")  # unlike "busy", that will not pass
        if (
            use_counters
            and not is_forbidden
            and any(kernel.counted_matrix_math is None for kernel in measurement.kernels)
        ):
            counted = self.worker.count(experiment)
            self.counters_problem = counted if isinstance(counted, str) else None
            if not isinstance(counted, str):
                self._counted |= {(measurement.source_hash, name): value for name, value in counted.items()}
                measurement = self._with_known_counters(measurement)
                yield measurement
        if isinstance(experiment, Gemm) and all(k.counted_matrix_math is not None for k in measurement.kernels):
            profile = self.worker.profile(experiment)
            measurement = dataclasses.replace(
                measurement, profile=None if isinstance(profile, str) else profile or None
            )
            yield measurement
        if own_code := kernel_source(experiment):
            with suppress(ToolchainMissing, CompileError):  # weaker evidence then stands
                opcodes = matrix_opcodes(own_code, compiled_arch(experiment, measurement.device.arch))
                yield dataclasses.replace(measurement, matrix_opcodes=opcodes)

    def probe(self, probe: Probe) -> Reading:
        return self.worker.probe(probe)

    def device(self) -> Device:
        return self.worker.device()

    def forget_counters(self) -> None:
        self._counted.clear()

    def _with_known_counters(self, measurement: Measurement) -> Measurement:
        keys = [(measurement.source_hash, kernel.name) for kernel in measurement.kernels]
        return measurement.with_counters({key[1]: self._counted[key] for key in keys if key in self._counted})


class TimingOnly(Live):
    """For an audit's many fixes: it skips the slower evidence, and runs nothing twice."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self._measured: dict[Key, Measurement] = {}

    def stages(self, experiment: Experiment) -> Iterator[Measurement]:
        measurement = self._measured.get(experiment.key) or self.worker.measure(experiment)
        if measurement.status == "ran":
            self._measured[experiment.key] = measurement
        yield measurement


class Replay:
    name: Literal["recorded"] = "recorded"

    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    def stages(self, experiment: Experiment) -> Iterator[Measurement]:
        measurement = self.recording.get(experiment) or Measurement("not-recorded", self.recording.device)
        yield measurement if counters_wanted() else measurement.with_counters({})

    def probe(self, probe: Probe) -> Reading:
        if reading := self.recording.reading(probe):
            return reading
        raise TcworkError(f"{self.recording.path} lacks the {probe.name} probe. Run `tcwork record` on its GPU again.")

    def device(self) -> Device:
        return self.recording.device


Source = Live | Replay
_imposed: list[Source] = []


def counters_wanted() -> bool:
    return _setting("TCWORK_COUNTERS", "auto", "on", "off") != "off"


def current_source() -> Source:
    """The source that TCWORK_MODE asks for."""
    if _imposed:
        return _imposed[-1]
    mode = _setting("TCWORK_MODE", "auto", "live", "replay")
    if mode == "live":
        return live_source()
    if mode == "auto":
        gpu = find_gpu()
        # With TCWORK_MODE=live, a stack that its owner built for an old card still gets its chance.
        if (obstacle := too_old(gpu) if gpu and not gpu_extra(gpu) else _obstacle()) is None:
            return live_source()
        if obstacle.is_fault:
            warnings.warn(f"Showing recordings: {obstacle.cause}. Run `tcwork doctor`.", stacklevel=3)
    return replay_source()


def source_for(device: Device) -> Source | None:
    """Where experiments can be measured on that very model of card, if anywhere."""
    if _imposed and _imposed[-1].device().name == device.name:
        return _imposed[-1]
    gpu = find_gpu() if _setting("TCWORK_MODE", "auto", "live", "replay") != "replay" else None
    if gpu and gpu.name == device.name and has_torch():
        return _timing_only()
    recorded = replay_source()
    return recorded if recorded.device().name == device.name else None


@contextmanager
def imposed(source: Source) -> Iterator[None]:
    """Makes this the current source, for running the lessons' own code against it."""
    _imposed.append(source)
    try:
        yield
    finally:
        _imposed.pop()


def live_source() -> Live:
    if obstacle := _obstacle():
        raise TcworkError(f"Running live needs an NVIDIA GPU and torch, but {obstacle.cause}. Run `tcwork doctor`.")
    with _creating:
        return _live()


def replay_source(path: Path | None = None) -> Replay:
    """Of this file, or else the one that TCWORK_RECORDING names, or the shipped one. Each is read once."""
    path = path or Path(os.environ.get("TCWORK_RECORDING", "").strip() or SHIPPED).expanduser()
    with _creating:
        return _replay(path.absolute())


@cache
def _live() -> Live:
    return Live(Worker())


@cache
def _timing_only() -> TimingOnly:
    return TimingOnly(live_source().worker)


@cache
def _replay(path: Path) -> Replay:
    return Replay(Recording.load(path))


def _obstacle() -> Absence | None:
    found = survey()
    if isinstance(found, Absence):
        return found
    return None if has_torch() else Absence(f"torch is not installed for this {found.name}", "", is_fault=True)


def _setting(variable: str, default: str, *others: str) -> str:
    value = os.environ.get(variable, "").strip().lower() or default
    if value not in (default, *others):
        raise BadInput(f"{variable} must be one of {', '.join((default, *others))}; got {os.environ[variable]!r}.")
    return value
