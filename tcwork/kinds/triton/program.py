"""The standalone program: the kernel, its inputs and its launch."""

from __future__ import annotations

from pathlib import Path

from tcwork.cuda.program import Program, indent, random_tensor, torch_program, zeros
from tcwork.kinds.triton.experiment import Triton
from tcwork.model.files import read_source


def output_dtype(triton: Triton) -> str:
    return "bf16" if triton.dtype == "fp8" else triton.dtype


def triton_program(triton: Triton) -> Program:
    m, n, k = triton.padded_sizes
    # Triton reads a kernel's source from its file, so the program cannot be pasted at a bare prompt.
    opening = "import torch\n" + read_source(Path(__file__).with_name("triton_matmul.py"))
    inputs = [
        f"a = {random_tensor((m, triton.k), triton.dtype)}",
        f"b = {_matrix_b(triton, triton.k, triton.n, is_random=True)}",
        f"c = {zeros((m, n), output_dtype(triton))}",
    ]
    call, a, b = [], "a", "b"
    if k != triton.k:
        a = "a_padded"
        inputs.append(f"{a} = {zeros((m, k), triton.dtype)}")
        call.append(f"{a}[:, :{triton.k}] = a")
    if (k, n) != (triton.k, triton.n):
        b = "b_padded"
        inputs.append(f"{b} = {_matrix_b(triton, k, n, is_random=False)}")
        call.append(f"{b}[:{triton.k}, :{triton.n}] = b")
    crop = f"[:, :{triton.n}]" if n != triton.n else ""
    call = [
        "global compiled  # its .asm['ptx'] shows what Triton chose",
        *call,
        *_launch(triton, a, b),
        f"return c{crop}",
    ]
    return torch_program([opening], inputs, call, ["reference = a.double() @ b.double()"], top_runs_once=True)


def _matrix_b(triton: Triton, rows: int, columns: int, *, is_random: bool) -> str:
    make = random_tensor if is_random else zeros
    if triton.b_layout == "col_major":
        return make((columns, rows), triton.dtype) + ".T"
    return make((rows, columns), triton.dtype)


def _launch(triton: Triton, a: str, b: str) -> list[str]:
    m, n, k = triton.padded_sizes
    precision = triton.active_fields().get("precision", "default")
    written = "None" if precision == "default" else f'"{precision}"'
    arguments = [
        f"{a}, {b}, c, {m}, {n}, {k}, {b}.stride(0), {b}.stride(1),",
        f"BLOCK_M={triton.block_m}, BLOCK_N={triton.block_n}, BLOCK_K={triton.block_k},",
        f"PRECISION={written}, CAST={triton.casts}, num_warps={triton.num_warps}, num_stages={triton.num_stages},",
    ]
    grid = f"grid = (triton.cdiv({m}, {triton.block_m}), triton.cdiv({n}, {triton.block_n}))"
    return [grid, "compiled = triton_matmul[grid](", *indent(arguments), ")"]
