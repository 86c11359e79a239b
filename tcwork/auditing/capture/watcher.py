"""Passes each of PyTorch's operators through a function of ours."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # the operator, its arguments, its keywords

# Under inference_mode these arrive whole; otherwise autograd has taken them apart already.
_COMPOSITES = {
    *("linear", "matmul", "einsum", "tensordot", "softmax", "cdist", "lstm", "gru", "rnn_tanh", "rnn_relu"),
    *("_convolution_mode", "scaled_dot_product_attention", "_scaled_dot_product_attention_math"),
    *(f"conv{transposed}{rank}d" for transposed in ("", "_transpose") for rank in (1, 2, 3)),
}


@cache
def operator_name(operator: Any) -> str:
    return str(operator.name()).removeprefix("aten::").partition(".")[0]


@contextmanager
def watching(handler: Handler) -> Iterator[None]:
    """A context in which `handler` is called in place of each operator."""
    hide_from_dynamo(_Watcher.__torch_dispatch__)
    # Under any dispatch mode, torch 2.9 compiles again in each call, until it gives up on the function for good.
    would_recompile = torch.__version__.startswith("2.9.")
    with compiler_stance("eager_on_recompile") if would_recompile else nullcontext(), _Watcher(handler):
        yield


def compiler_stance(stance: str) -> AbstractContextManager[object]:
    """`torch.compiler.set_stance`, which takes seconds to import where nothing has been compiled."""
    return torch.compiler.set_stance(stance) if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def unwatched() -> Iterator[None]:
    """A context in which our own operators pass by all dispatch modes."""
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_dispatch_stack(mode)


def hide_from_dynamo(function: Callable[..., object]) -> None:
    """Keeps torch.compile from it and all that it calls. `torch.compiler.disable` takes seconds to import."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


class _Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # else torch.compile would give way, and the eager code would run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `watching` does that

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(operator, "_schema"):  # control flow, or flex attention
            return operator(*args, **kwargs)
        if operator_name(operator) in _COMPOSITES:
            with self:
                if (output := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return output
        return self._handler(operator, args, kwargs)
