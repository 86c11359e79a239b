"""Tunes steps on the CPU, by a clock that the steps advance themselves. No real time is measured."""

import ctypes
import hashlib
import inspect
from contextlib import nullcontext

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from tcwork.auditing.capture.tensors import storage_id, tensors_in
from tcwork.auditing.capture.watcher import watching
from tcwork.auditing.undo.tensors import _written_by
from tcwork.cuda.flags import allows_tf32
from tcwork.model.measurement import Device, Measurement
from tcwork.tuning import Settings, graph_capture, graphs, runner
from tcwork.tuning.timing import Machine
from tcwork.tuning.tuner import tune_on

H100 = Device("NVIDIA H100 80GB HBM3", (9, 0), 132, 1980, 2**36)


class Clock:
    def __init__(self, noise=0.0, seed=0, tick=0.0):
        self._tick = tick  # the milliseconds that each reading takes
        # In native memory, where undoing a step does not turn it back.
        self._seconds, self._draws, self._noise, self._seed = ctypes.c_double(), ctypes.c_int(), noise, seed

    def __call__(self):
        self._seconds.value += self._tick / 1e3
        return self._seconds.value

    def spend(self, milliseconds):
        self._draws.value += 1
        uniform = hashlib.sha1(f"{self._seed} {self._draws.value}".encode()).digest()[0] / 127.5 - 1
        self._seconds.value += milliseconds / 1e3 * (1 + self._noise * uniform)


class FakeReplays:
    """Checks the wiring alone: it says that an odd size, or attention written out, takes ten times as long."""

    name = "live"

    def replay(self, workload):
        arguments = dict(workload.arguments)
        is_odd = any(arguments.get(name, 8) % 8 for name in ("m", "n", "k", "hidden_size"))
        return Measurement("ran", H100, gpu_us=10_000 if is_odd or arguments.get("backend") == "written-out" else 1000)


class CpuMachine(Machine):
    replays = FakeReplays()


def tune(step, clock, gpu=H100, device="cpu", **settings):
    """With the variables of its caller, as `tc.tune` has them."""
    caller = inspect.currentframe().f_back
    names = caller.f_globals | caller.f_locals
    arguments = CpuMachine(gpu, torch.empty(0, device=device).device, clock), step, Settings(**settings)
    return eval("_tune_on(*_arguments)", names | {"_tune_on": tune_on, "_arguments": arguments})


def charge(model, clock, **milliseconds):
    """Makes each call of a linear or convolutional layer take the time that is given for the way in which it runs."""

    def hook(layer, _inputs, output):
        ways = {
            "padded": hasattr(layer, "uses_padding"),
            "bf16": output.dtype == torch.bfloat16,
            "fp16": output.dtype == torch.float16,
            "channels_last": output.dim() == 4 and not output.is_contiguous(),
            "tf32": allows_tf32("matmul"),
        }
        active = {way for way, holds in ways.items() if holds}
        fitting = [time for name, time in milliseconds.items() if set(name.split("_and_")) <= active]
        clock.spend(fitting[-1] if fitting else milliseconds["plain"])

    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.register_forward_hook(hook)
    return model


def fake_graphs(monkeypatch):
    """Makes graphs on the CPU: a replay runs the captured operators on the captured tensors, and no other Python."""
    monkeypatch.setattr(graphs, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(runner, "_LONGEST_BURST", 1)  # which only keeps the tests short
    monkeypatch.setattr(graph_capture, "capture", _capture)
    monkeypatch.setattr(graph_capture, "new_stream", lambda device: device)
    monkeypatch.setattr(graph_capture, "on_stream", nullcontext)
    monkeypatch.setattr(graph_capture, "_noticing_waits", nullcontext)
    monkeypatch.setattr(graph_capture, "_has_room_for", lambda size: True)


def _capture(function, _stream):
    calls, overwritten, random_state = [], [], torch.get_rng_state()

    def record(operator, args, kwargs):
        inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs))
        overwritten.extend((tensor, tensor.clone()) for tensor in _written_by(operator, *inputs))
        output = operator(*args, **kwargs)
        # In inference mode, `reshape` and `to` arrive whole, and may copy.
        if not (operator.is_view and storage_id(tensors_in(output)[0]) == storage_id(args[0])):
            calls.append((operator, *inputs, [tensor.data for tensor in tensors_in(output)]))
        return output

    @torch.inference_mode(torch.is_inference_mode_enabled())
    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay():
        for operator, args, kwargs, outputs in calls:
            for kept, new in zip(outputs, tensors_in(operator(*args, **kwargs)), strict=True):
                kept.copy_(new)

    torch.clear_autocast_cache()
    with watching(record), graph_capture.as_in_a_capture():
        output = function()
    torch.clear_autocast_cache()
    for tensor, old in reversed(overwritten):  # a capture runs no kernel
        tensor.copy_(old)
    torch.set_rng_state(random_state)
    return output, replay


def assert_alike(train, replays, at_least):
    """`train` takes whether to use graphs, and gives all that it computed."""
    expected = train(False)
    torch.testing.assert_close(train(True), expected, rtol=1e-3, atol=1e-5)
    assert len(replays) >= at_least, list(graphs.outcomes)


def ids(entries):
    return [entry.id for entry in entries]
