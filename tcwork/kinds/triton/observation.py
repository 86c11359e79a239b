"""The facts about a Triton kernel. What the compiler chose comes first; without it, what Triton 3.6 would choose."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Self

from tcwork.diagnosis.kernel_names import Verdict
from tcwork.diagnosis.observation import Fact, Observation
from tcwork.kinds.triton.compiled import ALIGNMENT, FMA
from tcwork.model.dtypes import DTYPES, LOAD_BYTES
from tcwork.model.experiment import Experiment
from tcwork.model.measurement import Measurement

_COPY = re.compile("at::native::|^Memcpy")
_WARPGROUP_INSTRUCTIONS = {9: "wgmma", 10: "tcgen05"}  # by major compute capability
REGISTERS = 255  # the most for one thread


def per_thread(count: int, num_warps: int) -> int:
    return count // (32 * num_warps)


def expected_instruction(capability: tuple[int, int], precision: str, block_m: int, num_warps: int) -> str:
    if capability < (8, 0) or precision == "ieee":
        return FMA
    fits = block_m >= 64 and (num_warps % 4 == 0 if capability[0] == 9 else num_warps in (4, 8))
    return _WARPGROUP_INSTRUCTIONS.get(capability[0], "mma.sync") if fits else "mma.sync"


class TritonObservation(Observation):
    m = Fact[int]()
    n = Fact[int]()
    k = Fact[int]()
    b_layout = Fact[str]()
    cast = Fact[bool](False)
    precision = Fact[str]("")  # empty unless the dot's tiles are fp32
    block_m = Fact[int]()
    block_n = Fact[int]()
    block_k = Fact[int]()
    num_warps = Fact[int]()
    num_stages = Fact[int]()
    unaligned = Fact[str]()  # the names of the user's arguments that keep the loads narrow
    instruction = Fact[str]()
    narrow_loads = Fact[bool]()
    spills = Fact[int]()
    times_cublas = Fact[float]()  # the time of the kernel itself, without any padding copies, over that of cuBLAS

    @classmethod
    def of_run(cls, experiment: Experiment, measurement: Measurement, verdict: Verdict) -> Self:
        seen = super().of_run(experiment, measurement, verdict)
        own_us = sum(kernel.gpu_us for kernel in measurement.kernels if not _COPY.search(kernel.name))
        if not measurement.cublas_us or not own_us or measurement.gpu_was_shared:
            return seen
        return replace(seen, facts={**seen.facts, "times_cublas": own_us / measurement.cublas_us})

    @property
    def chosen_instruction(self) -> str:
        if self.knows(TritonObservation.instruction):
            return self.instruction
        return expected_instruction(self.device.capability, self.precision, self.block_m, self.num_warps)

    @property
    def best_instruction(self) -> str:
        return expected_instruction(self.device.capability, "", 128, 8)

    @property
    def least_block_k(self) -> int:
        return 32 if self.math_dtype == "fp8" else 16

    @property
    def odd_strides(self) -> dict[str, int]:
        """The sizes along which A or B is contiguous, where Triton cannot tell that its rows are aligned."""
        contiguous = {"K": self.k} | ({"N": self.n} if self.b_layout == "row_major" else {})
        return {name: size for name, size in contiguous.items() if size % ALIGNMENT}

    @property
    def accumulators_per_thread(self) -> int:
        return per_thread(self.block_m * self.block_n, self.num_warps)

    @property
    def least_shared_bytes(self) -> int:
        """For the tiles of the main loop. Changes of layout may need more."""
        is_indirect = self.chosen_instruction == FMA or self.precision == "tf32x3"
        is_staged = self.best_instruction == "mma.sync" and self.num_stages > 1
        if self.k % ALIGNMENT or self.cast or (is_indirect and not is_staged):
            return 0  # the compiler may then keep some tiles in registers
        is_b_plain = not self.odd_strides and (self.b_layout == "col_major" or self.math_dtype != "fp8")
        extents = [self.block_m, self.block_n] if is_b_plain else [self.block_m]
        tiles = [DTYPES[self.dtype].bytes_for(extent * self.block_k) for extent in extents]
        copies = max(self.num_stages - (self.chosen_instruction in ("mma.sync", FMA)), 1)
        # A tile that gives each thread less than one vectorized load may not be loaded ahead.
        return copies * sum(tile for tile in tiles if per_thread(tile, self.num_warps) >= LOAD_BYTES)

    @property
    def fills_the_gpu_with_large_tiles(self) -> bool:
        """Otherwise small tiles may well be faster."""
        tiles = (self.m // 128) * (self.n // 128)
        return 3 * tiles >= max(self.device.multiprocessors, 1)
