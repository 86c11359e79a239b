"""Our own CUDA sources. Only these are ever disassembled: NVIDIA's licences forbid it for its libraries."""

import hashlib
from functools import cache
from pathlib import Path

from tcwork.experiments import Experiment, Gemm, OwnKernel, Wmma
from tcwork.experiments.gemm import RUNGS

CELL, SIGNATURE_CHECK = "cell", "signature"  # the file names in the compiler's messages about a learner's kernel

# dtype -> the type in memory, in a fragment and in the accumulator
_WMMA_TYPES = {
    "fp16": ("half", "half", "float"),
    "bf16": ("__nv_bfloat16", "__nv_bfloat16", "float"),
    "tf32": ("float", "wmma::precision::tf32", "float"),
    "int8": ("signed char", "signed char", "int"),
    "fp64": ("double", "double", "double"),
}


def wmma_source(wmma: Wmma) -> str:
    names = ("STORED", "ELEMENT", "SUM", "TILE_M", "TILE_N", "TILE_K", "A_LAYOUT", "B_LAYOUT")
    values = (*_WMMA_TYPES[wmma.dtype], *wmma.tile_shape, f"wmma::{wmma.a_layout}", f"wmma::{wmma.b_layout}")
    defines = [f"#define {name} {value}" for name, value in zip(names, values, strict=True)]
    if wmma.dtype == "tf32":
        defines.append("#define ROUND_TO_TF32")
    return "\n".join([*defines, "", read_source("wmma_matmul.cu")])


def rung_text(rung: str) -> str:
    """Without the headers that rungs share."""
    return read_source(f"ladder/{rung}.cu")


def rung_kernel(rung: str) -> str:
    return f"gemm_{RUNGS[rung].family}_{rung.replace('-', '_')}"


def rung_source(rung: str) -> str:
    """The kernel gets a name of its own, for profilers, and its launch geometry is left where the host can read it."""
    family, least_sm = RUNGS[rung].family, RUNGS[rung].least_sm
    headers = {"wmma": family == "wmma", "ampere": least_sm == 80, "hopper": family == "wgmma"}
    parts = [read_source(f"ladder/{name}.cuh") for name, is_needed in headers.items() if is_needed]
    geometry = "__device__ int geometry[] = {BM, BN, THREADS, SHARED_BYTES};\n"
    return "\n".join([*parts, f"#define gemm {rung_kernel(rung)}\n", rung_text(rung), geometry])


def compiled_arch(experiment: Experiment, arch: str) -> str:
    """wgmma exists only in the variant of sm_90 that no later card runs."""
    return "sm_90a" if isinstance(experiment, Gemm) and RUNGS[experiment.rung].family == "wgmma" else arch


def own_source(own: OwnKernel) -> str:
    """Numbered as in the learner's cell, whose first line is the magic."""
    return f'#line 2 "{CELL}"\n{own.source}\n\n#line 1 "{SIGNATURE_CHECK}"\n{read_source("signature_check.cu")}'


def kernel_source(experiment: Experiment) -> str | None:
    """The source that an experiment compiles; None where a library brings the kernels."""
    match experiment:
        case Wmma():
            return wmma_source(experiment)
        case OwnKernel():
            return own_source(experiment)
        case Gemm() if experiment.rung != "cublas":
            return rung_source(experiment.rung)
    return None


def source_hash(experiment: Experiment) -> str | None:
    source = kernel_source(experiment)
    return None if source is None else digest(source)


def digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:12]


@cache
def read_source(name: str) -> str:
    return (Path(__file__).parent / name).read_text(encoding="utf-8")
