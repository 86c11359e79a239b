"""Describes a `DataLoader` that a loop waits for, and whether worker processes would be safe for its data set."""

from __future__ import annotations

import inspect
import io
import os
import random
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from tcwork.auditing.capture.callers import own_attributes
from tcwork.auditing.undo.frames import is_a_users_file
from tcwork.auditing.undo.holders import cell_holder
from tcwork.auditing.undo.objects import is_a_standard_stream, may_hold_state
from tcwork.auditing.undo.variables import names_in_code

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_CHANGE = r"({})((\[.*\])? *[-+*/]?=(?!=)|\.(append|add|update|setdefault|pop)\()|\bglobal "
_ENTRIES = "__getitem__", "__getitems__", "__call__"
_SETTINGS = int, float, str
_MOST_PARTS, _WIDEST = 5000, 50


def loader_notes(loader: Any, wait_us: float, wall_us: float) -> dict[str, Any]:
    """The facts of a `LoaderObservation`, for an iteration that waits so long for this loader."""
    return {
        "wait_us": float(wait_us),
        "wall_us": float(wall_us),
        "workers": loader.num_workers,
        "cores": len(os.sched_getaffinity(0)),
        "obstacle": _obstacle(loader),
    }


def _obstacle(loader: DataLoader[Any]) -> str:
    """Why workers would change the data or fail, as a key of `step_modes.WORKER_OBSTACLES`."""
    if isinstance(loader.dataset, IterableDataset):
        return "iterable"
    for part in () if loader.num_workers else _parts(loader):
        if isinstance(part, io.IOBase) or type(part).__module__.startswith(("h5py", "sqlite3")):
            return "file"
        if isinstance(part, _GENERATORS):
            return "generator"
        if isinstance(part, torch.Tensor) and part.is_cuda:
            return "cuda"
        if _keeps_state(part):
            return "state"
    return ""


def names_read_by(loader: DataLoader[Any]) -> set[str]:
    """The globals that its data set's code uses, and with a dot in front, the attributes of all that it holds."""
    names = set[str]()
    for part in _parts(loader):
        if _is_the_users(part):
            names |= names_in_code(part.__code__)[0]
        elif not isinstance(part, torch.Tensor):
            names.update(f".{name}" for name in (*own_attributes(part), *vars(type(part))))
    return names


def settings_of(loader: DataLoader[Any]) -> list[str]:
    """The numbers and strings that its data set can read."""
    return [repr(part) for part in _parts(loader) if isinstance(part, _SETTINGS)]


def _keeps_state(part: Any) -> bool:
    """Whether it is a function that leaves something behind in a worker, such as a cache."""
    if hasattr(type(part), "cache_info"):
        return bool(part.cache_info().currsize > 1)  # one entry is a tokenizer or the like
    if not _is_the_users(part):
        return False
    containers = [name for name, value in _variables_of(part).items() if type(value) in (dict, list, set)]
    lasting = "|".join([r"self\.[\w.]+", *(rf"\b{name}" for name in containers)])
    with suppress(OSError):
        return bool(re.search(_CHANGE.format(lasting), inspect.getsource(part)))
    return False


def _parts(loader: DataLoader[Any]) -> Iterator[Any]:
    """Its data set and its `collate_fn`, what these hold, and what their code names; the nearest first."""
    waiting, seen = deque[tuple[Any, type]]([(loader.dataset, object), (loader.collate_fn, object)]), set[int]()
    while waiting and len(seen) < _MOST_PARTS:
        part, owner = waiting.popleft()
        if isinstance(part, _SETTINGS):
            yield part
        elif id(part) not in seen and not is_a_standard_stream(part):
            seen.add(id(part))
            yield part
            if _is_the_users(part):
                waiting += ((member, owner) for member in _named_by(part, owner))
            else:
                waiting += ((member, type(part)) for member in islice(_held_by(part), _WIDEST))


def _held_by(part: Any) -> Iterable[object]:
    if isinstance(part, list | tuple | dict):
        return part.values() if isinstance(part, dict) else part
    if isinstance(part, MethodType | partial | staticmethod | classmethod):
        return [getattr(part, name, None) for name in ("__self__", "__func__", "func", "args", "keywords")]
    kind: Any = type(part)
    if isinstance(part, type) or not may_hold_state(kind):  # such as a module or a logger
        return ()
    return [*(getattr(kind, name, None) for name in _ENTRIES), *own_attributes(part).values()]


def _named_by(function: FunctionType, owner: type) -> list[object]:
    """Its variables, and the attributes that it names of its own class, and of the user's modules and classes."""
    values, attributes = list(_variables_of(function).values()), sorted(names_in_code(function.__code__)[1])
    files = {each: vars(each).get("__file__") for each in values if isinstance(each, ModuleType)}
    scopes: list[object] = [module for module, file in files.items() if file and is_a_users_file(file)]
    scopes += [*owner.__mro__, *(each for each in values if isinstance(each, type))]
    return [*values, *(vars(scope)[name] for scope in scopes for name in attributes if name in vars(scope))]


def _variables_of(function: FunctionType) -> dict[str, Any]:
    """The globals and the variables of enclosing functions that it uses."""
    names = sorted(names_in_code(function.__code__)[0] & function.__globals__.keys())
    variables = {name: function.__globals__[name] for name in names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        variables |= cell_holder(cell, name).saved
    return variables


def _is_the_users(function: object) -> bool:
    return type(function) is FunctionType and is_a_users_file(function.__code__.co_filename)
