"""Nothing is lost: after tuning, everything is as it would be after one plain call."""

import ctypes
import gc
import random

import numpy as np
import pytest

import tcwork as tc

try:
    import torch
    from torch import nn

    from tcwork.cuda.flags import keeping_flags
    from tests.support.tuning import Clock, charge, ids, tune
except ImportError:
    pass  # the marks skip these tests, with the reason


class Training:
    """With every kind of state that a training loop has."""

    def __init__(self, device, clock, accumulates=False, **optimizer_settings):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        layers = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.Dropout(0.2), nn.Flatten(), nn.Linear(16 * 36, 33)
        self.model = charge(nn.Sequential(*layers), clock, plain=20, tf32=15, channels_last=10, bf16=5).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, **optimizer_settings)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.scaler = torch.amp.GradScaler(device, growth_interval=2)
        self.generator = torch.Generator(device).manual_seed(1)
        self.images, self.average = torch.randn(8, 8, 8, 8, device=device), torch.zeros((), device=device)
        self.accumulates, self.fail_at, self.error = accumulates, None, None
        self.calls = ctypes.c_int()  # which tcwork cannot put back

    def step(self):
        self.calls.value += 1
        noise = torch.randn(self.images.shape, generator=self.generator, device=self.images.device)
        loss = self.model(self.images + noise * random.random() * np.random.rand()).square().mean()
        if not self.accumulates:
            self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        if self.calls.value == self.fail_at:
            raise self.error
        self.scaler.update()
        self.scheduler.step()
        self.average.lerp_(loss.detach(), 0.1)
        return loss.detach()

    def state(self):
        tensors = [*self.model.state_dict().values(), *(weight.grad for weight in self.model.parameters())]
        tensors += [value for state in self.optimizer.state.values() for value in state.values()]
        tensors += [self.average, self.generator.get_state(), torch.get_rng_state()]
        tensors += [torch.cuda.get_rng_state()] if self.images.is_cuda else []
        return (
            [(tensor.tolist(), tensor.stride(), tensor.dtype) for tensor in tensors],
            (self.optimizer.param_groups[0]["lr"], self.scheduler.state_dict(), self.scaler.state_dict()),
            (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
            (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32, torch.is_grad_enabled()),
            [(type(layer), "forward" in vars(layer), len(layer._forward_hooks)) for layer in self.model.modules()],
        )


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.torch), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with keeping_flags():
        torch.backends.cudnn.deterministic = True
        yield request.param


def tuned(training, clock, device):
    return tune(training.step, clock) if device == "cpu" else tc.tune(training.step)


def after_plain_calls(count, *arguments, **settings):
    training = Training(*arguments, **settings)
    for _ in range(count):
        training.step()
    return training.state()


@pytest.mark.parametrize("settings", [{}, {"accumulates": True}, {"fused": True}], ids=str)
def test_tuning_leaves_what_one_call_leaves_and_training_goes_on_alike(device, settings):
    clock = Clock()
    expected = [after_plain_calls(count, device, clock, **settings) for count in (1, 3)]
    training = Training(device, clock, **settings)
    tuning = tuned(training, clock, device)
    assert (tuning.problem, tuning.runs) == (None, training.calls.value)
    assert "channels-last" in ids([*tuning.changes, *tuning.rejected])
    assert training.state() == expected[0]
    training.step()
    training.step()
    assert training.state() == expected[1]


@pytest.mark.parametrize(
    ("error", "call"), [(ValueError, 2), (ValueError, 4), *((KeyboardInterrupt, n) for n in (3, 8, 19))]
)
def test_so_does_an_exception_or_an_interrupt(device, error, call):
    clock = Clock()
    expected = after_plain_calls(1, device, clock)
    training = Training(device, clock)
    training.fail_at, training.error = call, error()
    with pytest.raises(error):
        tuned(training, clock, device)
    assert training.state() == expected


@pytest.mark.torch
def test_training_inside_applied_is_kept_and_the_changes_are_not():
    clock = Clock()
    training = Training("cpu", clock, fused=True)
    tuning, weight = tune(training.step, clock), training.model[0].weight
    before = weight.detach().clone()
    with tuning.applied():
        start = clock()
        training.step()
        assert clock() - start == pytest.approx(tuning.after_us / 1e6)
    assert not training.model[0]._forward_pre_hooks
    assert not torch.equal(weight, before)


@pytest.mark.torch
@pytest.mark.parametrize(
    "line",
    [
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.cudnn.allow_tf32 = False",
        "pass",
    ],
)
def test_flags_come_back_whichever_interface_set_them(line):
    from tcwork.cuda.flags import reset_flags

    def read(getter):
        try:
            return eval(getter)
        except RuntimeError:
            return "raises"

    owners = ("cuda.matmul", "cudnn", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul")
    getters = [f"torch.backends.{owner}.fp32_precision" for owner in owners]
    getters += ["torch.get_float32_matmul_precision()", *(f"torch.backends.{x}.allow_tf32" for x in owners[:2])]
    with keeping_flags():
        exec(line)
        before = list(map(read, getters))
        with keeping_flags():
            reset_flags()
            torch.set_float32_matmul_precision("high")
        assert list(map(read, getters)) == before


def outside_a_module():
    """Averages of a weight, kept in every ordinary way, and sparse optimizer state."""
    clock, calls = Clock(), []
    torch.manual_seed(0)
    net = charge(nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.Linear(8, 8)), clock, plain=2, bf16=1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
    weight, total = net[1].weight, torch.zeros(())
    averages = {name: weight.detach().clone() for name in ("rarely", "data", "assigned")}

    def step():
        nonlocal total
        calls.append(None)
        loss = net(torch.arange(4)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        total = total + loss.detach()
        if len(calls) % 8 == 0:
            averages["rarely"].lerp_(weight.detach(), 0.1)
        averages["data"].data = 0.9 * averages["data"] + 0.1 * weight.data
        averages["assigned"] = 0.9 * averages["assigned"] + 0.1 * weight.data

    def state():
        momentum = optimizer.state[net[0].weight]["momentum_buffer"]
        return [x.to_dense().tolist() for x in (total, momentum, net[0].weight.grad, *averages.values())]

    return clock, step, state


@pytest.mark.torch
def test_tensors_in_the_steps_own_variables_come_back():
    _, step, expected = outside_a_module()
    step()
    clock, step, state = outside_a_module()
    tuning = tune(step, clock)
    assert (state(), tuning.problem) == (expected(), None)
    assert tuning.warnings == []


@pytest.mark.torch
def test_pasted_lines_keep_a_fused_optimizer_right():
    def weight_after_pasting(is_pasted):
        clock = Clock()
        training = Training("cpu", clock, fused=True)
        code = tune(lambda: training.step(), clock, tolerance=1e-3).changes[0].line
        assert "channels_last" in code
        exec(code if is_pasted else "", {"torch": torch, "training": training})
        training.model[2].p = 0
        training.step()
        return training.model[0].weight

    torch.testing.assert_close(weight_after_pasting(True), weight_after_pasting(False), atol=1e-4, rtol=0)


@pytest.mark.torch
def test_the_copies_of_the_weights_are_freed_without_a_garbage_collection():
    def copies_as_bytes():
        return {id(each) for each in gc.get_objects() if type(each) is torch.Tensor and each.numel() == 4 * 333 * 64}

    layer, x, clock = nn.Linear(64, 333), torch.randn(8, 64), Clock()
    optimizer = torch.optim.Adam(layer.parameters())

    def step():
        layer(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        clock.spend(10)

    step()
    gc.disable()
    try:
        before = copies_as_bytes()
        assert tune(step, clock).runs > 1
        assert copies_as_bytes() == before
    finally:
        gc.enable()
