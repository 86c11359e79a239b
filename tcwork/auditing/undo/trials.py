"""Makes the step's one real call, and then trial calls that all start from the state which that call left."""

from __future__ import annotations

import inspect
import random
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tcwork.auditing.capture import watcher
from tcwork.auditing.capture.tensors import storage_id, tensors_in
from tcwork.auditing.capture.watcher import hide_from_dynamo, unwatched
from tcwork.auditing.undo import frames
from tcwork.auditing.undo.batches import Batches
from tcwork.auditing.undo.objects import package_of
from tcwork.auditing.undo.side_effects import Cause, Stop, call_as_a_trial, guarding, stop_before
from tcwork.auditing.undo.tensors import TensorCopies
from tcwork.auditing.undo.variables import TRAINING_STATE, Found, Variables
from tcwork.cuda.flags import save_flags, save_random_state
from tcwork.model.errors import TcworkError, message_for

Step = Callable[[], object]

_MOST_UPDATES, _MOST_BATCHES = 16, 128  # a function that goes beyond these is a loop, and not a step
_UPDATES_OF_A_TRAINER = 3  # that an audit follows
_MOST_NAMED = 4
_NOTABLE_METHODS = {"numpy", "at", "append", "extend", "add", "update", "pop", "popleft", "remove", "clear"}
_WHOLE_RUN = "The function is a whole training or evaluation run, which is never repeated."


class Trials:
    """Calls a step once for real, and then repeats it and undoes the repeats.

    Use `first_call` once, and then `undoing` around all further calls. The first trial call is watched: each thing is
    saved just before the step can touch it. Later calls start from the same state, so they touch the same things, and
    can run at full speed.
    """

    def __init__(self, step: Step) -> None:
        self.step, self.calls = step, 0  # those that came to their end
        self.batches = Batches()
        self.updates: set[int] = set()  # how many optimizer steps a call was seen to make
        self.is_a_whole_run = False
        self.did_nothing = False  # whether the first call neither took a batch nor updated a weight
        self.lost: list[str] = []  # what changed, and could not be put back
        self.others = self._variables_of_other_threads()
        self.tensors, self.variables = TensorCopies(), Variables()
        self._obstacle: Stop | None = None
        self._restore_flags: Callable[[], object] = lambda: None
        self._random_restorers: list[Callable[[], object]] = []
        self._guarded: dict[int, tuple[Cause, str]] = {}
        self._new_objects: set[int] = set()
        self._seen_code: dict[tuple[int, int], tuple[CodeType, bool]] = {}
        self._machinery: FrameType | None = None  # what runs below this frame is not watched

    @property
    def has_company(self) -> bool:
        """Whether another thread works with PyTorch, and so would notice a change in its global switches."""
        return bool(self.others.instances(torch.Tensor) or "torch" in self.others.users_names)

    @property
    def is_undone(self) -> bool:
        """Whether all that the trial calls could have changed is known to be as it was."""
        return not (self.lost or self.variables.unchecked)

    @contextmanager
    def first_call(self, on_a_whole_run: Callable[[], None] = lambda: None) -> Iterator[None]:
        """A context for the real call, which it does not change."""
        updates = Counter[int]()
        before = self._reachable() if self.others.objects or "jax" in sys.modules else None
        is_followed, outer = True, set(frames.stack())  # a Trainer that calls the step is not a part of it

        def keeps_following() -> bool:
            nonlocal is_followed
            most = max(updates.values(), default=0)
            is_a_loop = most > _MOST_UPDATES or self.batches.count >= _MOST_BATCHES
            runs_a_trainer = any(frames.is_a_trainer_run(frame) for frame in frames.stack() if frame not in outer)
            self.is_a_whole_run = self.is_a_whole_run or is_a_loop or runs_a_trainer
            if is_followed and (is_a_loop or (self.is_a_whole_run and most >= _UPDATES_OF_A_TRAINER)):
                is_followed = False
                on_a_whole_run()
            return not self.is_a_whole_run or is_followed

        with _counting_updates(updates, keeps_following), self.batches.recording(keeps_following):
            yield
        self.calls, self.did_nothing = 1, not (updates or self.batches.count)
        self.updates.add(updates.total())
        self._obstacle = self._find_obstacle(before)

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Makes the watched call, and undoes it and all calls in the context. Raises `Stop` where it could not."""
        if self._obstacle:
            raise self._obstacle
        shared = {storage_id(part) for part in tensors_in(self.others.instances(torch.Tensor))}
        self.tensors = TensorCopies(shared, updates_weights=any(self.updates))
        self.variables = Variables(self._own_package(), self._save_arrays)
        self._restore_flags = save_flags()
        self._random_restorers = [
            save_random_state(),
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state(legacy=False)),
        ]
        try:
            # The first call has shown the step's own warnings.
            with guarding() as self._guarded, self.batches.repeating(), warnings.catch_warnings(action="ignore"):
                self.variables.add("", self.step)
                self.variables.add("the batch", self.batches.kept)
                self.variables.lay_tripwires()
                self._call_watched()
                self.tensors.copy_the_rest(even_if_read=False)
                yield
        except torch.OutOfMemoryError:
            raise Stop("memory", "A repeated call ran out of GPU memory, beside the copy of its state.") from None
        except ValueError as error:
            if self.tensors.locked and "read-only" in str(error):
                raise self._too_large_to_copy() from None
            raise
        finally:
            self._restore_despite_interrupts()

    def call(self, step: Step | None = None) -> object:
        """Makes one trial call of the step, or of a wrapper of it. `restore` must come before it."""
        self.batches.rewind()
        returned = call_as_a_trial(step or self.step)
        self.calls += 1
        return returned

    def rehearse(self, most: int, has_time: Callable[[], bool]) -> int:
        """Watches calls in a row, with no restore between them, and gives how many can safely be made so."""
        self.restore()
        for done in range(most):
            try:
                self._call_watched()
            except (Stop, Exception):  # a periodic save, or a schedule that has run out
                return max(done, 1)
            if not has_time():
                return done + 1
        return most

    def restore(self, *, is_last: bool = False) -> None:
        with ExitStack() as parts:  # in reverse order, and each even if another fails
            if is_last:
                parts.callback(self.tensors.unlock)
            parts.callback(self.tensors.restore, is_last=is_last)
            # Rewinding the global generators would make another thread draw its numbers twice.
            if self.tensors.draws_random_numbers or self.variables.may_draw_random_numbers or not self.others.objects:
                for restore in self._random_restorers:
                    parts.callback(restore)
            parts.callback(self._restore_flags)
            self.variables.restore(self.others, is_last=is_last)

    def results_in_variables(self) -> dict[str, object]:
        """What the last call left in the user's variables, outside models and optimizers."""
        written = (
            found
            for found in self.variables.objects.values()
            if issubclass(type(found.value), torch.Tensor)
            and not self.tensors.written.isdisjoint(map(storage_id, tensors_in(found.value)))
        )
        return {found.name: found.value for found in (*written, *self.variables.changes()) if not found.is_in_a_model}

    def caveats(self) -> list[str]:
        """What the report must say about the trial calls, as sentences."""
        said = []
        if self.lost:
            said.append(f"{_listed(self.lost)} changed during the repeated calls, and could not be put back.")
        if self.variables.unchecked:
            said.append(f"{_listed(self.variables.unchecked)} has too many items to save. A change inside one stays.")
        if self.batches.count and self.calls > 1:
            waited = f"{self.batches.seconds * 1e3:,.1f} ms"
            said.append(f"The DataLoader's batch was repeated, so the times leave out loading, which took {waited}.")
        return said

    def _find_obstacle(self, before: Variables | None) -> Stop | None:
        if self.is_a_whole_run:
            return Stop("training", _WHOLE_RUN)
        if sys.getprofile():
            return Stop("native", "A Python profiler is running, so the step cannot be watched.", "Stop it first.")
        if process_count() > 1:
            return Stop("thread", "Other ranks would hang if this one stopped repeating.", "Use a single process.")
        if before is None:
            return None
        if any(_is_a_donated_jax_array(found.value) for found in before.objects.values()):
            return Stop("native", "A repeated call would delete a JAX array.", "Leave out `donate_argnums`.")
        in_common = [found for found in before.changes() if self.others.covers(found)]
        in_common += [
            found
            for key, found in before.objects.items()
            if key in self.others.objects and issubclass(type(found.value), TRAINING_STATE)
        ]
        if in_common:
            return Stop("thread", f"Another thread uses `{in_common[0].name}` too, so it could not be put back.")
        return None

    def _reachable(self) -> Variables:
        variables = Variables(self._own_package())
        variables.add("", self.step)
        return variables

    def _own_package(self) -> str:
        """The name of the step's package, which counts as the user's code even if it is installed."""
        package = str(getattr(self.step, "__module__", "")).partition(".")[0]
        return "" if package in ("torch", "functools", "tcwork") or not inspect.isroutine(self.step) else package

    @staticmethod
    def _variables_of_other_threads() -> Variables:
        variables = Variables()
        for frame in frames.frames_of_other_threads():
            variables.add_code(frame.f_code, frame.f_globals)
            for name, value in list(frame.f_locals.items()) if frame.f_locals is not frame.f_globals else ():
                variables.add(name, value)
        return variables

    def _save_arrays(self, found: Found) -> None:
        if issubclass(type(found.value), torch.Tensor) or id(found.value) not in self.others.objects:
            self.tensors.add(found.name, found.value)

    def _call_watched(self) -> None:
        updates = Counter[int]()
        hide_from_dynamo(Trials._on_event)
        with ExitStack() as stack:
            stack.enter_context(_counting_updates(updates))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # backward hooks are watched too
            stack.enter_context(self.tensors.catching_writes())
            stack.callback(sys.setprofile, None)
            self._machinery = None
            sys.setprofile(self._on_event)
            self.call()
        self.updates.add(updates.total())

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if self._machinery:
            if event == "return" and frame is self._machinery:
                self._machinery = None
        elif event == "c_call":
            if id(function) in self._guarded:
                stop_before(*self._guarded[id(function)])
            elif function.__name__ in _NOTABLE_METHODS:
                self._before_a_method(function.__name__, function.__self__)
        elif event == "call":
            if id(frame.f_code) in self._guarded:
                stop_before(*self._guarded[id(frame.f_code)])
            key = id(frame.f_code), id(frame.f_globals)
            if key not in self._seen_code:
                self._seen_code[key] = frame.f_code, self._meet(frame)
            if self._seen_code[key][1]:
                self._machinery = frame
            elif frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
                self._meet_self(frame)

    def _before_a_method(self, name: str, owner: object) -> None:
        if name == "numpy" and isinstance(owner, torch.Tensor):
            with unwatched():
                self.tensors.before_an_export(owner)
        elif name == "at" and self.tensors.locked:  # a ufunc's, which writes even to a locked array
            raise self._too_large_to_copy()
        elif id(owner) in self.others.objects:
            stop_before("thread", f"change `{self.others.objects[id(owner)].name}` while another thread uses it")

    def _too_large_to_copy(self) -> Stop:
        arrays = _listed([name for name, _ in self.tensors.locked])
        reason = f"A repeated call was about to write to a NumPy array that is too large to copy ({arrays})."
        return Stop("memory", reason, "Move that out of the step.")

    def _meet(self, frame: FrameType) -> bool:
        """Saves what this code can touch, and gives whether it is machinery."""
        if frames.is_a_trainer_run(frame):
            raise Stop("training", _WHOLE_RUN)
        if name := self.variables.cached_functions.get(frame.f_code):
            stop_before("native", f"add a result to the cache of `{name}`")
        with unwatched():
            if frames.launches_own_kernels(frame):
                self.tensors.copy_the_rest(even_if_read=True)
            if frames.is_machinery(frame):
                return True
            if frames.module_of(frame) == watcher.__name__:  # below it there is only an operator
                return True
            if not frames.is_ours(frame):
                self.variables.add_code(frame.f_code, frame.f_globals)
                self.variables.lay_tripwires()
        return False

    def _meet_self(self, frame: FrameType) -> None:
        """Saves the object whose method runs in this frame, however the step came by it."""
        module = frames.module_of(frame)
        if frames.is_ours(frame):
            return
        owner = frame.f_locals.get("self")
        if id(owner) in self.variables.objects or id(owner) in self._new_objects:
            return
        kind = type(owner)
        if frame.f_code.co_name in ("__init__", "__setstate__"):
            self._new_objects.add(id(owner))
        elif issubclass(kind, TRAINING_STATE) or not (
            issubclass(kind, torch.Tensor) or module.partition(".")[0] in ("torch", *sys.stdlib_module_names)
        ):
            with unwatched():
                self.variables.add(kind.__name__, owner)
                self.variables.lay_tripwires()

    def _restore_despite_interrupts(self) -> None:
        interrupt = None
        while True:
            try:
                self.restore(is_last=True)
                break
            except KeyboardInterrupt as error:
                interrupt = error
            except Exception as error:
                raise TcworkError(f"The repeated calls could not all be undone ({message_for(error)}).") from error
        shared = (found.name for found in self.variables.changes() if self.others.covers(found))
        self.lost = [*self.tensors.lost(), *shared]
        self.tensors = TensorCopies()  # frees the copies now, and not whenever Python next collects its cycles
        if interrupt:
            raise interrupt


def _counting_updates(updates: Counter[int], then: Callable[[], object] = lambda: None) -> AbstractContextManager[Any]:
    """A context that counts the steps of each optimizer in this thread."""
    thread = threading.get_ident()

    def count(optimizer: object, *_: object) -> None:
        if threading.get_ident() == thread:
            updates[id(optimizer)] += 1
            then()

    hide_from_dynamo(count)
    vars(count)["_torchdynamo_disable"] = True  # else a compiled step would trace into it, and warn
    hook: AbstractContextManager[Any] = register_optimizer_step_post_hook(count)
    return hook


def process_count() -> int:
    distributed = torch.distributed
    return int(distributed.get_world_size()) if distributed.is_available() and distributed.is_initialized() else 1


def _is_a_donated_jax_array(value: Any) -> bool:
    is_from_jax = package_of(type(value).__module__).startswith("jax")
    return is_from_jax and hasattr(value, "is_deleted") and bool(value.is_deleted())


def _listed(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _MOST_NAMED:,} more" if len(distinct) > _MOST_NAMED else ""
    return ", ".join(f"`{name}`" for name in distinct[:_MOST_NAMED]) + more
