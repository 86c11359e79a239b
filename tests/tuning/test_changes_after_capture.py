"""What a script changes after a capture reaches its graphed step, and a wrapped model can be copied and exported."""

import copy
import functools
import gc
import io
import pickle
import weakref
from types import MethodType

import pytest

try:
    import torch
    import torch.nn.functional as F
    from torch import nn

    from tcwork.diagnosis import pasted
    from tcwork.diagnosis.switches import CHANNELS_LAST
    from tcwork.tuning import graphs
    from tcwork.tuning.graphs import graphed
    from tests.support.tuning import Clock, assert_alike, charge, ids, tune
except ImportError:
    pass  # the mark skips these tests, with the reason

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("seed_and_flags")]

LIBRARY = """
class Part:
    pass

class Average:
    def __init__(self, weight, warms_up):
        self.shadow, self.part, self.warms_up = weight.detach().clone(), Part(), warms_up
        self.part.updates, self.part.share = 0, 0.5

    def update(self, weight):
        if self.warms_up:
            self.part.updates += 1
        self.shadow.lerp_(weight.detach(), getattr(self.part, "share") / (1 + self.part.updates))
"""
SCRIPT = """
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_update

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Linear(16, 4)
        self.tau, self.skipped, self.scale = 1.0, set(), nn.Parameter(torch.ones(4))
        self.shifts = {'a': 1.0}

    def forward(self, x):
        hidden = self.first(x) + self.shifts.get('a', 0)
        return self.last(hidden if "norm" in self.skipped else self.norm(hidden)) * self.scale / self.tau

class Settings:
    weight = 1.0

def weighted():
    held = [1.0]
    return held, lambda loss: loss * held[0]

def step(net, optimizer, settings, weigh, x):
    optimizer.zero_grad()
    loss = weigh(net(x).square().mean()) * settings.weight
    loss.backward()
    optimizer.step()
    average.update(net.last.weight)
    return loss.detach()

model, (held, weigh), settings = Net().to(device), weighted(), Settings()
sgd = torch.optim.SGD(model.parameters(), 0.05, fused=True)
average = Average(model.last.weight, warms_up=False)
"""
CHANGES = {
    "an attribute": "model.tau = 0.5",
    "a layer's mode": "model.norm.eval()",
    "a set": "model.skipped.add('norm')",
    "a gradient hook": "model.first.weight.register_hook(lambda gradient: gradient * 0)",
    "a hook after accumulation": "model.scale.register_post_accumulate_grad_hook(lambda w: (w.grad.neg_(), None)[1])",
    "a hook of all modules": "undo = nn.modules.module.register_module_forward_hook(lambda _, x, y: y * 0.9).remove",
    "a frozen layer": "model.last.requires_grad_(True)",
    "a new weight": "model.scale = nn.Parameter(model.scale * 2); sgd.param_groups[0]['params'][0] = model.scale",
    "another model": "model = copy.deepcopy(model); sgd = torch.optim.SGD(model.parameters(), 0.05, fused=True)",
    "a class attribute": "Settings.weight = 3.0",
    "a layer's class": "model.norm.__class__ = type('Skipped', (nn.BatchNorm1d,), {'forward': lambda _, x: x})",
    "a key": "model.shifts['b'] = model.shifts.pop('a')",
    "a hook of all optimizers": "undo = after_each_update(lambda *_: model.scale.data.mul_(0.9)).remove",
    "a closure": "held[0] = 3.0",
    "a library's object": "average.part.share = 0.1",
}


def script(device):
    library = {"__name__": "pytest"}  # any installed package
    exec(compile(LIBRARY, pytest.__file__, "exec"), library)
    names = {"torch": torch, "nn": nn, "copy": copy, "device": device, "Average": library["Average"], "undo": list}
    names["__name__"] = "script"
    torch.manual_seed(0)
    exec(SCRIPT, names)
    return names


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_the_capture_is_followed(device, replays, change):
    def train(uses_graphs):
        names, results = script(device), []
        names["run"] = graphed(names["step"]) if uses_graphs else names["step"]
        names["model"].last.requires_grad_(False)
        try:
            for number, x in enumerate(torch.randn(24, 8, 8, device=device)):
                exec({7: change, 17: "model.tau = 0.8"}.get(number, ""), names)
                names["x"] = x[:5] if number == 15 else x
                results.append(eval("run(model, sgd, settings, weigh, x)", names))
                results.append(copy.deepcopy([weight.grad for weight in names["model"].parameters()]))
        finally:
            names["undo"]()
        return results, names["model"].state_dict(), names["average"].shadow

    assert_alike(train, replays, at_least=9)


@pytest.mark.parametrize("start", [0, 7])
def test_a_step_that_counts_in_a_librarys_object_is_not_replayed(device, replays, start):
    def train(uses_graphs):
        names = script(device)
        names["run"] = graphed(names["step"]) if uses_graphs else names["step"]
        for number, names["x"] in enumerate(torch.randn(14, 8, 8, device=device)):
            names["average"].warms_up = number >= start
            eval("run(model, sgd, settings, weigh, x)", names)
        return names["average"].shadow, names["average"].part.updates

    assert_alike(train, replays, at_least=start // 2)


def test_two_models_that_take_turns_are_not_captured_over_and_over(device):
    predict = graphed(torch.no_grad()(lambda model, x: model(x)))
    models, x = [nn.Linear(8, 8, device=device) for _ in range(2)], torch.randn(8, 8, device=device)
    for model in models * 60:
        torch.testing.assert_close(predict(model, x), model(x))
    assert len(graphs.outcomes) < 8


def definitions():
    names = {"torch": torch, "functools": functools, "__name__": __name__}
    exec(
        pasted.WRAP_FORWARD + pasted.MAP_TENSORS + pasted.AUTOCAST.format(name="bf16", dtype="bfloat16", device="cpu"),
        names,
    )
    return names


@pytest.fixture(params=["own class", "PyTorch's class"])
def build(request):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

        def forward(self, x):
            return F.relu(self.layer(x))

    return Net if request.param == "own class" else lambda: nn.Sequential(nn.Linear(8, 8))


def test_a_sweep_keeps_no_earlier_model_even_for_its_copies(device, replays, build):
    wrap_forward, kept, forwards = definitions()["wrap_forward"], [], set()
    for _ in range(3):
        model = build().to(device)
        wrap_forward(model, "uses_graphs", functools.partial(graphed, model=model))
        replays.clear()
        for x in torch.randn(graphs.WARM_UP_CALLS, 8, 8, device=device):
            model(x).sum().backward()
        assert replays
        kept.append((weakref.ref(model), copy.deepcopy(model)))
        forwards.add(type(model).forward)
    del model
    gc.collect()
    assert ([original() for original, _ in kept], len(forwards)) == ([None] * 3, 1)


@pytest.mark.filterwarnings("ignore")
def test_a_wrapped_model_is_exported_as_the_plain_one(build):
    names, model, x = definitions(), build(), torch.randn(8, 8)
    expected, is_pytorchs = model(x), type(model) is nn.Sequential
    names["wrap_forward"](model, "uses_bf16", names["autocast_to_bf16"])
    names["wrap_forward"](model, "uses_graphs", functools.partial(graphed, model=model))
    assert not torch.equal(model(x), expected)
    assert torch.equal(torch.jit.script(model)(x), expected)
    assert torch.equal(torch.jit.trace(model, x)(x), expected)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
    if is_pytorchs:
        saved = pickle.dumps(model)
        assert b"tcwork" not in saved
        assert type(pickle.loads(saved)) is nn.Sequential


@pytest.mark.filterwarnings("ignore")
def test_a_padded_model_in_channels_last_is_saved_whole_copied_scripted_and_compiled():
    clock, x = Clock(), torch.randn(4, 8, 6, 6)
    layers = nn.Conv2d(8, 8, 3), nn.Flatten(2), nn.Conv1d(8, 8, 1), nn.Flatten(), nn.Linear(128, 30)
    model = charge(
        nn.Sequential(*layers), clock, plain=20, channels_last=12, bf16=8, bf16_and_channels_last=4, padded=2
    )
    tuning = tune(torch.no_grad()(lambda: model(x)), clock)
    assert {"channels-last", "autocast-bf16", "pad-30"} <= set(ids(tuning.changes))
    for layer in layers:
        layer._forward_hooks.clear()
    expected, kinds = model(x), list(map(type, model.modules()))
    exec(tuning.code + "\n" + CHANNELS_LAST[1].change(model="model").line, {"torch": torch, "model": model})
    assert list(map(type, model.modules())) == kinds

    torch.save({"model": model}, saved := io.BytesIO())
    with torch.serialization.safe_globals(kinds):  # so it may name nothing else
        loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)["model"]
    for twin in (loaded, copy.deepcopy(model), torch.compile(model, backend="eager", fullgraph=True)):
        assert torch.equal(twin(x), model(x))
    assert not model[0](x).is_contiguous()
    assert nn.Conv2d(8, 8, 3)(x).is_contiguous()
    assert torch.equal(torch.jit.script(model)(x), expected)


@pytest.mark.parametrize("rank", CHANNELS_LAST)
def test_a_model_in_channels_last_still_gives_per_sample_gradients(rank):
    model, x = getattr(nn, f"Conv{rank}d")(4, 4, 3), torch.randn(5, 2, 4, *[6] * rank)
    gradients = torch.vmap(torch.func.grad(lambda sample: model(sample).square().sum()))
    expected = gradients(x)
    exec(CHANNELS_LAST[rank].change(model="model").line, {"torch": torch, "model": model})
    torch.testing.assert_close(gradients(x), expected)


def test_a_compiled_model_under_graphed_trains_as_it_is(device):
    def train(uses_graphs):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 8)).to(device)
        forward = torch.compile(lambda x: model(x).sin(), backend="aot_eager")
        layer = type("Compiled", (nn.ModuleList,), {"forward": lambda _, x: forward(x)})([model])
        run = graphed(layer.forward, model=layer) if uses_graphs else layer
        for x in torch.randn(8, 4, 8, device=device):
            run(x).sum().backward()
        return [weight.grad for weight in model.parameters()]

    assert_alike(train, [], at_least=0)


@pytest.mark.parametrize("bind", [MethodType, functools.partial])
def test_a_copy_of_a_model_with_a_replaced_forward_runs_its_own_weights(device, replays, bind):
    clock, x = Clock(), torch.randn(8, 8, device=device)
    model = charge(nn.Sequential(nn.Linear(8, 8)), clock, plain=20, bf16=5)
    model.forward = bind(nn.Sequential.forward, model)  # as Accelerate's mixed precision and its hooks do
    names = {"torch": torch, "model": model, "graphed": graphed}
    exec(tune(lambda: model(torch.ones(2000, 8)).sum().backward(), clock).code, names)
    names["wrap_own_forward"](model.to(device), "uses_graphs", functools.partial(graphed, model=model))
    model[0]._forward_hooks.clear()
    best, expected = copy.deepcopy(model), [model(x).detach() for _ in range(graphs.WARM_UP_CALLS)][-1]
    nn.init.zeros_(model[0].weight)
    assert replays
    torch.testing.assert_close(best(x), expected)


def test_a_fused_optimizer_resumes_from_an_older_checkpoint_under_a_scaler():
    from tcwork.diagnosis.switches import FUSED_OPTIMIZER

    model, scaler = nn.Linear(8, 8), torch.amp.GradScaler("cpu")
    old, optimizer = (torch.optim.AdamW(model.parameters()) for _ in range(2))
    exec(FUSED_OPTIMIZER.change(model="optimizer").line, {"optimizer": optimizer})
    for each in (old, optimizer):
        scaler.scale(model(torch.ones(8)).sum()).backward()
        scaler.step(each)
        scaler.update()
        if each is old:
            optimizer.load_state_dict(copy.deepcopy(old.state_dict()))
    assert optimizer.state[model.weight]["step"] == 2


def test_the_outputs_stay_contiguous_and_follow_a_resized_head():
    clock, x = Clock(), torch.randn(4, 8, 6, 6).bfloat16()
    parts = nn.ModuleList([nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)), nn.Linear(288, 30)]).bfloat16()
    body, head = charge(parts, clock, plain=20, channels_last=10, padded=5)
    tuning = tune(torch.no_grad()(lambda: head(body(x).flatten(1))), clock)
    assert ids(tuning.changes) == ["channels-last", "pad-30"]
    exec(tuning.code, {"torch": torch, "parts": parts, "body": body, "head": head})
    assert head(body(x).view(4, -1)).view(-1).shape == (120,)
    for classes in (11, 41):
        head.weight, head.bias = nn.Parameter(torch.ones(classes, 3)), None
        assert torch.equal(head(torch.ones(3)), torch.full([classes], 3.0))


@pytest.mark.parametrize(("dampening", "is_frozen", "kept"), [(0, False, 1), (0.5, False, 0), (0, True, 0)])
def test_fused_sgd_bears_a_layer_that_starts_late(dampening, is_frozen, kept):
    def train(code=None):
        def step():
            optimizer.zero_grad()
            model(torch.ones(8)).square().mean().backward()
            optimizer.step()
            clock.spend(3 if optimizer.param_groups[0]["fused"] else 10)

        torch.manual_seed(0)
        clock, model = Clock(), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, dampening=dampening)
        if code is None:
            model[0].requires_grad_(not is_frozen)
            return tune(step, clock)
        exec(code, {"torch": torch, "optimizer": optimizer})
        for number in range(4):
            model[0].requires_grad_(number > 1)
            step()
        return model.state_dict()

    tuning = train()
    assert len(tuning.changes) == kept
    torch.testing.assert_close(train(tuning.code), train(""))


def test_a_new_kind_of_call_takes_the_place_of_the_stalest(device, replays):
    model, x = nn.Linear(8, 8, device=device), torch.randn(8, 8, device=device)
    step = graphed(torch.no_grad()(lambda weight: weight * model(x)))
    for weight in [*sorted([*range(9)] * 4), 0, *[9] * 24]:
        torch.testing.assert_close(step(weight), weight * model(x))
    count = len(replays)
    step(9), step(0), step(1)
    assert len(replays) == count + 2


def test_a_step_that_returns_its_learning_rate_gives_the_number(device, replays):
    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()
        return optimizer.param_groups[0]["lr"] * 1000

    weight = torch.ones(8, device=device, requires_grad=True)
    optimizer, run = torch.optim.SGD([weight], 0.5, fused=True), graphed(step)
    assert [repr(run()) for _ in range(8)] == ["500.0"] * 8
