"""One rung of our own ladder of GEMM kernels: its fields, tile, CUDA source and presets."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

from tcwork.kinds.kind import MOST_BLOCKS, OwnCode, Preset, SingleMatmul
from tcwork.model.experiment import experiment_class, round_up
from tcwork.model.fields import choice, size
from tcwork.model.files import read_source
from tcwork.model.measurement import Device
from tcwork.model.memory import matmul_memory

LINE = 64  # fp16 elements in the 128 bytes that the TMA fetches at once
_ANY_SHAPE = (1, 8, 8)  # the TMA needs only rows that are a multiple of 16 bytes
_FOLDER = Path(__file__).with_name("rungs")


class Rung(NamedTuple):
    idea: str
    family: Literal["simt", "wmma", "mma", "wgmma", "cublas"]
    multiples: tuple[int, int, int]  # M, N and K are padded to these
    least_sm: int = 70
    builds_on: str | None = None  # where that is not the rung below

    def runs_on(self, capability: tuple[int, int]) -> bool:
        # Only Hopper has wgmma: Blackwell replaces it with another instruction.
        return capability == (9, 0) if self.family == "wgmma" else capability >= divmod(self.least_sm, 10)

    @property
    def arch(self) -> str | None:
        """The architecture to compile for, if not the GPU's own. Only sm_90a, which no later GPU runs, has wgmma."""
        return "sm_90a" if self.family == "wgmma" else None

    @property
    def has_plan(self) -> bool:
        """Whether it is any-shape.cu, compiled with the tile and the cluster that the planner chooses for a shape."""
        return self.multiples == _ANY_SHAPE

    @property
    def needs(self) -> str:
        return "a Hopper GPU (sm_90)" if self.family == "wgmma" else f"sm_{self.least_sm} or later"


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
    "tiles": Rung("A tile chosen for the shape", "wgmma", _ANY_SHAPE, 90),
    "uniform": Rung("A main loop in uniform registers", "wgmma", _ANY_SHAPE, 90),
    "paired": Rung("Clusters where the loads are slow", "wgmma", _ANY_SHAPE, 90),
    "inside": Rung("No loads past the edges", "wgmma", _ANY_SHAPE, 90),
    "split": Rung("K divided among the blocks of a cluster", "wgmma", _ANY_SHAPE, 90),
    "cublas": Rung("cuBLAS, through PyTorch", "cublas", (1, 1, 1), 0),
}
# Each family's fastest rung with a fixed tile. The family's name is an alias for it.
BEST = {"wmma": "pipelined", "mma": "swizzled", "wgmma": "async-store"}
OUR_RUNGS = [rung for rung in RUNGS if rung != "cublas"]
_SIZES = (256, 1024, 4096, 4097, 8192)
_ALIASES = {rung: family for family, rung in BEST.items()} | {BEST["mma"]: "mma mma.sync"}


def best_rung(capability: tuple[int, int]) -> str:
    fastest_first = "split", "swizzled", "padded", "plain"
    return next((name for name in fastest_first if RUNGS[name].runs_on(capability)), "cublas")


@experiment_class
class Gemm(SingleMatmul):
    """C (m × n) = A (m × k) times B (k × n, column-major), all fp16, accumulated in fp32."""

    kind: ClassVar[str] = "gemm"

    rung: str = choice(
        "cublas",
        "Rung",
        "best names the fastest for the GPU; wmma, mma and wgmma name each family's fastest with a fixed tile",
        dict.fromkeys([*RUNGS, "best"], "") | _ALIASES,
        unlisted=("best",),
    )
    m: int = size(4096, "M", "Rows of A", steps=_SIZES, most=16 * MOST_BLOCKS)
    n: int = size(4096, "N", "Columns of B", steps=_SIZES)
    k: int = size(4096, "K", "Columns of A, and rows of B", steps=_SIZES)

    def _validate(self) -> None:
        self._require_32_bit_indices(*self.padded_sizes)

    def for_gpu(self, device: Callable[[], Device]) -> Self:
        return self.replace(rung=best_rung(device().capability)) if self.rung == "best" else self

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"dtype": "fp16"}

    @property
    def padded_sizes(self) -> tuple[int, int, int]:
        """M, N and K, rounded up to the multiples that the rung needs."""
        rung = RUNGS[BEST["wgmma"] if self.rung == "best" else self.rung]  # until a run says which GPU it is for
        m, n, k = map(round_up, (self.m, self.n, self.k), rung.multiples)
        if rung.has_plan and k != self.k:  # a copy is needed anyway, so it may as well have fast rows
            k = round_up(k, LINE)
        return m, n, k

    @property
    def math_dtype(self) -> str:
        return "fp16"

    @property
    def memory_bytes(self) -> int:
        return matmul_memory(self.padded_sizes, input_bytes=4, output_bytes=2)


def rung_text(rung: str) -> str:
    """The rung's own source file, without the headers that rungs share."""
    return read_source(_FOLDER / ("any-shape.cu" if RUNGS[rung].has_plan else f"{rung}.cu"))


def ideas_of(rung: str) -> tuple[str, ...]:
    """The rungs that share any-shape.cu, up to this one. Each keeps the ideas of those before it."""
    sharing = tuple(name for name in RUNGS if RUNGS[name].has_plan)
    return sharing[: sharing.index(rung) + 1]


def rung_kernel(rung: str) -> str:
    return f"gemm_{RUNGS[rung].family}_{rung.replace('-', '_')}"


def rung_source(rung: str) -> str:
    """The rung's whole source, with a kernel name for profilers, and its launch geometry for the host to read."""
    family, has_plan = RUNGS[rung].family, RUNGS[rung].has_plan
    headers = {
        "wmma": family == "wmma",
        "ampere": RUNGS[rung].least_sm == 80,
        "hopper": family == "wgmma",
        "any-shape": has_plan,
    }
    parts = [read_source(_FOLDER / f"{name}.cuh") for name, is_needed in headers.items() if is_needed]
    if has_plan:  # which gives it both
        return "\n".join([*parts, rung_text(rung)])
    geometry = "__device__ int geometry[] = {BM, BN, THREADS, SHARED_BYTES};\n"
    return "\n".join([*parts, f"#define gemm {rung_kernel(rung)}\n", rung_text(rung), geometry])


def rung_code(gemm: Gemm) -> OwnCode | None:
    if gemm.rung == "cublas":
        return None
    rung = RUNGS[gemm.rung]
    return OwnCode(rung_source(gemm.rung), rung.arch, needs_macros=rung.has_plan)


PRESETS = (
    Preset("One warp per tile", Gemm(rung="warp-tile"), "tensor-cores"),
    Preset("The best WMMA rung", Gemm(rung="wmma"), "tensor-cores"),
    Preset("Healthy: the wgmma rung", Gemm(rung="wgmma"), "tensor-cores"),
    Preset("The same, at sizes that it pads", Gemm(rung="wgmma", m=3000, n=5000, k=1000), "tensor-cores"),
    Preset("Healthy: the last rung, at those sizes", Gemm(rung="split", m=3000, n=5000, k=1000), "tensor-cores"),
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
