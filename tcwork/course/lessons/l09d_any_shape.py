"""Lesson 09d: the ladder's rungs for any shape. Its views are in `tcwork.course.ladder`, which the notebook imports."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from math import ceil

from tcwork.course.exercises import Answer, FunctionTask
from tcwork.kinds.gemm.experiment import Gemm

TITLE = "cuBLAS speed at any shape"
CASES = [Gemm(rung=rung, m=32, n=1152, k=4304) for rung in ("async-store", "split", "cublas")]


def _lines_touched(lines: Answer) -> Iterator[str]:
    for k in (1024, 1000, 1056, 72):
        for row in range(17):
            start = 2 * k * row
            if (given := lines(row, k)) != 1 + (start % 128 > 0):
                place = f"starts at byte {start:,}, which is {start % 128} bytes into a line"
                yield f"With K = {k}, row {row} {place}; you say that its first 128 bytes touch {given!r:.40}."


def _tiles_inside(start: Answer) -> Iterator[str]:
    for tile, size in ((128, 300), (64, 65), (128, 256), (112, 1000), (64, 16)):
        starts = [operator.index(start(index, tile, size)) for index in range(ceil(size / tile))]
        said = f"For {size} rows, your tiles of {tile} start at {starts}."
        if min(starts) < 0 or max(starts) + tile > max(size, tile):
            yield f"{said} One of them reaches past an edge, though it need not."
        if missing := [row for row in range(size) if not any(first <= row < first + tile for first in starts)]:
            yield f"{said} No tile has row {missing[0]}."


def _shares_of_k(steps_of: Answer) -> Iterator[str]:
    for splits, k in ((4, 1024), (3, 4304), (8, 576), (6, 1000), (1, 72)):
        shares = [list(steps_of(split, splits, k)) for split in range(splits)]
        taken, steps = sorted(step for share in shares for step in share), ceil(k / 64)
        if taken != list(range(steps)):
            yield f"K = {k} has {steps} steps, from 0. {splits} splits must take each once; yours take {taken!r:.120}."
        if max(lengths := [len(share) for share in shares]) - min(lengths) > 1:
            yield f"With K = {k}, your splits take {lengths} steps. No two may differ by more than one."


EXERCISES = [
    FunctionTask("lines-touched", "Count the cache lines", _lines_touched, "Right for every row and K tried."),
    FunctionTask("tiles-inside", "Keep the tiles inside", _tiles_inside, "They cover every row, and stay inside."),
    FunctionTask("shares-of-k", "Split K", _shares_of_k, "Each step is taken once, and the shares are even."),
]
