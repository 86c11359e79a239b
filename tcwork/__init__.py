"""Why GPU code does or does not run on NVIDIA Tensor Cores."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tcwork.errors import BadInput, TcworkError
from tcwork.experiments import Attention, Conv, Experiment, GraphMatmul, Matmul, Wmma
from tcwork.experiments.presets import PRESETS
from tcwork.result import Result
from tcwork.runner import compare, run, sweep

if TYPE_CHECKING:
    from tcwork.ui.panel import Playground

__all__ = [
    "PRESETS", "Attention", "BadInput", "Conv", "Experiment", "GraphMatmul", "Matmul", "Result", "TcworkError",
    "Wmma", "compare", "playground", "run", "sweep",
]  # fmt: skip


def playground(start: Experiment | str = "conv") -> Playground:
    """Controls, plots and explanation, starting from an experiment or from a kind's first preset."""
    from tcwork.ui.panel import Playground

    return Playground(start)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext tcwork` adds the cell magics."""
    from tcwork.course.magic import cuda

    shell.register_magic_function(cuda, "cell")
