"""The benchmark's probes: the rungs against cuBLAS, in the same run."""

from __future__ import annotations

import random

from tcwork.kinds.gemm.experiment import OUR_RUNGS
from tcwork.kinds.gemm.kernel import rung_source
from tcwork.kinds.gemm.presets import BENCH_SHAPES
from tcwork.model.files import digest
from tcwork.model.probe import Probe

# The worker supplies `race`. A text holds the kernels' hash, so that a recording of older ones is not served.
_HEADING = f"# In alternate calls. Rungs: {digest(''.join(map(rung_source, OUR_RUNGS)))}"
_OTHER_SHAPES, _SHAPES_IN_A_PART = 80, 4


def _race(m: int, n: int, k: int) -> Probe:
    text = f"""\
{_HEADING}
from tcwork import Gemm

cublas, rungs = Gemm(m={m}, n={n}, k={k}), {OUR_RUNGS}
readings = dict(zip(rungs, race(cublas, [cublas.replace(rung=rung) for rung in rungs], rounds=3)))
"""
    parts = tuple(text.replace(str(OUR_RUNGS), str([rung])) for rung in OUR_RUNGS)
    return Probe(f"ladder-{m}x{n}x{k}", text, parts=parts)


def _race_at_other_shapes() -> Probe:
    """Shapes that no rung was tuned on, spread evenly on a log scale."""
    chance = random.Random(0)

    def size(least: int) -> int:
        drawn: float = least * (8192 / least) ** chance.random()
        multiple = 8 if drawn < 64 or chance.random() < 0.5 else 64
        return multiple * round(drawn / multiple)

    shapes = [(size(8), size(256), size(256)) for _ in range(_OTHER_SHAPES)]
    text = f"""\
{_HEADING}
import torch
from tcwork import Gemm
from tcwork.kinds.gemm.experiment import best_rung

best, readings = best_rung(torch.cuda.get_device_capability()), {{}}
for m, n, k in {shapes}:
    cublas = Gemm(m=m, n=n, k=k)
    (readings[f"{{m}}x{{n}}x{{k}}"],) = race(cublas, [cublas.replace(rung=best)], rounds=3)
"""
    starts = range(0, len(shapes), _SHAPES_IN_A_PART)
    parts = tuple(text.replace(str(shapes), str(shapes[start : start + _SHAPES_IN_A_PART])) for start in starts)
    return Probe("ladder-other-shapes", text, parts=parts)


RACES = {shape: _race(*shape) for shape in BENCH_SHAPES}
RACE_AT_OTHER_SHAPES = _race_at_other_shapes()
