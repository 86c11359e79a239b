"""Every kernel, compiled by the programs that the worker runs, under CUDA 12 and 13."""

import re

import pytest

from tcwork.course.lessons.l05_wmma import LANES
from tcwork.cuda.compiler import disassemble, matrix_opcodes_in
from tcwork.kinds.gemm.experiment import RUNGS
from tcwork.kinds.gemm.planner import Plan
from tcwork.kinds.matmul.program import weight_only_source
from tests.support.cubins import ENVIRONMENTS, FOR_HOPPER, build, compiling_a_plan

pytestmark = [pytest.mark.compiler, pytest.mark.cuda_versions]


@pytest.mark.parametrize("version", ENVIRONMENTS)
def test_every_kernel_compiles(version, tmp_path):
    on_a_t4 = ["wmma-fp16-16x16x16", *(name for name, rung in RUNGS.items() if rung.runs_on((7, 5)))]
    programs = FOR_HOPPER | {f"{name}-t4": (FOR_HOPPER[name][0], 75) for name in on_a_t4 if name != "cublas"}
    programs["edges"] = compiling_a_plan("edges", Plan(128, 256))
    programs["split"] = compiling_a_plan("split", Plan(64, 48, 2, 2, 2, swapped=True))
    programs["lanes"] = LANES.text, 75
    programs["weight-only"] = f"import cupy; cupy.RawKernel({weight_only_source()!r}, '')", 80
    assert build(programs, version, tmp_path) == f"NVRTC {version}"
    assert sorted(path.stem for path in tmp_path.glob("*.cubin")) == sorted(programs)
    for name, family in {"async-store": "HGMMA", "padded-t4": "HMMA", "wmma-int8-16x16x16": "IMMA"}.items():
        (opcode,) = matrix_opcodes_in(disassemble((tmp_path / f"{name}.cubin").read_bytes()))
        assert opcode.startswith(family)
    for name in (name for name in programs if name in RUNGS and RUNGS[name].family == "wgmma"):
        sass = disassemble((tmp_path / f"{name}.cubin").read_bytes())
        assert len(re.findall("HGMMA.*gsb0", sass)) * 4 == sass.count("HGMMA"), f"{name} waits after every wgmma"
