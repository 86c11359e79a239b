"""The standalone program of a rung."""

from __future__ import annotations

import inspect
from functools import cache

from tcwork.cuda.compiler import include_options_source
from tcwork.cuda.program import Program, indent, random_tensor, torch_program, zeros
from tcwork.kinds.gemm import planner
from tcwork.kinds.gemm.experiment import RUNGS, Gemm, ideas_of, rung_kernel, rung_source

_STORING_BY_TMA = ("async-store", "cluster")
_PERSISTENT = ("persistent", *_STORING_BY_TMA)
_TENSOR_MAP = '''
def tensor_map(matrix, tile_rows):
    """Describes a matrix to the TMA, with tiles of `tile_rows` by 64 that it swizzles."""
    (rows, columns), u32, u64 = matrix.shape, driver.cuuint32_t, driver.cuuint64_t
    status, described = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, matrix.data_ptr(),
        [u64(columns), u64(rows)], [u64(2 * columns)], [u32(64), u32(tile_rows)], [u32(1), u32(1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,  # fetching more slows thin matrices
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cuTensorMapEncodeTiled returned {status.name}")
    encoded = np.array([int(word) for word in described.opaque], np.uint64)
    return encoded.view([("opaque", np.uint8, 128)])  # CuPy passes an array of one element by value

'''
_PLANNED_KERNELS = '''

def clusters_at_once(blocks):
    """How many clusters of this size the GPU holds. Each must lie within one GPC, so large ones leave SMs idle."""
    empty = cp.RawKernel('extern "C" __global__ void empty() {}', "empty")
    size, launch = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    size.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size.value.clusterDim.x, size.value.clusterDim.y, size.value.clusterDim.z = blocks, 1, 1
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = blocks, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = 32, 1, 1
    launch.sharedMemBytes = empty.max_dynamic_shared_size_bytes = shared_bytes
    launch.attrs, launch.numAttrs = [size], 1
    status, clusters = driver.cuOccupancyMaxActiveClusters(empty.kernel.ptr, launch)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cuOccupancyMaxActiveClusters returned {status.name}")
    return clusters


@cache
def compiled(plan, ideas, has_one_tile):
    """The cubin and the kernel of a plan."""
    name = "gemm_wgmma_{}_{}x{}_{}x{}x{}".format(ideas[-1], *plan) + "_swapped" * plan.swapped
    macros = plan._asdict() | {"one_tile": has_one_tile, "uniform": "uniform" in ideas, "inside": "inside" in ideas}
    definitions = f"#define gemm {name}\\n" + "".join(f"#define {key.upper()} {macros[key]:d}\\n" for key in macros)
    cubin = Program(definitions + SOURCE, "c++", options).compile("cubin").code
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        kernel = cp.RawModule(path=file.name).get_function(name)
    kernel.max_dynamic_shared_size_bytes = shared_bytes
    return cubin, kernel


def launch_of(plan, ideas, a, b, c):
    """The cubin, the kernel, the grid and the arguments that run a plan."""
    m, n, k = len(a), len(b), a.shape[1]
    (rows, columns), rounds = plan.tiles(m, n), plan.rounds(m, n, at_once)
    has_one_tile = rounds == 1 and "uniform" in ideas
    if has_one_tile:
        grid = rows * plan.down, columns * plan.across, plan.splits
    else:  # the fewest persistent clusters that finish in as many rounds
        grid = ceil(rows * columns / rounds) * plan.down, plan.across, 1
    if plan.swapped:
        a, b = b, a
    shares = (a, plan.bm // plan.across), (b, plan.bn // plan.down)  # the rows that each block loads
    loads = [tensor_map(matrix, min(share, len(matrix)) if "inside" in ideas else share) for matrix, share in shares]
    arguments = *loads, tensor_map(c, min(plan.bn, 64)), np.uint64(c.data_ptr()), *np.int32([len(a), len(b), k])
    return *compiled(plan, ideas, has_one_tile), grid, arguments


shared_bytes = 227 * 1024
at_once = {blocks: clusters_at_once(blocks) for blocks in CLUSTER_SIZES}'''


def gemm_program(gemm: Gemm) -> Program:
    inputs = [
        f"a = {random_tensor((gemm.m, gemm.k), 'fp16')}",
        f"b = {random_tensor((gemm.n, gemm.k), 'fp16')}  # a row for each column of B, as in nn.Linear",
    ]
    check = ["reference = a.double() @ b.double().T"]
    if gemm.rung == "cublas":
        return torch_program(["import torch"], inputs, ["return a @ b.T"], check)

    m, n, k = gemm.padded_sizes
    call, operands = [], []
    for name, given, padded in (("a", (gemm.m, gemm.k), (m, k)), ("b", (gemm.n, gemm.k), (n, k))):
        operands.append(name if given == padded else f"{name}_padded")
        if given != padded:
            inputs.append(f"{name}_padded = {zeros(padded, 'fp16')}")
            call.append(f"{name}_padded[:{given[0]}, :{given[1]}] = {name}")
    inputs += [f"c = {zeros((m, n), 'fp16')}", f"m, n, k = {m}, {n}, {k}", "", *_launch(gemm.rung, *operands)]
    crop = f"[:{gemm.m}, :{gemm.n}]" if (m, n) != (gemm.m, gemm.n) else ""
    call += ["kernel(grid, (threads,), arguments, shared_mem=shared_bytes)", f"return c{crop}"]

    return torch_program([_opening(gemm.rung)], inputs, call, check, top_runs_once=True)


@cache
def _opening(rung: str) -> str:
    """The part of the program that compiles and loads the rung's kernels."""
    is_hopper = RUNGS[rung].family == "wgmma"
    arch = f'"{RUNGS[rung].arch}"' if is_hopper else '"sm_{}{}".format(*torch.cuda.get_device_capability())'
    driver = "from cuda.bindings import driver\n" if is_hopper else ""
    tensor_map = _TENSOR_MAP if is_hopper else ""
    return f'''\
import os
import sys
import tempfile
from pathlib import Path

import cupy as cp
import numpy as np
import torch
{driver}from cuda.core import Program, ProgramOptions

SOURCE = r"""
{rung_source(rung)}"""


{include_options_source()}
{tensor_map}
# CuPy would add an -arch of its own, and before CUDA 13 NVRTC refuses a second one, such as wgmma's sm_90a.
arch, cuda_major = {arch}, int(torch.version.cuda.split(".")[0])
includes = include_options("mma.h", cuda_major) + include_options("crt/mma.h", cuda_major)
options = ProgramOptions(arch=arch, ftz=True, include_path=[path.removeprefix("-I") for path in includes])
{_compiling(rung)}'''


def _compiling(rung: str) -> str:
    if RUNGS[rung].has_plan:
        _, _, without_docstring = inspect.getsource(planner).partition("\n\n")
        return f"\nfrom functools import cache\n{without_docstring}{_PLANNED_KERNELS}"
    body = [
        'cubin.write(Program(SOURCE, "c++", options).compile("cubin").code)',
        "module = cp.RawModule(path=cubin.name)",
        f'kernel = module.get_function("{rung_kernel(rung)}")',
        'bm, bn, threads, shared_bytes = cp.ndarray(4, np.int32, module.get_global("geometry")).tolist()',
        "kernel.max_dynamic_shared_size_bytes = shared_bytes",
    ]
    return "\n".join(['with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as cubin:', *indent(body)])


def _launch(rung: str, a: str, b: str) -> list[str]:
    if RUNGS[rung].has_plan:
        return [
            f"ideas = {ideas_of(rung)}",
            "plan = best_plan(m, n, k, at_once, ideas)",
            f"cubin, kernel, grid, arguments = launch_of(plan, ideas, {a}, {b}, c)",
            "threads = 2 * plan.bm + 32",
        ]
    lines = ["grid = n // bn, m // bm"]
    if rung in _PERSISTENT:
        lines = [
            "# The fewest pairs of blocks that finish in as many rounds as all the SMs would.",
            "tiles, units = m // bm * (n // bn), torch.cuda.get_device_properties().multi_processor_count // 2 * 2",
            "rounds = -(-tiles // units)",
            "grid = (-(-tiles // (2 * rounds)) * 2,)",
        ]
    pointers = [f"np.uint64({name}.data_ptr())" for name in (a, b, "c")]
    if RUNGS[rung].family == "wgmma":
        pointers[:2] = f"tensor_map({a}, bm)", f"tensor_map({b}, {'bn // 2' if rung == 'cluster' else 'bn'})"
    if rung in _STORING_BY_TMA:
        pointers[2] = "tensor_map(c, 64)"
    return [*lines, f"arguments = {', '.join(pointers)}, *np.int32([m, n, k])"]
