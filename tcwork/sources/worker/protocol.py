"""What the notebook and the worker say to each other: one request, then one reply."""

from __future__ import annotations

import json
from multiprocessing.connection import Connection
from typing import Any, Literal

import msgspec

Fields = dict[str, Any]  # an experiment's `to_dict`


class StatusRequest(msgspec.Struct, tag=True):
    action: Literal["device", "free_memory"]


class ExperimentRequest(msgspec.Struct, tag=True):
    action: Literal["measure", "time_only", "try_once", "count", "profile"]
    experiment: Fields


class CountTogetherRequest(msgspec.Struct, tag=True):
    experiments: list[Fields]


class ReplayRequest(msgspec.Struct, tag=True):
    action: Literal["replay", "count_replay"]
    folder: str
    arguments: dict[str, bool | int | float | str | tuple[Any, ...] | None]


class ProbeRequest(msgspec.Struct, tag=True):
    name: str
    text: str


Request = StatusRequest | ExperimentRequest | CountTogetherRequest | ReplayRequest | ProbeRequest


class Reply(msgspec.Struct):
    answer: Any  # after a failure, its message
    failure: Literal["error", "missing-package", "out-of-memory", "no-counters", "counters-forbidden"] | None = None
    is_last: bool = False  # the worker's CUDA context cannot be trusted any more, so it exits


def send(channel: Connection, message: Request | Reply) -> None:
    # msgspec's own JSON would turn a probe's NaN into null.
    channel.send_bytes(json.dumps(msgspec.to_builtins(message)).encode())


def receive(channel: Connection, expected: Any) -> Any:
    return msgspec.convert(json.loads(channel.recv_bytes()), expected)
