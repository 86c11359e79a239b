"""Every experiment that a recording should hold, so that there is room to play without a GPU."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from tcwork.errors import BadInput
from tcwork.experiments import Attention, Conv, Experiment, Gemm, GraphMatmul, Wmma
from tcwork.experiments.fields import Value
from tcwork.experiments.gemm import BENCH_SHAPES, RUNGS
from tcwork.experiments.presets import CHAINED, INT8, INT8X32, PRESETS, SMALL_COMPLEX, THIN_K

_CHANNELS = (3, 4, 8, 12, 16, 20, 32, 48, 64, *range(96, 161, 4), 127, 130, 256)
_PIXELS = (7, 14, 28, 56, 112)
_MATRIX_SIZES = (1, 8, 40, 80, 256, 1000, 1024, 2048, 4088, 4092, 4094, 4095, 4096)
_TILE_COUNTS = (4, 16, 32, 100, 300, 600, 1000)

SIZE_STEPS: dict[str, dict[str, Sequence[int]]] = {
    "conv": {
        "n": (1, 8, 32, 64), "c": _CHANNELS, "k": _CHANNELS, "h": _PIXELS, "w": _PIXELS, "r": (1, 3, 5, 7),
        "stride": (1, 2), "groups": (1, 2, 4, 32, 128), "pad_to": (1, 8, 16, 32),
    },
    "matmul": {
        "m": _MATRIX_SIZES, "n": _MATRIX_SIZES, "k": _MATRIX_SIZES, "batch": (1, 2, 4),
        "offset": (0, 1, 2, 4, 8), "pad_to": (1, 8, 64),
    },
    "graph-matmul": {
        "m": (1, 64, 1024, 4096), "n": (1, 8, 32, 33, 1024), "k": (1, 2, 3, 4, 7, 8, 16, 64, 1000, 1001, 4096),
        "alignment": (1, 2, 4, 8, 16), "rank": (2, 3, 4), "pad_to": (1, 2, 8),
    },
    "attention": {
        "batch": (1, 4), "heads": (1, 8), "seq": (10, 64, 512, 513, 1024), "head_dim": (32, 60, 64, 128),
        "alignment": (2, 4, 16), "pad_to": (1, 8),
    },
    "gemm": dict.fromkeys("mnk", (256, 1024, 4096, 4097, 8192)),
    "wmma": {
        "m": _TILE_COUNTS, "n": _TILE_COUNTS, "k": _TILE_COUNTS, "ldm": (0, 16, 17, 18, 20, 24, 32, 305, 320),
        "offset": (0, 1, 2, 16), "threads": (16, 32, 48, 64, 128, 256),
    },
}  # fmt: skip


def workbook_experiments() -> Iterator[Experiment]:
    """Most important first, with repeats."""
    starts = [preset.experiment for preset in PRESETS]
    yield from starts
    yield from _forum_cases()
    yield from (Gemm(rung=rung, m=m, n=n, k=k) for m, n, k in BENCH_SHAPES for rung in RUNGS)
    for start in starts:
        yield from single_changes(start)
    # A deliberate misuse of the hardware is not multiplied: each crash costs a new worker.
    tamed = (start.replace(ldm=0, threads=32) if isinstance(start, Wmma) else start for start in starts)
    for base in dict.fromkeys(start.replace(**_first_choices(start)) for start in tamed):
        yield from dropdown_combinations(base)


def single_changes(start: Experiment) -> Iterator[Experiment]:
    for name in start.active_fields():
        yield from grid(start, {name: start.specs()[name].options or SIZE_STEPS[start.kind][name]})


def dropdown_combinations(base: Experiment) -> Iterator[Experiment]:
    return grid(base, _dropdowns(base))


def _dropdowns(experiment: Experiment) -> Mapping[str, Sequence[Value]]:
    specs = experiment.specs().items()
    menus = {name: spec.options for name, spec in specs if spec.control == "choice" or name == "tf32"}
    # These would multiply the list, and teach little in combination.
    alone = {"wmma": "target_arch", "matmul": "a_layout", "conv": "border"}.get(experiment.kind)
    return {name: options for name, options in menus.items() if name != alone}


def _first_choices(experiment: Experiment) -> dict[str, Value]:
    return {name: experiment.defaults()[name] for name in _dropdowns(experiment)}


def grid(base: Experiment, axes: Mapping[str, Iterable[Value]]) -> Iterator[Experiment]:
    for values in itertools.product(*axes.values()):
        with suppress(BadInput):  # such as groups that do not divide the channels
            yield base.replace(**dict(zip(axes, values, strict=True)))


def _forum_cases() -> Iterator[Experiment]:
    """What the five cases try that is more than one change away from a preset."""
    either = ("auto", 1)
    yield from grid(INT8, {"algo": either, "c": (3, 132, 144)})
    yield from grid(INT8, {"algo": either, "k": (130, 132, 136)})
    yield from grid(INT8.replace(k=64), {"algo": either, "c": (4, 8, 12, 16, 20)})
    yield from grid(INT8X32, {"algo": either, "c": (48,)})
    yield from grid(Conv(c=127), {"algo": either})
    yield from grid(Conv(groups=128), {"layout": ("NCHW", "NHWC"), "api": ("cudnn", "torch")})
    yield from grid(INT8X32.replace(dtype="int8x4"), {"c": _CHANNELS})
    yield from grid(THIN_K, {"k": (2, 4, 7, 8, 1001), "engine": ("A", "FALLBACK")})
    yield GraphMatmul(engine=2, k=1004)  # accepted, and wrong
    yield from grid(GraphMatmul(k=1), {"rank": (2, 4), "alignment": (2, 16)})
    yield SMALL_COMPLEX.replace(dtype="fp32", method="loop", batch=4)
    yield from grid(CHAINED.replace(alignment=16), {"scores_dtype": ("same", "fp32"), "head_dim": (32, 60, 64, 128)})
    replies: dict[str, Sequence[Value]] = {
        "virtual": (True, False), "reorder": (True, False), "k_layout": ("swapped", "packed"),
        "heuristic": ("FALLBACK", "INSTANT"), "alignment": (2, 4, 16),
    }  # fmt: skip
    yield from grid(CHAINED, replies | {"target_arch": ("native", "sm_86", "sm_89")})
    yield from single_changes(Attention(path="chained", batch=1, heads=1, seq=10))
    yield from grid(CHAINED.replace(path="sdpa"), {"seq": (10, 1024), "head_dim": (60, 64)})
    yield from grid(Attention(path="torch", head_dim=60), {"backend": ("auto", "flash", "efficient", "cudnn")})
    yield from grid(Wmma(m=4, n=4, k=4), {"pad_edges": (False, True), "data": ("random", "ones")})
    yield from grid(Wmma(), {"ldm": (17, 18), "offset": (1,)})
    yield from grid(Wmma(), {name: Wmma.specs()[name].options for name in ("dtype", "target_arch")})
    yield Wmma(m=4096, n=4096, k=4096)
