"""Starts the script's runs, each in a sandbox, and waits for what they report."""

from __future__ import annotations

import math
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from tcwork.model.errors import TcworkError
from tcwork.sources.worker.client import python_command
from tcwork.tuning import Settings
from tcwork.tuning.scripts import sandbox
from tcwork.tuning.scripts.sources import Position

_SANDBOX, _CHILD = sandbox.__name__, "tcwork.tuning.scripts.child"
STARTING = "starting"
_LONGEST_START = 10  # times the budget
_IDLE_TICKS, _LAST_LINES = 30, 8  # hundredths of a second on the CPU; lines of output
_LAST_OUTPUT = "\nIts last output:\n"
_IDLE = "The script did nothing for {:.0f} s, so it was stopped. It may wait for input or a server."
_TOO_SLOW = "The script reached no steady PyTorch loop in {:.0f} s. A larger `budget_s` waits longer."
_UNPROTECTED = (
    "This system allows neither an overlay mount nor ptrace, so the script could change your files, and "
    "was not run. Use `tc.tune(step)`, or put `with tc.watch():` around its loop."
)


class ScriptFailed(TcworkError):
    """The script gave no result."""

    @property
    def cause(self) -> str:
        """The first line of the script's exception, with the code that raised it; or else the first sentence."""
        first, *others = str(self).partition(_LAST_OUTPUT)[0].split("\n")
        error = next((line[:200] for line in others if line[:1].strip()), first.partition(". ")[0])
        code = re.findall(r'(?m)^  File ".*\n    (.*)', "\n".join(others))
        return f"{error}, at `{code[-1][:100]}`" if code else error


class Span(NamedTuple):
    """Statements of the loop's body that could be a function."""

    first_line: int
    last_line: int
    inputs: list[str]
    outputs: dict[str, str]  # each with the expression to return for it
    constants: list[str] | None = None  # the locals that they read, if their function is called again for each epoch


@dataclass(frozen=True)
class Timing:
    """What one run shows of the script's loop."""

    wall_us: float  # of an iteration
    paused: float  # the share of the time in much longer iterations, which `wall_us` leaves out
    kind: str  # the name of the `Event` that ends one
    first: int  # how many ends there had been when the loop began
    count: int  # how many followed
    losses: list[float]
    loader: dict[str, Any]  # as `loader_notes` gives them
    loader_call: Position | None
    optimizer_calls: list[Position | None]
    loop: Position | None
    place: Position | None  # the statement in front of which lines can go
    framework: str  # "lightning", "transformers" or empty
    options_class: str  # that takes the framework's settings
    units: dict[str, str]  # the text of all of the user's that were loaded
    names: set[str]  # the variables at `place`
    span: Span | None = None
    model_calls: Sequence[Position | None] = ()  # of an iteration; None for one that no edit can reach
    model_parts: Collection[str] = ()  # the attribute names of their submodules
    pauses: int = 0  # how many iterations `paused` covers
    no_graph: str = ""  # why `graphed` has captured nothing
    has_a_scaler: bool = False


@dataclass(frozen=True)
class Job:
    script: Path
    args: list[str]
    task: Literal["time", "search", "audit"] = "time"
    edited: Mapping[str, str] = field(default_factory=dict)  # the text to run for some units
    timing: Timing | None = None  # of the script as written
    settings: Settings = field(default_factory=lambda: Settings(progress=print))  # which can be pickled
    measure: bool = True
    machine: Callable[[Any], Any] | None = None  # gives the `Machine` for a device, in place of its GPU
    turn: Any = None  # a lock to hold while measuring, so that several scripts can start up side by side


class Runs:
    def __init__(self, job: Job, scratch: Path, progress: Callable[[str], None]) -> None:
        self.job, self._scratch, self._progress = job, scratch, progress
        self.count, self.seconds = 0, 0.0  # without the script's own start-ups

    def run(self, doing: str, **changes: Any) -> Any:
        """The result of the job with these changes. Raises `ScriptFailed` if there is none."""
        self.count, job = self.count + 1, replace(self.job, turn=None, **changes)
        ours, theirs = socket.socketpair()
        with Connection(ours.detach()) as channel, tempfile.TemporaryFile() as log, ExitStack() as turn:
            with theirs:
                process = self._start(theirs.fileno(), log)
            try:
                result, seconds = self._wait(doing, job, process.pid, channel, log, turn)
            except (EOFError, ConnectionError):
                if (status := process.wait()) == sandbox.UNPROTECTED:
                    raise TcworkError(_UNPROTECTED) from None
                how = f"was killed by signal {status - 128}" if status > 128 else f"ended with status {status}"
                raise ScriptFailed(f"The script {how}.{_last_output(log)}") from None
            finally:
                process.terminate()
                turn.close()
                process.wait()
        self.seconds += seconds
        return result

    def _start(self, descriptor: int, log: IO[bytes]) -> subprocess.Popen[bytes]:
        command, environment = python_command(_CHILD, str(descriptor))
        environment |= {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"}
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(self._scratch / "inductor")  # so that only one run compiles
        # In its own session, so that it outlives a Ctrl-C or a kill of ours for long enough to clean up.
        return subprocess.Popen(
            python_command(_SANDBOX, str(os.getpid()), str(self._scratch), *command)[0],
            env=environment,
            pass_fds=[descriptor],
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )

    def _wait(self, doing: str, job: Job, session: int, channel: Connection, log: IO[bytes], turn: ExitStack) -> Any:
        heard = active = time.monotonic()
        budget = math.inf if self.job.settings.compile else self.job.settings.budget_s
        step, activity, limit = STARTING, 0, _LONGEST_START * budget
        while True:
            self._progress(f"{doing}, {step}")
            if channel.poll(1):
                outcome, content = channel.recv()
                if outcome == "result":
                    return content
                if outcome in ("failed", "stopped"):
                    raise ScriptFailed(content + (_last_output(log) if outcome == "failed" else ""))
                if step == STARTING != content:
                    turn.close()  # in case it had to start again
                    turn.enter_context(self.job.turn or nullcontext())
                    limit = budget + self.seconds if self.job.timing else limit  # the first run shows what it needs
                channel.send(job if content == STARTING else None)  # it waits for this
                step, heard, active = content, time.monotonic(), time.monotonic()
            stats = (stat.rpartition(b") ")[2].split() for stat in sandbox.processes("stat").values())
            now = sum(sum(map(int, fields[11:15])) for fields in stats if int(fields[3]) == session)  # CPU time
            now += _IDLE_TICKS * os.fstat(log.fileno()).st_size
            if abs(now - activity) >= _IDLE_TICKS:
                activity, active = now, time.monotonic()
            if (seconds := time.monotonic() - active) > max(self.job.settings.budget_s / 2, 3):
                raise ScriptFailed(_IDLE.format(seconds) + _last_output(log))
            if (seconds := time.monotonic() - heard) > limit:
                raise ScriptFailed(_TOO_SLOW.format(seconds) + _last_output(log))


@contextmanager
def running(job: Job, progress: Callable[[str], None]) -> Iterator[Runs]:
    scratch = Path(tempfile.mkdtemp(prefix="tcwork-")).resolve()
    try:
        yield Runs(job, scratch, progress)
    finally:
        sandbox.remove(scratch)


def _last_output(log: IO[bytes]) -> str:
    text = os.pread(log.fileno(), 4000, max(os.fstat(log.fileno()).st_size - 4000, 0)).decode(errors="replace")
    lines = [line.rpartition("\r")[2] for line in re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", text).rstrip().split("\n")]
    shown = "\n".join(f"  {line}" for line in lines[-_LAST_LINES:] if line.strip())
    return _LAST_OUTPUT + shown if shown else ""
