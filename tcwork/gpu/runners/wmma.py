"""Runs a Wmma as a CuPy RawKernel."""

import torch

from tcwork.experiments import Wmma
from tcwork.gpu import references
from tcwork.gpu.checker import tolerance
from tcwork.gpu.job import Job, Refusal
from tcwork.gpu.runners.standalone import start
from tcwork.kernels import wmma_source
from tcwork.kernels.toolchain import CompileError, compile_cubin, compiler_errors
from tcwork.programs.wmma import wmma_program

# The inputs are drawn in the fragment's own type, so only tf32 rounds them again.
_ROUNDED_TO = {"fp16": "fp32", "bf16": "fp32", "tf32": "tf32", "int8": "int32", "fp64": "fp64"}
_COMPILE_FAILURE = "CompileException: "
_compile_errors: dict[str, str] = {}  # by source; CuPy remembers only what compiled


def prepare(wmma: Wmma) -> Job:
    source = wmma_source(wmma)
    if not wmma.crt_headers:
        _compile_without_crt(source)
    if wmma.target_arch != "native":
        _compile_for(wmma.target_arch, source)
    if source in _compile_errors:
        raise Refusal("compilation", _compile_errors[source])
    try:
        variables = start(wmma_program(wmma), "launch")
    except Refusal as refusal:
        if not refusal.reason.startswith(_COMPILE_FAILURE):
            raise
        _compile_errors[source] = compiler_errors(refusal.reason.removeprefix(_COMPILE_FAILURE))
        raise Refusal("compilation", _compile_errors[source]) from refusal
    variables["cp"].get_default_memory_pool().free_all_blocks()  # earlier runs' buffers
    return Job(
        call=variables["call"],
        reference=lambda: references.matmul(*(torch.from_numpy(variables[name]).cuda() for name in "ab")),
        tolerance=tolerance(_ROUNDED_TO[wmma.dtype], terms=wmma.k),
        terms=wmma.k,
        unpack=torch.from_dlpack,
    )


def _compile_for(arch: str, source: str) -> None:
    try:
        compile_cubin(source, arch)
    except CompileError as error:
        raise Refusal(f"compilation for {arch}", str(error)) from error


def _compile_without_crt(source: str) -> None:
    """CuPy would find an installed header by itself, so the same compiler is called directly."""
    try:
        compile_cubin(source, "sm_{}{}".format(*torch.cuda.get_device_capability()), hide_crt=True)
    except CompileError as error:
        raise Refusal("compilation", str(error)) from error
