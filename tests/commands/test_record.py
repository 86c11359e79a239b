"""`tcwork record`, with a stand-in for the GPU."""

import dataclasses
import gzip
import json
import shutil
from operator import attrgetter
from types import SimpleNamespace

import ipywidgets
import pytest

import tcwork as tc
from tcwork.commands import cli
from tcwork.commands import record as recording_command
from tcwork.commands.record import core_experiments, offered_shapes, record_workbook
from tcwork.course import examples, network
from tcwork.course.rehearsal import run_cells
from tcwork.kinds import KINDS, own_code_of
from tcwork.kinds.conv.experiment import INT8
from tcwork.kinds.graph_matmul.experiment import THIN_K
from tcwork.kinds.plan import grid, main_menus
from tcwork.model.code_hash import Code
from tcwork.model.measurement import Measurement, Stage
from tcwork.results.fix import candidates
from tcwork.sources import bulk
from tcwork.sources.choice import imposed, replay_source, source_named
from tcwork.sources.recording import SHIPPED, Recording, Replay
from tcwork.sources.worker.client import Worker
from tcwork.ui.widgets.controls import Controls
from tests.support.fake_worker import as_if_timed_today


def record(source, folder, experiments, notebooks=()):
    """Makes a quick recording of a workbook that has only these experiments and notebooks, and no traces."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recording_command, "quick_experiments", lambda: experiments)
        patch.setattr(recording_command, "lesson_notebooks", lambda: notebooks)
        patch.setattr(recording_command, "lesson_steps", list)
        return record_workbook(source, folder, is_quick=True)


def test_the_shipped_recording_holds_the_core_and_every_fix_and_nothing_stale(recorded):
    assert [result for result in recorded if result.measurement.code_has_changed or not result.source] == []
    held = {result.experiment.key for result in recorded}
    fixes = [
        fixed for r in recorded for finding in r.findings for fixed, _ in candidates(r.experiment, finding.changes)
    ]
    assert [experiment for experiment in core_experiments() + fixes if experiment.key not in held] == []


@pytest.mark.parametrize(
    ("kind", "menus"),
    [
        ("conv", {"layout": ("NCHW", "NHWC"), "dtype": ("fp32", "fp16")}),
        ("matmul", {"dtype": ("fp32", "fp16", "bf16")}),
        ("attention", {"dtype": ("fp16", "bf16")}),
    ],
)
def test_every_real_layer_is_recorded_in_its_usual_forms(kind, menus):
    forms = [form for layer in KINDS[kind].real_layers.values() for form in grid(layer, menus)]
    assert len(forms) >= 14
    assert [form for form in forms if not tc.run(form).correct] == []


def test_the_main_menus_are_planned_and_recorded_at_each_real_layer_and_each_offered_size():
    recording = replay_source().recording
    shapes = [(kind, shape) for kind in KINDS.values() for shape in offered_shapes(recording, kind)]
    planned = {form.key: form for kind, shape in shapes for form in main_menus(kind, shape)}
    vocabulary = KINDS["matmul"].real_layers["GPT-2 vocabulary, 512 tokens"]
    assert vocabulary.replace(dtype="fp32", autocast="bf16").key in planned
    for channels in tc.Conv.specs()["c"].steps:
        assert tc.Conv(c=channels, layout="NCHW", dtype="fp32", math="FMA_MATH").key in planned

    assert [each for each in planned.values() if not recording.get(each)] == []


@pytest.mark.parametrize(
    ("kind", "size"), [("matmul", "m"), ("conv", "n"), ("attention", "batch"), ("attention", "seq")]
)
def test_a_real_layer_is_recorded_at_each_size_that_its_playground_offers(kind, size):
    kind, recording = KINDS[kind], replay_source().recording
    layers = {title: layer for title, layer in kind.real_layers.items() if not title.startswith("Square")}
    assert [experiment for experiment in kind.around_layers() if not recording.get(experiment)] == []
    controls = Controls(kind.presets[0].experiment, recording, lambda **_: None, ipywidgets.HTML())
    for title, layer in layers.items():
        controls.layer.value = title
        offered = controls.fields[size].options
        assert len(offered) >= 5
        assert {*offered} >= {*layer.specs()[size].steps}
        assert [value for value in offered if not recording.get(layer.replace(**{size: value}))] == []


def test_the_shipped_recordings_leave_room_for_more_gpus():
    assert sum(path.stat().st_size for path in SHIPPED.parent.rglob("*") if path.is_file()) < 15_000_000


def test_a_quick_recording_leaves_out_what_did_not_fit_and_takes_it_next_time(fake_live, tmp_path, monkeypatch, capsys):
    full = Measurement("refused", fake_live.worker.device(), stage=Stage.MEMORY_CHECK, reason="It needs 9 GiB.")
    real, command = fake_live.worker.measure, ["record", "--quick", "--out", str(tmp_path)]
    monkeypatch.setattr("tcwork.sources.choice.live_source", lambda: fake_live)
    monkeypatch.setattr(recording_command, "lesson_notebooks", list)
    monkeypatch.setattr(recording_command, "quick_experiments", lambda: [INT8, tc.Conv()])

    monkeypatch.setattr(fake_live.worker, "measure", lambda asked: full if asked == INT8 else real(asked))
    assert cli.main(command) == 0
    assert "Left out Conv(dtype='int8'). It needs 9 GiB." in capsys.readouterr().out
    assert list(Recording.load(tmp_path / SHIPPED.name).experiments()) == [tc.Conv()]

    monkeypatch.setattr(fake_live.worker, "measure", real)
    assert cli.main(command) == 0
    assert "holds 2 results" in capsys.readouterr().out


def test_an_entry_of_an_earlier_kernel_is_recorded_again(fake_live, tmp_path):
    path = record(fake_live, tmp_path, [tc.Wmma()]).recording.path
    path.write_text(path.read_text().replace(Code(cuda=own_code_of(tc.Wmma()).source).hash, "older"))
    assert Recording.load(path).get(tc.Wmma()).code_has_changed
    assert not record(fake_live, tmp_path, [tc.Wmma()]).recording.get(tc.Wmma()).code_has_changed


def test_what_did_not_fit_is_tried_again_in_a_new_worker(fake_live, tmp_path, monkeypatch):
    full = Measurement("refused", fake_live.worker.device(), stage=Stage.MEMORY_CHECK, reason="It needs 2 GiB.")
    real, grown = fake_live.worker.measure, fake_live.worker._process
    monkeypatch.setattr(fake_live.worker, "measure", lambda e: full if fake_live.worker._process is grown else real(e))
    recorder = record(fake_live, tmp_path, [INT8])
    assert (recorder.left_out, list(recorder.recording.experiments())) == ({}, [INT8])


def test_the_h200s_quick_recording_is_found_by_name_and_agrees_with_the_h100s():
    recording = source_named("h200").recording
    ours = [tc.run(experiment, gpu="H200") for experiment in recording.experiments()]
    assert len(ours) > 900
    assert not any(result.measurement.code_has_changed for result in ours)
    assert {(result.source, result.device.name) for result in ours} == {("recorded", "NVIDIA H200")}
    outcome = attrgetter("status", "verdict", "correct")
    pairs = [(result, theirs) for result in ours if (theirs := tc.run(result.experiment)).source]
    assert len(pairs) == len(ours)
    assert {result.measurement.timing_method for pair in pairs for result in pair if result.gpu_us} == {"cold-l2"}
    assert [pair for pair in pairs if outcome(pair[0]) != outcome(pair[1])] == []


def test_record_adds_fixes_keeps_its_work_when_interrupted_and_resumes(fake_live, tmp_path, monkeypatch):
    plan, measured, real = [INT8.replace(math="FMA_MATH"), THIN_K], [], fake_live.worker.measure

    def measure_until_the_third(experiment):
        measured.append(experiment)
        if len(measured) == 3:
            raise KeyboardInterrupt
        return real(experiment)

    monkeypatch.setattr(fake_live.worker, "measure", measure_until_the_third)
    with pytest.raises(KeyboardInterrupt):
        record(fake_live, tmp_path, plan)
    assert len(Recording.load(tmp_path / SHIPPED.name)) == 2

    record(fake_live, tmp_path, plan)
    assert measured[3:] == [INT8, THIN_K.replace(engine="A"), THIN_K.replace(pad_to=8)]
    assert Recording.load(tmp_path / SHIPPED.name).get(INT8) == as_if_timed_today(tc.run(INT8).measurement)
    assert [path.name for path in tmp_path.iterdir()] == [SHIPPED.name]


@pytest.fixture
def tried(fake_live, monkeypatch):
    """What the workers that compile were asked, on a machine with CPUs for two of them."""
    asked, try_once = [], Worker.try_once
    monkeypatch.setattr(bulk, "_FEWEST_WORTH_STARTING", 2)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2})
    monkeypatch.setattr(Worker, "try_once", lambda self, each: asked.append((self, each)) or try_once(self, each))
    return asked


def test_other_workers_compile_first_and_only_what_runs_is_timed(fake_live, tmp_path, monkeypatch, tried):
    crashes, timed, measure = tc.Wmma(offset=1), {}, Worker.measure
    plan = [THIN_K, crashes, tc.Wmma(), INT8]
    monkeypatch.setattr(Worker, "measure", lambda self, each: timed.update({each: self}) or measure(self, each))
    recording = record(fake_live, tmp_path, plan).recording

    fixes = {THIN_K.replace(engine="A"), THIN_K.replace(pad_to=8)}
    assert {experiment for _, experiment in tried} == {THIN_K, crashes, tc.Wmma()} | fixes
    where_compiled = {experiment: worker for worker, experiment in tried if experiment in {*fixes, tc.Wmma()}}
    assert timed == {INT8: fake_live.worker} | where_compiled
    for experiment in (THIN_K, crashes, INT8, *fixes):
        assert recording.get(experiment) == as_if_timed_today(tc.run(experiment).measurement)
    workers = {worker for worker, _ in tried}
    assert fake_live.worker not in workers
    assert [worker._process for worker in workers] == [None, None]


def test_what_a_lesson_will_run_is_compiled_before_the_lesson(fake_live, tmp_path, tried):
    lesson = tmp_path / "lesson.ipynb"
    source = "import tcwork as tc; tc.compare(tc.Wmma(), tc.Matmul(), tc.Attention())"
    lesson.write_text(json.dumps({"cells": [{"cell_type": "code", "source": source}]}))
    assert len(record(fake_live, tmp_path, [], [lesson]).recording) == 3
    assert {experiment for _, experiment in tried} == {tc.Wmma(), tc.Attention()}


def test_a_lessons_cell_records_its_tuning_and_an_audit_its_replays(fake_live, tmp_path, monkeypatch):
    shipped = replay_source().recording
    monkeypatch.setattr(fake_live.worker, "probe", lambda probe, _: shipped.reading(probe))
    cell = f"%%live_or_recorded\n{examples.as_cell('neighbours', 'tune')}"
    recorder = recording_command.Recorder(Recording(shipped.device, shipped.date, tmp_path / "new.json"), fake_live)
    with imposed(recorder):
        run_cells(["%load_ext tcwork.course.examples", cell])
        network.audit()
    recorder.close()

    made = Recording.load(tmp_path / "new.json")
    assert made.reading(examples.TUNINGS) == shipped.reading(examples.TUNINGS)
    assert '"replay-' in made.path.read_text()
    with imposed(Replay(made)):
        from_the_new_file = network.audit().to_dict()
    assert from_the_new_file == network.audit().to_dict()


def test_each_step_reaches_the_profiling_process_and_a_trace_that_exists_is_kept(tmp_path):
    traces = shutil.copytree(SHIPPED.with_suffix(".traces"), tmp_path / "new.traces")
    before = {path: path.stat().st_mtime_ns for path in traces.iterdir()}
    recording_command._record_traces(tmp_path / "new.json")
    assert {path: path.stat().st_mtime_ns for path in traces.iterdir()} == before
    assert {path.name for path in before} == {step.trace().name for step in recording_command.lesson_steps()}


@pytest.mark.torch
def test_a_new_trace_keeps_only_what_an_audit_reads(tmp_path, monkeypatch):
    step = dataclasses.replace(examples.lesson_step("neighbours"), build=lambda: list)
    kept = json.loads(gzip.decompress(step.trace().read_bytes()))
    whole = kept | {"host": "mine", "traceEvents": [*kept["traceEvents"], {"cat": "python_function"}]}
    monkeypatch.setattr("tcwork.auditing.capture.live.capture", lambda _: SimpleNamespace(trace=json.dumps(whole)))
    step.record_trace(tmp_path / "new.json")
    (made,) = (tmp_path / "new.traces").iterdir()
    assert json.loads(gzip.decompress(made.read_bytes())) == kept


def test_a_gpu_with_little_free_memory_compiles_in_the_one_worker(fake_live, tmp_path, monkeypatch, tried):
    monkeypatch.setenv("FAKE_FREE_GIB", "7")
    fake_live.worker.close()
    assert len(record(fake_live, tmp_path, [THIN_K, tc.Wmma()]).recording) == 4
    assert tried == []


def test_what_does_not_fit_beside_the_other_workers_is_tried_alone(fake_live, tmp_path, monkeypatch, tried):
    full = Measurement("refused", fake_live.worker.device(), stage=Stage.ALLOCATION, reason="Out of memory.")
    monkeypatch.setattr(Worker, "try_once", lambda *_: full)
    recorder = record(fake_live, tmp_path, [THIN_K, tc.Wmma()])
    assert (recorder.left_out, len(recorder.recording)) == ({}, 4)


def test_a_timing_from_a_shared_gpu_keeps_its_warning_until_it_is_recorded_again(fake_live, tmp_path, monkeypatch):
    for setting in ("1", ""):
        monkeypatch.setenv("FAKE_SHARED", setting)
        fake_live.worker.close()
        record(fake_live, tmp_path, [INT8])
        assert Recording.load(tmp_path / SHIPPED.name).get(INT8).gpu_was_shared == bool(setting)


def test_record_leaves_a_file_from_other_versions_untouched(fake_live, tmp_path):
    device = dataclasses.replace(replay_source().recording.device, versions={"cuDNN": "9.0.0"})
    path = tmp_path / SHIPPED.name
    Recording(device, "2026-01-01", path).save()
    before = path.read_bytes()
    with pytest.raises(tc.BadInput, match=r"recorded with cuDNN 9\.0\.0"):
        record(fake_live, tmp_path, [INT8])
    assert path.read_bytes() == before
