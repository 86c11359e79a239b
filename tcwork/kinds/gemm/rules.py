"""Failure modes of a hand-written GEMM."""

from __future__ import annotations

from math import ceil

from tcwork.diagnosis.failure_mode import change
from tcwork.diagnosis.observation import Fact, Observation
from tcwork.diagnosis.rules import Diagnosis, failure_mode
from tcwork.kinds.gemm.experiment import LINE, RUNGS, Gemm, best_rung, ideas_of
from tcwork.kinds.gemm.planner import Plan, best_plan
from tcwork.kinds.matmul.observation import MatmulObservation
from tcwork.kinds.matmul.scaling_rules import to_16_bits
from tcwork.kinds.matmul.shape_rules import library_skips_small_work, too_small, unaligned_size
from tcwork.model import gpus
from tcwork.model.experiment import describe_sizes, not_multiples
from tcwork.model.gpus import HOPPER

_BOTTLENECKS = {  # with the nearest rung that is clearly faster for removing it
    "plain": ("It multiplies on CUDA cores.", "warp-tile"),
    "warp-tile": ("Every MMA waits for two loads from global memory or its caches.", "shared"),
    "shared": ("The rows of a tile all start in the same bank of shared memory.", "padded"),
    "padded": ("Each tile is loaded through registers, and the math waits for it.", "pipelined"),
    "async": ("Its tile is small, and each MMA waits for its fragments.", "pipelined"),
    "large": ("Each MMA waits for its fragments to arrive from shared memory.", "pipelined"),
    "pipelined": ("This is the best WMMA rung, but WMMA cannot read a swizzled tile or use `wgmma`.", "async-store"),
    "swizzled": ("`mma.sync` cannot reach Hopper's full rate, which takes `wgmma`.", "async-store"),
    "tma": ("Loads do not overlap with the math.", "specialized"),
    "specialized": ("Each block computes one tile, so the next tile's loads wait for a new block.", "async-store"),
    "persistent": ("The Tensor Cores are idle while a tile is stored.", "async-store"),
}
_FEW_ROWS, _LONG_K = 32, 2048
_TO_CUBLAS = change("cuBLAS chooses its tile for the shape.", is_trade=True, rung="cublas")


class GemmObservation(Observation):
    rung = Fact[str]()
    m = Fact[int]()
    n = Fact[int]()
    k = Fact[int]()


@failure_mode(
    "starved-kernel",
    GemmObservation,
    harm="slow",
    lesson="09",
    title="The kernel does not keep the Tensor Cores fed",
    cause="A Tensor Core consumes operands far faster than global memory can supply them. A fast kernel reuses each "
    "one from shared memory and registers, avoids bank conflicts, and prefetches while it multiplies.",
    holds_on="Every GPU with Tensor Cores. Measured on an H100.",
    measured_on=HOPPER,
    reproducer=Gemm(rung="shared"),
    is_limit=True,
)
def starved_kernel(seen: GemmObservation) -> Diagnosis:
    capability = seen.device.capability
    if seen.rung == "cublas" or not RUNGS[seen.rung].runs_on(capability):
        return None
    if not seen.may_have_run or not gpus.has_tensor_cores(seen.device):
        return None
    best = best_rung(capability)
    if seen.rung == best and capability[0] == 10:
        return "`mma.sync` cannot reach this GPU's full rate, which takes `tcgen05`. No rung uses that.", [_TO_CUBLAS]
    if seen.rung == best or seen.rung not in _BOTTLENECKS:
        return _shape_does_not_suit(seen)
    detail, above = _BOTTLENECKS[seen.rung]
    # At some shapes the rung above gains nothing, and the climb must not end there.
    higher = [name for name in dict.fromkeys([above, best]) if RUNGS[name].runs_on(capability)]
    return detail, [*(change(is_trade=True, rung=name) for name in higher), _TO_CUBLAS]


def _shape_does_not_suit(seen: GemmObservation) -> Diagnosis:
    rung, best = RUNGS[seen.rung], best_rung(seen.device.capability)
    to_best = [change(is_trade=True, rung=best)] if RUNGS[best].has_plan else []
    if any(size % multiple for size, multiple in zip((seen.m, seen.n, seen.k), rung.multiples, strict=True)):
        detail = "The matrices are copied into padded buffers on every call."
        if seen.n % 8 or seen.k % 8:
            return f"{detail} cuBLAS makes no copy, but needs N and K in multiples of 8 to be fast.", []
        return detail, [*to_best, change("cuBLAS needs no such copy.", is_trade=True, rung="cublas")]
    if seen.rung == best and rung.has_plan:
        return None
    sms, ideas = seen.device.multiprocessors, ideas_of(seen.rung) if rung.has_plan else ()
    tile_m, tile_n, _ = RUNGS[rung.builds_on or seen.rung].multiples
    if "tiles" not in ideas and 2 * ceil(seen.m / tile_m) * ceil(seen.n / tile_n) < sms:
        return f"Its {tile_m} × {tile_n} tiles are too few to occupy {sms} SMs.", [*to_best, _TO_CUBLAS]
    missing = _missing_idea(seen, ideas) if ideas and sms else None
    return (missing, to_best) if missing else None


def _missing_idea(seen: GemmObservation, ideas: tuple[str, ...]) -> str | None:
    """What this shape needs of the rungs above."""
    m, n, k, sms = seen.m, seen.n, seen.k, seen.device.multiprocessors
    tiles = ceil(m / 64) * ceil(n / 64)
    if k >= _LONG_K and 4 * tiles < sms:
        return f"Even tiles of 64 × 64 are too few to occupy {sms} SMs, and each walks through all of K."
    # With more tiles, DRAM is the limit, and hides the zeros.
    if "inside" not in ideas and k >= _LONG_K and min(m, n) <= _FEW_ROWS and 2 * tiles < sms:
        return "Its tiles reach far past an edge, and the TMA is slow to fill them with zeros."
    if "paired" not in ideas and k % LINE:
        return f"K is not a multiple of {LINE}, so rows straddle lines of 128 bytes, and loads limit the rate."
    if "uniform" not in ideas and k >= _LONG_K and best_plan(m, n, k, {1: sms}, ideas) == Plan(64, 64):
        return "With 64 × 64 tiles, a step's bookkeeping takes longer than its math."
    return None


@failure_mode(
    "instruction-unsupported",
    GemmObservation,
    harm="refused",
    lesson="09b",
    title="The GPU lacks an instruction that this kernel uses",
    cause="`cp.async` and the 16 × 8 × 16 `mma.sync` were introduced with Ampere. Only Hopper has `wgmma`, which "
    "Blackwell replaces with `tcgen05`. WMMA is the only API that works on every GPU with Tensor Cores.",
    holds_on="From documentation, and checked with the compiler.",
    reproducer=None,
)
def instruction_unsupported(seen: GemmObservation) -> Diagnosis:
    rung, capability = RUNGS[seen.rung], seen.device.capability
    if rung.runs_on(capability) or not seen.may_be_refused:
        return None
    return f"This rung needs {rung.needs}, and the GPU is {seen.device.arch}.", [change(rung=best_rung(capability))]


@instruction_unsupported.also(MatmulObservation)
def weight_only_kernel_unsupported(seen: MatmulObservation) -> Diagnosis:
    if not seen.has_own_kernel or seen.device.capability >= (8, 0) or not seen.may_be_refused:
        return None
    return f"This kernel needs Ampere's `mma.sync` for bf16, and the GPU is {seen.device.arch}.", [to_16_bits(seen)]


@unaligned_size.also(GemmObservation)
def cublas_loads_narrowly(seen: GemmObservation) -> Diagnosis:
    odd = not_multiples(8, n=seen.n, k=seen.k)
    if seen.rung != "cublas" or not odd or (seen.has_run and not seen.has_narrow_loads):
        return None
    return f"{describe_sizes(odd)}: fp16 needs multiples of 8. The ladder's own rungs pad their operands.", []


@too_small.also(GemmObservation)
def cublas_skips_small_work(seen: GemmObservation) -> Diagnosis:
    return library_skips_small_work(seen) if seen.rung == "cublas" else None  # our kernels have no choice of cores
