"""What tc.tune keeps and rejects."""

import copy
import ctypes
import json
from functools import partial

import pytest

import tcwork as tc

try:
    import torch
    from torch import nn

    from tcwork.cuda.flags import allows_tf32
    from tcwork.tuning.report import tuning_from_dict
    from tcwork.tuning.timing import Race
    from tests.support.tuning import Clock, FakeReplays, charge, ids, tune
except ImportError:
    pass  # the mark skips these tests, with the reason

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("seed_and_flags")]


def mlp(clock, **milliseconds):
    return charge(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 32)), clock, **milliseconds)


def inference(net, x):
    def step():
        with torch.no_grad():
            return net(x)

    return step


def reasons(tuning):
    return {trial.id: trial.reason for trial in tuning.rejected}


def test_the_best_change_is_kept_and_its_lines_do_what_it_says(shown):
    clock = Clock()
    net, x = mlp(clock, plain=20, tf32=10, bf16=5), torch.randn(16, 64)
    step = inference(net, x)
    before = step()
    tuning = tune(step, clock)
    assert (ids(tuning.changes), reasons(tuning)) == (
        ["autocast-bf16"],
        {"tf32": "It adds nothing to the changes that were kept."},
    )
    assert (tuning.before_us, tuning.same_precision_us, tuning.after_us) == pytest.approx((40e3, 40e3, 10e3))
    assert 0 < tuning.changes[0].difference < 0.03
    assert "test_search.py" in tuning.changes[0].where
    assert torch.equal(step(), before)

    with tuning.applied():
        applied = step()
    assert torch.equal(step(), before)
    exec(tuning.code, {"torch": torch, "net": net})
    start = clock()
    assert torch.equal(step(), applied)
    assert (applied.dtype, clock() - start) == (torch.float32, pytest.approx(0.01))
    twin = copy.deepcopy(net)
    nn.init.zeros_(net[2].weight)
    assert torch.equal(twin(x), applied)

    stored = tuning_from_dict(json.loads(json.dumps(tuning.to_dict())))
    stored._ipython_display_()
    assert "4.00× faster" in shown.html
    assert len(shown.figures) == 1
    assert "wrap_forward(net, " in str(stored)
    with pytest.raises(tc.TcworkError, match="another process"):
        stored.applied()


@pytest.mark.parametrize("seed", range(8))
def test_noise_is_never_a_gain(seed):
    clock = Clock(noise=0.15, seed=seed)
    tuning = tune(inference(mlp(clock, plain=20), torch.randn(16, 64)), clock)
    assert (tuning.changes, tuning.code, tuning.after_us) == ([], "", tuning.before_us)
    assert len(tuning.rejected) == 2


def test_changes_that_pay_only_together_are_found():
    clock = Clock()
    net = charge(nn.Sequential(nn.Conv2d(8, 8, 3)), clock, plain=20, bf16_and_channels_last=5)
    tuning = tune(inference(net, torch.randn(2, 8, 9, 9)), clock)
    assert ids(tuning.changes) == ["channels-last", "autocast-bf16"]
    assert net[0].weight.is_contiguous()


def test_a_slower_change_is_rejected_and_a_far_slower_one_given_up():
    clock = Clock()
    net = charge(nn.Sequential(nn.Conv2d(8, 8, 3)), clock, plain=20, bf16=26, channels_last=4100)
    tuning = tune(inference(net, torch.randn(2, 8, 9, 9)), clock)
    assert reasons(tuning) == {
        "channels-last": "Given up: it took 205 times as long.",
        "autocast-bf16": "It is 30% slower.",
    }
    assert tuning.seconds < 10


def test_slow_first_calls_do_not_count():
    clock, planned = Clock(), ctypes.c_int()  # which no undo resets, as it does not cuDNN's plans
    net = mlp(clock, plain=20, bf16=5)

    def plan(_layer, _inputs, output):
        if output.dtype == torch.bfloat16 and planned.value < 2:
            planned.value += 1
            clock.spend(12000 / planned.value)

    net[0].register_forward_hook(plan)
    assert ids(tune(inference(net, torch.randn(16, 64)), clock).changes) == ["autocast-bf16"]


def test_a_gain_is_seen_through_outliers():
    baseline = [30.4, 30.6, 30.7, 30.5, 30.6, 30.2, 30.8, 45.5, 45.8, 58.3, 59.4, 30.2]
    assert Race(baseline, [26, 25, 31, 29.1, 28.7, 29.2, 32.8, 39.6, 37.2, 36.8, 32.6, 25.2]).is_won
    assert not Race(baseline, [0.97 * each for each in reversed(baseline)]).is_won


def test_integers_must_agree():
    clock, points = Clock(), 10 + 0.3 * torch.randn(256, 64)

    def step():
        scores = points @ points.T
        clock.spend(20 if scores.dtype == torch.float32 else 5)
        return scores.float().fill_diagonal_(0).argmax(1)

    tuning = tune(step, clock)
    assert tuning.changes == []
    assert "% of the integers in the output differ" in reasons(tuning)["autocast-bf16"]


def test_gradients_are_compared_where_the_loss_hides_an_error():
    class WrongGradient(nn.Module):
        def forward(self, x):
            return 2 * x - x.detach() if x.dtype == torch.bfloat16 else x

    clock, x = Clock(), torch.randn(16, 64)
    net = nn.Sequential(mlp(clock, plain=20, bf16=5), WrongGradient())
    tuning = tune(lambda: net(x).square().mean().backward(), clock)
    assert tuning.changes == []
    assert "the gradients" in reasons(tuning)["autocast-bf16"]


def test_a_tighter_tolerance_moves_to_fp16_and_then_to_the_same_precision():
    clock = Clock()
    step = inference(mlp(clock, plain=20, bf16=5, fp16=5), torch.randn(16, 64))
    assert ids(tune(step, clock, tolerance=0.0015).changes) == ["autocast-fp16"]
    assert ids(tune(step, clock, tolerance=0).changes) == []


def test_dropout_does_not_pass_for_an_error():
    clock, x = Clock(), torch.randn(4, 8, 9, 9)
    net = charge(nn.Sequential(nn.Conv2d(8, 8, 3), nn.Dropout(0.5)), clock, plain=20, channels_last=10)
    assert ids(tune(lambda: net(x).square().mean().backward(), clock).changes) == ["channels-last"]


def test_a_named_layer_is_padded_and_the_right_size_is_suggested():
    clock = Clock()
    net = nn.ModuleDict({"head": nn.Linear(512, 1001)}).bfloat16()
    charge(net, clock, plain=20, padded=16)
    x = torch.randn(256, 512).bfloat16()
    tuning = tune(lambda: net["head"](x), clock)
    assert (ids(tuning.changes), tuning.same_precision_us) == (["pad-1001"], pytest.approx(16e3))
    assert tuning.code.endswith('wrap_forward(net.head, "uses_padding", with_padding)')
    (suggestion,) = tuning.suggestions
    assert suggestion.line.startswith("layer = nn.Linear(512, 1008)")
    assert (suggestion.saved_us, suggestion.where[:5]) == (0, "head,")  # on the CPU, the host never waits
    assert "replay" in suggestion.method
    assert "takes the place of the padding" in suggestion.method
    assert type(net["head"]) is nn.Linear


def test_a_model_that_is_one_layer_gets_both_autocast_and_padding():
    clock, x = Clock(), torch.randn(16, 64)
    net = nn.Linear(64, 30)

    def step():
        clock.spend(20 - 10 * hasattr(net, "uses_autocast_bf16") - 5 * hasattr(net, "uses_padding"))
        return net(x).detach()

    plain, tuning = step(), tune(step, clock)
    assert ids(tuning.changes) == ["autocast-bf16", "pad-30"]
    exec(tuning.code, {"torch": torch, "net": net})
    assert torch.equal(step(), step().bfloat16().float())
    assert not torch.equal(step(), plain)


def test_layers_that_share_an_odd_size_are_one_edit():
    clock, x = Clock(), torch.randn(256, 512).bfloat16()
    net = nn.Sequential(nn.Linear(512, 1001), nn.Linear(1001, 512)).bfloat16()
    (edit,) = tune(inference(charge(net, clock, plain=20), x), clock).suggestions
    assert [line.split("  #")[0][8:] for line in edit.line.splitlines()] == [
        "nn.Linear(512, 1008)",
        "nn.Linear(1008, 512)",
    ]


def test_a_suggestion_adds_up_the_replays_of_all_its_calls():
    clock, (q, k, v) = Clock(), torch.randn(3, 2, 4, 257, 64).bfloat16()

    def saved_us(calls):
        step = lambda: (clock.spend(100), [(q @ k.mT / 8).softmax(-1) @ v for _ in range(calls)])[1]  # noqa: E731
        return tune(step, clock).suggestions[0].saved_us

    assert saved_us(3) == 3 * saved_us(1) > 0


def test_attention_written_out_is_suggested_and_not_padded():
    clock, (q, k, v) = Clock(), torch.randn(3, 2, 4, 257, 64).bfloat16()
    tuning = tune(lambda: (clock.spend(20), (q @ k.mT / 8).softmax(-1) @ v)[1], clock)
    assert (tuning.changes, ids(tuning.suggestions)) == ([], ["handwritten-attention"])


def test_attention_is_replayed_with_the_tf32_that_was_kept(monkeypatch):
    def step():
        clock.spend(10 if allows_tf32("matmul") else 20)
        return (q @ k.mT / 8).softmax(-1) @ v

    clock, (q, k, v), replayed = Clock(), torch.randn(3, 2, 4, 257, 64), []
    replay = FakeReplays.replay
    monkeypatch.setattr(FakeReplays, "replay", lambda self, work: replayed.append(work) or replay(self, work))
    assert ids(tune(step, clock).changes) == ["tf32"]
    assert [dict(work.arguments)["tf32"] for work in replayed] == [True, True]


def test_a_change_that_breaks_the_step_is_rejected_with_the_error():
    clock, x = Clock(), torch.randn(2, 8, 9, 9)
    net = charge(nn.Sequential(nn.Conv2d(8, 8, 3)), clock, plain=20, channels_last=5)
    net[0].register_forward_hook(lambda _layer, _inputs, output: output.view(2, -1))
    assert "raised RuntimeError: view size" in reasons(tune(lambda: net(x), clock))["channels-last"]


def test_matmuls_inside_another_operator_are_seen():
    clock, points = Clock(), torch.randn(64, 64)
    assert "tf32" in reasons(tune(lambda: (clock.spend(20), torch.cdist(points, points))[1], clock))


def test_only_what_the_gpu_has_is_tried(gpu):
    clock = Clock()
    step = inference(mlp(clock, plain=20, tf32=10, bf16=5, fp16=5), torch.randn(16, 64))
    on_a_t4 = tune(step, clock, gpu("T4"))
    assert ids(on_a_t4.changes) == ["autocast-fp16"]
    assert not {"tf32", "autocast-bf16"} & set(ids(on_a_t4.rejected))
    assert not allows_tf32("matmul")


@pytest.mark.parametrize("budget_s", [12, 16, 19, 22, 30])
def test_the_budget_is_kept(budget_s):
    clock = Clock()
    step = inference(mlp(clock, plain=500, tf32=250, bf16=100), torch.randn(16, 64))
    tuning = tune(step, clock, budget_s=budget_s)
    assert tuning.seconds <= budget_s
    assert "autocast-bf16" in ids(tuning.changes) or "time budget" in reasons(tuning)["autocast-bf16"]


def test_a_step_that_cannot_be_judged_gets_the_reason_and_no_advice():
    clock, x = Clock(), torch.randn(16, 64)
    net, batches = mlp(clock, plain=20, bf16=5), iter(torch.randn(100, 16, 64))
    for step, said in [
        (lambda: net(next(batches)), "advance the generator or iterator `batches`"),
        (lambda: net(x) * clock(), "does not repeat"),
        (lambda: net(x).log(), "first NaN comes from `log`"),
        (lambda: (clock.spend(1), x @ x.T, None)[2], "returns no tensor"),
        (lambda: clock.spend(1), "no PyTorch operator"),
        (lambda: mlp(clock, plain=20, bf16=5)(x), "builds its model anew"),
    ]:
        tuning = tune(step, clock)
        assert said in tuning.problem
        assert (tuning.changes, tuning.suggestions, tuning.code) == ([], [], "")


def test_accumulating_gradients_with_a_counter_is_noticed():
    clock, x, calls = Clock(), torch.randn(16, 64), []
    net = mlp(clock, plain=20, bf16=5)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def step():
        net(x).square().mean().backward()
        calls.append(None)
        if len(calls) % 8 == 0:
            optimizer.step()
            optimizer.zero_grad()

    tuning = tune(step, clock)
    assert (tuning.changes, "only some calls" in tuning.problem) == ([], True)


def test_results_are_compared_wherever_the_step_leaves_them():
    class Fragile(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = charge(nn.Linear(64, 64), clock, plain=20, bf16=5, fp16=5)

        def forward(self, x, offset=0.0):
            return self.layer(x + offset) - self.layer(torch.zeros_like(x) + offset)

    clock, x, predictions = Clock(), torch.randn(4096, 64), torch.zeros(4096, dtype=torch.long)
    net = Fragile()
    for step in (
        lambda: (net(x), net(x, 1000.0), None)[2],
        lambda: torch.distributions.Normal(net(x).float().mul(1e4).sin(), 1),
        lambda: (predictions.copy_(net(x).argmax(-1)), None)[1],
    ):
        assert tune(torch.no_grad()(step), clock).changes == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", ["partial", "script"])
def test_a_wrapped_or_scripted_model_gets_autocast_too(wrap):
    clock, net, x = Clock(), nn.Linear(64, 64), torch.randn(16, 64)
    if wrap == "partial":
        net.forward = partial(net.forward)
    else:
        net = torch.jit.script(net)
    (trial,) = (each for each in tune(lambda: (clock.spend(20), net(x))[1], clock).rejected if "bf16" in each.id)
    assert (trial.reason, 0 < trial.difference < 0.03) == ("It is no faster.", True)


def test_a_lambda_gets_a_with_block_in_which_weights_still_learn():
    clock, x, weight = Clock(), torch.randn(16, 64), torch.randn(64, 64, requires_grad=True)

    def multiply():
        output = x @ weight
        clock.spend(20 if output.dtype == torch.float32 else 5)
        return output

    tuning = tune(lambda: multiply(), clock)
    assert tuning.code.startswith('with torch.autocast("cpu", torch.bfloat16):')
    exec(tuning.code, {"torch": torch})
    with tuning.applied():
        assert multiply().dtype == torch.bfloat16
        nn.init.zeros_(weight)
        assert not multiply().any()


def test_lines_use_the_callers_names():
    class Trainer:
        def predict(self):
            return self.net(x)

    clock, x, trainer = Clock(), torch.randn(16, 64), Trainer()
    trainer.net = mine = mlp(clock, plain=20, bf16=5)
    assert "\nwrap_forward(trainer.net, " in tune(trainer.predict, clock).code
    assert "\nwrap_forward(mine, " in tune(partial(lambda net, x: net(x), mine, x), clock).code


def test_several_processes_are_refused_before_the_step_runs(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(tc.TcworkError, match="2 processes"):
        tc.tune(pytest.fail)


def test_bad_arguments_and_a_missing_gpu_get_a_message(monkeypatch):
    for subject, settings in [(3, {}), (nn.ReLU(), {}), (print, {"tolerance": "3%"}), (print, {"tolerance": 3})]:
        with pytest.raises(tc.BadInput):
            tc.tune(subject, **settings)
    monkeypatch.setattr("tcwork.tuning.find_gpu", lambda: None)
    with pytest.raises(tc.TcworkError, match="needs torch and a GPU"):
        tc.tune(pytest.fail)


def test_a_cell_is_tuned_by_what_it_assigns_and_assigns_once():
    from tcwork.ui.audit_magic import cell_as_step

    clock = Clock()
    names = {"net": mlp(clock, plain=20, bf16=5), "x": torch.randn(16, 64), "count": 0}
    step = cell_as_step("count += 1\ny = net(x)", "<cell>", names)
    tuning = eval("tune(step, clock)", names, {"tune": tune, "step": step, "clock": clock})
    assert (ids(tuning.changes), names["count"]) == (["autocast-bf16"], 1)
    assert torch.equal(names["y"], names["net"](names["x"]))
    assert "wrap_forward(net, " in tuning.code


def test_a_last_change_whose_gain_was_luck_is_not_kept():
    clock, x, stages = Clock(), torch.randn(16, 64), ctypes.c_int()
    net = nn.Linear(64, 30)

    def step():
        by_padding = hasattr(net, "uses_padding") * (1 if stages.value else -5)
        clock.spend(20 - 10 * hasattr(net, "uses_autocast_bf16") + by_padding)
        return net(x).detach()

    def progress(stage):
        stages.value += stage == "timing the result"

    tuning = tune(step, clock, progress=progress)
    assert (ids(tuning.changes), tuning.after_us) == (["autocast-bf16"], pytest.approx(10e3))
    assert reasons(tuning)["pad-30"] == "The gain did not show again in the final timing."
    assert "padding" not in tuning.code


def test_a_head_that_does_next_to_nothing_is_not_worth_a_trial():
    clock, x = Clock(), torch.randn(512, 256).bfloat16()
    body, head = charge(nn.ModuleList([nn.Linear(256, 256), nn.Linear(256, 3)]).bfloat16(), clock, plain=20)
    tuning = tune(torch.no_grad()(lambda: head(body(x)[:8])), clock)
    assert ids([*tuning.changes, *tuning.rejected]) == []


def test_autocast_that_narrows_nothing_is_not_kept_however_fast_it_seems():
    def step():
        clock.spend(20 - 10 * torch.is_autocast_enabled("cpu"))
        return torch.cdist(x, x + 1)

    clock, x = Clock(), torch.randn(64, 64)
    tuning = tune(step, clock)
    assert (tuning.changes, reasons(tuning)["autocast-bf16"]) == ([], "It leaves these operators in fp32.")
