"""Answers for a GPU that is neither live nor the shipped recording's."""

import dataclasses
import json
import random

import pytest

import tcwork as tc
from tcwork.commands.cli import main
from tcwork.commands.record import quick_experiments
from tcwork.course import check, predict, show
from tcwork.course.lessons import all_exercises, all_lessons
from tcwork.course.rehearsal import cells
from tcwork.kinds.conv.experiment import INT8, INT8X32
from tcwork.model import gpus
from tcwork.model.measurement import Kernel, Measurement
from tcwork.results.forecast import expected_findings
from tcwork.results.result import run_on
from tcwork.sources.choice import imposed, replay_source
from tcwork.sources.recording import Recording, Replay, RulesOnly
from tcwork.ui import forecast_words, words
from tcwork.ui.results import result_report
from tests.support.lessons import PATHS, PUZZLES
from tests.support.older_gpu import OlderGpu
from tests.support.traces import trace

DMMA = "void cutlass::Kernel2<cutlass_80_tensorop_d884gemm_64x32_16x4_nn_align1>(Params)"


class Always:
    """A live source that gives one measurement for everything."""

    name = "live"

    def __init__(self, measurement):
        self.stages, self.device = lambda _: iter([measurement]), lambda: measurement.device


def test_bf16_on_a_t4_gets_an_expectation_and_no_time(capsys):
    result = tc.run(tc.Matmul(dtype="bf16"), gpu="T4")
    assert (result.status, result.source, result.gpu_us, result.nearest) == ("not-recorded", None, None, ())
    assert [(f.id, f.expected, f.fix) for f in result.findings] == [("dtype-unsupported", True, {"dtype": "fp16"})]
    assert main(["run", "matmul", "dtype=bf16", "--gpu", "t4"]) == 0
    said = capsys.readouterr().out
    assert "the Tesla T4 has none for bf16" in said
    assert "not measured: 17.0 ms on CUDA cores, set by math." in said
    assert f"{words.origin(tc.run(tc.Matmul(dtype='bf16')))}, for comparison" in said
    main(["run", "matmul", "--gpu=T4", "--json"])
    assert json.loads(capsys.readouterr().out)["device"]["name"] == "Tesla T4"


def test_a_recording_is_found_by_its_gpus_name(tmp_path, monkeypatch):
    assert tc.run(tc.Matmul(), gpu="h100").source == "recorded"
    assert tc.run(tc.Matmul(), gpu="H100 PCIe").source is None
    monkeypatch.chdir(tmp_path)
    for name in ("Tesla T4", "NVIDIA RTX A4500"):
        device = dataclasses.replace(gpus.device_named("T4"), name=name)
        mine = Recording(device, "2026-01-01", tmp_path / "recordings" / f"{len(name)}.json")
        mine.add(tc.Matmul(), Measurement("refused", device, reason="made up"))
        mine.save()
    (tmp_path / "recordings" / "0.json").write_text("{")
    with pytest.warns(UserWarning, match="Skipping a file"):
        assert [tc.run(tc.Matmul(), gpu=typed).reason for typed in ("T4", "rtx a4500")] == ["made up"] * 2


@pytest.mark.parametrize("name", ["V100", "GTX 1650", "sm_86", "B200"])
def test_every_preset_gets_a_report_on_any_gpu(name):
    for preset in tc.PRESETS:
        result = tc.run(preset.experiment, gpu=name)
        assert f"From tcwork's rules for the {result.device.name}" in result_report(result, result.fix())


@pytest.mark.parametrize("experiment", [INT8X32, INT8.replace(r=7), tc.Attention(path="chained", seq=1024)], ids=repr)
def test_a_rule_that_was_fitted_to_hopper_is_no_fact_elsewhere(experiment):
    hopper = replay_source().device()
    newer = dataclasses.replace(hopper, versions={"cuDNN": "9.24.0"})
    doubts = ["may not hold" in expected_findings(experiment, device)[0].detail for device in (hopper, newer)]
    assert doubts == [False, True]
    assert "cannot tell" in forecast_words.expectation(tc.run(experiment, gpu="B200"))


@pytest.mark.parametrize("counted", [None, True])
def test_fp64_on_a_geforce_is_never_green_and_solves_no_exercise(counted):
    device = gpus.device_named("4090")
    ran = Measurement("ran", device, kernels=(Kernel(DMMA, 1e5, 1, counted),), gpu_us=1e5, correct=True, error=0)
    with imposed(Always(ran)):
        result = tc.run(tc.Matmul(dtype="fp64"))
    assert (words.headline(result)[0], result.findings[0].id) == ("slow", "dtype-unsupported")
    assert tc.audit(trace((DMMA, 5), gpu_name="RTX 3090")).verdict == "cuda-cores"
    assert tc.audit(trace((DMMA, 5), gpu_name="A100")).verdict == "tensor-cores"


def test_our_own_refusal_for_memory_marks_nothing_and_the_recording_stands_in(shown):
    refusal = Measurement("refused", replay_source().device(), stage="memory check", reason="Not enough GPU memory")
    with imposed(Always(refusal)):
        tc.run(tc.Matmul())._ipython_display_()
        prediction = predict.outcome("What happens?", tc.Matmul())
        assert (prediction.answer("It is refused"), prediction.answer("Tensor Cores run")) == (False, True)
        assert predict.outcome("What happens?", tc.Matmul(m=12345)).answer("It is refused") is None
        assert check("first-fix", all_exercises()["first-fix"].start.replace(tf32=True))
    assert "too little free memory" in shown.html
    assert "Recorded on NVIDIA H100" in shown.html


def test_the_gpu_menu_changes_whom_the_panel_answers_for():
    panel = tc.playground(tc.Matmul(dtype="bf16"))
    assert (panel.wait().source, panel.gpu.value) == ("recorded", None)
    panel.gpu.value = "Tesla T4"
    assert (panel.wait().device.name, panel.wait().gpu_us, panel.apply_fix.disabled) == ("Tesla T4", None, False)
    panel.gpu.value = None
    assert (panel.wait().source, panel.gpu.value) == ("recorded", None)
    assert tc.playground("conv", gpu="3070 ti").wait().device.arch == "sm_86"


@pytest.mark.parametrize(
    "lesson", [lesson for lesson in all_lessons() if lesson.notebook != PUZZLES.name], ids=lambda lesson: lesson.number
)
def test_every_lesson_ends_with_what_differs_on_the_readers_gpu(lesson):
    assert cells(PATHS[lesson.notebook], "code")[-1].endswith(f'show.on_your_gpu("{lesson.number}")')
    widget = show.on_your_gpu(lesson.number, "GTX 1650")
    assert "has only CUDA cores" in widget.answer.value
    widget.gpu.value = "NVIDIA H100 80GB HBM3"
    assert "<table>" not in widget.answer.value


def test_the_ladders_ending_says_which_rungs_a_gpu_lacks():
    assert "needs a Hopper GPU" in show.on_your_gpu("09b", "RTX 5090").answer.value


@pytest.mark.parametrize("name", ["T4", "V100"])
def test_the_rules_foresee_what_the_documentation_says_an_older_gpu_does(recorded, name):
    double = OlderGpu(gpus.device_named(name))
    healthy = [result.experiment for result in recorded if not result.findings]
    for experiment in healthy:
        measured = double.measure(experiment)
        is_fine = measured.status == "ran" and "h884" in measured.kernels[0].name
        ids = [finding.id for finding in expected_findings(experiment, double.device())]
        assert is_fine or ids, experiment
        assert not (is_fine and {"dtype-unsupported", "instruction-unsupported", "wmma-arch"} & set(ids)), experiment


def test_a_forced_backend_that_the_gpu_lacks_is_not_merely_slow():
    assert "refused" in forecast_words.expectation(tc.run(tc.Attention(path="torch", backend="flash"), gpu="T4"))


def test_each_part_of_the_ladder_lists_its_own_rungs():
    first, second = (show.on_your_gpu(lesson, "T4").answer.value for lesson in ("09", "09b"))
    assert ("swizzled" in first, "swizzled" in second, "padded" in second) == (False, True, False)


@pytest.mark.parametrize("name", ["NVIDIA GeForce RTX 4060 Laptop GPU", "A10G", "sm_86", "GTX 1080"])
def test_a_lessons_ending_takes_a_gpu_that_has_no_row_in_the_table(name):
    assert gpus.device_named(name).arch in show.on_your_gpu("03", name).answer.value


@pytest.mark.parametrize("has_quick_recording", [False, True])
def test_an_h200_is_never_promised_the_opposite_of_what_the_h100_did(recorded, tmp_path, has_quick_recording):
    h200, told = gpus.device_named("H200"), 0
    quick = Recording(h200, "2026-01-01", tmp_path / "quick.json")
    for experiment in quick_experiments():
        quick.add(experiment, tc.run(experiment).measurement)
    source = Replay(quick) if has_quick_recording else RulesOnly(h200)
    for truth in random.Random(0).sample(recorded, 600):
        result = run_on(truth.experiment, source)
        if not result.source and "cannot tell" not in (said := forecast_words.expectation(result)):
            told += 1
            assert "or else" in said or ("it is refused" in said) == (truth.status != "ran"), (truth, said)
            assert "wrong numbers" in said or truth.correct is not False, (truth, said)
    assert told > 400


def test_a_math_type_that_converts_is_not_said_to_miss_voltas_tensor_cores():
    converting = tc.Conv(dtype="fp32", math="TENSOR_OP_MATH_ALLOW_CONVERSION")
    assert "may convert" in forecast_words.expectation(tc.run(converting, gpu="V100"))
    assert "do not run" in forecast_words.expectation(tc.run(converting.replace(math="DEFAULT_MATH"), gpu="V100"))
    assert "do not run" in forecast_words.expectation(tc.run(tc.Wmma(dtype="fp64", tile="8x8x4"), gpu="4090"))


def test_a_lessons_ending_does_not_call_a_case_safe_that_keeps_another_fault():
    assert "does not apply, but <code>filter-reorder" in show.on_your_gpu("01", "T4").answer.value
    assert "tcgen05" in tc.run(tc.Gemm(rung="swizzled"), gpu="B200").findings[0].detail
