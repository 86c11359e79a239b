"""Whether 16-bit outputs can tell a regression's values apart. In bf16, a pressure of 1013 ± 10 comes in steps of 4.

A relative error hides that behind the offset, and a new model's loss hides it until late in the training.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tcwork.auditing.capture.tensors import is_strided
from tcwork.tuning.outputs import Outputs

_DIFFERENCES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "sub", "subtract"}
_FEWEST_VALUES = 4  # that have a spread worth the name


class Targets(TorchFunctionMode):
    """A context that watches what a step subtracts from its 16-bit predictions, in a stock loss or in its own."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self.lost_share = dtype, 0.0

    def __torch_function__(
        self, func: Callable[..., Any], _: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in _DIFFERENCES and len(pair := list(filter(_is_plain, args[:2]))) == 2:
            target, prediction = sorted(pair, key=lambda tensor: tensor.requires_grad)
            is_fitted = prediction.requires_grad and not target.requires_grad and prediction.shape == target.shape
            if is_fitted and _fits(prediction, self._dtype):
                rows = target.flatten() if target.shape[:1] < (_FEWEST_VALUES,) else target
                self.lost_share = max(self.lost_share, _lost_share(rows, self._dtype))
        return func(*args, **kwargs or {})


def lost_in_outputs(now: Outputs, before: Outputs, dtype: torch.dtype) -> float:
    """The largest share of its spread that an output loses by being in that type."""
    rounded = (where for where, sample in now.samples.items() if _fits(sample.values, dtype))
    exact = (before.samples[where].values for where in rounded if where in before.samples)
    return max((_lost_share(values.flatten(), dtype) for values in exact), default=0)


def _is_plain(value: object) -> bool:
    return is_strided(value) and not torch._C._functorch.is_functorch_wrapped_tensor(value)


def _fits(values: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether they come from that type. Values that were scaled back in fp32 do not."""
    return bool(values.is_floating_point() and (values.detach().to(dtype) == values).all())


def _lost_share(rows: torch.Tensor, dtype: torch.dtype) -> float:
    """The error of rounding the rows, as a share of how much they differ from each other."""
    if len(rows) < _FEWEST_VALUES or rows.is_complex():
        return 0
    rows = rows.float()
    error, variance = float((rows.to(dtype) - rows).square().nanmean()), float(rows.var(0).nanmean())
    return math.sqrt(error / variance) if variance > 0 else 0
