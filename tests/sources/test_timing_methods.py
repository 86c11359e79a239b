"""Recordings of the earlier timer: they open, say so, and are timed again by `tcwork record`."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

import tcwork as tc
from tcwork.commands.cli import main
from tcwork.commands.record import Recorder
from tcwork.course import predict
from tcwork.course.lessons.l00_start_here import STOPWATCH
from tcwork.kinds import from_dict
from tcwork.kinds.graph_matmul.experiment import THIN_K
from tcwork.kinds.operators import Workload
from tcwork.model.measurement import COLD_L2, LEFT_IN_L2, TWO_METHODS, WARM_L2, Kernel, Measurement
from tcwork.model.probe import Probe, ProbeResult
from tcwork.results.fix import ReplayedFix
from tcwork.sources.choice import imposed
from tcwork.sources.recording import SHIPPED, Recording, Replay
from tests.commands.test_record import record
from tests.support.fake_worker import as_if_timed_today
from tests.ui.test_playground import bar_labels

DATA = Path(__file__).parents[1] / "data"
SLOW, FIXED = tc.Conv(layout="NCHW"), tc.Conv()
RACE = Probe("ladder-1024x1024x1024", "readings = {}")


@pytest.fixture
def old(tmp_path):
    """A copy of a file that version 2's code wrote."""
    return Recording.load(Path(shutil.copy(DATA / "recording-v2.json", tmp_path / SHIPPED.name)))


@pytest.fixture
def mixed(old):
    old.add(SLOW, as_if_timed_today(old.get(SLOW)))
    old.save()
    with imposed(Replay(Recording.load(old.path))):
        yield old


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_file_opens_whole_and_names_its_method(version, monkeypatch, capsys):
    path = DATA / f"recording-v{version}.json"
    monkeypatch.setenv("TCWORK_RECORDING", str(path))
    results = [tc.run(experiment) for experiment in Recording.load(path).experiments()]
    assert len(results) == len(json.loads(path.read_text())["entries"])
    methods = {(result.status == "ran", result.to_dict()["timing_method"]) for result in results}
    assert methods == {(True, WARM_L2), (False, None)}
    assert tc.run(THIN_K).fix().warnings == ()
    main(["run", "conv", "dtype=int8" if version == 1 else "layout=NCHW"])
    assert f"Recorded on NVIDIA H100 80GB HBM3, with {LEFT_IN_L2}." in capsys.readouterr().out


def test_each_entry_probe_and_replay_keeps_its_own_method(mixed):
    new, workload = Probe("new", "readings = {}"), Workload.of("conv", window=(3, 3))
    mixed.add_reading(new, ProbeResult(mixed.device, {}, timing_method=COLD_L2))
    mixed.add_replay(workload, Measurement("ran", mixed.device, (Kernel("k", 1),), 1, timing_method=COLD_L2))
    mixed.save()
    assert json.loads(mixed.path.read_text())["version"] == 3  # which earlier releases refuse

    saved = Recording.load(mixed.path)
    held = [saved.get(SLOW), saved.reading(new), saved.replay(workload), saved.get(FIXED), saved.reading(RACE)]
    assert [each.timing_method for each in held] == [COLD_L2] * 3 + [WARM_L2] * 2
    assert LEFT_IN_L2 in " ".join(saved.reading(RACE).warnings)
    assert saved.reading(STOPWATCH).timing_method is None


@pytest.mark.parametrize(
    "show",
    [
        lambda: tc.run(SLOW),
        lambda: tc.run(SLOW).fix(),
        lambda: tc.compare(SLOW, FIXED),
        lambda: tc.compare(SLOW, beside=DATA / "recording-v2.json"),
        lambda: tc.sweep(SLOW, layout=["NCHW", "NHWC"]),
        lambda: tc.run(SLOW.replace(n=33, layout="NHWC", h=57)),
    ],
    ids=["result", "fix", "compare", "beside", "sweep", "nearest runs"],
)
def test_a_display_of_two_methods_warns(mixed, shown, show):
    show()._ipython_display_()
    assert "These times are not comparable" in shown.html


def test_one_method_needs_no_warning_and_todays_no_label(mixed, shown):
    tc.compare(SLOW, THIN_K)._ipython_display_()
    assert "L2" not in shown.html
    tc.compare(FIXED, tc.Matmul())._ipython_display_()
    assert (LEFT_IN_L2 in shown.html, "not comparable" in shown.html) == (True, False)


def test_plain_data_and_predictions_warn_too(mixed):
    assert tc.run(SLOW).fix().to_dict()["warnings"] == (TWO_METHODS,)
    assert [row["timing_method"] for row in tc.compare(SLOW, FIXED).rows] == [COLD_L2, WARM_L2]
    assert ReplayedFix(mixed.get(SLOW), mixed.get(FIXED), {}, (), (), "recorded").warnings == (TWO_METHODS,)
    question = predict.ratio("How much slower?", SLOW, FIXED)
    question.answer(question.choices[0])
    assert "not comparable" in question._marking.value


def test_a_playground_labels_an_earlier_run_of_the_other_method(mixed):
    panel = tc.playground(FIXED)
    panel.wait()
    panel.select(SLOW)
    panel.wait()
    assert [LEFT_IN_L2 in label for label in bar_labels(panel)] == [False, True]


def asked_of(worker, monkeypatch, *actions):
    asked = []
    for action in actions:
        real = getattr(worker, action)
        monkeypatch.setattr(worker, action, lambda e, action=action, real=real: asked.append((action, e)) or real(e))
    return asked


@pytest.mark.parametrize("counters", ["auto", "off"])
def test_record_takes_only_the_times_again_kind_by_kind_and_resumes(mixed, fake_live, monkeypatch, counters):
    monkeypatch.setenv("TCWORK_COUNTERS", counters)
    asked = asked_of(fake_live.worker, monkeypatch, "time_only", "measure", "count", "count_together")
    new = record(fake_live, mixed.path.parent, []).recording
    outdated = [each for each in mixed.experiments() if mixed.get(each).timing_method == WARM_L2]
    assert (len(outdated), set(asked)) == (5, {("time_only", each) for each in outdated})
    kinds = [experiment.kind for _, experiment in asked]
    assert kinds == sorted(kinds, key=kinds.index)

    def untimed(measurement):
        kernels = tuple(dataclasses.replace(kernel, gpu_us=0) for kernel in measurement.kernels)
        return dataclasses.replace(
            measurement, kernels=kernels, gpu_us=0, quartiles_us=None, timed_calls=0, timing_method=None
        )

    assert {new.get(each).timing_method for each in outdated} == {COLD_L2}
    assert [untimed(new.get(each)) for each in mixed.experiments()] == [
        untimed(mixed.get(each)) for each in mixed.experiments()
    ]
    record(fake_live, mixed.path.parent, [])
    assert len(asked) == 5


def test_an_entry_that_now_launches_other_kernels_is_checked_again(old, fake_live, monkeypatch):
    old.add(FIXED, dataclasses.replace(old.get(FIXED), kernels=(Kernel("another", 1.0),), error=0.5))
    old.save()
    asked = asked_of(fake_live.worker, monkeypatch, "measure")
    assert record(fake_live, old.path.parent, []).recording.get(FIXED).error < 0.5
    assert asked == [("measure", FIXED)]


def test_an_entry_that_this_version_rejects_is_left_as_it_is(old, fake_live):
    old.path.write_text(old.path.read_text().replace('"matmul":', '"matmul m=0":'))
    with pytest.raises(tc.BadInput):
        from_dict({"kind": "matmul", "m": 0})
    assert '"matmul m=0":["ran"' in record(fake_live, old.path.parent, []).recording.path.read_text()


def test_record_takes_an_older_probe_again_only_if_it_used_the_timer(old, fake_live, monkeypatch):
    old.add_reading(RACE, ProbeResult(old.device, {}, timing_method=WARM_L2))
    taken = []
    monkeypatch.setattr(fake_live, "probe", lambda probe, _: taken.append(probe) or ProbeResult(old.device, {}))
    for probe in (RACE, STOPWATCH):
        Recorder(old, fake_live).probe(probe)
    assert taken == [RACE]
