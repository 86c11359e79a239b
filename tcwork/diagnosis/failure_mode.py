"""The form of a catalogue entry, and of what its rule reports. Backticks in any text mark code."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from tcwork.diagnosis.observation import MissingFact, Observation
from tcwork.experiments import Experiment
from tcwork.experiments.fields import Value
from tcwork.measurement import Device

Harm = Literal["wrong", "refused", "inexact", "slow"]
ANY_OPERATOR = "any"
_MEASURED_ARCH = "sm_90"


@dataclass(frozen=True)
class Change:
    """A candidate fix. It counts only once it has been run."""

    fields: dict[str, Value]
    cost: str = ""  # what the user pays for it, if anything


def change(cost: str = "", /, **fields: Value) -> Change:
    return Change(fields, cost)


def padding(multiple: int) -> Change:
    return change("Copying into the padded buffers is in the time.", pad_to=multiple)


@dataclass(frozen=True)
class Sign:
    """Words of a library that name the fault by themselves."""

    pattern: str
    detail: str
    changes: tuple[Change, ...]


def sign(pattern: str, detail: str, *changes: Change) -> Sign:
    return Sign(pattern, detail, changes)


@dataclass(frozen=True)
class Finding:
    id: str
    title: str
    harm: Harm
    detail: str  # about this operation
    cause: str  # about the whole kind
    holds_on: str
    changes: tuple[Change, ...]  # best first
    expected: bool  # from the rules alone: nothing ran, or the run does not say on which cores
    is_limit: bool = False
    lesson: str = ""  # its number

    @property
    def fix(self) -> dict[str, Value] | None:
        return dict(self.changes[0].fields) if self.changes else None


Report = tuple[str, list[Change]] | None  # a rule's answer: the detail and the candidate fixes
Rule = Callable[[Observation], Report]


@dataclass(frozen=True)
class FailureMode:
    id: str
    operators: tuple[str, ...]
    harm: Harm
    title: str
    cause: str
    holds_on: str
    reproducer: Experiment | None  # None where the fault is in the machine
    rule: Rule
    is_limit: bool = False  # no mistake: its changes are trades, and are never added to the fix of a mistake
    lesson: str = ""
    signs: tuple[Sign, ...] = ()

    def find_in(self, text: str, device: Device | None = None) -> Finding | None:
        """From an error message alone."""
        found = next((sign for sign in self.signs if re.search(sign.pattern, text, re.IGNORECASE)), None)
        return self._finding(found.detail, found.changes, False, device) if found else None

    def find(self, observation: Observation) -> Finding | None:
        if not {observation.operator, ANY_OPERATOR} & set(self.operators):
            return None
        try:
            report = self.rule(observation)
        except MissingFact:
            return None
        if report is None:
            return None
        detail, changes = report
        is_unproven = self.harm == "slow" and observation.status == "ran" and observation.verdict == "unknown"
        return self._finding(detail, changes, not observation.has_run or is_unproven, observation.known_device)

    def _finding(self, detail: str, changes: Sequence[Change], expected: bool, device: Device | None) -> Finding:
        scope = self.holds_on
        if device and device.arch != _MEASURED_ARCH and "H100" in scope:
            scope += f" For the {device.name}, this advice rests on documentation until a run confirms it."
        return Finding(
            self.id,
            self.title,
            self.harm,
            detail,
            self.cause,
            scope,
            tuple(changes),
            expected,
            self.is_limit,
            self.lesson,
        )


CATALOGUE: list[FailureMode] = []


def failure_mode(
    id: str, *operators: str, harm: Harm, title: str, cause: str, holds_on: str, reproducer: Experiment | None,
    is_limit: bool = False, lesson: str = "", signs: Sequence[Sign] = (),
) -> Callable[[Rule], Rule]:  # fmt: skip
    """Enters the decorated rule in the catalogue."""

    def enter(rule: Rule) -> Rule:
        mode = FailureMode(id, operators, harm, title, cause, holds_on, reproducer, rule, is_limit, lesson, (*signs,))
        CATALOGUE.append(mode)
        return rule

    return enter
