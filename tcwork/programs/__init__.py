"""Standalone Python programs for the experiments that run through PyTorch, CuPy or the cuDNN frontend.

The worker executes a program's `setup`, so the code that a learner is shown is the code that ran.
"""

from tcwork.experiments import Attention, Conv, Experiment, Gemm, Matmul, Wmma
from tcwork.programs.attention import sdpa_program, torch_attention_program
from tcwork.programs.conv import conv_program
from tcwork.programs.gemm import gemm_program
from tcwork.programs.matmul import matmul_program
from tcwork.programs.program import Program
from tcwork.programs.wmma import wmma_program

__all__ = ["Program", "program_for"]


def program_for(experiment: Experiment) -> Program | None:
    """None for experiments that call cuDNN's C API: their measurements list the calls."""
    match experiment:
        case Matmul():
            return matmul_program(experiment)
        case Wmma():
            return wmma_program(experiment)
        case Gemm():
            return gemm_program(experiment)
        case Conv(api="torch"):
            return conv_program(experiment)
        case Attention(path="torch"):
            return torch_attention_program(experiment)
        case Attention(path="sdpa"):
            return sdpa_program(experiment)
    return None
