"""Describes a `DataLoader` that a loop waits for, and whether worker processes would be safe for its data set."""

from __future__ import annotations

import inspect
import io
import os
import random
import re
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from tcwork.auditing.capture.callers import own_attributes
from tcwork.auditing.undo.frames import is_a_users_file

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_CHANGE = r"({})((\[.*\])? *[-+*/]?=(?!=)|\.(append|add|update|setdefault|pop)\()|\bglobal "
_DEEPEST, _WIDEST = 4, 50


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
    for part in () if loader.num_workers else _parts([loader.dataset, loader.collate_fn]):
        if isinstance(part, io.IOBase) or type(part).__module__.startswith(("h5py", "sqlite3")):
            return "file"
        if isinstance(part, _GENERATORS):
            return "generator"
        if isinstance(part, torch.Tensor) and part.is_cuda:
            return "cuda"
        entries = (getattr(type(part), name, None) for name in ("__getitem__", "__getitems__", "__call__"))
        if any(_keeps_state(function, type(part)) for function in (part, *entries)):
            return "state"
    return ""


def attributes_of(loader: Any) -> list[str]:
    """The names of the attributes of its data set and of all that this holds."""
    parts = (part for part in _parts(loader.dataset) if not isinstance(part, torch.Tensor))
    return sorted({name for part in parts for name in (*own_attributes(part), *vars(type(part)))})


def _keeps_state(function: Any, owner: type, depth: int = _DEEPEST) -> bool:
    """Whether it, or a function that it names, leaves something behind in a worker, such as a cache."""
    if hasattr(type(function), "cache_info"):
        return bool(function.cache_info().currsize > 1)  # one entry is a tokenizer or the like
    if type(function) is not FunctionType or not depth or not is_a_users_file(function.__code__.co_filename):
        return False
    with suppress(OSError):
        source = inspect.getsource(function)
        known = function.__globals__ | {
            name: value for kind in owner.__mro__[::-1] for name, value in vars(kind).items()
        }
        named = {name: known[name] for name in re.findall(r"\w+", source) if name in known}
        lasting = [r"self\.[\w.]+", *(rf"\b{name}" for name in named if type(named[name]) in (dict, list, set))]
        is_changed = bool(re.search(_CHANGE.format("|".join(lasting)), source))
        return is_changed or any(
            _keeps_state(each, owner, depth - 1) for each in named.values() if each is not function
        )
    return False


def _parts(value: object, depth: int = _DEEPEST) -> Iterator[object]:
    """The value, and what it holds."""
    yield value
    if depth and not isinstance(value, type | type(os)):
        held = value if isinstance(value, dict) else own_attributes(value)
        for member in (value if isinstance(value, list | tuple) else list(held.values()))[:_WIDEST]:
            yield from _parts(member, depth - 1)
