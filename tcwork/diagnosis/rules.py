"""Rules, which find failure modes in an observation; and the entries that declare them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

from tcwork.diagnosis.advice import Advice
from tcwork.diagnosis.failure_mode import CATALOGUE, Change, FailureMode, Finding, Harm
from tcwork.diagnosis.observation import MissingFact, Observation
from tcwork.model.experiment import Experiment
from tcwork.model.measurement import Device

Seen = TypeVar("Seen", bound=Observation)
Other = TypeVar("Other", bound=Observation)
_FITTED = "This rule was found on {0.measured_on} with cuDNN {0.fitted_to_cudnn}, and may not hold here."
_WORST_FIRST = ("wrong", "refused", "inexact", "slow")


class Answer(NamedTuple):
    """What a rule finds, as the fields of a `Finding`. Most rules give only the first two, as a plain pair."""

    detail: str
    changes: list[Change]
    kernels: tuple[str, ...] | None = None
    is_suspected: bool = False
    fallback_line: str = ""
    harm: Harm | None = None  # where this case differs from its failure mode's


Diagnosis = tuple[str, list[Change]] | Answer | None


@dataclass(frozen=True)
class Rule(Generic[Seen]):
    mode: FailureMode
    reads: type[Seen]
    test: Callable[[Seen], Diagnosis]

    def apply(self, seen: Seen) -> Diagnosis:
        """What the rule finds; None too if it reads a fact that is unknown."""
        try:
            return self.test(seen)
        except MissingFact:
            return None

    def documented(self, reads: type[Other], **traits: Any) -> Callable[[Callable[[Other], Diagnosis]], Rule[Other]]:
        """Like `also`, for a rule that rests on documentation or a report, and not on this mode's measurements."""
        return self.also(reads, measured_on=None, fitted_to_cudnn=None, may_refuse=False, **traits)

    def also(self, reads: type[Other], **traits: Any) -> Callable[[Callable[[Other], Diagnosis]], Rule[Other]]:
        """Enters the decorated function as another rule for the same failure mode, with any traits that differ."""
        return partial(_enter, replace(self.mode, **traits) if traits else self.mode, reads)


RULES: list[Rule[Any]] = []


def failure_mode(id: str, reads: type[Seen], **traits: Any) -> Callable[[Callable[[Seen], Diagnosis]], Rule[Seen]]:
    """Enters a `FailureMode` with these traits in the catalogue, and the decorated function as its rule."""
    return partial(_enter, declare(id, **traits), reads)


def declare(id: str, **traits: Any) -> FailureMode:
    """Enters a failure mode without a rule, for one that only messages show."""
    if id in CATALOGUE:
        raise ValueError(f"The failure mode {id} is declared twice.")
    CATALOGUE[id] = FailureMode(id=id, **traits)
    return CATALOGUE[id]


def _enter(mode: FailureMode, reads: type[Seen], test: Callable[[Seen], Diagnosis]) -> Rule[Seen]:
    rule = Rule(mode, reads, test)
    RULES.append(rule)
    return rule


def diagnose(seen: Observation, *, own_rules_only: bool = False) -> tuple[Finding, ...]:
    """Applies the rules, and gives the worst finding first. `own_rules_only` leaves out those about the machine.

    For an experiment, each advised change is one that the same rules accept on the same GPU.
    """
    findings = _apply_rules(seen, own_rules_only)
    if seen.experiment is None or not any(finding.changes for finding in findings):
        return findings

    @cache
    def expect(experiment: Experiment) -> tuple[Finding, ...]:
        return _apply_rules(seen.without_a_run(experiment, seen.device))

    advice = Advice(seen.experiment, findings, expect, seen.status)
    return tuple(replace(finding, changes=advice.for_finding(finding)) for finding in findings)


def notes_on(seen: Observation, findings: Iterable[Finding]) -> tuple[str, ...]:
    """What is documented for an experiment that did not run, and is no mistake. A refusal makes all that moot."""
    if seen.has_run or any(finding.harm == "refused" for finding in findings):
        return ()
    return (*seen.possible_refusals(), *seen.irregularities(), *seen.notes())


def _apply_rules(seen: Observation, own_rules_only: bool = False) -> tuple[Finding, ...]:
    findings = []
    for rule in _rules_for(type(seen)):
        if (own_rules_only and rule.reads is not type(seen)) or not (diagnosis := rule.apply(seen)):
            continue
        answer = Answer(*diagnosis)
        answer = answer._replace(changes=_suited_to(seen, answer.changes))
        if seen.known_device and not rule.mode.holds_for(seen.known_device):
            answer = answer._replace(detail=f"{answer.detail} {_FITTED.format(rule.mode)}")
        is_unproven = rule.mode.harm in ("slow", "inexact") and seen.status == "ran" and seen.verdict == "unknown"
        findings.append(finding_for(rule.mode, answer, seen.known_device, not seen.has_run or is_unproven))
    return worst_first(findings)


def _rules_for(observation: type[Observation]) -> list[Rule[Any]]:
    """The rules about the machine, and then the observation's own: in its `mode_order`, or else as they are written."""
    places = {id: place for place, id in enumerate(observation.mode_order)}
    rules = (rule for rule in RULES if issubclass(observation, rule.reads))
    return sorted(rules, key=lambda rule: (rule.reads is not Observation, places.get(rule.mode.id, len(places))))


def _suited_to(seen: Observation, changes: list[Change]) -> list[Change]:
    """The changes, with the lines for training if the step trains, and without the lines for other libraries."""
    if seen.is_training:
        changes = [replace(each, line=each.training_line or each.line) for each in changes if each.training_line != ""]
    return [each if each.library == seen.library else replace(each, line="") for each in changes]


def finding_for(mode: FailureMode, answer: Answer, device: Device | None, expected: bool) -> Finding:
    holds_on = mode.holds_on
    if device and mode.measured_on not in (None, device.arch):
        holds_on += f" For the {device.name}, this advice is based on documentation until a run confirms it."
    return Finding(
        id=mode.id,
        title=mode.title,
        harm=answer.harm or mode.harm,
        detail=answer.detail,
        cause=mode.cause,
        holds_on=holds_on,
        changes=tuple(answer.changes),
        expected=expected,
        is_limit=mode.is_limit,
        lesson=mode.lesson,
        backfires=mode.backfires,
        kernels=answer.kernels,
        is_suspected=answer.is_suspected,
        fallback_line=answer.fallback_line,
        mode=mode,
    )


def worst_first(findings: list[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: _WORST_FIRST.index(finding.harm)))
