import dataclasses

import pytest
from random_runs import complaints

import tcwork as tc
from tcwork.diagnosis import CATALOGUE, Observation, cards, diagnose
from tcwork.diagnosis.evidence import judge
from tcwork.diagnosis.kernel_names import decode, short_name, verdict_by_name
from tcwork.diagnosis.observation import observe
from tcwork.experiments import KINDS
from tcwork.experiments.presets import CHAINED, INT8, INT8X32
from tcwork.measurement import Kernel, Measurement
from tcwork.result import candidates

REPRODUCIBLE = [mode for mode in CATALOGUE if mode.reproducer]


def expected(experiment, device):
    findings = diagnose(observe(experiment, Measurement("not-recorded", device), "unknown"))
    assert all(finding.expected for finding in findings)
    return {finding.id: finding.fix for finding in findings}


@pytest.mark.parametrize("mode", REPRODUCIBLE, ids=lambda mode: mode.id)
def test_reproducer_shows_its_failure_and_the_fix_is_right(on_hopper, mode):
    result = tc.run(mode.reproducer)
    assert result.source == on_hopper
    assert mode.id in [finding.id for finding in result.findings]
    fix = result.fix()
    assert fix.after.correct
    if on_hopper == "recorded":  # whether a fix is faster is not for a live test to say
        assert fix.worked
    is_only_eased = mode.id in ("depthwise", "memory-bound")
    assert is_only_eased or mode.id not in [finding.id for finding in fix.after.findings]


@pytest.mark.parametrize("mode", REPRODUCIBLE, ids=lambda mode: mode.id)
def test_rules_expect_the_failure_without_a_run(card, mode):
    assert mode.id in expected(mode.reproducer, card("H100"))


@pytest.mark.parametrize("kind", KINDS.values())
def test_the_default_experiment_is_healthy(on_hopper, kind):
    result = tc.run(kind())
    assert (result.verdict, result.correct, result.findings) == ("tensor-cores", True, ())
    assert repr(result.fix()) == "There is nothing to fix."


@pytest.mark.parametrize("operator", KINDS)
@pytest.mark.parametrize("status", ["not-recorded", "ran", "refused"])
def test_rules_are_silent_without_facts(operator, status):
    assert diagnose(Observation(operator, status=status)) == ()


def test_every_recorded_failure_is_explained(recorded):
    unexplained = [r for r in recorded if not r.findings and not (r.correct and r.verdict == "tensor-cores")]
    assert unexplained == []


def test_every_recorded_refusal_crash_or_wrong_result_gets_a_fix_that_works(recorded):
    assert [result for result in recorded if not result.correct and not result.fix().worked] == []


def test_no_recorded_run_contradicts_its_findings(recorded):
    assert [(result, said) for result in recorded for said in complaints(result)] == []


def test_fixes_are_combined_where_one_is_not_enough():
    fix = tc.run(INT8.replace(c=132, math="DEFAULT_MATH", algo=0)).fix()
    assert fix.changes == {"math": "TENSOR_OP_MATH", "algo": 1, "pad_to": 16}
    assert fix.after.verdict == "tensor-cores"


def test_an_engine_that_accepts_what_it_cannot_compute_is_blamed(on_hopper):
    result = tc.run(tc.GraphMatmul(engine=2, k=1004))
    assert (result.correct, [finding.id for finding in result.findings]) == (False, ["fixed-engine"])
    assert result.fix().worked


def test_a_fix_that_gains_nothing_is_not_called_one():
    fix = tc.run(tc.Conv(c=3)).fix()
    assert (fix.changes, fix.worked, repr(fix)) == ({"c": 8}, False, "No measured change helps.")


def test_a_later_findings_change_is_tried_when_the_first_does_not_help():
    fix = tc.run(tc.Matmul(m=40, dtype="complex64", autocast="fp16")).fix()
    assert (fix.changes, fix.worked) == ({"tf32": True}, True)


def test_complex_products_count_four_times_the_arithmetic(card):
    assert "memory-bound" not in expected(tc.Matmul(dtype="complex64", k=80), card("H100"))


@pytest.mark.parametrize(
    ("experiment", "name", "status", "verdict", "found"),
    [
        (INT8, "RTX 3090", "ran", "cuda-cores", ("int8-shape", {"layout": "NCHW_VECT_C", "dtype": "int8x32"}, False)),
        (INT8X32, "RTX 3090", "ran", "unknown", ("vector-layout", {"layout": "NHWC", "dtype": "int8"}, True)),
        (tc.GraphMatmul(k=1), "V100", "refused", "unknown", ("graph-pattern", {"pad_to": 8}, False)),
        (tc.Attention(), "T4", "refused", "unknown", ("graph-pattern", {"path": "torch"}, False)),
    ],
)
def test_what_the_forums_own_cards_would_be_told(card, experiment, name, status, verdict, found):
    measurement = Measurement(status, card(name), reason="NOT_SUPPORTED" if status == "refused" else None)
    (finding,) = diagnose(observe(experiment, measurement, verdict))
    assert (finding.id, finding.fix, finding.expected) == found


@pytest.mark.parametrize(("rung", "id"), [("cublas", "too-small"), ("plain", "starved-kernel")])
def test_only_a_library_picks_plain_cores_for_small_work(card, rung, id):
    seen = observe(tc.Gemm(rung=rung, m=1, n=256, k=64), Measurement("ran", card("H100")), "cuda-cores")
    assert [finding.id for finding in diagnose(seen)] == [id]


def test_advice_fits_the_card(card):
    assert expected(INT8X32, card("RTX 3090")) == {}
    assert expected(tc.Matmul(dtype="fp32"), card("V100")) == {"dtype-unsupported": {"dtype": "fp16"}}
    assert expected(tc.Matmul(dtype="fp32", autocast="bf16"), card("T4")) == {"dtype-unsupported": {"autocast": "fp16"}}
    assert expected(tc.Matmul(dtype="fp32"), card("GTX 1650")) == {"no-tensor-cores": None}
    assert "wmma-arch" in expected(tc.Wmma(dtype="bf16"), card("T4"))
    assert "shared-memory" in expected(CHAINED, card("RTX 3090"))


@pytest.mark.parametrize("name", ["V100", "T4", "GTX 1650", "RTX 3090", "A100", "RTX 5090"])
def test_advice_never_asks_for_what_the_card_lacks(card, recorded, name):
    device, offered = card(name), 0
    for experiment in (result.experiment for result in recorded):
        for finding in diagnose(observe(experiment, Measurement("not-recorded", device), "unknown")):
            for fixed, _ in candidates(experiment, finding):
                offered += 1
                changes = fixed.changes_from(experiment)
                if changes.keys() & {"math", "tf32"}:
                    assert cards.multiplies(device, fixed.math_dtype), (experiment, changes)
                stays_full_fp32 = fixed.math_dtype == "tf32" and fixed.active_fields().get("tf32") is False
                if fixed.math_dtype != experiment.math_dtype and not stays_full_fp32:
                    assert cards.compiles(device, fixed.math_dtype), (experiment, changes)
                assert changes.get("path") != "sdpa" or device.capability >= (8, 0)
    assert offered


def test_rules_hold_for_sizes_that_were_never_run(card):
    assert expected(INT8.replace(c=1004, k=72), card("H100")) == {"channel-multiple": {"pad_to": 16}}
    assert expected(tc.Matmul(n=50257, k=768, dtype="bf16"), card("H100")) == {"unaligned-size": {"pad_to": 8}}
    assert expected(tc.Wmma(dtype="int8", k=48, ldm=56), card("H100")) == {"wmma-ldm": {"ldm": 64}}


def test_running_out_of_memory_is_not_blamed_on_the_engine(card):
    refusal = Measurement("refused", card("H100"), stage="memory check", reason="Not enough GPU memory")
    assert diagnose(observe(tc.GraphMatmul(engine=0), refusal, "unknown")) == ()


def test_weaker_evidence_never_contradicts_the_counters(recorded):
    ran = [result for result in recorded if result.status == "ran"]
    assert {result.evidence for result in ran} == {"counters"}
    weaker = [judge(result.experiment, result.measurement.with_counters({})) for result in ran]
    assert [judgement.kernels for judgement in weaker] == [result.kernels for result in ran]
    assert {judgement.evidence for judgement in weaker} == {"sass", "rate", "name"}


@pytest.mark.parametrize(
    ("name", "gpu_us", "correct", "verdict", "evidence"),
    [
        ("mystery", 200, True, "tensor-cores", "rate"),
        ("mystery", 3000, True, "unknown", "name"),
        ("mystery", 200, False, "unknown", "name"),
        ("winogradForward", 200, True, "cuda-cores", "name"),
    ],
)
def test_rate_proves_only_right_direct_and_fast_work(card, name, gpu_us, correct, verdict, evidence):
    measurement = Measurement("ran", card("H100"), (Kernel(name, gpu_us),), gpu_us, correct=correct)
    judgement = judge(tc.Matmul(), measurement)
    assert (judgement.verdict, judgement.evidence) == (verdict, evidence)


def test_no_evidence_says_yes_on_a_card_without_tensor_cores(card):
    measurement = dataclasses.replace(tc.run(tc.Wmma()).measurement, device=card("GTX 1650"))
    assert judge(tc.Wmma(), measurement).verdict == "cuda-cores"


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("volta_h884gemm_64x128_ldg8_nn", "tensor-cores"),
        ("turing_fp16_s1688gemm_fp16_128x128_ldg8_f2f_tn", "tensor-cores"),
        ("ampere_sgemm_128x64_nn", "cuda-cores"),
        (
            "sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize128x64x8_stage3_warpsize2x2x1_ffma_aligna4",
            "cuda-cores",
        ),
        ("sm80_xmma_wgrad_implicit_gemm_tensor16x8x16_execute_split_k_kernel__5x_cudnn", "cuda-cores"),
        ("my_kernel", "unknown"),
    ],
)
def test_verdict_by_name(name, verdict):
    assert verdict_by_name(name) == verdict


def test_names_are_shortened_and_decoded():
    inner = "cutlass_75_tensorop_f16_s1688gemm_f16_256x128_nn_align1"
    assert short_name(f"void cutlass::Kernel2<{inner}>({inner}::Params)") == inner
    assert (
        short_name("void a::b::nchwToNhwcKernel<__half, (cudnnKernelDataType_t)0>(c<float>, int)") == "nchwToNhwcKernel"
    )
    assert [token for token, _ in decode(inner)] == ["tensorop", "s1688gemm", "align1"]


@pytest.mark.parametrize("name", ["V100", "T4", "GTX 1650", "RTX 3090", "A100", "RTX 5090"])
def test_advice_for_another_card_says_that_it_was_not_measured_there(card, name):
    device = card(name)
    seen = (observe(mode.reproducer, Measurement("not-recorded", device), "unknown") for mode in REPRODUCIBLE)
    scopes = {finding.holds_on for observation in seen for finding in diagnose(observation)}
    assert scopes
    assert [scope for scope in scopes if "H100" in scope and "rests on documentation" not in scope] == []
    for healthy in (tc.Matmul(), tc.Conv(), tc.Wmma(), tc.GraphMatmul(), tc.Attention(path="torch")):
        assert list(expected(healthy, device)) == ["no-tensor-cores"] * (name == "GTX 1650")


def test_waves_are_counted_for_the_card_at_hand(card):
    just_past_an_a100 = tc.Wmma(m=16 * 109, n=512, k=2048, threads=1024)
    assert expected(just_past_an_a100, card("A100")) == {"quantization": {"threads": 128}}
    assert expected(just_past_an_a100, card("H100")) == {}


@pytest.mark.parametrize(
    ("text", "id"),
    [("CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH", "library-mismatch"), ("ERR_NVGPUCTRPERM", "counters-denied")],
)
def test_a_fault_of_the_machine_is_not_blamed_on_the_call(card, text, id):
    refusal = Measurement("refused", card("H100"), stage="call", reason=text)
    assert [finding.id for finding in diagnose(observe(tc.Conv(), refusal, "unknown"))] == [id]
