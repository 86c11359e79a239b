"""A graphed step or model trains exactly as the plain one does. Each test runs on faked graphs and on real ones."""

import copy
import ctypes
import dataclasses
import functools
import math
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

try:
    import torch
    import torch.nn.functional as F
    from torch import nn

    from tcwork.tuning import graph_capture, graphs
    from tcwork.tuning.graphs import graphed
    from tcwork.tuning.timing import Machine
    from tests.support.tuning import Clock, assert_alike, charge, fake_graphs, ids, tune
except ImportError:
    pass  # the mark skips these tests, with the reason

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("seed_and_flags")]


@dataclasses.dataclass
class Answer:
    logits: object
    hidden: object


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 4)).to(device)


def batches(device, count=24):
    """Slices of one data set, with a short batch at the end of each epoch."""
    data, labels = torch.randn(42, 8, device=device), torch.randint(4, (42,), device=device)
    return [*zip(data.split(8), labels.split(8), strict=True)] * (count // 6)


def graph_forward(model):
    model.forward = graphed(model.forward, model=model)
    return model


@pytest.mark.parametrize("kind", ["Adam", "SGD"])
def test_a_step_follows_new_batches_schedules_and_settings(device, replays, kind):
    def train(uses_graphs):
        def step():
            optimizer.zero_grad()
            loss = settings.weight * F.cross_entropy(model(batch["x"]), labels)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return {"loss": loss}

        model, settings, results = network(device), SimpleNamespace(weight=1.0), []
        optimizer = getattr(torch.optim, kind)(model.parameters(), 0.05, fused=True)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        run, every_batch = graphed(step) if uses_graphs else step, batches(device, 48)
        for number, (x, labels) in enumerate(every_batch):  # noqa: B007
            batch, settings.weight = {"x": x}, 1.0 + number // 24
            model.train(number not in (9, 10))
            model[0].requires_grad_(number < 36)
            if number == 14:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            results += [run(), model[3].weight.grad.clone()]
            schedule.step()
        return results, model.state_dict(), every_batch, optimizer.param_groups[0]["lr"]

    assert_alike(train, replays, at_least=15)


@pytest.mark.parametrize("effect", ["counter", "scheduler", "item", "host random", "accumulation", "attribute", "rate"])
def test_a_step_that_a_replay_would_change_is_never_captured(device, replays, effect):
    def train(uses_graphs):
        def step():
            nonlocal count
            loss = model(x).square().mean() * (random.random() if effect == "host random" else 1)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=effect != "accumulation")
            count += effect == "counter"
            if effect == "scheduler":
                schedule.step()
            if effect == "rate":
                optimizer.param_groups[0]["lr"] *= 0.7
            if effect == "attribute":
                model.last = loss.detach()
            return 2 * loss.item() if effect == "item" else loss.detach()

        random.seed(0)
        model, x, count = network(device), torch.randn(8, 8, device=device), 0
        optimizer = torch.optim.SGD(model.parameters(), 0.05, fused=True)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        run = graphed(step) if uses_graphs else step
        return [run() for _ in range(7)], count, model.state_dict()

    assert_alike(train, replays, at_least=0)
    assert not replays


USES = ["", "if number > 0.7: model.bias.data += 1", "last = number", "math.isnan(number)"]
USES += ["try: model.bias.data += 9 < 99 * number\n    except Exception: pass"]
USES += ["try: model.bias.data += torch.full_like(model.bias, 0).add(1, alpha=number)\n    except TypeError: return {}"]


@pytest.mark.parametrize("use", USES)
def test_a_step_may_read_back_a_number_only_to_return_it(device, replays, use):
    source = f"""
@torch.no_grad()
def step():
    global last
    output = model(x).square()
    number = output.mean().item()
    {use}
    return {{"loss": number, "best": output.argmax().item()}}
"""

    def predict(uses_graphs):
        torch.manual_seed(0)
        exec(source, names := {"torch": torch, "math": math, "model": nn.Linear(8, 8, device=device), "last": 0.0})
        run, results = graphed(names["step"]) if uses_graphs else names["step"], []
        for names["x"] in torch.randn(2, 8, 8, device=device).repeat_interleave(7, 0):
            results += [run(), names["last"]]
        return results

    assert_alike(predict, replays, at_least=0 if use else 8)
    assert bool(replays) == (not use)


def test_a_tensor_that_the_step_writes_is_written_even_when_it_is_a_new_one(device, replays):
    def train(uses_graphs):
        @torch.no_grad()
        def step():
            total.add_(model(x).sum())

        model, x, totals = network(device).eval(), torch.randn(8, 8, device=device), []
        run = graphed(step) if uses_graphs else step
        for _ in range(4):
            totals.append(total := torch.zeros((), device=device))
            run(), run(), run()
        return totals

    assert_alike(train, replays, at_least=6)


@pytest.mark.parametrize("uses_amp", [False, True])
def test_a_model_bears_accumulation_two_calls_at_once_and_evaluation(device, replays, uses_amp):
    def train(uses_graphs):
        model, results = network(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        graph_forward(model) if uses_graphs else None
        for number, (x, labels) in enumerate(batches(device)):
            with torch.autocast(device, torch.bfloat16, uses_amp):
                results.append(logits := model(x))
                loss = F.cross_entropy(logits, labels)
            with torch.autocast(device, torch.bfloat16, uses_amp):
                loss = loss + (model(-x).square().mean() if number % 4 == 0 else 0)
            loss.backward(retain_graph=number == 13)
            if number == 13:
                logits.sum().backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
            with torch.inference_mode():
                results.append(model.eval()(x))
            model.train()
        return results, model.state_dict()

    assert_alike(train, replays, at_least=30)


def test_an_output_without_a_gradient_leaves_its_weights_without_one(device, replays):
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = network(device), nn.Linear(4, 2, device=device)

        def forward(self, x, *, scale):
            hidden = self.body(x) * scale
            hidden[:, 0] = 1
            return Answer(self.head(hidden), hidden)

    def train(uses_graphs):
        model, results = TwoHeads(), []
        graph_forward(model) if uses_graphs else None
        for number in range(12):
            model.zero_grad()
            answer = model(x := torch.randn(8, 8, device=device, requires_grad=True), scale=2)
            (answer.hidden if number % 2 else answer.logits).square().sum().backward()
            results += [x.grad, model.head.weight.grad, model.body[0].weight.grad]
        return results

    assert_alike(train, replays, at_least=12)


def test_a_weight_outside_the_modules_keeps_its_gradient(device, replays):
    def train(uses_graphs):
        model, outside = network(device), torch.ones(4, device=device, requires_grad=True)
        model[3].register_forward_hook(lambda _layer, _inputs, output: output * outside)
        graph_forward(model) if uses_graphs else None
        for x, _ in batches(device, 12):
            model(x).square().sum().backward()
        return outside.grad

    assert_alike(train, replays, at_least=0)


def test_another_thread_never_shares_a_graph(device, replays):
    model, x = graph_forward(network(device).eval().requires_grad_(False)), torch.randn(8, 8, device=device)
    expected, count = [model(x) for _ in range(graphs.WARM_UP_CALLS)][-1], len(replays)
    with ThreadPoolExecutor() as pool:
        torch.testing.assert_close(pool.submit(model, x).result(), expected)
    assert len(replays) == count > 0


def test_a_second_derivative_is_refused_aloud(device):
    model, x = graph_forward(network(device)), torch.randn(8, 8, device=device, requires_grad=True)
    for _ in range(graphs.WARM_UP_CALLS):
        model(x).sum().backward()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)


def training_step(device, clock, *, reads_the_loss):
    """Its Python takes the time, which a replay skips."""

    def step():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return 2 * loss.item() if reads_the_loss else loss.detach()

    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(16, 16), nn.Tanh()))).to(device)
    model[0].register_forward_hook(lambda *_: clock.spend(0.8))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    x, y = torch.randn(2, 32, 16, device=device)
    return {"step": step, "model": model, "optimizer": optimizer, "torch": torch, "functools": functools}


@pytest.mark.parametrize(("reads_the_loss", "graph"), [(False, "cuda-graph"), (True, "graphed-model")])
def test_a_host_bound_step_gets_a_graph_and_is_left_as_after_one_call(device, replays, reads_the_loss, graph):
    import tcwork as tc

    clock = Clock(tick=0.1)
    plain, tuned = (training_step(device, clock, reads_the_loss=reads_the_loss) for _ in range(2))
    tuner = tc.tune if device == "cuda" else functools.partial(tune, clock=clock)
    tuning = eval("tuner(step, tolerance=1e-4)", tuned | {"tuner": tuner})
    assert graph in ids(tuning.changes), str(tuning)
    assert not reads_the_loss or device == "cpu" or "test_graphs.py" in tuning.limit
    assert not tuned["optimizer"].param_groups[0]["fused"]
    plain["step"]()
    torch.testing.assert_close(tuned["optimizer"].state_dict()["state"], plain["optimizer"].state_dict()["state"])

    exec(tuning.code, tuned)
    replays.clear()
    losses = [[each["step"]() for _ in range(graphs.WARM_UP_CALLS + 5)] for each in (tuned, plain)]
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    assert len(replays) >= 7


def test_a_step_that_returns_its_loss_as_a_number_gets_one_graph(device):
    import tcwork as tc

    clock = Clock(tick=0.1)
    inner = training_step(device, clock, reads_the_loss=False)["step"]
    tuning = (tc.tune if device == "cuda" else functools.partial(tune, clock=clock))(
        lambda: inner().item(), tolerance=1e-4
    )
    assert ("cuda-graph" in ids(tuning.changes), tuning.limit) == (True, ""), str(tuning)


def test_a_short_step_gets_a_graph_even_if_its_operators_are_slow_to_launch(monkeypatch):
    fake_graphs(monkeypatch)
    clock, model, x = Clock(tick=0.1), nn.Sequential(*(nn.Tanh() for _ in range(12))), torch.randn(8)
    model[0].register_forward_hook(lambda *_: clock.spend(12))
    assert ids(tune(lambda: model(x), clock).changes) == ["cuda-graph"]


def test_autocast_that_only_makes_the_gpu_wait_for_the_host_is_tried_in_a_graph(monkeypatch):
    def launch(_layer, _inputs, output):
        queued_ms.value += 10 * (output.dtype != torch.bfloat16)
        clock.spend(10 * (output.dtype == torch.bfloat16))

    def wait_for_the_gpu(_machine):
        clock.spend(queued_ms.value)
        queued_ms.value = 0
        return clock()

    fake_graphs(monkeypatch)
    clock, queued_ms = Clock(tick=0.1), ctypes.c_int()
    monkeypatch.setattr(Machine, "now", wait_for_the_gpu)
    names = training_step("cpu", clock, reads_the_loss=False)
    names["model"][0].register_forward_hook(launch)
    assert ids(tune(names["step"], clock).changes) == ["autocast-bf16", "cuda-graph"]


def test_autocast_is_tried_once_more_when_a_late_graph_has_freed_the_host(monkeypatch):
    def replay_with_kernels(graph, tensors):
        clock.spend(2 if hasattr(model, "uses_autocast_bf16") else 5)
        return replay(graph, tensors)

    fake_graphs(monkeypatch)
    monkeypatch.setattr("tcwork.tuning.search._LONG_STEP_US", 0)  # so that the graph comes last
    monkeypatch.setattr("tcwork.tuning.search._SLOWEST_LAUNCH_US", 1e6)
    clock, replay = Clock(tick=0.1), graph_capture.Graph.replay
    monkeypatch.setattr(graph_capture.Graph, "replay", replay_with_kernels)
    names = training_step("cpu", clock, reads_the_loss=False)
    model = charge(names["model"], clock, plain=20, tf32=10)
    assert ids(tune(names["step"], clock).changes)[-2:] == ["cuda-graph", "autocast-bf16"]


def test_autocast_that_gains_nothing_is_tried_with_a_graph_that_cannot_hold_fp32(monkeypatch):
    def as_attention_with_dropout(_layer, _inputs, output):
        if output.dtype == torch.float32:
            time.time()  # which a graph cannot hold

    fake_graphs(monkeypatch)
    clock = Clock(tick=0.1)
    names = training_step("cpu", clock, reads_the_loss=True)
    names["model"][0].register_forward_hook(as_attention_with_dropout)
    tuning = tune(names["step"], clock)
    assert ids(tuning.changes) == ["autocast-bf16", "graphed-model"], str(tuning)


def test_a_long_step_gets_its_graph_last_and_needs_room_for_only_one(monkeypatch):
    fake_graphs(monkeypatch)
    rooms, clock = iter([True]), Clock(tick=0.1)
    monkeypatch.setattr(graph_capture, "_has_room_for", lambda size: next(rooms, False))
    monkeypatch.setattr("tcwork.tuning.search._LONG_STEP_US", 0)
    names = training_step("cpu", clock, reads_the_loss=False)
    charge(names["model"], clock, plain=0.5, tf32=0.3, bf16=0.1)
    assert ids(tune(names["step"], clock).changes) == ["autocast-bf16", "cuda-graph"]


@pytest.mark.parametrize(("reads_the_loss", "graph"), [(False, "cuda-graph"), (True, "graphed-model")])
def test_a_graph_goes_with_the_changes_that_each_trial_makes_anew(monkeypatch, reads_the_loss, graph):
    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return 2 * loss.item() if reads_the_loss else loss.detach()

    fake_graphs(monkeypatch)
    monkeypatch.setattr("tcwork.tuning.search._LONG_STEP_US", 0)  # so that the graph comes last
    clock, x = Clock(tick=0.01), torch.randn(4, 8, 6, 6)
    model = nn.Sequential(nn.Conv2d(8, 8, 3), *(nn.Tanh() for _ in range(20)), nn.Flatten(), nn.Linear(128, 30))
    charge(model, clock, plain=2, channels_last=1.2, bf16=0.8, bf16_and_channels_last=0.4, padded=0.2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    tuning = tune(step, clock)
    assert {"channels-last", "autocast-bf16", "pad-30", graph} <= set(ids(tuning.changes)), str(tuning)


def test_a_graph_that_is_refused_in_fp32_is_tried_again_in_16_bits(monkeypatch):
    fake_graphs(monkeypatch)
    clock = Clock(tick=0.1)
    names = training_step("cpu", clock, reads_the_loss=True)
    charge(names["model"], clock, plain=0.2, bf16=0.1)
    names["model"][0].register_forward_hook(lambda _, x, y: y + 0 * y.sum().item() if y.dtype == torch.float32 else y)
    tuning = tune(names["step"], clock)
    assert ids(tuning.changes) == ["autocast-bf16", "graphed-model"], str(tuning)


@pytest.mark.gpu
def test_a_capture_that_fails_after_all_leaves_the_gpu_usable():
    def step():
        return wait() or torch.rand_like(x) + x

    x, wait = torch.zeros(8, device="cuda"), torch._C._cuda_synchronize  # which no rehearsal notices
    run = graphed(step)
    draws = [run() for _ in range(6)]
    assert "capture raised" in graphs.outcomes[-1]
    assert len({float(each.sum()) for each in draws}) == 6
    torch.cuda.empty_cache()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_graphed_model_trains_with_dropout_in_its_attention(dtype):
    program = f"""
import torch
from tcwork.tuning.graphs import graphed
layer = torch.nn.TransformerEncoderLayer(128, 2, 128, batch_first=True, device="cuda", dtype=torch.{dtype})
forward = graphed(layer.forward, model=layer)
for _ in range(8):
    forward(torch.randn(4, 32, 128, device="cuda", dtype=torch.{dtype})).square().mean().backward()
assert layer.linear1.weight.grad.isfinite().all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)  # the fault was a crash of the process
