"""From an observation to findings."""

from tcwork.diagnosis import modes
from tcwork.diagnosis.failure_mode import CATALOGUE, Finding
from tcwork.diagnosis.observation import Observation
from tcwork.measurement import Device

__all__ = ["CATALOGUE", "Finding", "Observation", "diagnose", "diagnose_text", "modes"]

_WORST_FIRST = ("wrong", "refused", "inexact", "slow")


def diagnose(observation: Observation) -> tuple[Finding, ...]:
    return _worst_first([finding for mode in CATALOGUE if (finding := mode.find(observation))])


def diagnose_text(text: str, device: Device | None = None) -> tuple[Finding, ...]:
    """The failure modes that an error message names by itself."""
    # Terminals and mail wrap messages. No sign is in a very long word, and patterns would crawl through it.
    one_line = " ".join(word[-200:] for word in text.split())
    return _worst_first([finding for mode in CATALOGUE if (finding := mode.find_in(one_line, device))])


def _worst_first(findings: list[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: (_WORST_FIRST.index(finding.harm), finding.is_limit)))
