"""Verdicts, from each level of evidence."""

import dataclasses

import pytest

import tcwork as tc
from tcwork.diagnosis.evidence import judge
from tcwork.diagnosis.kernel_names import decode, short_name, verdict_by_name
from tcwork.model.measurement import Kernel, Measurement


def test_weaker_evidence_never_contradicts_the_counters(recorded):
    ran = [result for result in recorded if result.status == "ran"]
    assert {result.experiment.kind for result in ran if result.evidence != "counters"} == {"gemm", "triton"}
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
def test_rate_proves_only_right_direct_and_fast_work(gpu, name, gpu_us, correct, verdict, evidence):
    measurement = Measurement("ran", gpu("H100"), (Kernel(name, gpu_us),), gpu_us, correct=correct)
    judgement = judge(tc.Matmul(), measurement)
    assert (judgement.verdict, judgement.evidence) == (verdict, evidence)


def test_no_evidence_says_yes_on_a_gpu_without_tensor_cores(gpu):
    measurement = dataclasses.replace(tc.run(tc.Wmma()).measurement, device=gpu("GTX 1650"))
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
    plan, _, swapped = (meaning for _, meaning in decode("gemm_wgmma_split_128x80_2x1x4_swapped"))
    assert plan.endswith("tiles of 128 × 80, in clusters of 2 block(s) down, 1 across and 4 along K")
    assert "changed places" in swapped
