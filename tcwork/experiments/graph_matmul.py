"""A matrix product through cuDNN's backend graph API."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from tcwork.experiments.base import Experiment, checked_memory, round_up
from tcwork.experiments.fields import choice, size
from tcwork.experiments.vocabulary import HEURISTIC_MODES, dtypes


@dataclass(frozen=True, kw_only=True, repr=False)
class GraphMatmul(Experiment):
    """Row-major A (m × k) times B (k × n), summed in fp32."""

    kind: ClassVar[str] = "graph-matmul"
    shape_fields: ClassVar[tuple[str, ...]] = ("m", "n", "k")

    engine: int | str = choice(
        "A", "Engine", "A heuristic mode that picks one, or a fixed engine index",
        {**HEURISTIC_MODES, **{str(index): "" for index in range(9)}}, any_index=True,
    )  # fmt: skip
    dtype: str = choice("fp16", "Data type", "The type of A, B and the product", dtypes("fp32", "fp16", "bf16"))
    m: int = size(4096, "M", "Rows of A")
    n: int = size(32, "N", "Columns of B")
    k: int = size(1000, "K", "Columns of A, and rows of B")
    alignment: int = size(16, "Alignment", "What the graph promises of each address, in bytes", most=256)
    rank: int = size(3, "Rank", "Dimensions of each tensor; the leading ones are 1", least=2, most=5)
    pad_to: int = size(1, "Pad to", "Zero-pad N and K to a multiple of this; the copies are timed too", most=1024)

    def facts(self) -> dict[str, Any]:
        return super().facts() | dict(zip("mnk", self.padded_sizes, strict=True))

    @property
    def padded_sizes(self) -> tuple[int, int, int]:
        return self.m, round_up(self.n, self.pad_to), round_up(self.k, self.pad_to)

    @property
    def operations(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def math_dtype(self) -> str:
        return "tf32" if self.dtype == "fp32" else self.dtype

    @property
    def memory_bytes(self) -> int:
        m, n, k = self.padded_sizes
        return checked_memory(m * k + k * n, m * n)
