"""What we say about settings that have no effect given the others, so that no result is credited to them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from tcwork.model.errors import BadInput
from tcwork.model.experiment import Experiment

_MOST_WAYS = 3


def note(experiment: Experiment, names: Sequence[str]) -> str:
    opening = f"With these settings, `{', '.join(names)}` {'has' if len(names) == 1 else 'have'} no effect."
    return " ".join([opening, *remedies(experiment, names)])


def note_for_runs(experiments: Sequence[Experiment]) -> str | None:
    """A setting that matters in any of the runs may be carried along in the others."""
    active = {(each.kind, name) for each in experiments for name in each.active_fields()}
    for experiment in experiments:
        if names := [name for name in experiment.ignored_fields() if (experiment.kind, name) not in active]:
            return note(experiment, names)
    return None


def remedies(experiment: Experiment, names: Sequence[str]) -> list[str]:
    """A sentence for each field that one more setting would bring into effect."""
    ways = {name: _ways(experiment, name)[:_MOST_WAYS] for name in names}
    return [f"To use `{name}`, set {' or '.join(found)}." for name, found in ways.items() if found]


def _ways(experiment: Experiment, name: str) -> list[str]:
    found = []
    for other, spec in experiment.specs().items():
        for option in spec.options:
            with suppress(BadInput):
                if name in experiment.replace(**{other: option}).active_fields():
                    found.append(f"`{other}={option}`")
    return found
