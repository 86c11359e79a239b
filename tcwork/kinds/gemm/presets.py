"""The playground's starting points, and the shapes of the benchmark."""

from __future__ import annotations

from collections.abc import Iterator

from tcwork.kinds.gemm.experiment import RUNGS, Gemm
from tcwork.kinds.kind import Preset

PRESETS = (
    Preset("One warp per tile", Gemm(rung="warp-tile"), "tensor-cores"),
    Preset("The best WMMA rung", Gemm(rung="wmma"), "tensor-cores"),
    Preset("Healthy: the best wgmma rung", Gemm(rung="wgmma"), "tensor-cores"),
    Preset("The same, at sizes that it pads", Gemm(rung="wgmma", m=3000, n=5000, k=1000), "tensor-cores"),
    Preset("Healthy: the last rung, at those sizes", Gemm(rung="inside", m=3000, n=5000, k=1000), "tensor-cores"),
    Preset("Tiles that are mostly zeros", Gemm(rung="paired", m=16), "tensor-cores"),
    Preset("Healthy: cuBLAS", Gemm(), "tensor-cores"),
)
BENCH_SHAPES = (
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (8192, 1024, 4096),
    (3000, 5000, 1000),
)


def benchmark_runs() -> Iterator[Gemm]:
    for m, n, k in BENCH_SHAPES:
        for rung in RUNGS:
            yield Gemm(rung=rung, m=m, n=n, k=k)
