"""Times the kernels for 8-bit and 4-bit weights against cuBLAS in bf16, on Llama-3-8B's MLP layers.

python -m tcwork.commands.bench.weight_only   prints the table in docs/performance.md
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tcwork.commands.bench.ladder_table import markdown_row
from tcwork.cuda.activity import capture_if_possible
from tcwork.cuda.checker import compare, tolerance
from tcwork.cuda.job import start
from tcwork.cuda.timer import KernelTimes, Work, time_call
from tcwork.kinds.matmul.experiment import WIDENED_IN_REGISTERS
from tcwork.kinds.matmul.program import matmul_program
from tcwork.model.errors import TcworkError
from tcwork.model.measurement import Stage

LAYERS = {"Up": (14336, 4096), "Down": (4096, 14336)}  # N and K
TOKENS = (1, 2, 4, 8, 16)
_GROUP, _INNER_TILES = 128, 8  # of the 4-bit format: the weights that share a scale, and how they are packed
_BASELINE = "cuBLAS in bf16"


class Contender(NamedTuple):
    layer: Callable[..., torch.Tensor]  # takes the tokens, and then the stored tensors
    stored: Sequence[torch.Tensor]
    weights: torch.Tensor  # the values that those stand for
    tokens: Sequence[int] = TOKENS


def widening(x: torch.Tensor, w8: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """The weight-only layer in plain PyTorch. Scaling the output spares it one pass over the weights."""
    return F.linear(x, w8.to(torch.bfloat16)) * scale


def contenders(n: int, k: int) -> dict[str, Contender]:
    program = start(matmul_program(WIDENED_IN_REGISTERS.replace(n=n, k=k)), Stage.LAUNCH)
    w16, w8, scale = program["b"].T, program["b8"], program["b_scale"]
    in_8_bits = (w8, scale.flatten().bfloat16()), w8 * scale
    compiled = torch.compile(widening, dynamic=False, options={"compile_threads": 1})  # too few kernels for a pool
    tuned = torch.compile(widening, dynamic=False, mode="max-autotune-no-cudagraphs")
    return {
        _BASELINE: Contender(F.linear, [w16], w16),
        "`weight-only-fused`": Contender(program["layer"], [w8, scale], w8 * scale),
        "Widening, eager": Contender(widening, *in_8_bits),
        "`torch._weight_int8pack_mm`": Contender(torch._weight_int8pack_mm, *in_8_bits),
        "`torch._weight_int4pack_mm`": _in_4_bits(w8 // 16),
        "Widening, compiled": Contender(compiled, *in_8_bits),
        "Widening, `max-autotune`": Contender(tuned, *in_8_bits, tokens=(1, 16)),  # each takes long to compile
    }


def _in_4_bits(values: torch.Tensor) -> Contender:
    """PyTorch's kernel for weights from -8 to 7, here with scales of one and offsets of zero."""
    (n, k), unsigned = values.shape, (values + 8).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(unsigned[:, ::2] << 4 | unsigned[:, 1::2], _INNER_TILES)
    scales = torch.tensor([1, 0], dtype=torch.bfloat16, device="cuda").repeat(k // _GROUP, n, 1)
    return Contender(lambda x, w4, each: torch._weight_int4pack_mm(x, w4, _GROUP, each), [packed, scales], values)


def checked_time(contender: Contender, tokens: int, capture: Callable[[Work], KernelTimes]) -> float:
    """Checks the layer, and returns its kernels' time in microseconds."""
    x = torch.randn(tokens, contender.weights.shape[1], dtype=torch.bfloat16, device="cuda")

    def call() -> torch.Tensor:
        return contender.layer(x, *contender.stored)

    is_right, error = compare(call(), x.double() @ contender.weights.double().T, tolerance("bf16", terms=x.shape[1]))
    if not is_right:
        raise TcworkError(f"A layer has a relative error of {error}, so it is not timed.")
    return time_call(call, torch.cuda.synchronize, capture).gpu_us


def table(capture: Callable[[Work], KernelTimes]) -> Iterator[str]:
    """The baseline's times, and then each other layer's speed against it."""
    layers = [contenders(n, k) for n, k in LAYERS.values()]
    columns = [(layer, tokens) for layer in layers for tokens in TOKENS]
    yield markdown_row(["Layer, tokens", *(f"{name}, {tokens}" for name in LAYERS for tokens in TOKENS)])
    yield markdown_row(["---", *["--:"] * len(columns)])
    baseline = [checked_time(layer[_BASELINE], tokens, capture) for layer, tokens in columns]
    yield markdown_row([f"{_BASELINE}, µs", *(f"{us:.1f}" for us in baseline)])

    def speed(contender: Contender, tokens: int, baseline_us: float) -> str:
        is_timed = tokens in contender.tokens
        return f"{baseline_us / checked_time(contender, tokens, capture):.2f}×" if is_timed else ""

    with torch._dynamo.config.patch(recompile_limit=2 * len(columns)):  # past the limit, it would time the eager code
        for name in list(layers[0])[1:]:
            cells = (speed(layer[name], tokens, us) for (layer, tokens), us in zip(columns, baseline, strict=True))
            yield markdown_row([name, *cells])


if __name__ == "__main__":
    for row in table(capture_if_possible()):
        print(row, flush=True)
