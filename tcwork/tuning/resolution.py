"""Whether a narrower type can tell a step's values apart. In bf16, a pressure of 1013 ± 10 comes in steps of 4.

A relative error hides that behind the offset, and a new model's loss hides it until late in the training.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tcwork.auditing.capture.tensors import is_strided, leaves
from tcwork.cuda.job import torch_dtype
from tcwork.model.dtypes import DTYPES
from tcwork.tuning.outputs import Outputs

_DIFFERENCES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "sub", "subtract"}
_LAYERS = ("linear", "conv", "matmul", "__matmul__", "einsum", "lstm", "gru", "rnn_", "multi_head_attention")
_FEWEST_VALUES, _FEWEST_ROWS, _MOST_ROWS = 4, 16, 128  # that have a spread worth the name


class Blur(NamedTuple):
    size: float = 0  # to be held against the tolerance
    complaint: str = ""


class BlurWatcher(TorchFunctionMode):
    """Watches a training step in a narrower type: what its models take, their angles, and what they must predict."""

    def __init__(self, dtype: str, tolerance: float) -> None:
        self.worst = Blur(tolerance)  # until it has a complaint
        self._dtype, self._input = dtype, Blur()

    @contextmanager
    def watching(self, models: Iterable[nn.Module]) -> Iterator[None]:
        with ExitStack() as hooks, self:
            for model in models:
                hooks.enter_context(model.register_forward_pre_hook(self._note_inputs, with_kwargs=True))
            yield

    def _note_inputs(self, _: nn.Module, *inputs: Any) -> None:
        data = (each for _, each in leaves(inputs) if _holds_data(each))
        self._input = max([self._input, *(_in_features(each, self._dtype) for each in data)])

    def __torch_function__(
        self, func: Callable[..., Any], _: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, tensors = getattr(func, "__name__", ""), list(filter(_is_plain, args[:2]))
        if name in _DIFFERENCES and len(tensors) == 2:
            self.worst = max(self.worst, _in_targets(tensors, self._dtype))
        elif name in ("sin", "cos", "polar") and tensors:
            self.worst = max(self.worst, _in_angles(tensors[-1], self._dtype))
        elif name.startswith(_LAYERS) and tensors and self._input.size > self.worst.size:
            # The model may standardize its input first. And a hidden feature that hardly varies is no data.
            self.worst = max(self.worst, min(self._input, _in_features(tensors[0], self._dtype)))
        return func(*args, **kwargs or {})


def blur_in_outputs(now: Outputs, before: Outputs, dtype: str) -> Blur:
    """The largest share of its spread that an output loses by being in that type."""
    rounded = (where for where, sample in now.samples.items() if _fits(sample.values, dtype))
    exact = (before.samples[where].values for where in rounded if where in before.samples)
    return max((_in_predictions(values.flatten(), dtype) for values in exact), default=Blur())


def _in_targets(pair: Sequence[torch.Tensor], dtype: str) -> Blur:
    """Of what a step subtracts from its 16-bit predictions, in a stock loss or in its own."""
    target, prediction = sorted(pair, key=lambda tensor: tensor.requires_grad)
    is_fitted = prediction.requires_grad and not target.requires_grad and prediction.shape == target.shape
    if not (is_fitted and _fits(prediction, dtype)):
        return Blur()
    return _in_predictions(target.flatten() if target.shape[:1] < (_FEWEST_VALUES,) else target, dtype)


def _in_predictions(rows: torch.Tensor, dtype: str) -> Blur:
    """The error of rounding the rows, as a share of how much they differ from each other."""
    if len(rows) < _FEWEST_VALUES or rows.is_complex():
        return Blur()
    rows = rows.float()
    error, variance = float((rows.to(torch_dtype(dtype)) - rows).square().nanmean()), float(rows.var(0).nanmean())
    lost = math.sqrt(error / variance) if variance > 0 else 0
    return Blur(
        lost,
        f"The values that the model predicts lie so close together for their size that 16 bits round them by "
        f"{lost:.0%} of their spread. Predict standardized values, and scale them back outside the model.",
    )


def _holds_data(value: object) -> bool:
    """Whether some of it is not computed from weights, as all is that one layer passes to the next."""
    node = getattr(value, "grad_fn", None)
    while node and len(node.next_functions) == 1:  # such as a view
        node = node.next_functions[0][0]
    is_joined = node and node.name().startswith(("Cat", "Stack"))
    return not node or bool(is_joined and any(earlier is None for earlier, _ in node.next_functions))


def _in_features(tensor: Any, dtype: str) -> Blur:
    """Of the worst column or channel. One that is the same in most rows has no spread."""
    worst = Blur()
    if not (_is_plain(tensor) and tensor.dtype == torch.float32 and tensor.dim() > 1 and tensor.numel()):
        return worst
    for axis in {1, tensor.dim() - 1}:
        rows = tensor.detach().movedim(axis, -1).flatten(0, -2)
        if len(rows) < _FEWEST_ROWS:
            continue
        rows = rows[:: len(rows) // _MOST_ROWS | 1].cpu()  # an odd step does not keep to one column of an image
        (mantissas, exponents), step = rows.frexp(), DTYPES[dtype].roundoff
        errors = ((mantissas / step).round() * step).ldexp(exponents) - rows
        shares = (_between_quartiles(errors) / _between_quartiles(rows)).nan_to_num(0, 0, 0)
        lost, feature = float(shares.max()), rows[:, int(shares.argmax())]
        complaint = (
            f"An input feature's values lie so close around {float(feature.median()):.4g} that {dtype} rounds them by "
            f"{lost:.0%} of their spread. Standardize the inputs."
        )
        worst = max(worst, Blur(lost, complaint))
    return worst


def _between_quartiles(rows: torch.Tensor) -> torch.Tensor:
    ordered, quarter = rows.sort(0).values, len(rows) // 4
    return ordered[-1 - quarter] - ordered[quarter]


def _in_angles(angles: torch.Tensor, dtype: str) -> Blur:
    """In radians. Rotary embeddings that multiply out their positions under autocast confuse the later ones."""
    if not (angles.numel() and _fits(angles, dtype)):
        return Blur()
    sizes = angles.detach().float().abs()
    return Blur(
        float(sizes.mean()) * DTYPES[dtype].roundoff,
        f"The model takes sines or cosines of angles up to {float(sizes.max()):,.0f}, which 16 bits are too coarse "
        "for. Compute those angles with autocast switched off.",
    )


def _is_plain(value: object) -> bool:
    return is_strided(value) and not torch._C._functorch.is_functorch_wrapped_tensor(value)


def _fits(values: torch.Tensor, dtype: str) -> bool:
    """Whether they come from that 16-bit type. Values that were scaled back in fp32 do not."""
    is_possible = DTYPES[dtype].bits == 16 and values.is_floating_point()
    return is_possible and bool((values.detach().to(torch_dtype(dtype)) == values).all())
