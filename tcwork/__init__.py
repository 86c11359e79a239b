"""Why GPU code does or does not run on NVIDIA Tensor Cores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any

from tcwork import ui
from tcwork.auditing.checks import require_a_step, shortfall
from tcwork.kinds import PRESETS
from tcwork.kinds.attention.experiment import Attention
from tcwork.kinds.conv.experiment import Conv
from tcwork.kinds.gemm.experiment import Gemm
from tcwork.kinds.graph_matmul.experiment import GraphMatmul
from tcwork.kinds.matmul.experiment import Matmul
from tcwork.kinds.triton.experiment import Triton
from tcwork.kinds.wmma.experiment import Wmma
from tcwork.model.display import Displayable
from tcwork.model.errors import BadInput, TcworkError
from tcwork.model.experiment import Experiment
from tcwork.model.version import __version__
from tcwork.results.comparison import compare, run, sweep
from tcwork.results.result import Result

if TYPE_CHECKING:
    from pathlib import Path

    from tcwork.auditing.auditor import Subject, Watch
    from tcwork.auditing.report import Audit, Explanation
    from tcwork.course.checking.report import KernelReport
    from tcwork.tuning.report import ScriptTuning, Tuning
    from tcwork.ui.widgets.boxes import PasteBox, TraceBox
    from tcwork.ui.widgets.playground import Playground

__all__ = [
    "PRESETS",
    "Attention",
    "BadInput",
    "Conv",
    "Experiment",
    "Gemm",
    "GraphMatmul",
    "Matmul",
    "Result",
    "TcworkError",
    "Triton",
    "Wmma",
    "__version__",
    "assert_tensor_cores",
    "audit",
    "check_kernel",
    "compare",
    "explain",
    "playground",
    "run",
    "sweep",
    "tune",
    "watch",
]

Displayable.views = ui


def playground(start: Experiment | str = "conv", *, gpu: str | None = None) -> Playground:
    """Opens a panel of controls, plots and explanations, starting from an experiment or a kind's first preset.

    `gpu` sets its GPU menu, and is as for `run`.
    """
    return ui.playground(start, gpu)


def audit(
    subject: Subject | None = None,
    *_args: object,
    args: Sequence[object] | None = None,
    once: bool = False,
    measure: bool = True,
) -> Audit | TraceBox:
    """Shows where the GPU time of a function, a script or a profile goes, and which changes would save time.

    `subject` is a function without arguments, or the path or bytes of a profile. Without one, you get an upload box.
    A function is called up to four times, and everything is left as after one call. With `once`, it is not repeated.
    `subject` may also be the path of a script or a notebook, which runs with `args` and changes no file.
    `measure=False` skips running the fixes.
    """
    if subject is None:
        from tcwork.ui.widgets.boxes import TraceBox

        return TraceBox()
    from tcwork.auditing import auditor
    from tcwork.tuning import scripts
    from tcwork.tuning.scripts.tuner import audit_script, job_for
    from tcwork.ui.progress import progress_line

    words = scripts.checked_arguments(subject, args, _args)
    if _args:
        require_a_step(subject, "audit", _args)
    with progress_line("Auditing") as progress:
        if scripts.is_a_script(subject):
            return audit_script(job_for(subject, words), progress, measure=measure)
        return auditor.audit(subject, once=once, measure=measure, progress=progress)


@contextmanager
def watch(*, measure: bool = True) -> Iterator[Watch]:
    """Audits a few iterations of the loop in a `with` block, as it runs. It repeats nothing and changes nothing.

    After `with tc.watch() as watched:`, the report is `watched.audit`. A notebook also shows it below the cell.
    """
    from tcwork.auditing.auditor import Watch
    from tcwork.ui.progress import is_in_a_notebook, progress_line

    watched = Watch()
    with progress_line("Auditing") as progress, watched.watching(measure, progress):
        yield watched
    if is_in_a_notebook():
        ui.show(watched.audit)


def tune(
    fn: Callable[[], object] | str | Path,
    *_args: object,
    args: Sequence[object] | None = None,
    tolerance: float = 0.03,
    compile: bool = False,
    budget_s: float = 60,
) -> Tuning | ScriptTuning:
    """Tries each fix on your own step or script, and keeps those that make it faster and leave its results right.

    `fn` takes no arguments and is called many times. Everything is left as after one call, with no change in force.
    It may also be the path of a script or a notebook, which runs with `args` and changes no file.
    A change may move outputs and gradients by `tolerance`, as a relative error; integers must not change.
    Training, and a model in 16 bits, get as much more room as their own noise, unless `tolerance` is smaller.
    `compile` also tries `torch.compile`. No trial starts that would end after `budget_s` seconds, apart from compiling.
    """
    from tcwork.tuning import Settings, scripts, tune_step
    from tcwork.tuning.scripts.tuner import job_for, tune_script
    from tcwork.ui.progress import progress_line

    words = scripts.checked_arguments(fn, args, _args)
    with progress_line("Tuning") as progress:
        settings = Settings(tolerance, compile, budget_s, progress)
        if scripts.is_a_script(fn):
            return tune_script(job_for(fn, words), settings)
        require_a_step(fn, "tune", _args)
        return tune_step(fn, settings)  # type: ignore[arg-type]


def assert_tensor_cores(subject: Subject, min_share: float = 0.9, *, strict: bool = False, once: bool = False) -> Audit:
    """Raises AssertionError unless at least `min_share` of the time in matrix work is spent on Tensor Cores.

    With `strict`, operators that have findings count as failing too. `subject` and `once` are as for `audit`.
    """
    __tracebackhide__ = True  # pytest then points at the user's line
    from tcwork.auditing import auditor

    if callable(subject):
        require_a_step(subject, "assert_tensor_cores")
    if isinstance(min_share, bool) or not isinstance(min_share, int | float) or not 0 <= min_share <= 1:
        raise BadInput(f"min_share must be a number from 0 to 1; got {min_share!r}.")
    report = auditor.audit(subject, once=once, measure=False)
    if problem := shortfall(report, min_share, strict=strict):
        raise AssertionError(f"{problem}\n\n{report}")
    return report


def explain(text: str | BaseException | Path | bytes | None = None) -> Explanation | PasteBox:
    """Explains an error, a cuDNN log, kernel names or a profile. Without text, returns a box to paste into.

    For a file, give a `pathlib.Path` or its bytes. The result is an audit that lists the kernels, and measures nothing.
    """
    if text is None:
        from tcwork.ui.widgets.boxes import PasteBox

        return PasteBox(check_kernel)
    from tcwork.auditing import explanation

    return explanation.explain(text)


def check_kernel(source: str, **options: Any) -> KernelReport:
    """Compiles a CUDA matmul kernel, emulates it on the CPU, and names its faults. It needs no GPU.

    The options are those of `%%cuda`, or of `%%triton` for Python source. The report has `correct`, `checked_on`,
    `verdict`, `faults` and `accesses`.
    """
    from tcwork.course import magic

    return magic.check_kernel(source, **options)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext tcwork` adds the cell magics."""
    from tcwork.course.magic import cuda, register_kernel_magic, triton
    from tcwork.ui.audit_magic import tensorcores

    register_kernel_magic(shell, cuda)
    register_kernel_magic(shell, triton)
    shell.register_magic_function(update_wrapper(partial(tensorcores, shell), tensorcores), "cell")
