"""Edits land in the right place, and `patch` and `git apply` take their diff."""

import ast
import json
import subprocess
from dataclasses import replace

import pytest

from tcwork.commands.bench.scripts import CASES, FOLDER, experts_units
from tcwork.tuning.scripts import sources
from tcwork.tuning.scripts.edits import Editor, diff_of, edited_units
from tcwork.tuning.scripts.runs import Timing
from tcwork.tuning.scripts.sources import Position

TIMING = Timing(1, 0, "UPDATE", 1, 9, [], {}, None, [], None, None, "lightning", "Trainer", {}, set())
FUNCTION = """\
from torch import nn
\x0c
@decorated
def main():
\tmodel = nn.Linear(2, 2)  # é
\t# the loop
\tfor x in data:
\t\tmodel(x)"""


def editor(script, timing, names="torch go"):
    return Editor(replace(timing, units=sources.units_of(script) | timing.units, names=set(names.split())))


def patched(script, edits, tool=("patch", "-s", "-p1", "--binary")):
    diff, folder = diff_of(edited_units(edits))
    subprocess.run(tool, input=diff.encode(errors="surrogateescape"), cwd=folder, check=True)
    return sources.read(script)


@pytest.mark.parametrize(
    ("call", "edited"),
    [
        ("Trainer()", 'Trainer(precision="bf16-mixed", )'),
        ("L.Trainer(name='é', devices=1)", "L.Trainer(name='é', devices=1, precision=\"bf16-mixed\")"),
        ("Trainer(precision=(\n32), devices=1)", 'Trainer(precision=(\n"bf16-mixed"), devices=1)'),
        (
            "Trainer(\n    a=1,\n    b=2,  # two\n)",
            'Trainer(\n    a=1,\n    b=2,  # two\n    precision="bf16-mixed",\n)',
        ),
        ("Trainer(\n    a=1\n)", 'Trainer(\n    a=1, precision="bf16-mixed"\n)'),
        ("Trainer(a=(1 + 2))", 'Trainer(a=(1 + 2), precision="bf16-mixed")'),
        ("Trainer(**vars(args))", 'Trainer(**{**vars(args), "precision": "bf16-mixed"})'),
    ],
)
def test_a_setting_goes_into_the_users_own_call(tmp_path, call, edited):
    (script := tmp_path / "train.py").write_text(f"trainer = {call}\n")
    form = editor(script, TIMING).as_a_setting("autocast-bf16")
    assert form.line == 'precision="bf16-mixed"'
    assert patched(script, form.edits) == f"trainer = {edited}\n"


@pytest.mark.parametrize(
    ("value", "ending"),
    [
        ("32", "train.py:1"),
        ("args.precision", "train.py:1, where it overrides args.precision, which you can set instead"),
    ],
)
def test_a_setting_names_the_users_option_that_it_overrides(tmp_path, value, ending):
    (script := tmp_path / "train.py").write_text(f"Trainer(precision={value}, devices=args.devices)\n")
    assert editor(script, TIMING).as_a_setting("autocast-bf16").where.endswith(ending)


def test_two_settings_share_a_call(tmp_path):
    (script := tmp_path / "train.py").write_text("SFTConfig(**given)\nSFTConfig()\nSFTConfig('out')\n")
    for line in (1, 2, 3):
        timing = replace(
            TIMING, framework="transformers", options_class="SFTConfig", place=Position(str(script), line, 0)
        )
        forms = map(editor(script, timing).as_a_setting, ("autocast-bf16", "tf32"))
        (text,) = edited_units(edit for form in forms for edit in form.edits).values()
        names = {"SFTConfig": lambda *_, **keywords: keywords, "given": {}}
        assert eval(text.split("\n")[line - 1], names) == {"bf16": True, "tf32": True}


@pytest.mark.parametrize(
    ("framework", "id", "code", "is_safe"),
    [
        ("lightning", "autocast-bf16", "def test_step(x): return x.cpu().numpy()", False),
        ("lightning", "autocast-bf16", "def test_step(x): return x.float().cpu().numpy()", True),
        ("lightning", "autocast-bf16", "trainer.predict(model)", False),
        ("lightning", "autocast-bf16", "second_stage = torch.optim.LBFGS(weights)", False),
        ("lightning", "autocast-bf16", "pass  # torch.optim.LBFGS(weights)", True),
        ("transformers", "tf32", "second_stage = torch.optim.LBFGS(weights)", False),
        ("transformers", "tf32", "layer.register_forward_hook(keep)", True),
        ("transformers", "autocast-bf16", "layer.register_forward_hook(keep)", False),
        ("transformers", "autocast-bf16", "torch.save(model, 'whole.pt')", False),
        ("transformers", "autocast-bf16", "torch.save(model.state_dict(), 'weights.pt')", True),
        ("transformers", "autocast-bf16", "torch.save({'model': model, 'opt': opt.state_dict()}, path)", False),
    ],
)
def test_a_change_that_could_break_later_code_names_that_line(tmp_path, framework, id, code, is_safe):
    (script := tmp_path / "train.py").write_text("Trainer()\n")
    timing = replace(TIMING, framework=framework, units={str(tmp_path / "later.py"): f"import torch\n{code}"})
    setting, lines = editor(script, replace(timing, place=Position(str(script), 1, 0))).forms(id, [], "go()")
    assert ("At `later.py:2`" not in setting.hazard) == is_safe
    assert bool(lines.hazard) == (not is_safe and ("hook" in code or "LBFGS" in code))


@pytest.mark.parametrize(
    ("later", "is_safe"),
    [
        ("np.save(path, model.blocks[0].scores.detach().cpu().numpy())", False),
        ("plt.imshow(model.scores[0].to('cpu'))", False),
        ("plt.imshow(model.scores[0].float().to('cpu'))", True),
        ("loss += model.scores.mean()", True),
        ("model.scores_seen.cpu(), model.weight.cpu()", True),
    ],
)
def test_autocast_is_withheld_if_numpy_could_get_a_tensor_that_forward_keeps(tmp_path, later, is_safe):
    text = f"class Net:\n    def forward(self, x): self.scores = x @ self.weight\nfor x in data: model(x)\n{later}\n"
    (script := tmp_path / "train.py").write_text(text)
    timing = replace(TIMING, framework="", place=Position(str(script), 3, 0))
    (form,) = editor(script, timing).forms("autocast-bf16", [], "go()")
    assert ("At `train.py:4`" not in form.hazard) == is_safe


@pytest.mark.parametrize("id", ["autocast-bf16", "channels-last"])
def test_an_unfinished_cell_after_the_loop_does_not_stop_the_advice(tmp_path, id):
    texts = "Trainer().fit(model)", "def forward(self, x):\n    Trainer(x.view("
    cells = [{"cell_type": "code", "metadata": {}, "outputs": [], "source": text} for text in texts]
    (script := tmp_path / "train.ipynb").write_text(json.dumps({"nbformat": 4, "metadata": {}, "cells": cells}))
    timing = replace(TIMING, place=Position(next(iter(sources.units_of(script))), 1, 0))
    best, *_ = editor(script, timing).forms(id, [], "go()")
    assert best.line == ('precision="bf16-mixed"' if id == "autocast-bf16" else "go()")


def test_channels_last_comes_with_a_reshape_for_each_view_that_it_could_break(tmp_path):
    text = """\
class Net:
    def forward(self, x): return self.features(x).relu().view(-1, 8)
    def embed(self, x): return self.features(x).RESHAPE(len(x), -1)
def accuracy(y): return y.view(-1)
for x in data: model(x)
é = model.features(x); é.RESHAPE(-1), é.view(torch.int32)
"""
    (script := tmp_path / "train.py").write_text(text.replace("RESHAPE", "view"))
    timing = replace(TIMING, place=Position(str(script), 5, 0), model_parts={"features"})
    (form,) = editor(script, timing).forms("channels-last", [], "go()")
    assert patched(script, form.edits) == text.replace("RESHAPE", "reshape").replace("for x", "go()\nfor x")
    assert "At train.py:6, use .reshape" in form.line


def test_lines_in_another_file_import_torch_if_that_file_does_not(tmp_path):
    (script := tmp_path / "train.py").write_text("import torch\nrun()\n")
    (module := tmp_path / "engine.py").write_text("import torch.nn as nn\nloop()\n")
    timing = replace(TIMING, place=Position(str(script), 2, 0), units=sources.units_of(module))
    assert editor(script, timing).as_lines([], "go()", 0, Position(str(module), 2, 0)).line == "import torch\ngo()"


@pytest.mark.parametrize("has_a_scaler", [False, True])
def test_an_optimizer_that_a_scaler_steps_gets_no_keyword(tmp_path, has_a_scaler):
    (script := tmp_path / "train.py").write_text("Adam()\n")
    timing = replace(TIMING, optimizer_calls=[Position(str(script), 1, 6)], has_a_scaler=has_a_scaler)
    assert bool(editor(script, timing).as_a_setting("fused-optimizer")) != has_a_scaler


def test_no_lines_are_given_for_a_model_without_a_variable(tmp_path):
    (script := tmp_path / "train.py").write_text("trainer.fit(Model())\n")
    assert editor(script, replace(TIMING, place=Position(str(script), 1, 0))).as_lines([], "go(self.net)", 0) is None


@pytest.mark.parametrize("name", ["made.py", "rewritten.py"])
def test_a_file_that_the_script_writes_is_not_edited(tmp_path, name):
    (script := tmp_path / "rewritten.py").write_text("old()\n")
    unit = str(tmp_path / name)
    timing = replace(TIMING, place=Position(unit, 1, 0), units={unit: "Trainer().fit()\n"})
    assert (
        editor(script, timing).as_lines([], "go()", 0) is editor(script, timing).as_a_setting("autocast-bf16") is None
    )


def test_workers_do_not_persist(tmp_path):
    (script := tmp_path / "train.py").write_text("DataLoader(data)\n")
    form = editor(script, replace(TIMING, loader_call=Position(str(script), 1, 16))).with_workers(4)
    assert patched(script, form.edits) == "DataLoader(data, num_workers=4, pin_memory=True)\n"


def test_an_ambiguous_call_gets_no_edit(tmp_path):
    (script := tmp_path / "train.py").write_text("one = Trainer()\nother = Trainer()\n")
    assert editor(script, TIMING).as_a_setting("autocast-bf16") is None


@pytest.mark.parametrize("tool", [("patch", "-s", "-p1", "--binary"), ("git", "apply", "--whitespace=nowarn")], ids=str)
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_lines_go_before_the_loop_and_definitions_before_its_function(tmp_path, tool, ending):
    (script := tmp_path / "my train.py").write_bytes(f"\ufeff{FUNCTION}".replace("\n", ending).encode())
    as_lines = editor(script, replace(TIMING, place=Position(str(script), 7, 1)), "model first").as_lines
    forms = as_lines(["def wrap(): ...\n"], "wrap()", 2), as_lines([], "if model:\n    first()", 1)
    edited = FUNCTION.replace("@", "import torch\ndef wrap(): ...\n\n@")
    edited = edited.replace("\t# the", "\tif model:\n\t    first()\n\twrap()\n\t# the")
    assert patched(script, [e for form in forms for e in form.edits], tool) == f"\ufeff{edited}".replace("\n", ending)
    ast.parse(script.read_bytes())


def test_a_notebooks_diff_changes_one_cell(tmp_path):
    (notebook := tmp_path / "churn.ipynb").write_text(before := (FOLDER / "churn.ipynb").read_text())
    form = editor(notebook, replace(TIMING, place=Position(f"{notebook} cell 5", 3, 0))).as_lines([], "go()", 0)
    assert form.where == "before churn.ipynb cell 5:3"
    after = patched(notebook, form.edits)
    assert after.replace('    "go()\\n",\n', "") == before
    assert json.loads(after)["cells"][4]["source"][1:3] == ["losses = []\n", "go()\n"]


def test_a_cell_keeps_its_line_numbers():
    assert sources.parse("a.ipynb cell 1", "\n\n%%time\n!ls\nfor x in y:\n    pass").body[1].lineno == 5


@pytest.mark.parametrize("name", CASES)
def test_each_script_of_the_benchmark_takes_its_experts_edits(name):
    trees = [sources.parse(unit, text) for unit, text in experts_units(FOLDER / name).items()]
    assert [tree for tree in trees if tree.body]
