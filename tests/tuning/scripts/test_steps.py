"""A running loop becomes a step that repeats. The scripts run in this process, which is much quicker than a child."""

import builtins
import sys
import textwrap
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tcwork.tuning.scripts import sources

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

SETUP = """\
import itertools, torch
torch.manual_seed(0)
X = torch.randn(96, 4)
loader = torch.utils.data.DataLoader(X, 4)
def build():
    model = torch.nn.Linear(4, 1)
    model.register_forward_pre_hook(lambda _, given: seen.append(given[0].sum().item()))
    return model, torch.optim.SGD(model.parameters(), 0.01)
"""
# Each has the model's calls in one iteration. The comments mark the loop, and the place for the lines.
LOOPS = {
    "slices, changed in place": (1, """
model, opt = build()
for epoch in range(2):  # place
    for x in X.clone().split(4):  # loop
        x /= 2; model(x).sum().backward(); opt.step()
"""),
    "accumulation in a function": (3, """
def epoch(model, opt):
    global count
    for i, x in enumerate(loader):  # loop
        model(x).sum().backward()
        if (i + 1) % 3:
            continue
        opt.step(); count += 1
        if count > 10**6:
            return
def main():
    net, opt = build()
    for _ in range(2):  # place
        epoch(net, opt)
count = 0
main()
"""),
    "a generator, and a model for each fold": (1, """
for fold in range(1):
    model, opt = build()
    batches, done = (torch.randn(4, 4) for _ in itertools.count()), 0
    while done < 12:  # place, loop
        model(next(batches)).sum().backward(); opt.step()
        done += 1
"""),
    "two optimizers": (3, """
(model, opt), (critic, other) = build(), build()
for x in loader:  # place, loop
    for _ in range(2):
        critic(x).sum().backward(); other.step()
    model(x).sum().backward(); opt.step()
"""),
    "evaluation in the loop": (1, """
model, opt = build()
for i in range(12):  # place, loop
    model(X[torch.randint(96, (4,))]).sum().backward(); opt.step()
    if i % 2:
        for x in loader: model(x)
"""),
    "a loop over the optimizers": (2, """
pairs = build(), build()
for x in loader:  # place, loop
    sum(model(x).sum() for model, _ in pairs).backward()
    for _, opt in pairs: opt.step()
"""),
    "a comprehension": (1, """
model = build()[0]
torch.cat([model(torch.stack([row for row in x])) for x in loader])  # place, loop
"""),
    "inference": (1, """
model = build()[0]
with torch.no_grad():
    for i in range(0, 96, 4): model(X[i : i + 4])  # place, loop
"""),
}  # fmt: skip
EPOCHS = """
def train(net, optimizer, scale):
    for x in loader:
        optimizer.zero_grad()
        loss = net(x).square().mean() * scale
        loss.backward()
        optimizer.step()
    return loss.item()
model = torch.nn.Linear(4, 1)
opt, losses = torch.optim.SGD(model.parameters(), 0.01, fused=True), []
for epoch in range(2):
    losses.append(train(model, opt, 0.5))
"""
LIGHTNING = """
import lightning as L
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.opt = build()
    def training_step(self, x, _):
        return self.net(x).sum()
    def configure_optimizers(self):
        return self.opt
module = Module()
trainer = L.Trainer(max_steps=8, accumulate_grad_batches=2, barebones=True, accelerator="cpu")
trainer.fit(module, loader)  # place
"""
TRAINER = """
from transformers import Trainer, TrainingArguments
class Module(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = build()[0]
    def forward(self, x):
        return {"loss": self.net(x).sum()}
args = TrainingArguments(
    max_steps=8, per_device_train_batch_size=4, gradient_accumulation_steps=2, save_strategy="no", use_cpu=True
)
trainer = Trainer(Module(), args, train_dataset=[{"x": x} for x in X])
trainer.train()  # place
"""


class Ready(BaseException):
    pass


@pytest.fixture(autouse=True)
def own_folder_and_hooks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(builtins, "__tcwork_pass__", None, raising=False)


def timed(tmp_path, text):
    from tcwork.tuning.scripts.stack import Stack
    from tcwork.tuning.scripts.timing import Timer

    (script := tmp_path / "train.py").write_text(text)
    timer = Timer(Stack({}, root=sys._getframe()), lambda: None)
    with timer.following():
        exec(compile(text, script, "exec"), variables := {"seen": []})
    return str(script), timer.timing(), variables


def check(tmp_path, source, calls):
    from tcwork.tuning.scripts.steps import Recorder

    def on_ready(step):
        for number in (0, 0, 1):
            seen.clear()
            torch.manual_seed(7)
            step.use_batch(number)
            step()
            batches.append(list(seen))
        raise Ready

    text, seen, batches = SETUP + source, [], []
    (unit, timing, _), lines = timed(tmp_path, text), text.split("\n")
    assert "# place" in lines[timing.place.line - 1]
    assert timing.framework or lines[timing.loop.line - 1].endswith(" loop")

    recorder, tree = Recorder(timing, on_ready), sources.parse(unit, text)
    code = recorder.hooked(unit, tree, timing.loop) if timing.loop else sources.compiled(unit, tree)
    with recorder.following(), suppress(Ready):
        exec(code, {"seen": seen})
    assert list(map(len, batches)) == [calls] * 3
    assert batches[0] == batches[1] != batches[2]
    return timing


@pytest.mark.parametrize(("calls", "source"), LOOPS.values(), ids=LOOPS)
def test_a_plain_loop(tmp_path, calls, source):
    check(tmp_path, source, calls)


@pytest.mark.parametrize(
    ("body", "call"),
    [
        (
            "y = x * i\nloss = model(y).sum()\nloss.backward()\nopt.step()\ntotal += loss.item()",
            "loss = graphed_step(y)",
        ),
        (
            "z = torch.rand(4, device='cpu')\nwith torch.enable_grad():\n  x = model(x + z)\n  "
            "total += x.sum().detach()\nx.sum().backward()\nopt.step()",
            "x, total = graphed_step(x, total)",
        ),
        ("y = x[:, :1]\ntorch.dist(model(x), y).backward()\nopt.step()", "graphed_step(x, y)"),
        ("loss = model.__call__(x).sum()\nloss.backward()\nopt.step()\ntotal += loss.item()", "loss = graphed_step(x)"),
        ("z = x.to('cpu')\nz = model(z)\nz.sum().backward()\nopt.step()", "z = graphed_step(z)"),
        ("loss = train(x)\ntotal += loss.item()", "loss = graphed_step(x)"),
        ("number = report(x)\ntotal += number", "number = graphed_step(x)"),
        ("loss = model(x).sum()\ntotal += loss.item()\nloss.backward()\nopt.step()", None),
        ("y = model(x)\ny.sum().backward()\nopt.step()\nif i > 99:\n  (2 * y).sum().backward()", None),
        ("model(old if i else x).sum().backward()\nopt.step()\nold = x", None),
        ("model(x).sum().backward()\nif i % 2:\n  opt.step()", None),
    ],
)
def test_the_step_moves_into_a_graphed_function_and_computes_the_same(tmp_path, body, call):
    from tcwork.tuning.scripts.edits import Editor, edited_units

    train = "def train(x):\n  loss = model(x).sum()\n  loss.backward()\n  opt.step()\n  return loss\n"
    train += "def report(x): return train(x).item()\n"
    loop = f"{train}model, opt = build()\ntotal = 0\nfor i, x in enumerate(loader):\n{textwrap.indent(body, '  ')}\n"
    unit, timing, written = timed(tmp_path, SETUP + loop)
    form = Editor(timing).as_one_graph(0)
    assert (form and form.edits[-1].text.strip()) == call
    if form:
        exec(edited_units(form.edits)[unit], edited := {"seen": []})
        assert (edited["total"], edited["seen"]) == (written["total"], written["seen"])


def test_the_step_of_a_function_for_one_epoch_keeps_its_graph(tmp_path, monkeypatch):
    from tcwork.tuning import graphs
    from tcwork.tuning.scripts.edits import Editor, edited_units
    from tests.support.tuning import fake_graphs

    unit, timing, written = timed(tmp_path, SETUP + EPOCHS)
    form = Editor(timing).as_one_graph(0)
    assert form.edits[-1].text.strip() == "loss = graphed_step_for(net, optimizer, scale)(x)"
    fake_graphs(monkeypatch)
    edited = timed(tmp_path, edited_units(form.edits)[unit])[2]
    assert (edited["losses"], graphs.outcomes[-1]) == (written["losses"], "")
    assert edited["graphed_step_for"].cache_info().misses == 1


def with_autocast(timing):
    from tcwork.diagnosis import pasted
    from tcwork.tuning.scripts.edits import Editor

    autocast = pasted.AUTOCAST.format(name="bf16", dtype="bfloat16", device="cpu")
    definitions = pasted.FUNCTOOLS, pasted.WRAP_FORWARD, pasted.MAP_TENSORS, autocast
    return Editor(timing).at_the_calls("autocast-bf16", definitions)


# The hook notes the type of each call's output. The last call stands for an evaluation that hands features to NumPy.
TYPES = """
def build():
    model = torch.nn.Linear(4, 4)
    model.register_forward_hook(lambda _, given, output: seen.append(output.dtype))
    return model, torch.optim.SGD(model.parameters(), 0.01, fused=True)
(model, opt), (critic, other) = build(), build()
class Outer(torch.nn.ModuleList):
    def encode(self, x): return self[0](x)
    def training_step(self, x): return self[0](x)
class Policy(Outer):
    def forward(self, x): return torch.distributions.Normal(self[0](x), 1)
outer, policy, nets = Outer([model]), Policy([model]), {"é": model}
for i, x in enumerate(loader):
%s
model(x)
"""


@pytest.mark.parametrize(
    ("body", "places"),
    [
        ("y = model(x)\ny.sum().backward()\nopt.step()\ny.detach().numpy()", 1),
        ("(nets['é'])(\n  input=x,\n).sum().backward()\nif i % 3 == 2: opt.step()", 1),
        ("critic(model(x)).sum().backward(); other.step()\ncritic(model(x)).sum().backward(); opt.step()", 4),
        ("torch.nn.BCELoss()(model(x).sigmoid(), x.sigmoid()).backward(); opt.step()", 1),
        ("with torch.no_grad(): model(x).numpy()", 1),
        ("y = policy(x); y.rsample().sum().backward(); opt.step(); y.mean.detach().numpy()", 1),
        ("outer.training_step(x).sum().backward(); opt.step()", 1),
        ("outer.encode(x).sum().backward(); opt.step()", 0),
        ("sum(map(model, x)).sum().backward(); opt.step()", 0),
        ("nets.get('é')(x).sum().backward(); model(x).sum().backward(); opt.step()", 0),
    ],
)
def test_autocast_goes_around_the_loops_own_calls_and_no_other(tmp_path, body, places):
    from tcwork.tuning.scripts.edits import edited_units

    unit, timing, written = timed(tmp_path, SETUP + TYPES % textwrap.indent(body, "  "))
    form = with_autocast(timing)
    assert bool(form) == bool(places)
    if form:
        exec(text := edited_units(form.edits)[unit], edited := {"seen": []})
        assert edited["seen"] == [torch.bfloat16] * (len(written["seen"]) - 1) + [torch.float32]
        assert (text.count("autocast_to_bf16("), "wrap_forward" in text) == (1 + places, False)


@pytest.mark.parametrize(
    "source",
    [EPOCHS, TYPES % "  loss = model(x).sum()\n  opt.zero_grad(); loss.backward()\n  opt.step()"],
    ids=["epochs", "flat"],
)
def test_autocast_moves_with_the_step_into_its_graph(tmp_path, monkeypatch, source):
    from tcwork.tuning import graphs
    from tcwork.tuning.scripts.edits import Editor, edited_units
    from tests.support.tuning import fake_graphs

    def weights(edits):
        exec(edited_units(edits)[unit], edited := {"seen": None})
        return edited["model"].weight

    source = source.replace("seen.append(output.dtype)", "None")
    unit, timing, written = timed(tmp_path, SETUP + source)
    edits = with_autocast(timing).edits
    fake_graphs(monkeypatch)
    graphs.outcomes.clear()
    assert torch.equal(weights(Editor(timing).as_one_graph(0, edits).edits), weights(edits))
    assert list(graphs.outcomes) == [""]
    assert not torch.equal(weights(edits), written["model"].weight)


def test_a_local_that_a_later_epoch_brings_keeps_the_step_in_place(tmp_path):
    source = EPOCHS.replace("* scale", "* (late if scale > 1 else 1)").replace(
        "    for x", "    if scale > 1: late = 2\n    for x"
    )
    assert timed(tmp_path, SETUP + source)[1].span is None


def test_sgd_gets_no_keyword_since_it_would_fail_after_unfreezing(tmp_path):
    for name, has_a_call in (("SGD", False), ("Adam", True)):
        assert all(timed(tmp_path, SETUP + EPOCHS.replace("SGD", name))[1].optimizer_calls) == has_a_call


def test_an_optimizer_that_resumes_gets_no_keyword_since_the_checkpoint_would_replace_it(tmp_path):
    source = EPOCHS.replace("SGD", "Adam").replace("for epoch", "opt.load_state_dict(opt.state_dict())\nfor epoch")
    assert timed(tmp_path, SETUP + source)[1].optimizer_calls == [None]


def test_an_edited_script_is_timed_on_the_stage_that_the_original_was(tmp_path):
    from tcwork.tuning.scripts.stack import Stack
    from tcwork.tuning.scripts.timing import Timer

    unit, original, _ = timed(tmp_path, SETUP + EPOCHS)
    text, found = SETUP + EPOCHS + "torch.optim.Adam(model.parameters()).step()", []
    timer = Timer(Stack({unit: text}, root=sys._getframe()), lambda: found.append(timer.timing()), original)
    with timer.following():
        exec(compile(text, unit, "exec"), {})
    assert found[-1].losses == original.losses


def test_a_scaler_is_seen_under_any_name(tmp_path):
    source = """
from torch.amp import GradScaler as Scale
(model, opt), _ = build(), Scale("cpu")
for x in loader:
    model(x).sum().backward(); opt.step()
"""
    for text, is_seen in ((source, True), (EPOCHS, False)):
        timing = timed(tmp_path, SETUP + text)[1]
        assert timing.has_a_scaler == is_seen


@pytest.mark.parametrize(
    ("statement", "obstacle"),
    [
        ("y, other['noise'] = x, 1", ""),
        ("loader.dataset.tensors = (X,)", "state"),
        ("if len(seen) > 999: config['noise'] = 1", "state"),
        ("if len(seen) > 999: scale = 2", "state"),
        ("anneal(config)", "state"),
    ],
)
def test_a_data_set_that_the_loop_changes_gets_no_workers(tmp_path, statement, obstacle):
    source = f"""
model, opt = build()
config, other, scale = dict(noise=0), dict(), 1
def anneal(options): options.update(noise=len(seen))
class Noisy(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        y = self.tensors[0][index]
        return scale * y + config["noise"]
loader = torch.utils.data.DataLoader(Noisy(X), 4)
for x in loader:
    model(x).sum().backward(); opt.step()
    {statement}
"""
    assert timed(tmp_path, SETUP + source)[1].loader["obstacle"] == obstacle


@pytest.mark.hugging_face
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("source", "takes"), [(LIGHTNING, "Trainer"), (TRAINER, "TrainingArguments")], ids=["L", "HF"])
def test_a_trainer(tmp_path, source, takes):
    assert check(tmp_path, source, 2).options_class == takes


@pytest.mark.hugging_face
def test_the_search_gets_a_short_answer_from_generate(tmp_path):
    from tcwork.tuning.scripts.steps import Recorder

    def on_ready(step):
        seen.clear()
        step()
        raise Ready

    text = """\
import torch, transformers
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1, vocab_size=8)).eval()
model.register_forward_hook(lambda *_: seen.append(None))
for prompt in torch.randint(8, (3, 1, 4)):
    model.generate(prompt, max_new_tokens=30, min_new_tokens=25)
"""
    seen = []
    with Recorder(timed(tmp_path, text)[1], on_ready).following(), pytest.raises(Ready):
        exec(text, {"seen": seen})
    assert len(seen) == 16


def test_lines_name_the_users_variable_and_not_a_trainers_private_attribute():
    from tcwork.auditing.capture.callers import Callers

    net = torch.nn.Linear(1, 1)
    trainer = SimpleNamespace(_module=net)
    callers = Callers({"trainer": trainer, "model": net})
    callers._name(net, [eval("sys._getframe()", {"sys": sys, "self": trainer})])
    assert callers.expression(net) == "model"
