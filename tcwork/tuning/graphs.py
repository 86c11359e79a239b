"""`graphed`: a step or a model's forward, replayed as a CUDA graph whenever that does the same as calling it."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tcwork.auditing.capture.tensors import storage_id, tensors_in
from tcwork.cuda.flags import allows_tf32
from tcwork.tuning import graph_capture
from tcwork.tuning.graph_capture import Graph, Item, Rehearsal, noting_code, replacing_item
from tcwork.tuning.graph_inputs import Code, Flat, Surroundings, with_aliases

WARM_UP_CALLS = 6  # after so many like calls, both passes are graphs
DEVICE_TYPE = "cuda"
GRAPHS_ATTRIBUTE = "_cuda_graphs"  # of a model
outcomes: deque[str] = deque(maxlen=64)  # for each recent kind of call, why it has no graph, or "" if it has one

_MOST_KINDS, _MOST_COUNTED = 8, 1000
_CALLS_TO_EVICT = 16  # of a further kind. Each eviction takes so many more, since a capture is slow


def graphed(function: Callable[..., Any], model: nn.Module | None = None) -> Callable[..., Any]:
    """Wraps a whole step, or with `model` its forward method, whose backward pass then becomes a graph too.

    New batches and learning rates are copied in. A call with other shapes, settings or Python values runs as written,
    and gets a graph of its own if it recurs. One that changes a Python variable never gets one, nor one that waits for
    the GPU, unless it is a step that only returns what `Tensor.item` gave it.
    """
    if model is None:
        graphs = Graphs(function, None)

        @functools.wraps(function)
        def step(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs) if _is_traced() else graphs.call(args, kwargs)

        return step
    if isinstance(function, MethodType):  # a deep copy binds a method to the copy
        return MethodType(graphed(function.__func__, model), function.__self__)
    allow_graphs(model)

    @functools.wraps(function)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = not _is_traced() and getattr(self, GRAPHS_ATTRIBUTE, None)
        if own and own.model is self and not own.lock.locked():
            return own.of_method(function).call((self, *args), kwargs)
        return function(self, *args, **kwargs)

    return forward


def allow_graphs(model: nn.Module) -> None:
    vars(model)[GRAPHS_ATTRIBUTE] = _ModelsGraphs(model)


@contextmanager
def borrowed(function: Callable[..., Any], model: nn.Module) -> Iterator[Graphs | None]:
    """Gives the model's graphs of a function, for this caller alone. None if it has none, or another has them."""
    own = getattr(model, GRAPHS_ATTRIBUTE, None)
    if not own or own.model is not model or not own.lock.acquire(blocking=False):
        yield None
        return
    try:
        yield own.of_method(function)
    finally:
        own.lock.release()


class _ModelsGraphs:
    """A model's graphs. The model holds them, so that they go when it goes, and its copies and pickles have none."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.of_method = model, functools.cache(lambda method: Graphs(method, model))
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()


def _is_traced() -> bool:
    """Whether something needs to see each operator."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


class Graphs:
    """The kinds of call that one function gets."""

    def __init__(self, function: Callable[..., Any], model: nn.Module | None) -> None:
        self._function, self._model = function, model
        self._thread, self._calls, self._fresh_starts, self._evictions = threading.get_ident(), 0, 0, 0
        self._code: Code = {}  # that was seen to run
        self._around: Surroundings | None = None
        self._counts: Counter[Hashable] = Counter()
        self._kinds: dict[Hashable, _Call] = {}

    def call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], replays: list[tuple[Graph, Flat]] | None = None
    ) -> Any:
        """If the call is a replay, its graph and its inputs are added to `replays`."""
        self._calls += 1
        if self._calls == 1:  # which makes the optimizer's state, and may import or compile
            self._thread = threading.get_ident()
        if self._calls == 1 or threading.get_ident() != self._thread:  # two replays at once would share their memory
            return self._function(*args, **kwargs)
        if self._around is None:
            with noting_code(self._code):
                output = self._function(*args, **kwargs)
            self._around = self._look_around(Flat((args, kwargs)))
            return output
        inputs = Flat((args, kwargs, self._around.changes()))
        has_gradients = (
            () if self._model is not None else tuple([weight.grad is None for weight in self._around.weights])
        )
        key = inputs.form, self._around.fingerprint(), _modes(), has_gradients
        if kind := self._kinds.get(key):
            kind.last_call = self._calls
            if (graph := kind.ready_graph(inputs)) and replays is not None:
                replays.append((graph, inputs))
            return kind.replay(graph, inputs) if graph else self._function(*args, **kwargs)
        if len(self._counts) > _MOST_COUNTED:
            self._counts.clear()
        self._counts[hash(key)] += 1
        if len(self._kinds) == _MOST_KINDS and self._counts[hash(key)] > _CALLS_TO_EVICT * (1 + self._evictions):
            del self._kinds[min(self._kinds, key=lambda each: self._kinds[each].last_call)]
            self._counts, self._evictions = Counter(), self._evictions + 1
        # Each fresh start waits longer, or two models that take turns would be captured over and over.
        is_due = self._counts[hash(key)] == max(2, self._fresh_starts)
        if not is_due or (len(self._kinds) == _MOST_KINDS and self._around.knows(inputs)):
            return self._function(*args, **kwargs)
        now = self._look_around(inputs)
        if not self._around.watches_all_of(now, inputs):
            self._start_afresh(now)
        elif len(self._kinds) < _MOST_KINDS:
            return self._rehearse(key, self._around, inputs, now)
        return self._function(*args, **kwargs)

    @contextmanager
    def repeating(self, model: nn.Module, state: Any, *, checks_each_call: bool) -> Iterator[Callable[[Any], Any]]:
        """Gives `function(model, tensor, state)` as a function of the tensor, for a loop that changes nothing else.

        After the first replay it checks nothing, and the graph works on its own copy of the state until the loop ends.
        """
        first_replay: list[tuple[Graph, Flat]] = []

        def call(tensor: torch.Tensor) -> Any:
            if first_replay:
                return first_replay[0][0].replay_on(tensor)
            if _is_traced():
                return self._function(model, tensor, state)
            return self.call((model, tensor, state), {}, None if checks_each_call else first_replay)

        yield call
        for graph, inputs in first_replay:
            graph.write_back(inputs.tensors)

    def _rehearse(self, key: Hashable, around: Surroundings, inputs: Flat, now: Surroundings) -> Any:
        kind = self._kinds[key] = (_Step if self._model is None else _Forward)(self._function, around, inputs)
        known = len(self._code)
        output = kind.rehearse(inputs, now, self._code)
        if len(self._code) > known and not kind.obstacle:
            later = self._look_around(inputs)
            if not now.watches_all_of(later, inputs):  # the new code uses state that the rehearsal did not compare
                self._start_afresh(later)
        return output

    def _look_around(self, inputs: Flat) -> Surroundings:
        return Surroundings([self._function, *inputs.whole.values(), *map(type, inputs.objects)], self._code)

    def _start_afresh(self, around: Surroundings) -> None:
        self._around, self._kinds, self._counts = around, {}, Counter()
        self._fresh_starts += 1


def _modes() -> Hashable:
    """The global settings that choose a call's kernels."""
    return (
        (torch.is_grad_enabled(), torch.is_autocast_enabled(DEVICE_TYPE), torch.get_autocast_dtype(DEVICE_TYPE)),
        (allows_tf32("matmul"), allows_tf32("cudnn")),
        (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic),
    )


class _Call:
    """One kind of call: it is rehearsed once, captured the next time, and from then on replayed."""

    def __init__(self, function: Callable[..., Any], around: Surroundings, inputs: Flat) -> None:
        self._function, self._around = function, around
        self._alive = around.values, inputs  # whose ids are in the key
        self._graph: Graph | None = None
        self.last_call = 0
        self.obstacle = "its first call raised an error"
        devices = (tensor.device for tensor in (*inputs.tensors, *around.tensors))
        self._device = next((device for device in devices if device.type == DEVICE_TYPE), None)
        self._stream = graph_capture.new_stream(self._device)

    def rehearse(self, inputs: Flat, now: Surroundings, code: Code) -> Any:
        """Makes a real call, and adds what it runs to `code`. `now` is what it could reach before."""
        args, kwargs, _ = inputs.value
        if self._device is None or self._stream is None:
            self._give_up("it does not run on the current GPU")
            return self._function(*args, **kwargs)

        def state() -> Hashable:
            rates = [group["lr"] for group in now.groups]
            return Flat((args, kwargs, rates)).identity, Flat(now.changes()).identity, now.fingerprint()

        def call(rehearsal: Rehearsal) -> Any:
            before, output = state(), rehearsal.run(lambda: self._function(*args, **kwargs))
            code.update(rehearsal.code)
            if state() != before:
                rehearsal.refuse("it changes a Python variable, which a replay would not")
            return output

        rehearsal, output = self._rehearse(call, inputs, self._device)
        if now.variables.has_hidden_state:
            rehearsal.refuse("it uses an iterator, a random generator or a NumPy array, which a replay would not read")
        self.obstacle = ""
        if rehearsal.obstacle:
            self._give_up(rehearsal.obstacle)
        return output

    def ready_graph(self, inputs: Flat) -> Graph | None:
        if not (self._graph or self.obstacle):
            try:
                self._graph = self._capture(inputs)
                outcomes.append("")
            except Exception as error:  # no kernel has run, so the call can still be made
                self._give_up(f"its capture raised {type(error).__name__}: {str(error).partition(chr(10))[0]}")
        return self._graph if self._is_free() else None

    def replay(self, graph: Graph, inputs: Flat) -> Any:
        return graph.result(inputs, self._replay(graph, inputs.tensors))

    def _on_own_inputs(self, value: Any) -> Any:
        args, kwargs, variables = value
        with self._around.holding(variables):
            return self._function(*args, **kwargs)

    def _give_up(self, reason: str) -> None:
        self.obstacle = reason
        outcomes.append(reason)

    def _is_free(self) -> bool:
        return True

    def _rehearse(self, call: Callable[[Rehearsal], Any], inputs: Flat, device: torch.device) -> tuple[Rehearsal, Any]:
        raise NotImplementedError

    def _capture(self, inputs: Flat) -> Graph:
        raise NotImplementedError

    def _replay(self, graph: Graph, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        raise NotImplementedError


class _Step(_Call):
    """A whole step, with its backward pass and its optimizers."""

    def _rehearse(self, call: Callable[[Rehearsal], Any], inputs: Flat, device: torch.device) -> tuple[Rehearsal, Any]:
        around = self._around
        gradients = tensors_in([weight.grad for weight in around.weights])  # kept, so that their ids are not reused
        rehearsal = Rehearsal(device, gradients=set(map(storage_id, gradients)))
        if not all(group.get("fused") or group.get("capturable") for group in around.groups):
            rehearsal.refuse("its optimizer is neither fused nor capturable")
        if {"param_groups", "lr"} <= around.variables.users_names:  # and would get a tensor in its place
            rehearsal.refuse("it uses its learning rate")
        if rehearsal.obstacle:
            return rehearsal, call(rehearsal)
        rates = [group["lr"] for group in around.groups]
        self._rates = [torch.zeros((), device=device).fill_(rate) for rate in rates]
        with around.capturable(self._rates), replacing_item(device, rehearsal.read):
            output = call(rehearsal)
        returned, self._reads = set(map(id, tree_leaves(output))), len(rehearsal.items)
        if not returned.issuperset(map(id, rehearsal.items)):
            rehearsal.refuse("it waits for the GPU")
        is_changed = any(group["lr"] is not rate for group, rate in zip(around.groups, rates, strict=True))
        if is_changed or returned.intersection(map(id, self._rates)):  # by a library's code
            rehearsal.refuse("it uses its learning rate")
        given = [*inputs.tensors, *(() if rehearsal.has_backward else Flat(output).tensors)]
        if any(tensor.requires_grad for tensor in given):
            rehearsal.refuse("it takes or returns a tensor that needs a gradient")
        return rehearsal, output

    def _capture(self, inputs: Flat) -> Graph:
        weights = self._around.weights
        before = [weight.grad for weight in weights]
        for weight in filter(lambda weight: weight.requires_grad, weights):
            # An old loss keeps the weight's autograd node alive, and with it the stream of its call, which a capture
            # may not touch. A change of dtype is the one thing that drops that node.
            data, weight.data = (
                weight.data,
                weight.new_empty(0, dtype=torch.half if weight.itemsize > 2 else torch.float),
            )
            weight.data = data
        items, uses = list[weakref.ref[Item]](), list[None]()

        def stand_in(tensor: torch.Tensor) -> Item:
            items.append(weakref.ref(item := Item(tensor, uses)))
            return item

        try:
            with self._around.capturable(self._rates), replacing_item(self._device, stand_in):
                graph = Graph(self._on_own_inputs, inputs, self._stream)
            self._gradients = [weight.grad for weight in weights]
        finally:
            for weight, gradient in zip(weights, before, strict=True):
                weight.grad = gradient
        graph.detach()
        # Where one was kept, the plain call that follows puts a number in its place.
        is_kept = any(item() is not None for item in items)
        if uses or is_kept or sum(type(each) is Item for each in graph.outputs.objects) != self._reads:
            raise RuntimeError("it does more with a number that it reads back than return it")
        self._changed = [old is not new for old, new in zip(before, self._gradients, strict=True)]
        return graph

    def _replay(self, graph: Graph, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        for rate, group in zip(self._rates, self._around.groups, strict=True):
            rate.fill_(group["lr"])
        outputs: list[torch.Tensor] = graph.replay(tensors)
        for weight, gradient, is_changed in zip(self._around.weights, self._gradients, self._changed, strict=True):
            if is_changed and weight.grad is not gradient:
                weight.grad = gradient
        return outputs


class _Forward(_Call):
    """A model's forward pass. Its backward pass is a graph of its own, for each set of outputs that get a gradient."""

    def _rehearse(self, call: Callable[[Rehearsal], Any], inputs: Flat, device: torch.device) -> tuple[Rehearsal, Any]:
        owned = {id(weight): weight for module in self._around.modules for weight in module.parameters(recurse=False)}
        self._weights = [weight for weight in owned.values() if weight.requires_grad]
        self._backwards: dict[Hashable, Graph | str] = {}  # or its obstacle, which is empty after a good rehearsal
        self._token = torch.empty(0)  # autograd holds it for as long as it needs the activations
        rehearsal = Rehearsal(device)
        output = call(rehearsal)
        if rehearsal.has_backward:
            rehearsal.refuse("it takes a derivative by itself")
        # A capture moves that seed to the GPU, and a backward pass outside one would read it from the host, and crash.
        if rehearsal.has_a_host_seed and torch.is_grad_enabled():
            rehearsal.refuse("this attention kernel's dropout needs both passes in one graph")
        return rehearsal, output

    def _capture(self, inputs: Flat) -> Graph:
        # The weights' own autograd nodes have hooks, and belong to another stream.
        buffers = [buffer for module in self._around.modules for buffer in module.buffers(recurse=False)]
        aliases = {id(buffer): buffer.data for buffer in buffers}
        aliases |= {id(weight): nn.Parameter(weight.data) for weight in self._weights}
        with with_aliases(self._around.modules, aliases):
            graph = Graph(self._on_own_inputs, inputs, self._stream)
        self._sources = [*graph.inputs.tensors, *(aliases[id(weight)] for weight in self._weights)]
        nodes = _nodes_before(graph.outputs.tensors)
        if any(node.name() == "CompiledFunctionBackward" for node in nodes):
            raise RuntimeError("a compiled backward pass cannot be run twice")
        leaves = {id(node.variable) for node in nodes if node.name() == "torch::autograd::AccumulateGrad"}
        if not leaves <= set(map(id, self._sources)):
            raise RuntimeError("it trains a tensor that it does not reach through a module")
        return graph

    def _is_free(self) -> bool:
        return bool(self._token._use_count() == 1)

    def _replay(self, graph: Graph, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if not any(tensor.requires_grad for tensor in graph.outputs.tensors):
            return list(graph.replay(tensors))
        outputs: Sequence[torch.Tensor] = _Replay.apply(self, graph, self._token, *tensors, *self._weights)
        return outputs

    def backward(self, forward: Graph, gradients: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
        def differentiate(given: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
            pairs = [pair for pair in zip(forward.outputs.tensors, given, strict=True) if pair[1] is not None]
            outputs, wanted = [pair[0] for pair in pairs], [each for each in self._sources if each.requires_grad]
            found = torch.autograd.grad(outputs, wanted, [pair[1] for pair in pairs], True, allow_unused=True)
            # Autograd would copy each gradient that lacks its weight's layout, with a launch of its own.
            laid_out = (
                gradient.contiguous() if gradient is not None and source.is_contiguous() else gradient
                for gradient, source in zip(found, wanted, strict=True)
            )
            return [next(laid_out) if each.requires_grad else None for each in self._sources]

        inputs = Flat(list(gradients))
        graph = self._backwards.get(inputs.form)
        if graph == "" and not _is_traced():
            try:
                graph = self._backwards[inputs.form] = Graph(differentiate, inputs, self._stream)
            except Exception as error:
                graph = self._backwards[inputs.form] = str(error) or "failed"
        if isinstance(graph, Graph):
            return graph.result(inputs, graph.replay(inputs.tensors))  # type: ignore[no-any-return]
        with graph_capture.on_stream(self._stream):
            if graph is not None:
                return differentiate(gradients)
            rehearsal = Rehearsal(inputs.tensors[0].device)
            found: list[torch.Tensor | None] = rehearsal.run(lambda: differentiate(gradients))
            self._backwards[inputs.form] = rehearsal.obstacle
            return found


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Forward, graph: Graph, token: torch.Tensor, *tensors: torch.Tensor) -> Any:
        ctx.call, ctx.graph = call, graph
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        outputs = graph.replay(tensors[: len(graph.inputs.tensors)])
        captured = graph.outputs.tensors
        ctx.mark_non_differentiable(*(new for new, old in zip(outputs, captured, strict=True) if not old.requires_grad))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        ctx.saved_tensors  # noqa: B018  (it raises if they were freed)
        if torch.is_grad_enabled():
            raise RuntimeError("A graphed model has no second derivative. Take out the line with `graphed`.")
        return None, None, None, *ctx.call.backward(ctx.graph, gradients)


def _nodes_before(tensors: Sequence[torch.Tensor]) -> set[Any]:
    """The nodes of the autograd graph that leads to these tensors."""
    waiting, nodes = [tensor.grad_fn for tensor in tensors], set[Any]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return nodes
