"""The facts about a matmul, and what follows from them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tcwork.diagnosis.kernel_names import is_elementwise
from tcwork.diagnosis.observation import Fact, Observation
from tcwork.kinds.matmul.experiment import OWN_KERNEL
from tcwork.model import gpus
from tcwork.model.dtypes import DTYPES
from tcwork.model.experiment import Experiment
from tcwork.model.gpus import ADA
from tcwork.model.measurement import Measurement

# Below both limits, a kernel takes only a few microseconds on either kind of core.
SMALL_OPERATIONS, _SMALL_BYTES = 2**25, 2**21
# Operations per byte. Tensor Cores need ten times this to outrun the memory of any GPU.
LOW_INTENSITY = 20
_NEAR_THE_BANDWIDTH = 0.45  # from DRAM, even good kernels of 5 to 20 µs reach only half to two thirds of it
_SHORT_K = 256  # from which on no recorded int8 matmul is refused for its layout
TF32_NOTE = (
    "TF32 rounds each input to 10 mantissa bits, as NVIDIA documents, so expect about 3 correct digits where fp32 "
    "gives 6. That rarely matters in training. For the full precision, switch TF32 off."
)
_HALF_RATE_NOTE = (
    "NVIDIA's figures give a GeForce half its fp16 Tensor Core rate when it accumulates in fp32, as PyTorch does by "
    "default and always for bf16. fp16 with `accumulate=fp16` can be up to twice as fast, but its error grows with K."
)
ROW_SCALES = (
    "cuBLAS documents no row-wise fp8 scales for this GPU, so they depend on a kernel of PyTorch's own. On sm_120, "
    "PyTorch 2.10 was reported to refuse them with `CUBLAS_STATUS_NOT_SUPPORTED`, while `scale_per=tensor` worked."
)


class MatmulObservation(Observation):
    mode_order = (
        *("autocast-skipped", "tf32-off", "instruction-unsupported", "dtype-unsupported"),
        *("scaling-overhead", "too-many-tokens", "int8-outliers", "sparse-overhead"),
        *("operand-layout", "size-limit", "unaligned-size", "unaligned-address", "too-small", "memory-bound"),
        *("tf32-rounding", "fp16-overflow", "fp16-accumulation"),
    )

    m = Fact[int]()
    n = Fact[int]()
    k = Fact[int]()
    batch = Fact[int]()
    method = Fact[str]()
    autocast = Fact[str]("off")
    tf32 = Fact[bool]()
    a_layout = Fact[str]()
    b_layout = Fact[str]()
    bias = Fact[bool](False)
    data = Fact[str]("random")
    scale = Fact[str]()
    scale_per = Fact[str]("none")
    quantize = Fact[str]()
    conversion_us = Fact[float]()  # of a scaled matmul's other kernels
    accumulate = Fact[str]()
    converts_operands = Fact[bool](False)  # within the time measured
    pad_to = Fact[int](1)
    largest_sum = Fact[float]()
    offset = Fact[int](0)  # of A from a 16-byte boundary, in elements
    b_offset = Fact[int](0)
    slice_leading_dimensions = Fact[Sequence[int]](())  # of the operands that are slices of wider matrices
    is_a_distance = Fact[bool](False)  # part of torch.cdist
    may_be_in_a_solver = Fact[bool](False)

    @classmethod
    def measured_facts(cls, experiment: Experiment, measurement: Measurement) -> dict[str, Any]:
        facts = super().measured_facts(experiment, measurement)
        if experiment.has_scales and measurement.kernels:
            facts["conversion_us"] = sum(kernel.gpu_us for kernel in measurement.kernels if is_elementwise(kernel.name))
        return facts

    def notes(self) -> Iterator[str]:
        if not self.gpu_takes_dtype or self.has_own_kernel:
            return
        if self.math_dtype == "tf32" and self.tf32 and self.data != "identity":
            yield TF32_NOTE
        if self.dtype == "fp32" and self.math_dtype == "tf32" and not self.tf32 and self.data != "identity":
            yield "JAX, TensorFlow and PyTorch before 1.12 allow TF32 by default, so for those ask with `tf32=true`."
        is_16_bit = self.math_dtype in ("fp16", "bf16")
        is_math_bound = not self.is_small and not self.is_thin
        could_sum_in_fp16 = self.facts.get("accumulate") != "fp16" and self.data != "large"  # which would overflow
        if is_16_bit and is_math_bound and self.has_faster_fp16_sums and could_sum_in_fp16:
            yield _HALF_RATE_NOTE

    def possible_refusals(self) -> Iterator[str]:
        if self.lacks_row_scales:
            yield ROW_SCALES
        elif (self.dtype, self.scale_per, self.device.arch) == ("fp8", "row", ADA):
            yield "On sm_89, row-wise fp8 scales need PyTorch 2.7 or later. Before that, use `scale_per=tensor`."

    def irregularities(self) -> Iterator[str]:
        if self.math_dtype == "int8" and self.device.capability == (10, 3):
            yield "On a GB300, `torch._int_mm` was reported to be far slower than TF32. Time fp8 and bf16 too."
        if self.dtype == "int8" and self.b_layout == "row_major" and self.k < _SHORT_K and self.gpu_takes_dtype:
            yield "With a row-major int8 B and so small a K, an H100 refuses some shapes and runs their neighbours."

    @property
    def has_own_kernel(self) -> bool:
        """Whether our kernel for int8 weights multiplies, so that nothing about a library's kernels applies."""
        return self.facts.get("quantize") == OWN_KERNEL

    @property
    def has_faster_fp16_sums(self) -> bool:
        """Whether the GPU's Tensor Cores run at half their rate with an fp32 accumulator."""
        return bool(self.known_device) and "GeForce" in self.device.name and gpus.has_tensor_cores(self.device)

    @property
    def lacks_row_scales(self) -> bool:
        return (self.dtype, self.scale_per) == ("fp8", "row") and self.device.capability >= (11, 0)

    @property
    def sizes(self) -> dict[str, int]:
        return {"m": self.m, "n": self.n, "k": self.k}

    @property
    def is_8_bit(self) -> bool:
        return self.dtype in ("int8", "fp8")

    @property
    def operations_per_launch(self) -> int:
        per_term = 8 if self.dtype.startswith("complex") else 2
        return self._matmuls_per_launch * per_term * self.m * self.n * self.k

    @property
    def bytes_per_launch(self) -> int:
        of_b = self.k * self.n * 9 // 16 if self.method == "sparse" else self.k * self.n  # half, and their places
        if self.has_own_kernel:
            of_b //= 2  # it is read as int8
        elements = self.m * self.k + of_b + self.m * self.n
        return DTYPES[self.dtype].bytes_for(self._matmuls_per_launch * elements)

    @property
    def bytes_moved_per_launch(self) -> int:
        """The bytes of one launch with its conversions, which read each operand and write a copy for the matmul."""
        if not self.converts_operands or self.dtype.startswith("complex"):
            return self.bytes_per_launch
        inputs, outputs = self.k * (self.m + self.n), self.m * self.n
        each = DTYPES[self.dtype].bytes_for(inputs) + DTYPES[self.math_dtype].bytes_for(2 * inputs + outputs)
        return self._matmuls_per_launch * each

    @property
    def is_mostly_conversion(self) -> bool:
        """Whether converting the operands moves the most data. Memory then limits it, even far from the bandwidth."""
        return self.converts_operands and self.k * (self.m + self.n) > self.m * self.n

    @property
    def is_small(self) -> bool:
        return self.operations_per_launch < SMALL_OPERATIONS and self.bytes_per_launch < _SMALL_BYTES

    @property
    def is_thin(self) -> bool:
        return not self.is_small and self.operations_per_launch < LOW_INTENSITY * self.bytes_per_launch

    @property
    def bandwidth_share(self) -> float | None:
        """The share that it reaches of the GPU's published bandwidth; None if that or the time is unknown."""
        bandwidth = gpus.bandwidth_gb_s(self.known_device) if self.known_device else None
        if not bandwidth or not self.knows(Observation.gpu_us):
            return None
        return self.bytes_moved_per_launch / self.us_per_launch / 1e3 / bandwidth

    @property
    def is_far_from_the_bandwidth(self) -> bool:
        return self.bandwidth_share is not None and self.bandwidth_share < _NEAR_THE_BANDWIDTH

    @property
    def us_per_launch(self) -> float:
        return self.gpu_us * self._matmuls_per_launch / self.batch

    @property
    def odd_leading_dimensions(self) -> dict[str, int]:
        """The sizes along which A, B or C is contiguous, where they are not a multiple of 16 bytes."""
        if self.has_own_kernel:
            return {}
        if self.knows(MatmulObservation.a_layout):
            of_a = "k" if self.a_layout == "row_major" else "m"
            of_b = "n" if self.b_layout == "row_major" else "k"
            contiguous = {of_a, of_b, "n"}
        elif self.has_narrow_loads:  # without strides, only the kernel's name says that any of them matters
            contiguous = {"m", "n", "k"}
        else:
            return {}
        multiple = DTYPES[self.math_dtype].per_load
        return {name: size for name, size in self.sizes.items() if name in contiguous and size % multiple}

    @property
    def _matmuls_per_launch(self) -> int:
        return 1 if self.method == "loop" else self.batch
