"""The notebook's end of the worker.

A misaligned load kills a CUDA context for good, and lessons do that on purpose; so GPU work runs in a
process that can be replaced. That also keeps precision flags and GPU memory out of the learner's kernel.
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tcwork.kinds.operators import Workload
from tcwork.model.errors import CountersUnavailable, MissingPackage, OutOfGpuMemory, SetupProblem, TcworkError
from tcwork.model.experiment import Experiment
from tcwork.model.measurement import COLD_L2, Device, Measurement, Stage
from tcwork.model.probe import Probe, ProbeResult, Progress, silent
from tcwork.sources.worker.protocol import (
    CountTogetherRequest,
    ExperimentRequest,
    ProbeRequest,
    ReplayRequest,
    Reply,
    Request,
    StatusRequest,
    receive,
    send,
)

T = TypeVar("T")
SERVER = "tcwork.sources.worker.server"
START_SECONDS = 180
RUN_SECONDS = 60
# A typed shape can be far larger than any in the lessons, and a small GPU does ten fp64 calls of it at 0.2 TFLOP/s.
_OPERATIONS_PER_LIMIT, _MOST_LIMITS = 12 * 10**11, 5
_ADVICE = "Run `tcwork doctor` for the fix, or set TCWORK_MODE=replay to use recorded results."


class WorkerLost(TcworkError):
    """The process died, or did not answer in time."""


def python_command(module: str, *arguments: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run a module of this very copy of tcwork, whatever the folder."""
    roots = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, roots))}
    return [sys.executable, "-P", "-m", module, *arguments], environment


class _Process:
    def __init__(self, module: str) -> None:
        ours, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            command, environment = python_command(module, str(theirs.fileno()))
            # Its own session, so that interrupting a cell does not reach it mid-call.
            self.popen = subprocess.Popen(
                command,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
            )
        self.channel = Connection(ours.detach())
        self.device: Device | None = None
        self.kill = weakref.finalize(self, _kill, self.popen)  # also runs at exit

    def ask(self, request: Request, seconds: float) -> Reply:
        try:
            send(self.channel, request)
            if not self.channel.poll(seconds):
                raise WorkerLost(f"No answer within {seconds:g} s, so the worker was stopped.")
            reply: Reply = receive(self.channel, Reply)
        except (EOFError, ConnectionError):
            raise WorkerLost(self._how_it_ended()) from None
        return reply

    def _how_it_ended(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(5)
        self.log.seek(0)
        output = self.log.read()[-600:].decode(errors="replace").strip()
        status = self.popen.returncode
        cause = f" ({signal.strsignal(-status)})" if status and status < 0 else ""
        return f"The worker ended with status {status}{cause}. {output}".strip()


def _kill(popen: subprocess.Popen[bytes]) -> None:
    if popen.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(popen.pid, signal.SIGKILL)
        # Reaping waits for the driver to release the GPU, which the caller need not do.
        threading.Thread(target=popen.wait, daemon=True).start()


def _limits_for(*experiments: Experiment) -> int:
    """How many times the usual time limit these experiments may take."""
    operations = sum(experiment.operations for experiment in experiments)
    return min(1 + operations // _OPERATIONS_PER_LIMIT, _MOST_LIMITS)


class Worker:
    """Starts on demand, stays warm, and is replaced after a crash or a time-out. Safe to share between threads."""

    def __init__(self, module: str = SERVER, run_seconds: float = RUN_SECONDS) -> None:
        self._module, self._run_seconds = module, run_seconds
        self._lock = threading.RLock()
        self._process: _Process | None = None

    def device(self) -> Device:
        with self._lock:
            if self._process is None or self._process.popen.poll() is not None:
                self._process = _Process(self._module)
            process = self._process
            if process.device is None:
                try:
                    process.device = self._exchange(StatusRequest("device"), Device, START_SECONDS)
                except WorkerLost as lost:
                    raise SetupProblem(f"The GPU worker does not start. {lost}", _ADVICE) from None
            return process.device

    def measure(self, experiment: Experiment) -> Measurement:
        return self._run(ExperimentRequest("measure", experiment.to_dict()), _limits_for(experiment))

    def time_only(self, experiment: Experiment) -> Measurement:
        """Like `measure`, without checking the output."""
        return self._run(ExperimentRequest("time_only", experiment.to_dict()), _limits_for(experiment))

    def try_once(self, experiment: Experiment) -> Measurement:
        """Compiles and calls it. A refusal or a crash is as `measure` gives it, but a run has only its status."""
        return self._run(ExperimentRequest("try_once", experiment.to_dict()), _limits_for(experiment))

    def count(self, experiment: Experiment) -> dict[str, bool]:
        """Whether each kernel ran matrix instructions. Raises CountersUnavailable."""
        request = ExperimentRequest("count", experiment.to_dict())
        return self._read_counters(request, dict[str, bool], _limits_for(experiment))

    def count_together(self, experiments: Sequence[Experiment]) -> dict[str, bool]:
        """Counts as many experiments as fit in memory in one reading. A name must mean one kernel in them all."""
        request = CountTogetherRequest([experiment.to_dict() for experiment in experiments])
        return self._read_counters(request, dict[str, bool], _limits_for(*experiments))

    def profile(self, experiment: Experiment) -> dict[str, float]:
        """The counters that explain its speed. Raises CountersUnavailable."""
        request = ExperimentRequest("profile", experiment.to_dict())
        return self._read_counters(request, dict[str, float], _limits_for(experiment))

    def replay(self, workload: Workload) -> Measurement:
        """Times the operator call on random data. Raises OutOfGpuMemory, or another TcworkError if it does not run."""
        return self._ask(ReplayRequest("replay", workload.folder, dict(workload.arguments)), Measurement)

    def count_replay(self, workload: Workload) -> dict[str, bool]:
        """Whether each kernel of the operator call ran matrix instructions. Raises CountersUnavailable too."""
        return self._ask(ReplayRequest("count_replay", workload.folder, dict(workload.arguments)), dict[str, bool])

    def probe(self, probe: Probe, progress: Progress = silent) -> ProbeResult:
        """Runs the probe, each part as a request of its own, so that a slow GPU answers in time too."""
        values: dict[str, Any] = {}
        was_shared = False
        with self._lock:
            if probe.needs_fresh_process:
                self.close()
            for number, text in enumerate(probe.parts or [probe.text], 1):
                if probe.parts:
                    progress(f"part {number} of {len(probe.parts)}")
                part = self._ask(ProbeRequest(probe.name, text), ProbeResult)
                values |= part.values
                was_shared |= part.gpu_was_shared
        return ProbeResult(part.device, values, was_shared, COLD_L2 if probe.uses_timer else None)

    def free_memory(self) -> int:
        """Gives its GPU memory back, and returns the bytes that are then free."""
        return self._ask(StatusRequest("free_memory"), int)

    def make_room(self) -> None:
        """Frees GPU memory for work in the notebook's own process. A worker that is not running is not started."""
        with self._lock:
            if self._process is not None and self._process.device is not None and self._process.popen.poll() is None:
                self.free_memory()

    def sibling(self) -> Worker:
        return Worker(self._module, self._run_seconds)

    def close(self) -> None:
        with self._lock:
            if self._process is not None:
                self._process.kill()
            self._process = None

    def _run(self, request: ExperimentRequest, limits: int) -> Measurement:
        with self._lock:
            device = self.device()
            try:
                measurement = self._ask(request, Measurement, limits)
            except WorkerLost as lost:
                measurement = Measurement("crashed", device, stage=Stage.WORKER.value, reason=str(lost))
            if self._process is None:
                self._process = _Process(self._module)  # warms up while the learner reads about the crash
            return measurement

    def _read_counters(self, request: Request, answer: type[T], limits: int) -> T:
        try:
            return self._ask(request, answer, limits)
        except WorkerLost as lost:
            raise CountersUnavailable(str(lost)) from None

    def _ask(self, request: Request, answer: type[T], limits: int = 1) -> T:
        with self._lock:
            self.device()
            process, seconds = self._process, limits * self._run_seconds
            try:
                return self._exchange(request, answer, seconds)
            except WorkerLost:
                if process is None or process.popen.returncode != 0:
                    raise
            self.device()  # it was just exiting for idleness, which is no fault of this request
            return self._exchange(request, answer, seconds)

    def _exchange(self, request: Request, answer: type[T], seconds: float) -> T:
        assert self._process is not None
        try:
            reply = self._process.ask(request, seconds)
        except BaseException:
            self.close()  # after an interrupt too: a late reply must never answer the next request
            raise
        if reply.is_last:
            self.close()
        match reply.failure:
            case None:
                return msgspec.convert(reply.answer, answer)
            case "no-counters" | "counters-forbidden":
                raise CountersUnavailable(reply.answer, is_permanent=reply.failure == "counters-forbidden")
            case "missing-package":
                raise MissingPackage(reply.answer, _ADVICE)
            case "out-of-memory":
                raise OutOfGpuMemory(reply.answer)
            case "error":
                raise SetupProblem(reply.answer, _ADVICE)
