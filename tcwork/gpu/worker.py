"""The worker's main loop: one JSON request, one JSON reply, over a private socket."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from tcwork.errors import TcworkError
from tcwork.experiments import from_dict

IDLE_SECONDS = 600
Message = dict[str, Any]


def serve(
    channel: Connection, start: Callable[[], Callable[[Message], Message]], idle: float = IDLE_SECONDS
) -> NoReturn:
    """Answers until the channel closes, nothing is asked for `idle` seconds, or a reply is marked fatal."""
    try:
        try:
            answer = start()
        except Exception as error:
            failure = f"The GPU libraries do not start ({type(error).__name__}: {error})."
            channel.recv_bytes()
            channel.send_bytes(json.dumps({"error": failure, "fatal": True}).encode())
        else:
            while channel.poll(idle):
                reply = _guarded(answer, json.loads(channel.recv_bytes()))
                channel.send_bytes(json.dumps(reply).encode())
                if reply.get("fatal"):
                    break
    except (EOFError, ConnectionError):
        pass
    # A normal exit would run the libraries' destructors, which can hang on a dead context.
    os._exit(0)


def _guarded(answer: Callable[[Message], Message], request: Message) -> Message:
    try:
        return answer(request)
    except ImportError as error:
        return {"error": f"This experiment needs a package that does not load ({error})."}
    except TcworkError as error:
        return {"error": str(error)}
    except Exception:
        return {"error": f"The worker failed:\n{traceback.format_exc()}", "fatal": True}


def _start_session() -> Callable[[Message], Message]:
    from tcwork.gpu.activity import CuptiError
    from tcwork.gpu.session import Session, context_fault

    session = Session()

    def answer(request: Message) -> Message:
        if request["ask"] == "device":
            return {"device": dataclasses.asdict(session.device)}
        if request["ask"] == "probe":
            return {"readings": session.probe(request["name"])}
        experiment = from_dict(request["experiment"])
        if request["ask"] == "measure":
            measurement = session.measure(experiment)
            return {"measurement": measurement.to_dict(), "fatal": measurement.status == "crashed"}
        try:
            return {"counted": session.count(experiment) if request["ask"] == "count" else session.profile(experiment)}
        except CuptiError as error:
            return {"denied": str(error), "fatal": bool(context_fault())}

    return answer


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), _start_session)
