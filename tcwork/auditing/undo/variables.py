"""Finds the Python state that a step touches, by following the names in the code that it runs, and puts it back."""

from __future__ import annotations

import dis
import gc
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tcwork.auditing.capture.callers import own_attributes
from tcwork.auditing.undo import holders
from tcwork.auditing.undo.frames import is_a_users_file
from tcwork.auditing.undo.holders import MISSING, DictHolder, Holder, SequenceHolder
from tcwork.auditing.undo.objects import (
    is_a_cupy_array,
    is_a_standard_stream,
    may_hold_state,
    native_state,
    package_of,
    restorer_of,
)
from tcwork.auditing.undo.side_effects import ALLOWED, Cause, MutedStream, Stop, Tripwire

TRAINING_STATE = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)

_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), object, torch.dtype, torch.device, torch.Size})
_NOT_FOLLOWED = (_BaseDataLoaderIter, Tripwire, MutedStream)  # trial calls do not reach the real ones
_WITH_MEMORY = (torch.Tensor, torch.Generator, torch.optim.Optimizer, np.ndarray)
_GLOBAL_ACCESS = {f"{verb}_{scope}" for verb in ("LOAD", "STORE", "DELETE") for scope in ("GLOBAL", "NAME")}
_BY_COMPUTED_NAME = {"getattr", "setattr", "vars", "__dict__"}
_CACHED_FUNCTION = type(cache(len))
_MOST_ITEMS = 5000  # a longer container holds data. It is saved, but its items are not looked into


class Found(NamedTuple):
    name: str  # the user's expression for it
    value: Any
    is_in_a_model: bool = False  # or in an optimizer, a scheduler or a loss scaler
    holder: Holder | None = None
    key: Any = None


class _Names(set[str]):
    is_every_name = False  # once the user's code makes names up, as with `setattr`

    def __contains__(self, name: object) -> bool:
        return self.is_every_name or super().__contains__(name)


class Variables:
    """All that can be reached from the step through the globals, closures and attribute names that its code uses.

    The user's own functions are read ahead, so that branches which were not taken count too. A library's code adds its
    names when it is seen to run.
    """

    def __init__(self, own_package: str = "", on_array: Callable[[Found], None] = lambda _: None) -> None:
        self.objects: dict[int, Found] = {}
        self.names = _Names()  # of attributes
        self.users_names: set[str] = set()
        self.unchecked: list[str] = []  # containers whose items were not looked into
        self.opaque: list[tuple[Found, Cause, str]] = []  # what cannot be saved, and what using it would do
        self.cached_functions: dict[CodeType, str] = {}  # under `lru_cache`, from which no result can be removed
        self._own_package, self._on_array = own_package, on_array
        self.holders: list[tuple[Found, Holder]] = []
        self._by_owner: dict[int, list[Holder]] = defaultdict(list)
        self._globals: dict[int, tuple[set[str], Holder]] = {}  # by the id of the namespace
        self._restorers: list[Callable[[], object]] = []
        self._tripwires: list[Found] = []
        self._streams: list[Found] = []  # standard ones, under names of the user's
        self._classes: list[tuple[object, type]] = []
        self._waiting: deque[Found] = deque()
        self._unnamed: dict[str, list[Found]] = defaultdict(list)  # attributes that no code has mentioned yet

    @property
    def may_draw_random_numbers(self) -> bool:
        """Whether its code mentions the generators of Python or NumPy."""
        return not {"random", "rand", "randn", "randint", "getrandbits"}.isdisjoint({*self.names, *self.users_names})

    @property
    def has_hidden_state(self) -> bool:
        """Whether any of it can change while every variable keeps its object, other than in a tensor."""
        iterators = [cause for _, cause, _ in self.opaque if cause == "iterator"]
        return bool(iterators or self._restorers or self.instances(np.ndarray))

    def add(self, name: str, value: object) -> None:
        self._waiting.append(Found(name, value))
        self._follow()

    def add_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self._read(code, namespace)
        self._follow()

    def instances(self, kind: Any) -> list[Any]:
        return [found.value for found in self.objects.values() if issubclass(type(found.value), kind)]

    def covers(self, found: Found) -> bool:
        """Whether a variable that another search found is one of these too."""
        own = self._by_owner.get(id(found.holder.owner), ()) if found.holder else ()
        return any(holder.covers(found.key) for holder in own)

    def changes(self) -> Iterator[Found]:
        """Each variable that differs from its copy, with its present value. For a list, that is its new items."""
        for owner, holder in list(self.holders):
            for key in holder.changed_keys():
                if isinstance(holder, SequenceHolder):
                    yield owner._replace(value=list(owner.value)[len(holder.items) :], holder=holder, key=key)
                else:
                    yield _member(owner, holder, key, holder.read().get(key))

    def lay_tripwires(self) -> None:
        """Puts stand-ins in place of what was found and cannot be saved."""
        while self._streams:
            self._tripwires.append(found := self._streams.pop())
            _assign(found, MutedStream(found.value))
        while self.opaque:
            found, cause, action = self.opaque.pop()
            if cause in ALLOWED:
                continue
            if found.holder:
                self._tripwires.append(found)
                _assign(found, Tripwire(found.value, cause, action))
            elif cause != "native":  # of which most have no state, such as compiled patterns
                raise Stop(cause, f"A repeated call might {action}, which could not be undone.")

    def restore(self, others: Variables, *, is_last: bool) -> None:
        """Puts back the saved values, except those that `others` covers."""
        for _, holder in reversed(self.holders):  # where two hold one variable, the earlier copy is the true one
            keys = [key for key in holder.changed_keys() if not others.covers(Found("", None, False, holder, key))]
            if keys:
                holder.restore(keys)
        for restore in self._restorers:
            restore()
        for module, kind in self._classes if is_last else ():
            if type(module) is not kind:
                module.__class__ = kind
        for found in self._tripwires if is_last else ():
            _assign(found, found.value)

    def _follow(self) -> None:
        while self._waiting:
            found = self._waiting.popleft()
            if type(found.value) in _ATOMS or issubclass(type(found.value), _NOT_FOLLOWED):
                continue
            if native := native_state(found.value):
                self.opaque.append((found, native[0], f"{native[1]} `{found.name}`"))
            elif found.holder and is_a_standard_stream(found.value):
                self._streams.append(found)
            elif id(found.value) not in self.objects:
                self.objects[id(found.value)] = found
                self._open(found)

    def _open(self, found: Found) -> None:
        value, kind = found.value, type(found.value)  # isinstance would wake lazy proxies
        if kind is FunctionType:
            self._open_function(found)
        elif kind in (MethodType, BuiltinMethodType, staticmethod, classmethod, property, partial):
            parts = [getattr(value, name, None) for name in ("__self__", "__func__", "fget", "fset", "func")]
            parts += [value.args, value.keywords] if kind is partial else []
            self._waiting += (Found(found.name or "self", part, found.is_in_a_model) for part in parts)
        elif kind is _CACHED_FUNCTION:
            self._open_cache(found)
        elif issubclass(kind, threading.local):
            self._hold(found, holders.attributes_holder(value.__dict__, self.names))
        elif issubclass(kind, ModuleType):
            if self._is_the_users(getattr(value, "__name__", "")):
                self._hold(found, holders.attributes_holder(vars(value), self.names))
        elif issubclass(kind, type):
            if self._is_the_users(str(vars(value).get("__module__", "types"))):
                self._hold(found, holders.class_holder(value, self.names))
                self._waiting += (Found(base.__name__, base) for base in value.__bases__)
        elif restore := restorer_of(value):
            self._restorers.append(restore)
        else:
            self._open_instance(found)

    def _open_function(self, found: Found) -> None:
        function, code = found.value, found.value.__code__
        is_the_users = self._is_the_users_code(code, function.__globals__)
        if is_the_users:
            self._read(code, function.__globals__)
            self._waiting += (Found(found.name, each) for each in (function.__defaults__, function.__kwdefaults__))
        # A library's decorator keeps the user's function in its closure.
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            holder = holders.cell_holder(cell, name)
            if is_the_users and id(cell) not in self._by_owner:
                self._hold(Found("", cell), holder)
            elif not is_the_users and callable(inner := holder.saved.get(name)):
                self._waiting.append(Found(found.name, inner))
        if vars(function) or is_the_users:
            self._hold(found, holders.attributes_holder(vars(function), self.names))

    def _open_cache(self, found: Found) -> None:
        function = found.value.__wrapped__
        if type(function) is FunctionType and self._is_the_users_code(function.__code__, function.__globals__):
            self.cached_functions[function.__code__] = found.name
            for part in gc.get_referents(found.value):  # which is the only way to its results
                results = list(part.values()) if type(part) is dict else [part]
                self._waiting += (Found(f"{found.name}()", result) for result in results)

    def _open_instance(self, found: Found) -> None:
        value = found.value
        kind: Any = type(value)
        if issubclass(kind, _WITH_MEMORY) or is_a_cupy_array(kind):
            self._on_array(found)
        elif issubclass(kind, dict) and "__builtins__" not in value:
            self._hold(found, DictHolder(value))
        elif issubclass(kind, list | deque | set | bytearray):
            self._hold(found, SequenceHolder(value))
        elif issubclass(kind, tuple):
            self._queue_items(found, value, None)
        if issubclass(kind, torch.Tensor):
            hooks = (value._backward_hooks, value._post_accumulate_grad_hooks)
            self._waiting += (Found(found.name, each, True) for each in hooks)
        if not may_hold_state(kind):
            return
        self._waiting.append(Found(kind.__name__, kind))
        names: _Names | None = self.names
        if issubclass(kind, TRAINING_STATE):
            found, names = found._replace(is_in_a_model=True), None
            self._classes.append((value, kind))
        if kind.__dictoffset__:
            self._hold(found, holders.attributes_holder(own_attributes(value), names))
        if slots := holders.slots_of(kind):
            self._hold(found, holders.slots_holder(value, slots, names))

    def _hold(self, found: Found, holder: Holder) -> None:
        self.holders.append((found, holder))
        self._by_owner[id(holder.owner)].append(holder)
        if isinstance(holder, SequenceHolder):
            self._queue_items(found, holder.items, None if isinstance(holder.owner, set) else holder)
        elif self._should_look_into(found, holder.saved.values()):
            for name, value in holder.saved.items():
                if type(value) not in _ATOMS:
                    is_named = holder.covers(name) or (name.startswith("__") and callable(value))
                    (self._waiting if is_named else self._unnamed[name]).append(_member(found, holder, name, value))

    def _queue_items(self, found: Found, items: Any, holder: Holder | None) -> None:
        if self._should_look_into(found, items):
            for index, item in enumerate(items):
                self._waiting.append(Found(f"{found.name}[{index}]", item, found.is_in_a_model, holder, index))

    def _should_look_into(self, found: Found, items: Any) -> bool:
        if _ATOMS.issuperset(map(type, items)):
            return False
        if len(items) > _MOST_ITEMS and not found.is_in_a_model:
            self.unchecked.append(found.name)
            return False
        return True

    def _read(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if not self._is_the_users_code(code, namespace):
            self._mention(code.co_names)
            return
        global_names, attributes = names_in_code(code)
        if "globals" in global_names:
            global_names |= {name for name in namespace if not name.startswith("_")}
        for name in attributes:  # an import inside a function binds no global
            for module in filter(
                None, map(sys.modules.get, (name, f"{namespace.get('__package__')}.{name}".rstrip(".")))
            ):
                self._waiting.append(Found(name, module))
        self.users_names |= global_names | attributes
        if not _BY_COMPUTED_NAME.isdisjoint(global_names | attributes):
            self.names.is_every_name = True
            self._mention(list(self._unnamed))
        self._mention(attributes)
        if id(namespace) not in self._globals:
            watched: set[str] = set()
            self._globals[id(namespace)] = watched, holders.globals_holder(namespace, watched)
            self._hold(Found("", namespace), self._globals[id(namespace)][1])
        watched, holder = self._globals[id(namespace)]
        for name in sorted(global_names - watched):
            watched.add(name)
            holder.saved[name] = namespace.get(name, MISSING)
            self._waiting.append(Found(name, holder.saved[name], False, holder, name))

    def _mention(self, names: Iterable[str]) -> None:
        for name in names:
            self.names.add(name)
            self._waiting += self._unnamed.pop(name, ())

    def _is_the_users_code(self, code: CodeType, namespace: dict[str, Any]) -> bool:
        return is_a_users_file(code.co_filename) or package_of(str(namespace.get("__name__"))) == self._own_package

    def _is_the_users(self, module_name: str) -> bool:
        if module_name in ("__main__", "builtins") or module_name not in sys.modules:  # `exec` gives "builtins"
            return True
        package = own_attributes(sys.modules.get(package_of(module_name)))
        file = package.get("__file__") or next(iter(package.get("__path__", ())), None)
        return package_of(module_name) == self._own_package or (
            is_a_users_file(file) if file else not package.get("__spec__")
        )


def _member(owner: Found, holder: Holder, key: Any, value: object) -> Found:
    if isinstance(holder, DictHolder):
        name = f"{owner.name}[{key!r}]" if type(key) in (str, int) else f"{owner.name}[…]"
    else:
        name = f"{owner.name}.{key}" if owner.name else key
    return Found(name, value, owner.is_in_a_model, holder, key)


def _assign(found: Found, value: object) -> None:
    assert found.holder
    found.holder.write(found.key, value)
    found.holder.saved[found.key] = value


@cache
def names_in_code(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes that it uses, with those of the functions that are defined inside it."""
    global_names, attributes = set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in _GLOBAL_ACCESS:
            global_names.add(instruction.argval)
        elif instruction.opcode in (*dis.hasname, *dis.hasconst) and isinstance(instruction.argval, str):  # or getattr
            attributes.add(instruction.argval)
        elif isinstance(instruction.argval, CodeType):
            inner_globals, inner_attributes = names_in_code(instruction.argval)
            global_names |= inner_globals
            attributes |= inner_attributes
    return frozenset(global_names), frozenset(attributes)
