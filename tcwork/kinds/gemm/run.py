"""Runs a rung of the ladder."""

from __future__ import annotations

from math import prod

import torch

from tcwork.cuda import checker
from tcwork.cuda.checker import tolerance
from tcwork.cuda.compiler import sass_opcodes
from tcwork.cuda.job import Job, Journal, Refusal, start
from tcwork.kinds.gemm.experiment import RUNGS, Gemm
from tcwork.kinds.gemm.program import gemm_program
from tcwork.model.measurement import Stage


def prepare(gemm: Gemm, _journal: Journal) -> Job:
    rung, capability = RUNGS[gemm.rung], torch.cuda.get_device_capability()
    if not rung.runs_on(capability):
        raise Refusal(
            Stage.ARCHITECTURE_CHECK, "This rung needs {}, and this GPU is sm_{}{}.".format(rung.needs, *capability)
        )
    variables = start(gemm_program(gemm), Stage.LAUNCH)
    resources = None
    if kernel := variables.get("kernel"):
        resources = {
            "registers": kernel.num_regs,
            "shared_bytes": kernel.shared_size_bytes + variables["shared_bytes"],
            "threads": variables["threads"],
            "blocks": prod(variables["grid"]),
        }
        if rung.has_plan:
            resources |= {name: int(value) for name, value in variables["plan"]._asdict().items()}
    return Job(
        variables["call"],
        lambda: checker.matmul_blocks(variables["a"], variables["b"].T),
        tolerance("fp16", terms=gemm.k),
        terms=gemm.k,
        resources=resources,
        matrix_opcodes=sass_opcodes(variables["cubin"]) if rung.has_plan else None,
    )
