"""The starting points of the playgrounds: five public forum questions, and their neighbours."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tcwork.experiments import Attention, Conv, Experiment, Gemm, GraphMatmul, Matmul, Wmma


@dataclass(frozen=True)
class Preset:
    title: str
    experiment: Experiment
    on_hopper: Literal["tensor-cores", "cuda-cores", "refused"]  # what the tests expect of an H100 or H200


INT8 = Conv(dtype="int8")
INT8X32 = Conv(dtype="int8x32", layout="NCHW_VECT_C")
THIN_K = GraphMatmul(k=1, engine=0)
SMALL_COMPLEX = Matmul(m=40, n=40, k=80, dtype="complex64", autocast="fp16")
IDENTITY = Matmul(dtype="fp32", tf32=True, data="identity")
LARGE_SCORES = Matmul(data="large")
NARROW_SUMS = Matmul(accumulate="fp16")
CHAINED = Attention(path="chained", batch=1, heads=1, seq=10, reorder=True, alignment=2, heuristic="FALLBACK")

PRESETS = (
    Preset("INT8 in NHWC is slow (132 channels)", INT8.replace(c=132), "cuda-cores"),
    Preset("INT8x32, the forum's cure", INT8X32, "cuda-cores"),
    Preset("INT8 with the default math type", INT8.replace(math="DEFAULT_MATH"), "cuda-cores"),
    Preset("FP16 in NCHW", Conv(layout="NCHW"), "tensor-cores"),
    Preset("Healthy INT8", INT8, "tensor-cores"),
    Preset("Healthy FP16", Conv(), "tensor-cores"),
    Preset("Engine 0 refuses K = 1", THIN_K, "refused"),
    Preset("Engine 0 takes K = 1000", THIN_K.replace(k=1000), "tensor-cores"),
    Preset("Healthy: the heuristics choose", GraphMatmul(), "tensor-cores"),
    Preset("complex64 under autocast", Matmul(dtype="complex64", autocast="fp16"), "cuda-cores"),
    Preset("The same, at the forum's size", SMALL_COMPLEX, "cuda-cores"),
    Preset("FP32 with default flags", Matmul(dtype="fp32"), "cuda-cores"),
    Preset("FP32 under autocast", Matmul(dtype="fp32", autocast="fp16"), "tensor-cores"),
    Preset("FP16 with an odd K", Matmul(k=4095), "tensor-cores"),
    Preset("TF32 times the identity", IDENTITY, "tensor-cores"),
    Preset("FP16 scores that overflow", LARGE_SCORES, "tensor-cores"),
    Preset("FP16 with FP16 sums", NARROW_SUMS, "tensor-cores"),
    Preset("Healthy FP16", Matmul(), "tensor-cores"),
    Preset("Chained matmuls, asked of an RTX 3090", CHAINED.replace(target_arch="sm_86"), "refused"),
    Preset("The same graph on this GPU", CHAINED, "tensor-cores"),
    Preset(
        "Flash attention with a mask tensor",
        Attention(path="torch", backend="flash", mask="tensor"),
        "refused",
    ),
    Preset("Healthy: cuDNN's SDPA node", Attention(), "tensor-cores"),
    Preset("The forum's answer, on all-ones input", Wmma(a_layout="col_major", data="ones"), "tensor-cores"),
    Preset("The same, on random input", Wmma(a_layout="col_major"), "tensor-cores"),
    Preset("A row pitch of 17", Wmma(ldm=17), "tensor-cores"),
    Preset("Half a warp", Wmma(threads=16), "tensor-cores"),
    Preset("Healthy: one tile", Wmma(), "tensor-cores"),
    Preset("Healthy: a whole matrix", Wmma(m=1000, n=600, k=300), "tensor-cores"),
    Preset("One warp a tile", Gemm(rung="warp-tile"), "tensor-cores"),
    Preset("Healthy: the best WMMA rung", Gemm(rung="wmma"), "tensor-cores"),
    Preset("Healthy: the best wgmma rung", Gemm(rung="wgmma"), "tensor-cores"),
    Preset("Healthy: the same, at sizes that it pads", Gemm(rung="wgmma", m=3000, n=5000, k=1000), "tensor-cores"),
    Preset("Healthy: cuBLAS", Gemm(), "tensor-cores"),
)


def presets_for(kind: str) -> list[Preset]:
    return [preset for preset in PRESETS if preset.experiment.kind == kind]
