"""Reads, parses and runs the user's code. A *unit* is a file, or one cell of a notebook."""

from __future__ import annotations

import ast
import json
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

from tcwork.model.errors import BadInput
from tcwork.tuning.scripts import mirror

_CELL = re.compile(r"(.*\.ipynb) cell (\d+)", re.I)
_TIMING_MAGIC = re.compile(r"\A(\s*)%%(time|timeit|capture|prun|tensorcores)\b")  # the cell is then run as it is


class Position(NamedTuple):
    """Where a statement starts, or where a call ends."""

    unit: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{Path(self.unit).name}:{self.line}"


def unit_of(file: str) -> str:
    """The unit for the file name of a code object, which may be in a mirror."""
    return file.removeprefix(mirror.ROOT)


def file_of(unit: str) -> Path:
    return Path(cell[1] if (cell := _CELL.fullmatch(unit)) else unit)


def units_of(file: Path) -> dict[str, str]:
    """The text of each of its units, with the file's own line ends."""
    if file.suffix.lower() != ".ipynb":
        return {str(file): read(file)}
    try:
        cells = enumerate(json.loads(read(file))["cells"], 1)
        return {f"{file} cell {n}": "".join(cell["source"]) for n, cell in cells if cell["cell_type"] == "code"}
    except (ValueError, KeyError, TypeError):
        raise BadInput(f"{file.name} is not a notebook that Jupyter 4 or later has saved.") from None


def text_of(unit: str) -> str:
    return units_of(file_of(unit))[unit]


def read(file: Path) -> str:
    return file.read_bytes().decode(errors="surrogateescape")


def with_units(file: Path, edited: Mapping[str, str]) -> str:
    """The file's text with these units replaced."""
    if file.suffix.lower() != ".ipynb":
        return edited[str(file)]
    notebook = json.loads(text := read(file))
    for number, cell in enumerate(notebook["cells"], 1):
        if (source := edited.get(f"{file} cell {number}")) is not None:
            cell["source"] = source if isinstance(cell["source"], str) else source.splitlines(keepends=True)
    indent = re.match(r"\{\r?\n( +)", text)
    dumped = json.dumps(notebook, indent=indent[1] if indent else None, ensure_ascii=False)
    return dumped.replace("\n", "\r\n" if "\r\n" in text else "\n") + text[len(text.rstrip()) :]


def parse(unit: str, text: str) -> ast.Module:
    if not _CELL.fullmatch(unit):
        return ast.parse(text.encode(errors="surrogateescape"), unit)
    from IPython.core.inputtransformer2 import TransformerManager

    code: str = TransformerManager().transform_cell(_TIMING_MAGIC.sub(r"\1# \2", text))
    return ast.parse("\n" * text[: len(text) - len(text.lstrip())].count("\n") + code, unit)  # it drops blank lines


def trees_with(words: str, units: Mapping[str, str]) -> Iterator[tuple[str, ast.Module]]:
    """The units that hold these words, parsed. A notebook's cells after its loop may be broken, and are left out."""
    for unit, text in units.items():
        if words in text:
            with suppress(SyntaxError):
                yield unit, parse(unit, text)


def calls_of(name: str, tree: ast.AST) -> list[ast.Call]:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [call for call in calls if name in (getattr(call.func, "id", None), getattr(call.func, "attr", None))]


def call_at(end: Position, tree: ast.AST) -> ast.Call | None:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return next((call for call in calls if end_of(call, end.unit) == end), None)


def end_of(call: ast.expr, unit: str) -> Position:
    return Position(unit, call.end_lineno or 0, call.end_col_offset or 0)


def run(script: Path, args: list[str], compile_unit: Callable[[str], CodeType | None]) -> None:
    """Runs it as `python` or Jupyter would. `compile_unit` gives the code of any unit that is not to run as it is."""
    loader, get_code = SourceFileLoader, SourceFileLoader.get_code
    patch.object(loader, "get_code", lambda self, name: compile_unit(self.path) or get_code(self, name)).start()
    main = sys.modules["__main__"] = ModuleType("__main__")
    sys.argv = [str(script), *args]
    sys.path.insert(0, str(script.resolve().parent))
    sys.path.append(str(Path.cwd()))  # it may be meant for `python -m package.script`
    if script.suffix.lower() == ".ipynb":
        os.chdir(script.parent)
        _start_ipython(main)
    else:
        main.__file__ = str(script)
        if any(isinstance(node, ast.ImportFrom) and node.level for node in parse(str(script), read(script)).body):
            main.__package__ = os.path.relpath(script.parent).replace(os.sep, ".").strip(".")
    for unit, text in units_of(script).items():
        show_as(unit, text)
        exec(compile_unit(unit) or compiled(unit, parse(unit, text)), vars(main))


def show_as(file: str, text: str) -> None:
    """Gives tracebacks, `inspect` and TorchScript this text for the file."""
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file


def compiled(unit: str, tree: ast.Module) -> CodeType:
    return compile(ast.fix_missing_locations(tree), unit, "exec", dont_inherit=True)


def _start_ipython(main: ModuleType) -> None:
    """Starts the shell that runs a notebook's magics."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell: Any = InteractiveShell.instance(user_module=main, config=Config({"HistoryManager": {"enabled": False}}))
    shell.enable_gui = lambda gui=None: None
