"""Runs the candidates' lines on the user's own objects. Taking them out again leaves what training did meanwhile."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from tcwork.auditing.capture.callers import Callers, is_scripted
from tcwork.cuda.flags import keeping_flags
from tcwork.tuning.candidates import Candidate, in_order
from tcwork.tuning.graphs import GRAPHS_ATTRIBUTE

_FILE = str(Path(__file__).with_name("<tuning.code>"))  # in our folder, so that it is not taken for the user's source
_WRAPPERS = "forward", "_sample", GRAPHS_ATTRIBUTE
# The settings of timm's layers and of Hugging Face's configs that a line can change.
_SETTINGS = "fused_attn", "_attn_implementation_internal", "_experts_implementation_internal"
_COUNTS_ON_THE_GPU = WeakTensorKeyDictionary()  # by the optimizer's own count on the host

Setup = Sequence[Candidate]
Key = tuple[str, ...]
Step = Callable[[], object]


def key_of(setup: Iterable[Candidate]) -> Key:
    return tuple(sorted(candidate.id for candidate in setup))


def has_a_graph(setup: Iterable[Candidate]) -> bool:
    return any(candidate.is_a_graph for candidate in setup)


class Patcher:
    """Each run of a setup gets the wrappers of its first, since new ones would be compiled and captured anew."""

    def __init__(self, step: Step, step_name: str, callers: Callers) -> None:
        self._step, self._step_name, self._callers = step, step_name, callers
        self._defined: set[str] = set()
        self._definitions: dict[str, Any] = {"torch": torch}
        self._steps: dict[Key, Step] = {}
        self._wrappers: dict[Key, list[tuple[object, str, object]]] = {}

    @contextmanager
    def applied(self, setup: Setup) -> Iterator[Step]:
        """Gives the step, wrapped where a line wraps it."""
        modules = {module for model in self._callers.models.values() for module in model.modules()}
        owners: list[object] = [module for module in modules if not is_scripted(module)]
        owners += {*map(type, owners)}
        marks = [mark for candidate in setup for mark in candidate.marks]
        with ExitStack() as undo:
            undo.enter_context(_keeping([*owners, *_configs_of(modules)], *_WRAPPERS, *_SETTINGS, *marks))
            if any(candidate.is_global for candidate in setup):
                undo.enter_context(keeping_flags())
            variables = self._variables(setup)
            for candidate in in_order(setup):
                undo.enter_context(_keeping_options(candidate.optimizers))
                step = variables[self._step_name]
                exec(compile(candidate.statements, _FILE, "exec"), variables)
                if candidate.context and variables[self._step_name] is step:  # the lines show it as a block
                    variables[self._step_name] = eval(candidate.context, variables)(step)
            self._use_first_wrappers(setup, owners)
            yield self._steps.setdefault(key_of(setup), variables[self._step_name])

    @contextmanager
    def in_force(self, setup: Setup) -> Iterator[Step]:
        """Like `applied`, and the user's own reference to the step gets the changes too."""
        with ExitStack() as stack:
            step = stack.enter_context(self.applied([candidate for candidate in setup if not candidate.context]))
            for candidate in setup:
                if candidate.context:
                    stack.enter_context(eval(candidate.context, self._variables(setup)))
                    if candidate.costs_precision:
                        # Autocast keeps its casts of the weights until it ends, and would hide their updates.
                        torch.set_autocast_cache_enabled(False)
            yield step

    def forget(self, key: Key) -> None:
        """Drops a setup's wrappers, and so the memory of its CUDA graphs."""
        self._steps.pop(key, None)
        self._wrappers.pop(key, None)

    def _variables(self, setup: Setup) -> dict[str, Any]:
        for text in (text for candidate in setup for text in candidate.definitions if text not in self._defined):
            exec(compile(text, _FILE, "exec"), self._definitions)
            self._defined.add(text)
        return {self._step_name: self._step, **self._callers.variables, **self._definitions}

    def _use_first_wrappers(self, setup: Setup, owners: list[object]) -> None:
        wrapping = [candidate for candidate in setup if candidate.marks]
        key = key_of(setup if has_a_graph(wrapping) else wrapping)
        now = [(owner, name, vars(owner)[name]) for owner in owners for name in _WRAPPERS if name in vars(owner)]
        for owner, name, first in self._wrappers.setdefault(key, now) if wrapping else ():
            if name in vars(owner):
                _set(owner, name, first)


def _configs_of(modules: Iterable[nn.Module]) -> list[object]:
    configs = [vars(module).get("config") for module in modules]
    configs += [getattr(config, name) for config in configs for name in getattr(config, "sub_configs", ())]
    return [*{id(config): config for config in configs if hasattr(config, "save_pretrained")}.values()]


@contextmanager
def _keeping(owners: Iterable[object], *names: str) -> Iterator[None]:
    saved = [(owner, name, vars(owner).get(name, ...)) for owner in owners for name in names]
    try:
        yield
    finally:
        for each in saved:
            _set(*each)


def _set(owner: Any, name: str, value: object) -> None:
    """Sets an attribute, or with `...` removes it, past any method of the owner's own."""
    if vars(owner).get(name, ...) is not value:
        base: Any = type if isinstance(owner, type) else object
        base.__delattr__(owner, name) if value is ... else base.__setattr__(owner, name, value)


@contextmanager
def _keeping_options(optimizers: Sequence[torch.optim.Optimizer]) -> Iterator[None]:
    """Restores how optimizers compute, and where they count their steps."""
    groups = [group for optimizer in optimizers for group in (optimizer.defaults, *optimizer.param_groups)]
    saved = [{name: group[name] for name in ("fused", "foreach", "capturable") if name in group} for group in groups]
    on_the_host = [
        (state, state["step"], weight.device)
        for optimizer in optimizers
        for weight, state in optimizer.state.items()
        if "step" in state and state["step"].device != weight.device
    ]
    for state, count, device in on_the_host:  # always to the same address, or a CUDA graph would be captured anew
        if count not in _COUNTS_ON_THE_GPU:
            _COUNTS_ON_THE_GPU[count] = count.to(device)
        state["step"] = _COUNTS_ON_THE_GPU[count].fill_(count)
    # Fused SGD notes that it has checked its weights. Each trial would do so anew, and so change a variable.
    checked, note = [each for each in optimizers if type(each) is torch.optim.SGD], "_need_device_dtype_check_for_fused"
    try:
        with _keeping(checked, note):
            for optimizer in checked:
                setattr(optimizer, note, False)
            yield
    finally:
        for group, options in zip(groups, saved, strict=True):
            group.update(options)
        for state, count, _ in on_the_host:
            state["step"] = count.copy_(state["step"])
