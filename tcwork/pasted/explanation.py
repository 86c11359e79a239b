"""`explain`, and what it gives. Of the text itself, only kernel names are ever repeated."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tcwork.diagnosis import CATALOGUE, Finding, Observation, diagnose, diagnose_text
from tcwork.diagnosis.advice import pytorch_lines
from tcwork.diagnosis.evidence import strongest
from tcwork.diagnosis.inference import facts_from_names, likeliest_device
from tcwork.diagnosis.kernel_names import Verdict, input_type, operator_of, verdict_by_name
from tcwork.errors import BadInput
from tcwork.lessons import lesson_numbered
from tcwork.measurement import Status as Outcome
from tcwork.pasted.kernel_lines import kernel_lines
from tcwork.pasted.statuses import Status, status_in

LONGEST_TEXT = 20 * 10**6
_COLOUR_CODES = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_MERE_WARNINGS = ("tf32-off", "counters-denied", "math-type")


class NamedKernel(NamedTuple):
    name: str
    verdict: Verdict
    gpu_us: float | None


@dataclass(frozen=True, repr=False)
class Explanation:
    kernels: tuple[NamedKernel, ...]
    findings: tuple[Finding, ...]
    message: Status | None  # a known message that no finding explains
    status: Outcome

    @property
    def recognised(self) -> bool:
        return bool(self.kernels or self.findings or self.message)

    @property
    def verdict(self) -> Verdict:
        return strongest(kernel.verdict for kernel in self.kernels)

    @property
    def gpu_us(self) -> float | None:
        return sum(kernel.gpu_us or 0 for kernel in self.kernels) or None

    @staticmethod
    def line_for(finding: Finding) -> str:
        """The PyTorch to change, where the failure mode is one of PyTorch's."""
        mode = next(mode for mode in CATALOGUE if mode.id == finding.id)
        is_pytorch = mode.lesson in ("03", "06", "07") or mode.id in (
            "attention-backend",
            "head-dim",
            "layout-transposes",
        )
        return pytorch_lines(mode.operators[0], finding.fix or {}, {}) if is_pytorch else ""

    def to_dict(self) -> dict[str, Any]:
        return {
            "recognised": self.recognised, "status": self.status, "source": None, "verdict": self.verdict,
            "evidence": "name" if self.kernels else None, "correct": None, "error": None,
            "reason": self.message and self.message.name, "gpu_us": self.gpu_us,
            "kernels": [kernel._asdict() for kernel in self.kernels],
            "findings": [
                {"id": f.id, "fix": f.fix, "detail": f.detail, "line": self.line_for(f),
                 "lesson": lesson_numbered(f.lesson).notebook}
                for f in self.findings
            ],
            "suspects": list(self.message.suspects) if self.message else [],
        }  # fmt: skip

    def __repr__(self) -> str:
        if not self.recognised:
            return "Explanation: not recognised"
        parts = [
            self.message and self.message.name,
            self.kernels and f"{len(self.kernels)} kernel(s), {self.verdict}",
            f"findings: {', '.join(finding.id for finding in self.findings) or 'none'}",
        ]
        return f"Explanation: {'; '.join(str(part) for part in parts if part)}"

    def _ipython_display_(self) -> None:
        from tcwork.ui.explanation_view import show_explanation

        show_explanation(self)


def explain(text: str | BaseException) -> Explanation:
    if isinstance(text, BaseException):
        text = f"{type(text).__name__}: {text}"
    if not isinstance(text, str):
        raise BadInput(f"Give the text to explain, or an exception; got a {type(text).__name__}.")
    if len(text) > LONGEST_TEXT:
        raise BadInput(f"The text has over {LONGEST_TEXT:,} characters. Give the part around the error.")
    text = _COLOUR_CODES.sub("", text).replace("\ufeff", "").replace("\xa0", " ").replace("\u202f", " ")
    kernels = tuple(NamedKernel(name, verdict_by_name(name), gpu_us) for name, gpu_us in kernel_lines(text))
    said = diagnose_text(text)
    errors = [finding.id for finding in said if finding.id not in _MERE_WARNINGS]
    message = None if errors else status_in(text)
    findings = {finding.id: finding for finding in (*said, *_from_names(kernels))}
    status: Outcome = "refused" if errors or message else "ran" if kernels or said else "not-recorded"
    return Explanation(kernels, tuple(findings.values()), message, "crashed" if "wmma-alignment" in errors else status)


def _from_names(kernels: Sequence[NamedKernel]) -> list[Finding]:
    """The costliest first, where the text gives times."""
    names = dict.fromkeys(kernel.name for kernel in sorted(kernels, key=lambda kernel: -(kernel.gpu_us or 0)))
    device = likeliest_device(names)
    uses_tf32 = any(input_type(name) == "tf32" and operator_of(name) == "matmul" for name in names)
    findings: list[Finding] = []
    for name in names:
        if (operator := operator_of(name)) and "gemv" not in name:
            facts = facts_from_names([name]) | ({"tf32": uses_tf32} if operator == "matmul" else {})
            findings += diagnose(Observation(operator, facts, "ran", verdict_by_name(name), None, (name,), "", device))
    return [finding for finding in findings if not finding.expected]
