"""The rungs for any shape: their programs and kernels on a mock of Hopper's instructions."""

import shutil
import sys
from types import SimpleNamespace

import pytest

import tcwork as tc
from tcwork.kinds import program_for
from tcwork.kinds.gemm.planner import Plan
from tests.support import mock_hopper

pytestmark = [pytest.mark.torch, pytest.mark.compiler, pytest.mark.xdist_group("mock_hopper")]


@pytest.fixture
def run_on_the_mock(monkeypatch):
    import torch

    if not shutil.which("g++"):
        pytest.skip("g++ is not on the PATH")

    def run(gemm, multiprocessors, plan=None):
        launched, properties = [], SimpleNamespace(multi_processor_count=multiprocessors)
        monkeypatch.setitem(sys.modules, "cupy", mock_hopper.mock_cupy(launched))
        monkeypatch.setattr("cuda.core.Program", mock_hopper.program)  # other tests compile it for the GPU
        monkeypatch.setattr("cuda.bindings.driver.cuTensorMapEncodeTiled", mock_hopper.encode_tensor_map)
        monkeypatch.setattr("cuda.bindings.driver.cuOccupancyMaxActiveClusters", mock_hopper.occupancy(multiprocessors))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: properties)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        setup, variables = program_for(gemm).setup.replace('"cuda"', '"cpu"'), {}
        exec(setup.replace("best_plan(m, n, k, at_once, ideas)", repr(plan)) if plan else setup, variables)
        variables["c"].fill_(torch.nan)
        expected = variables["a"].float() @ variables["b"].float().T
        torch.testing.assert_close(variables["call"]().float(), expected, rtol=1e-3, atol=1e-3)
        return launched

    return run


def test_the_mock_agrees_with_a_rung_that_gpus_have_checked(run_on_the_mock):
    assert run_on_the_mock(tc.Gemm("300x260x140", rung="async-store"), 2) == ["gemm_wgmma_async_store"]


@pytest.mark.parametrize("shape", ["1x1x1", "300x264x136", "2100x9x70"])
def test_edges_keeps_its_tile(run_on_the_mock, shape):
    assert run_on_the_mock(tc.Gemm(shape, rung="edges"), 2) == ["gemm_wgmma_edges_128x256_1x1x1"]


@pytest.mark.parametrize(
    ("rung", "plan", "name"),
    [
        ("uniform", Plan(64, 144), "64x144_1x1x1"),
        ("paired", Plan(128, 80, 2, 1), "128x80_2x1x1"),
        ("inside", Plan(192, 64, 2, 2), "192x64_2x2x1"),
        ("split", Plan(64, 176, 1, 2, swapped=True), "64x176_1x2x1_swapped"),
    ],
)
def test_persistent_blocks_go_round_their_stages_and_their_buffers(run_on_the_mock, rung, plan, name):
    m, n = plan.seen(plan.down * plan.bm + 8, plan.across * plan.bn + 8)
    assert run_on_the_mock(tc.Gemm(rung=rung, m=m, n=n, k=264), plan.blocks, plan) == [f"gemm_wgmma_{rung}_{name}"]


@pytest.mark.parametrize(
    "plan",
    [Plan(64, 64), Plan(64, 48, swapped=True), Plan(64, 32, splits=3), Plan(128, 16, splits=2, swapped=True)],
    ids=str,
)
def test_tiles_stay_inside_matrices_that_are_smaller_or_a_little_larger(run_on_the_mock, plan):
    for m, n in [(1, 8), (63, 40), (65, 72), (17, 136)]:
        assert len(run_on_the_mock(tc.Gemm(rung="split", m=m, n=n, k=200), 132, plan)) == 1


def test_blocks_that_share_their_loads_can_also_split_k(run_on_the_mock):
    launched = run_on_the_mock(tc.Gemm("131x72x328", rung="split"), 132, Plan(64, 48, 2, 2, 2))
    assert launched == ["gemm_wgmma_split_64x48_2x2x2"]


def test_the_program_chooses_by_the_number_of_sms(run_on_the_mock):
    gemm = tc.Gemm("128x256x2048", rung="tiles")
    launched = run_on_the_mock(gemm, 1) + run_on_the_mock(gemm, 8)
    assert launched == ["gemm_wgmma_tiles_128x128_1x1x1", "gemm_wgmma_tiles_64x64_1x1x1"]
