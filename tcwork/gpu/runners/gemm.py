"""Runs a rung of the ladder."""

import torch

from tcwork.experiments.gemm import RUNGS, Gemm
from tcwork.gpu import references
from tcwork.gpu.checker import tolerance
from tcwork.gpu.job import Job, Refusal
from tcwork.gpu.runners.standalone import start
from tcwork.programs.gemm import gemm_program


def prepare(gemm: Gemm) -> Job:
    rung, capability = RUNGS[gemm.rung], torch.cuda.get_device_capability()
    if not rung.runs_on(capability):
        raise Refusal(
            "architecture check", "This rung needs {}, and this card is sm_{}{}.".format(rung.needs, *capability)
        )
    variables = start(gemm_program(gemm), "launch")
    resources = None
    if kernel := variables.get("kernel"):
        resources = {
            "registers": kernel.num_regs,
            "shared_bytes": kernel.shared_size_bytes + variables["shared_bytes"],
            "threads": variables["threads"],
        }
    return Job(
        variables["call"], lambda: references.matmul(variables["a"], variables["b"].T), tolerance("fp16", terms=gemm.k),
        terms=gemm.k, resources=resources,
    )  # fmt: skip
