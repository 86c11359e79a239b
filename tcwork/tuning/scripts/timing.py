"""Times the script's own loop, and finds where that loop is and where lines can go in front of it."""

from __future__ import annotations

import ast
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.data import DataLoader

from tcwork.auditing.capture.iterations import Event, Iterations
from tcwork.auditing.capture.loaders import loader_notes, names_read_by, settings_of
from tcwork.tuning.graphs import WARM_UP_CALLS, outcomes
from tcwork.tuning.scripts.runs import Timing
from tcwork.tuning.scripts.sources import Position
from tcwork.tuning.scripts.stack import LOOPS, Stack, trainer_on_the_stack
from tcwork.tuning.scripts.whole_step import span_in

_WARM_UP, _FEWEST, _ENOUGH, _SECONDS, _MOST_SECONDS = WARM_UP_CALLS + 1, 4, 8, 1.0, 8.0
_PER_WORKER = 8  # iterations, since workers deliver in bursts and start with a full queue
_SHORT_EPOCH_S, _MOST_LOSSES = 4, 5000
_PAUSE = 5  # times the usual iteration: an evaluation, a checkpoint or a recompilation


class Timer(Iterations):
    def __init__(self, stack: Stack, on_enough: Callable[[], None], original: Timing | None = None) -> None:
        """`original` is the timing of the script as written, if this is an edited one."""
        super().__init__()
        self._stack, self._on_enough, self._original = stack, on_enough, original
        # The lines that were running while weights or optimizers were built.
        self._weight_lines: set[tuple[str, int]] = set()
        self._optimizer_lines: set[tuple[str, int]] = set()
        self._calls: dict[int, Position | None] = {}  # that made an object, by its id or that of a loader's data set
        self._marks: list[Any] = []
        self._before_generate: list[Any] = []
        self._waits: list[Counter[DataLoader[Any]]] = []  # of each iteration
        self._losses: list[torch.Tensor] = []
        self._loss: torch.Tensor | None = None
        self._loops: list[Position] | None = None  # around all the events of this iteration
        self._model_calls: list[Position | None] = []  # of this iteration
        self._found: dict[str, Any] = {}
        self._set_in_the_loop: set[str] = set()
        self._settings: dict[DataLoader[Any], list[str]] = {}  # of the data sets, when the loop began
        self._epoch = 0  # the iterations until workers were started again
        self._ends, self._start = 0, 0.0

    @contextmanager
    def following(self) -> Iterator[None]:
        with super().following(), register_module_parameter_registration_hook(self._after_a_weight):
            self.wrap(torch.optim.Optimizer, "__init__", self._build)
            self.wrap(torch.optim.Optimizer, "load_state_dict", self._resume)
            self.wrap(DataLoader, "__init__", self._build)
            self.wrap(torch.amp.GradScaler, "__init__", self._note_a_scaler)
            yield

    def _note_a_scaler(self, call: partial[None]) -> None:
        self._found["has_a_scaler"] = True
        call()

    def _after_a_weight(self, *_: object) -> None:
        self._weight_lines.update(self._stack.lines())

    def _build(self, call: partial[None]) -> None:
        call()
        built = call.args[0]
        self._calls[id(built)] = self._stack.call_of(type(built).__name__)
        if isinstance(built, DataLoader):  # Accelerate makes a new loader for the same data
            self._calls.setdefault(id(built.dataset), self._calls[id(built)])
        else:
            self._optimizer_lines.update(self._stack.lines())
        if isinstance(built, torch.optim.SGD):  # with `fused=True` alone, it fails once a layer is unfrozen
            self._calls[id(built)] = None

    def _resume(self, call: partial[None]) -> None:
        call()
        self._calls[id(call.args[0])] = None  # the checkpoint's options replace the constructor's

    @property
    def needs_model_calls(self) -> bool:
        return not self._original and (self.kind < Event.UPDATE or self.count < 2)

    def on_call(self, model: torch.nn.Module) -> None:
        if not self._original and self.count < 2 and next(model.parameters(), None) is not None:
            self._model_calls.append(self._stack.call_to(model))
            parts = (name.rpartition(".")[2] for name, _ in model.named_modules())
            self._found.setdefault("model_parts", set()).update(parts)

    def on_loss(self, loss: torch.Tensor) -> None:
        if self._loss is None and loss.numel() == 1:
            self._loss = loss
        self.on_event()  # so that a loop over the optimizers is not taken for the script's

    def on_generate(self, repeat: Callable[[], object]) -> None:
        if self.kind < Event.GENERATE:  # the script may make only this one call
            self._places()  # which parses the code, before the clock starts
            self._before_generate = [_mark(torch.cuda.is_initialized())]

    def on_epoch(self, loader: DataLoader[Any]) -> None:
        if _restarts(loader) and self._waits and loader in self._waits[-1]:
            self._epoch = self._epoch or self.count + 1

    def on_event(self) -> None:
        if self.count < 2:  # later iterations are timed
            loops = [position for position, node in self._stack.statements() if isinstance(node, LOOPS)]
            self._loops = [each for each in (loops if self._loops is None else self._loops) if each in loops]

    def on_end(self) -> None:
        self._ends += 1
        if self.count == 0:
            # A faster script may reach its next stage, such as another optimizer, and must be timed on the same one.
            if self._original and self._original.first == self._found.get("first"):
                self._on_enough()
            self._marks = self._before_generate if self.kind == Event.GENERATE else []
            self._waits, self._losses, self._before_generate, self._epoch = [], [], [], 0
            self._found["first"] = self._ends
        if self.count in (1, 2) or (self.kind == Event.GENERATE and self.count == 0):
            self._found |= self._places()
        if self._marks:
            self._waits.append(self.loading.copy())
        self._marks.append(_mark(self.device.type == "cuda"))
        self._losses += [] if self._loss is None else [self._loss]
        self._loss, self._loops, self._model_calls = None, None, []
        self.loading.clear()
        if self.count <= (1 if self.kind == Event.GENERATE else _WARM_UP):
            self._start = time.perf_counter()
        elif (seconds := time.perf_counter() - self._start) > _SECONDS:
            workers = max((loader.num_workers for loader in self._waits[-1]), default=0)
            # Starting workers costs a short epoch much of its time, so a whole one is timed.
            awaits_an_epoch = not self._epoch and seconds < _SHORT_EPOCH_S and any(map(_restarts, self._waits[-1]))
            wanted = _WARM_UP + max(_ENOUGH + _PER_WORKER * workers, self._epoch)
            if (self.count > wanted and not awaits_an_epoch) or seconds > _MOST_SECONDS:
                self._on_enough()

    def timing(self) -> Timing | None:
        """None if there were too few iterations to time."""
        if len(self._marks) <= (1 if self.kind == Event.GENERATE else _FEWEST):
            return None
        if torch.cuda.is_initialized():
            torch.cuda.synchronize(self.device if self.device.type == "cuda" else None)
        times = [_microseconds(*marks) for marks in pairwise(self._marks)]
        start = max(len(times) // 4, min(_WARM_UP, len(times) // 2))
        if 0 < self._epoch <= len(times) - _WARM_UP:
            start = _WARM_UP + (len(times) - _WARM_UP) % self._epoch
        steady, usual = list(zip(times, self._waits, strict=True))[start:], median(times[start:])
        kept = [(us, waits) for us, waits in steady if len(steady) < _ENOUGH or us - waits.total() < _PAUSE * usual]
        loading = sum((waits for _, waits in kept), Counter[DataLoader[Any]]())
        loader = max(loading, key=loading.__getitem__, default=None)
        wait_us = sum(waits[loader] for _, waits in steady) if loader is not None else 0  # also next to a pause
        wall_us = (sum(us for us, _ in kept) + wait_us - max(loading.values(), default=0)) / len(kept)
        calls = self._calls
        return Timing(
            wall_us=wall_us,
            paused=1 - wall_us * len(kept) / sum(us for us, _ in steady),
            pauses=len(steady) - len(kept),
            no_graph="" if "" in outcomes else next(iter(outcomes), "no two of its calls are alike"),
            kind=self.kind.name,
            count=self.count,
            losses=[float(loss) for loss in self._losses[:_MOST_LOSSES]],
            loader=self._loader_facts(loader, wait_us / len(kept), wall_us) if loader is not None else {},
            loader_call=calls.get(id(loader)) or calls.get(id(loader.dataset)) if loader is not None else None,
            optimizer_calls=[calls.get(actor) for actor in self.actors] if self.kind == Event.UPDATE else [],
            **self._found,
        )

    def _loader_facts(self, loader: DataLoader[Any], wait_us: float, wall_us: float) -> dict[str, Any]:
        facts = loader_notes(loader, wait_us, wall_us)
        has_changed = loader in self._settings and self._settings[loader] != settings_of(loader)
        may_change = has_changed or not self._set_in_the_loop.isdisjoint(names_read_by(loader))
        return facts | {"obstacle": "state"} if may_change and not loader.num_workers else facts

    def _places(self) -> dict[str, Any]:
        framework, trainer = trainer_on_the_stack()
        has_a_body = not framework and self.kind != Event.GENERATE
        loop = self._loops[-1] if self._loops and has_a_body else None
        place = _after_building(self._stack, self._weight_lines | (set() if framework else self._optimizer_lines))
        self._set_in_the_loop = set(_names_set_in(dict(self._stack.statements())[loop])) if loop else set()
        self._settings = {loader: settings_of(loader) for loader in self.loading}
        frame = place and self._stack.frame_at(place)
        return {
            "names": {*frame.f_locals} - {"torch"} | {*frame.f_globals} if frame else set(),  # definitions are global
            "loop": loop,
            "model_calls": list(dict.fromkeys(self._model_calls)),
            "place": place,
            "framework": framework,
            "options_class": type(trainer.args if framework == "transformers" else trainer).__name__,
            "units": self._stack.units(),
            "span": span_in(self._stack, loop, place) if loop and place and self.kind == Event.UPDATE else None,
        }


def _after_building(stack: Stack, made: set[tuple[str, int]]) -> Position | None:
    """The outermost running statement in which no model or optimizer was built."""
    statements = [(position, node) for position, node in stack.statements() if isinstance(node, ast.stmt)]
    for position, node in statements:
        if not any((position.unit, line) in made for line in range(node.lineno, (node.end_lineno or 0) + 1)):
            return position
    # A LightningModule may build its layers in `setup`.
    return statements[-1][0] if statements and trainer_on_the_stack()[0] else None


def _names_set_in(loop: ast.AST) -> Iterator[str]:
    """The variables that it assigns, also by item. Such attributes, and the setters that it calls, have a dot."""
    for node in ast.walk(loop):
        is_a_setter = isinstance(node, ast.Attribute) and node.attr.startswith("set_")
        if is_a_setter or isinstance(getattr(node, "ctx", None), ast.Store):
            target = node
            while isinstance(target, ast.Subscript):
                target = target.value
            yield f".{target.attr}" if isinstance(target, ast.Attribute) else getattr(target, "id", "")


def _restarts(loader: DataLoader[Any]) -> bool:
    return bool(loader.num_workers and not loader.persistent_workers)


def _mark(is_on_the_gpu: bool) -> Any:
    """The present time. An event does not make the host wait."""
    if not is_on_the_gpu:
        return time.perf_counter(), None
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return time.perf_counter(), event


def _microseconds(start: Any, end: Any) -> float:
    return float(start[1].elapsed_time(end[1]) * 1e3 if start[1] and end[1] else (end[0] - start[0]) * 1e6)
