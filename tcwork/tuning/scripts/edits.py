"""Writes changes in the user's terms, as a keyword of a call or as lines before the loop, and makes their diff."""

from __future__ import annotations

import ast
import builtins
import difflib
import io
import os
import re
import symtable
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from tcwork.diagnosis import pasted
from tcwork.diagnosis.switches import CUDA_GRAPH
from tcwork.tuning.scripts import sources
from tcwork.tuning.scripts.hazards import hazard_of, views_of_parts
from tcwork.tuning.scripts.runs import Timing
from tcwork.tuning.scripts.sources import Position, call_at, calls_of, end_of

Keywords = Mapping[str, object]

_GRAPHED_STEP = "graphed_step"
_AUTOCAST_WRAPPERS = {"autocast-bf16": "autocast_to_bf16", "autocast-fp16": "autocast_to_fp16"}
_MOST_CALLS = 6  # that are edited one by one
_SETTINGS: dict[str, dict[str, Keywords]] = {
    "lightning": {"autocast-bf16": {"precision": "bf16-mixed"}, "autocast-fp16": {"precision": "16-mixed"}},
    "transformers": {"autocast-bf16": {"bf16": True}, "autocast-fp16": {"fp16": True}, "tf32": {"tf32": True}},
}


class Edit(NamedTuple):
    start: Position
    text: str
    removed: int = 0  # bytes
    order: int = 0  # among the edits at one position
    key: str = ""  # tells apart two like edits that are both needed


class Form(NamedTuple):
    """One way to make a change in the script."""

    line: str  # as it is shown
    where: str
    edits: list[Edit]
    hazard: str = ""  # why it is not safe to advise


class Editor:
    def __init__(self, timing: Timing) -> None:
        self._timing, self._names, self.has_a_scaler = timing, timing.names, timing.has_a_scaler
        # A file that the script itself writes cannot be edited.
        units = ((unit, text) for unit, text in timing.units.items() if sources.file_of(unit).is_file())
        self._units = {unit: text for unit, text in units if sources.text_of(unit) == text}

    def forms(self, id: str, definitions: Sequence[str] = (), statements: str = "", order: int = 0) -> list[Form]:
        """The ways in which the script can take a change, the best first."""
        lines = self.as_lines(definitions, statements, order) if statements else None
        ways = {
            self._timing.framework: self.as_a_setting(id),
            "calls": self.at_the_calls(id, definitions),
            "lines": self._with_reshapes(lines) if lines and id.startswith("channels-last") else lines,
        }
        return [form._replace(hazard=hazard_of(id, way, self._timing.units)) for way, form in ways.items() if form]

    def as_a_setting(self, id: str) -> Form | None:
        """The change as an argument of the framework or of the optimizers."""
        if id == "fused-optimizer" and self.has_a_scaler:  # which fails once an older checkpoint switches that off
            return None
        if id == "fused-optimizer" and all(calls := self._timing.optimizer_calls):
            return self._keywords(calls, {"fused": True})
        keywords = _SETTINGS.get(self._timing.framework, {}).get(id)
        return self._keywords([self._options_call()], keywords) if keywords else None

    def with_workers(self, workers: int) -> Form | None:
        """Without `persistent_workers`, which would miss whatever the script changes between epochs."""
        keywords = {"num_workers": workers, "pin_memory": True}
        if self._timing.framework == "transformers" and not self._timing.loader_call:
            keywords = {f"dataloader_{name}": value for name, value in keywords.items() if name != "pin_memory"}
            return self._keywords([self._options_call()], keywords)
        form = self._keywords([self._timing.loader_call], keywords)
        return form and form._replace(hazard=hazard_of("data-loader", "call", self._timing.units))

    def as_lines(self, definitions: Sequence[str], code: str, order: int, at: Position | None = None) -> Form | None:
        """The statements in front of the loop, and their definitions in front of the function that holds it."""
        if not (place := at or self._timing.place) or not (text := self._units.get(place.unit)):
            return None
        lines = _lines(text)
        indent = lines[place.line - 1][: place.column]
        is_elsewhere = not self._timing.place or sources.file_of(self._timing.place.unit) != sources.file_of(place.unit)
        has_torch = re.search(r"(?m)^import torch\s", text) if is_elsewhere else "torch" in self._names
        definitions = [*([] if has_torch else ["import torch"]), *definitions]
        symbols = symtable.symtable("\n".join([*definitions, code]), "", "exec").get_symbols()
        needed = {symbol.get_name() for symbol in symbols if not symbol.is_local()}
        # The first if it shares its line.
        if indent.strip() or needed - {*self._names, *dir(builtins), *_AUTOCAST_WRAPPERS.values()}:
            return None
        outer = next(node for node in sources.parse(place.unit, text).body if (node.end_lineno or 0) >= place.line)
        top = min(node.lineno for node in (outer, *getattr(outer, "decorator_list", ())))

        def before(line: int, added: str, order: int) -> Edit:
            while line > 2 and lines[line - 2].lstrip().startswith("#"):  # a comment stays with its statement
                line -= 1
            return Edit(Position(place.unit, line, 0), f"{added}\n", order=order)

        edits = [before(top, each, -1 if "\n" in each else -2) for each in definitions]
        edits += [before(place.line, textwrap.indent(code, indent), order)] if code else []
        where = f"before {place if code else place._replace(line=top)}"
        return Form("\n".join([*definitions, code]), where, edits)

    def at_the_calls(self, id: str, definitions: Sequence[str]) -> Form | None:
        """Autocast around the loop's own calls of its models, which leaves evaluation and export as they are."""
        wrapper, ends = _AUTOCAST_WRAPPERS.get(id), sorted(filter(None, self._timing.model_calls))
        wraps_models = wrapper and pasted.MAP_TENSORS in definitions
        if not wraps_models or not all(self._timing.model_calls) or not 0 < len(ends) <= _MOST_CALLS:
            return None
        needed = [each for each in definitions if each not in (pasted.WRAP_FORWARD, pasted.WRAP_OWN_FORWARD)]
        edits, lines = list[Edit](), list[str]()
        for unit, ends_in_it in groupby(ends, key=attrgetter("unit")):
            text = self._units.get(unit, "")
            calls = [call for end in ends_in_it if (call := call_at(end, sources.parse(unit, text)))]
            if not calls or not (form := self.as_lines(needed, "", 0, Position(unit, calls[0].lineno, 0))):
                return None
            edits, lines = [*edits, *form.edits], [*lines, f"# {form.where}\n{form.line}"]
            for call in calls:
                start = Position(unit, call.func.lineno, call.func.col_offset)
                edits += [Edit(start, f"{wrapper}("), Edit(end_of(call.func, unit), ")")]
                model = ast.unparse(call.func)
                lines.append(f"{wrapper}({model})(...)  # at {start}, in place of {model}(...)")
        return Form("\n".join(lines), "at " + ", ".join(dict.fromkeys(map(str, ends))), edits)

    def as_one_graph(self, order: int, others: Sequence[Edit] = ()) -> Form | None:
        """Moves the step out of the loop's body, into a function that is replayed as a CUDA graph.

        The form includes the other edits, of which those within the step move with it.
        """
        if not (span := self._timing.span) or not (loop := self._timing.loop):
            return None
        if not (text := self._units.get(loop.unit)) or _GRAPHED_STEP in text:
            return None
        first, end = Position(loop.unit, span.first_line, 0), Position(loop.unit, span.last_line + 1, 0)
        within = [edit for edit in others if first <= edit.start < end]
        removed, moved = (
            "".join(_lines(each)[span.first_line - 1 : span.last_line])
            for each in (text, edited_units(within).get(loop.unit, text))
        )
        indent = moved[: len(moved) - len(moved.lstrip())]
        body = "".join(line.removeprefix(indent) for line in _lines(re.sub("\r\n?", "\n", moved).rstrip()))
        body += f"\nreturn {', '.join(span.outputs.values())}" if span.outputs else ""
        call = f"{_GRAPHED_STEP}({', '.join(span.inputs)})"
        function = f"@graphed\ndef {call}:\n{textwrap.indent(body, '    ')}\n"
        if span.constants is None:
            form = self.as_lines([CUDA_GRAPH.definition], function, order)
        else:
            maker = f"{_GRAPHED_STEP}_for({', '.join(span.constants)})"
            inside = textwrap.indent(f"{function}\nreturn {_GRAPHED_STEP}\n", "    ")
            function = f"@functools.lru_cache(1)  # one graph serves all epochs\ndef {maker}:\n{inside}"
            form = self.as_lines([CUDA_GRAPH.definition, "import functools", function], "", order, loop)
            call = call.replace(_GRAPHED_STEP, maker)
        if not form:
            return None
        call = f"{', '.join(span.outputs)} = {call}" if span.outputs else call
        replacement = Edit(first, indent + call, len(_bytes(removed.rstrip("\r\n"))))
        line = f"{form.line}\n{call}  # in the loop, in place of lines {span.first_line} to {span.last_line}"
        return Form(line, form.where, [*(edit for edit in others if edit not in within), *form.edits, replacement])

    def _with_reshapes(self, form: Form) -> Form:
        """Adds `.reshape` in place of each `.view` that channels_last could break. It gives the same view if it can."""
        trees = sources.trees_with(".view(", self._units)
        ends = sorted({end for each in trees for end in views_of_parts(*each, self._timing.model_parts)})
        edits = [Edit(end._replace(column=end.column - len("view")), "reshape", len("view")) for end in ends]
        notes = [f"# At {end}, use .reshape in place of .view" for end in ends]
        return form._replace(line="\n".join([form.line, *notes]), edits=[*form.edits, *edits])

    def _options_call(self) -> Position | None:
        """The call that makes the `Trainer` or its arguments: the only one, or the last one before the training."""
        found = [
            end_of(call, unit)
            for unit, tree in sources.trees_with(self._timing.options_class, self._units)
            for call in calls_of(self._timing.options_class, tree)
        ]
        if len(found) > 1 and (place := self._timing.place):
            found = sorted(each for each in found if each.unit == place.unit and each.line <= place.line)[-1:]
        return found[0] if len(found) == 1 else None

    def _keywords(self, ends: Sequence[Position | None], keywords: Keywords) -> Form | None:
        edits, places = [], []
        for end in dict.fromkeys(ends):
            if end is None or not (text := self._units.get(end.unit)):
                return None
            if not (call := call_at(end, sources.parse(end.unit, text))):
                return None
            edits += _with_keywords(call, end, text, keywords)
            places.append(f"in {ast.unparse(call.func)}(...), {end._replace(line=call.lineno)}")
            for given in call.keywords:
                if given.arg in keywords and not isinstance(given.value, ast.Constant):
                    places[-1] += f", where it overrides {ast.unparse(given.value)}, which you can set instead"
        line = ", ".join(f"{name}={_literal(value)}" for name, value in keywords.items())
        return Form(line, "; ".join(places), edits)


def edited_units(edits: Iterable[Edit]) -> dict[str, str]:
    units: dict[str, bytes] = {}
    # From the end, so that the other positions stay true.
    for edit in sorted(dict.fromkeys(edits), key=lambda edit: (edit.start, edit.order))[::-1]:
        unit, line, column = edit.start
        text = sources.text_of(unit)
        old, at = units.get(unit, _bytes(text)), len(_bytes("".join(_lines(text)[: line - 1]))) + column
        new = edit.text.replace("\n", "\r\n" if "\r\n" in text else "\n")
        units[unit] = old[:at] + _bytes(new) + old[at + edit.removed :]
    return {unit: content.decode(errors="surrogateescape") for unit, content in units.items()}


def diff_of(edited: Mapping[str, str]) -> tuple[str, Path]:
    """A diff for `patch -p1` or `git apply`, and the folder in which to apply it."""
    files = list(dict.fromkeys(map(sources.file_of, edited)))
    real = [file.resolve() for file in files]
    is_below = all(file.is_relative_to(Path.cwd()) for file in real)
    folder = Path.cwd() if is_below else Path(os.path.commonpath([file.parent for file in real]))
    lines: list[str] = []
    for file in files:
        name = file.resolve().relative_to(folder).as_posix()
        name += "\t" if " " in name else ""
        old, new = _lines(sources.read(file), "\n"), _lines(sources.with_units(file, edited), "\n")
        lines += difflib.unified_diff(old, new, f"a/{name}", f"b/{name}")
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines), folder


def _with_keywords(call: ast.Call, end: Position, text: str, keywords: Keywords) -> list[Edit]:
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    new = {name: _literal(value) for name, value in keywords.items() if name not in given}

    def start_of(node: ast.expr | ast.keyword) -> Position:
        return Position(end.unit, node.lineno, node.col_offset)

    def after(node: ast.expr | ast.keyword) -> Position:
        return Position(end.unit, node.end_lineno or 0, node.end_col_offset or 0)

    edits = [
        Edit(start_of(given[name]), _literal(value), len(_bytes(ast.get_source_segment(text, given[name]) or "")))
        for name, value in keywords.items()
        if name in given
    ]
    if not new:
        return edits
    if unpacked := given.get(None):  # `**options` may hold the same keyword
        items = "".join(f', "{name}": {value}' for name, value in new.items())
        return [*edits, Edit(start_of(unpacked), "{**", key=items), Edit(after(unpacked), items + "}")]
    added, lines = [f"{name}={value}" for name, value in new.items()], _lines(text)
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    if not arguments:  # the last comma leaves room for another change
        return [*edits, Edit(end._replace(column=end.column - 1), "".join(f"{each}, " for each in added))]
    last = max(arguments, key=after)
    opening = lines[last.lineno - 1][: last.col_offset]
    line, column = after(last)[1:]
    if opening.strip() or line == end.line or not _bytes(lines[line - 1])[column:].startswith(b","):
        return [*edits, Edit(after(last), "".join(f", {each}" for each in added))]
    return [*edits, Edit(Position(end.unit, line + 1, 0), "".join(f"{opening}{each},\n" for each in added))]


def _literal(value: object) -> str:
    return repr(value).replace("'", '"')


def _lines(text: str, ending: str = "") -> list[str]:
    return io.StringIO(text, newline=ending).readlines()  # `splitlines` would also split at a form feed


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
