"""Reads the Python stack for the module, the variable and the source line behind an operator.

Module hooks would do too, but they make compiled models compile again.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from tcwork.auditing.undo.frames import module_of, stack
from tcwork.model.place import HUGGING_FACE_ATTENTION, Place, Role

_MODULE_CALL = nn.Module._call_impl.__code__
_OUR_FOLDERS = (Path(__file__).parents[2] / name for name in ("auditing", "tuning", "ui"))
_NOT_CALLERS = (  # a line of another library, such as transformers, does count as a caller
    *(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, *_OUR_FOLDERS)),
    str(Path(__file__).parents[2] / "__init__.py"),
    contextlib.__file__,
)
_NOTEBOOK_CELL = re.compile(r"ipykernel_\d+|<ipython-input")
_LARGEST_CONTAINER = 200  # a longer list or dict holds data, not models
_DEEPEST_ROUTE, _WIDEST_SEARCH = 3, 2000


def call_step(step: Callable[[], object]) -> object:
    """Calls the step in a frame at which the search of the stack stops."""
    return step()


class _Name(NamedTuple):
    model: str
    path: str


class Callers:
    def __init__(self, outer_variables: Mapping[str, object] | None = None) -> None:
        self._outer = dict(outer_variables or {})  # where the user will paste our lines
        self.variables: dict[str, object] = {}  # what the expressions below start from
        self.models: dict[str, nn.Module] = {}  # by the user's expression for each
        self.outermost: dict[int, nn.Module] = {}  # the modules that the step itself calls
        self.innermost: nn.Module | None = None  # at the last call of `place`
        self._names: dict[int, _Name] = {}
        self._places: dict[tuple[int, str, int], Place] = {}

    def place(self, *, is_backward: bool = False) -> Place:
        frames = list(_stack())[1:]  # with our own frame, a cycle would keep every caller's tensors alive
        module_calls = [frame for frame in frames if frame.f_code is _MODULE_CALL]
        self.innermost = module_calls[0].f_locals["self"] if module_calls else None
        if module_calls and not is_backward:
            outermost = module_calls[-1].f_locals["self"]
            self.outermost[id(outermost)] = outermost
            if id(outermost) not in self._names:
                self._name(outermost, frames[frames.index(module_calls[-1]) :])
        caller = next(filter(_is_a_caller, frames), None)
        file, line = (caller.f_code.co_filename, caller.f_lineno) if caller else ("", 0)
        key = id(self.innermost), file, line
        if key not in self._places:
            function = caller.f_code.co_name if caller else ""
            self._places[key] = self._describe(self.innermost, source_line(file, line), function)
        return self._places[key]

    def name_of_step(self, step: Callable[[], object]) -> str:
        name = self._outer_name(getattr(step, "__name__", ""), step)
        return name if name.isidentifier() else ""

    def name_of(self, value: object, own_name: str) -> str:
        """The caller's expression for an object such as an optimizer, or else the name that the step has for it."""
        name = self._outer_name(own_name, value)
        if self._outer.get(name) is not value and (route := self._route_to(value)):
            self.variables[route[0]] = self._outer[route[0]]
            return route[1]
        while self.variables.setdefault(name, value) is not value:
            name += "_2"
        return name

    def unknown_to_the_caller(self) -> dict[str, object]:
        """The variables that our expressions start from, and that the user's code does not have."""
        return {name: value for name, value in self.variables.items() if self._outer.get(name) is not value}

    def forget_the_caller(self) -> None:
        """Drops the caller's variables, which a tuning would otherwise keep alive."""
        self._outer = {}

    def knows(self, module: nn.Module) -> bool:
        return id(module) in self._names

    def expression(self, module: nn.Module) -> str:
        """Python that gives this module, from the user's own variables."""
        model, path = self._names[id(module)]
        if all(part.isidentifier() for part in path.split(".")):
            return f"{model}.{path}"
        return f"{model}.get_submodule({path!r})" if path else model

    def path(self, module: nn.Module) -> str:
        model, path = self._names[id(module)]
        is_ambiguous = not path or path[0].isdigit()
        return f"{model}.{path}".rstrip(".") if is_ambiguous else path

    def _outer_name(self, name: str, value: object) -> str:
        """The caller's own name for a value that the step knows as `self`, or as a parameter."""
        names = [outer for outer, same in self._outer.items() if same is value]
        return name if name in names or not names else names[0]

    def _route_to(self, model: object) -> tuple[str, str] | None:
        """The caller's variable that leads to a model, and the whole expression, such as `trainer.models['g']`."""
        level = [(name, name, value) for name, value in self._outer.items() if self.variables.get(name, value) is value]
        for _ in range(_DEEPEST_ROUTE + 1):
            for variable, expression, member in level:
                if member is model:
                    return variable, expression
            level = [
                (variable, expression + suffix, member)
                for variable, expression, value in level[:_WIDEST_SEARCH]
                for suffix, member in _members(value)
                if not suffix.startswith("._")
            ]
        return None

    def _describe(self, module: nn.Module | None, source: str, function: str) -> Place:
        if module is None or not self.knows(module):
            return Place(source=source)
        path, model = self.path(module), self._names[id(module)].model
        if function == HUGGING_FACE_ATTENTION and (whole := module_with(self.models[model], "set_attn_implementation")):
            return Place(path, source, self.expression(whole), "eager-attention")
        if has_stacked_experts(module) and (whole := module_with(self.models[model], "set_experts_implementation")):
            return Place(path, source, self.expression(whole), "experts")
        if not isinstance(module, nn.Linear):
            return Place(path, source, model)
        role: Role = "lora" if re.search(r"\blora_[AB]\b", path) else "linear"
        whole = module_with(self.models[model], "resize_token_embeddings")
        if whole is not None and whole.get_output_embeddings() is module:
            role, model = "vocabulary", self.expression(whole)
        return Place(path, source, model, role, (module.in_features, module.out_features))

    def _name(self, called: nn.Module, frames: Sequence[FrameType]) -> None:
        """Names a module after the variable that holds the most modules, so that a loop's variable is passed over."""
        holders = []
        inner = [(self._outer_name(name, value), value) for name, value in _variables(frames)]
        for variable, value in inner:
            if self.variables.get(variable, value) is value:
                held = {f"{variable}{suffix}": list(model.modules()) for suffix, model in _models_in(value)}
                size = sum(map(len, held.values()))
                holders += [(size, variable, value, name, every[0]) for name, every in held.items() if called in every]
        unnamed = "model" if "model" not in self.variables else f"model_{len(self.variables) + 1}"
        fallback = 0, unnamed, called, unnamed, called
        _, variable, value, name, model = max(holders, key=lambda holder: holder[0], default=fallback)
        # A private attribute, such as a Lightning trainer's, may not be set yet where the lines go.
        if (self._outer.get(variable) is not value or "._" in name) and (route := self._route_to(model)):
            variable, name = route
            value = self._outer[variable]
        self.variables[variable], self.models[name] = value, model
        for path, module in model.named_modules():
            self._names.setdefault(id(module), _Name(name, path))


def variables_of_the_caller() -> dict[str, object]:
    """The variables of the user's code that called tcwork, perhaps through a cell magic."""
    frames = (frame for frame in _stack() if not module_of(frame).startswith("IPython."))
    frame = next(filter(_is_a_caller, frames), None)
    return dict(_variables([frame])) if frame else {}


def is_scripted(module: nn.Module) -> bool:
    """Whether it is TorchScript, which takes no hooks, and whose `forward` cannot be replaced."""
    return isinstance(module, torch.jit.ScriptModule)


def _stack() -> Iterator[FrameType]:
    """The frames from the one that iterates, outwards to the call of the step."""
    return takewhile(lambda frame: frame.f_code is not call_step.__code__, stack())


def _is_a_caller(frame: FrameType) -> bool:
    # The second is a wrapper that pasted lines have put into one of PyTorch's classes.
    return not (frame.f_code.co_filename.startswith(_NOT_CALLERS) or module_of(frame).startswith("torch.nn."))


def source_line(file: str, line: int) -> str:
    if _NOTEBOOK_CELL.search(file):
        return f"line {line} of its cell"
    return f"{Path(file).name}:{line}" if file else ""


def _variables(frames: Sequence[FrameType]) -> Iterator[tuple[str, object]]:
    """The user's variables, from the step's frame inwards. In each, those that its code uses come first."""
    for frame in filter(_is_a_caller, reversed(frames)):
        code, visible = frame.f_code, frame.f_globals | dict(frame.f_locals)
        for name in dict.fromkeys([*code.co_freevars, *code.co_names, *visible]):
            if name in visible and name.isidentifier() and not name.startswith("_") and name != "Out":
                yield name, visible[name]


def _models_in(value: Any) -> list[tuple[str, nn.Module]]:
    """The models that a value is or holds, each with the Python that selects it."""
    if isinstance(value, nn.Module):
        return [("", value)]
    return [(suffix, member) for suffix, member in _members(value) if issubclass(type(member), nn.Module)]


def _members(value: Any) -> list[tuple[str, object]]:
    """The items or attributes of a value, each with the Python that selects it."""
    kind = type(value)  # isinstance would wake lazy proxies
    if issubclass(kind, list | tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value[:_LARGEST_CONTAINER])]
    if issubclass(kind, dict) and len(value) <= _LARGEST_CONTAINER:
        return [(f"[{key!r}]", item) for key, item in value.items() if isinstance(key, str | int)]
    if issubclass(kind, dict | ModuleType | type):
        return []
    return [(f".{name}", item) for name, item in own_attributes(value).items()]


def own_attributes(value: object) -> dict[str, Any]:
    """Like `vars`, but it wakes no lazy proxy, and is empty for an object without attributes."""
    with contextlib.suppress(AttributeError):
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
        return attributes
    return {}


def module_with(model: nn.Module, method: str) -> nn.Module | None:
    """The outermost module with this method of Hugging Face's models."""
    return next((module for module in model.modules() if hasattr(type(module), method)), None)


def has_stacked_experts(module: nn.Module) -> bool:
    """Whether it is one of Hugging Face's mixtures of experts, whose implementation can be chosen."""
    return hasattr(vars(module).get("config"), "_experts_implementation") and "Experts" in type(module).__name__
