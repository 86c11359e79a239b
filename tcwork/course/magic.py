"""The %%cuda cell magic: compile, show the matrix instructions, and on a GPU run and check."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

from IPython.display import display
from markupsafe import Markup

from tcwork.course.checking import check, exercise_named
from tcwork.course.compiling import Compiled, compile_kernel
from tcwork.course.exercises.kernels import is_untouched
from tcwork.cuda.compiler import ToolchainMissing
from tcwork.kinds.own_kernel.experiment import OwnKernel
from tcwork.model import gpus
from tcwork.model.errors import BadInput
from tcwork.model.fields import parse_pairs
from tcwork.results.result import run_on
from tcwork.sources.choice import current_source
from tcwork.ui import words
from tcwork.ui.display import show_html
from tcwork.ui.html import parts
from tcwork.ui.html import results as html

_MOST_INSTRUCTIONS, _MOST_ERRORS = 4, 4


def cuda(line: str, cell: str) -> None:
    """%%cuda [m=16 n=16 k=16 data=random b_layout=row_major tile=16 threads=32]
           [arch=sm_75,sm_90] [exercise=NAME]

    The cell defines

        extern "C" __global__ void matmul(const half* a, const half* b, float* c, int m, int n, int k)

    which is launched with one block for each square tile of C: blockIdx.y counts down, and blockIdx.x across.
    """
    try:
        _compile_and_run(parse_pairs(line), cell)
    except BadInput as error:
        show_html(parts.note("bad", str(error), "✕"), str(error))


def register_kernel_magic(shell: Any, run_cell: Callable[[str, str], None]) -> None:
    """IPython drops the blank lines above a magic, and the compiler's line numbers must count them."""
    blank_lines = 0

    def count_blank_lines(info: Any) -> None:
        nonlocal blank_lines
        blank_lines = (info.raw_cell or "").partition("%%")[0].count("\n")

    @wraps(run_cell)
    def magic(line: str, cell: str) -> None:
        run_cell(line, "\n" * blank_lines + cell)

    shell.events.register("pre_run_cell", count_blank_lines)
    shell.register_magic_function(magic, "cell")


def _compile_and_run(options: dict[str, str], cell: str) -> None:
    architectures = _architectures(options.pop("arch", ""))
    exercise = exercise_named(options.pop("exercise")).id if "exercise" in options else None
    if exercise and options:
        raise BadInput(f"An exercise chooses its own sizes and inputs; got {', '.join(options)}.")
    kernel = OwnKernel.from_fields(options | {"source": cell})
    compiles = not (exercise and is_untouched(cell)) and _show_compiled(cell, architectures)
    source = current_source()
    if exercise:
        display(check(exercise, cell))
    elif compiles and source.name == "live":
        result = run_on(kernel, source)
        show_html(html.summary(result) + html.details(result), repr(result), "results")
    elif compiles:
        text = "The values were not tested: running your own kernel needs a GPU."
        show_html(parts.note("neutral", text, "○"), text, is_styled=False)


def _architectures(typed: str) -> list[str | None]:
    """None stands for the live or recorded GPU."""
    # A GPU's name may hold spaces, and so may a list.
    names = [name for part in typed.split(",") for name in ([part] if gpus.architecture_named(part) else part.split())]
    return [_architecture(name) for name in names] or [None]


def _architecture(typed: str) -> str | None:
    name = gpus.architecture_named(typed) or typed.lower()
    if number := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d[af]?)", name):
        return f"sm_{number[1]}{number[2]}"
    if name != "native":
        raise BadInput(f"arch must be one or more names such as sm_80 or T4; got {typed!r}.")
    return None


def _show_compiled(cell: str, architectures: list[str | None]) -> bool:
    """Whether it compiles for any of them."""
    try:
        builds = [compile_kernel(cell, arch) for arch in architectures]
    except ToolchainMissing as error:
        text = f"Nothing was compiled or tested: this cell needs the CUDA compiler, on Linux. {error}"
        show_html(parts.note("slow", text, "△"), text)
        return False
    for build in (build for build in builds if not build.is_supported):
        text = f"The installed CUDA compiler cannot target {build.arch}, so the kernel was not checked for it."
        text += " CUDA 13 starts at sm_75; the `cu12` extra has Volta." if build.arch in ("sm_70", "sm_72") else ""
        show_html(parts.note("slow", text, "△"), text)
    builds = [build for build in builds if build.is_supported]
    # The same errors for every architecture are shown once.
    distinct = {build.errors or build.arch: build for build in builds}.values()
    show_html(parts.joined(map(_listing, distinct)), "\n".join(map(_summary, distinct)))
    return any(not build.errors for build in builds)


def _summary(build: Compiled) -> str:
    if build.errors:
        return f"It does not compile for {build.arch}."
    if build.instructions is None:
        return f"It compiles for {build.arch}, whose SASS the installed nvdisasm cannot read."
    return f"It compiles for {build.arch}, and has {words.counted(len(build.instructions), 'matrix instruction')}."


def _listing(build: Compiled) -> Markup:
    if build.errors:
        shown = parts.note("bad", _summary(build), "✕")
        for error in build.errors[:_MOST_ERRORS]:
            shown += parts.paragraph(parts.prose(str(error))) + parts.preformatted(error.excerpt)
        return shown
    instructions = list(build.instructions or ())
    if len(instructions) > _MOST_INSTRUCTIONS:
        instructions[_MOST_INSTRUCTIONS:] = ["…"]
    return parts.paragraph(_summary(build)) + parts.preformatted("\n".join(instructions))
