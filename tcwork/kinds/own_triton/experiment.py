"""A matmul in a Triton kernel that the learner wrote. It has no playground, and is never recorded."""

from __future__ import annotations

from typing import Any, ClassVar

from tcwork.model.experiment import Experiment, experiment_class, matmul_memory
from tcwork.model.fields import size, text

CELL = "<your cell>"  # its file name, in tracebacks


@experiment_class
class OwnTriton(Experiment):
    """C (m × n) = A (m × k, row-major) times B (k × n, column-major), all fp16."""

    kind: ClassVar[str] = "own-triton"
    shape_fields: ClassVar[tuple[str, ...]] = ("m", "n", "k")

    source: str = text("Source", "Python that defines matmul(a, b), which launches the kernel and returns C")
    m: int = size(2048, "M", "Rows of A")
    n: int = size(2048, "N", "Columns of B")
    k: int = size(2048, "K", "Columns of A, and rows of B")

    def __repr__(self) -> str:
        return f"Your kernel at {self.m}x{self.n}x{self.k}"

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"b_layout": "col_major"}

    @property
    def numbered_source(self) -> str:
        """With the lines where they are in the learner's cell, whose first line is the magic."""
        return f"\n{self.source}"

    @property
    def operations(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def math_dtype(self) -> str:
        return "fp16"

    @property
    def memory_bytes(self) -> int:
        return matmul_memory((self.m, self.n, self.k), input_bytes=4, output_bytes=4)
