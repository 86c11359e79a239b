"""Lesson 05: WMMA from CuPy, and which lane holds which element."""

from __future__ import annotations

from tcwork.course.exercises import BOTH_LAYOUTS, Repair
from tcwork.course.kernels import KernelTask
from tcwork.course.pictures import diagrams
from tcwork.cuda.compiler import include_options_source
from tcwork.kinds.wmma.experiment import KERNEL_FOLDER, Wmma
from tcwork.model import gpus
from tcwork.model.errors import BadInput
from tcwork.model.files import read_source
from tcwork.model.probe import Probe
from tcwork.sources.choice import current_source, replay_source
from tcwork.ui import blocks, words
from tcwork.ui.display import show_figure, show_html

TITLE = "WMMA from CuPy"
_LANES_KERNEL = read_source(KERNEL_FOLDER / "fragment_lanes.cu")
_LANES = f'''\
import os
import sys
from pathlib import Path

import cupy as cp
import numpy as np

SOURCE = r"""
{_LANES_KERNEL}"""


{include_options_source()}

options = include_options("crt/mma.h", cp.cuda.runtime.runtimeGetVersion() // 1000)
indices = np.arange(256)
held = cp.asarray(np.full((3, 32, 16), -1, np.int32))
arguments = cp.asarray(indices.astype(np.float16)), cp.asarray(indices.astype(np.float32)), held
cp.RawKernel(SOURCE, "fragment_lanes", options=options)((1,), (32,), arguments)
readings = {{
    name: [[index for index in lane if index >= 0] for lane in lanes]
    for name, lanes in zip(["a", "b", "accumulator"], held.get().tolist())
}}
'''
LANES = Probe("lanes", _LANES, cuda=_LANES_KERNEL, uses_timer=False)


def lanes(lane: int = 0) -> None:
    """Shows which lane of a warp holds which element of each fp16 fragment, as the lanes themselves report it."""
    if lane not in range(32):
        raise BadInput(f"lane must be from 0 to 31; got {lane!r}.")
    source = current_source()
    if not gpus.compiles(source.device(), "fp16"):
        source = replay_source()
    probed = source.probe(LANES)
    show_figure(diagrams.lanes(probed.values, lane))
    origin = blocks.warnings([words.warning(probed)]) + blocks.soft(words.measured_on(source.name, probed.device))
    show_html(origin, "<the lane that holds each element>")


_RANDOM_DATA = {"All-ones input proves nothing. Test with random values.": lambda wmma: wmma.data == "random"}

EXERCISES = [
    Repair(
        "hidden-bug",
        "A test that cannot fail",
        Wmma(m=48, n=32, k=64, b_layout="col_major", data="ones"),
        "m n k data_layout",
        [{"a_layout": BOTH_LAYOUTS, "b_layout": BOTH_LAYOUTS, "data": ("random", "ones")}],
        _RANDOM_DATA,
    ),
    Repair(
        "three-bugs",
        "Three rules broken",
        Wmma(m=40, n=24, k=20, ldm=36, threads=48, pad_edges=False),
        "m n k",
        [{"ldm": (0, 32, 36, 40, 48, 64), "threads": (32, 48, 64, 96, 128), "pad_edges": (False, True)}],
        _RANDOM_DATA,
    ),
    KernelTask(
        "linear-kernel",
        "A linear layer",
        [(16, 16, 16), (48, 80, 32), (96, 32, 112)],
        options={"b_layout": "col_major"},
    ),
    KernelTask("ragged-kernel", "Any size at all", [(32, 48, 16), (20, 16, 16), (4, 4, 4), (37, 21, 53)]),
]
