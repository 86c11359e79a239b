"""Notes what the profiler cannot see of each operator: its place, its inputs' origins, addresses and flags."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from tcwork.auditing.capture.callers import Callers, call_step
from tcwork.auditing.capture.non_finite import NonFiniteSearch
from tcwork.auditing.capture.tensors import is_list_of_numbers, is_strided, storage_id, tensors_in
from tcwork.auditing.capture.watcher import operator_name, watching
from tcwork.cuda.flags import allows_tf32
from tcwork.kinds.matmul.operators import MATMULS
from tcwork.model.dtypes import dtype_named
from tcwork.model.operator_call import OperatorCall
from tcwork.model.place import Place
from tcwork.profiles.notes import ATTENTION, signature
from tcwork.profiles.operators import READS_VALUES_BACK, kind_of_call

# These call their matmuls in C++, where the observer does not see them.
HIDES_MATMULS = re.compile(
    r"_euclidean_dist|_transformer_encoder_layer_fwd|_native_multi_head_attention|_trilinear|addbmm_?|linalg_matrix_exp"
)


@dataclass(slots=True)
class ObservedCall:
    call: OperatorCall
    place: Place
    facts: dict[str, Any]
    is_backward: bool
    module: torch.nn.Module | None
    device_type: str


class Observer:
    def __init__(self, callers: Callers, non_finite: NonFiniteSearch | None = None) -> None:
        self.log: list[ObservedCall] = []
        self.callers = callers
        self.first_non_finite: dict[str, Any] | None = None
        self.failure: tuple[ObservedCall, Exception] | None = None
        self.saw_autocast = False
        self.waits: list[Place] = []  # where the host waits for the GPU
        self._non_finite, self._watching = non_finite, ExitStack()
        self._forward_places: dict[int, Place] = {}  # by the sequence number of the autograd node
        # Each shape of matmul has a bit, and each storage the bits of the matmuls that its values come from.
        self._bits: dict[str, int] = {}
        self._origins: dict[int, int] = {}
        self._read_by_host = 0

    def run(self, step: Callable[[], object]) -> object:
        with self.observing() as results:
            results.append(call_step(step))
        return results[0]

    @contextmanager
    def observing(self) -> Iterator[list[object]]:
        """A context that is observed. It gives a list for the result, if there is one."""
        results: list[object] = []
        with self._watching:
            self._watching.enter_context(watching(self._handle))
            yield results
        if self._non_finite and (found := self._non_finite.first(results[0] if results else None)):
            self.first_non_finite = found | {"has_autocast": self.saw_autocast}
        self._non_finite = None  # it holds memory on the GPU

    def stop(self) -> None:
        """Lets the rest of the step run unobserved."""
        self._watching.close()

    def notes(self) -> dict[str, Any]:
        """What was observed, in the form that `profiles.notes` reads."""
        numbers = {place: number for number, place in enumerate(dict.fromkeys(seen.place for seen in self.log))}
        calls: dict[str, list[dict[str, Any]]] = {}
        others: dict[str, list[int]] = {}
        for seen in self.log:
            facts = seen.facts | {"place": numbers[seen.place]}
            if kind_of_call(seen.call):
                calls.setdefault(signature(seen.call), []).append(facts)
            else:
                others.setdefault(seen.call.name, []).append(numbers[seen.place])
            if _is_attention_forward(seen.call.aten_name):
                calls.setdefault(ATTENTION, []).append(facts)
        places = [place.to_dict() for place in numbers]
        waits = [numbers[place] for place in dict.fromkeys(self.waits)]
        return {"calls": calls, "others": others, "places": places, "waits": waits, "non_finite": self.first_non_finite}

    def _handle(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        node = torch._C._current_autograd_node()
        place, inputs = self._place(node), tensors_in(*args, *kwargs.values())
        if self._non_finite and node and "AccumulateGrad" in node.name():
            self._non_finite.note_gradient(inputs)
        if operator.is_view:
            if operator_name(operator) == "lift_fresh" and inputs and inputs[0].is_cuda:  # torch.tensor has copied it
                self.waits.append(place)
            return operator(*args, **kwargs)

        call = described(f"aten::{operator_name(operator)}", args)
        device_type = inputs[0].device.type if inputs else ""
        seen = ObservedCall(call, place, self._facts(operator, args), bool(node), self.callers.innermost, device_type)
        self.log.append(seen)
        origins = self._follow_origins(seen, inputs)
        checked = self._non_finite.check_inputs(call, inputs) if self._non_finite else []
        try:
            output = operator(*args, **kwargs)
        except Exception as error:
            self.failure = seen, error
            raise
        outputs = tensors_in(output)
        if _waits_for_the_gpu(call.aten_name, args, kwargs, inputs, outputs):
            self.waits.append(place)
        self._origins |= dict.fromkeys(map(storage_id, outputs), origins)
        if self._non_finite:
            self._non_finite.check_outputs(call, place, bool(node), checked, outputs)
        return output

    def _place(self, node: Any) -> Place:
        place = self.callers.place(is_backward=bool(node))
        if not node:
            # Autograd has made this operator's node just before, if it needs one.
            self._forward_places.setdefault(torch.autograd._get_sequence_nr() - 1, place)
        elif not place.module:  # else a checkpointed module is running again
            return self._forward_places.get(node._sequence_nr(), Place())
        return place

    def _follow_origins(self, seen: ObservedCall, inputs: list[torch.Tensor]) -> int:
        origins = self._read_by_host
        for tensor in inputs:
            origins |= self._origins.get(storage_id(tensor), 0)
        if seen.call.aten_name == "_local_scalar_dense":
            self._read_by_host |= origins  # anything later may depend on it
        if seen.call.aten_name in MATMULS:
            bit = self._bits.setdefault(signature(seen.call), 1 << len(self._bits))
            seen.facts["is_independent"] = not origins & bit
            origins |= bit
        return origins

    def _facts(self, operator: Any, args: tuple[Any, ...]) -> dict[str, Any]:
        name = operator_name(operator)
        if name == "_safe_softmax" and not _allows_fused_attention():
            return {"backend": "math"}
        is_cudnns = "convolution" in name or "_cudnn_rnn" in name
        if name not in MATMULS and not is_cudnns and not HIDES_MATMULS.fullmatch(name):
            return {}
        device_type = args[0].device.type if isinstance(args[0], torch.Tensor) else "cuda"
        # Down here autocast always looks off; this restores the state in which the call was made.
        with torch.overrides.enable_reentrant_dispatch():
            autocast = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        self.saw_autocast |= bool(autocast)
        if name in MATMULS:
            return _matmul_facts(operator, args, autocast)
        if not is_cudnns:
            return {"tf32": allows_tf32("matmul")}
        return {"tf32": allows_tf32("cudnn"), "cudnn": bool(torch.backends.cudnn.enabled)}


def described(name: str, args: tuple[Any, ...]) -> OperatorCall:
    """Describes an operator call as the profiler would."""
    call = OperatorCall(name)
    for argument in args:
        is_tensor = is_strided(argument)
        is_value = isinstance(argument, int | float | torch.dtype) or is_list_of_numbers(argument)
        call.dims.append(list(argument.shape) if is_tensor else [])
        call.strides.append(list(argument.stride()) if is_tensor else [])
        call.types.append(str(argument.dtype) if is_tensor else "")
        call.values.append(str(argument) if is_value else "")
    return call


def _waits_for_the_gpu(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[torch.Tensor], outputs: list[torch.Tensor]
) -> bool:
    if name in ("_to_copy", "copy_"):
        is_blocking = not (kwargs.get("non_blocking") or any(args[2:]))
        return is_blocking and len({tensor.is_cpu for tensor in (*inputs, *outputs)}) > 1
    by_a_mask = name == "index" and any(tensor.dtype == torch.bool for tensor in inputs[1:])
    return (name in READS_VALUES_BACK or by_a_mask) and bool(inputs) and not inputs[0].is_cpu


def _is_attention_forward(name: str) -> bool:
    return name == "_safe_softmax" or (name.startswith("_scaled_dot_product") and "backward" not in name)


def _matmul_facts(operator: Any, args: tuple[Any, ...], autocast: torch.dtype | None) -> dict[str, Any]:
    name = operator_name(operator)
    a, b = args[MATMULS[name]], args[MATMULS[name] + 1]
    facts: dict[str, Any] = {"tf32": allows_tf32("matmul"), "autocast": "off"}
    if all(type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided for x in (a, b)):
        facts["offset"], facts["b_offset"] = (x.data_ptr() % 16 // x.element_size() for x in (a, b))
    if a.dtype == torch.float16 and getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False):
        facts["accumulate"] = "fp16"
    if autocast and a.dtype in (torch.float32, torch.float64, torch.complex64):  # else it has done its work
        facts["autocast"] = dtype_named(autocast)
        if operator.name().endswith(".out") or name.endswith("_"):
            facts["method"] = "out"
    return facts


def _allows_fused_attention() -> bool:
    cuda = torch.backends.cuda
    return bool(cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())
