"""All that a call depends on besides the contents of GPU memory. A CUDA graph holds only while these stay the same."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Number
from operator import attrgetter, is_not
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from tcwork.auditing.capture.tensors import is_strided, tensors_in
from tcwork.auditing.undo.holders import Holder, SequenceHolder
from tcwork.auditing.undo.variables import TRAINING_STATE, Variables

_VALUES = frozenset({str, bytes, type(None), bool, int, float, torch.dtype, torch.device, torch.Size})
_NEEDS_A_GRADIENT = attrgetter("requires_grad")
_HOOKS = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")
_HOOKS_OF_ALL_MODULES = [
    vars(nn.modules.module)[f"_global_{kind}_hooks"] for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
_NOT_TAKEN_APART = (torch.Tensor, ModuleType, *TRAINING_STATE)
_DEEPEST = 8

Code = dict[CodeType, dict[str, Any]]  # with its globals


class Flat:
    """A value, taken apart into its tensors and its form: the shapes, and all else in its containers and objects."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.tensors: list[torch.Tensor] = []
        self.objects: list[object] = []  # the containers and objects that were looked into
        self.numbers: dict[int, int] = {}  # of the tensors, by their ids
        self.whole: dict[int, object] = {}  # those that count by their identity
        self.form = self._form_of(value, _DEEPEST)

    @property
    def identity(self) -> Hashable:
        return self.form, tuple(map(id, self.tensors))

    def rebuilt(self, tensors: Sequence[torch.Tensor], objects: Mapping[int, object] = {}) -> Any:
        """A copy with other tensors. `objects` replaces more of its parts, by their ids."""
        if self.tensors and self.value is self.tensors[0]:
            return tensors[0]
        return copy.deepcopy(self.value, {**self.whole, **objects, **dict(zip(self.numbers, tensors, strict=True))})

    def _form_of(self, value: Any, depth: int) -> Any:
        if is_strided(value):
            if id(value) not in self.numbers:
                self.numbers[id(value)] = len(self.tensors)
                self.tensors.append(value)
            kind = value.dtype, value.device, value.requires_grad
            return self.numbers[id(value)], value.shape, value.stride(), kind
        members: Any = None
        if isinstance(value, (list, tuple)):
            members = enumerate(value)
        elif isinstance(value, dict):
            members = value.items()
        elif isinstance(value, Number) or type(value) in _VALUES:
            return type(value), value
        elif hasattr(value, "__dict__") and not (callable(value) or isinstance(value, _NOT_TAKEN_APART)):
            members = vars(value).items()
        if members is None or not depth:
            self.whole[id(value)] = value
            return id(value)
        self.objects.append(value)
        forms = [
            (name, type(each), each if type(each) in _VALUES else self._form_of(each, depth - 1))
            for name, each in members
        ]
        return type(value), tuple(forms)


class Surroundings:
    """The variables, models and optimizers that can be reached from the roots, by the names in the code that ran."""

    def __init__(self, roots: Sequence[object], code: Code) -> None:
        self.variables = Variables()
        # A library may read an attribute with `getattr`.
        self.variables.names.update(name for each in code for name in each.co_consts if isinstance(name, str))
        self.variables.add("", tuple(roots))
        for each, namespace in code.items():
            self.variables.add_code(each, namespace)
        self.optimizers: list[torch.optim.Optimizer] = self.variables.instances(torch.optim.Optimizer)
        self.modules: list[nn.Module] = self.variables.instances(nn.Module)
        self.tensors = tensors_in(self.variables.instances(torch.Tensor))
        self.weights = list(filter(_may_be_trained, self.tensors))
        self._groups = {id(group) for optimizer in self.optimizers for group in optimizer.param_groups}
        # A model has a dozen dicts a layer, and they are checked before each replay, so they are read in one go.
        self._dicts: list[dict[Any, Any]] = list(_HOOKS_OF_ALL_MODULES)
        unread = {id(module._non_persistent_buffers_set) for module in self.modules}
        self._holders: list[Holder] = []
        for found, holder in self.variables.holders:
            if found.is_in_a_model and isinstance(holder.owner, dict) and id(holder.owner) not in self._groups:
                self._dicts.append(holder.owner)
            elif id(holder.owner) not in unread:
                self._holders.append(holder)
        self._empty = [each for each in self._dicts if not each]
        # The keys of PyTorch's own tables say nothing new, and a hook gets another whenever a trial registers it.
        own = vars(nn.Module())
        tables = (each for module in self.modules for each in (vars(module), *map(vars(module).get, own)))
        fixed_keys = {*map(id, tables), *(id(state) for each in self.optimizers for state in each.state.values())}
        self._views: list[Iterable[object]] = [dict.values(each) for each in self._dicts if each]
        self._views += [dict.keys(each) for each in self._dicts if each and id(each) not in fixed_keys]
        self.values: list[object] = []  # of those dicts, at the last `fingerprint`
        self._hash = 0

    def knows(self, inputs: Flat) -> bool:
        """Whether it has all the models and functions among the inputs."""
        return inputs.whole.keys() <= self.variables.objects.keys()

    def watches_all_of(self, other: Surroundings, inputs: Flat) -> bool:
        """Whether it sees each change that the other sees, apart from those in the inputs, which each call compares."""
        parts = [*inputs.objects, *(tensor for tensor in inputs.tensors if not isinstance(tensor, nn.Parameter))]
        given = {*map(id, parts), *(id(vars(each)) for each in parts if hasattr(each, "__dict__"))}
        return all(owner in given for owner, _ in other._watched() - self._watched())

    def _watched(self) -> set[tuple[int, object]]:
        """The id of each owner of state, alone and with each name that is watched in it."""
        watched: set[tuple[int, object]] = {(id(tensor), None) for tensor in self.tensors}
        watched.update((id(weight), "grad") for weight in self.weights)
        for _, holder in self.variables.holders:
            watched.add((id(holder.owner), None))
            if holder.names is not None:
                watched.update((id(holder.owner), name) for name in holder.saved if holder.covers(name))
        return watched

    def fingerprint(self) -> Hashable:
        """What changes with any attribute of a model, with the address of any tensor, or with a weight's first hook."""
        hooks = *_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()
        values: list[object] = [hook for hook in hooks if not _is_ours(hook)]
        values += map(type, self.modules)
        for view in (*self._views, *map(dict.values, filter(None, self._empty))):
            values += view
        if len(values) != len(self.values) or any(map(is_not, values, self.values)):
            self.values = values
            self._hash = hash(tuple([repr(each) if type(each) in _VALUES else id(each) for each in values]))
        addresses = tuple(map(torch.Tensor.data_ptr, self.tensors))
        on_weights = tuple([id(each) for hooks_of in _HOOKS for each in map(hooks_of, self.weights)])
        return self._hash, addresses, tuple(map(_NEEDS_A_GRADIENT, self.tensors)), on_weights

    def changes(self) -> dict[tuple[int, Any], Any]:
        """The variables that have a new value, such as the batch. Learning rates are left out."""
        changed: dict[tuple[int, Any], Any] = {}
        for number, holder in enumerate(self._holders):
            for key in holder.changed_keys():
                if isinstance(holder, SequenceHolder):
                    changed[number, key] = list(holder.owner)  # type: ignore[call-overload]
                elif key != "lr" or id(holder.owner) not in self._groups:
                    changed[number, key] = holder.read().get(key)
        return changed

    @contextmanager
    def holding(self, values: Mapping[tuple[int, Any], Any]) -> Iterator[None]:
        """A context in which the variables of `changes` have these values."""
        with ExitStack() as undo:
            for (number, key), present in self.changes().items():
                if Flat(present).tensors:
                    self._holders[number].write(key, values[number, key])
                    undo.callback(self._holders[number].write, key, present)
            yield

    @contextmanager
    def capturable(self, rates: Sequence[torch.Tensor]) -> Iterator[None]:
        """A context in which the optimizers can be captured, and read their learning rates from these tensors."""
        saved: list[dict[str, Any]]
        saved = [{name: group[name] for name in ("lr", "capturable") if name in group} for group in self.groups]
        for group, old, rate in zip(self.groups, saved, rates, strict=True):
            group.update(dict.fromkeys(old, True), lr=rate)
        versions = [rate._version for rate in rates]
        try:
            yield
        finally:
            for group, old, rate, version in zip(self.groups, saved, rates, versions, strict=True):
                is_unchanged = group["lr"] is rate and rate._version == version
                group.update(old, lr=old["lr"] if is_unchanged else float(group["lr"]))

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]


def _is_ours(hook: object) -> bool:
    """Whether it only counts the updates for an audit or a tuning."""
    return str(getattr(hook, "__module__", "")).startswith("tcwork.")


def _may_be_trained(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, nn.Parameter))


@contextmanager
def with_aliases(modules: Sequence[nn.Module], aliases: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """A context in which the modules hold other tensors in place of the weights and buffers with these ids."""
    with ExitStack() as undo:
        for tensors in (each for module in modules for each in (module._parameters, module._buffers)):
            undo.callback(tensors.update, dict(tensors))
            tensors.update({name: aliases.get(id(tensor), tensor) for name, tensor in tensors.items()})
        yield
