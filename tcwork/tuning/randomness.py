"""Takes dropout out of a comparison, and puts rounding noise in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn

from tcwork.auditing.capture.tensors import tensors_in
from tcwork.auditing.capture.watcher import operator_name, watching
from tcwork.auditing.undo.side_effects import diverted
from tcwork.cuda.flags import allows_tf32, keeping_flags
from tcwork.model.dtypes import DTYPES, dtype_named
from tcwork.model.operator_call import OperatorCall
from tcwork.profiles.operators import kind_of_call

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")
_DROPOUT_P = 4  # its place among the arguments of scaled_dot_product_attention


@contextmanager
def without_dropout(rnns: Iterable[nn.RNNBase]) -> Iterator[None]:
    """Switches dropout off. Another dtype, layout or kernel draws another mask, which would pass for an error.

    Nothing may be compiled meanwhile: torch.compile would cache it without dropout, and use it in the real training.
    """
    attention: Callable[..., Any] = F.scaled_dot_product_attention

    def attention_without_dropout(*args: Any, **kwargs: Any) -> Any:
        if len(args) > _DROPOUT_P:
            return attention(*args[:_DROPOUT_P], 0.0, *args[_DROPOUT_P + 1 :], **kwargs)
        return attention(*args, **kwargs | {"dropout_p": 0.0})

    def identity(input: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return input

    with ExitStack() as patches:
        for name in _DROPOUTS:
            patches.enter_context(diverted(F, name, identity))
        patches.enter_context(diverted(F, "scaled_dot_product_attention", attention_without_dropout))
        for rnn in rnns:
            patches.enter_context(patch.object(rnn, "dropout", 0.0))
        # Only this thread gets the replacements, and activation checkpointing calls them in the backward pass.
        patches.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


@contextmanager
def with_other_masks(device: torch.device) -> Iterator[None]:
    """Moves the random generator on, so that dropout draws other masks."""
    torch.rand(1, device=device)
    yield


@contextmanager
def with_rounding_noise(*, sets_switches: bool) -> Iterator[None]:
    """Rounds as other kernels might: each output of a matrix operator moves by up to one unit in its last place."""
    generators: dict[torch.device, torch.Generator] = {}

    def handle(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = operator(*args, **kwargs)
        kind = kind_of_call(OperatorCall(f"aten::{operator_name(operator)}"))
        for tensor in tensors_in(output)[:1] if kind else []:
            dtype = dtype_named(tensor.dtype)
            if dtype in ("fp16", "bf16", "fp32", "fp64"):
                is_tf32 = dtype == "fp32" and tensor.is_cuda and allows_tf32("cudnn" if kind == "conv" else "matmul")
                generator = generators.setdefault(tensor.device, torch.Generator(tensor.device))
                noise = torch.empty_like(tensor).uniform_(-1, 1, generator=generator)
                tensor.addcmul_(tensor, noise, value=DTYPES["tf32" if is_tf32 else dtype].roundoff)
        return output

    with keeping_flags(), watching(handle):
        # Some kernels add the parts of a split K in 16 bits, and then the step as written is the inexact one.
        if sets_switches:
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        yield
