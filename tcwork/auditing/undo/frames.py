"""Tells whose code a stack frame runs: the user's, a library's, or a compiler's."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType

_NOT_THE_USERS = (
    "<frozen",
    sysconfig.get_path("stdlib") + os.sep,
    *(f"{Path(__file__).parents[2] / name}{os.sep}" for name in ("auditing", "tuning", "cuda", "sources", "ui")),
)
# They write caches and start threads for themselves, and none of that is the user's state.
_MACHINERY = re.compile(
    r"(importlib|_frozen_importlib\w*|triton|numba|cupy|jax|torch\._inductor|torch\._dynamo\.convert_frame"
    r"|torch\._functorch\._aot_autograd\.autograd_cache|torch\.utils\.cpp_extension"
    r"|torch\.nn\.parallel\.parallel_apply)\b"
)
_KERNEL_LAUNCHERS = ("triton", "numba", "cupy", "torch._inductor")
_TRAINER_RUN = re.compile(r"\w*Trainer\.(train|fit|evaluate|validate|test|predict)")


def stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The frames from this one, or the caller's, outwards."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


@cache
def is_a_users_file(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS) and not any(map(_holds_installed_packages, Path(file).parents))


@cache
def _holds_installed_packages(folder: Path) -> bool:
    is_on_the_path = folder.is_absolute() and str(folder) in sys.path
    return folder.name.endswith("-packages") or (is_on_the_path and any(folder.glob("*.dist-info")))


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def is_ours(frame: FrameType) -> bool:
    """Whether it belongs to the audit or the tuning itself, whose state must not be undone."""
    return module_of(frame).startswith(("tcwork.auditing", "tcwork.tuning", "tcwork.profiles"))


def is_machinery(frame: FrameType) -> bool:
    """Whether it imports, compiles or launches code, or cleans up after an object that is gone."""
    return bool(_MACHINERY.match(module_of(frame))) or frame.f_code.co_qualname.endswith(
        ("__del__", "finalize.__call__")
    )


def launches_own_kernels(frame: FrameType) -> bool:
    """Whether it may write tensors without going through PyTorch's dispatcher."""
    return module_of(frame).startswith(_KERNEL_LAUNCHERS)


def is_a_trainer_run(frame: FrameType) -> bool:
    """Whether it is the entry point of a library's `Trainer`, such as Lightning's or Hugging Face's."""
    return bool(_TRAINER_RUN.fullmatch(frame.f_code.co_qualname)) and not is_a_users_file(frame.f_code.co_filename)


def frames_of_other_threads() -> list[FrameType]:
    """The frames in which other threads run the user's code. One that only waits for a thread is left out."""
    if threading.active_count() > 1:
        time.sleep(0.002)  # one that was started just now has yet to enter the user's code
    here = set(stack())
    stacks = [list(stack(frame)) for frame in sys._current_frames().values()]
    running = (each for each in stacks if here.isdisjoint(each) and not any(map(_waits_for_a_thread, each)))
    return [frame for each in running for frame in each if is_a_users_file(frame.f_code.co_filename)]


def _waits_for_a_thread(frame: FrameType) -> bool:
    return frame.f_code.co_qualname in ("Thread.join", "Future.result")
