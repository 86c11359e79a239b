"""Failure modes caused by the data type. Other kinds add their own rules to them."""

from __future__ import annotations

from dataclasses import replace

from tcwork.diagnosis.changes import ALLOW_TF32, AS_REAL, FP16_AUTOCAST, ROUNDS_TO_FP16
from tcwork.diagnosis.failure_mode import Change, Harm, change
from tcwork.diagnosis.observation import Observation
from tcwork.diagnosis.pasted import FP16_TRAINING_LINES
from tcwork.diagnosis.rules import Answer, Diagnosis, failure_mode
from tcwork.diagnosis.switches import AUTOCAST_FP16, MATMUL_TF32
from tcwork.kinds.matmul.experiment import Matmul
from tcwork.kinds.matmul.observation import ROW_SCALES, MatmulObservation
from tcwork.model import gpus
from tcwork.model.fields import Value
from tcwork.model.gpus import HOPPER

TO_FP32_LINE = "x = x.float()  # and the weights too"
_SAME_PEAK = 1.05  # published figures are rounded
_MAY_BE_AN_FFT = "If your program has no complex tensors, this kernel is part of an FFT convolution instead."
_IN_A_SOLVER = (
    "It seems to be part of a factorisation or a solver, whose error grows with the matrix's condition number. "
    "Keep its precision, unless you check the residual."
)
_KEEP_FP64 = "fp32 is faster, but keep fp64 if the results need it. The A100, H100 and B200 have Tensor Cores for it."
# Whoever needs fp64 must not be taken on to TF32 or fp16 in the same step.
_FROM_FP64 = Change({"dtype": "fp32"}, "fp32 keeps about 7 digits, where fp64 keeps 16.", TO_FP32_LINE, is_enough=True)
_TF32_LINES = {
    "torch": MATMUL_TF32.statements,
    "cupy": 'os.environ["CUPY_TF32"] = "1"  # before importing CuPy; or set CUPY_TF32=1 in the shell',
    "jax": 'jax.config.update("jax_default_matmul_precision", "tensorfloat32")  # and remove precision="highest"',
}


def to_fp16(seen: Observation) -> Change:
    if seen.dtype in ("fp32", "bf16"):
        return FP16_AUTOCAST
    line = "x = x.half()  # and the weights too; for inference only"  # autocast would not cast it
    return Change({"dtype": "fp16"}, ROUNDS_TO_FP16, line, training_line="")


def _to_a_narrower_type(seen: Observation) -> Change:
    return _FROM_FP64 if seen.dtype == "fp64" else to_fp16(seen)


def _under_autocast(seen: MatmulObservation, fix: Change) -> Change:
    """The fix, with autocast set to fp16 if it would otherwise cast to a type that the GPU lacks."""
    if seen.autocast == "bf16" and not gpus.compiles(seen.device, "bf16"):
        line, training_line = (f"{fix.line}\n{more}" for more in (AUTOCAST_FP16.statements, FP16_TRAINING_LINES))
        return Change(fix.fields | {"autocast": "fp16"}, fix.cost, line, training_line=training_line)
    return fix


@failure_mode(
    "autocast-skipped",
    MatmulObservation,
    harm="slow",
    lesson="03",
    title="Autocast does not cast this call",
    cause="Autocast (AMP) casts only real floating-point tensors other than float64, and it skips calls with `out=`. "
    "It gives no warning when it skips a call.",
    holds_on="Every GPU: PyTorch documents it. Reported for complex64 on an RTX 2080 Ti, and measured on an H100.",
    measured_on=HOPPER,
    reproducer=Matmul(dtype="complex64", autocast="fp16"),
)
def autocast_skipped(seen: MatmulObservation) -> Diagnosis:
    if seen.autocast == "off" or not seen.may_have_run or not gpus.has_tensor_cores(seen.device):
        return None
    if seen.dtype == "complex64" and seen.method != "real-fp16":
        detail, fix = "complex64 is not cast, but the matmul can be done as a real one with K and N doubled.", AS_REAL
    elif seen.dtype == "fp64":
        narrowed = change("The inputs become fp32, and autocast rounds them further.", line=TO_FP32_LINE, dtype="fp32")
        detail, fix = "float64 is not cast.", _under_autocast(seen, narrowed)
    elif seen.dtype == "fp32" and seen.method == "out":
        fields: dict[str, Value] = {"method": "plain"}
        if seen.pad_to == 4:  # which is 16 bytes only in fp32
            fields["pad_to"] = 8
        without_out = Change(fields, "The output is a new tensor of the 16-bit type.", "c = a @ b  # not out=c")
        detail, fix = "A call with `out=` is not cast.", _under_autocast(seen, without_out)
    else:
        return None
    return Answer(detail, [fix], is_suspected=seen.verdict != "cuda-cores")  # the type may have Tensor Cores too


@failure_mode(
    "tf32-off",
    MatmulObservation,
    harm="slow",
    lesson="03",
    title="TF32 is switched off",
    cause="Tensor Cores cannot multiply at full fp32 precision. TF32 keeps the range of fp32 and rounds the inputs "
    "to 10 mantissa bits. PyTorch and CuPy use it for matmuls only when they are told to.",
    holds_on="Ampere and later. Measured on an H100.",
    measured_on=HOPPER,
    reproducer=Matmul(dtype="fp32"),
    backfires="The switch rounds the inputs of every fp32 matmul. That spoils results which depend on small "
    "differences between large values, such as distances, nearest neighbours and rotary positions.",
)
def tf32_off(seen: MatmulObservation) -> Diagnosis:
    if seen.math_dtype != "tf32" or seen.tf32 or not seen.may_use_cuda_cores or not seen.gpu_takes_dtype:
        return None
    if seen.knows(MatmulObservation.k) and seen.k == 1:
        return None  # an outer product, as for rotary positions: there is no sum to speed up, and TF32 would round it
    if seen.data == "identity":
        return "This matmul must be exact, so that is the right setting.", []
    if seen.is_a_distance:
        return "`torch.cdist` subtracts large, nearly equal values, so TF32 would change which points are nearest.", []
    if seen.may_be_in_a_solver:
        return f"{seen.dtype} is multiplied at full precision. {_IN_A_SOLVER}", []
    allow = replace(ALLOW_TF32, line=_TF32_LINES.get(seen.library, ""), library=seen.library)
    changes = [allow, AS_REAL] if seen.dtype == "complex64" else [allow]
    detail = f"{seen.dtype} is multiplied at full precision."
    if seen.dtype == "complex64" and not seen.knows(MatmulObservation.k):
        return f"{detail} {_MAY_BE_AN_FFT}", changes
    return weigh_tf32(seen, detail, changes)


def weigh_tf32(seen: Observation, detail: str, changes: list[Change]) -> Diagnosis:
    """Puts fp16 before TF32 where nothing ran, and the GPU's published peaks promise no gain from TF32."""
    if seen.has_run or seen.dtype != "fp32":
        return detail, changes
    tf32, fp32 = gpus.tensor_peak_tflops(seen.device, "tf32"), gpus.cuda_core_peak_tflops(seen.device, "tf32")
    if not (tf32 and fp32) or tf32 > _SAME_PEAK * fp32:
        return detail, changes
    detail += (
        f" But this GPU's published peak is {tf32:.0f} TFLOPS in TF32 and {fp32:.0f} in fp32, so expect far less from "
        "`tf32=true` than on a data center GPU. The 16-bit types have a higher peak."
    )
    return detail, [replace(FP16_AUTOCAST, is_trade=True), *changes]


@failure_mode(
    "dtype-unsupported",
    MatmulObservation,
    harm="refused",
    lesson="03",
    title="There is no Tensor Core kernel for this type",
    cause="Both the GPU and the library must support the type. Volta's Tensor Cores support fp16, Turing adds int8, "
    "Ampere adds bf16 and TF32, and Ada adds fp8. Each library covers only some of what the GPU can do.",
    holds_on="The generations are from documentation. Library gaps were measured on an H100.",
    measured_on=HOPPER,
    reproducer=Matmul(dtype="complex32"),
)
def dtype_unsupported(seen: MatmulObservation) -> Diagnosis:
    if seen.has_own_kernel:  # `instruction-unsupported` says what it needs
        return None
    if seen.dtype == "complex32" and seen.may_be_refused and seen.method != "real-fp16":
        as_real = replace(AS_REAL, cost="The time includes packing the inputs.")
        return "PyTorch has no complex32 matmul.", [as_real]
    is_sparse = seen.knows(MatmulObservation.method) and seen.method == "sparse"
    if is_sparse and seen.may_be_refused and seen.device.capability < (8, 0):
        return "2:4 sparsity needs an Ampere or later GPU.", [change("The zeros are multiplied too.", method="plain")]
    if seen.has_run and seen.may_be_refused and "CUBLAS_STATUS" in seen.error_text and seen.lacks_row_scales:
        return ROW_SCALES, [change("One scale covers the whole tensor.", scale_per="tensor")]
    if seen.dtype == "fp8" and seen.may_be_refused and not gpus.has_tensor_cores(seen.device):
        return "PyTorch's fp8 matmul needs an Ada or later GPU.", [_under_autocast(seen, to_fp16(seen))]
    if seen.may_be_in_a_solver:
        lacks = gpu_lacks_dtype(seen)
        return (f"{lacks[0]} {_IN_A_SOLVER}", []) if lacks else None
    if seen.dtype == "complex64" and not seen.knows(MatmulObservation.k):
        lacks = _gpu_lacks(seen, seen.dtype, AS_REAL)
        return (f"{lacks[0]} {_MAY_BE_AN_FFT}", []) if lacks else None
    if seen.dtype == "complex64":
        return _gpu_lacks(seen, seen.dtype, AS_REAL)
    if seen.autocast == seen.math_dtype:
        to_fp16_autocast = replace(FP16_AUTOCAST, fields={"autocast": "fp16"}, scope="call", switch="")
        return _gpu_lacks(seen, seen.autocast, to_fp16_autocast)
    return _gpu_lacks(seen, seen.dtype, _under_autocast(seen, _to_a_narrower_type(seen)))


def gpu_lacks_dtype(seen: Observation) -> Diagnosis:
    """The rule for any kind that has an fp16 form."""
    return _gpu_lacks(seen, seen.dtype, _to_a_narrower_type(seen))


def _gpu_lacks(seen: Observation, dtype: str, fix: Change) -> Diagnosis:
    if not gpus.has_tensor_cores(seen.device) or seen.gpu_takes_dtype:
        return None
    harm: Harm | None = "slow" if not seen.has_run and dtype == seen.dtype and seen.has_cuda_core_kernels else None
    if dtype == "fp64" and seen.may_have_run:  # whatever the counters or the instructions say
        slowly = "It runs fp64 kernels on its ordinary fp64 units, even those that are named after Tensor Cores."
        # A bare name is as likely to come from a simulation as from a tensor that is fp64 by accident.
        fixes = [fix] if seen.knows(Observation.operations) else []
        return Answer(f"The {seen.device.name} has no fp64 Tensor Cores. {slowly} {_KEEP_FP64}", fixes, harm=harm)
    if seen.may_use_cuda_cores or seen.may_be_refused:
        return Answer(f"The Tensor Cores of the {seen.device.name} do not support {dtype}.", [fix], harm=harm)
    return None
