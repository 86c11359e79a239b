"""Whole scripts in child processes: the advice, the checks of the edited script, and the messages."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import tcwork as tc
from tcwork.commands.bench.scripts import FOLDER
from tcwork.commands.cli import main
from tcwork.tuning import Settings
from tcwork.tuning.report import Trial, Tuning
from tcwork.tuning.scripts import tuner
from tcwork.tuning.scripts.runs import Job, Runs, ScriptFailed, Span, Timing, running
from tcwork.tuning.scripts.sources import Position
from tests.support.script_runs import contents, cpu_machine, drop_privileges

# It takes four times as long without autocast, so any clock shows the gain.
TRAINS = """\
import sys, time
import torch
from .parts import train

class Net(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.001 if torch.is_autocast_enabled("cpu") else 0.02)
        return super().forward(x)

open(sys.argv[1], "w").close()
train(Net(64, 64).to(sys.argv[2]))
"""
PARTS = """\
import torch

def train(net):
    for x in torch.randn(14, 64, 64, device=net.weight.device):
        net.zero_grad()
        net(x).square().mean().backward()
        torch.save(net.state_dict(), "last.pt") if x[0, 0] > 2 else None
"""
MESSAGES = {
    "print('loading'); {}['key']": r"(?s)failed.*train.py\", line 1.*KeyError: 'key'.*loading",
    "import torch; torch.multiprocessing.spawn(print, nprocs=2)": "starts several ranks at `train.py:1`",
    "import torch; torch.multiprocessing.spawn(lambda rank: input())": "waits for input at `train.py:1`",
    "import socket; socket.socketpair()[0].send(b'POST /runs HTTP/1.1')": "about to send data",
    "x = 1": "ended without training or calling a model",
}


@pytest.mark.torch
def test_a_script_is_tuned_and_left_alone_and_its_diff_applies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    Path("net").mkdir()
    for name, text in {"net/train.py": TRAINS, "net/parts.py": PARTS, "log.txt": "old"}.items():
        Path(name).write_text(text)
    before, said = contents(tmp_path), []
    job = Job(tmp_path / "net/train.py", ["log.txt", "cpu"], machine=cpu_machine)
    tuning = tuner.tune_script(job, Settings(progress=said.append))
    assert contents(tmp_path) == before
    assert [(change.id, change.where) for change in tuning.changes] == [("autocast-bf16", "at parts.py:6")]
    assert any(doing.startswith("checking Autocast") for doing in said)
    assert json.loads(json.dumps(tuning.to_dict()))["after_us"] < tuning.before_us
    subprocess.run(["patch", "-s", "-p1", "--binary"], input=str(tuning).encode(), check=True)
    assert "bfloat16" in Path("net/parts.py").read_text()


@pytest.mark.torch
@pytest.mark.parametrize("source", MESSAGES)
def test_a_script_that_cannot_be_measured_gets_a_clear_message(tmp_path, source):
    (tmp_path / "train.py").write_text(source)
    with pytest.raises(tc.TcworkError, match=MESSAGES[source]):
        tuner.audit_script(Job(tmp_path / "train.py", []), lambda _: None)


def tuned(tmp_path, monkeypatch, edited_run, *changes, later="", dropped=(), first_us=1e4, repeats=True):
    """Tunes with made-up runs. `edited_run` gives the changes to the timing, for a text of the script."""
    (script := tmp_path / "train.py").write_text(
        f"loader = DataLoader(data)\nTrainer().fit(model, loader)\nfor x in y:\n  go()\n{later}"
    )
    loader = {"wait_us": 4e3, "wall_us": 1e4, "workers": 0, "cores": 16, "obstacle": ""}
    places = Position(str(script), 1, 25), [None], Position(str(script), 3, 0), Position(str(script), 2, 0)
    names = {"torch", "cudn", "fuse", *(id[:4] for id in (*changes, *dropped))}
    units = {str(script): script.read_text()}
    about_the_code = "lightning", "Trainer", units, names, Span(4, 4, [], {})
    timing = Timing(1e4, 0, "UPDATE", 1, 99, [1.0] * 9, loader, *places, *about_the_code)
    trials = [Trial(id, id, "", "", False, 3e3, 6e3 + n, statements=f"{id[:4]}()") for n, id in enumerate(changes)]
    idle = [Trial(id, id, "", "", False, statements=f"{id[:4]}()") for id in ("cudnn-benchmark", "fused-optimizer")]
    idle += [Trial(id, id, "", "", True, difference=0.001, statements=f"{id[:4]}()") for id in dropped]
    found = Tuning("H100", 6e3, trials, idle)

    def run(_, doing, task="time", edited=None, **others):
        if task == "search":
            return found
        if doing == "timing the script":
            return replace(timing, wall_us=first_us)
        if not (edited or repeats):
            raise ScriptFailed("The script ended with status 1.")
        return replace(timing, **edited_run(edited[str(script)])) if edited else timing

    monkeypatch.setattr(Runs, "run", run)
    return tuner.tune_script(Job(script, []), Settings())


def test_the_reported_time_is_that_of_the_script_with_all_kept_edits(tmp_path, monkeypatch):
    def edited_run(text):
        return {"wall_us": 1e4 - 4e3 * ("num_workers=4" in text) - 3e3 * ("bf16-mixed" in text and "tf32()" in text)}

    tuning = tuned(tmp_path, monkeypatch, edited_run, "tf32", "autocast-bf16")
    assert [(change.id, change.wall_us) for change in tuning.changes] == [
        ("data-loader", 6e3),
        ("tf32", None),
        ("autocast-bf16", 3e3),
    ]
    assert "3.33× faster" in str(tuning)
    assert "6.00 ms → 3.00 ms for both" in str(tuning)
    assert tuning.rejected[0].reason == "The script is no faster with it."
    assert len(tuning.figure.data[0].y) == 3


def test_a_first_run_on_a_busy_host_makes_no_edit_look_like_a_gain(tmp_path, monkeypatch):
    tuning = tuned(tmp_path, monkeypatch, lambda _: {}, "tf32", first_us=1.5e4)
    assert (tuning.before_us, tuning.changes) == (1e4, [])


def test_a_second_timing_that_fails_leaves_the_first(tmp_path, monkeypatch):
    tuning = tuned(tmp_path, monkeypatch, lambda _: {}, "tf32", first_us=1.5e4, repeats=False)
    assert (tuning.before_us, [change.id for change in tuning.changes]) == (1.5e4, ["tf32"])


def test_an_edit_that_breaks_the_script_or_its_loss_is_not_advised(tmp_path, monkeypatch):
    def edited_run(text):
        if "bf16-mixed" in text or "num_workers" in text:
            raise ScriptFailed("The script failed:\n  File train.py\nRuntimeError: BCELoss is unsafe\nUse logits.")
        return {"wall_us": 5e3, "losses": [2.0 if "tf32()" in text else 1.0] * 9}

    tuning = tuned(tmp_path, monkeypatch, edited_run, "tf32", "autocast-bf16")
    assert [change.line for change in tuning.changes] == ["auto()"]  # the lines, in place of the setting
    reasons = {trial.id: trial.reason for trial in tuning.rejected}
    assert reasons["data-loader"].endswith("BCELoss is unsafe")
    assert reasons["tf32"].endswith("its loss is 2 and not 1.")


def test_a_change_that_could_harm_later_code_is_shown_but_not_advised(tmp_path, monkeypatch):
    def edited_run(text):
        return {"wall_us": 5e3} if "cudn()" not in text else {}

    later = "class Test(IterableDataset): pass\nLBFGS(weights)"
    tuning = tuned(tmp_path, monkeypatch, edited_run, "autocast-bf16", later=later, dropped=["tf32"])
    reasons = {trial.id: trial.reason for trial in tuning.rejected}
    assert (tuning.changes, tuning.diff) == ([], "")
    assert "At `train.py:5`, there is an iterable data set" in reasons["data-loader"]
    assert "At `train.py:6`, L-BFGS" in reasons["autocast-bf16"] == reasons["tf32"]
    assert 'precision="bf16-mixed"' in str(tuning)


def test_tf32_is_checked_where_the_script_cannot_take_bf16(tmp_path, monkeypatch):
    def edited_run(text):
        if "bf16" in text or "auto()" in text:
            raise ScriptFailed('The script failed:\n  File "train.py", line 9, in f\n    y.numpy()\nTypeError: no bf16')
        return {"wall_us": 5e3} if "tf32()" in text else {}

    tuning = tuned(tmp_path, monkeypatch, edited_run, "autocast-bf16", dropped=["tf32"])
    assert [change.id for change in tuning.changes] == ["tf32"]
    assert "The edited script did not run: TypeError: no bf16, at `y.numpy()`" in [t.reason for t in tuning.rejected]


@pytest.mark.torch
def test_an_edited_scripts_error_quotes_the_edited_line(tmp_path):
    (script := tmp_path / "train.py").write_text("first = 1\nsecond = 2\n")
    with running(Job(script, []), lambda _: None) as runs, pytest.raises(ScriptFailed) as failure:
        runs.run("checking", edited={str(script): "pass\nfirst = {}['key']\n"})
    assert failure.value.cause == "KeyError: 'key', at `first = {}['key']`"


def test_of_two_changes_that_exclude_each_other_the_better_is_kept(tmp_path, monkeypatch):
    def edited_run(text):
        if "fuse()" in text and ("bf16-mixed" in text or "auto()" in text):
            raise ScriptFailed("RuntimeError: The current optimizer does not allow for gradient clipping")
        return {"wall_us": 9e3 if "fuse()" in text else 5e3 if "bf16-mixed" in text else 1e4}

    tuning = tuned(tmp_path, monkeypatch, edited_run, "fused-optimizer", "autocast-bf16")
    assert [change.line for change in tuning.changes] == ['precision="bf16-mixed"']


def test_a_change_that_spoils_the_loss_is_shown_with_its_gain_and_its_lines(tmp_path, monkeypatch):
    def edited_run(text):
        return {"wall_us": 5e3, "losses": [2.0] * 9} if "bf16" in text or "auto()" in text else {}

    report = str(tuned(tmp_path, monkeypatch, edited_run, "autocast-bf16"))
    assert "Rejected, although 2.00× faster" in report
    assert "# before train.py:2" in report


@pytest.mark.parametrize(("pauses", "kept"), [(2, ["cudnn-benchmark"]), (9, [])])
def test_cudnn_benchmark_is_advised_unless_new_shapes_keep_it_busy(tmp_path, monkeypatch, pauses, kept):
    def edited_run(text):
        return {"wall_us": 8e3, "paused": 0.5, "pauses": pauses} if "cudn()" in text else {}

    assert [change.id for change in tuned(tmp_path, monkeypatch, edited_run).changes] == kept


@pytest.mark.parametrize(("whole_us", "kept"), [(2e3, ["fused-optimizer", "cuda-graph"]), (5e3, ["graphed-model"])])
def test_a_graph_of_the_whole_step_takes_the_place_of_the_models_if_faster(tmp_path, monkeypatch, whole_us, kept):
    def edited_run(text):
        assert not ("grap()" in text and "@graphed" in text)
        return {"wall_us": whole_us if "@graphed" in text and "fuse()" in text else 5e3 if "grap()" in text else 1e4}

    tuning = tuned(tmp_path, monkeypatch, edited_run, "graphed-model")
    assert ([change.id for change in tuning.changes], tuning.after_us) == (kept, whole_us)
    assert sorted(each.id for each in (*tuning.changes, *tuning.rejected)) == [
        *("cuda-graph", "cudnn-benchmark", "data-loader", "fused-optimizer", "graphed-model")
    ]


def test_a_graph_that_was_never_captured_is_not_advised(tmp_path, monkeypatch):
    def edited_run(text):
        return {"wall_us": 2e3, "no_graph": "it waits for the GPU"} if "@graphed" in text else {}

    tuning = tuned(tmp_path, monkeypatch, edited_run, "graphed-model")
    assert not tuning.changes
    assert "A graph cannot hold the step: it waits for the GPU." in [trial.reason for trial in tuning.rejected]


@pytest.mark.parametrize(("loss", "is_kept"), [(65536.0, True), (float("nan"), False)])
def test_a_scaled_loss_must_be_finite(tmp_path, monkeypatch, loss, is_kept):
    def edited_run(text):
        return {"wall_us": 5e3, "has_a_scaler": True, "losses": [loss] * 9} if "tf32()" in text else {}

    assert bool(tuned(tmp_path, monkeypatch, edited_run, "tf32").changes) == is_kept


@pytest.mark.torch
def test_a_script_that_moves_a_folder_runs_without_privileges(tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    (tmp_path / "train.py").write_text("import os; os.rename('runs', 'old'); os.rmdir('old'); input()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "Popen", partial(subprocess.Popen, preexec_fn=drop_privileges))
    with pytest.raises(tc.TcworkError, match="waits for input"):
        tuner.audit_script(Job(tmp_path / "train.py", []), lambda _: None)
    assert (tmp_path / "runs").is_dir()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["tune", "missing.py"], "There is no file"),
        (["tune", "broken.py"], "not valid Python"),
        (["audit", "broken.ipynb"], "not a notebook"),
        (["tune", "trace.json"], "not a .py file"),
        (["audit", "trace.json", "--", "-x"], "takes arguments"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, monkeypatch, capsys, words, said):
    monkeypatch.chdir(tmp_path)
    for name in ("broken.py", "broken.ipynb", "trace.json"):
        Path(name).write_text("{")
    assert main(words) == 2
    assert said in capsys.readouterr().err


def test_without_torch_a_script_is_refused_with_a_message():
    program = "import sys; sys.modules['torch'] = None; from tcwork.commands.cli import main; main(sys.argv[1:])"
    done = subprocess.run([sys.executable, "-c", program, "tune", FOLDER / "pinn.py"], capture_output=True, text=True)
    assert "needs torch and a GPU" in done.stderr


def test_arguments_must_be_a_list():
    with pytest.raises(tc.BadInput, match=r"args=\["):
        tc.tune("train.py", args="--epochs 3")


@pytest.mark.gpu
def test_the_commands_on_a_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(TRAINS.replace('"cpu"', '"cuda"').replace(".parts", "parts"))
    (tmp_path / "parts.py").write_text(PARTS)

    def output(verb):
        assert main([verb, "train.py", "--json", "--", "log.txt", "cuda"]) == 0
        return json.loads(capsys.readouterr().out)

    assert output("tune")["diff"].startswith("--- a/parts.py")
    assert any("train.py:8" in row["where"] for row in output("audit")["operators"])
    assert sorted(os.listdir(tmp_path)) == ["parts.py", "train.py"]  # noqa: PTH208


@pytest.mark.gpu
def test_a_notebooks_small_step_becomes_one_graph(tmp_path):
    tuning = tc.tune(shutil.copy(FOLDER / "churn.ipynb", tmp_path))
    assert "cuda-graph" in [change.id for change in tuning.changes], str(tuning)
    assert "loss = graphed_step(xb, yb)" in tuning.diff
