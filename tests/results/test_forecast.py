"""What is expected of a choice that was not recorded, and which runs that rests on."""

import copy
import random
from collections import Counter

import pytest

import tcwork as tc
from tcwork.kinds.conv.experiment import INT8
from tcwork.results.forecast import outcome_of
from tcwork.results.result import run_on
from tcwork.sources.choice import replay_source
from tcwork.sources.recording import Replay
from tcwork.ui import forecast_words
from tcwork.ui.results import result_report


def menus(experiment):
    specs = experiment.specs()
    return {
        name: value for name, value in experiment.to_dict().items() if name in specs and specs[name].control != "size"
    }


@pytest.mark.parametrize(
    ("experiment", "said"),
    [
        (tc.Attention("path=torch backend=math batch=4 heads=16 seq=256 head_dim=64"), "it runs on CUDA cores"),
        (tc.Matmul("8192x50257x768"), "it runs on Tensor Cores"),
        (tc.Matmul(b_layout="col_major", m=4093, n=3072, k=768), "it runs on Tensor Cores"),
        (tc.Attention(path="torch", mask="causal", batch=1, heads=12, seq=515), "it runs on Tensor Cores"),
        (INT8.replace(c=133), "it is refused"),
        (INT8.replace(c=172), "it runs on CUDA cores"),
    ],
    ids=str,
)
def test_an_expected_outcome_is_that_of_the_runs_shown(experiment, said):
    result = tc.run(experiment)
    assert forecast_words.expectation(result).startswith(f"Expected: {said}")
    assert {forecast_words._OUTCOMES[outcome_of(tc.run(other))] for other in result.nearest} == {said}
    assert all(menus(other) == menus(experiment) for other in result.nearest)
    assert " ".join(result_report(result, None).split()).count("` (") == len(result.nearest)


@pytest.mark.parametrize("radius", [0, 1], ids=["alone", "with its neighbours"])
def test_a_stated_outcome_is_right_for_runs_that_are_held_out(recorded, radius):
    whole, counts = replay_source().recording, Counter()
    for truth in random.Random(radius).sample(recorded, 80):
        ours, rest = truth.experiment, copy.copy(whole)
        rest.get = lambda other, ours=ours: whole.get(other) if len(other.changes_from(ours)) > radius else None
        result = run_on(ours, Replay(rest))
        if result.forecast.basis == "like-runs":
            counts[result.forecast.outcomes == [outcome_of(truth)]] += 1
            assert all(menus(other) == menus(ours) for other in result.nearest)
    assert counts[False] == 0
    assert counts[True] >= 40


@pytest.mark.parametrize(
    "ours",
    [
        tc.Matmul("m=40 n=8 k=80 dtype=int8"),
        tc.Matmul("m=40 n=40 k=4095 dtype=int8 pad_to=16"),
        INT8.replace(c=144, stride=2),
    ],
    ids=str,
)
def test_irregular_neighbours_give_no_wrong_outcome(ours):
    whole, rest = replay_source().recording, copy.copy(replay_source().recording)
    rest.get = lambda other: None if other.key == ours.key else whole.get(other)
    forecast = run_on(ours, Replay(rest)).forecast
    assert tc.run(ours).source
    assert forecast.basis != "like-runs" or forecast.outcomes == [outcome_of(tc.run(ours))]


@pytest.mark.parametrize("gpu", ["T4", "4090", "Jetson Orin", "H200"])
@pytest.mark.parametrize("experiment", [tc.Matmul("4000x4000x4000"), tc.Conv("8x64x30x30")], ids=str)
def test_a_healthy_shape_on_another_gpu_is_told_which_cores_are_documented(experiment, gpu):
    said = forecast_words.expectation(tc.run(experiment, gpu=gpu))
    assert "Tensor Cores" in said
    assert "documented for fp16" in said


def test_tensor_cores_are_not_promised_where_the_h100_used_none(recorded):
    surprises = [
        result.experiment
        for result in recorded
        if result.verdict == "cuda-cores" and result.experiment.kind == "attention"
    ]
    assert surprises
    for experiment in surprises:
        assert "Expected: it runs on Tensor" not in forecast_words.expectation(tc.run(experiment, gpu="H100 PCIe"))
