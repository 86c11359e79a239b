"""`audit`: from a function or a trace to its report."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tcwork.auditing import operators
from tcwork.auditing.ranking import rank
from tcwork.auditing.report import Audit
from tcwork.auditing.rows import Row, rows_of
from tcwork.auditing.trace import Trace, read_trace
from tcwork.diagnosis import Observation, diagnose, diagnose_text
from tcwork.errors import BadInput, NoGpu
from tcwork.machine import find_gpu, has_torch
from tcwork.measurement import SHARED_GPU, Device
from tcwork.sources import source_for

if TYPE_CHECKING:
    from tcwork.auditing.live import Raised

Subject = Callable[[], object] | str | os.PathLike[str] | bytes


def audit(subject: Subject, *, once: bool = False, measure: bool = True) -> Audit:
    if isinstance(subject, str | os.PathLike | bytes):
        trace = read_trace(subject if isinstance(subject, bytes) else Path(subject).expanduser())
        return _report(trace, runs=0, measure=measure)
    if not callable(subject):
        raise BadInput(
            f"Give a function, as in audit(lambda: model(x)), or a trace's path; got a {type(subject).__name__}."
        )
    if not find_gpu() or not has_torch():
        raise NoGpu("Auditing a function needs torch and a GPU. Audit a trace instead, from any machine.")
    from tcwork.auditing import live

    try:
        trace = read_trace(live.capture(subject, once=once))
    except live.Raised as raised:
        if report := _refusal(raised, live.current_device(), measure):
            return report
        error = raised.error
        if raised.runs > 1:
            error.add_note(f"This was the audit's run {raised.runs}. If the code can run only once, pass once=True.")
    else:
        return _report(trace, trace.notes["runs"], measure)
    raise error  # not one that the catalogue explains


def _report(trace: Trace, runs: int, measure: bool) -> Audit:
    rows = rows_of(trace)
    is_worthwhile = measure and any(row.findings and row.experiment for row in rows)
    findings = rank(rows, source_for(trace.device) if is_worthwhile and trace.device else None)
    warnings = (SHARED_GPU,) if trace.notes.get("gpu_was_shared") else ()
    source: Literal["live", "recorded"] = "live" if runs else "recorded"
    return Audit(source, trace.device, tuple(rows), findings, runs, trace.copy_us, warnings=warnings)


def _refusal(raised: Raised, device: Device, measure: bool) -> Audit | None:
    reason = f"{type(raised.error).__name__}: {raised.error}".strip()
    # Warnings give the reasons for an error that is a refusal, and must not make one of any other.
    findings = diagnose_text(reason, device) and diagnose_text(f"{reason}\n{raised.warned}", device)
    named = {finding.id for finding in diagnose_text(reason)} | {"head-dim"}
    findings = tuple(finding for finding in findings if finding.id in named)
    label, kind, reading = "", "", operators.Reading({})
    if raised.call and (findings or "NOT_SUPPORTED" in reason or "unable to find an engine" in reason):
        call, noted = raised.call
        label, kind, reading = (
            call.name.removeprefix("aten::"),
            operators.kind_of(call) or "",
            operators.read(call, noted),
        )
        findings = (
            diagnose(Observation(kind, reading.facts, "refused", error_text=reason, known_device=device)) or findings
        )
    if not findings:
        return None
    dtype = reading.facts.get("dtype", "")
    row = Row(
        label, reading.shapes, dtype, 1, (), "unknown", None, True, findings, reading.experiment, reading.facts, kind
    )
    ranked = rank([row], source_for(device) if measure and row.experiment else None)
    is_fatal = any(finding.id == "wmma-alignment" for finding in findings)
    return Audit(
        "live", device, (row,), ranked, raised.runs, status="crashed" if is_fatal else "refused", reason=reason
    )
