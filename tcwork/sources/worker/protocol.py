"""What the notebook and the worker say to each other: one JSON request, then one JSON reply."""

from __future__ import annotations

import json
from enum import StrEnum, auto
from multiprocessing.connection import Connection
from typing import Any, NamedTuple


class Ask(StrEnum):
    DEVICE = auto()
    MEASURE = auto()
    TRY = auto()  # compile and call it once, unchecked and untimed
    COUNT = auto()  # whether each kernel ran matrix instructions
    COUNT_TOGETHER = auto()  # the same for several experiments, in one reading
    PROFILE = auto()  # the counters that explain the longest kernel's speed
    PROBE = auto()
    REST = auto()  # give the GPU's memory back, and say how much is then free


class Failure(StrEnum):
    ERROR = auto()
    MISSING_PACKAGE = auto()
    COUNTERS_UNAVAILABLE = auto()
    COUNTERS_FORBIDDEN = auto()


class Request(NamedTuple):
    ask: Ask
    subject: Any = None  # an experiment's or a probe's fields, or a list of experiments'


class Reply(NamedTuple):
    answer: Any = None  # after a failure, its message
    failure: Failure | None = None
    is_last: bool = False  # the worker's CUDA context cannot be trusted any more, so it leaves


def send(channel: Connection, message: Request | Reply) -> None:
    channel.send_bytes(json.dumps(message).encode())


def receive_request(channel: Connection) -> Request:
    ask, subject = json.loads(channel.recv_bytes())
    return Request(Ask(ask), subject)


def receive_reply(channel: Connection) -> Reply:
    answer, failure, is_last = json.loads(channel.recv_bytes())
    return Reply(answer, Failure(failure) if failure else None, is_last)
