"""One watched run of the step, which shows what is worth trying."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from tcwork.auditing.capture.callers import Callers
from tcwork.auditing.capture.non_finite import NonFiniteSearch
from tcwork.auditing.capture.observer import HIDES_MATMULS, ObservedCall, Observer, described
from tcwork.auditing.capture.watcher import hide_from_dynamo
from tcwork.auditing.undo.side_effects import diverted
from tcwork.cuda.flags import allows_tf32
from tcwork.kinds.operators import CallSummary
from tcwork.model.place import Place
from tcwork.profiles.notes import ATTENTION
from tcwork.profiles.operators import OTHER_MATRIX_WORK, kind_of_call, summarize_call

_NEGLIGIBLE = 0.001  # of all the operations; even at 1/15 of the speed, that is too little time to measure


class MatrixCall(NamedTuple):
    seen: ObservedCall
    kind: str
    summary: CallSummary

    @property
    def facts(self) -> dict[str, Any]:
        return self.summary.facts


@dataclass
class Survey:
    log: list[ObservedCall]  # of the operators on the step's device
    attention: list[ObservedCall]  # the calls of scaled_dot_product_attention, which the log shows only in parts
    callers: Callers
    saw_autocast: bool
    all_waits: list[Place]  # where the host waits for the GPU
    non_finite: dict[str, Any] | None
    optimizers: dict[torch.optim.Optimizer, bool]  # those that stepped, and whether each was fused or capturable
    takes_derivatives: bool  # with `create_graph`, as for the residual of a differential equation
    returns_numbers: bool  # rather than only tensors

    @cached_property
    def matrix_calls(self) -> list[MatrixCall]:
        calls, trains = [], self.has_backward
        for seen in (*self.log, *self.attention):
            facts = seen.facts | {"place": seen.place, "is_training": trains}
            if kind := kind_of_call(seen.call):
                calls.append(MatrixCall(seen, kind, summarize_call(seen.call, facts)))
            elif HIDES_MATMULS.fullmatch(seen.call.aten_name) and (first := seen.call.tensor(0)):
                calls.append(
                    MatrixCall(seen, OTHER_MATRIX_WORK, summarize_call(seen.call, facts | {"dtype": first.dtype}))
                )
        return calls

    @property
    def has_backward(self) -> bool:
        return any(seen.is_backward for seen in self.log)

    @property
    def waits(self) -> list[Place]:
        """Those that a graph would have too. In one, Hugging Face builds its masks without a wait."""
        return [place for place in self.all_waits if not place.source.startswith("masking_utils.py")]

    @property
    def waiting_lines(self) -> list[str]:
        return list(dict.fromkeys(place.source for place in self.waits if place.source))

    @property
    def is_in_16_bits(self) -> bool:
        wide = [call for call in self.matrix_calls if call.facts.get("dtype") not in ("fp16", "bf16", None)]
        return bool(self.matrix_calls) and not self.notable(wide)

    @property
    def dtypes(self) -> list[str | None]:
        """Of the matrix calls."""
        return [call.facts.get("dtype") for call in self.matrix_calls]

    @property
    def generates(self) -> bool:
        """Whether the step calls Hugging Face's `generate`."""
        return any(seen.place.source.startswith("stopping_criteria.py") for seen in self.log)

    @property
    def has_dropout(self) -> bool:
        """Whether the step may use dropout, which attention and RNNs have inside their kernels."""
        names = {seen.call.aten_name for seen in self.log}
        is_training = any(module.training for module in self.callers.outermost.values()) or self.has_backward
        may_hide_it = is_training and (bool(self.attention) or "_cudnn_rnn" in names)
        return may_hide_it or bool(names & {"native_dropout", "dropout", "bernoulli_"})

    def notable(self, calls: list[MatrixCall]) -> list[MatrixCall]:
        """These calls, or none if together they are a negligible part of the matrix work."""
        known = all("operations" in call.facts for call in calls)
        return [] if known and _operations(calls) < _NEGLIGIBLE * _operations(self.matrix_calls) else calls


def survey(step: Callable[[], object], callers: Callers, device_type: str, *, checks_values: bool) -> Survey:
    observer, attention = Observer(callers, NonFiniteSearch() if checks_values else None), list[ObservedCall]()
    original = F.scaled_dot_product_attention

    def noted_attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        start = len(observer.log)
        output = original(query, key, value, *args, **kwargs)
        optional = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False}
        optional |= dict(zip(optional, args, strict=False)) | {name: kwargs[name] for name in optional.keys() & kwargs}
        call = described(ATTENTION, (query, key, value, *optional.values()))
        call.types[:3] = [str(output.dtype)] * 3  # as autocast left them
        parts = observer.log[start:]
        facts = next((part.facts for part in parts if part.call.aten_name == "_safe_softmax"), {})
        if parts:
            state = {"has_backward": output.requires_grad} | ({"tf32": True} if allows_tf32("matmul") else {})
            attention.append(ObservedCall(call, parts[-1].place, facts | state, False, parts[-1].module, device_type))
        return output

    def note_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if threading.get_ident() == thread:
            optimizers[optimizer] = all(each.get("fused") or each.get("capturable") for each in optimizer.param_groups)

    def noted_backward(*args: Any, **kwargs: Any) -> Any:
        creates_a_graph.append(args[3])
        return differentiate(*args, **kwargs)

    optimizers, thread = dict[torch.optim.Optimizer, bool](), threading.get_ident()
    differentiate, creates_a_graph = torch.autograd._engine_run_backward, list[bool]()  # behind `grad`, by any name
    hide_from_dynamo(note_optimizer)
    with register_optimizer_step_post_hook(note_optimizer), ExitStack() as patches:
        patches.enter_context(diverted(F, "scaled_dot_product_attention", noted_attention))
        patches.enter_context(diverted(torch.autograd, "_engine_run_backward", noted_backward))
        returned = observer.run(step)
    log = [seen for seen in observer.log if seen.device_type == device_type]
    observed = observer.saw_autocast, observer.waits, observer.first_non_finite
    returns_numbers = any(isinstance(leaf, int | float) for leaf in tree_leaves(returned))
    return Survey(log, attention, callers, *observed, optimizers, any(creates_a_graph), returns_numbers)


def _operations(calls: list[MatrixCall]) -> int:
    return sum(call.facts.get("operations", 0) for call in calls)
