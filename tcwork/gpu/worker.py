"""The worker's main loop: one JSON request, one JSON reply, over a private socket."""

from __future__ import annotations

import dataclasses
import json
import os
import select
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from tcwork.errors import TcworkError
from tcwork.experiments import from_dict

IDLE_SECONDS, _REST_SECONDS = 600, 5
Message = dict[str, Any]


def serve(
    channel: Connection, start: Callable[[], Callable[[Message], Message]], idle: float = IDLE_SECONDS
) -> NoReturn:
    """Answers until the channel closes, nothing is asked for `idle` seconds, or a reply is marked fatal."""
    threading.Thread(target=_leave_on_hang_up, args=(channel,), daemon=True).start()
    try:
        try:
            answer = start()
        except Exception as error:
            failure = f"The GPU libraries do not start ({type(error).__name__}: {error})."
            channel.recv_bytes()
            channel.send_bytes(json.dumps({"error": failure, "fatal": True}).encode())
        else:
            while _is_asked(channel, answer, idle):
                reply = _guarded(answer, json.loads(channel.recv_bytes()))
                channel.send_bytes(json.dumps(reply).encode())
                if reply.get("fatal"):
                    break
    except (EOFError, ConnectionError):
        pass
    # A normal exit would run the libraries' destructors, which can hang on a dead context.
    os._exit(0)


def _leave_on_hang_up(channel: Connection) -> NoReturn:
    """The time-out is the notebook's, so once that is killed nothing else would end a kernel that never returns."""
    watch = select.poll()
    watch.register(channel, select.POLLRDHUP)
    watch.poll()
    os._exit(0)


def _is_asked(channel: Connection, answer: Callable[[Message], Message], idle: float) -> bool:
    """While the learner reads, the GPU's memory goes back to their own code, and to their classmates."""
    if channel.poll(min(_REST_SECONDS, idle)):
        return True
    return not _guarded(answer, {"ask": "rest"}).get("fatal") and channel.poll(idle)


def _guarded(answer: Callable[[Message], Message], request: Message) -> Message:
    try:
        return answer(request)
    except ImportError as error:
        return {"error": f"This experiment needs a package that does not load ({error}).", "missing": True}
    except TcworkError as error:
        return {"error": str(error)}
    except Exception:
        return {"error": f"The worker failed:\n{traceback.format_exc()}", "fatal": True}


def _start_session() -> Callable[[Message], Message]:
    from tcwork.gpu.activity import CuptiError
    from tcwork.gpu.neighbours import gpu_is_shared
    from tcwork.gpu.session import Session, context_fault

    session = Session()

    def answer(request: Message) -> Message:
        if request["ask"] == "device":
            return {"device": dataclasses.asdict(session.device)}
        if request["ask"] == "rest":
            session.rest()
            return {}
        if request["ask"] == "probe":
            return {"readings": session.probe(request["name"]), "gpu_was_shared": gpu_is_shared()}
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
