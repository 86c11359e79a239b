"""Compiles CUDA source with NVRTC and reads its SASS. Needs no GPU."""

from __future__ import annotations

import re
import subprocess
import tempfile
from functools import lru_cache
from pathlib import Path

from tcwork.cuda.cubin import compile_to_cubin
from tcwork.cuda.headers import include_options
from tcwork.model.errors import TcworkError

# Matched whole, before the first dot: HFMA2.MMA is ordinary arithmetic.
_MATRIX_OPCODE = re.compile(r"(?:[HIDBQO]|[HIBQ]G|UTC[HIQO])MMA")
_INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?(([A-Z][\w.]*)[^;\n]*)")


class CompileError(TcworkError):
    """Its text is the compiler's error lines, and `log` all that it said."""

    log = ""


class ToolchainMissing(TcworkError):
    """NVRTC or nvdisasm is not installed, or cannot handle this architecture."""


def compile_cubin(source: str, arch: str, *, hide_crt: bool = False) -> bytes:
    """`hide_crt` compiles as on a machine that has the runtime's headers but not the compiler's."""
    try:
        from cuda.bindings import nvrtc

        _, major, _ = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise ToolchainMissing(f"NVRTC cannot be loaded ({error}). Run `tcwork doctor`.") from error

    with tempfile.TemporaryDirectory() as scratch:
        includes = [*include_options("mma.h", major), *include_options("crt/mma.h", major)]
        if hide_crt and includes:
            for header in Path(includes[0].removeprefix("-I")).iterdir():
                if header.name != "crt":
                    Path(scratch, header.name).symlink_to(header)
            includes = [f"-I{scratch}"]
        try:
            return compile_to_cubin(source, arch, tuple(includes))
        except RuntimeError as error:
            failure = CompileError(compiler_errors(str(error)))
            failure.log = str(error)
            raise failure from None


def compiler_errors(log: str) -> str:
    """The error lines of an NVRTC log, without the folders of this machine."""
    lines = [line for line in log.splitlines() if re.search(r"\berror ?[:#]", line)] or log.splitlines()
    lines = [re.sub(r"^\S*/", "", line) for line in lines]
    return "\n".join(re.sub(r"^[0-9a-f]{16,}\S*?\.cu\b", "kernel.cu", line) for line in lines)


def disassemble(cubin: bytes, kernel: str | None = None) -> str:
    """The SASS of all its kernels, or one kernel's section, which also holds the functions that it calls."""
    from cuda.pathfinder import find_nvidia_binary_utility

    nvdisasm = find_nvidia_binary_utility("nvdisasm")
    if nvdisasm is None:
        raise ToolchainMissing("nvdisasm is not installed: pip install nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "kernel.cubin")
        path.write_bytes(cubin)
        done = subprocess.run([nvdisasm, "--print-code", "--no-dataflow", path], capture_output=True, text=True)
    if done.returncode:
        raise ToolchainMissing(f"nvdisasm cannot read this kernel: {done.stderr.strip()}")
    if kernel is None:
        return done.stdout
    sections = re.split(r"^\s*\.section\s+", done.stdout, flags=re.M)
    return "".join(section for section in sections if section.startswith(f".text.{kernel},"))


def matrix_instructions(sass: str) -> list[str]:
    """Each with its operands, in order."""
    found = (match for match in _INSTRUCTION.finditer(sass) if _MATRIX_OPCODE.fullmatch(match[2].split(".")[0]))
    return [match[1].strip() for match in found]


def matrix_opcodes_in(sass: str) -> tuple[str, ...]:
    return tuple(sorted({instruction.split()[0] for instruction in matrix_instructions(sass)}))


@lru_cache(maxsize=256)
def matrix_opcodes(source: str, arch: str, kernel: str | None = None) -> tuple[str, ...]:
    """The distinct matrix instructions that `source` compiles to, in one of its kernels or in all."""
    return matrix_opcodes_in(disassemble(compile_cubin(source, arch), kernel))
