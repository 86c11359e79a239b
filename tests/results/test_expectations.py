"""An answer without a run agrees with itself, and with what the H100 recorded."""

import random

import pytest

import tcwork as tc
from tcwork.diagnosis.rules import RULES, Answer
from tcwork.kinds import KINDS, kind_of, own_code_of
from tcwork.kinds.matmul.observation import TF32_NOTE
from tcwork.model import gpus
from tcwork.results.forecast import expected_findings
from tcwork.ui import forecast_words
from tcwork.ui.results import result_report
from tests.kinds.test_advice import STARTS, moved

STEM = KINDS["conv"].real_layers["ResNet-50 conv1, 7×7"]
ROW_SCALED = tc.Matmul(dtype="fp8", b_layout="col_major", scale_per="row")


def report(experiment, gpu):
    return " ".join(result_report(tc.run(experiment, gpu=gpu), None).split())


def ids(experiment, device):
    return {finding.id for finding in expected_findings(experiment, device)}


def test_a_fix_for_slowness_is_not_joined_to_a_guess():
    assert "Try `layout=NHWC`." in report(STEM, "T4")
    said = report(STEM.replace(layout="NHWC"), "T4")
    before, after = (tc.run(STEM.replace(layout="NHWC", c=c)).gpu_us for c in (3, 8))
    assert f"`c=8`, but it did not help this call on the H100 80GB HBM3: {before:.1f} µs → {after:.0f} µs." in said


@pytest.mark.parametrize("gpu", ["V100", "T4", "A100", "RTX 4090", "B200"])
def test_advice_that_was_slower_on_the_h100_says_so(gpu):
    slower = 0
    for start in [*STARTS, STEM.replace(layout="NHWC")]:
        result, before = tc.run(start, gpu=gpu), tc.run(start)
        for finding in (finding for finding in result.findings if finding.harm == "slow" and finding.fix):
            after = tc.run(start.replace(**finding.fix))
            is_alike = all(
                ids(run.experiment, run.device) == ids(run.experiment, result.device) for run in (before, after)
            )
            if is_alike and before.gpu_us and after.gpu_us and after.gpu_us > before.gpu_us:
                slower += 1
                assert "did not help" in forecast_words.change_to_try(result, finding), start
    assert slower


@pytest.mark.parametrize("gpu", ["GTX 1080", "V100", "T4", "RTX 4090", "RTX 5090", "B200"])
def test_no_note_contradicts_a_finding_or_the_expectation(gpu):
    chance, noted = random.Random(gpu), 0
    starts = [tc.Attention(path="torch"), tc.Conv(dtype="fp32"), tc.Conv(dtype="fp32", api="torch"), ROW_SCALED]
    for start in (moved(start, chance) for start in starts for _ in range(40)):
        result = tc.run(start, gpu=gpu)
        notes, found = " ".join(result.notes), {finding.id for finding in result.findings}
        noted += bool(notes)
        assert "memory-efficient" not in notes or "attention-backend" not in found, start
        assert TF32_NOTE not in notes or not found & {"tf32-off", "math-type", "algorithm", "cudnn-bypassed"}, start
        assert "refuse" not in notes or forecast_words.expectation(result).startswith("It may be refused"), start
    assert noted


@pytest.mark.parametrize(
    ("experiment", "gpu", "said", "unsaid"),
    [
        (tc.Attention(path="torch", head_dim=60, seq=513), "T4", "must be a multiple of 8", "memory-efficient"),
        (tc.Attention(path="torch"), "T4", "set `heads_per_key`", "falls back"),
        (tc.Attention(path="torch", heads=16, heads_per_key=4), "T4", "Try `heads_per_key=1`", "kernel here"),
        (tc.Attention(path="torch", heads=16, heads_per_key=4), "A100", "it runs on Tensor Cores", "falls back"),
        (tc.Attention(path="torch", heads_per_key=4, mask="tensor"), "4090", "falls back", "It should use"),
        (tc.Conv("api=torch layout=NCHW c=1 k=1 r=51"), "A100", "an FFT or a direct kernel", "layout=NHWC"),
        (tc.Matmul(dtype="int8", b_layout="col_major"), "GB300", "far slower than TF32", "Expected: it runs"),
        (tc.Conv(algo=2), "A100", "It may be refused", "Expected, by"),
        (tc.GraphMatmul(engine=2, k=520), "L4", "It may be refused", "Expected: it runs"),
        (tc.Conv(dtype="int8", c=133), "A100", "by `channel-multiple`: it is refused", "does not reach"),
        (tc.Conv(dtype="fp64", c=72), "H100 PCIe", "does not reach", "it is refused"),
        (tc.Matmul("48x8x80 dtype=int8"), None, "runs their neighbours", "Expected: it"),
        (tc.Conv("dtype=int8 c=132 pad_to=16 w=20"), None, "cover only some shapes", "Expected: it"),
        (ROW_SCALED, "RTX 5090", "It may be refused", "Expected: it runs"),
        (ROW_SCALED, "L4", "need PyTorch 2.7 or later", "Expected: it runs"),
        (tc.Matmul(b_layout="col_major", m=1008, n=50257, k=768), None, "Tensor Cores, but not well", "cannot tell"),
        (tc.Matmul(m=2, n=4864, k=896), "GTX 1650", "Time `dtype=fp32` beside it", "smaller data type"),
        (tc.Matmul(dtype="bf16"), "GTX 1650", "Time `dtype=fp32` beside it", "twice"),
        (tc.Matmul(dtype="int8", m=100), "T4", "This answer is about `torch._int_mm`", "torch.matmul"),
        (tc.Conv(api="torch", dtype="fp32"), "V100", "time `layout=NCHW` too", "TF32 rounds"),
        (tc.Conv(api="torch", dtype="fp32"), "A100", "TF32 rounds", "layout=NCHW"),
    ],
)
def test_an_answer_says_what_is_known_of_the_case(experiment, gpu, said, unsaid):
    text = report(experiment, gpu)
    assert said in text
    assert unsaid not in text


def test_the_call_that_is_named_is_in_the_program():
    t4 = gpus.device_named("T4").name
    of_libraries = (start for start in STARTS if start.kind == "matmul" and not own_code_of(start))
    for start in (start for start in of_libraries if start.values == "random"):
        name = kind_of(start).library_call(start).split("`")[1]
        code = tc.run(start, gpu=t4).code.partition("def ")[2]
        assert name in code or (name == "torch.matmul" and " @ " in code), start


@pytest.mark.parametrize(("batch", "is_told"), [(63, False), (64, True)])
def test_a_convolution_beyond_32_bit_indices_is_told_so(batch, is_told):
    conv = tc.Conv(api="torch", layout="NCHW", dtype="bf16", n=batch, c=128, k=128, h=513, w=513, stride=2)
    fixes = [finding.fix for finding in tc.run(conv, gpu="A100").findings if finding.id == "tensor-too-large"]
    assert fixes == [{"n": 63}] * is_told


def test_on_ada_no_padding_is_advised_first_that_lands_on_a_slow_size():
    odd, slow = (tc.Matmul(dtype="bf16", m=size, n=size, k=size) for size in (2055, 2056))
    assert [tc.run(odd, gpu=gpu).findings[0].fix for gpu in ("4090", "A100")] == [{"pad_to": 64}, {"pad_to": 8}]
    assert [finding.fix for finding in tc.run(slow, gpu="4090").findings] == [{"pad_to": 64}]
    assert tc.run(slow, gpu="A100").findings == tc.run(slow.replace(pad_to=64), gpu="4090").findings == ()


def test_a_change_that_did_not_help_is_in_the_json_too():
    (tried,) = (
        finding["did_not_help"] for finding in tc.run(STEM.replace(layout="NHWC"), gpu="T4").to_dict()["findings"]
    )
    before, after = (tc.run(STEM.replace(layout="NHWC", c=c)).gpu_us for c in (3, 8))
    assert (tried["changes"], tried["before_us"], tried["after_us"]) == ({"c": 8}, before, after)
    assert "H100" in tried["device"]


def test_the_rules_alone_foresee_which_library_calls_are_refused(recorded):
    wrong = []
    for run in recorded:
        if run.experiment.kind not in ("matmul", "conv", "attention", "graph-matmul") or run.correct is False:
            continue
        seen = kind_of(run.experiment).observation.without_a_run(run.experiment, run.device)
        rules = [rule for rule in RULES if isinstance(seen, rule.reads)]
        harms = [(Answer(*found).harm or rule.mode.harm, rule.mode) for rule in rules if (found := rule.apply(seen))]
        is_certain = any(harm == "refused" for harm, _ in harms)
        is_possible = is_certain or any(mode.may_refuse for _, mode in harms) or any(seen.possible_refusals())
        if is_certain if run.status == "ran" else not is_possible:
            wrong.append(run.experiment)
    assert wrong == []
