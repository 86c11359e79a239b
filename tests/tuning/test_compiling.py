"""Tuning with torch.compile, and tuning a step that uses it."""

import ctypes
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest

import tcwork as tc

try:
    import torch
    from torch import nn

    from tcwork.tuning.timing import Machine
    from tests.support.tuning import H100, Clock, charge, fake_graphs, ids, tune
except ImportError:
    pass  # the mark skips these tests, with the reason

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("seed_and_flags", "nothing_compiled")]


@pytest.fixture
def nothing_compiled():
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=8):
        yield


def training(net, x):
    optimizer = torch.optim.Adam(net.parameters())

    def step():
        optimizer.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def with_dropout():
    return nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.3), nn.Linear(32, 32))


def compiling_trials(tuning):
    return [trial for trial in (*tuning.changes, *tuning.rejected) if trial.id.startswith("compile")]


def test_a_compiled_step_is_judged_without_the_hooks_that_it_skips(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    net, x = nn.Sequential(nn.LayerNorm(8), nn.GELU()), torch.randn(4, 8)
    tuning = tune(lambda: net(x), count().__next__, compile=True, budget_s=10**6)
    assert [(trial.id, trial.difference, trial.reason) for trial in tuning.rejected] == [
        ("compile", 0, "It is no faster.")
    ]
    assert tuning.compile_seconds > 0


def test_nothing_is_compiled_while_dropout_is_off_since_the_cache_would_serve_it_to_the_real_training():
    clock, x, plain = Clock(), torch.randn(16, 32), nn.functional.dropout
    with_it, without_it = ctypes.c_int(), ctypes.c_int()  # which undoing a step does not turn back

    def backend(graph, _inputs):
        (with_it if nn.functional.dropout is plain else without_it).value += 1
        return graph

    net = nn.Sequential(charge(with_dropout(), clock, plain=20, bf16=5), torch.compile(with_dropout(), backend=backend))
    tuning = tune(training(net, x), clock)
    assert ids(tuning.changes) == ["autocast-bf16"]
    assert (with_it.value > 1, without_it.value) == (True, 0)


def test_a_compiled_model_is_timed_without_its_recompilations_and_keeps_its_limit_on_them():
    def backend(graph, _inputs):
        clock.spend(1000)
        return graph

    torch._dynamo.config.recompile_limit = 2
    clock, x = Clock(), torch.randn(16, 32)
    inner = torch.compile(with_dropout().eval(), backend=backend, dynamic=False)
    net = nn.Sequential(charge(with_dropout(), clock, plain=20, tf32=10, bf16=5), inner)
    tuning = tune(training(net, x), clock, budget_s=10**6)
    assert (ids(tuning.changes), tuning.after_us) == (["autocast-bf16"], pytest.approx(10_000))
    for rows, compiles in ((3, True), (4, False)):
        before = clock()
        inner(x[:rows])
        assert (clock() > before) == compiles


def test_a_step_that_is_compiled_already_is_compared_like_any_other():
    def differences(wrap):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 32))
        tuning = tune(wrap(training(net, torch.randn(16, 8, 4, 4))), Clock(tick=1), budget_s=10**6)
        return {trial.id: trial.difference for trial in (*tuning.changes, *tuning.rejected)}

    expected = differences(lambda step: step)
    assert expected["autocast-bf16"] > 0
    assert differences(partial(torch.compile, backend="eager")) == pytest.approx(expected, rel=1e-3)


def test_the_clock_of_a_tuning_stands_still_while_torch_compiles(monkeypatch):
    monkeypatch.setattr("tcwork.tuning.compiler.time", SimpleNamespace(perf_counter=lambda: 0))
    machine = Machine(H100, torch.device("cpu"))
    before = machine.now()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert machine.now() < before


@pytest.mark.parametrize(("factor", "is_right"), [(1, True), (10, False), (float("nan"), False)])
def test_compiled_code_may_differ_as_much_as_other_dropout_masks_do(monkeypatch, factor, is_right):
    def backend(graph, _inputs):
        def run(*inputs):
            torch.rand(1)
            return [output * factor if output.requires_grad else output for output in graph(*inputs)]

        return run

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    tuning = tune(training(with_dropout(), torch.randn(16, 32)), Clock(tick=1), compile=True)
    assert [trial.is_inexact for trial in compiling_trials(tuning)] == [not is_right] * 2, str(tuning)


def test_the_whole_step_is_compiled_too_where_a_graph_was_kept(monkeypatch):
    fake_graphs(monkeypatch)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    clock, net = Clock(tick=0.1), nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    net.register_forward_hook(torch.compiler.disable(lambda *_: clock.spend(10)))
    tuning = tune(training(net, torch.randn(16, 32)), clock, compile=True)
    assert "cuda-graph" in ids(tuning.changes)
    assert {(trial.id, trial.is_inexact) for trial in compiling_trials(tuning)} == {
        ("compile", False),
        ("compile-step", False),
    }


def test_the_compiler_may_cache_a_backward_pass_during_a_trial(tmp_path, monkeypatch):
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    clock, x = Clock(), torch.randn(16, 32)
    net = charge(nn.Sequential(nn.Linear(32, 32)), clock, plain=20, bf16=5)
    net.register_forward_hook(lambda *_: AOTAutogradCache._write_to_local_cache("key", b"entry"))
    tuning = tune(lambda: net(x), clock)
    assert (tuning.problem, ids(tuning.changes)) == (None, ["autocast-bf16"])


@pytest.mark.gpu
def test_inductor_is_judged_right_for_a_step_with_dropout_and_keeps_that():
    net, x = with_dropout().cuda(), torch.randn(256, 32, device="cuda")
    tuning = tc.tune(training(net, x), compile=True)
    assert [(trial.is_inexact, "raised" in trial.reason) for trial in compiling_trials(tuning)] == [(False, False)] * 2
    compiled = torch.compile(net)
    assert not torch.equal(compiled(x), compiled(x))


@pytest.mark.gpu
def test_flex_attention_is_tuned_although_the_comparisons_do_not_compile_it():
    from torch.nn.attention.flex_attention import flex_attention

    class Attention(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return attend(x, x, x, lambda score, _batch, _head, row, column: score - (row - column).abs())

    attend = torch.compile(flex_attention)
    tuning = tc.tune(training(Attention(64, 64).cuda(), torch.randn(2, 2, 128, 64, device="cuda")))
    (tf32,) = (trial for trial in (*tuning.changes, *tuning.rejected) if trial.id == "tf32")
    assert (tuning.problem, tf32.is_inexact, "raised" in tf32.reason) == (None, False, False), str(tuning)
