"""Finds the tensors in a value, and tells which memory each one uses."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

import numpy as np
import torch


def leaves(
    value: Any, label: str = "", objects: int = 2, outer: frozenset[int] = frozenset()
) -> Iterator[tuple[str, Any]]:
    """Whatever lies in containers, and in so many levels of other objects, each with the Python that selects it."""
    if id(value) in outer:  # a tree's nodes may link to their parents
        return
    if isinstance(value, Mapping):
        members = [(f"[{key!r}]", item) for key, item in value.items()]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    elif isinstance(value, list | tuple) and not is_list_of_numbers(value):
        members = [(f"[{index}]", item) for index, item in enumerate(value)]
    elif objects and hasattr(value, "__dict__") and not callable(value) and not isinstance(value, torch.Tensor):
        for name, item in vars(value).items():  # such as a distribution
            inside = leaves(item, f"{label}.{name}", objects - 1, outer)
            yield from (leaf for leaf in inside if is_a_result(leaf[1]))
        return
    else:
        yield label, value
        return
    for suffix, item in members:
        yield from leaves(item, label + suffix, objects, outer | {id(value)})


def is_a_result(value: object) -> bool:
    """Whether an attribute or a variable counts as a result. Other numbers there may be counts or timings."""
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biu")


def is_list_of_numbers(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, int | float) for item in value)


def tensors_in(*arguments: Any) -> list[torch.Tensor]:
    """The tensors with memory of their own, among an operator's arguments or outputs."""
    found = []
    for argument in arguments:
        if isinstance(argument, list | tuple):
            found += tensors_in(*argument)
        elif isinstance(argument, torch.Tensor):
            found += _plain_parts(argument)
    return found


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_strided(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a tensor with one shape and strides, unlike a sparse or a nested one."""
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        if hasattr(type(tensor), "__tensor_flatten__"):  # a wrapper, such as a quantized weight
            return tensors_in(*(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]))
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(tensor):
            return []
    return [tensor] if is_strided(tensor) and not tensor.is_meta and torch._C._has_storage(tensor) else []
