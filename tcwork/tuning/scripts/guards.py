"""Stops a script before what no sandbox could take back or finish: an upload, a prompt, or several ranks."""

from __future__ import annotations

import io
import os
import re
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

_UPLOAD = re.compile(rb"(POST|PUT|PATCH|DELETE) (?!\S*/paths-info/)\S+ HTTP/")  # Hugging Face lists files with a POST
_INPUT = "The script waits for input{}, and tcwork runs it without a terminal. Give that value as an argument."
_SEVERAL_RANKS = (
    "The script starts several ranks{}, and tcwork measures one process on one GPU. Run it without `torchrun`, with "
    "`devices=1` or `CUDA_VISIBLE_DEVICES=0`, and keep the changes for the full run."
)
_SENDS = (
    "The script was about to send data to a server{}, which could not be undone, so it was stopped. Switch off its "
    "tracker or upload for this run."
)


def install(stop: Callable[[str], None]) -> None:
    """Sets the guards for the rest of this process. `stop` fills a message's `{}` with the user's line."""
    # These keep experiment trackers from their servers, and plots from opening a window.
    os.environ.update(WANDB_MODE="disabled", COMET_START_ONLINE="0", NEPTUNE_MODE="debug", CLEARML_OFFLINE_MODE="1")
    os.environ.update(MPLBACKEND="agg")
    if re.match("http|databricks|postgres|mysql|mssql", os.environ.get("MLFLOW_TRACKING_URI", "")):
        del os.environ["MLFLOW_TRACKING_URI"]
    if find_spec("wandb") and hasattr(wandb := import_module("wandb"), "init"):  # its argument outranks the variable
        init = wandb.init
        wandb.init = lambda *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"})  # type: ignore[attr-defined]
    sys.stdin = _NoInput(stop)
    sys.addaudithook(partial(_on_event, stop))
    for owner, name in ((socket.socket, "send"), (socket.socket, "sendall"), (ssl.SSLSocket, "send")):
        _before(owner, name, partial(_before_sending, stop))
    _before(ssl.SSLObject, "write", partial(_before_sending, stop))
    vars(torch.multiprocessing).update(dict.fromkeys(["spawn", "start_processes"], partial(_spawn, stop)))
    _before(torch.distributed, "init_process_group", partial(_before_joining, stop))


class _NoInput(io.TextIOWrapper):
    def __init__(self, stop: Callable[[str], None]) -> None:
        super().__init__(io.FileIO(0, closefd=False))
        self._stop = stop

    def read(self, *_: object) -> Any:
        self._stop(_INPUT)

    readline = read


def _before(owner: object, name: str, check: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, checked)


def _on_event(stop: Callable[[str], None], event: str, args: tuple[Any, ...]) -> None:
    if event in ("subprocess.Popen", "os.system", "os.exec"):
        is_a_rank = event == "subprocess.Popen" and int((args[3] or {}).get("WORLD_SIZE", 1)) > 1
        if is_a_rank or re.search(r"torchrun|torch\.distributed\.(run|launch)", str(args[:2])):
            stop(_SEVERAL_RANKS)


def _before_sending(stop: Callable[[str], None], _socket: object, data: bytes, *_: object, **__: object) -> None:
    if _UPLOAD.match(data):
        if threading.current_thread() is threading.main_thread():
            stop(_SENDS)
        raise PermissionError(_SENDS.format(""))  # telemetry, which the script can do without


def _spawn(stop: Callable[[str], None], fn: Any, args: Any = (), nprocs: int = 1, *_: object, **__: object) -> None:
    """Runs a single rank in this process, where its loop can be followed."""
    stop(_SEVERAL_RANKS) if nprocs > 1 else fn(0, *args)


def _before_joining(stop: Callable[[str], None], *args: Any, world_size: int = -1, **_: object) -> None:
    if max(world_size, *args[3:4], int(os.environ.get("WORLD_SIZE", 1))) > 1:
        stop(_SEVERAL_RANKS)
