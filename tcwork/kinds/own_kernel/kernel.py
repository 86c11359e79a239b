"""The CUDA source that is compiled for the learner's kernel."""

from __future__ import annotations

from pathlib import Path

from tcwork.kinds.own_kernel.experiment import OwnKernel
from tcwork.model.files import read_source

KERNEL = "matmul"
CELL, SIGNATURE_CHECK = "cell", "signature"  # the file names in the compiler's messages about a learner's kernel


def own_source(own: OwnKernel) -> str:
    """Numbered as in the learner's cell, whose first line is the magic."""
    check = read_source(Path(__file__).with_name("signature_check.cu"))
    return f'#line 2 "{CELL}"\n{own.source}\n\n#line 1 "{SIGNATURE_CHECK}"\n{check}'
