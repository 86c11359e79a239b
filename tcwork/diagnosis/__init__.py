"""From an observation to findings."""

from tcwork.diagnosis import modes
from tcwork.diagnosis.failure_mode import CATALOGUE, Finding
from tcwork.diagnosis.observation import Observation

__all__ = ["CATALOGUE", "Finding", "Observation", "diagnose", "modes"]

_WORST_FIRST = ("wrong", "refused", "inexact", "slow")


def diagnose(observation: Observation) -> tuple[Finding, ...]:
    findings = [finding for mode in CATALOGUE if (finding := mode.find(observation))]
    return tuple(sorted(findings, key=lambda finding: (_WORST_FIRST.index(finding.harm), finding.is_limit)))
