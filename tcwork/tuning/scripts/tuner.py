"""From a script to its `Audit` or its `ScriptTuning`. Each change is checked on the edited script, in a new process."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, NamedTuple, cast

from tcwork.auditing.report import Audit
from tcwork.diagnosis.step_modes import WORKER_OBSTACLES, LoaderObservation
from tcwork.diagnosis.switches import CUDA_GRAPH, STATIC_CACHE
from tcwork.diagnosis.thresholds import LOADER_SHARE
from tcwork.model.errors import BadInput, NoGpu, TcworkError
from tcwork.sources.machine import find_gpu, has_torch, require_recent_torch
from tcwork.tuning import Settings
from tcwork.tuning.report import ScriptTuning, Trial, Tuning
from tcwork.tuning.scripts import sources
from tcwork.tuning.scripts.edits import Edit, Editor, Form, diff_of, edited_units
from tcwork.tuning.scripts.runs import Job, Runs, ScriptFailed, Timing, running

_LEAST_GAIN = 0.05  # two processes of one script differ by a few percent
_SUSPECT = 1.2  # times what an iteration took in the search
_MOST_RUNS = 6  # as a rule; each takes about as long as the first
_LOADER_FIRST = 0.3  # of the time; a loader that takes more would hide the other gains
_NOTABLE_PAUSES = 0.15  # of the time
_ONE_TIME_PAUSES = 2  # such as for a short last batch and the first evaluation
_WORSE_LOSS, _SIGMAS = 0.1, 3
_CLEAR_LEAD = 0.8  # of the search's best time, below which a graph of the whole step needs no comparison
_OF_MODELS, _FP16 = "graphed-model", "autocast-fp16"
_NO_BODY = "The loop is inside a library that tcwork cannot follow, so only its loader was looked at. Tune a step."
_NO_PLACE = "Not checked: its lines must go before the loop, and need the model or optimizer in a variable there."
_NO_CALL = "Not checked: there is no one call to edit. Try {} workers wherever your script's settings come from."
_PAUSED = "Evaluation, checkpoints and other pauses took {:.0%} of the loop, and are not in these times."
_PERSISTENCE = "If the data set never changes, `persistent_workers=True` also saves starting workers for each epoch."
_NO_FASTER = "The script is no faster with it."
_OUT_OF_TIME = "Not checked in the script: the time budget was spent."


def job_for(script: Any, args: list[str]) -> Job:
    """Raises for what can be told without running the script."""
    path = Path(os.path.abspath(os.path.expanduser(script)))  # noqa: PTH100, PTH111 - it must keep a link's own name
    if not path.is_file():
        raise BadInput(f"There is no file {script}.")
    try:  # a notebook's units are its cells, of which one after its loop may be broken
        sources.parse(str(path), sources.units_of(path).get(str(path), ""))
    except SyntaxError as error:
        raise BadInput(f"{path.name} is not valid Python: {error}.") from None
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise TcworkError("tcwork measures one process on one GPU, not several ranks. Run it without `torchrun`.")
    require_recent_torch()
    if not has_torch() or not find_gpu():
        raise NoGpu(f"Running a script needs torch and a GPU, so {path.name} was not run. A trace needs neither.")
    return Job(path, args)


def audit_script(job: Job, progress: Callable[[str], None], *, measure: bool = True) -> Audit:
    with running(replace(job, measure=measure), progress) as runs:
        return replace(cast(Audit, runs.run(job.script.name, task="audit")), script=str(job.script))


def tune_script(job: Job, settings: Settings) -> ScriptTuning:
    start = time.monotonic()
    job = replace(job, settings=replace(settings, progress=print, in_a_loop=True))
    with running(job, settings.progress) as runs:
        timing: Timing = runs.run("timing the script")
        runs.job = replace(job, timing=timing)
        found = _search(runs, timing)
        timing = _confirmed(runs, timing, found)
        check = _Check(runs, Editor(timing), found, timing, timing)
        check.run()
    changes, seconds = [change.trial for change in check.kept], time.monotonic() - start
    diff, folder = diff_of(check.edited(check.kept))
    ids = {*check.rejected, *(trial.id for trial in changes)}
    warnings = [*found.warnings, *([found.problem] if found.problem and changes else [])]
    warnings += [_PAUSED.format(timing.paused)] if timing.paused > _NOTABLE_PAUSES else []
    has_a_graph = any(trial.id in (CUDA_GRAPH.id, STATIC_CACHE.id) for trial in changes)
    return ScriptTuning(
        found.gpu,
        timing.wall_us,
        changes,
        rejected=[*check.rejected.values(), *(check.placed(trial) for trial in found.rejected if trial.id not in ids)],
        suggestions=[suggestion for suggestion in found.suggestions if suggestion.id not in ids],
        code="\n".join(f"# {trial.title}: {trial.where}\n{trial.line}" for trial in changes),
        problem=None if changes else found.problem,
        warnings=warnings,
        runs=runs.count,
        seconds=seconds,
        compile_seconds=found.compile_seconds,
        limit=_limit(check.timing) or ("" if has_a_graph else found.limit.replace("tc.audit(step)", "tcwork audit")),
        script=str(job.script),
        diff=diff,
        folder=str(folder),
        startup_seconds=seconds - runs.seconds,
    )


def _search(runs: Runs, timing: Timing) -> Tuning:
    problem, settings = _NO_BODY, runs.job.settings
    settings = replace(settings, budget_s=max(settings.budget_s - _MOST_RUNS * runs.seconds, settings.budget_s / 2))
    if timing.loop or timing.framework or timing.kind == "GENERATE":
        try:
            return cast(Tuning, runs.run("searching", task="search", settings=settings))
        except ScriptFailed as error:
            problem = f"An iteration could not be repeated. {error}"
    return Tuning(gpu.name if (gpu := find_gpu()) else "", timing.wall_us, problem=problem)


def _confirmed(runs: Runs, timing: Timing, found: Tuning) -> Timing:
    """Times the script again if the search found it much faster. A busy host would make any edit look like a gain."""
    if timing.kind != "GENERATE" and timing.wall_us * (1 - _loader_share(timing)) >= _SUSPECT * found.before_us:
        with suppress(ScriptFailed):  # the search is finished, and must not be lost
            return min(timing, runs.run("timing the script again", timing=None), key=lambda each: each.wall_us)
    return timing


class _Change(NamedTuple):
    trial: Trial
    forms: Sequence[Form]  # the best first

    @property
    def form(self) -> Form:
        return min(self.forms, key=lambda form: bool(form.hazard))


@dataclass
class _Check:
    """Runs the script with more and more changes, and keeps those with which it is faster and still learns."""

    runs: Runs
    editor: Editor
    found: Tuning
    original: Timing
    timing: Timing  # with the kept changes
    kept: list[_Change] = field(default_factory=list)
    rejected: dict[str, Trial] = field(default_factory=dict)

    def run(self) -> None:
        if is_loader_first := _loader_share(self.timing) > _LOADER_FIRST:
            self._try_workers()
        changes = []
        suggested = [suggestion.id for suggestion in self.found.suggestions]
        if _FP16 in suggested and (forms := self.editor.forms(_FP16)):  # a framework brings its own GradScaler
            changes, self.editor.has_a_scaler = [_Change(Trial(_FP16, "Autocast to fp16", "", "", True), forms)], True
        self._try_with_graphs([*map(self._change, self.found.changes), *changes])
        if "autocast-bf16" in self.rejected and "tf32" not in self.rejected and (tf32 := self._harmless().get("tf32")):
            self._try_together([self._change(tf32)])  # the search dropped it in favour of bf16
        if not is_loader_first:
            self._try_workers()
        # PyTorch keeps its first choice, so only a new process can try this.
        self._try_together([self._change(each) for each in self.found.rejected if each.id == "cudnn-benchmark"])

    def placed(self, trial: Trial) -> Trial:
        """A rejected change in the user's terms, if they may want it all the same."""
        change = self._change(trial)
        is_shown = trial.is_inexact and change.forms
        return replace(trial, line=change.form.line, where=change.form.where) if is_shown else trial

    def edited(self, changes: list[_Change]) -> dict[str, str]:
        edits = [edit for change in changes if change.trial.id != CUDA_GRAPH.id for edit in change.form.edits]
        is_graphed = any(change.trial.id == CUDA_GRAPH.id for change in changes)
        return edited_units(graph.edits if is_graphed and (graph := self._one_graph(edits)) else edits)

    def _one_graph(self, others: Sequence[Edit] = ()) -> Form | None:
        return self.editor.as_one_graph(len(self.found.code) + 1, others)

    def _change(self, trial: Trial) -> _Change:
        order = 1 + self.found.code.find(trial.statements)
        trial = trial if trial in self.found.changes else replace(trial, reason="", was_tried=True)
        return _Change(trial, self.editor.forms(trial.id, trial.definitions, trial.statements, order))

    def _try_with_graphs(self, changes: list[_Change]) -> None:
        """Tries the changes, and if the step waits for Python, a graph of all of it in place of the models' graphs."""
        seen = {trial.id: trial for trial in (*self.found.changes, *self.found.rejected)}
        is_promising = _OF_MODELS in seen and not seen[_OF_MODELS].is_inexact
        if not is_promising or not (form := self._one_graph()):
            self._try_together(changes)
            return
        added = [change for change in changes if change.trial.id != _OF_MODELS]
        if (fused := seen.get("fused-optimizer")) in self.found.rejected:  # a graph needs it
            added.append(self._change(fused))
        whole = replace(self, rejected=dict(self.rejected))
        whole._try([*whole._usable(added), _Change(Trial(CUDA_GRAPH.id, CUDA_GRAPH.title, "", "", False), [form])])
        if whole.timing.wall_us > _CLEAR_LEAD * min(self.found.after_us, self.timing.wall_us):
            self._try_together(changes)
        if not _is_faster(whole.timing, self.timing):
            trial = whole.rejected.get(CUDA_GRAPH.id) or replace(whole.kept[-1].trial, reason=_NO_FASTER)
            self.rejected[trial.id] = replace(trial, baseline_us=self.timing.wall_us)
            return
        self.kept, self.timing, self.rejected = whole.kept, whole.timing, whole.rejected
        self.rejected[_OF_MODELS] = replace(seen[_OF_MODELS], reason="A graph of the whole step is faster.")
        idle = self._harmless()  # which may have gained nothing only because Python set the pace
        retried = [id for id in idle if id.startswith("channels-last")]
        if all(change.trial.id != "autocast-bf16" for change in self.kept):
            retried += [id for id in ("autocast-bf16", "tf32") if id in idle][:1]
        self._try_together([self._change(seen[id]) for id in retried])

    def _harmless(self) -> dict[str, Trial]:
        """The changes that gave the right results in the search, and that neither it nor a check has kept."""
        right = (each for each in self.found.rejected if each.difference is not None and not each.is_inexact)
        return {each.id: each for each in right if all(each.id != change.trial.id for change in self.kept)}

    def _try_workers(self) -> None:
        if _loader_share(self.timing) < LOADER_SHARE:
            return
        loader = LoaderObservation(self.timing.loader, "ran")
        if (workers := loader.workers_to_try(self.found.after_us)) <= loader.workers:
            return
        trial = Trial("data-loader", f"{workers} workers for the DataLoader", f"num_workers={workers}", "", False)
        if loader.obstacle:
            self._leave_out([trial], f"Not tried. {WORKER_OBSTACLES[loader.obstacle]}")
        elif form := self.editor.with_workers(workers):
            self._try_together([_Change(replace(trial, reason=_PERSISTENCE), [form])])
        else:
            self._leave_out([trial], _NO_CALL.format(workers))

    def _try_together(self, changes: list[_Change]) -> None:
        """Tries them all in one run, and if the script then goes wrong, one after another in each of their forms."""
        changes = self._usable(changes)
        if len(changes) > 1 and not self._try(changes):
            return
        # Of two that exclude each other, the one that gained more in the search is then kept.
        for change in sorted(changes, key=lambda each: (each.trial.wall_us or 0) / (each.trial.baseline_us or 1)):
            for form in (form for form in change.forms if not form.hazard):
                if not self._try([_Change(change.trial, [form])]):
                    break

    def _usable(self, changes: list[_Change]) -> list[_Change]:
        """The changes that have a safe place in the script. Rejects the others."""
        self._leave_out([change.trial for change in changes if not change.forms], _NO_PLACE)
        for trial, form in ((each.trial, each.form) for each in changes if each.forms and each.form.hazard):
            shown = replace(trial, line=form.line, where=form.where, is_inexact=True)  # so that the user can decide
            self.rejected[trial.id] = replace(shown, reason=form.hazard)
        return [change for change in changes if change.forms and not change.form.hazard]

    def _try(self, added: list[_Change]) -> bool:
        """Keeps or rejects them, and says whether they broke the script or its loss."""
        trials = [replace(each.trial, line=each.form.line, where=each.form.where, wall_us=None) for each in added]
        settings = self.runs.job.settings
        if self.runs.count > 3 and self.runs.seconds > 0.9 * settings.budget_s and not settings.compile:
            self._leave_out(trials, _OUT_OF_TIME)
            return False
        setup = [*self.kept, *added]
        try:
            timing = self.runs.run(f"checking {', '.join(trial.title for trial in trials)}", edited=self.edited(setup))
        except ScriptFailed as error:
            reason = f"The edited script did not run: {error.cause}"
            self.rejected |= {trial.id: replace(trial, reason=reason) for trial in trials}
            return True
        # Two optimizers play against each other, and their losses part ways at any rounding.
        is_strict = any(trial.costs_precision for trial in trials) and len(self.original.optimizer_calls) < 2
        is_scaled = timing.has_a_scaler and not self.original.has_a_scaler
        complaint = _worse_loss(self.original.losses, timing.losses, is_strict=is_strict, is_scaled=is_scaled)
        is_ungraphed = timing.no_graph and trials[-1].id == CUDA_GRAPH.id
        reason = complaint or (f"A graph cannot hold the step: {timing.no_graph}." if is_ungraphed else "")
        timed = [replace(trial, baseline_us=self.timing.wall_us, wall_us=timing.wall_us) for trial in trials]
        if reason or not _is_faster(timing, self.timing):
            for trial in timed:
                self.rejected[trial.id] = replace(trial, reason=reason or _NO_FASTER, is_inexact=bool(complaint))
            return bool(complaint)
        trials[-1], self.timing = timed[-1], timing  # the last holds the times of them all
        self.kept = [*self.kept, *(_Change(trial, change.forms) for trial, change in zip(trials, added, strict=True))]
        self.rejected = {id: trial for id, trial in self.rejected.items() if all(id != each.id for each in trials)}
        return False

    def _leave_out(self, trials: list[Trial], reason: str) -> None:
        self.rejected |= {trial.id: replace(trial, reason=reason, was_tried=False) for trial in trials}


def _is_faster(new: Timing, old: Timing) -> bool:
    """Whether it gains, and not by pausing again and again, as `cudnn.benchmark` does for each new shape."""
    keeps_pausing = new.pauses > _ONE_TIME_PAUSES and new.wall_us / (1 - new.paused) > old.wall_us / (1 - old.paused)
    return new.wall_us < (1 - _LEAST_GAIN) * old.wall_us and not keeps_pausing


def _loader_share(timing: Timing) -> float:
    return float(timing.loader.get("wait_us", 0) / timing.wall_us)


def _limit(timing: Timing) -> str:
    share = _loader_share(timing)
    return f"The loop waits for its DataLoader for {min(share, 1):.0%} of the time." if share > _LOADER_FIRST else ""


def _worse_loss(before: list[float], after: list[float], *, is_strict: bool, is_scaled: bool) -> str:
    """How the loss is worse at the end of the iterations that both runs made. Their batches may differ.

    Unless `is_strict`, it is held against the first loss, which shows only whether the script still learns. A loss
    that a new `GradScaler` has scaled need only be finite.
    """
    count = min(len(before), len(after))
    old, new = before[count * 2 // 3 : count], after[count * 2 // 3 : count]
    if not old or not all(map(math.isfinite, old)):
        return ""
    scale = max(abs(fmean(old)), 0 if is_strict else abs(before[0]))
    limit = math.inf if is_scaled else fmean(old) + _WORSE_LOSS * scale + _SIGMAS * pstdev(old)
    if all(map(math.isfinite, new)) and fmean(new) <= limit:
        return ""
    return f"After {count:,} iterations of the script, its loss is {sum(new) / len(new):.3g} and not {fmean(old):.3g}."
