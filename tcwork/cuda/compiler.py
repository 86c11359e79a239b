"""Compiles CUDA source with NVRTC and reads its SASS. Needs no GPU."""

from __future__ import annotations

import inspect
import os
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from tcwork.model.errors import TcworkError

_IMPORTING = threading.Lock()  # cuda.core fills itself in from a subpackage, so another thread could find it half empty
# Matched whole, before the first dot: HFMA2.MMA is ordinary arithmetic.
_MATRIX_OPCODE = re.compile(r"(?:[HIDBQO]|[HIBQ]G|UTC[HIQO])MMA")
_INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?(([A-Z][\w.]*)[^;\n]*)")


class CompileError(TcworkError):
    """The source does not compile. The message has the compiler's error lines, and `log` its whole output."""

    def __init__(self, log: str) -> None:
        super().__init__(compiler_errors(log))
        self.log = log


class ToolchainMissing(TcworkError):
    """cuda-core, NVRTC or nvdisasm is not installed, or cannot handle this architecture."""


# cuda.pathfinder has no entry for crt/mma.h, and prefers CUDA 13's headers whichever NVRTC is loaded.
# Lesson 05's recorded probe embeds this function, so changing it means recording that probe again.
def include_options(header: str, cuda_major: int) -> tuple[str, ...]:
    """The -I option for a CUDA header, from pip wheels, conda or a system toolkit."""
    wheels = [f"cu{cuda_major}"] if cuda_major >= 13 else ["cuda_nvcc", "cuda_runtime"]
    folders = [Path(root, "nvidia", wheel, "include") for root in sys.path for wheel in wheels]
    folders += Path(sys.prefix).glob("targets/*/include")
    folders.append(Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "include"))
    return tuple(f"-I{folder}" for folder in folders if (folder / header).exists())[:1]


@cache
def include_options_source() -> str:
    """The text of `include_options`, for standalone programs that compile CUDA."""
    return inspect.getsource(include_options)


def compile_cubin(source: str, arch: str, *, hide_crt: bool = False) -> bytes:
    """Compiles CUDA C++ for one architecture, flushing denormals to zero as CuPy does.

    `hide_crt` compiles as on a machine that has the runtime's headers but not the compiler's.
    """
    folders = _include_folders()
    from cuda.core import Program, ProgramOptions

    with tempfile.TemporaryDirectory() as scratch:
        if hide_crt and folders:
            for header in Path(folders[0]).iterdir():
                if header.name != "crt":
                    Path(scratch, header.name).symlink_to(header)
            folders = [scratch]
        program = Program(source, "c++", ProgramOptions(name="kernel.cu", arch=arch, ftz=True, include_path=folders))
        try:
            return bytes(program.compile("cubin").code)
        except Exception as error:  # cuda-core's exception classes are private
            raise CompileError(str(error).split("compilation log:\n\n", 1)[-1].rstrip("\0")) from None


@lru_cache(maxsize=64)
def compile_ptx(source: str, arch: str = "compute_80") -> tuple[str, str]:
    """The PTX with its line numbers, and the compiler's log. Calls NVRTC itself, since cuda-core needs a driver."""
    flags = [*(f"-I{folder}" for folder in _include_folders()), "-lineinfo", "--ftz=true", f"-arch={arch}"]
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(errors="replace"), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        written = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])  # never bytes: Python shares those of one byte
        nvrtc.nvrtcGetProgramLog(program, written)
        log = written.decode(errors="replace").rstrip("\0")
        if status:
            raise CompileError(log)
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
        return ptx.decode(errors="replace").rstrip("\0"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _include_folders() -> list[str]:
    """The folders of the headers that suit the installed NVRTC."""
    try:
        with _IMPORTING:
            import cuda.core  # noqa: F401
        from cuda.bindings import nvrtc

        _, major, _ = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise ToolchainMissing(f"NVRTC cannot be loaded ({error}). Run `tcwork doctor`.") from error
    folders = [path.removeprefix("-I") for header in ("mma.h", "crt/mma.h") for path in include_options(header, major)]
    # For cooperative groups and <cuda/pipeline>.
    return folders + [f"{path.removeprefix('-I')}/cccl" for path in include_options("cccl/nv/target", major)]


def compiler_errors(log: str) -> str:
    """The error lines of an NVRTC log, without the folders of this machine."""
    lines = [line for line in log.splitlines() if re.search(r"\berror ?[:#]", line)] or log.splitlines()
    lines = [re.sub(r"^\S*/", "", line) for line in lines]
    return "\n".join(re.sub(r"^[0-9a-f]{16,}\S*?\.cu\b", "kernel.cu", line) for line in lines)


def disassemble(cubin: bytes, kernel: str | None = None) -> str:
    """The SASS of all kernels in the cubin, or one kernel's section, which also holds the functions that it calls."""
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
    """The matrix instructions in the SASS, in order, each with its operands."""
    found = (match for match in _INSTRUCTION.finditer(sass) if _MATRIX_OPCODE.fullmatch(match[2].split(".")[0]))
    return [match[1].strip() for match in found]


def matrix_opcodes_in(sass: str) -> tuple[str, ...]:
    return tuple(sorted({instruction.split()[0] for instruction in matrix_instructions(sass)}))


@lru_cache(maxsize=256)
def sass_opcodes(cubin: bytes) -> tuple[str, ...] | None:
    """The distinct matrix instructions in a cubin. None if there is no disassembler to read it."""
    with suppress(ToolchainMissing):
        return matrix_opcodes_in(disassemble(cubin))
    return None


@lru_cache(maxsize=256)
def matrix_opcodes(source: str, arch: str, kernel: str | None = None) -> tuple[str, ...]:
    """The distinct matrix instructions that `source` compiles to, in one of its kernels or in all."""
    return matrix_opcodes_in(disassemble(compile_cubin(source, arch), kernel))
