"""Turns a few iterations of the running script into a step that `tc.tune` can repeat, with a batch to choose.

A *pass* is one run of the loop's body, one batch of a `Trainer`, or one call of `generate`. An iteration has several
if it accumulates gradients.
"""

from __future__ import annotations

import ast
import builtins
import copy
import random
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median_low, mode
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tcwork.auditing.capture.callers import own_attributes
from tcwork.auditing.capture.iterations import Event, Iterations
from tcwork.auditing.capture.profiler import synchronize
from tcwork.auditing.undo.batches import copy_of
from tcwork.tuning.scripts import sources
from tcwork.tuning.scripts.runs import Timing
from tcwork.tuning.scripts.sources import Position
from tcwork.tuning.scripts.stack import COMPREHENSIONS, LOOPS, trainer_on_the_stack
from tcwork.tuning.scripts.whole_step import names_in

_HOOK = "__tcwork_pass__"
_MOST_TOKENS = 16
_FEWEST_BATCHES, _MOST_BATCHES, _MOST_PASSES = 2, 6, 256
_SECONDS, _EVALUATING = 1.0, 3  # the second is times the usual iteration
_LARGEST_KEPT = 2**24  # elements of a tensor that the body leaves for the next pass


class Batch:
    """Data that was taken once. Its uses share one copy until they change it, since copying would add to their time."""

    def __init__(self, data: Any) -> None:
        self._data, self._copy = copy_of(data), None
        self._versions: list[object] = [object()]

    def use(self) -> Any:
        if self._versions != list(map(_version, tree_leaves(self._copy))):
            self._copy = copy_of(self._data)
            self._versions = list(map(_version, tree_leaves(self._copy)))
        return tree_map(lambda leaf: leaf, self._copy)


Pass = tuple[Callable[[Any], object], Batch]  # a function, and the data to call it with


class Step:
    """Repeats one iteration, or once after `use_batch`, another."""

    def __init__(self, iterations: list[list[Pass]], finish: Callable[[], object], items: Items) -> None:
        self._iterations, self._finish, self._items = iterations, finish, items
        self.numbers = list(range(max(len(iterations), _FEWEST_BATCHES)))  # of the iterations in use, the usual first
        self._chosen = 0

    def __call__(self) -> object:
        number, self._chosen, returned = self.numbers[self._chosen], 0, None
        self._items.number, self._items.taken = number, 0
        for run, batch in self._iterations[number % len(self._iterations)]:
            returned = run(batch.use())
        self._finish()
        return returned

    def use_batch(self, number: int) -> None:
        self._chosen = number % len(self.numbers)
        if number:  # the body may draw its batch at random
            seed_all(number)


class Items:
    """Stands in for `next`, so that a body which takes its batch from an iterator gets the same one again."""

    def __init__(self) -> None:
        self.lasting: list[object] = []  # the iterators that the body does not make itself
        self.number = self.taken = 0  # the iteration, and its items so far
        self._kept: dict[tuple[int, int], Batch] = {}

    def next(self, iterator: Any, *default: Any) -> Any:
        if not isinstance(iterator, _BaseDataLoaderIter) and not any(iterator is each for each in self.lasting):
            return next(iterator, *default)
        if (key := (self.number, self.taken)) not in self._kept:
            self._kept[key] = Batch(next(iterator, *default))
        self.taken += 1
        return self._kept[key].use()


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Recorder(Iterations):
    """Keeps the passes of a few iterations, and then calls `on_ready` at the start of the next one."""

    def __init__(self, timing: Timing, on_ready: Callable[[Step], None]) -> None:
        super().__init__()
        self._timing, self._on_ready = timing, on_ready
        within = max(round(_SECONDS * 1e6 / timing.wall_us), _FEWEST_BATCHES)
        self._wanted = max(min(_MOST_BATCHES, within, timing.count - 2), 1)
        # Late, since a narrow type can suit a new model and not a trained one, but with room left in a schedule.
        self._start = timing.first + max(min(within, timing.count - 4 * self._wanted), 0)
        self._ends, self._is_between, self._is_ready = 0, True, False
        self._iterations: list[list[Pass]] = []
        self._items, self._namespace = Items(), dict[str, Any]()
        self._finish: Callable[[], object] = lambda: None

    def hooked(self, unit: str, tree: ast.Module, loop: Position) -> CodeType:
        """The unit's code, with a call of ours at the start of the loop's body."""
        loops = (node for node in ast.walk(tree) if isinstance(node, LOOPS))
        node: Any = next(node for node in loops if (node.lineno, node.col_offset) == loop[1:])
        call: Any = ast.parse(f"not {_HOOK}()", mode="eval").body
        for part in ast.walk(call):
            ast.copy_location(part, node)
        if isinstance(node, COMPREHENSIONS):
            statements: list[Any] = [ast.copy_location(ast.Expr(node.elt), node)]
            targets = [each.target for each in node.generators]
            node.generators[-1].ifs.append(call)
        else:
            statements, targets = node.body, [node.target] if isinstance(node, ast.For) else []
            node.body = [ast.copy_location(ast.Expr(call), node), *statements]
        once: Any = ast.copy_location(ast.parse("for __once in [0]: pass").body[0], node)  # `continue` ends the pass
        once.body = [_InTheOpen().visit(each) for each in copy.deepcopy(statements)]
        body = sources.compiled(unit, ast.Module([once], []))
        hook = partial(self._before_the_body, body, set(names_in(targets, ast.Store)), set(names_in([node], ast.Store)))
        setattr(builtins, _HOOK, lambda: hook(sys._getframe(1)))
        return sources.compiled(unit, tree)

    def on_generate(self, repeat: Callable[[], object]) -> None:
        if self._timing.kind == Event.GENERATE.name and not self._is_ready:
            model, *args = repeat.args  # type: ignore[attr-defined]
            data = Batch((args, _for_a_short_answer(model, repeat.keywords)))  # type: ignore[attr-defined]
            self._iterations.append([(lambda given: model.generate(*given[0], **given[1]), data)])
            if len(self._iterations) >= self._wanted:
                self._hand_over()

    def on_end(self) -> None:
        self._ends, self._is_between = self._ends + 1, True
        if self._ends == self._timing.first and self._timing.framework:
            trainer = trainer_on_the_stack()[1]
            if self._timing.framework == "transformers":
                self._follow(trainer, "training_step", data_at=1)
                self._finish = partial(_update, trainer)
            else:
                self._follow(trainer.fit_loop.epoch_loop.automatic_optimization, "run", data_at=2)
                self._follow(trainer.fit_loop.epoch_loop.manual_optimization, "run", data_at=0)

    def _follow(self, owner: object, name: str, data_at: int) -> None:
        method = getattr(owner, name)

        def followed(*args: Any, **kwargs: Any) -> Any:
            def repeat(data: Any) -> object:
                return method(*args[:data_at], data, *args[data_at + 1 :], **kwargs)

            self._before_a_pass(lambda: (repeat, Batch(args[data_at])))
            return method(*args, **kwargs)

        setattr(owner, name, followed)

    def _before_the_body(self, body: CodeType, targets: set[str], stored: set[str], frame: FrameType) -> None:
        def repeat(variables: dict[str, Any]) -> None:
            self._namespace.update(variables)
            exec(body, self._namespace)

        def kept() -> Pass:
            visible = {name: value for name, value in frame.f_locals.items() if name in stored}
            return repeat, Batch({name: each for name, each in visible.items() if name in targets or _is_data(each)})

        def prepare() -> None:
            frame.f_globals["next"] = frame.f_globals.get("next", self._items.next)
            is_at_the_top = frame.f_locals is frame.f_globals
            self._namespace = frame.f_globals if is_at_the_top else frame.f_globals | dict(frame.f_locals)
            values = [value for value in self._namespace.values() if not isinstance(value, type)]
            values += [each for value in values for each in own_attributes(value).values()]
            self._items.lasting = [value for value in values if issubclass(type(value), Iterator)]

        self._before_a_pass(kept, prepare)

    def _before_a_pass(self, kept: Callable[[], Pass], prepare: Callable[[], None] = lambda: None) -> None:
        if self._ends < self._start or self._is_ready:
            return
        if self._is_between:
            if len(self._iterations) >= self._wanted:
                prepare()
                self._hand_over()
            self._iterations.append([])
        self._is_between = False
        if len(self._iterations[-1]) < _MOST_PASSES:
            self._iterations[-1].append(kept())

    def _hand_over(self) -> None:
        self._is_ready, passes = True, mode(map(len, self._iterations))
        step = Step([each for each in self._iterations if len(each) == passes], self._finish, self._items)
        if self._timing.kind != Event.GENERATE.name:
            step.numbers = self._usual(step)
        self.stop()
        self._on_ready(step)

    def _usual(self, step: Step) -> list[int]:
        """The iterations that do no more than the others, such as evaluating. The one of middling time comes first."""
        seconds, loaders = {}, {}
        for number in step.numbers * 2:  # the first round takes the items
            self.loading.clear()
            step.use_batch(number)
            synchronize()
            start = time.perf_counter()
            step()
            synchronize()
            seconds[number], loaders[number] = time.perf_counter() - start, len(self.loading)
        plain = [number for number in seconds if loaders[number] == min(loaders.values())]
        usual = median_low(seconds[number] for number in plain)
        return sorted((n for n in plain if seconds[n] <= _EVALUATING * usual), key=lambda n: abs(seconds[n] - usual))


class _InTheOpen(ast.NodeTransformer):
    """Makes the statements of a function run outside it."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Return | ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Break() if isinstance(node, ast.Return) else ast.Pass(), node)
        return node if isinstance(node, ast.FunctionDef | ast.ClassDef) else self.generic_visit(node)


def _version(leaf: object) -> object:
    """What differs once it has changed. Of most objects, that cannot be told."""
    if isinstance(leaf, torch.Tensor) and not (leaf.requires_grad or leaf.is_inference()):
        return leaf._version
    return leaf if isinstance(leaf, int | float | str | None) else object()


def _is_data(value: object) -> bool:
    """Whether it may be a position, or a batch that the pass before has fetched."""
    is_a_batch = isinstance(value, torch.Tensor) and not value.requires_grad and value.numel() <= _LARGEST_KEPT
    return is_a_batch or isinstance(value, int)


def _update(trainer: Any) -> None:
    """What Hugging Face's `Trainer` does after the passes of an iteration."""
    if trainer.args.max_grad_norm:
        trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm)
    trainer.optimizer.step()
    trainer.model.zero_grad()


def _for_a_short_answer(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The search calls `generate` dozens of times, and needs only a few tokens. The edited script makes them all."""
    config = options.get("generation_config") or model.generation_config
    is_long = (options.get("max_new_tokens") or config.max_new_tokens or 0) > _MOST_TOKENS
    return options | {"max_new_tokens": _MOST_TOKENS, "min_new_tokens": None} if is_long else options
