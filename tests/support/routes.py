"""Ways through a playground's controls, each of which ends with one control changing what is shown."""

import html
import itertools
import re
from contextlib import suppress

import pytest

import tcwork as tc
from tcwork.kinds import KINDS
from tcwork.sources.choice import replay_source
from tcwork.sources.nearby import size_steps
from tcwork.ui.results import summary


def fields_to_choose(kind):
    """By name. One recorded size leaves nothing to choose."""
    return {name: spec for name, spec in KINDS[kind].experiment.specs().items() if len(spec.steps) != 1}


def summary_of(experiment):
    return " ".join(html.unescape(re.sub("<[^>]+>", "", summary(tc.run(experiment)).html)).split())


def moves_from(experiment, name):
    """Where this control leads, among the values that it offers."""
    spec = experiment.specs()[name]
    sizes = size_steps(replay_source().recording, experiment)
    for value in spec.options or sizes.get(name, (False, True)):
        if value != getattr(experiment, name):
            with suppress(tc.BadInput):
                yield experiment.replace(**{name: value})


def one_menu_further(routes):
    for preset, before, moves in routes:
        for menu in before.active_fields():
            if before.specs()[menu].options:
                for after in moves_from(before, menu):
                    yield preset, after, [*moves, (menu, after)]


def route_through(kind, name):
    """A preset, and the fewest moves from it that end with this control changing what is shown."""
    routes = [(preset, preset.experiment, []) for preset in KINDS[kind].presets]
    for _ in range(3):  # a hidden control may take two menus to appear
        routes, to_extend = itertools.tee(routes)
        for preset, before, moves in routes:
            for after in moves_from(before, name) if name in before.active_fields() else ():
                if summary_of(after) != summary_of(before):
                    return preset, [*moves, (name, after)]
        routes = one_menu_further(to_extend)
    pytest.fail(f"Nothing in the {kind} playground shows an effect of {name}")
