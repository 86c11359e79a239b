"""A test double of the worker on a GPU older than Ampere. Its numbers are made up, and never leave the tests."""

import dataclasses

from tcwork.model.errors import CountersUnavailable
from tcwork.model.measurement import Kernel, Measurement
from tcwork.sources.choice import replay_source

# From NVIDIA's and PyTorch's documentation, and on purpose not from tcwork's own tables, which these must check.
TENSOR_CORE_TYPES = {"sm_70": {"fp16"}, "sm_75": {"fp16", "int8"}}
RUNGS_BEFORE_AMPERE = {"plain", "warp-tile", "shared", "padded", "cublas"}  # the others need cp.async


class OlderGpu:
    def __init__(self, device):
        self._device, self._recorded = device, replay_source()

    def device(self):
        return self._device

    def count(self, _experiment):
        raise CountersUnavailable("CUPTI_ERROR_INSUFFICIENT_PRIVILEGES", is_permanent=True)

    def probe(self, probe, _progress):
        return dataclasses.replace(self._recorded.probe(probe), device=self._device)

    def measure(self, experiment):
        if self._refuses(experiment):
            stage = "compilation" if experiment.kind == "wmma" else "library call"
            return Measurement("refused", self._device, stage=stage, reason="NOT_SUPPORTED")
        recorded = self._recorded.recording.get(experiment)
        if recorded and recorded.status != "ran":
            return dataclasses.replace(recorded, device=self._device)
        has_type = experiment.math_dtype in TENSOR_CORE_TYPES[self._device.arch]
        has_type |= experiment.math_dtype == "tf32" and "ALLOW_CONVERSION" in experiment.active_fields().get("math", "")
        has_type &= experiment.kind != "triton"  # its recent releases use Tensor Cores only from Ampere on
        is_plain = not has_type or (recorded and not any(k.counted_matrix_math for k in recorded.kernels))
        name, tflops = ("volta_sgemm_128x64_nn", 3) if is_plain else ("volta_h884gemm_64x128_ldg8_nn", 30)
        time = 3 + experiment.operations / tflops / 1e6
        numbers = recorded or Measurement("ran", self._device, correct=True, error=1e-7, tolerance=1e-5)
        return dataclasses.replace(
            numbers,
            device=self._device,
            kernels=(Kernel(name, time),),
            gpu_us=time,
            quartiles_us=(time, time),
            wall_us=time + 10,
            matrix_opcodes=None,
            compiled=numbers.compiled and numbers.compiled | {"instruction": "FMA", "async_loads": False},
            profile=None,
        )

    def _refuses(self, experiment):
        fields = experiment.active_fields()
        if experiment.kind == "gemm":
            return experiment.rung not in RUNGS_BEFORE_AMPERE
        if fields.get("method") == "sparse":  # 2:4 sparsity came with Ampere
            return True
        if experiment.kind == "attention":
            lacks_bf16 = (fields.get("backend"), experiment.dtype) == ("efficient", "bf16")
            return fields["path"] in ("chained", "sdpa") or fields.get("backend") in ("flash", "cudnn") or lacks_bf16
        is_strict = experiment.kind == "wmma" or experiment.math_dtype == "fp8" or "engine" in fields
        is_strict |= experiment.kind == "matmul" and experiment.math_dtype == "int8"
        return is_strict and experiment.math_dtype not in TENSOR_CORE_TYPES[self._device.arch]
