"""The benchmark's probes: every rung against cuBLAS, in the same run."""

from __future__ import annotations

from tcwork.kinds.gemm.experiment import OUR_RUNGS
from tcwork.kinds.gemm.kernel import rung_source
from tcwork.kinds.gemm.presets import BENCH_SHAPES
from tcwork.model.files import digest
from tcwork.model.probe import Probe


def _race(m: int, n: int, k: int) -> Probe:
    """The worker supplies `race`. The text holds the kernels' hash, so that a recording of older ones is not served."""
    text = f"""\
# In alternate calls. Rungs: {digest("".join(map(rung_source, OUR_RUNGS)))}
from tcwork import Gemm

cublas, rungs = Gemm(m={m}, n={n}, k={k}), {OUR_RUNGS}
readings = dict(zip(rungs, race(cublas, [cublas.replace(rung=rung) for rung in rungs], rounds=3)))
"""
    parts = tuple(text.replace(str(OUR_RUNGS), str([rung])) for rung in OUR_RUNGS)
    return Probe(f"ladder-{m}x{n}x{k}", text, parts=parts)


RACES = {shape: _race(*shape) for shape in BENCH_SHAPES}
