"""The process that runs the script, and ends as soon as its job has a result."""

from __future__ import annotations

import errno
import os
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from types import CodeType
from typing import NoReturn

import torch

from tcwork.auditing.auditor import audit_of_a_loop
from tcwork.auditing.capture.iterations import Event, Iterations
from tcwork.auditing.capture.live import current_device
from tcwork.auditing.capture.loop import LoopCapture
from tcwork.auditing.undo.frames import is_a_users_file
from tcwork.auditing.undo.side_effects import allow_side_effects
from tcwork.model.errors import TcworkError, message_for
from tcwork.tuning.compiler import clock_without_compiling
from tcwork.tuning.report import tuning_from_dict
from tcwork.tuning.scripts import guards, mirror, sources
from tcwork.tuning.scripts.runs import STARTING, Job, Timing
from tcwork.tuning.scripts.sandbox import UNPROTECTED
from tcwork.tuning.scripts.stack import Stack
from tcwork.tuning.scripts.steps import Recorder, Step, seed_all
from tcwork.tuning.scripts.timing import Timer
from tcwork.tuning.timing import Machine
from tcwork.tuning.tuner import tune_on

_TRAINS = re.compile(r"\.(backward\(|fit\(|train\(\))")
_NO_LOOP = (
    "The script ended without {}. tcwork needs a PyTorch loop of at least five weight updates or model calls, or a "
    "call of `generate`, in the main thread. Check its arguments, which go after `--`."
)
_ONE_OF_SEVERAL = (
    "The script expects to be one of several ranks, and tcwork measures one process on one GPU. To make it the only "
    "rank, set `RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=29500`."
)
_IN_A_MIRROR = "\nIf it runs by itself, the cause is that tcwork may not mount here, which limits native code's writes."
_ON_THE_CPU = "The script runs its model on the CPU. Move the model and its batches to the GPU first."


class Child:
    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        channel.send(("progress", STARTING))
        self._job: Job = channel.recv()
        self._stack = Stack(self._job.edited)
        self._recorder: Recorder | None = None
        self._expected: Event | None = None  # the least that its loop seems to do
        self._started: float | None = None  # when its start-up was over

    def run(self) -> NoReturn:
        script = mirror.redirect(self._job.script) if mirror.ROOT else self._job.script
        guards.install(self._stop)
        seed_all(0)  # so that the runs' losses can be compared
        iterations, finish = getattr(self, f"_{self._job.task}")()
        self._iterations = iterations
        iterations.listeners.insert(0, self._on_end)
        with iterations.following():
            iterations.wrap(torch.optim.Optimizer, "__init__", self._build_an_optimizer)
            try:
                sources.run(script, self._job.args, self._compile)
            except SystemExit as ending:
                if ending.code:
                    said = f"with status {ending.code}." if isinstance(ending.code, int) else f"with: {ending.code}"
                    self._send("failed", f"The script exited {said}")
            except TcworkError as error:
                self._send("stopped", str(error))
            except BaseException as error:
                if getattr(error, "errno", None) == errno.EXDEV and not mirror.ROOT:  # a user's overlay moves no folder
                    os._exit(UNPROTECTED)
                self._send("failed", _failure(error))
            self._finish(finish)
        lacking = "enough iterations" if iterations.count >= 0 else "training or calling a model"
        self._send("failed", _NO_LOOP.format(lacking))

    def _time(self) -> tuple[Iterations, Callable[[], object]]:
        timer: Timer = Timer(
            self._stack, lambda: self._finish_unless_training_is_due(timer, timer.timing), self._job.timing
        )
        return timer, timer.timing

    def _audit(self) -> tuple[Iterations, Callable[[], object]]:
        def report() -> object:
            loop.stop()
            return audit_of_a_loop(loop, self._job.measure, self._progress) if loop.has_a_profile else None

        loop = LoopCapture()
        loop.listeners.append(lambda _: self._finish_unless_training_is_due(loop, report) if loop.is_done else None)
        return loop, report

    def _search(self) -> tuple[Iterations, Callable[[], object]]:
        timing = self._job.timing
        assert timing
        self._recorder = Recorder(timing, lambda step: self._finish(lambda: self._tune(step, timing)))
        return self._recorder, lambda: None

    def _tune(self, step: Step, timing: Timing) -> object:
        assert self._recorder
        allow_side_effects()
        frame = timing.place and self._stack.frame_at(timing.place)
        variables = frame.f_globals | dict(frame.f_locals) if frame else {"torch": torch}
        settings = replace(self._job.settings, progress=self._progress, variables=variables, use_batch=step.use_batch)
        machine = self._job.machine(self._recorder.device) if self._job.machine else _machine_of(self._recorder.device)
        return tuning_from_dict(tune_on(machine, step, settings).to_dict())

    def _compile(self, file: str) -> CodeType | None:
        unit, timing = sources.unit_of(file), self._job.timing
        if self._recorder and timing and timing.loop and timing.loop.unit == unit:
            return self._recorder.hooked(file, sources.parse(unit, sources.text_of(unit)), timing.loop)
        if unit not in self._job.edited:
            return None
        sources.show_as(file, self._job.edited[unit])
        return sources.compiled(file, self._stack.tree(unit))

    def _build_an_optimizer(self, call: Callable[[], None]) -> None:
        self._expected = Event.UPDATE
        call()

    def _on_end(self, iterations: Iterations) -> None:
        if self._started is None and (iterations.count >= 1 or iterations.kind == Event.GENERATE):
            self._progress("following its loop")

    def _finish_unless_training_is_due(self, iterations: Iterations, result: Callable[[], object]) -> None:
        """Finishes, unless this may be an evaluation that comes before the training."""
        if self._job.timing:
            self._expected = Event[self._job.timing.kind]
        elif self._seconds > self._job.settings.budget_s / 3:
            self._expected = Event.FORWARD
        elif self._expected is None:
            self._expected = Event.BACKWARD if any(map(_TRAINS.search, self._stack.units().values())) else Event.FORWARD
        if iterations.kind >= self._expected:
            self._finish(result)

    def _finish(self, result: Callable[[], object]) -> None:
        """Ends the process with the result, if there is one. An error of ours must not reach the script's handlers."""
        if self._iterations.count >= 0 and self._iterations.device.type != "cuda" and not self._job.machine:
            self._send("stopped", _ON_THE_CPU)
        try:
            if (found := result()) is not None:
                self._send("result", (found, self._seconds))
        except TcworkError as error:
            self._send("failed", str(error))
        except Exception as error:
            traceback.print_exc(limit=-3)
            self._send("failed", f"tcwork could not measure the script's loop ({message_for(error)}).")

    @property
    def _seconds(self) -> float:
        return clock_without_compiling() - self._started if self._started else 0

    def _progress(self, doing: str) -> None:
        self._channel.send(("progress", doing))
        self._channel.recv()  # the first time, once it is our turn
        self._started = self._started or clock_without_compiling()

    def _stop(self, message: str) -> None:
        lines = [f" at `{Path(unit).name}:{line}`" for unit, line in self._stack.lines()]
        self._send("stopped", message.format(lines[-1] if lines else ""))

    def _send(self, outcome: str, content: object) -> NoReturn:
        self._channel.send((outcome, content))
        os._exit(0)  # before any `finally` or `atexit` of the script


def _machine_of(device: torch.device) -> Machine:
    torch.cuda.set_device(device)
    return Machine(current_device(), device)


def _failure(error: BaseException) -> str:
    frames = [each for each in traceback.extract_tb(error.__traceback__) if is_a_users_file(each.filename)]
    said = "".join([*traceback.format_list(frames[-4:]), *traceback.format_exception_only(error)]).rstrip()
    if re.search(r"\b(LOCAL_RANK|RANK|WORLD_SIZE|MASTER_ADDR)\b", str(error)):
        return _ONE_OF_SEVERAL
    return f"The script failed:\n{said.replace(mirror.ROOT, '')}" + (_IN_A_MIRROR if mirror.ROOT else "")


if __name__ == "__main__":
    Child(Connection(int(sys.argv[1]))).run()
