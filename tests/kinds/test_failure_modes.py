import random

import pytest

import tcwork as tc
from tcwork.diagnosis.failure_mode import CATALOGUE
from tcwork.diagnosis.rules import diagnose
from tcwork.kinds import KINDS
from tcwork.kinds.attention.experiment import CHAINED
from tcwork.kinds.conv.experiment import INT8, INT8X32
from tcwork.model import gpus
from tcwork.model.measurement import Measurement
from tcwork.results.fix import candidates
from tcwork.results.result import observe
from tests.support.random_runs import EXPERIMENT_TYPES, complaints

REPRODUCIBLE = [mode for mode in CATALOGUE.values() if mode.reproducer]


def expected(experiment, device):
    findings = diagnose(observe(experiment, Measurement("not-recorded", device), "unknown"))
    assert all(finding.expected for finding in findings)
    return {finding.id: finding.fix for finding in findings}


@pytest.mark.parametrize("mode", REPRODUCIBLE, ids=lambda mode: mode.id)
def test_reproducer_shows_its_failure_and_the_fix_is_right(on_hopper, mode):
    result = tc.run(mode.reproducer)
    assert result.source == on_hopper, "run `make record` on an H100"
    assert mode.id in [finding.id for finding in result.findings], result.measurement
    fix = result.fix()
    assert fix.after.correct
    if on_hopper == "recorded":  # whether a fix is faster is not for a live test to say
        assert fix.worked
    assert mode.is_limit or mode.id not in [finding.id for finding in fix.after.findings]  # a limit is only eased


@pytest.mark.parametrize("mode", REPRODUCIBLE, ids=lambda mode: mode.id)
def test_rules_expect_the_failure_without_a_run_unless_their_cause_says_otherwise(gpu, mode):
    assert (mode.id in expected(mode.reproducer, gpu("H100"))) != ("Only a run shows this." in mode.cause)


@pytest.mark.parametrize("kind", EXPERIMENT_TYPES)
def test_the_default_experiment_is_healthy(on_hopper, kind):
    result = tc.run(kind())
    assert (result.verdict, result.correct, result.findings) == ("tensor-cores", True, ())
    assert repr(result.fix()) == "There is nothing to fix."


@pytest.mark.parametrize("operator", KINDS)
@pytest.mark.parametrize("status", ["not-recorded", "ran", "refused"])
def test_rules_are_silent_without_facts(operator, status):
    assert diagnose(KINDS[operator].observation(status=status)) == ()


def test_every_recorded_failure_is_explained(recorded):
    unexplained = [r for r in recorded if not r.findings and not (r.correct and r.verdict == "tensor-cores")]
    assert unexplained == []


def test_every_recorded_refusal_crash_or_wrong_result_gets_a_fix_that_works(recorded):
    assert [result for result in recorded if not result.correct and not result.fix().worked] == []


def test_no_recorded_run_contradicts_its_findings(recorded):
    assert [(result, said) for result in recorded for said in complaints(result)] == []


def test_an_engine_that_accepts_what_it_cannot_compute_is_blamed(on_hopper):
    result = tc.run(tc.GraphMatmul(engine=2, k=1004))
    assert (result.correct, [finding.id for finding in result.findings]) == (False, ["fixed-engine"])
    assert result.fix().worked


@pytest.mark.parametrize(
    ("experiment", "verdict", "found"),
    [
        (tc.Conv(dtype="bf16", c=128, k=16), "tensor-cores", []),
        (tc.Conv(dtype="bf16", c=136, k=16), "cuda-cores", ["few-filters"]),
        (tc.Conv(dtype="fp64", r=1), "tensor-cores", []),
        (tc.Conv(dtype="fp64", r=1, math="DEFAULT_MATH"), "cuda-cores", ["math-type"]),
        (tc.Matmul(dtype="int8", b_layout="col_major", n=1000), "tensor-cores", []),
        (tc.Matmul(dtype="int8", b_layout="col_major", n=4088), "tensor-cores", ["unaligned-size"]),
        (tc.Matmul(dtype="fp32", autocast="bf16", m=1, k=4095), "cuda-cores", ["memory-bound"]),
    ],
    ids=repr,
)
def test_the_finding_follows_the_kernel_that_the_library_chose(experiment, verdict, found):
    result = tc.run(experiment)
    assert (result.verdict, [finding.id for finding in result.findings]) == (verdict, found)


def test_a_thin_matmul_under_autocast_names_the_conversion():
    (finding,) = tc.run(tc.Matmul("1x4096x4095", dtype="fp32", autocast="bf16")).findings
    assert finding.detail.endswith(". The time includes converting the operands in each call.")


@pytest.mark.parametrize(
    ("shape", "gpu_us", "found"),
    [
        ("4096x4096x8", 14, ["memory-bound"]),  # 34 MB of output
        ("4096x4096x8", 60, []),
        ("1x4096x4096", 200, ["memory-bound"]),  # the conversion is most of the traffic
        ("1x768x768", 6, ["too-small"]),
    ],
)
def test_the_bandwidth_test_is_skipped_only_where_converting_is_most_of_the_traffic(gpu, shape, gpu_us, found):
    matmul = tc.Matmul(shape, dtype="fp32", autocast="bf16")
    measurement = Measurement("ran", gpu("H100"), gpu_us=gpu_us, correct=True)
    assert [finding.id for finding in diagnose(observe(matmul, measurement, "tensor-cores"))] == found


def test_a_pointwise_fp64_convolution_is_not_expected_on_cuda_cores(gpu):
    assert expected(tc.Conv(dtype="fp64", r=1), gpu("H100")) == {}
    assert "dtype-unsupported" in expected(tc.Conv(dtype="fp64", r=1, stride=2), gpu("H100"))
    assert "dtype-unsupported" in expected(tc.Conv(dtype="fp64", r=1), gpu("T4"))


def test_complex_matmuls_count_four_times_the_arithmetic(gpu):
    assert "memory-bound" not in expected(tc.Matmul(dtype="complex64", k=80), gpu("H100"))


@pytest.mark.parametrize(
    ("experiment", "name", "status", "verdict", "found"),
    [
        (INT8, "RTX 3090", "ran", "cuda-cores", ("int8-shape", {"layout": "NCHW_VECT_C", "dtype": "int8x32"}, False)),
        (INT8X32, "RTX 3090", "ran", "unknown", ("vector-layout", {"layout": "NHWC", "dtype": "int8"}, True)),
        (tc.GraphMatmul(k=1), "V100", "refused", "unknown", ("graph-pattern", {"pad_to": 8}, False)),
        (tc.Attention(), "T4", "refused", "unknown", ("graph-pattern", {"path": "torch"}, False)),
    ],
)
def test_what_the_forums_own_gpus_would_be_told(gpu, experiment, name, status, verdict, found):
    measurement = Measurement(status, gpu(name), reason="NOT_SUPPORTED" if status == "refused" else None)
    (finding,) = diagnose(observe(experiment, measurement, verdict))
    assert (finding.id, finding.fix, finding.expected) == found


@pytest.mark.parametrize(("rung", "id"), [("cublas", "too-small"), ("plain", "starved-kernel")])
def test_only_a_library_picks_cuda_cores_for_small_work(gpu, rung, id):
    seen = observe(tc.Gemm(rung=rung, m=1, n=256, k=64), Measurement("ran", gpu("H100")), "cuda-cores")
    assert [finding.id for finding in diagnose(seen)] == [id]


def test_advice_fits_the_gpu(gpu):
    assert expected(INT8X32, gpu("RTX 3090")) == {}
    assert expected(tc.Matmul(dtype="fp32"), gpu("V100")) == {"dtype-unsupported": {"dtype": "fp16"}}
    assert expected(tc.Matmul(dtype="fp32", autocast="bf16"), gpu("T4")) == {"dtype-unsupported": {"autocast": "fp16"}}
    assert expected(tc.Matmul(dtype="fp32"), gpu("GTX 1650")) == {"no-tensor-cores": None}
    assert "wmma-arch" in expected(tc.Wmma(dtype="bf16"), gpu("T4"))
    assert "shared-memory" in expected(CHAINED, gpu("RTX 3090"))


@pytest.mark.parametrize("name", ["V100", "T4", "GTX 1650", "RTX 3090", "A100", "RTX 5090"])
def test_advice_never_asks_for_what_the_gpu_lacks(gpu, recorded, name):
    device, offered = gpu(name), 0
    for experiment in (result.experiment for result in random.Random(name).sample(recorded, 4000)):
        for finding in diagnose(observe(experiment, Measurement("not-recorded", device), "unknown")):
            for fixed, _ in candidates(experiment, finding.changes):
                offered += 1
                changes = fixed.changes_from(experiment)
                if changes.keys() & {"math", "tf32"}:
                    assert gpus.multiplies(device, fixed.math_dtype), (experiment, changes)
                stays_full_fp32 = fixed.math_dtype == "tf32" and fixed.active_fields().get("tf32") is False
                stays_full_fp32 |= changes.get("dtype") == "fp32"  # which every GPU runs, with TF32 or without
                if fixed.math_dtype != experiment.math_dtype and not stays_full_fp32:
                    assert gpus.compiles(device, fixed.math_dtype), (experiment, changes)
                assert changes.get("path") != "sdpa" or device.capability >= (8, 0)
    assert offered


def test_rules_hold_for_sizes_that_were_never_run(gpu):
    assert expected(INT8.replace(c=1004, k=72), gpu("H100")) == {"channel-multiple": {"pad_to": 16}}
    assert expected(tc.Matmul(n=50257, k=768, dtype="bf16"), gpu("H100")) == {"unaligned-size": {"pad_to": 8}}
    assert expected(tc.Wmma(dtype="int8", k=48, ldm=56), gpu("H100")) == {"wmma-ldm": {"ldm": 64}}


def test_running_out_of_memory_is_not_blamed_on_the_engine(gpu):
    refusal = Measurement("refused", gpu("H100"), stage="memory check", reason="Not enough GPU memory")
    assert diagnose(observe(tc.GraphMatmul(engine=0), refusal, "unknown")) == ()


@pytest.mark.parametrize("name", ["V100", "T4", "GTX 1650", "RTX 3090", "A100", "RTX 5090"])
def test_advice_for_another_gpu_says_that_it_was_not_measured_there(gpu, name):
    device = gpu(name)
    seen = (observe(mode.reproducer, Measurement("not-recorded", device), "unknown") for mode in REPRODUCIBLE)
    scopes = {finding.holds_on for observation in seen for finding in diagnose(observation)}
    assert scopes
    assert [scope for scope in scopes if "H100" in scope and "is based on documentation" not in scope] == []
    for healthy in (tc.Matmul(), tc.Conv(), tc.Wmma(), tc.GraphMatmul(), tc.Attention(path="torch")):
        assert list(expected(healthy, device)) == ["no-tensor-cores"] * (name == "GTX 1650")


def test_waves_are_counted_for_the_gpu_at_hand(gpu):
    just_past_an_a100 = tc.Wmma(m=16 * 109, n=512, k=2048, threads=1024)
    assert expected(just_past_an_a100, gpu("A100")) == {"quantization": {"threads": 128}}
    assert expected(just_past_an_a100, gpu("H100")) == {}


@pytest.mark.parametrize(
    ("text", "id"),
    [("CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH", "library-mismatch"), ("ERR_NVGPUCTRPERM", "counters-denied")],
)
def test_a_fault_of_the_machine_is_not_blamed_on_the_call(gpu, text, id):
    refusal = Measurement("refused", gpu("H100"), stage="call", reason=text)
    assert [finding.id for finding in diagnose(observe(tc.Conv(), refusal, "unknown"))] == [id]
