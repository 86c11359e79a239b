"""The CUDA source of a rung."""

from __future__ import annotations

from pathlib import Path

from tcwork.kinds.gemm.experiment import RUNGS, Gemm
from tcwork.kinds.kind import OwnCode
from tcwork.model.files import read_source

_FOLDER = Path(__file__).with_name("rungs")


def rung_text(rung: str) -> str:
    """Without the headers that rungs share."""
    return read_source(_FOLDER / f"{rung}.cu")


def rung_kernel(rung: str) -> str:
    return f"gemm_{RUNGS[rung].family}_{rung.replace('-', '_')}"


def rung_source(rung: str) -> str:
    """The kernel gets a name of its own, for profilers, and its launch geometry is left where the host can read it."""
    family, least_sm = RUNGS[rung].family, RUNGS[rung].least_sm
    headers = {"wmma": family == "wmma", "ampere": least_sm == 80, "hopper": family == "wgmma"}
    parts = [read_source(_FOLDER / f"{name}.cuh") for name, is_needed in headers.items() if is_needed]
    if RUNGS[rung].has_many_tiles:  # it names a kernel and a geometry for each
        more = ["narrower"] if rung == "tiles" else ["narrower", "lean"]
        return "\n".join([*parts, *(read_source(_FOLDER / f"{name}.cuh") for name in more), rung_text(rung)])
    geometry = "__device__ int geometry[] = {BM, BN, THREADS, SHARED_BYTES};\n"
    return "\n".join([*parts, f"#define gemm {rung_kernel(rung)}\n", rung_text(rung), geometry])


def rung_code(gemm: Gemm) -> OwnCode | None:
    if gemm.rung == "cublas":
        return None
    rung = RUNGS[gemm.rung]
    # wgmma exists only in the variant of sm_90 that no later GPU runs.
    arch = "sm_90a" if rung.family == "wgmma" else None
    return OwnCode(rung_source(gemm.rung), arch, has_many_tiles=rung.has_many_tiles)
