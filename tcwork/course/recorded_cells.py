"""Records lesson 13's PyTorch cells. Each ends with a call that shows plain data, and the recording holds that data."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import cache
from typing import Any

from tcwork.course.rehearsal import cells
from tcwork.model.code_hash import Code
from tcwork.model.errors import TcworkError
from tcwork.model.files import notebook_of, shipped_notebooks
from tcwork.model.probe import Probe, ProbeResult
from tcwork.sources.choice import recorded_source, replay_source
from tcwork.sources.recording import SHIPPED
from tcwork.ui import blocks, words
from tcwork.ui.display import show_html

MAGIC = "%%live_or_recorded\n"
_LESSON = "13"


@cache
def cells_probe() -> Probe:
    """The lesson's cells as one program, since a cell may use what earlier ones define.

    Its readings are the arguments of each cell's last call, under the hash of that cell's code.
    """
    (notebook,) = (path for path in shipped_notebooks() if path.name == notebook_of(_LESSON))
    program = ["readings = {}"]
    for cell in cells(notebook, "code"):
        if cell.startswith(MAGIC):
            source = cell.removeprefix(MAGIC)
            call = _last_call(source)
            arguments = ", ".join(map(ast.unparse, call.args))
            program += [*source.splitlines()[: call.lineno - 1], f"readings[{Code(source).hash!r}] = [{arguments}]"]
    # In a fresh process, since a cell takes wall times, and the worker's profiling can slow later launches.
    return Probe("training", "\n".join(program), needs_fresh_process=True, uses_timer=False)


def recording_of(source: str, namespace: dict[str, Any]) -> Callable[[], None] | None:
    """What shows the cell's recorded data; None if its code, apart from comments and layout, was not recorded."""
    reading = _reading()
    arguments = reading.values.get(Code(source).hash)
    if arguments is None:
        return None

    def show() -> None:
        eval(ast.unparse(_last_call(source).func), namespace)(*arguments)
        origin = f"{words.measured_on('recorded', reading.device)}, from the code in this cell."
        show_html(blocks.warnings([words.warning(reading)]) + blocks.soft(origin), origin)

    return show


def _reading() -> ProbeResult:
    try:
        return recorded_source().probe(cells_probe())
    except TcworkError:  # the recording in use is older than the lesson
        return replay_source(SHIPPED).probe(cells_probe())


def _last_call(source: str) -> ast.Call:
    last = ast.parse(source).body[-1]
    assert isinstance(last, ast.Expr)
    assert isinstance(last.value, ast.Call)
    return last.value
