"""Reads the Python stack for the statements of the user's code that are running."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Mapping
from functools import cache
from itertools import islice, takewhile
from pathlib import Path
from types import FrameType
from typing import Any

from torch import nn

from tcwork.auditing.capture.callers import own_attributes
from tcwork.auditing.undo import frames
from tcwork.tuning.scripts import sources
from tcwork.tuning.scripts.sources import Position, call_at, calls_of, end_of, unit_of

_TCWORK = f"{Path(__file__).parents[2]}{os.sep}"
COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.While, *COMPREHENSIONS)
_TRAINERS = {"Trainer._inner_training_loop": "transformers", "Trainer._fit_impl": "lightning"}


class Stack:
    def __init__(self, edited: Mapping[str, str], root: FrameType | None = None) -> None:
        self._edited, self._root = edited, root  # the frame that runs the script
        self.tree = cache(self._tree)

    def frames(self) -> list[FrameType]:
        """The user's frames, from the outermost."""
        return [frame for frame in self._from_the_root() if _is_the_users(frame)]

    def lines(self) -> list[tuple[str, int]]:
        return [(unit_of(frame.f_code.co_filename), frame.f_lineno) for frame in self.frames()]

    def units(self) -> dict[str, str]:
        """All of the user's code that has been loaded, with every cell of a notebook."""
        loaded = (str(own_attributes(module).get("__file__")) for module in list(sys.modules.values()))
        files = [sources.file_of(unit) for unit, _ in self.lines()]
        files += [Path(unit_of(file)) for file in loaded if _is_the_users_source(file)]
        return dict(each for file in dict.fromkeys(files) if file.is_file() for each in sources.units_of(file).items())

    def statements(self) -> list[tuple[Position, Any]]:
        """The loops and simple statements that are running, from the outermost, and outside any `Trainer`."""
        outer = takewhile(lambda frame: frame.f_code.co_qualname not in _TRAINERS, self._from_the_root())
        return [each for frame in filter(_is_the_users, outer) for each in self._statements(frame)]

    def frame_at(self, place: Position) -> FrameType | None:
        return next((frame for frame in self.frames() if place in dict(self._statements(frame))), None)

    def call_of(self, name: str) -> Position | None:
        """The end of the user's innermost running call, if it calls something of this name."""
        for end in map(_running, self.frames()[-1:]):
            if (call := call_at(end, self.tree(end.unit))) and call in calls_of(name, call):
                return end
        return None

    def call_to(self, model: nn.Module) -> Position | None:
        """The end of the user's innermost running call, if it calls this model, and is not in a model's own code."""
        for frame in self.frames()[-1:]:
            variables, end = frame.f_globals | dict(frame.f_locals), _running(frame)
            if isinstance(variables.get("self"), nn.Module) and frame.f_code.co_name != "training_step":
                return None  # which may be exported
            call = call_at(end, self.tree(end.unit))
            if call and not any(isinstance(node, ast.Call) for node in ast.walk(call.func)):
                return end if eval(ast.unparse(call.func), variables) is model else None
        return None

    def _from_the_root(self) -> list[FrameType]:
        return list(takewhile(lambda frame: frame is not self._root, frames.stack()))[::-1]

    def _tree(self, unit: str) -> ast.Module:
        try:
            return sources.parse(unit, self._edited.get(unit) or sources.text_of(unit))
        except (OSError, SyntaxError):  # the script has generated it
            return ast.Module([], [])

    def _statements(self, frame: FrameType) -> list[tuple[Position, Any]]:
        unit, found = unit_of(frame.f_code.co_filename), list[Any]()
        for node in ast.walk(self.tree(unit)):  # from the outside in
            if isinstance(node, (ast.stmt, *LOOPS)) and node.lineno <= frame.f_lineno <= (node.end_lineno or 0):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    found.clear()
                elif isinstance(node, COMPREHENSIONS):
                    found += [node] * (end_of(node.elt, unit) >= _running(frame) > (unit, node.lineno, node.col_offset))
                elif isinstance(node, LOOPS) or not hasattr(node, "body"):
                    found.append(node)
        return [(Position(unit, node.lineno, node.col_offset), node) for node in found]


def trainer_on_the_stack() -> tuple[str, Any]:
    """The framework whose `Trainer` is training, and that trainer; or an empty string."""
    for frame in frames.stack():
        if (framework := _TRAINERS.get(frame.f_code.co_qualname)) and framework in frames.module_of(frame):
            return framework, frame.f_locals["self"]
    return "", None


def _running(frame: FrameType) -> Position:
    """The end of the expression that it is evaluating."""
    _, line, _, column = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return Position(unit_of(frame.f_code.co_filename), line or 0, column or 0)


@cache
def _is_the_users_source(file: str) -> bool:
    return file.endswith(".py") and not file.startswith(_TCWORK) and frames.is_a_users_file(file)


def _is_the_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not file.startswith("<") and frames.is_a_users_file(file)
