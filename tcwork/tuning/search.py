"""The search for the fastest combination of changes that is still right."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from statistics import median
from typing import Any, NamedTuple

from tcwork.diagnosis.pasted import FP16_TRAINING_LINES
from tcwork.diagnosis.switches import CUDA_GRAPH, FUSED_OPTIMIZER
from tcwork.diagnosis.thresholds import WORTH_A_GRAPH, WORTH_A_SWITCH
from tcwork.tuning import graphs
from tcwork.tuning.candidates import Candidate, Candidates, code_of
from tcwork.tuning.judge import Agreement, Judge
from tcwork.tuning.patching import Key, Setup, has_a_graph, key_of
from tcwork.tuning.report import Suggestion, Trial
from tcwork.tuning.runner import FINAL_BURST_US, NoGraph, Runner
from tcwork.tuning.survey import Survey
from tcwork.tuning.timing import Race, race
from tcwork.tuning.training import LossScaler

_FAR_SLOWER, _FAR_FASTER = 3, 1.4  # times the baseline; one round then settles it
_LONGEST_REPEAT_US = 4e6  # two calls that take so long, and about equally long, need no third
_MOST_ATTEMPTS = 2
_LONG_STEP_US = 25_000
# A graph is tried if the host is busy for this share of a step. A long step takes seconds to capture, and so must
# promise more: with more time for each operator than a slow host needs, it is waiting for the GPU.
_BUSY_HOST, _BUSY_IN_A_LONG_STEP, _SLOWEST_LAUNCH_US, _FEWEST_OPERATORS = 0.5, 0.9, 200, 10
_FINAL_ROUNDS, _MOST_FINAL_ROUNDS, _FINAL_SECONDS = 3, 9, 0.5
COMPILING = "compiling, which can take minutes"
_OUT_OF_TIME = "Not tried: the time budget was spent. Pass a larger `budget_s`."
_AFFECTS_OTHER_THREADS = "Not tried: it reaches the whole process, and another thread of yours is using PyTorch."


class Outcome(Enum):
    KEPT = auto()
    NO_GAIN = auto()  # it may yet pay together with another change
    WRONG = auto()
    FAILED = auto()
    NOT_TRIED = auto()
    DROPPED = auto()  # for a later change, or since it won only by luck


_CALL_FOR_A_FALLBACK = (Outcome.WRONG, Outcome.FAILED, Outcome.NOT_TRIED)


class _Attempt(NamedTuple):
    outcome: Outcome
    reason: str = ""
    wall_us: float | None = None
    baseline_us: float | None = None
    difference: float | None = None

    @property
    def gain(self) -> float:
        return 1 - self.wall_us / self.baseline_us if self.wall_us and self.baseline_us else 0


class Search:
    """Tries the changes that keep the precision, then the others. One that did not pay is tried again after one did."""

    def __init__(self, runner: Runner, judge: Judge, first: Survey, step_us: float, deadline: float) -> None:
        self.kept: list[Candidate] = []
        self.survey = first  # with the kept changes to its operators, apart from padding
        self._runner, self._judge, self._deadline, self._progress = runner, judge, deadline, runner.settings.progress
        self._optimizers = {runner.name_of(optimizer): optimizer for optimizer in first.optimizers}
        self._fused = [optimizer for optimizer, is_fused in first.optimizers.items() if is_fused]
        self._step_us = step_us  # with the kept changes
        self._attempts: dict[str, tuple[Candidate, _Attempt]] = {}
        self._tried_with: dict[str, list[Candidate]] = {}
        self._counts: Counter[str] = Counter()
        self._agreements: dict[Key, Agreement] = {}

    @property
    def candidates(self) -> Candidates:
        return self._candidates_after(self.kept)

    def _candidates_after(self, setup: Setup) -> Candidates:
        machine, count = self._runner.machine, len(self.survey.log)
        runs_ahead = self._step_us > _LONG_STEP_US and not self.survey.all_waits
        host_share = self._runner.host_shares.get(key_of(setup), 0)
        is_host_busy = host_share > (_BUSY_IN_A_LONG_STEP if runs_ahead else _BUSY_HOST)
        has_short_kernels = count >= _FEWEST_OPERATORS and self._step_us < max(
            _SLOWEST_LAUNCH_US * count, _LONG_STEP_US
        )
        suits_a_graph = is_host_busy and has_short_kernels and machine.device.type == graphs.DEVICE_TYPE
        fused = [*self._fused, *(optimizer for candidate in self.kept for optimizer in candidate.optimizers)]
        return Candidates(
            self.survey,
            machine.gpu,
            machine.device.type,
            self._runner.own_name,
            self._optimizers,
            unfused=[name for name, optimizer in self._optimizers.items() if optimizer not in fused],
            wraps_the_step=not self._runner.settings.in_a_loop,
            suits_a_graph=suits_a_graph,
        )

    @property
    def rejected(self) -> list[Trial]:
        return [_trial_of(*entry) for entry in self._attempts.values() if entry[0] not in self.kept]

    def run(self) -> None:
        self._try_each(lambda each: not (each.costs_precision or self._is_postponed(each)), retries=False)
        self._try_each(lambda each: not self._is_postponed(each))
        self._try_together()
        self._prune()
        self._try_each(lambda each: True)
        self._try_autocast_in_a_graph()
        if self._runner.settings.compile:
            self._try_compiling()

    def with_a_scaler(self) -> Suggestion | None:
        """Tries training in fp16, where there is no bf16. The user must edit the step for it, so it is not kept."""
        in_fp16 = next((candidate for candidate in self.candidates if candidate.needs_a_scaler), None)
        if in_fp16 is None:
            return None
        # A scaler's step waits for the GPU, and channels_last may pay only in 16 bits.
        kept = [candidate for candidate in self.kept if candidate.id != CUDA_GRAPH.id]
        idle = [each for each in self.candidates if self._outcome(each.id) is Outcome.NO_GAIN and not each.is_a_graph]
        self._runner.scaler = LossScaler(self._runner.trials.tensors.weights)
        tried = [(self._attempt([*kept, *more, in_fp16], [in_fp16]), more) for more in ([[], idle] if idle else [[]])]
        won = [(attempt, more) for attempt, more in tried if attempt.outcome is Outcome.KEPT]
        if not won:
            self._attempts[in_fp16.id] = replace(in_fp16, statements=FP16_TRAINING_LINES, definitions=()), tried[0][0]
            return None
        attempt, more = min(won, key=lambda entry: (entry[0].wall_us or 0) * (1 + WORTH_A_SWITCH * len(entry[1])))
        for candidate in more:
            del self._attempts[candidate.id]
        return Suggestion(
            in_fp16.id,
            "Train in fp16, with a `GradScaler`.",
            "\n".join(filter(None, [code_of(more), FP16_TRAINING_LINES])),
            in_fp16.where,
            (attempt.baseline_us or 0) - (attempt.wall_us or 0),
            f"Tried on the whole step. {self._agreement([*kept, *more, in_fp16]).remark}".strip(),
            "Leave out the line with `graphed`." if kept != self.kept else "",
            is_of_the_step=True,
        )

    def so_far(self) -> list[Trial]:
        """The kept changes with the times of their own trials, for a search that was stopped."""
        return [_trial_of(*self._attempts[candidate.id]) for candidate in self.kept]

    def refuse_all(self, reason: str) -> None:
        for candidate in self.candidates:
            if not candidate.fallback_for:
                self._attempts[candidate.id] = candidate, _Attempt(Outcome.NOT_TRIED, reason)

    def waterfall(self) -> tuple[float, list[Trial]]:
        """Times the step as written, and with one change after another. The search's own times favour lucky runs."""
        self._progress("timing the result")
        if not all(self._runner.is_ready(self.kept[:count]) for count in range(len(self.kept))):
            self.kept = sorted(self.kept, key=lambda candidate: candidate.is_a_graph)  # another might not fit in memory
        setups = [self.kept[:count] for count in range(len(self.kept) + 1)]
        agreements = [self._agreement(setup) for setup in setups[1:]]
        times: list[list[float]] = [[] for _ in setups]
        start = self._now()
        for number in range(1, _MOST_FINAL_ROUNDS + 1):
            for setup, samples in zip(setups, times, strict=True):
                samples.append(self._runner.time(setup, FINAL_BURST_US))
            medians = [median(samples) for samples in times]
            is_lost = bool(self.kept) and medians[-1] > (1 - WORTH_A_SWITCH / 2) * medians[0]
            is_done = self._now() - start > _FINAL_SECONDS and not is_lost
            if number >= _FINAL_ROUNDS and (is_done or self._now() > self._deadline):
                break
        right = [number for number, agreement in enumerate(agreements[:-1], 1) if not agreement.complaint]
        count = 0 if is_lost else min([*right, len(self.kept)], key=medians.__getitem__)
        for candidate in self.kept[count:]:
            reason = "The gain did not show again in the final timing."
            self._attempts[candidate.id] = candidate, _Attempt(Outcome.NO_GAIN, reason, medians[-1], medians[count])
        self.kept = self.kept[:count]
        return medians[0], [
            _trial(
                candidate, wall_us=after, baseline_us=before, difference=agreement.difference, reason=agreement.remark
            )
            for candidate, before, after, agreement in zip(self.kept, medians, medians[1:], agreements, strict=False)
        ]

    def _is_postponed(self, candidate: Candidate) -> bool:
        """In a long step, a graph takes too much time and memory for every trial, and an optimizer gains little."""
        return _changes_only_launches(candidate) and self._step_us > _LONG_STEP_US

    def _try_each(self, is_allowed: Callable[[Candidate], bool], *, retries: bool = True) -> None:
        while True:
            candidates = [each for each in self.candidates if is_allowed(each) and not each.needs_a_scaler]
            new = [
                each
                for each in candidates
                if each.id not in self._attempts
                and (not each.fallback_for or self._outcome(each.fallback_for) in _CALL_FOR_A_FALLBACK)
            ]
            # Second attempts come last, when the most has changed. A graph can make any of the others pay, but
            # must not get the credit for the fused optimizer that it needs.
            again = [each for each in candidates if retries and self._deserves_another_attempt(each)]
            waiting = [*new, *sorted(again, key=lambda each: not each.is_a_graph)]
            if not waiting:
                return
            is_fused_first = waiting[0].id == CUDA_GRAPH.id
            self._try([next((each for each in again if is_fused_first and each.id == FUSED_OPTIMIZER.id), waiting[0])])

    def _deserves_another_attempt(self, candidate: Candidate) -> bool:
        if not 0 < self._counts[candidate.id] < _MOST_ATTEMPTS:
            return False
        since = [other for other in self.kept if other not in self._tried_with[candidate.id]]
        if candidate.is_a_graph and self._outcome(candidate.id) is Outcome.FAILED:  # 16 bits have other kernels
            return not has_a_graph(self.kept) and any(other.is_autocast for other in since)
        return self._outcome(candidate.id) is Outcome.NO_GAIN and bool(since)

    def _outcome(self, id: str) -> Outcome | None:
        return self._attempts[id][1].outcome if id in self._attempts else None

    def _try(self, added: list[Candidate]) -> Outcome:
        setup = [*self.kept, *added]
        attempt, survey = self._attempt(setup, added), self.survey
        surveyed = [each for each in setup if not (_changes_only_launches(each) or each.padded)]
        if attempt.outcome is Outcome.KEPT and any(candidate in surveyed for candidate in added):
            survey = self._runner.survey(surveyed)
            is_as_before = not attempt.difference and survey.dtypes == self.survey.dtypes
            if is_as_before and any(each.is_autocast for each in added):
                attempt = attempt._replace(outcome=Outcome.DROPPED, reason="It leaves these operators in fp32.")
        if len(added) == 1 or attempt.outcome is Outcome.KEPT:
            for candidate in added:
                if attempt.outcome is not Outcome.NOT_TRIED or candidate.id not in self._attempts:
                    self._attempts[candidate.id] = candidate, attempt
                self._tried_with[candidate.id] = self.kept
                self._counts[candidate.id] += 1
        if attempt.outcome is not Outcome.KEPT:
            self._runner.drop_graphs(setup)
            return attempt.outcome
        self.kept, self._step_us, self.survey = setup, attempt.wall_us or self._step_us, survey
        return attempt.outcome

    def _attempt(self, setup: Setup, added: list[Candidate]) -> _Attempt:
        if added[0].obstacle:
            return _Attempt(Outcome.NOT_TRIED, f"Not tried. {added[0].obstacle}")
        if self._runner.trials.has_company and any(candidate.is_global or candidate.is_a_graph for candidate in added):
            return _Attempt(Outcome.NOT_TRIED, _AFFECTS_OTHER_THREADS)
        if added[0].id == CUDA_GRAPH.id and self._runner.trials.batches.count:
            return _Attempt(Outcome.NOT_TRIED, "Not tried. A replay would take no new batch from the DataLoader.")
        if self._is_out_of_time(runs=9):
            return _Attempt(Outcome.NOT_TRIED, _OUT_OF_TIME)
        self._progress("trying " + " and ".join(candidate.title for candidate in added))
        attempt = self._check_and_race(setup)
        if added[0].is_a_graph and attempt.outcome is Outcome.KEPT and attempt.gain < WORTH_A_GRAPH:
            return attempt._replace(outcome=Outcome.NO_GAIN, reason="It gains too little for the memory that it takes.")
        return attempt

    def _check_and_race(self, setup: Setup) -> _Attempt:
        try:
            return self._measure(setup)
        except NoGraph as obstacle:
            return _Attempt(Outcome.FAILED, f"A graph cannot hold the call: {obstacle}.")
        except Exception as error:
            self._runner.machine.now()  # raises if the CUDA context is lost, which ends the search
            said = str(error).strip().replace(":\n", ": ").partition("\n")[0][:200]
            return _Attempt(Outcome.FAILED, f"The step raised {type(error).__name__}: {said}")

    def _measure(self, setup: Setup) -> _Attempt:
        runner, start = self._runner, self._now()
        outputs = runner.outputs(setup)  # first, since this call is kept from tripping a device-side assert
        # A first call can take seconds to load kernels or to build cuDNN's, and so can the first timed one.
        first_us, too_slow_us = (self._now() - start) * 1e6, _FAR_SLOWER * self._step_us + 1000
        wall_us = runner.time(setup) if self._now() + first_us / 1e6 < self._deadline else first_us
        if wall_us > too_slow_us and not (
            wall_us > _LONGEST_REPEAT_US and math.isclose(wall_us, first_us, rel_tol=0.1)
        ):
            wall_us = runner.time(setup)
        if wall_us > too_slow_us:
            reason = f"Given up: it took {wall_us / self._step_us:,.0f} times as long."
            return _Attempt(Outcome.FAILED, reason, wall_us, self._step_us)
        difference, complaint, _ = self._agreements[key_of(setup)] = self._judge.compare(setup, outputs)
        to_beat_us = wall_us * _FAR_FASTER
        if complaint or (to_beat_us < runner.best_us[key_of(self.kept)] and to_beat_us < runner.time(self.kept)):
            times = Race([self._step_us], [runner.time(setup)])
        elif not (times := self._race(self.kept, setup)).is_won:
            return _Attempt(Outcome.NO_GAIN, _why_lost(times), times.trial_us, times.baseline_us, difference)
        complaint = complaint or self._judge.check_replay(setup)
        outcome = Outcome.WRONG if complaint else Outcome.KEPT
        return _Attempt(outcome, complaint, times.trial_us, times.baseline_us, difference)

    def _try_together(self) -> None:
        """Tries all that gained nothing alone: autocast may not pay in NCHW, nor channels_last in fp32."""
        idle = [candidate for candidate in self.candidates if self._outcome(candidate.id) is Outcome.NO_GAIN]
        if any(candidate.is_autocast for candidate in self.kept):
            idle = [candidate for candidate in idle if not candidate.costs_precision]
        if len(idle) > 1:
            self._try(idle)

    def _try_autocast_in_a_graph(self) -> None:
        """Autocast may gain nothing only because the host cannot launch its shorter kernels any faster."""
        autocasts = (each for each in self.candidates if each.is_autocast)
        idle = next((each for each in autocasts if self._outcome(each.id) is Outcome.NO_GAIN), None)
        if not idle or has_a_graph(self._tried_with[idle.id]):
            return
        if has_a_graph(self.kept):  # since its last attempt
            self._try([idle])
            return
        for graph in (each for each in self._candidates_after([*self.kept, idle]) if each.is_a_graph):
            is_open = not graph.obstacle and self._outcome(graph.id) in (None, Outcome.FAILED)  # for an fp32 kernel
            if is_open and self._try([graph, idle]) is not Outcome.FAILED:
                return

    def _prune(self) -> None:
        """Drops each change that a later one has made pointless, as autocast does TF32."""
        is_last_proven = bool(self.kept) and self._tried_with[self.kept[-1].id] == self.kept[:-1]
        for candidate in self.kept[:-1] if is_last_proven else self.kept:
            without = [other for other in self.kept if other is not candidate]
            # What keeps the precision and has won by itself does no harm, even if it gains less by now.
            is_doubtful = candidate.costs_precision or candidate.is_a_graph or not is_last_proven
            if without and is_doubtful and not self._is_out_of_time(runs=8):
                self._progress(f"checking that {candidate.title} is still needed")
                with suppress(Exception):  # the others need it, then
                    if self._agreement(without).complaint:
                        continue
                    times = self._race(without, self.kept)
                    is_needed = times.is_won if candidate.costs_precision else times.gain >= WORTH_A_SWITCH
                    if not (is_needed or self._judge.check_replay(without)):
                        self._drop(candidate, "It adds nothing to the changes that were kept.")
                        self.kept, without = without, self.kept
                self._runner.drop_graphs(without)

    def _try_compiling(self) -> None:
        """Tries each way to compile, in place of a graph of the model. A graph of the whole step can hold one."""
        self._deadline = math.inf  # the user asked for this wait
        base = [candidate for candidate in self.kept if not candidate.is_a_graph]
        graph = [candidate for candidate in self.kept if candidate.id == CUDA_GRAPH.id]
        for candidate in list(self.candidates.compiled()):
            if candidate.id == "compile-step":  # its gain is the optimizer, which is not compiled if it is fused
                base, graph = [each for each in base if not _changes_only_launches(each)], []
            plain = [*base, candidate]
            self._progress(COMPILING)
            with suppress(Exception):  # the trial meets the same error, and reports it
                self._runner.time(plain, burst_us=0)
                self._runner.outputs(plain)
            self._progress(f"trying {candidate.title}")
            attempt = self._check_and_race(setup := [*graph, *plain])
            if graph and attempt.outcome in _CALL_FOR_A_FALLBACK:
                attempt = self._check_and_race(setup := plain)
            if attempt.outcome is Outcome.NO_GAIN and attempt.gain >= WORTH_A_SWITCH:
                attempt = attempt._replace(outcome=Outcome.KEPT, reason="")  # the user asked for it
            self._attempts[candidate.id] = candidate, attempt
            if attempt.outcome is Outcome.KEPT:
                for replaced in (each for each in self.kept if each not in setup):
                    self._drop(replaced, f"{candidate.title} is faster.")
                self.kept, self._step_us = setup, attempt.wall_us or self._step_us
        if not any(candidate.hides_modules for candidate in self.kept):  # else they would be compiled anew
            self._try_each(_changes_only_launches)

    def _race(self, baseline: Setup, trial: Setup) -> Race:
        def is_over(times: Race) -> bool:
            return len(times.trial) >= 3 and self._is_out_of_time(runs=2)

        return race(lambda: self._runner.time(baseline), lambda: self._runner.time(trial), is_over)

    def _agreement(self, setup: Setup) -> Agreement:
        if key_of(setup) not in self._agreements:
            self._agreements[key_of(setup)] = self._judge.compare(setup, self._runner.outputs(setup))
        return self._agreements[key_of(setup)]

    def _drop(self, candidate: Candidate, reason: str) -> None:
        attempt = self._attempts[candidate.id][1]
        self._attempts[candidate.id] = candidate, attempt._replace(outcome=Outcome.DROPPED, reason=reason)

    def _is_out_of_time(self, runs: int) -> bool:
        """Whether this many more runs would leave too little time for the final timing."""
        final_runs = _FINAL_ROUNDS * (len(self.kept) + 2)  # one more change may be kept
        return self._now() + (runs + final_runs) * self._step_us / 1e6 > self._deadline

    def _now(self) -> float:
        return self._runner.machine.now()


def _changes_only_launches(candidate: Candidate) -> bool:
    return candidate.is_a_graph or candidate.id == FUSED_OPTIMIZER.id


def _why_lost(times: Race) -> str:
    loss = times.trial_us / times.baseline_us - 1  # of the times that are shown beside it
    if min(loss, -times.gain) > 2 * WORTH_A_SWITCH:
        return f"It is {loss:.0%} slower."
    if times.gain >= WORTH_A_SWITCH:
        return f"Its gain of {times.gain:.0%} cannot be told from the noise in {len(times.trial)} rounds."
    return "It is no faster."


def _trial_of(candidate: Candidate, attempt: _Attempt) -> Trial:
    measured = {name: value for name, value in attempt._asdict().items() if name != "outcome"}
    measured |= {"was_tried": attempt.outcome is not Outcome.NOT_TRIED, "is_inexact": attempt.outcome is Outcome.WRONG}
    return _trial(candidate, **measured)


def _trial(candidate: Candidate, **measured: Any) -> Trial:
    described = candidate.id, candidate.title, candidate.line, candidate.where, candidate.costs_precision
    return Trial(*described, definitions=candidate.definitions, statements=candidate.statements, **measured)
