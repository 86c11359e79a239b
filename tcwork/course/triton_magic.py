"""The %%triton cell magic: run the learner's Triton matmul in the worker, and check and judge it."""

from __future__ import annotations

from IPython.display import display

from tcwork.course.checking import check, exercise_named
from tcwork.course.exercises.triton_kernels import syntax_error
from tcwork.kinds.own_triton.experiment import OwnTriton
from tcwork.model.errors import BadInput
from tcwork.model.fields import parse_pairs
from tcwork.results.result import run_on
from tcwork.sources.choice import current_source
from tcwork.ui.display import show_html
from tcwork.ui.html import parts
from tcwork.ui.html import results as html


def triton(line: str, cell: str) -> None:
    """%%triton [m=2048 n=2048 k=2048] [exercise=NAME]

    The cell has its own imports, and defines `matmul(a, b)`, which launches a Triton kernel and returns `a @ b`.
    `a` and `b` are fp16; `a` is row-major, and `b` column-major.
    """
    try:
        _run(parse_pairs(line), cell)
    except BadInput as error:
        show_html(parts.note("bad", str(error), "✕"), str(error))


def _run(options: dict[str, str], cell: str) -> None:
    if "exercise" in options:
        exercise = exercise_named(options.pop("exercise"))
        if options:
            raise BadInput(f"An exercise chooses its own sizes; got {', '.join(options)}.")
        display(check(exercise.id, cell))
        return
    kernel, source = OwnTriton.from_fields(options | {"source": cell}), current_source()
    if problem := syntax_error(cell):
        raise BadInput(problem)
    if source.name != "live":
        text = "Nothing was compiled or tested: running your own Triton kernel needs a GPU."
        show_html(parts.note("neutral", text, "○"), text)
        return
    result = run_on(kernel, source)
    findings = html.findings(result) if result.findings else parts.NOTHING
    show_html(html.summary(result) + html.details(result) + findings, repr(result), "results")
