"""Our own CUDA sources. Only these are ever disassembled: NVIDIA's licences forbid it for its libraries."""

import hashlib
from functools import cache
from pathlib import Path

from tcwork.experiments import Experiment, OwnKernel, Wmma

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
    return None


def source_hash(experiment: Experiment) -> str | None:
    source = kernel_source(experiment)
    return None if source is None else digest(source)


def digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:12]


@cache
def read_source(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
