"""Advice that was not measured agrees with the recorded times, and an answer speaks of what was asked."""

import random
from collections import defaultdict

import pytest

import tcwork as tc
from tcwork.diagnosis.failure_mode import Change
from tcwork.diagnosis.thresholds import is_clearly_faster
from tcwork.results.forecast import expected_findings
from tcwork.ui import forecast_words, words
from tcwork.ui.plots.results import kernel_bars
from tcwork.ui.results import result_report

RESNET = tc.Conv(api="torch", layout="NCHW", c=128, k=128, h=28, w=28)


def report(experiment, gpu=None):
    return " ".join(result_report(tc.run(experiment, gpu=gpu), None).split())


def test_no_change_that_was_recorded_as_slower_is_advised_for_a_like_gpu(recorded):
    times, slower = {run.experiment.key: run.gpu_us for run in recorded if run.correct}, defaultdict(list)
    for run in recorded:
        for finding in expected_findings(run.experiment, run.device) if run.correct else ():
            after = finding.fix and times.get(run.experiment.replace(**finding.fix).key)
            if finding.harm == "slow" and after and is_clearly_faster(after, run.gpu_us):
                slower[finding.id, *finding.fix].append((run.experiment, finding.fix))
    assert len(slower) > 10
    for (id, *_), cases in slower.items():
        for experiment, fix in random.Random(0).sample(cases, min(len(cases), 3)):
            result = tc.run(experiment, gpu="H100 PCIe")
            (finding,) = (each for each in result.findings if each.id == id and each.fix == fix)
            assert not result.source
            assert "did not help" in forecast_words.change_to_try(result, finding), experiment


def test_a_change_that_was_slower_at_the_nearest_size_is_not_advised():
    experiment = tc.Conv(layout="NCHW", dtype="fp32", c=132, groups=2, n=16)
    assert "`layout=NHWC`, but it did not help with `n=32`" in report(experiment)
    assert tc.run(experiment).advised is None


@pytest.mark.parametrize("gpu", ["Titan Xp", "T4", "A100", None])
def test_an_fp32_depthwise_convolution_keeps_its_layout(gpu):
    experiment = RESNET.replace(dtype="fp32", n=2, c=32, k=32, h=512, w=512, groups=32)
    assert "layout=NHWC`." not in (said := report(experiment, gpu))
    assert "Keep NCHW" in said
    assert "wait for the GPU" in said


def test_no_green_run_is_several_times_slower_than_in_16_bits(recorded):
    runs, beaten = {run.experiment.key: run for run in recorded if run.correct}, 0
    for run in runs.values():
        if run.experiment.kind in ("conv", "matmul", "attention") and run.experiment.dtype in ("fp32", "fp64"):
            narrow = runs.get(run.experiment.replace(dtype="bf16").key)
            if narrow and run.gpu_us > 3 * narrow.gpu_us:
                beaten += 1
                assert words.headline(run)[0] != "good", run
    assert beaten > 100


def test_fp32_attention_has_a_measured_fix():
    fix = tc.run(tc.Attention("path=torch dtype=fp32 mask=causal batch=1 heads=32 seq=4096 head_dim=128")).fix()
    assert fix.worked
    assert fix.changes == {"dtype": "bf16"}


@pytest.mark.parametrize("gpu", [None, "T4", "A100", "RTX 4090"])
@pytest.mark.parametrize("m", [3, 7, 15])
def test_a_skinny_matmul_pads_its_weight_once(gpu, m):
    result = tc.run(tc.Matmul(m=m, n=30522, k=768, b_layout="col_major"), gpu=gpu)
    assert [finding.id for finding in result.findings] == ["unaligned-size", "memory-bound"]
    assert [change.fields for change in result.findings[0].changes] == [{"n": 30528}]


def test_a_few_rows_on_cuda_cores_are_blamed_on_the_odd_size_only_far_from_the_bandwidth():
    layer = tc.Matmul(dtype="bf16", b_layout="col_major", n=50257, k=768)
    (near,), (far,) = (tc.run(layer.replace(m=m)).findings for m in (2, 4))
    assert (near.id, far.id) == ("memory-bound", "unaligned-size")
    assert [change.fields for change in far.changes] == [{"n": 50264}]


@pytest.mark.parametrize("sizes", ["n=1 c=256 k=512 stride=2", "n=64 c=1024 k=256 h=14 w=14"])
def test_a_pointwise_layer_in_fp32_gets_channels_last_where_that_is_faster(sizes):
    result = tc.run(tc.Conv(f"api=torch layout=NCHW dtype=fp32 r=1 {sizes}"))
    assert [finding.id for finding in result.findings] == ["pointwise-layout"]
    assert tc.run(result.experiment.replace(layout="NHWC")).gpu_us < result.gpu_us / 1.5


def test_the_rules_alone_seldom_claim_a_layout_fault_that_the_run_lacks(recorded):
    layout_faults = {"layout-transposes", "pointwise-layout"}
    claims = [
        (run, any(each.id in layout_faults for each in run.findings))
        for run in recorded
        if run.experiment.kind == "conv" and run.status == "ran"
        for finding in expected_findings(run.experiment, run.device)
        if finding.id in layout_faults
    ]
    false = [run for run, is_shown in claims if not is_shown]
    assert len(claims) > 100
    assert len(false) <= 4, false  # three channels through the legacy API


@pytest.mark.parametrize("gpu", [None, "RTX 3060"])
def test_a_pointwise_convolution_is_not_blamed_for_transposes(gpu):
    pointwise = RESNET.replace(r=1, n=1, c=16, k=16, h=176, w=320)
    assert not tc.run(pointwise, gpu=gpu).findings
    assert "not well" not in report(pointwise, gpu)
    assert [each.id for each in tc.run(pointwise.replace(stride=2), gpu=gpu).findings] == ["layout-transposes"]
    misaligned = RESNET.replace(r=1, n=48, c=1024, k=256, h=14, w=14)
    assert [each.id for each in tc.run(misaligned, gpu=gpu).findings] == ["pointwise-layout"]


def test_a_fault_that_the_like_runs_lack_is_not_credited_to_them():
    said = report(tc.Conv(layout="NCHW", c=3, n=24))
    assert "do not show this" in said
    assert "not well, like" not in said


def test_a_fix_that_gives_up_a_type_drops_the_steps_for_that_type():
    stem = RESNET.replace(dtype="int8", c=3, k=64, h=224, w=224, r=7, stride=2)
    smallest = {"dtype": "fp16", "layout": "NHWC"}
    assert tc.run(stem, gpu="L4").findings[0].fix == smallest
    assert tc.run(stem).fix().changes == smallest
    assert tc.run(tc.Conv(dtype="int8", c=132, r=7)).fix().changes == {"dtype": "fp16", "pad_to": 16}  # it pays there


def test_the_faster_setting_on_the_recorded_gpu_is_named():
    said = report(tc.Attention("path=torch dtype=bf16 mask=tensor batch=1 heads=32 seq=4096 head_dim=128"), "RTX 4090")
    assert "`mask=causal`" in said
    assert "only if the mask is the causal one" in said


def test_a_head_that_is_padded_in_each_call_is_named():
    bert = tc.Attention(path="torch", batch=8, heads=12, seq=504, head_dim=60)
    assert "`head_dim=64` needs no copies" in report(bert)
    assert "copies" not in report(bert.replace(head_dim=64))
    assert "needs no copies" not in report(bert, "T4")  # which has no flash attention


@pytest.mark.parametrize("experiment", [tc.Matmul(dtype="fp32"), tc.Conv(api="torch", dtype="fp32", tf32=False)])
def test_tf32_comes_first_only_where_its_peak_is_higher(experiment):
    assert tc.run(experiment, gpu="A100").findings[0].fix == {"tf32": True}
    changes = tc.run(experiment, gpu="RTX 5090").findings[0].changes
    assert [change.fields for change in changes] == [{"dtype": "fp16"}, {"tf32": True}]
    assert "105 TFLOPS in TF32 and 105 in fp32" in report(experiment, "RTX 5090")


def test_the_size_that_was_moved_is_named():
    assert "C = 130: not a multiple of 8" in (said := report(RESNET.replace(c=130)))
    assert "cannot tell" not in said
    assert "Each of the 32 groups" in report(grouped := RESNET.replace(groups=32))
    assert {other.groups > 1 for other in tc.run(grouped).nearest} == {True}


def test_a_limit_is_named_where_it_applies():
    assert "at most 256" in report(tc.Attention(path="torch", heads_per_key=4, head_dim=512))
    assert "twice as fast" in report(tc.Matmul(accumulate="fp16"), "RTX 4090")
    assert "twice as fast" not in report(tc.Matmul(accumulate="fp16"), "Titan Xp")


def test_a_refused_call_is_shown_no_bound():
    experiment = tc.Matmul(dtype="fp8", b_layout="col_major")
    assert "Least time" not in report(experiment, "A100")
    assert "bound" not in kernel_bars([tc.run(experiment, gpu="A100")], ["Now"]).to_json().lower()


def test_joined_changes_give_each_cost_once():
    assert Change({}, "One. Two.").followed_by(Change({}, "One. Three.")).cost == "One. Two. Three."


def test_a_panel_applies_unmeasured_advice_and_drops_another_layers_bar():
    panel = tc.playground(tc.Matmul(m=4096, n=4096, k=4096))
    panel.wait()
    panel.select(skinny := tc.Matmul(m=7, n=30522, k=768, b_layout="col_major"))
    panel.wait()
    assert not panel.apply_fix.disabled
    panel.apply_fix.click()
    assert panel.wait().experiment == skinny.replace(n=30528)
    assert "Fix applied" not in panel._fix_notes.value
    for experiment in (tc.Matmul(m=4096, n=4096, k=4096), tc.Matmul(m=1, n=768, k=3072, b_layout="col_major")):
        panel.select(experiment)
        panel.wait()
    assert "Now" in str(panel._plot.outputs)
    assert "Earlier" not in str(panel._plot.outputs)
