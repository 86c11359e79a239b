"""Stops a trial call before it can reach the outside, and drops its prints and logs."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, reduce, wraps
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

from tcwork.auditing.capture.callers import source_line
from tcwork.auditing.capture.watcher import hide_from_dynamo
from tcwork.auditing.undo.frames import is_a_users_file, is_machinery, stack

Cause = Literal["iterator", "output", "native", "graph", "autograd", "thread", "training", "memory"]

_REMEDIES: dict[Cause, str] = {
    "iterator": "Take the item outside the step. Only the iterator of a plain `DataLoader` can be repeated.",
    "output": "Move that out of the step.",
    "native": "Call it outside the step, and let the step use its result.",
    "graph": "Give the code that was captured, without the CUDA graph.",
    "autograd": "Run the forward and the backward pass in the same step, and `.detach()` what it keeps.",
    "thread": "Let that thread finish first.",
    "training": "Write a function that runs one step on one batch.",
    "memory": "Free some memory, or use a smaller batch.",
}
_WRITE, _SEND, _HAND_OVER = "write a file", "use the network", "hand work to another thread or process"
# Python's audit events.
_EVENTS = {
    **dict.fromkeys(
        ["os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.truncate", "os.link", "os.symlink", "os.chmod"],
        "change a file or folder",
    ),
    **dict.fromkeys(["subprocess.Popen", "os.system", "os.fork", "os.forkpty", "os.posix_spawn"], "start a process"),
    **dict.fromkeys(["socket.connect", "socket.sendto"], _SEND),
    **dict.fromkeys(["os.putenv", "os.chdir"], "change its environment"),
    "sqlite3.connect": "open a database",
    "builtins.input": "wait for input",
}
# These raise no such event. The writers among them open their files in native code.
_WRITERS = (
    "torch.serialization:_open_zipfile_writer_file.__init__",
    "torch.jit._script:RecursiveScriptModule.save",
    "safetensors.torch:serialize_file",
    "safetensors.numpy:serialize_file",
    "pyarrow.parquet.core:ParquetWriter.__init__",
    "h5py._hl.dataset:Dataset.__setitem__",
    "h5py._hl.group:Group.create_dataset",
    "cv2:imwrite",
)
_FUNCTIONS: dict[str, tuple[Cause, str]] = {
    **dict.fromkeys(_WRITERS, ("output", _WRITE)),
    **dict.fromkeys(["socket:socket.send", "socket:socket.sendall"], ("output", _SEND)),
    **dict.fromkeys(
        [
            "threading:Thread.start",
            "threading:Event.set",
            "queue:Queue.put",
            "multiprocessing.queues:Queue.put",
            "multiprocessing.connection:Connection._send",
            "concurrent.futures.thread:ThreadPoolExecutor.submit",
            "asyncio.base_events:BaseEventLoop.call_soon_threadsafe",
        ],
        ("output", _HAND_OVER),
    ),
    **dict.fromkeys(["queue:Queue.get", "multiprocessing.queues:Queue.get"], ("iterator", "take from a queue")),
    **dict.fromkeys(
        ["pandas:DataFrame.__setitem__", "pandas.core.indexing:_LocationIndexer.__setitem__"],
        ("output", "change a DataFrame"),
    ),
    "matplotlib.artist:Artist.__init__": ("output", "draw a plot"),
    **dict.fromkeys(
        ["torch.cuda.graphs:CUDAGraph.replay", "torch._inductor.cudagraph_trees:CUDAGraphTreeManager.run"],
        ("graph", "replay a CUDA graph, whose writes are not visible"),
    ),
}
_MUTED = ("logging:Logger.callHandlers", "tqdm.std:tqdm.refresh", "ipykernel.zmqshell:ZMQDisplayPublisher.publish")
_WRITER_MODULES = {name.partition(":")[0] for name in _WRITERS}


class Stop(BaseException):
    """Ends the repetitions before anything is lost. It is not an `Exception`, which the step might catch."""

    def __init__(self, cause: Cause, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason} {remedy or _REMEDIES[cause]}")
        self.cause = cause


class _Trial(threading.local):
    is_running = False
    stop: Stop | None = None


_trial = _Trial()
ALLOWED: set[Cause] = set()


def allow_side_effects() -> None:
    """Lets trial calls write, send and take items for the rest of a process that is confined and thrown away."""
    ALLOWED.update(("iterator", "output", "native", "thread"))


def call_as_a_trial(step: Callable[[], object]) -> object:
    """Calls the step with the guards on. They act on this thread alone."""
    _trial.is_running, _trial.stop = True, None
    try:
        returned = step()
    except SystemExit:
        _trial.stop = _trial.stop or Stop("output", "A repeated call was about to exit Python.")
    except Exception:
        if _trial.stop is None:  # else a library has wrapped it
            raise
    finally:
        _trial.is_running = False
    if _trial.stop:  # which a bare `except:` has swallowed
        raise _trial.stop
    return returned


def stop_before(cause: Cause, action: str) -> None:
    """Raises `Stop` if this thread is in a trial call."""
    if not _trial.is_running or cause in ALLOWED:
        return
    users_line = ""
    for frame in stack():
        if frame.f_code is call_as_a_trial.__code__:
            break
        if is_machinery(frame) and cause in ("output", "iterator"):
            return
        if not users_line and is_a_users_file(frame.f_code.co_filename):
            users_line = f" at `{source_line(frame.f_code.co_filename, frame.f_lineno)}`"
    _trial.stop = Stop(cause, f"A repeated call was about to {action}{users_line}, which could not be undone.")
    raise _trial.stop


def diverted(owner: object, name: str, replacement: Callable[..., Any]) -> AbstractContextManager[object]:
    """A context in which trial calls get `replacement`, and all other code gets the original function."""
    original = getattr(owner, name)

    @wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (replacement if _trial.is_running else original)(*args, **kwargs)

    hide_from_dynamo(either)  # which would take one branch for good
    return patch.object(owner, name, either)


@contextmanager
def guarding() -> Iterator[dict[int, tuple[Cause, str]]]:
    """A context in which trial calls are stopped before a side effect, and print nothing.

    It gives the guarded functions by the id of their code, since a reference from before would pass by the guard.
    """
    _install_audit_hook()
    guarded = {}
    with ExitStack() as patches:
        for path in (*_FUNCTIONS, *_MUTED):
            module, _, name = path.partition(":")
            *classes, name = name.split(".")
            owner = reduce(lambda outer, inner: getattr(outer, inner, None), classes, sys.modules.get(module))
            if original := getattr(owner, name, None) if owner else None:
                refusal = partial(_refuse, *_FUNCTIONS[path], original) if path in _FUNCTIONS else _do_nothing
                patches.enter_context(diverted(owner, name, refusal))
                if path in _FUNCTIONS:
                    guarded[id(getattr(original, "__code__", original))] = _FUNCTIONS[path]
        for name in ("stdout", "stderr"):
            patches.enter_context(patch.object(sys, name, MutedStream(getattr(sys, name))))
        yield guarded


class MutedStream:
    """Drops what trial calls print."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        return len(text) if _trial.is_running or self._stream is None else int(self._stream.write(text) or 0)


class Tripwire:
    """Stands in for an object whose state cannot be saved. A trial call that uses it is stopped; other code is not."""

    def __init__(self, original: Any, cause: Cause, action: str) -> None:
        def use() -> Any:
            stop_before(cause, action)
            return original

        vars(self)["_use"] = use

    def __getattr__(self, name: str) -> Any:
        return getattr(self._use(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._use(), name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._use()(*args, **kwargs)

    def __iter__(self) -> Any:
        return iter(self._use())

    def __next__(self) -> Any:
        return next(self._use())

    def __getitem__(self, key: object) -> Any:
        return self._use()[key]

    def __setitem__(self, key: object, value: object) -> None:
        self._use()[key] = value

    def __enter__(self) -> Any:
        return self._use().__enter__()

    def __exit__(self, *error: object) -> Any:
        return self._use().__exit__(*error)


def _refuse(cause: Cause, action: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    stop_before(cause, action)
    return original(*args, **kwargs)


def _do_nothing(*_args: object, **_kwargs: object) -> None:
    return None


@cache
def _install_audit_hook() -> None:
    """Adds the hook once, since Python cannot remove one. Outside a trial call it returns at once."""
    hide_from_dynamo(_on_audit_event)
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, args: tuple[Any, ...]) -> None:
    if not _trial.is_running:
        return
    if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and args[0] != os.devnull:
        stop_before("output", f"write `{args[0]}`")
    elif event == "import" and args[0] in _WRITER_MODULES:  # it would come without its guard
        stop_before("output", _WRITE)
    elif event in _EVENTS and not (event == "os.mkdir" and Path(os.fsdecode(args[0])).is_dir()):
        stop_before("output", _EVENTS[event])
