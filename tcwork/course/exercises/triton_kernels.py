"""Exercises whose answer is a Triton kernel with its launch. They pass only once the kernel has run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from tcwork.course.exercises.mark import UNATTEMPTED, Exercise, Mark
from tcwork.kinds.own_triton.experiment import CELL, OwnTriton
from tcwork.results.result import Result, run_on
from tcwork.sources.choice import Source, current_source
from tcwork.ui import words


def syntax_error(cell: str) -> str | None:
    try:
        compile(OwnTriton(source=cell).numbered_source, CELL, "exec")
    except SyntaxError as error:
        return f"It is not valid Python. Line {error.lineno}: {error.msg}."
    return None


@dataclass(frozen=True)
class TritonTask(Exercise):
    shapes: Sequence[tuple[int, int, int]]  # it must be right at all, and have no finding at the last
    needs_gpu: ClassVar[bool] = True

    def mark(self, answer: object) -> Mark:
        if not isinstance(answer, str):
            return Mark("wrong", f"Write the kernel in a cell that starts with `%%triton exercise={self.id}`.")
        if not answer.strip():
            return UNATTEMPTED
        if problem := syntax_error(answer):
            return Mark("wrong", problem)
        source = current_source()
        if source.name != "live" or source.device().capability < (8, 0):
            return Mark("untested", "Running it needs an Ampere or later GPU. Compare yours with the solution below.")
        return self._run(answer, source)

    def _run(self, answer: str, source: Source) -> Mark:
        for m, n, k in self.shapes:
            result = run_on(OwnTriton(source=answer, m=m, n=n, k=k), source)
            if result.measurement.is_out_of_memory:
                return Mark("untested", words.headline(result)[1])
            if not result.correct:
                return Mark("wrong", f"At M = {m}, N = {n}, K = {k}: {_fault(result)}")
        origin, doubt = words.origin(result), words.warning(result.measurement)
        speed = f"It takes {words.outcome(result)}, and cuBLAS {words.duration(result.measurement.cublas_us or 0)}"
        if faults := [finding for finding in result.findings if not finding.is_limit]:
            said = f"The results are right. {speed}. {faults[0].title}: {faults[0].detail}"
            return Mark("wrong", f"{said} {origin}.", footnote=doubt)
        said = f"The results are right at {len(self.shapes)} shapes, and no fault is left. {speed}"
        return Mark("solved", f"{said}. {origin}.", origin, doubt)


def _fault(result: Result) -> str:
    return " ".join([words.headline(result)[1], *words.reason_opening(result)])
