"""Finds the iterations of a running loop, whoever wrote it, and the time that they wait for a `DataLoader`."""

from __future__ import annotations

import inspect
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from functools import partial, wraps
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tcwork.auditing.capture.watcher import hide_from_dynamo

_MOST_ACTORS = 16
_RETIRED_AFTER = 32  # events of others; it then belonged to an earlier stage, as Adam does before L-BFGS


class Event(IntEnum):
    """What can end an iteration. Only the highest that the loop has shown counts."""

    FORWARD = 0
    GENERATE = 1
    BACKWARD = 2
    UPDATE = 3


class Iterations:
    """An iteration ends when each optimizer has stepped, or without one, when each model has been called.

    Subclasses act on that. `count` starts again from 0 whenever a new optimizer or model shows up.
    """

    def __init__(self) -> None:
        self.kind, self.count = Event.FORWARD, -1
        self.device = torch.device("cpu")  # of the weights
        self.loading: Counter[DataLoader[Any]] = Counter()  # microseconds
        self.listeners: list[Callable[[Iterations], object]] = []  # called after `on_end`
        self._last_seen: dict[int, int] = {}
        self._events = self._last_end = 0
        self._loaders: dict[int, DataLoader[Any]] = {}  # by the id of the data set
        self._captured: list[Callable[[], None]] = []  # the events of a CUDA graph, which each replay repeats
        self._graphs: WeakKeyDictionary[Any, list[Callable[[], None]]] = WeakKeyDictionary()
        self._owner = os.getpid(), threading.get_ident()
        self._patches, self._forward_patch = ExitStack(), ExitStack()
        self._follows_generate = self._is_in_a_model = self._is_loading = False

    @property
    def actors(self) -> list[int]:
        """The ids of the optimizers or models."""
        return list(self._last_seen)

    def on_event(self) -> None:
        """Called at each event that counts, before `on_end`."""

    def on_end(self) -> None:
        """Called at the end of each iteration."""

    @property
    def needs_model_calls(self) -> bool:
        """Whether `on_call` is wanted in a loop that trains. Following the calls slows each layer a little."""
        return False

    def on_call(self, model: nn.Module) -> None:
        """Called before each call of a module from outside any other."""

    def on_loss(self, loss: torch.Tensor) -> None:
        """Called after each backward pass."""

    def on_epoch(self, loader: DataLoader[Any]) -> None:
        """Called when a loader starts again."""

    def on_generate(self, repeat: Callable[[], object]) -> None:
        """Called before each call of `generate`, with a function that makes that call."""

    @contextmanager
    def following(self) -> Iterator[None]:
        hide_from_dynamo(Iterations._note)
        with self._patches, self._forward_patch:
            self._patches.enter_context(register_optimizer_step_post_hook(self._after_an_update))
            self._patches.enter_context(register_module_parameter_registration_hook(self._follow_generate))
            self.wrap(torch.autograd, "backward", self._backward)
            self.wrap(DataLoader, "__iter__", self._load)
            self.wrap(_BaseDataLoaderIter, "__next__", self._load)
            self.wrap(nn.Module, "__call__", self._forward, self._forward_patch)
            if torch.backends.cuda.is_built():
                self.wrap(torch.cuda.CUDAGraph, "capture_end", self._end_capture)
                self.wrap(torch._C._CUDAGraph, "replay", self._replay)  # the base class, which `graphed` calls
            self._follow_generate()
            yield

    def stop(self) -> None:
        """Removes all hooks before `following` ends."""
        self._forward_patch.close()
        self._patches.close()

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any], stack: ExitStack | None = None) -> None:
        """Gives each call of this function to `wrapper`, ready to be made, while the loop is followed."""
        original = getattr(owner, name)

        @wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (name == "__call__" and self._is_in_a_model) or not self._is_ours():
                return original(*args, **kwargs)
            return wrapper(partial(original, *args, **kwargs))

        (stack or self._patches).enter_context(patch.object(owner, name, wrapped))

    def _is_ours(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    def _follow_generate(self, *_: object) -> None:
        mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
        if mixin and not self._follows_generate:
            self._follows_generate = True
            self.wrap(mixin, "generate", self._generate)

    def _forward(self, call: partial[Any], kind: Event = Event.FORWARD) -> Any:
        if kind == Event.FORWARD and not self._is_loading:
            self.on_call(call.args[0])
        was_inside, self._is_in_a_model = self._is_in_a_model, True
        try:
            output = call()
        finally:
            self._is_in_a_model = was_inside
        if not self._is_loading:
            self._note(kind, call.args[0], next(call.args[0].parameters(), None))
        return output

    def _generate(self, call: partial[Any]) -> Any:
        self.device = next((weight.device for weight in call.args[0].parameters()), self.device)
        self.on_generate(call)
        return self._forward(call, Event.GENERATE)

    def _backward(self, call: partial[Any]) -> None:
        if not self.needs_model_calls:
            self._forward_patch.close()
        loss = call.args[0] if call.args else None
        call()
        if isinstance(loss, torch.Tensor):
            value = loss.detach()
            self._captured.append(lambda: self.on_loss(value.clone())) if _is_capturing(loss) else self.on_loss(value)
            self._note(Event.BACKWARD, None, value)

    def _end_capture(self, call: partial[None]) -> None:
        self._graphs[call.args[0]], self._captured = self._captured, []
        call()

    def _replay(self, call: partial[None]) -> None:
        call()
        for event in self._graphs.get(call.args[0], ()):
            event()

    def _after_an_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._is_ours():
            if not self.needs_model_calls:
                self._forward_patch.close()
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            self._note(Event.UPDATE, optimizer, next(weights, None))

    def _load(self, call: partial[Any]) -> Any:
        source, start, was_loading = call.args[0], time.perf_counter(), self._is_loading
        if isinstance(source, DataLoader):
            self._loaders[id(source.dataset)] = source
            self.on_epoch(source)
        loader = source if isinstance(source, DataLoader) else self._loaders.get(id(source._dataset))
        self._is_loading = True
        try:
            return call()
        finally:
            self._is_loading = was_loading
            if loader is not None and not was_loading:
                self.loading[loader] += round((time.perf_counter() - start) * 1e6)

    def _note(self, kind: Event, actor: object, tensor: torch.Tensor | None) -> None:
        if kind < self.kind or tensor is None:
            return
        if _is_capturing(tensor):
            self._captured += [partial(self._note, kind, actor, tensor)] if kind >= Event.BACKWARD else []
            return
        with ExitStack() as stack:
            if inspect.isroutine(hook := sys.getprofile()):  # `graphed` would take our clock for the user's
                stack.callback(sys.setprofile, hook)
                sys.setprofile(None)
            self._count(kind, actor, tensor)

    def _count(self, kind: Event, actor: object, tensor: torch.Tensor) -> None:
        if kind > self.kind:
            self.kind, self._last_seen = kind, {}
        # Beyond so many, the loop makes them as it goes, and they count as one.
        key = id(actor) if id(actor) in self._last_seen or len(self._last_seen) < _MOST_ACTORS else 0
        is_new = key not in self._last_seen
        self._events += 1
        self._last_seen[key] = self._events
        self.device = tensor.device if is_new or tensor.is_cuda else self.device
        self.on_event()
        active = (seen for seen in self._last_seen.values() if seen > self._events - _RETIRED_AFTER)
        if is_new or min(active) > self._last_end:
            self.count, self._last_end = 0 if is_new else self.count + 1, self._events
            self.on_end()
            for listener in self.listeners:
                listener(self)


def _is_capturing(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())
