"""Right matmuls give NumPy's values, and a GPU's layouts and bank conflicts. Broken ones give their fault."""

import itertools
import re

import numpy as np
import pytest

from tcwork.course.lessons import l05_wmma
from tcwork.emulator import launch
from tcwork.kinds.gemm.experiment import rung_source
from tcwork.kinds.wmma.experiment import FRAGMENTS, Wmma, tile_sizes, wmma_source
from tcwork.sources.choice import replay_source
from tests.emulator.support import RUNGS, compile_ptx, line_of, mutated, run_matmul, run_rung
from tests.support.lessons import PATHS, solutions

pytestmark = pytest.mark.compiler
# `measurement.profile["bank_conflicts"]` of `tc.Gemm("1024x1024x1024", rung=...)`, from an H100's counters.
COUNTED_AT_1024 = {
    "plain": 166_898,
    "warp-tile": 70_407,
    "shared": 3_735_552,
    "padded": 65_536,
    "async": 65_536,
    "large": 65_835,
    "pipelined": 65_843,
    "swizzled": 0,
}
SOLUTIONS = {
    name: code.partition("\n")[2]
    for path in PATHS.values()
    for name, code in solutions(path).items()
    if "%%cuda" in code
}


def run_solution(name, shape, source=None, **options):
    tile, threads = (16, 32) if name in ("linear-kernel", "ragged-kernel") else (64, 128)
    grid, b_order = (-(-shape[1] // tile), -(-shape[0] // tile)), "C" if name == "ragged-kernel" else "F"
    return run_matmul(source or SOLUTIONS[name], "matmul", shape, grid, threads, b_order=b_order, **options)


@pytest.mark.parametrize("rung", RUNGS)
def test_a_rung_is_right_and_has_the_bank_conflicts_that_an_h100_counted(rung):
    (bm, bn, *_), k = RUNGS[rung], 128
    run, error = run_rung(rung, (bm, bn, k))
    assert (run.outcome, run.is_finished, bool(run.matrix_instructions)) == ("clean", True, rung != "plain")
    assert error < 1e-3
    shared = [access for access in run.accesses if access.space == "shared"]
    in_loop = [access for access in shared if access.line > line_of(rung_source(rung), "constexpr int BM")]
    assert max((access.bank_ways for access in in_loop), default=1) == (8 if rung == "shared" else 1)
    each_step = sum(access.bank_conflicts for access in in_loop)
    at_the_end = sum(access.bank_conflicts for access in shared) - each_step
    ours = (each_step * 1024 // k + at_the_end) * (1024 // bm) * (1024 // bn)
    counted = COUNTED_AT_1024[rung]
    if rung == "plain":  # the counter has only the waits of one block for the L1 traffic of another
        assert ours == 0
    else:
        assert ours == pytest.approx(counted, rel={"warp-tile": 0.07, "large": 0.005, "pipelined": 0.005}.get(rung, 0))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("linear-kernel", (48, 80, 32)),
        ("ragged-kernel", (4, 4, 4)),
        ("ragged-kernel", (37, 21, 53)),
        ("repair-kernel", (64, 128, 128)),
        ("faster-kernel", (128, 64, 128)),
    ],
)
def test_the_lessons_solutions_are_right(name, shape):
    run, error = run_solution(name, shape)
    assert (run.outcome, error < 1e-6) == ("clean", True)


def wmma_variants():
    """The WMMA kernel in every type, tile and layout, as one source, since the headers are slow to compile."""
    layouts = itertools.product(("row_major", "col_major"), repeat=2)
    variants, parts = {}, ["#include <mma.h>"]
    for (a_layout, b_layout), dtype in itertools.product(layouts, FRAGMENTS):
        for tile in FRAGMENTS[dtype].tiles:
            name, wmma = (
                f"{dtype}_{tile}_{a_layout}_{b_layout}",
                Wmma(dtype=dtype, tile=tile, a_layout=a_layout, b_layout=b_layout),
            )
            source = (
                wmma_source(wmma)
                .replace("wmma_matmul", name)
                .replace("    for (int step", "#pragma unroll 1\nfor (int step")
            )
            parts += [
                f"namespace in_{name} {{",
                source,
                "}",
                *(f"#undef {x}" for x in re.findall(r"#define (\w+)", source)),
            ]
            variants[name] = wmma
    return variants, "\n".join(parts)


VARIANTS, ALL_VARIANTS = wmma_variants()


@pytest.mark.parametrize("name", VARIANTS)
def test_the_wmma_kernel_is_right_in_every_type_tile_and_layout(name):
    wmma, rng, (m, n, k) = VARIANTS[name], np.random.default_rng(0), (32, 96, 48)
    fragment, (tile_m, tile_n, _) = FRAGMENTS[wmma.dtype], tile_sizes(name.split("_")[1])
    a, b = rng.integers(-128, 128, (m, k)), rng.integers(-128, 128, (k, n))  # exact in every type

    def stored(matrix, layout):
        array = np.ascontiguousarray(matrix if layout == "row_major" else matrix.T, fragment.numpy_input)
        return (array.view(np.uint32) >> 16).astype(np.uint16) if wmma.dtype == "bf16" else array

    left, right, c = stored(a, wmma.a_layout), stored(b, wmma.b_layout), np.zeros((m, n), fragment.numpy_output)
    sizes = {"m": m, "n": n, "k": k, "lda": left.shape[1], "ldb": right.shape[1]}
    arguments = {"a": left, "b": right, "c": c} | {name: np.int32(size) for name, size in sizes.items()}
    blocks = m // tile_m * (n // tile_n) // 5 + 1  # some warps of the last one return early
    run = launch(compile_ptx(ALL_VARIANTS), name, arguments, blocks, 5 * 32)
    assert (run.outcome, np.array_equal(c, a @ b)) == ("clean", True)


def test_each_lane_holds_the_elements_that_it_held_on_an_h100():
    held, indices = np.full((3, 32, 16), -1, np.int32), np.arange(256)
    arguments = {"halves": indices.astype(np.float16), "floats": indices.astype(np.float32), "held": held}
    run = launch(compile_ptx(l05_wmma.LANES.cuda), "fragment_lanes", arguments, 1, 32)
    ours = [[[index for index in lane if index >= 0] for lane in lanes] for lanes in held.tolist()]
    assert dict(zip(["a", "b", "accumulator"], ours, strict=True)) == replay_source().probe(l05_wmma.LANES).values
    assert run.outcome == "clean"


@pytest.mark.parametrize(
    ("rung", "old", "new", "fault", "line", "other_line"),
    [
        ("plain", "x];\n        __syncthreads();", "x];", "race", "sum +=", "a_tile[y][x] ="),
        ("plain", "[i];\n        __syncthreads();", "[i];", "race", "a_tile[y][x] =", "sum +="),
        ("plain", "step < k", "step <= k", "out-of-bounds", "a_tile[y][x] =", None),
        ("plain", "x];\n        __sync", "x];\n if (y) __sync", "divergent-barrier", "if (y)", "        __syncthreads"),
        ("plain", "step += BK", "step += m / 1024", "endless", "for (int step", None),
        ("warp-tile", "major);\n    __syncwarp();", "major);", "race", "eight[i] =", "store_matrix_sync"),
        ("warp-tile", "wmma::fill_fragment(sum, 0.0f);", "", "uninitialized", "mma_sync", None),
        ("padded", "BK + 8", "BK + 1", "misaligned", "*(uint4*)(to", None),
        (
            "async",
            "wait_for_all_copies_but<STAGES - 2>();",
            "",
            "copy-not-waited",
            "(b_parts[j], b_rows",
            "cp.async.cg",
        ),
    ],
)
def test_a_mutated_rung_has_its_fault_at_its_line(rung, old, new, fault, line, other_line):
    source = mutated(rung_source(rung), old, new)
    run, _ = run_rung(rung, (*RUNGS[rung][:2], 64), source, seconds=0.8 if fault == "endless" else 5)
    assert {found.id for found in run.faults} == {fault}
    expected = line_of(source, line), other_line and line_of(source, other_line)
    assert expected in [(found.line, found.other_line) for found in run.faults]


@pytest.mark.parametrize(
    ("old", "new", "fault", "line"),
    [
        ("&b_copy[0][0], 16", "&b_copy[0][0], 17", "misaligned", "(b_tile, &b_copy"),
        ("row + y < m && col", "row + y <= m && col", "out-of-bounds", "= c_copy"),
        (
            "a_copy[y][x] = row + y < m && step + x < k ?",
            "if (step + x < k) a_copy[y][x] = row + y < m ?",
            "uninitialized",
            "(a_tile, &a_copy",
        ),
        ("a_copy[y][x] = row + y < m && step", "if (row + y < m) a_copy[y][x] = step", None, None),  # rows never stored
    ],
)
def test_a_mutated_ragged_kernel_has_its_fault_at_its_line(old, new, fault, line):
    source = mutated(SOLUTIONS["ragged-kernel"], old, new)
    run, error = run_solution("ragged-kernel", (20, 21, 9), source)
    assert [(found.id, found.line) for found in run.faults] == ([(fault, line_of(source, line))] if fault else [])
    assert fault or error < 1e-6
