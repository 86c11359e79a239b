"""Compiles a learner's kernel, and ties the compiler's errors to the lines of their cell."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tcwork.cuda.compiler import CompileError, ToolchainMissing, compile_cubin, disassemble, matrix_instructions
from tcwork.kinds.own_kernel.experiment import OwnKernel
from tcwork.kinds.own_kernel.kernel import CELL, KERNEL, SIGNATURE_CHECK, own_source
from tcwork.sources.choice import current_source

SIGNATURE = 'extern "C" __global__ void matmul(const half* a, const half* b, float* c, int m, int n, int k)'
_ERROR = re.compile(r"^(\S[^\n]*?)\((\d+)\): (?:catastrophic )?error(?: #\S+)?: ([^\n]*)((?:\n +[^\n]*)*)", re.M)


@dataclass(frozen=True)
class Problem:
    message: str
    line: int | None = None  # in the cell
    excerpt: str = ""  # that line, with a caret under the place

    def __str__(self) -> str:
        return f"Line {self.line}: {self.message}" if self.line else self.message


@dataclass(frozen=True)
class Compiled:
    arch: str
    errors: tuple[Problem, ...] = ()
    instructions: tuple[str, ...] | None = None  # the matrix instructions; None if they cannot be read
    is_supported: bool = True  # whether this compiler knows the architecture


def compile_kernel(source: str, arch: str | None = None) -> Compiled:
    """For `arch`, or else for the live GPU or the recorded one."""
    arch = arch or current_source().device().arch
    try:
        cubin = compile_cubin(own_source(OwnKernel(source=source)), arch)
    except CompileError as error:
        is_supported = "invalid value for --gpu-architecture" not in error.log
        return Compiled(arch, _problems(error.log) or (Problem(str(error)),), is_supported=is_supported)
    if f".text.{KERNEL}\0".encode() not in cubin:
        return Compiled(arch, (Problem(f"CuPy finds a kernel by its bare name. Declare it as `{SIGNATURE}`."),))
    try:
        return Compiled(arch, instructions=tuple(matrix_instructions(disassemble(cubin, KERNEL))))
    except ToolchainMissing:
        return Compiled(arch)


def _problems(log: str) -> tuple[Problem, ...]:
    found = _ERROR.findall(log)
    ours = [
        Problem(message.replace("nvcuda::", ""), int(line), "\n".join(rest.splitlines()[-2:]) if "^" in rest else "")
        for file, line, message, rest in found
        if file == CELL
    ]
    if not ours and any(file == SIGNATURE_CHECK for file, *_ in found):
        return (Problem(f"The cell must define `{SIGNATURE}`, with every brace closed."),)
    return tuple(ours)
