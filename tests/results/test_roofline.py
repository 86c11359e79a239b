"""The roofline's bound: its value, what may beat it, and that it never passes for a measurement."""

import json

import pytest

import tcwork as tc
from tcwork.commands.cli import main
from tcwork.diagnosis.kernel_names import is_transform
from tcwork.model import gpus
from tcwork.results.roofline import bounds
from tcwork.ui import words
from tcwork.ui.plots.results import has_bars, kernel_bars
from tcwork.ui.results import result_report

H100_L2_BYTES = 50 * 2**20


@pytest.mark.parametrize(
    ("experiment", "gpu", "us", "by"),
    [
        (tc.Matmul(), "T4", 2 * 4096**3 / 65e6, "math"),
        (tc.Matmul(dtype="bf16"), "T4", 2 * 4096**3 / 8.1e6, "math"),
        (tc.Matmul(), "1080ti", 2 * 4096**3 / 11.3e6, "math"),
        (tc.Matmul(accumulate="fp16"), "4090", 2 * 4096**3 / 330.3e6, "math"),
        (tc.Matmul(method="sparse"), "A100", 2 * 4096**3 / 624e6, "math"),
        (tc.Matmul("1x8000x8000"), None, 2 * (8000**2 + 16000) / 3350e3, "memory"),
        (tc.Conv("1x64x100x100 k=64 r=1 stride=2"), "L4", 2 * (2 * 64 * 50**2 + 64**2) / 300e3, "memory"),
        (tc.Attention("2x4x16x64"), "V100", 2 * 4 * 2 * 4 * 16 * 64 / 900e3, "memory"),
        (tc.Matmul(), "sm_86", None, None),
        (tc.Matmul(), "RTX 4090 Laptop GPU", None, None),
    ],
    ids=str,
)
def test_the_bound_is_the_work_over_the_published_figure(experiment, gpu, us, by):
    result = tc.run(experiment, gpu=gpu)
    assert (result.bound_us, result.bound_by, result.gpu_us) == (us and pytest.approx(us), by, None)
    if result.forecast.is_refusal:
        assert words.least_times(result) == ""
    else:
        assert ("no bound" if us is None else "not measured") in words.least_times(result)


def test_every_preset_has_a_bound_on_every_gpu_with_figures():
    for model in (model for model in gpus.GPUS if model.bandwidth_gb_s):
        for experiment in (preset.experiment for preset in tc.PRESETS):
            cores = {bound.cores for bound in bounds(experiment, model.device)}
            assert "cuda-cores" in cores, (model.name, experiment)
            assert "tensor-cores" in cores or not gpus.multiplies(model.device, experiment.math_dtype)


def test_no_correct_run_beats_its_bound_but_for_a_cause_that_is_shown(recorded):
    causes = set()
    for result in (result for result in recorded if result.correct):
        for bound in bounds(result.experiment, result.device):
            if bound.cores == "cuda-cores" and result.verdict != "cuda-cores":
                continue
            if result.gpu_us < bound.math_us:
                assert any(is_transform(kernel.name) for kernel in result.kernels), result
                assert "Winograd" in words.least_times(result), result
                causes.add("fewer operations")
            elif result.gpu_us < bound.memory_us:
                assert result.gpu_us > bound.memory_us * (1 - H100_L2_BYTES / result.experiment.least_bytes), result
                assert "still in L2" in words.least_times(result), result
                causes.add("output in L2")
    assert causes == {"fewer operations", "output in L2"}


def test_a_recorded_run_has_its_bound_too(capsys):
    main(["run", "matmul", "--json"])
    answer = json.loads(capsys.readouterr().out)
    assert (round(answer["bound_us"]), answer["bound_by"], answer["source"]) == (139, "math", "recorded")
    assert "139 µs on Tensor Cores, set by math; 1,026 µs on CUDA" in " ".join(
        result_report(tc.run(tc.Matmul()), None).split()
    )


@pytest.mark.parametrize(
    ("m", "gpu", "beside"),
    [
        (4096, "T4", "H100 80GB HBM3, not the T4: the same run"),
        (4104, "T4", "H100 80GB HBM3, not the T4: m="),
        (4104, None, "Another run: "),
    ],
)
def test_the_plot_draws_bounds_hollow_and_says_whose_the_filled_bars_are(m, gpu, beside):
    result = tc.run(tc.Matmul(m=m), gpu=gpu)
    figure = kernel_bars([result], ["Now"])
    *measured, hollow = figure.data
    assert (hollow.name, hollow.marker.color) == ("Bound, not measured", "rgba(0,0,0,0)")
    assert (hollow.x[0], len(hollow.x), has_bars([result])) == (result.bound_us, 2, True)
    labels = [note.text for note in figure.layout.annotations[::2]]
    assert measured
    assert all(labels[row].startswith(beside) for trace in measured for row in trace.y)
    assert all(labels[row].startswith("T4: bound on" if gpu else "Bound on") for row in hollow.y)
    assert {trace.name == "Measured on another GPU" for trace in measured} == {bool(gpu)}


def test_a_comparison_keeps_one_bar_for_each_run():
    figure = tc.compare(tc.Matmul(m=4104), tc.Matmul()).figure
    assert [(trace.name, trace.y) for trace in figure.data] == [
        ("Tensor Core math", (1,)),
        ("Bound, not measured", (0,)),
    ]
