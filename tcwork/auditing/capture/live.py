"""Runs the user's function in their own process: observed, timed, profiled and counted."""

from __future__ import annotations

import json
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from tcwork.auditing.capture.callers import Callers
from tcwork.auditing.capture.libraries import library_of
from tcwork.auditing.capture.non_finite import NonFiniteSearch
from tcwork.auditing.capture.observer import Observer
from tcwork.auditing.capture.profiler import chrome_trace, kernel_times
from tcwork.auditing.operators import kind_of_call
from tcwork.auditing.readers.files import read_profile
from tcwork.auditing.trace import NOTES
from tcwork.cuda.activity import CuptiError
from tcwork.cuda.counters import Counters, match_counts
from tcwork.cuda.neighbours import gpu_is_shared
from tcwork.diagnosis.kernel_names import is_from_a_library
from tcwork.kinds.triton.launches import TritonKernels
from tcwork.model.errors import NoGpu, NoProfiler, TcworkError
from tcwork.model.measurement import Device
from tcwork.model.operator_call import OperatorCall
from tcwork.sources.choice import live_source
from tcwork.sources.settings import counters_wanted, cupti_wanted

_MOST_COUNTED_LAUNCHES = 2000  # each costs about 4 ms
_WITHOUT_A_PROFILER = "Run `tcwork doctor` for the fix. `tc.tune` needs no profiler."


@dataclass
class Raised(Exception):
    """The function raised `error`."""

    error: Exception
    runs: int
    warned: str
    call: tuple[OperatorCall, dict[str, Any]] | None  # the operator that did, with its noted facts


def current_device() -> Device:
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Device(
        properties.name,
        (properties.major, properties.minor),
        properties.multi_processor_count,
        0,
        properties.total_memory,
    )


def capture(
    function: Callable[[], object], *, once: bool = False, progress: Callable[[str], None] = lambda _: None
) -> tuple[bytes, int]:
    """The profiler's trace with our notes added, and how often the function ran."""
    if not torch.cuda.is_available():
        raise NoGpu("Auditing a function needs a GPU that torch can use. Audit a trace instead, from any machine.")
    if not cupti_wanted():
        raise NoProfiler("TCWORK_CUPTI=off, and an audit needs CUPTI.", _WITHOUT_A_PROFILER)
    if torch.autograd._profiler_enabled():
        raise TcworkError("torch.profiler is already running, and an audit needs it. Audit outside that block.")
    # Checking values launches kernels, which must stay out of the profile.
    runner = _Runner(function, Observer(Callers(), None if once else NonFiniteSearch()))
    triton = TritonKernels()
    if once:
        progress("profiling")
        trace = chrome_trace(lambda: runner.run(is_observed=True))
    else:
        # The observer can change which kernels PyTorch picks, so it watches the warm-up, which is needed anyway.
        progress("warming up")
        runner.run(is_observed=True)
        runner.run()  # before the profiler starts, since launches stay slower after that
        progress("profiling")
        with triton.watching():  # only now, since a hook makes torch.compile choose a slower launcher for good
            trace = chrome_trace(runner.run)
    if b'"kernel"' not in trace and not kernel_times(lambda: torch.ones(1, device="cuda")):
        raise NoProfiler("PyTorch's profiler reports no kernels on this machine.", _WITHOUT_A_PROFILER)
    notes = runner.observer.notes() | {"gpu_was_shared": gpu_is_shared(), "library": library_of(function)}
    notes["triton"] = triton.notes()
    if not once:
        notes["wall_us"] = min(runner.wall_us[1:])
    if counters_wanted() and not once:
        progress("reading the hardware counters")
        names = [launch.name for launch in read_profile(_with_notes(trace, notes)).launches]
        notes["counted"] = _count(runner.run, names)
    return _with_notes(trace, notes | {"runs": runner.runs}), runner.runs


class _Runner:
    def __init__(self, function: Callable[[], object], observer: Observer) -> None:
        self._function, self.observer, self.runs = function, observer, 0
        self.wall_us: list[float] = []

    def run(self, *, is_observed: bool = False) -> None:
        self.runs += 1
        # PyTorch gives its reasons for skipping an attention backend as warnings.
        with warnings.catch_warnings(record=True) as caught:
            try:
                start = time.perf_counter()
                returned = self.observer.run(self._function) if is_observed else self._function()
                torch.cuda.synchronize()
                if jax := sys.modules.get("jax"):
                    jax.block_until_ready(returned)  # it launches from a thread of its own
                self.wall_us.append((time.perf_counter() - start) * 1e6)
            except Exception as error:
                warned = "\n".join(str(warning.message) for warning in caught)
                raise Raised(error, self.runs, warned, self._culprit(error)) from error
        for warning in caught if self.runs == 1 else ():
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)

    def _culprit(self, error: Exception) -> tuple[OperatorCall, dict[str, Any]] | None:
        seen, raised = self.observer.failure or (None, None)
        if seen is None or raised is not error or not kind_of_call(seen.call):
            return None
        return seen.call, seen.facts | {"place": seen.place}


def _with_notes(trace: bytes, notes: dict[str, Any]) -> bytes:
    return trace.replace(b"{", f'{{"{NOTES}":{json.dumps(notes)},'.encode(), 1)


def _count(run: Callable[[], None], names: list[str]) -> dict[str, bool]:
    """Runs once more, if any of these kernels is new and the counters can be read."""
    # Counting runs one kernel at a time, which would hang a collective.
    is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    earlier = live_source().counted
    found = earlier.known(names)
    is_wanted = is_alone and len(names) <= _MOST_COUNTED_LAUNCHES and found.keys() != set(names)
    if is_wanted and (counters := _counters(torch.cuda.current_device())):
        # A new kernel's first and last launches must agree, which shows that the counts line up with the names.
        new = [(name, index) for index, name in enumerate(names) if name not in found]
        skipped = set(range(len(names))) - {*dict(new).values(), *dict(reversed(new)).values()}
        try:
            found = match_counts(names, counters.matrix_instructions(run, len(names) + 1, skipped)) | found
        except CuptiError:
            return {}  # weaker evidence then stands
        except Raised as raised:
            if not isinstance(raised.error, torch.OutOfMemoryError):
                raise
            return {}  # the counters need memory too
        # A kernel that the user compiled may come back under the same name with other code.
        earlier.add({name: value for name, value in found.items() if is_from_a_library(name)})
    return found


@cache
def _counters(_device: int) -> Counters | None:
    try:
        return Counters()
    except (CuptiError, OSError, AttributeError):  # refused, or a CUPTI without the range profiler
        return None
