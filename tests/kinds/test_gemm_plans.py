"""The rungs that are compiled for each shape: their planner, their kernels, and their results on a GPU."""

import random
import re

import pytest

import tcwork as tc
from tcwork.cuda.compiler import compile_cubin, disassemble, matrix_opcodes_in
from tcwork.kinds import program_for
from tcwork.kinds.gemm.experiment import RUNGS, ideas_of, rung_source
from tcwork.kinds.gemm.planner import Plan, best_plan
from tcwork.sources.choice import live_source, replay_source

ON_AN_H100 = {1: 132, 2: 66, 3: 39, 4: 30, 6: 17, 8: 15}
EXTREMES = [
    Plan(64, 16, splits=8),
    Plan(64, 16, swapped=True),
    Plan(128, 256, 2, 1),
    Plan(128, 176, 2, 2, 2),
    Plan(192, 160, 1, 2, swapped=True),
    Plan(192, 160, splits=2, swapped=True),
]
EVERY_IDEA = ideas_of("split")


def random_shapes(count):
    chance = random.Random(0)
    return [
        (int(2 ** chance.uniform(0, 14)), *(8 * int(2 ** chance.uniform(0, 11)) for _ in "nk")) for _ in range(count)
    ]


@pytest.mark.parametrize("at_once", [ON_AN_H100, {1: 16, 2: 8, 3: 5, 4: 4, 6: 2, 8: 0}], ids=["whole", "a-slice"])
@pytest.mark.parametrize("rung", EVERY_IDEA)
def test_every_shape_has_a_plan_that_the_rung_can_run(rung, at_once):
    for m, n, k in [(1, 8, 8), *random_shapes(30)]:
        plan = best_plan(m, n, k, at_once, ideas_of(rung))
        assert at_once[plan.blocks] > 0
        assert plan.splits <= (-(-k // 64) if rung == "split" else 1)
        assert (plan.bn >= 64 or plan.swapped) if plan.splits == 1 else plan.rounds(m, n, at_once) == 1


def test_the_recorded_plans_are_those_of_this_planner():
    recording = replay_source().recording
    planned = [gemm for gemm in recording.experiments("gemm") if RUNGS[gemm.rung].has_plan]
    assert planned
    for gemm in planned:
        plan = best_plan(*gemm.padded_sizes, ON_AN_H100, ideas_of(gemm.rung))
        assert plan._asdict().items() <= recording.get(gemm).resources.items(), gemm


@pytest.mark.parametrize("shape", [(64, 272, 6552), (8, 680, 6960), (32, 1152, 4304)], ids=str)
def test_k_is_split_where_the_tiles_are_few(shape):
    assert best_plan(*shape, ON_AN_H100, EVERY_IDEA).splits >= 4


def test_a_large_square_gets_the_largest_tile_and_no_split():
    plan = best_plan(4096, 4096, 4096, ON_AN_H100, EVERY_IDEA)
    assert (plan.bm, plan.bn, plan.splits) == (128, 256, 1)


def sass_of(plan, uniform=True):
    macros = plan._asdict() | {"one_tile": plan.splits > 1, "uniform": uniform, "inside": uniform}
    definitions = "".join(f"#define {name.upper()} {value:d}\n" for name, value in macros.items())
    return disassemble(compile_cubin(definitions + rung_source("split"), "sm_90a"))


@pytest.mark.compiler
@pytest.mark.parametrize("uniform", [False, True])
def test_the_rung_uniform_keeps_its_descriptors_in_uniform_registers(uniform):
    sass = sass_of(Plan(64, 128), uniform)
    assert ("R2UR" not in sass[sass.index("HGMMA") : sass.rindex("HGMMA")]) == uniform


@pytest.mark.compiler
@pytest.mark.parametrize("plan", EXTREMES, ids=str)
def test_a_plan_compiles_to_one_wgmma_shape_and_spills_nothing(plan):
    sass = sass_of(plan)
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
    width, splits = re.match(r"gemm_wgmma_split_\d+x(\d+)_\dx\dx(\d)", kernel.name).groups()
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
