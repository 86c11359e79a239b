"""Runs the step again and again, each time from the same state and with some changes in force."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import nn

from tcwork.auditing.capture.callers import Callers, is_scripted, variables_of_the_caller
from tcwork.auditing.undo.device_asserts import raising_on_the_host
from tcwork.auditing.undo.side_effects import Stop
from tcwork.auditing.undo.trials import Trials
from tcwork.diagnosis.switches import STATIC_CACHE
from tcwork.tuning import Settings, graphs
from tcwork.tuning.compiler import eagerly, graphs_compiled
from tcwork.tuning.graph_capture import as_in_a_capture, release_memory
from tcwork.tuning.outputs import Outputs
from tcwork.tuning.patching import Key, Patcher, Setup, has_a_graph, key_of
from tcwork.tuning.randomness import without_dropout
from tcwork.tuning.survey import Survey, survey
from tcwork.tuning.timing import Machine
from tcwork.tuning.training import LossScaler, noting_losses

# A short step is timed several times back to back, as a loop would run it: the first call waits for a cold host.
_BURST_US, FINAL_BURST_US, _SHORTEST_BURST, _LONGEST_BURST = 20_000, 60_000, 5, 50
_REHEARSAL_SECONDS, _MOST_COMPILATIONS = 1, 10

Context = AbstractContextManager[object]
_NOT_SAMPLED = "it is neither greedy decoding nor sampling"


class NoGraph(Exception):
    """No call of the step could be captured."""


class Runner:
    def __init__(self, trials: Trials, machine: Machine, settings: Settings) -> None:
        self.trials, self.machine, self.settings = trials, machine, settings
        self.callers = Callers(settings.variables or variables_of_the_caller())
        self.own_name = self.callers.name_of_step(trials.step)  # empty for a lambda
        self.step_name = self.own_name or "step"
        self.patcher = Patcher(trials.step, self.step_name, self.callers)
        self.skips_dropout = False
        self.scaler = LossScaler(())
        # For each setup, the shortest time of a call, and the least share of it that the host took to queue its work.
        self.best_us: dict[Key, float] = {}
        self.host_shares: dict[Key, float] = {}
        self._longest_burst = 1
        self._captured: set[Key] = set()  # the setups whose graphs are ready
        self._has_tried_a_graph = False

    @property
    def models(self) -> dict[str, nn.Module]:
        """The modules that the step calls and that take hooks, by their expressions."""
        takes_hooks = (module for module in self.callers.outermost.values() if not is_scripted(module))
        return {self.callers.expression(module): module for module in takes_hooks}

    def name_of(self, optimizer: torch.optim.Optimizer) -> str:
        found = self.trials.variables.objects.get(id(optimizer))
        return self.callers.name_of(optimizer, found.name if found and found.name.isidentifier() else "optimizer")

    def allow_bursts(self, step_us: float, deadline: float) -> None:
        """Lets timings make several calls in a row. These are watched first, since they may do something new."""
        wanted = min(_LONGEST_BURST, round(2 * FINAL_BURST_US / max(step_us, 1)))  # a change may halve the time
        deadline = min(deadline, self.machine.now() + _REHEARSAL_SECONDS)
        if wanted >= _SHORTEST_BURST:
            self._longest_burst = self.trials.rehearse(wanted, lambda: self.machine.now() < deadline)

    def calls_in_a_row(self, wanted: int) -> int:
        """How many of so many calls can safely follow each other."""
        if self._longest_burst < wanted:
            self._longest_burst = self.trials.rehearse(wanted, lambda: True)
        return min(self._longest_burst, wanted)

    def is_ready(self, setup: Setup) -> bool:
        """Whether it can be timed without another capture."""
        return key_of(setup) in self._captured or not has_a_graph(setup)

    def keeps_dropout(self, setup: Setup) -> bool:
        """Whether its results come with dropout, which cannot be taken out of compiled code."""
        return self.skips_dropout and _compiles(setup)

    def drop_graphs(self, setup: Setup) -> None:
        if has_a_graph(setup):
            self.patcher.forget(key_of(setup))
            self._captured.discard(key_of(setup))

    def finish(self) -> None:
        """Lets go of all that a tuning should not keep alive."""
        self.callers.forget_the_caller()
        for key in self._captured:
            self.patcher.forget(key)
        if self._has_tried_a_graph and self.machine.device.type == "cuda":
            release_memory()

    def survey(self, setup: Setup) -> Survey:
        with self.prepared(setup) as step, eagerly():
            return survey(step, self.callers, self.machine.device.type, checks_values=not setup)

    def outputs(self, setup: Setup, *contexts: Context, batch: int = 0) -> Outputs:
        """What one call computes. With a loss scaler, that is the first call that does not overflow."""
        outputs = Outputs(hooks_modules=not any(candidate.hides_modules for candidate in setup))
        outputs.loss_scale = self.scaler.scale if _needs_a_scaler(setup) else 1
        collecting = outputs.collecting(self.models, self._weights())
        with self._comparable(setup, collecting, *contexts, noting_losses(outputs.losses)) as step:
            outputs.note_returned(step(batch))
            if not outputs.gradients:  # else they are running averages and metrics, which follow from the rest
                outputs.note_variables(self.trials.results_in_variables())
        if _needs_a_scaler(setup) and self.scaler.has_overflowed and self.scaler.scale >= 1:
            return self.outputs(setup)
        return outputs

    def losses(self, setup: Setup, steps: int, *contexts: Context) -> list[float]:
        """Trains for so many steps, on other batches if there are any."""
        losses: list[float] = []
        with self._comparable(setup, *contexts, noting_losses(losses)) as step:
            for number in range(steps):
                step(number)
        return losses

    def effects(self, setup: Setup, *, is_replayed: bool) -> Outputs:
        """What one call returns and does to the weights, with the setup's CUDA graphs or without."""
        self._capture(setup)
        outputs = Outputs()
        with self.prepared(setup) as step, outputs.collecting_updates(self._weights()):
            with nullcontext() if is_replayed else _without_graphs():
                outputs.note_returned(step())
            outputs.note_variables({} if self.trials.tensors.weights else self.trials.results_in_variables())
        return outputs

    def time(self, setup: Setup, burst_us: float = _BURST_US, retries: int = _MOST_COMPILATIONS) -> float:
        """The wall time of one call, in microseconds. A call that compiles is made again, so many times at most."""
        self._capture(setup)
        compiled = graphs_compiled()
        key, best_us = key_of(setup), self.best_us.get(key_of(setup), math.inf)
        calls = max(1, min(round(burst_us / max(best_us, 1)), self._longest_burst))
        with self.prepared(setup) as step:
            start = self.machine.now()
            step()
            host_us = (self.machine.clock() - start) * 1e6  # later calls may wait for earlier ones
            for number in range(1, calls):
                try:
                    step()
                except Stop:  # such as a save at each new best loss
                    self._longest_burst = number
                    break
            wall_us = (self.machine.now() - start) * 1e6 / calls
        if calls > self._longest_burst or (graphs_compiled() > compiled and retries > 0):
            return self.time(setup, burst_us, retries - 1)
        self.best_us[key] = min(wall_us, best_us)
        self.host_shares[key] = min(host_us / max(wall_us, 1), self.host_shares.get(key, 1))
        return wall_us

    @contextmanager
    def prepared(self, setup: Setup) -> Iterator[Callable[[], object]]:
        self.trials.restore()
        with self.patcher.applied(setup) as step, self.scaler.scaling() if _needs_a_scaler(setup) else nullcontext():
            yield partial(self.trials.call, step)

    @contextmanager
    def _comparable(self, setup: Setup, *contexts: Context) -> Iterator[Callable[[int], object]]:
        """Gives the step as a function of its batch's number, without dropout and without graphs."""
        use_batch = self.settings.use_batch or (lambda _: None)
        with self.prepared(setup) as step, ExitStack() as stack:
            if has_a_graph(setup):
                stack.enter_context(_without_graphs())
            elif any(candidate.costs_precision for candidate in setup):
                stack.enter_context(raising_on_the_host())
            if not _compiles(setup):
                stack.enter_context(eagerly())
                if self.skips_dropout:
                    stack.enter_context(without_dropout(self.trials.variables.instances(nn.RNNBase)))
            for context in contexts:
                stack.enter_context(context)

            def on_batch(number: int) -> object:
                if number:
                    stack.callback(use_batch, 0)
                    use_batch(number)
                return step()

            yield on_batch

    def _capture(self, setup: Setup) -> None:
        """Calls the step until the setup's CUDA graphs are ready."""
        if self.is_ready(setup):
            return
        graphs.outcomes.clear()
        self._has_tried_a_graph = True
        for _ in range(graphs.WARM_UP_CALLS):
            with self.prepared(setup) as step:
                step()
        if all(graphs.outcomes):
            self.drop_graphs(setup)
            unseen = _NOT_SAMPLED if STATIC_CACHE.id in key_of(setup) else "no two of its calls are alike"
            raise NoGraph(next(iter(graphs.outcomes), unseen))
        self._captured.add(key_of(setup))

    def _weights(self) -> dict[str, torch.Tensor]:
        names = {
            id(weight): name if len(self.callers.models) == 1 else f"{expression}.{name}"
            for expression, model in self.callers.models.items()
            for name, weight in model.named_parameters()
        }
        return {
            names.get(id(leaf), f"tensor {number}, of shape {list(leaf.shape)}"): leaf
            for number, leaf in enumerate(self.trials.tensors.weights)
        }


def _needs_a_scaler(setup: Setup) -> bool:
    return any(candidate.needs_a_scaler for candidate in setup)


def _compiles(setup: Setup) -> bool:
    return any(candidate.compiles for candidate in setup)


@contextmanager
def _without_graphs() -> Iterator[None]:
    """A context in which graphed code launches its kernels one by one, as it does whenever they are watched."""
    with raising_on_the_host(), as_in_a_capture():
        yield
