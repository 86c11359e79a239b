"""One rung of our own ladder of GEMM kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, Self

from tcwork.kinds.gemm.tiling import LINE
from tcwork.model.experiment import Experiment, experiment_class, matmul_memory, require_32_bit_indices, round_up
from tcwork.model.fields import choice, size
from tcwork.model.measurement import Device


class Rung(NamedTuple):
    idea: str
    family: Literal["simt", "wmma", "mma", "wgmma", "cublas"]
    multiples: tuple[int, int, int]  # M, N and K are padded to these
    least_sm: int = 70
    builds_on: str | None = None  # where that is not the rung below
    has_many_tiles: bool = False
    pairs_blocks: bool = False  # whether it launches clusters of two blocks where K makes the loads slow

    def runs_on(self, capability: tuple[int, int]) -> bool:
        # Only Hopper has wgmma: Blackwell replaces it with another instruction.
        return capability == (9, 0) if self.family == "wgmma" else capability >= divmod(self.least_sm, 10)

    @property
    def handles_edges(self) -> bool:
        return self.multiples == _ANY_SHAPE

    @property
    def needs(self) -> str:
        return "a Hopper GPU (sm_90)" if self.family == "wgmma" else f"sm_{self.least_sm} or later"


_ANY_SHAPE = (1, 8, 8)  # the TMA needs only rows that are a multiple of 16 bytes
RUNGS = {
    "plain": Rung("CUDA cores", "simt", (32, 32, 32), 60),
    "warp-tile": Rung("One warp per WMMA tile", "wmma", (16, 16, 16)),
    "shared": Rung("Shared memory tiles, vectorized loads", "wmma", (128, 128, 64)),
    "padded": Rung("Padding against bank conflicts", "wmma", (128, 128, 64)),
    "async": Rung("cp.async stages", "wmma", (128, 128, 64), 80),
    "large": Rung("A larger tile", "wmma", (256, 128, 64), 80),
    "pipelined": Rung("Prefetching fragments", "wmma", (256, 128, 64), 80),
    "swizzled": Rung("mma.sync, ldmatrix and a swizzle", "mma", (256, 128, 64), 80),
    "tma": Rung("wgmma and the TMA", "wgmma", (128, 256, 64), 90),
    "specialized": Rung("Producer and consumer warps", "wgmma", (128, 256, 64), 90),
    "persistent": Rung("Persistent blocks", "wgmma", (128, 256, 64), 90),
    "async-store": Rung("Asynchronous stores", "wgmma", (128, 256, 64), 90),
    "cluster": Rung("Clusters that share their loads", "wgmma", (256, 256, 64), 90),
    "edges": Rung("The TMA handles the edges", "wgmma", _ANY_SHAPE, 90, builds_on="async-store"),
    "tiles": Rung("A tile chosen for the shape", "wgmma", _ANY_SHAPE, 90, has_many_tiles=True),
    "uniform": Rung("A main loop in uniform registers", "wgmma", _ANY_SHAPE, 90, has_many_tiles=True),
    "paired": Rung(
        "Clusters where the loads are slow", "wgmma", _ANY_SHAPE, 90, has_many_tiles=True, pairs_blocks=True
    ),
    "inside": Rung("No loads past the edges", "wgmma", _ANY_SHAPE, 90, has_many_tiles=True, pairs_blocks=True),
    "cublas": Rung("cuBLAS, through PyTorch", "cublas", (1, 1, 1), 60),
}
# Each family's fastest rung with a fixed tile. The family's name is an alias for it.
BEST = {"wmma": "pipelined", "mma": "swizzled", "wgmma": "async-store"}
OUR_RUNGS = [rung for rung in RUNGS if rung != "cublas"]
_SIZES = (256, 1024, 4096, 4097, 8192)
_ALIASES = {rung: family for family, rung in BEST.items()} | {BEST["mma"]: "mma mma.sync"}


def best_rung(capability: tuple[int, int]) -> str:
    return next(name for name in ("inside", "swizzled", "padded", "plain") if RUNGS[name].runs_on(capability))


@experiment_class
class Gemm(Experiment):
    """C (m × n) = A (m × k) times B (k × n, column-major), all fp16, accumulated in fp32."""

    kind: ClassVar[str] = "gemm"
    shape_fields: ClassVar[tuple[str, ...]] = ("m", "n", "k")

    rung: str = choice(
        "cublas",
        "Rung",
        "best names the fastest for the GPU; wmma, mma and wgmma name each family's fastest with a fixed tile",
        dict.fromkeys([*RUNGS, "best"], "") | _ALIASES,
        unlisted=("best",),
    )
    m: int = size(4096, "M", "Rows of A", steps=_SIZES, most=16 * 65535)  # CUDA's limit on the height of a grid
    n: int = size(4096, "N", "Columns of B", steps=_SIZES)
    k: int = size(4096, "K", "Columns of A, and rows of B", steps=_SIZES)

    def _validate(self) -> None:
        require_32_bit_indices((self.m, self.n, self.k), self.padded_sizes)

    def _for_gpu(self, device: Callable[[], Device]) -> Self:
        return self.replace(rung=best_rung(device().capability)) if self.rung == "best" else self

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"dtype": "fp16"}

    @property
    def padded_sizes(self) -> tuple[int, int, int]:
        """M, N and K, rounded up to the multiples that the rung needs."""
        rung = RUNGS[BEST["wgmma"] if self.rung == "best" else self.rung]  # until a run says which GPU it is for
        m, n, k = map(round_up, (self.m, self.n, self.k), rung.multiples)
        if rung.handles_edges and k != self.k:  # a copy is needed anyway, so it may as well have fast rows
            k = round_up(k, LINE)
        return m, n, k

    @property
    def operations(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def math_dtype(self) -> str:
        return "fp16"

    @property
    def memory_bytes(self) -> int:
        return matmul_memory(self.padded_sizes, input_bytes=4, output_bytes=2)
