"""From a step to its `Tuning`."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from tcwork.auditing.capture.live import current_device
from tcwork.auditing.step_findings import non_finite_row
from tcwork.auditing.undo.side_effects import Stop
from tcwork.auditing.undo.trials import Trials, process_count
from tcwork.cuda.device import gpu_is_shared
from tcwork.diagnosis.step_modes import describe_waits
from tcwork.diagnosis.thresholds import may_be_host_bound
from tcwork.model.errors import NoGpu, TcworkError
from tcwork.model.measurement import SHARED_GPU
from tcwork.profiles.notes import Notes
from tcwork.tuning import Settings
from tcwork.tuning.candidates import code_of
from tcwork.tuning.compiler import seconds_compiling, sparing_the_recompile_limit
from tcwork.tuning.judge import Judge
from tcwork.tuning.patching import key_of
from tcwork.tuning.report import Suggestion, Tuning
from tcwork.tuning.runner import Runner
from tcwork.tuning.search import Search
from tcwork.tuning.suggestions import replayed_changes
from tcwork.tuning.survey import Survey
from tcwork.tuning.timing import Machine

_OPERATOR_US = 40  # the most that launching one takes; a slower host is waiting for a full queue
_AUDIT_IT = "`tc.audit(step)` works on the step as it is."
_ACCUMULATES = (
    "The step does not repeat: its optimizer steps in only some calls. If it accumulates gradients, tune a function "
    "that runs one whole cycle."
)
_HOST_MAY_LIMIT = "The host is busy for most of the step, so the step may gain less."


def tune(step: Callable[[], object], settings: Settings) -> Tuning:
    if not torch.cuda.is_available():
        raise NoGpu("Tuning a step needs a GPU that torch can use.")
    return tune_on(Machine(current_device(), torch.device("cuda", torch.cuda.current_device())), step, settings)


def refuse_other_processes() -> None:
    if (count := process_count()) > 1:
        raise TcworkError(
            f"tc.tune cannot run under torch.distributed with {count} processes: each would call the step a different "
            "number of times, and their collectives would hang. Tune in a single process, and paste the lines. The "
            "step was not called."
        )


def tune_on(machine: Machine, step: Callable[[], object], settings: Settings) -> Tuning:
    """Tunes the step. The first call is a plain one; later ones start from the state that it left, and are undone."""
    trials, start, compiled = Trials(step), machine.now(), seconds_compiling()
    settings.progress("running the step once")
    with trials.first_call():
        step()
    tuning = Tuning(machine.gpu.name, (machine.now() - start) * 1e6)
    runner = Runner(trials, machine, settings)
    try:
        settings.progress("watching the step")
        with sparing_the_recompile_limit(), trials.undoing():
            tuning = _tune(runner, settings, start + settings.budget_s)
    except Stop as stop:
        tuning = replace(tuning, problem=f"{stop} {_AUDIT_IT}", stopped_by=stop.cause)
    except TcworkError:
        raise
    except Exception as error:
        error.add_note("This was a repeated call by tc.tune, and was undone. The step must be able to run many times.")
        raise
    finally:
        runner.finish()
    compile_seconds = seconds_compiling() - compiled
    return replace(
        tuning,
        warnings=[*tuning.warnings, *trials.caveats()],
        undone=tuning.undone and trials.is_undone,
        runs=trials.calls,
        seconds=machine.now() - start + compile_seconds,
        compile_seconds=compile_seconds or None,
    )


def _with_placeholders_named(code: str, runner: Runner) -> str:
    """Adds a comment for each model that has no name where the lines are pasted, as when a factory made it."""
    unknown = runner.callers.unknown_to_the_caller().items()
    used = ((name, value) for name, value in unknown if re.search(rf"(?<![\w.]){name}[.\[,)]", code))
    if not runner.own_name and re.search(r"(?m)^step = ", code):
        code = f"# `step` stands for the function that you tuned.\n{code}"
    return "".join(f"# `{name}` stands for your {type(value).__name__}.\n" for name, value in used) + code


def _tune(runner: Runner, settings: Settings, deadline: float) -> Tuning:
    machine = runner.machine
    survey = runner.survey(())
    runner.skips_dropout = survey.has_dropout
    judge = Judge(runner, survey)
    step_us = runner.time(())
    problem = _problem(runner, survey, judge)
    # Other state, such as a position in a KV cache, might not bear many calls in a row.
    if not problem and (survey.has_backward or not runner.trials.tensors.written):
        runner.allow_bursts(step_us, deadline)
    step_us = min(step_us, runner.time(()))
    if _accumulates(runner.trials, survey):
        return Tuning(machine.gpu.name, step_us, problem=_ACCUMULATES)

    search, stopped_by, in_fp16 = Search(runner, judge, survey, step_us, deadline), None, None
    try:
        if problem:
            search.refuse_all("Not tried, since the results could not be compared.")
        else:
            search.run()
        before_us, changes = search.waterfall()
        in_fp16 = None if problem else search.with_a_scaler()
    except Stop as stop:
        before_us, changes, problem, stopped_by = step_us, search.so_far(), str(stop), stop.cause
    tuning = Tuning(
        machine.gpu.name,
        before_us,
        changes,
        search.rejected,
        [in_fp16] if in_fp16 else [],
        code=_with_placeholders_named(code_of(search.kept), runner),
        problem=problem,
        warnings=[SHARED_GPU] if machine.device.type == "cuda" and gpu_is_shared() else [],
        stopped_by=stopped_by,
        undone=not judge.failure_to_repeat or survey.non_finite is not None,
        _apply=partial(runner.patcher.in_force, search.kept),
    )
    if problem:
        return tuning
    graph = next((candidate for candidate in search.kept if candidate.is_a_graph), None)
    if not graph or (graph.wraps_the_model and survey.waits):
        tuning = replace(tuning, limit=_limit(runner, search, tuning.after_us))
    if runner.trials.has_company:
        tuning.warnings.append("Changes to the model were not replayed, since another thread of yours uses PyTorch.")
        return tuning
    settings.progress("replaying changes to the model")
    if machine.now() < deadline:
        with suppress(Stop):  # the search is finished, and must not be lost
            tuning.suggestions.extend(_suggestions(runner, search, tuning, lambda: machine.now() < deadline))
    if machine.now() >= deadline:
        tuning.warnings.append("The time budget was spent, so changes to the model may be missing.")
    return tuning


def _accumulates(trials: Trials, survey: Survey) -> bool:
    """Whether an optimizer steps in only some calls."""
    variables = trials.variables
    if variables.instances(torch.amp.GradScaler) or not survey.has_backward:  # a scaler skips steps at will
        return False
    has_yet_to_step = trials.updates == {0} and "step" in variables.users_names
    return len(trials.updates) > 1 or (has_yet_to_step and bool(variables.instances(torch.optim.Optimizer)))


def _limit(runner: Runner, search: Search, step_us: float) -> str:
    """What the step waits for with the kept changes, if that is not its kernels."""
    survey, host_share = search.survey, runner.host_shares[key_of(search.kept)]
    if lines := survey.waiting_lines:
        return f"{describe_waits(lines)} `tc.audit(step)` shows whether the GPU is idle in between."
    is_launch_bound = may_be_host_bound(host_share) and step_us < _OPERATOR_US * len(survey.log)
    if runner.machine.device.type == "cuda" and is_launch_bound:
        return (
            f"The step is host-bound: Python takes {host_share:.0%} of its time to launch {len(survey.log):,} "
            "operators, so faster kernels gain little. A larger batch or `torch.compile` can help."
        )
    return ""


def _problem(runner: Runner, survey: Survey, judge: Judge) -> str | None:
    if not survey.log:
        return (
            f"The step called no PyTorch operator on {runner.machine.device}, so there is nothing to try. "
            "For CuPy, JAX or a CUDA graph, use `tc.audit`. For another GPU, call `torch.cuda.set_device` first."
        )
    if row := non_finite_row(Notes({"non_finite": survey.non_finite}), runner.machine.gpu):
        finding, place = row.findings[0], f" It is at `{row.where}`." if row.where else ""
        return f"{finding.title}. {finding.detail}{place} Fix that first" + (
            f": `{finding.line}`" if finding.line else "."
        )
    if not survey.callers.outermost.keys() <= runner.trials.variables.objects.keys() and _builds_weights(survey):
        return "The step builds its model anew in each call, so no change would last. Build the model outside it."
    if judge.reference.is_empty:
        return "The step returns no tensor, calls no module and computes no gradient. Make it return its result."
    if failure := judge.failure_to_repeat:
        return (
            f"The step does not repeat: between two calls from the same state, {failure}. It may read the clock, or "
            "keep state that tcwork cannot see or put back. Move that part out of the step."
        )
    return None


def _builds_weights(survey: Survey) -> bool:
    return any(seen.call.aten_name in ("uniform_", "normal_") for seen in survey.log)


def _suggestions(runner: Runner, search: Search, tuning: Tuning, has_time: Callable[[], bool]) -> list[Suggestion]:
    padding_gains = {
        candidate.padded: (change.baseline_us or 0) - (change.wall_us or 0)
        for candidate, change in zip(search.kept, tuning.changes, strict=True)
    }
    host_share = runner.host_shares[key_of(search.kept)]
    step_us, host_us = tuning.after_us, host_share * tuning.after_us
    found = list(replayed_changes(search.survey, runner.machine, padding_gains, step_us, host_us, has_time))
    if may_be_host_bound(host_share):
        found = [replace(each, method=f"{each.method} {_HOST_MAY_LIMIT}") for each in found]
    return sorted(found, key=lambda suggestion: -suggestion.saved_us)
