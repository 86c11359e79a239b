"""The rung that is compiled for each shape: its planner, its kernels, and its results on a GPU."""

import random
import re

import pytest

import tcwork as tc
from tcwork.cuda.compiler import compile_cubin, disassemble, matrix_opcodes_in
from tcwork.kinds import program_for
from tcwork.kinds.gemm.experiment import rung_source
from tcwork.kinds.gemm.planner import Plan, best_plan
from tcwork.sources.choice import live_source

ON_AN_H100 = {1: 132, 2: 66, 3: 39, 4: 30, 6: 17, 8: 15}
EXTREMES = [Plan(64, 16, 1, 1, 8), Plan(128, 256, 2, 1, 1), Plan(128, 176, 2, 2, 2), Plan(192, 160, 1, 2, 1)]


def random_shapes(count):
    chance = random.Random(0)
    return [
        (int(2 ** chance.uniform(0, 14)), *(8 * int(2 ** chance.uniform(0, 11)) for _ in "nk")) for _ in range(count)
    ]


@pytest.mark.parametrize("at_once", [ON_AN_H100, {1: 16, 2: 8, 3: 5, 4: 4, 6: 2, 8: 0}], ids=["whole", "a-slice"])
def test_every_shape_has_a_plan_that_the_kernel_can_run(at_once):
    for m, n, k in random_shapes(100):
        plan = best_plan(m, n, k, at_once)
        assert at_once[plan.blocks] > 0
        assert plan.splits <= -(-k // 64)
        assert plan.bn >= 64 if plan.splits == 1 else plan.rounds(m, n, at_once) == 1


@pytest.mark.parametrize("shape", [(64, 272, 6552), (8, 680, 6960), (32, 1152, 4304)], ids=str)
def test_k_is_split_where_the_tiles_are_few(shape):
    assert best_plan(*shape, ON_AN_H100).splits >= 4


def test_a_large_square_gets_the_largest_tile_and_no_split():
    plan = best_plan(4096, 4096, 4096, ON_AN_H100)
    assert (plan.bm, plan.bn, plan.splits) == (128, 256, 1)


@pytest.mark.compiler
@pytest.mark.parametrize("plan", EXTREMES, ids=str)
def test_a_plan_compiles_to_one_wgmma_shape_and_spills_nothing(plan):
    values = zip(["BM", "BN", "DOWN", "ACROSS", "SPLITS", "ONE_TILE"], [*plan, int(plan.splits > 1)], strict=True)
    macros = "".join(f"#define {name} {value}\n" for name, value in values)
    sass = disassemble(compile_cubin(macros + rung_source("split"), "sm_90a"))
    assert matrix_opcodes_in(sass) == (f"HGMMA.64x{plan.bn}x16.F32",)
    assert re.findall(r"\b(?:STL|LDL|MEMBAR\.ALL\.GPU)\b", sass) == []
    assert len(re.findall("HGMMA.*gsb0", sass)) * 4 == sass.count("HGMMA")


@pytest.fixture
def hopper():
    if live_source().device().capability != (9, 0):
        pytest.skip("it needs a Hopper GPU")


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_a_run_names_its_plan_and_reads_that_kernels_sass():
    result = tc.run(tc.Gemm("64x272x6552", rung="split"))
    (kernel,) = result.kernels
    width, splits = re.fullmatch(r"gemm_wgmma_split_64x(\d+)_1x1x(\d)", kernel.name).groups()
    assert (result.correct, result.findings, int(splits) > 1) == (True, (), True)
    assert result.measurement.matrix_opcodes == (f"HGMMA.64x{width}x16.F32",)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_results_are_repeatable_bit_for_bit():
    import torch

    from tcwork.cuda.job import start

    variables = start(program_for(tc.Gemm("500x904x4872", rung="split")), "launch")
    first = variables["call"]().clone()
    assert variables["plan"].splits > 1
    assert all(torch.equal(variables["call"](), first) for _ in range(50))
