"""The probes that race the rungs against cuBLAS. The worker's `race` checks a rung, and times the two in turns."""

from __future__ import annotations

import inspect
import random
from collections.abc import Sequence

from tcwork.kinds.gemm import planner
from tcwork.kinds.gemm.experiment import BENCH_SHAPES, OUR_RUNGS, rung_source
from tcwork.model.probe import Probe

Shape = tuple[int, int, int]
_EVERY_RUNG = "".join(dict.fromkeys(map(rung_source, OUR_RUNGS)))
_PLANNER = inspect.getsource(planner)  # in front of a race, so that another planner outdates its times
_SHAPES_IN_A_PART = 4
_SEED = 314159  # the planner was fitted on other seeds
_TOKENS = (1, 16, 128, 512, 2048, 8192)
_MODELS = {  # the hidden size, and the MLP's
    "BERT-base": (768, 3072),
    "GPT-2 XL": (1600, 6400),
    "ViT-L": (1024, 4096),
    "SigLIP-so400m": (1152, 4304),
    "Whisper-large": (1280, 5120),
    "Qwen2-0.5B": (896, 4864),
    "Gemma-2-2B": (2304, 9216),
    "Phi-3-mini": (3072, 8192),
    "Qwen2-7B": (3584, 18944),
    "Llama-3-8B": (4096, 14336),
}


def random_shapes(seed: int, count: int) -> list[Shape]:
    """Multiples of 8 or 64 up to 8192, spread evenly on a log scale."""
    chance = random.Random(seed)

    def size(least: int) -> int:
        drawn: float = least * (8192 / least) ** chance.random()
        multiple = 8 if drawn < 64 or chance.random() < 0.5 else 64
        return multiple * round(drawn / multiple)

    return [(size(8), size(256), size(256)) for _ in range(count)]


def layer_shapes() -> list[Shape]:
    """Each model's square projection and its MLP's two, at each number of tokens."""
    weights = [pair for hidden, mlp in _MODELS.values() for pair in ((hidden, hidden), (mlp, hidden), (hidden, mlp))]
    return [(tokens, n, k) for n, k in weights for tokens in _TOKENS]


def _race_of_every_rung(m: int, n: int, k: int) -> Probe:
    def text(rungs: Sequence[str]) -> str:
        return f"""\
from tcwork import Gemm

cublas, rungs = Gemm(m={m}, n={n}, k={k}), {rungs}
readings = dict(zip(rungs, race(cublas, [cublas.replace(rung=rung) for rung in rungs], rounds=3)))
"""

    parts = tuple(text([rung]) for rung in OUR_RUNGS)
    return Probe(f"ladder-{m}x{n}x{k}", _PLANNER + text(OUR_RUNGS), parts=parts, cuda=_EVERY_RUNG)


def _race_of_best(name: str, shapes: Sequence[Shape]) -> Probe:
    def text(some: Sequence[Shape]) -> str:
        return f"""\
import torch
from tcwork import Gemm
from tcwork.kinds.gemm.experiment import best_rung

best, readings = best_rung(torch.cuda.get_device_capability()), {{}}
for m, n, k in {some}:
    cublas = Gemm(m=m, n=n, k=k)
    (readings[f"{{m}}x{{n}}x{{k}}"],) = race(cublas, [cublas.replace(rung=best)], rounds=1)
"""

    starts = range(0, len(shapes), _SHAPES_IN_A_PART)
    parts = tuple(text(shapes[start : start + _SHAPES_IN_A_PART]) for start in starts)
    return Probe(name, _PLANNER + text(shapes), parts=parts, cuda=_EVERY_RUNG)


RACES = {shape: _race_of_every_rung(*shape) for shape in BENCH_SHAPES}
RACES_OF_BEST = {
    "random shapes": _race_of_best("ladder-other-shapes", random_shapes(_SEED, 200)),
    "layers of ten models": _race_of_best("ladder-layers", layer_shapes()),
}
