"""Proves on a real call that it can be captured, and then captures and replays it.

A capture that fails can leave the allocator and the random generator unusable, so none is tried without that proof.
"""

from __future__ import annotations

import gc
import random
import re
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from tcwork.auditing.capture.tensors import storage_id, tensors_in
from tcwork.auditing.capture.watcher import compiler_stance, hide_from_dynamo, operator_name, unwatched, watching
from tcwork.auditing.undo.frames import is_a_users_file, is_machinery, module_of
from tcwork.profiles.operators import READS_VALUES_BACK
from tcwork.tuning.graph_inputs import Code, Flat

# Their libraries wait for the GPU, or keep state on the host, where PyTorch does not see it. So may any extension.
_UNSAFE_OPERATORS = re.compile(
    r"(?!profiler::)\w+::|_?linalg_(?!vector_norm|cross)|cholesky|_?(cudnn_)?(rnn|ctc)|_?sparse"
)
_UNSAFE_FUNCTIONS = {
    *("synchronize", "set_stream", "elapsed_time", "empty_cache", "manual_seed", "get_rng_state", "set_rng_state"),
    *("print", "callHandlers", "time", "perf_counter", "_next_data"),  # a replay would skip them
    "trainer",  # Lightning's, whose counters are out of sight
}


class Rehearsal:
    """Watches one call, and says what would keep a graph from doing the same."""

    def __init__(self, device: torch.device, gradients: Container[int] = ()) -> None:
        self.obstacle = ""
        self.has_backward = False
        self.code: Code = {}
        self.has_a_host_seed = False  # for attention's dropout
        self.items: list[object] = []  # what `read` gave
        self._numbers: dict[int, torch.Tensor] = {}  # by their storages
        self.bytes = 0  # of all the outputs together
        self._device, self._gradients = device, gradients  # the storages of those from before the call

    def refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def run(self, function: Callable[[], Any]) -> Any:
        before = _host_random_state()
        hide_from_dynamo(Rehearsal._on_event)
        if sys.getprofile():
            self.refuse("a Python profiler is running")
        waits = _noticing_waits(self.refuse)
        with as_in_a_capture(), waits, watching(self._handle), noting_code(self.code, self._on_event):
            output = function()
        if _host_random_state() != before:
            self.refuse("it draws random numbers on the host")
        if not _has_room_for(self.bytes):
            self.refuse("the GPU has too little free memory")
        return output

    def read(self, tensor: torch.Tensor) -> object:
        """Does `Tensor.item` unnoticed."""
        with unwatched(), warnings.catch_warnings(action="ignore"):
            self.items.append(torch._C.TensorBase.item(tensor))
        return self.items[-1]

    def _on_event(self, frame: FrameType, event: str, builtin: Any) -> None:
        name = frame.f_code.co_name if event == "call" else builtin.__name__ if event == "c_call" else ""
        if name in _UNSAFE_FUNCTIONS and not module_of(frame).startswith(("torch._dynamo", "torch._inductor")):
            self.refuse(f"it calls `{name}`")
        elif event == "call" and module_of(frame).startswith(("cupy", "numba")):
            self.refuse("it launches kernels on another library's stream")

    def _handle(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = operator(*args, **kwargs)
        name, arguments = operator_name(operator), (*args, *kwargs.values())
        inputs, outputs = tensors_in(*arguments), tensors_in(output)
        is_backward = bool(torch._C._current_autograd_node())
        self.has_backward |= is_backward
        self.bytes += 0 if operator.is_view else sum(tensor.nbytes for tensor in outputs)
        if name == "lift_fresh" and not args[0].dim():  # a Python number, as in `x[0] = 1`
            self._numbers[storage_id(args[0])] = args[0]
        tensors = [each for each in (*inputs, *outputs) if "copy" in name or storage_id(each) not in self._numbers]
        # Outside a capture, attention keeps its seed on the host.
        if "attention" not in name and any(tensor.device != self._device for tensor in tensors):
            self.refuse(f"`{name}` uses a tensor that is not on {self._device}")
        if "attention" in name and any(tensor.device != self._device for tensor in outputs):
            given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
            self.has_a_host_seed |= bool(given.get("dropout_p"))
        if name in READS_VALUES_BACK or (self.items and is_backward):  # which may depend on the number
            self.refuse("it waits for the GPU")
        if _UNSAFE_OPERATORS.match(name) or any(getattr(each, "is_sparse", False) for each in (*arguments, output)):
            self.refuse(f"`{name}` is not known to be safe in one")
        is_redrawn = is_backward and "backward" not in name and torch.Tag.nondeterministic_seeded in operator.tags
        if is_redrawn or any(isinstance(each, torch.Generator) for each in arguments):
            self.refuse(f"`{name}` needs random state that a graph does not follow")
        if any(storage_id(tensor) in self._gradients for tensor in inputs):
            self.refuse("it uses the gradients of the call before")
        return output


def as_in_a_capture() -> AbstractContextManager[object]:
    """A context in which Hugging Face's code does as in a capture, where it builds masks without reading them back."""
    module = sys.modules.get("transformers.utils.import_utils")
    return patch.object(module, "is_cuda_stream_capturing", lambda: True, create=True) if module else nullcontext()


@contextmanager
def noting_code(code: Code, on_event: Callable[[FrameType, str, Any], None] | None = None) -> Iterator[None]:
    """A context that adds what runs in it to `code`, apart from PyTorch, Python's own library and compiled code."""
    seen: dict[int, object] = {}

    def note(frame: FrameType, event: str, builtin: Any) -> None:
        if event == "call" and id(frame.f_code) not in seen:
            seen[id(frame.f_code)] = frame.f_code
            if _may_use_the_steps_state(frame):
                code[frame.f_code] = frame.f_globals
        if on_event:
            on_event(frame, event, builtin)

    hide_from_dynamo(note)
    with ExitStack() as undo:
        if not sys.getprofile():
            undo.callback(sys.setprofile, None)
            sys.setprofile(note)
        yield


def _may_use_the_steps_state(frame: FrameType) -> bool:
    package = module_of(frame).partition(".")[0]
    is_pythons = package in sys.stdlib_module_names and not is_a_users_file(frame.f_code.co_filename)
    is_compiled = any(name.startswith("__compiled_fn") for name in frame.f_code.co_names)
    return not (package in ("torch", "tcwork") or is_pythons or is_compiled or is_machinery(frame))


class Item:
    """Stands in for the result of `Tensor.item` in a capture. A call can return it, and any other use raises."""

    def __init__(self, tensor: torch.Tensor, uses: list[None]) -> None:
        self.tensor, self._uses = tensor.detach().clone(), uses  # in case the call catches the error

    def use(self, *_: object) -> Any:
        self._uses.append(None)
        raise TypeError("the number that it reads back can only be returned")


for _name in vars(float).keys() - {"__new__", "__getattribute__", "__getnewargs__", "__doc__"} | {"__index__"}:
    setattr(Item, _name, Item.use)


def replacing_item(device: object, handle: Callable[[torch.Tensor], object]) -> AbstractContextManager[object]:
    """A context in which this thread's calls of `Tensor.item` on that device go to `handle`."""
    thread, item = threading.get_ident(), torch.Tensor.item

    def either(tensor: torch.Tensor) -> object:
        return (handle if threading.get_ident() == thread and tensor.device == device else item)(tensor)

    return patch.object(torch.Tensor, "item", either)


class Graph:
    """A captured call. It has inputs of its own and gives copies of its outputs, so no tensor is ever overwritten."""

    def __init__(self, function: Callable[[Any], Any], inputs: Flat, stream: Any) -> None:
        with torch.inference_mode(False):  # so that they count writes
            own = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs.tensors]
        self.inputs, versions = Flat(inputs.rebuilt(own)), [tensor._version for tensor in own]
        output, self._replay = capture(lambda: function(self.inputs.value), stream)
        self.outputs = Flat(output)
        self._written = [number for number, tensor in enumerate(own) if tensor._version != versions[number]]
        self._memory = [tensor.data for tensor in own]  # a write to these is no concern of autograd's
        numbers = {id(tensor): number for number, tensor in enumerate(own)}
        self._passed_on = [numbers.get(id(tensor)) for tensor in self.outputs.tensors]

    @torch.no_grad()
    def replay(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        _copy(self._memory, tensors)
        self._replay()
        self.write_back(tensors)
        made = [tensor for tensor, number in zip(self.outputs.tensors, self._passed_on, strict=True) if number is None]
        copies = _clones(made)[::-1]
        return [copies.pop() if number is None else tensors[number] for number in self._passed_on]

    def replay_on(self, first: torch.Tensor) -> torch.Tensor:
        """Gives the one output for a new first input. The other inputs are as the last replay left them."""
        self._memory[0].copy_(first)
        self._replay()
        return self.outputs.tensors[0].clone()

    def write_back(self, tensors: Sequence[torch.Tensor]) -> None:
        """Gives the caller's tensors what the graph wrote to its own."""
        _copy([tensors[number] for number in self._written], [self._memory[number] for number in self._written])

    def detach(self) -> None:
        """Drops the outputs' autograd nodes, which would tie the weights to the capture's stream."""
        self.outputs = Flat(self.outputs.rebuilt([tensor.detach() for tensor in self.outputs.tensors], self._own()))

    def _own(self) -> dict[int, object]:
        return {id(each): each for each in self.inputs.objects}

    def result(self, inputs: Flat, tensors: Sequence[torch.Tensor]) -> Any:
        """What the function returns, with these tensors in it. An object that it passes on is the caller's own."""
        objects = dict(zip(map(id, self.inputs.objects), inputs.objects, strict=True))
        for item in (each for each in self.outputs.objects if isinstance(each, Item)):
            objects[id(item)] = tensors[self.outputs.numbers[id(item.tensor)]].item()
        return self.outputs.rebuilt(tensors, objects)


def capture(function: Callable[[], Any], stream: Any) -> tuple[Any, Callable[[], None]]:
    """Captures the call without running its kernels, and gives its output and a function that replays it."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    torch.clear_autocast_cache()  # the graph must make its own casts
    with on_stream(stream), compiler_stance("fail_on_recompile"):
        graph.capture_begin(pool, capture_error_mode="relaxed")  # a DataLoader's thread goes on pinning memory
        try:
            output = function()
        finally:
            torch.clear_autocast_cache()
            _end_capture(graph, pool)
    # Not `graph.replay`, at which a trial call stops: what this graph writes is known from its plain calls.
    return output, lambda: torch._C._CUDAGraph.replay(graph)


def new_stream(device: torch.device | None) -> Any:
    """A stream to capture on, if that device is the current GPU."""
    return torch.cuda.Stream() if device and device.index == torch.cuda.current_device() else None


@contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """A context whose work goes to another stream, in order with the work before and after it."""
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.current_stream().wait_stream(stream)


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # The allocator and the random generator still think that they are capturing, the latter until another ends.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            torch.zeros(1, device="cuda")
        raise


@contextmanager
def _noticing_waits(refuse: Callable[[str], None]) -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        refuse("it waits for the GPU")


def _has_room_for(size: int) -> bool:
    """Whether a graph's own memory leaves enough for plain calls. A call needs no more than the peak so far."""
    needed = 2 * min(size, torch.cuda.max_memory_allocated())
    if needed >= torch.cuda.mem_get_info()[0]:
        release_memory()
    return bool(needed < torch.cuda.mem_get_info()[0])


def release_memory() -> None:
    """Hands back the memory of graphs that are gone, which nothing else can use."""
    gc.collect()
    torch.cuda.empty_cache()


def _host_random_state() -> object:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def _clones(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if len(tensors) > 1 and all(tensor.is_floating_point() and tensor.itemsize > 1 for tensor in tensors):
        return list(torch._foreach_mul(tensors, 1))  # one call for all of a model's gradients
    return [tensor.clone() for tensor in tensors]


def _copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    by_dtype = defaultdict(list)  # one kernel copies all of one type
    for pair in zip(targets, sources, strict=True):
        by_dtype[pair[0].dtype].append(pair)
    for pairs in by_dtype.values():
        torch._foreach_copy_(*zip(*pairs, strict=True))
