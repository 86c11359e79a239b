"""Measures the changes that take an edit, and so cannot be tried in place, on replays of their operators."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from torch import nn

from tcwork.auditing.capture.observer import ObservedCall
from tcwork.auditing.patterns import written_out_attention
from tcwork.diagnosis.failure_mode import Change, Finding
from tcwork.diagnosis.rules import diagnose
from tcwork.diagnosis.thresholds import WORTH_A_SWITCH
from tcwork.kinds.attention.operators import summarize_written_out
from tcwork.kinds.operators import Workload
from tcwork.model.errors import TcworkError
from tcwork.model.measurement import Device
from tcwork.model.place import describe_places
from tcwork.profiles.operators import observe_call
from tcwork.results.fix import replay_fix
from tcwork.tuning import is_replayed
from tcwork.tuning.report import Suggestion
from tcwork.tuning.survey import MatrixCall, Survey
from tcwork.tuning.timing import Machine


class _Call(NamedTuple):
    finding: Finding
    change: Change
    workload: Workload
    seen: ObservedCall


def replayed_changes(
    survey: Survey,
    machine: Machine,
    padding_gains: Mapping[frozenset[nn.Module], float],
    step_us: float,
    host_us: float,
    has_time: Callable[[], bool],
) -> Iterator[Suggestion]:
    """Suggests the edits to the model that save time on replays of its operators.

    `survey` is of the step without the padding that was kept, since the right size takes its place.
    """
    for calls in _calls_by_edit(survey, machine.gpu):
        saved_us = 0.0
        try:
            for call in calls:  # a repeated one is timed only once
                if not has_time():
                    return
                fix = replay_fix(call.workload, call.change, machine.replays)
                saved_us += (fix.before.gpu_us or 0) - (fix.after.gpu_us or 0)
        except TcworkError:  # it does not fit in memory, or PyTorch refuses it
            continue
        if saved_us <= WORTH_A_SWITCH * step_us:
            continue
        finding, change, _, _ = calls[0]
        concerned = "the operator call" if len(calls) == 1 else f"the {len(calls):,} operator calls"
        method = f"Measured on a replay of {concerned} concerned, on random data. The step can gain more or less."
        modules = {call.seen.module for call in calls}
        if gains := [gain for padded, gain in padding_gains.items() if padded & modules]:
            method += f" It saves {saved_us / 1e3:,.2f} ms in all, and takes the place of the padding above."
            # The padding has the fast kernels already, so what it failed to gain may be lost to the host.
            saved_us = max(min(saved_us - sum(gains), step_us - host_us), 0)
        where = describe_places(call.seen.place for call in calls)
        title = f"{finding.title}. {finding.detail}"
        lines = "\n".join(dict.fromkeys(call.change.line for call in calls))
        yield Suggestion(finding.id, title, lines, where, min(saved_us, step_us), method, change.cost)


def _calls_by_edit(survey: Survey, gpu: Device) -> list[list[_Call]]:
    """The calls that each edit concerns. Layers with the same odd size are one edit, since they must fit together."""
    matrix_calls, replaced = [], set()
    calls = [seen.call for seen in survey.log]
    for members, facts in written_out_attention(calls):
        seen = survey.log[members[0]]
        replaced |= {calls[index] for index in members}
        if all(calls[index].aten_name != "_safe_softmax" for index in members):  # that is PyTorch's own
            summary = summarize_written_out(seen.facts | facts | {"has_backward": survey.has_backward})
            matrix_calls.append(MatrixCall(seen, "attention", summary))
    matrix_calls += [call for call in survey.matrix_calls if call.seen.call not in replaced]

    by_edit = defaultdict(list)
    for seen, kind, summary in matrix_calls:
        if workload := summary.workload:
            for finding in diagnose(observe_call(kind, summary, known_device=gpu)):
                for change in finding.changes[:1]:
                    if is_replayed(change, kind, workload):
                        odd = frozenset(size for size in seen.place.features if size % 8)
                        by_edit[finding.id, odd or change.line].append(_Call(finding, change, workload, seen))
    return list(by_edit.values())
