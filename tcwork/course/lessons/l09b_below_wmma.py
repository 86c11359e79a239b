"""Lesson 09b: the ladder's rungs below WMMA. Its views are in `tcwork.course.ladder`, which the notebook imports."""

from __future__ import annotations

import operator
from collections.abc import Iterator

from tcwork.course.exercises import Answer, FunctionTask, usual_mistake
from tcwork.kinds.gemm.experiment import Gemm

TITLE = "Below WMMA, to cuBLAS speed"
CASES = [Gemm(rung=rung) for rung in ("swizzled", "async-store", "cublas")]
_CHUNKS = range(8)
_ROWS = range(64)


def _swizzle(stored_at: Answer) -> Iterator[str]:
    places = [[operator.index(stored_at(row, chunk)) for chunk in _CHUNKS] for row in _ROWS]
    for row in _ROWS:
        if sorted(places[row]) != list(_CHUNKS):
            yield f"Row {row} stores its chunks at {places[row]}. It must use each place from 0 to 7 once."
    for first in _ROWS[::8]:
        for chunk in _CHUNKS:
            loaded = [places[row][chunk] for row in range(first, first + 8)]
            if len(set(loaded)) < 8:
                yield f"Chunk {chunk} of rows {first} to {first + 7} is at {loaded}, so that load has bank conflicts."


_WRONG_STAGES: dict[str, Answer] = {
    "An fp16 element has 2 bytes.": lambda kib, bm, bn, bk: 1024 * kib // ((bm + bn) * bk),
    "A KiB has 1,024 bytes.": lambda kib, bm, bn, bk: 1000 * kib // (2 * (bm + bn) * bk),
    "Only whole stages count.": lambda kib, bm, bn, bk: 1024 * kib / (2 * (bm + bn) * bk),
    "Round down: a part of a stage is of no use.": lambda kib, bm, bn, bk: -(-1024 * kib // (2 * (bm + bn) * bk)),
}


def _stages_that_fit(stages: Answer) -> Iterator[str]:
    cases = [(227, 128, 256, 64), (99, 128, 128, 64), (96, 128, 128, 32), (64, 256, 256, 128)]
    for kib, bm, bn, bk in cases:
        each = 2 * (bm + bn) * bk
        if (given := stages(kib, bm, bn, bk)) != 1024 * kib // each:
            said = f"`stages{kib, bm, bn, bk}`: one stage takes {each // 1024} KiB of the {kib}; you say {given} fit."
            yield said + usual_mistake(stages, cases, _WRONG_STAGES)


def _ring_phase(slot: Answer) -> Iterator[str]:
    for stages in (4, 3, 2):
        for step in range(3 * stages):
            answer = slot(step, stages)
            if not isinstance(answer, tuple | list) or len(answer) != 2:
                yield f"Return a pair, `(stage, parity)`; got {answer!r:.80}."
                return
            stage, parity = answer
            earlier_uses, right_stage = divmod(step, stages)
            if stage != right_stage:
                yield f"With {stages} stages, step {step} is in stage {right_stage}, but your pair starts with {stage}."
            if parity != earlier_uses % 2:
                used = f"the stage of step {step} has been used {earlier_uses} time(s) before"
                yield f"With {stages} stages, {used}, so the parity is {earlier_uses % 2}; you say {parity}."


EXERCISES = [
    FunctionTask(
        "swizzle", "Write a swizzle", _swizzle, "Each row keeps all its chunks, and no load has a bank conflict."
    ),
    FunctionTask("stages-that-fit", "Count the stages", _stages_that_fit, "Right for every tile tried."),
    FunctionTask("ring-phase", "Go round the stages", _ring_phase, "Right for three rounds of 2, 3 and 4 stages."),
]
