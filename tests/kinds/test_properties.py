"""Seeded random settings, valid and not, through everything that needs no GPU."""

import json
import random

import pytest

import tcwork as tc
from tcwork.commands.cli import parse_experiment
from tcwork.kinds import KINDS, from_dict
from tcwork.results.fix import candidates
from tcwork.ui.results import result_report
from tests.support.random_runs import EXPERIMENT_TYPES, NONSENSE

SIZES = [1, 2, 3, 7, 8, 15, 16, 17, 32, 63, 64, 100, 128, 255, 256, 1000, 4096, 50257, 2**20, 2**31 - 1]


def random_experiments(kind, count):
    chance = random.Random(kind.kind)
    while count:
        names = chance.sample(list(kind.specs()), chance.randint(1, len(kind.specs())))
        try:
            experiment = kind(**{name: chance.choice(kind.specs()[name].every_option or SIZES) for name in names})
        except tc.BadInput:
            continue
        count -= 1
        yield experiment


@pytest.mark.parametrize("kind", EXPERIMENT_TYPES, ids=KINDS)
def test_an_experiment_survives_json_repr_and_careless_typing(kind):
    chance = random.Random(1)

    def typed(name, value):
        text = f"{value:{chance.choice(',_d')}}" if type(value) is int else str(value)
        case = chance.choice([str.lower, str.upper, str.title])
        return case(name + chance.choice(["=", " = ", "= "]) + text + chance.choice(["", ",", " "]))

    for experiment in random_experiments(kind, 200):
        assert from_dict(json.loads(json.dumps(experiment.to_dict()))).key == experiment.key
        assert eval(repr(experiment), vars(tc).copy()).key == experiment.key
        assert parse_experiment(kind.kind.upper(), [typed(*pair) for pair in experiment.fields().items()]) == experiment


@pytest.mark.parametrize("kind", EXPERIMENT_TYPES, ids=KINDS)
def test_any_experiment_gets_a_report_and_fixes_that_change_it(kind):
    for experiment in random_experiments(kind, 30):
        result = tc.run(experiment)
        assert result_report(result, result.fix()).startswith(kind.kind)
        assert result.code or result.status != "ran"
        assert result.source or (result.gpu_us is None and all(finding.expected for finding in result.findings))
        for finding in result.findings:
            assert experiment.key not in [fixed.key for fixed, _ in candidates(experiment, finding.changes)]


@pytest.mark.parametrize("kind", EXPERIMENT_TYPES, ids=KINDS)
def test_nonsense_in_any_field_is_named_with_what_is_allowed(kind):
    for name, spec in kind.specs().items():
        for value in NONSENSE:
            with pytest.raises(tc.BadInput) as raised:
                kind(**{name: value})
            assert str(raised.value).startswith(f"{name} must be {spec.allowed}; got {value!r}")
