"""The facts about a convolution, and what follows from them."""

from __future__ import annotations

from tcwork.diagnosis.observation import Fact, Observation
from tcwork.model.dtypes import DTYPES


class ConvObservation(Observation):
    api = Fact[str]()
    layout = Fact[str]()
    math = Fact[str | None](None)  # only the legacy API has a math type
    algo = Fact[int | str]()
    out_dtype = Fact[str]()
    reorder = Fact[str]()
    tf32 = Fact[bool]()
    cudnn = Fact[bool](True)
    c = Fact[int]()
    k = Fact[int]()
    r = Fact[int]()
    h = Fact[int]()
    w = Fact[int]()
    stride = Fact[int]()
    groups = Fact[int]()
    rank = Fact[int](2)  # of the images; in an audit it may be 1 or 3
    is_transposed = Fact[bool](False)
    step_has_group_norm = Fact[bool](False)
    step_has_depthwise_3d = Fact[bool](False)

    @property
    def is_vector(self) -> bool:
        return DTYPES[self.dtype].vector_width > 1

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.c == self.groups

    @property
    def is_before_hopper(self) -> bool:
        return self.device.capability < (9, 0)

    @property
    def layout_fits(self) -> bool:
        if self.dtype == "int8":
            return self.layout == "NHWC"
        return self.is_vector == (self.layout == "NCHW_VECT_C")

    @property
    def descriptors_fit(self) -> bool:
        """Whether any algorithm could take these types and sizes."""
        if self.dtype == "int8x32" and self.out_dtype == "fp32":
            return False
        multiple = 4 if self.dtype == "int8" else DTYPES[self.dtype].vector_width
        if self.is_depthwise:
            return self.layout_fits and self.c % multiple == 0 and self.k % multiple == 0
        return self.layout_fits and not self.odd_channels(multiple)

    @property
    def could_use_tensor_cores(self) -> bool:
        """Whether cuDNN has any Tensor Core kernel for this type, layout and GPU."""
        if self.dtype in ("fp64", "int8x4") or self.is_depthwise or not self.layout_fits:
            return False
        return self.gpu_takes_dtype and (self.dtype != "int8x32" or self.is_before_hopper)

    @property
    def is_fp64_gemm(self) -> bool:
        """cuDNN runs a dense 1 × 1 convolution as a GEMM, which is its only use of fp64 Tensor Cores."""
        is_dense = self.knows(ConvObservation.stride) and (self.r, self.stride, self.groups) == (1, 1, 1)
        return self.dtype == "fp64" and is_dense and self.layout_fits and self.gpu_takes_dtype

    @property
    def math_forbids_tensor_cores(self) -> bool:
        return self.math == "FMA_MATH" or (self.math == "DEFAULT_MATH" and self.dtype != "fp32")

    def odd_channels(self, multiple: int) -> dict[str, int]:
        """By field, the channels of one group where they are not a multiple of this."""
        per_group = {"c": self.c // self.groups, "k": self.k // self.groups}
        return {name: count for name, count in per_group.items() if count % multiple}
