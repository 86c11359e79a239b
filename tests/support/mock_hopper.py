"""Runs a rung's own program and kernel on the CPU, over mock_hopper.h. It serves the rungs that store by the TMA."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tcwork.kinds.gemm import experiment

_COMPILER = "g++", "-std=c++20", "-O1", "-march=native", "-fPIC"
_MAP_WORDS = 5  # of the mock's TensorMap


def program(source, *_):
    """In place of cuda.core's Program. Its "cubin" is the source."""
    return SimpleNamespace(compile=lambda _: SimpleNamespace(code=source.encode()))


@cache
def _precompiled_header():
    """A folder with mock_hopper.h precompiled, since the standard headers take most of a build's time."""
    folder = tempfile.TemporaryDirectory()
    header = shutil.copy(Path(__file__).with_suffix(".h"), folder.name)
    subprocess.run([*_COMPILER, "-xc++-header", header, "-o", f"{header}.gch"], check=True)
    return folder


@cache
def build(source):
    for header in Path(experiment.__file__).parent.glob("rungs/*.cuh"):
        source = source.replace(header.read_text(encoding="utf-8"), "")
    source = re.sub(r"extern __shared__ .* tiles\[\]", "half* tiles = block->shared", source)
    command = [*_COMPILER, "-shared", "-include", Path(_precompiled_header().name, "mock_hopper.h"), "-xc++", "-"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "rung.so")
        subprocess.run([*command, "-o", library], input=source.replace("__shared__", "static"), text=True, check=True)
        return ctypes.CDLL(library)


def mock_cupy(launched):
    """`launched` gets the name of each kernel that runs."""

    def load(path):
        library = build(Path(path).read_text(encoding="utf-8"))
        return SimpleNamespace(
            get_function=lambda name: get_function(library, name),
            get_global=lambda name: (ctypes.c_int * 4).in_dll(library, name),
        )

    def get_function(library, name):
        def kernel(grid, block, arguments, shared_mem):
            assert shared_mem <= kernel.max_dynamic_shared_size_bytes <= 227 * 1024
            launched.append(name)
            maps = np.array([encoded.view(np.uint64)[:_MAP_WORDS] for encoded in arguments[:3]])
            cluster = re.search(r"_(\d)x(\d)x(\d)", name)
            grid, cluster = np.int32([*grid, 1, 1]), np.int32(cluster.groups() if cluster else (1, 1, 1))
            c = ctypes.c_void_p(int(arguments[3]) if len(arguments) == 7 else None)
            sizes = map(int, arguments[-3:])
            library.launch(getattr(library, name), grid.ctypes, cluster.ctypes, *block, maps.ctypes, c, *sizes)

        return kernel

    empty_kernel = SimpleNamespace(kernel=SimpleNamespace(ptr=0))
    return SimpleNamespace(RawModule=load, RawKernel=lambda *_: empty_kernel, ndarray=np.ndarray)


def occupancy(multiprocessors):
    """In place of cuOccupancyMaxActiveClusters, on a GPU with one GPC."""
    from cuda.bindings import driver

    return lambda _, launch: (driver.CUresult.CUDA_SUCCESS, multiprocessors // launch.gridDimX)


def encode_tensor_map(_dtype, _rank, address, sizes, strides, box, *_):
    """In place of cuTensorMapEncodeTiled, with its documented limits."""
    from cuda.bindings import driver

    (columns, rows), (row_bytes,), (tile_columns, tile_rows) = (map(int, values) for values in (sizes, strides, box))
    if address % 16 or row_bytes % 16 or tile_columns != 64 or tile_rows > 256:
        return driver.CUresult.CUDA_ERROR_INVALID_VALUE, None
    words = [address, columns, rows, row_bytes, tile_rows]
    return driver.CUresult.CUDA_SUCCESS, SimpleNamespace(opaque=words + [0] * (16 - _MAP_WORDS))
