import dataclasses
import json
import math
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import tcwork as tc
from tcwork.course import progress
from tcwork.kinds import from_dict, own_code_of
from tcwork.kinds.conv.experiment import INT8
from tcwork.kinds.graph_matmul.experiment import THIN_K
from tcwork.kinds.operators import Workload
from tcwork.model.code_hash import Code
from tcwork.model.measurement import OLDER_CODE, Kernel, Measurement
from tcwork.model.probe import Probe, ProbeResult
from tcwork.sources.choice import imposed, replay_source
from tcwork.sources.live import TimingOnly
from tcwork.sources.nearby import nearest, size_steps
from tcwork.sources.recording import _COLUMNS, SHIPPED, Recording, Replay

SOME = [INT8, THIN_K, tc.Wmma(), tc.Wmma(threads=16), tc.Wmma(offset=1)]
VERSION_1 = Path(__file__).parents[1] / "data" / "recording-v1.json"


@pytest.fixture
def small(tmp_path):
    shipped = replay_source().recording
    recording = Recording(shipped.device, shipped.date, tmp_path / "small.json")
    for experiment in SOME:
        recording.add(experiment, shipped.get(experiment))
    recording.save()
    return recording


def test_the_shipped_recording_is_small_and_names_no_folder():
    text = SHIPPED.read_text()
    assert len(text) < 15_000_000
    assert re.findall(r"/(?:tmp|home|root|opt|usr)/\S*", text) == []


def test_round_trip_with_a_line_for_each_entry(small):
    loaded = Recording.load(small.path)
    assert [loaded.get(experiment) for experiment in SOME] == [tc.run(experiment).measurement for experiment in SOME]
    names = [line.split('"')[1] for line in small.path.read_text().splitlines() if '":["ran"' in line]
    assert {"conv dtype=int8", "wmma"} <= set(names)
    assert len(json.loads(small.path.read_text())["entries"]) == len(SOME)


def test_another_gpus_recording_stands_beside_ours(small, shown):
    small.device = dataclasses.replace(small.device, name="<i>Other</i>")
    small.save()
    both = tc.compare({"held": INT8, "absent": tc.Conv()}, beside=str(small.path))
    ours = replay_source().device().name
    assert [(row["gpu"], row["status"]) for row in both.rows] == [
        (ours, "ran"),
        ("<i>Other</i>", "ran"),
        (ours, "ran"),
        ("<i>Other</i>", "not-recorded"),
    ]
    both._ipython_display_()
    page = shown.html
    assert "held · &lt;i&gt;Other" in page
    assert "Recorded on &lt;i&gt;Other" in page
    assert f"Recorded on {ours}" in page


def test_two_recordings_of_one_gpu_are_told_apart_and_a_bad_path_is_named(small):
    assert tc.compare(INT8, beside=small.path).rows[1]["gpu"].endswith("(small.json)")
    for path, message in [(small.path.with_name("none.json"), "none.json cannot be read"), (3, "beside must be")]:
        with pytest.raises(tc.BadInput, match=message):
            tc.compare(INT8, beside=path)


def test_a_version_1_file_still_opens(monkeypatch):
    monkeypatch.setenv("TCWORK_RECORDING", str(VERSION_1))
    assert repr(tc.run(INT8)) == "Conv(dtype='int8'): ran, tensor-cores; findings: none"
    assert tc.run(THIN_K).measurement.attempts[0].stage == "engine configuration"
    assert tc.run(tc.Conv()).status == "not-recorded"


def test_a_version_1_file_is_saved_as_version_3_and_loses_nothing(tmp_path):
    old, new = Recording.load(VERSION_1), Recording.load(VERSION_1)
    new.path = tmp_path / "new.json"
    new.add(tc.Conv(), replay_source().recording.get(tc.Conv()))
    new.save()
    new, stored = Recording.load(new.path), json.loads(VERSION_1.read_text())["entries"]

    assert json.loads(new.path.read_text())["version"] == 3
    assert (new.device, new.date, len(new)) == (old.device, old.date, len(stored) + 1)
    assert new.get(tc.Conv()).kernels == tc.run(tc.Conv()).measurement.kernels
    for entry in stored:
        measurement = new.get(from_dict(entry["experiment"]))
        assert measurement == old.get(from_dict(entry["experiment"]))
        assert (measurement.status, measurement.gpu_us) == (entry["status"], entry.get("gpu_us"))


def test_to_dict_gives_every_attribute_and_from_dict_reads_it_back():
    measurement = tc.run(THIN_K).measurement
    assert list(measurement.to_dict()) == [field.name for field in dataclasses.fields(Measurement)]
    assert Measurement.from_dict(json.loads(json.dumps(measurement.to_dict()))) == measurement


def test_the_format_has_a_column_for_all_that_is_measured():
    measured = {field.name for field in dataclasses.fields(Measurement)} - {"device", "code_has_changed"}
    assert measured == set(_COLUMNS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_opens(small, encoding):
    small.path.write_bytes(small.path.read_text().replace("\n", "\r\n").encode(encoding))
    assert Recording.load(small.path).get(INT8) == small.get(INT8)


def test_an_entry_from_another_version_of_our_kernel_is_labelled(small):
    small.path.write_text(small.path.read_text().replace(Code(cuda=own_code_of(tc.Wmma()).source).hash, "older"))
    with imposed(Replay(Recording.load(small.path))):
        older, unchanged = tc.run(tc.Wmma()), tc.run(INT8)
    assert (older.gpu_us, older.warnings, unchanged.warnings) == (tc.run(tc.Wmma()).gpu_us, (OLDER_CODE,), ())


def test_probes_and_replays_are_saved_and_found_again(small):
    probe, workload = Probe("answer", "readings = {'x': 1}"), Workload.of("conv", window=(3, 3))
    reading = ProbeResult(small.device, {"x": 1}, gpu_was_shared=True)
    timed = Measurement("ran", small.device, (Kernel("conv", 2.5, 2),), 2.5)
    small.add_reading(probe, reading)
    small.add_replay(workload, timed)
    small.save()
    loaded = Recording.load(small.path)
    assert loaded.reading(Probe("answer", "readings = {'x': 1}  # of x")) == reading
    older = Replay(loaded).probe(Probe("answer", "readings = {'x': 2}"))
    assert (older.values, older.warnings[-1]) == ({"x": 1}, OLDER_CODE)
    assert (loaded.replay(workload), loaded.replay(workload.changed({"window": (1, 1)}))) == (timed, None)


def test_a_disturbed_timing_is_taken_again_and_a_clean_one_is_kept():
    def timer():
        device = replay_source().device()
        timings = (Measurement("ran", device, gpu_us=time, gpu_was_shared=time == 9) for time in (9, 2, 3))
        return TimingOnly(SimpleNamespace(measure=lambda _: next(timings), replay=lambda _: next(timings)))

    runs, replays = timer(), timer()
    assert [next(runs.stages(INT8)).gpu_us for _ in range(3)] == [9, 2, 2]
    assert [replays.replay(Workload.of("conv")).gpu_us for _ in range(3)] == [9, 2, 2]


def test_saving_changes_no_byte_of_a_recording_but_its_version(tmp_path):
    recording = Recording.load(SHIPPED)
    recording.path = tmp_path / "again.json"
    recording.save()
    assert recording.path.read_bytes().partition(b'"date"')[2] == SHIPPED.read_bytes().partition(b'"date"')[2]


def with_value(text, column, value):
    data = json.loads(text)
    data["entries"]["conv dtype=int8"][_COLUMNS.index(column)] = value
    return json.dumps(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:500], "damaged"),
        (lambda text: text.replace('["ran",', '["fine",'), "damaged at Conv"),
        (lambda text: with_value(text, "gpu_us", math.nan), "not valid JSON"),
        (lambda text: with_value(text, "gpu_us", None), "damaged at Conv"),
        (lambda text: with_value(text, "error", "x"), r"got `str` - at `\$.error`"),
        (lambda text: text.replace('"capability":[9,0]', '"capability":"9.0"'), r"damaged.*device\.capability"),
        (lambda text: re.sub(r'"versions":{.*?}', '"versions":null', text), r"damaged.*device\.versions"),
        (lambda text: "[1, 2]", "not a tcwork recording"),
        (lambda text: text.replace('"version":3', '"version":4'), "format version 4"),
        (lambda text: text.replace('"entries"', '"other"'), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"shared": {}}), "damaged at Conv"),
    ],
)
def test_a_bad_file_gets_a_clear_message(small, damage, message):
    small.path.write_text(damage(small.path.read_text()))
    with pytest.raises(tc.BadInput, match=message):
        Recording.load(small.path).get(INT8)


def test_a_choice_that_was_not_recorded_invents_nothing():
    result = tc.run(INT8.replace(c=133))
    assert (result.status, result.source, result.verdict, result.gpu_us, result.kernels) == (
        "not-recorded",
        None,
        "unknown",
        None,
        (),
    )
    assert [(finding.id, finding.expected) for finding in result.findings] == [("channel-multiple", True)]
    assert "no fix was measured" in repr(tc.run(INT8.replace(c=77)).fix())
    assert result.nearest[0] == INT8.replace(c=130)
    assert {tc.run(other).source for other in result.nearest} == {"recorded"}


@pytest.mark.parametrize("unknown", ["sparse=True", "dtype=fp4"])
def test_a_later_tcworks_entries_do_not_spoil_the_others(small, unknown):
    small.path.write_text(small.path.read_text().replace("threads=16", unknown))
    assert list(nearest(Recording.load(small.path), tc.Wmma(m=17))) == [tc.Wmma(), tc.Wmma(offset=1)]


def test_size_steps_lead_to_recorded_results():
    for name, values in size_steps(replay_source().recording, INT8).items():
        assert len(values) > 1
        assert {tc.run(INT8.replace(**{name: value})).source for value in values} == {"recorded"}


@pytest.mark.parametrize("save", ["recording.save()", "progress.note_solved('another', 'Python')"])
def test_a_kill_in_mid_write_leaves_both_kinds_of_file_whole(small, tmp_path, save):
    progress.note_solved("first-fix", "Python")
    before = {path: path.read_bytes() for path in tmp_path.glob("*.json")}
    program = f"""
import pathlib, resource, signal
from tcwork.course import progress
from tcwork.sources.recording import Recording
recording = Recording.load(pathlib.Path({str(small.path)!r}))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))  # the system kills it at the 51st byte
{save}
"""
    assert subprocess.call([sys.executable, "-B", "-c", program]) == -signal.SIGXFSZ
    assert (len(before), {path: path.read_bytes() for path in before}) == (2, before)
