"""The notebook's end of the worker.

A misaligned load kills a CUDA context for good, and lessons do that on purpose; so GPU work runs in a
process that can be replaced. That also keeps precision flags and GPU memory out of the learner's kernel.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tcwork.errors import MissingPackage, TcworkError
from tcwork.experiments import Experiment
from tcwork.measurement import Device, Measurement, Reading
from tcwork.programs.probes import Probe

START_SECONDS = 180
RUN_SECONDS = 60
_ADVICE = "Run `tcwork doctor` for the cure, or set TCWORK_MODE=replay to use recorded results."


class WorkerLost(Exception):
    """The process died, or did not answer in time."""


def python_command(module: str, *arguments: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run a module of this very copy of tcwork, whatever the folder."""
    roots = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]
    return [sys.executable, "-P", "-m", module, *arguments], os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, roots))
    }


class _Process:
    def __init__(self, module: str) -> None:
        ours, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            command, environment = python_command(module, str(theirs.fileno()))
            # Its own session, so that interrupting a cell does not reach it mid-call.
            self.popen = subprocess.Popen(
                command, env=environment, pass_fds=[theirs.fileno()], start_new_session=True,
                stdin=subprocess.DEVNULL, stdout=self.log, stderr=self.log,
            )  # fmt: skip
        self.channel = Connection(ours.detach())
        self.device: Device | None = None
        self.kill = weakref.finalize(self, _kill, self.popen)  # also runs at exit

    def ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        try:
            self.channel.send_bytes(json.dumps(request).encode())
            if not self.channel.poll(seconds):
                raise WorkerLost(f"No answer within {seconds:g} s, so the worker was stopped.")
            return dict(json.loads(self.channel.recv_bytes()))
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self.popen.wait(5)
            self.log.seek(0)
            last_words = self.log.read()[-600:].decode(errors="replace").strip()
            status = self.popen.returncode
            cause = f" ({signal.strsignal(-status)})" if status and status < 0 else ""
            raise WorkerLost(f"The worker ended with status {status}{cause}. {last_words}".strip()) from None


def _kill(popen: subprocess.Popen[bytes]) -> None:
    if popen.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(popen.pid, signal.SIGKILL)
        # Reaping waits for the driver to release the GPU, which the caller need not do.
        threading.Thread(target=popen.wait, daemon=True).start()


class Worker:
    """Starts on demand, stays warm, and is replaced after a crash or a time-out. Safe to share between threads."""

    def __init__(self, module: str = "tcwork.gpu.worker", run_seconds: float = RUN_SECONDS) -> None:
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
                    process.device = Device.from_dict(self._exchange({"ask": "device"}, START_SECONDS)["device"])
                except WorkerLost as lost:
                    raise TcworkError(f"The GPU worker does not start. {lost} {_ADVICE}") from None
            return process.device

    def measure(self, experiment: Experiment) -> Measurement:
        with self._lock:
            device = self.device()
            try:
                measurement = Measurement.from_dict(self._ask_about("measure", experiment)["measurement"])
            except WorkerLost as lost:
                measurement = Measurement("crashed", device, stage="worker", reason=str(lost))
            if self._process is None:
                self._process = _Process(self._module)  # warms up while the learner reads about the crash
            return measurement

    def count(self, experiment: Experiment) -> dict[str, bool] | str:
        """Whether each kernel ran matrix instructions, or why the counters cannot be read."""
        return self._read_counters("count", experiment)

    def profile(self, experiment: Experiment) -> dict[str, float] | str:
        """The counters that explain its speed, or why they cannot be read."""
        return self._read_counters("profile", experiment)

    def _read_counters(self, ask: str, experiment: Experiment) -> dict[str, Any] | str:
        with self._lock:
            try:
                reply = self._ask_about(ask, experiment)
            except WorkerLost as lost:
                return str(lost)
            return str(reply["denied"]) if "denied" in reply else dict(reply["counted"])

    def probe(self, probe: Probe) -> Reading:
        with self._lock:
            if probe.needs_fresh_process:
                self.close()
            try:
                device = self.device()
                reply = self._ask({"ask": "probe", "name": probe.name})
                return Reading(device, reply["readings"], reply.get("gpu_was_shared", False))
            except WorkerLost as lost:
                raise TcworkError(f"The {probe.name} probe gave no answer. {lost}") from None

    def close(self) -> None:
        with self._lock:
            if self._process is not None:
                self._process.kill()
            self._process = None

    def _ask_about(self, ask: str, experiment: Experiment) -> dict[str, Any]:
        return self._ask({"ask": ask, "experiment": experiment.to_dict()})

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        self.device()
        process = self._process
        try:
            return self._exchange(request, self._run_seconds)
        except WorkerLost:
            if process is None or process.popen.returncode != 0:
                raise
        self.device()  # it was just leaving for idleness, which is no fault of this experiment
        return self._exchange(request, self._run_seconds)

    def _exchange(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        assert self._process is not None
        try:
            reply = self._process.ask(request, seconds)
        except BaseException:
            self.close()  # after an interrupt too: a late reply must never answer the next request
            raise
        if reply.get("fatal"):
            self.close()
        if "error" in reply:
            raise (MissingPackage if reply.get("missing") else TcworkError)(f"{reply['error']} {_ADVICE}")
        return reply
