"""`tc.watch` finds the iterations of a loop, changes nothing, and names a slow data loader."""

import functools
import io
import logging
import random
import sys
import time
import warnings

import pytest

import tcwork as tc
from tcwork.auditing.step_findings import step_rows
from tcwork.diagnosis.rules import diagnose
from tcwork.diagnosis.step_modes import LoaderObservation
from tcwork.profiles.files import read_profile

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch
nn, data = torch.nn, torch.utils.data


class Slow(data.Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.randn(64)


def train(batches, *, accumulates=1, critic_steps=0, device="cpu"):
    torch.manual_seed(0)
    model, critic = nn.Linear(64, 64, device=device), nn.Linear(64, 1, device=device)
    optimizer, of_the_critic = (torch.optim.SGD(each.parameters(), 0.01) for each in (model, critic))
    for number, x in enumerate(batches, 1):
        for _ in range(critic_steps):
            critic(x.to(device)).mean().backward()
            of_the_critic.step()
        nn.functional.dropout(model(x.to(device))).square().mean().backward()
        if number % accumulates == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model.weight.tolist(), torch.rand(1).item()


def captured(loop):
    from tcwork.auditing.capture.loop import LoopCapture

    capture = LoopCapture()
    with capture.capturing():
        result = loop()
    return capture, result


@pytest.mark.parametrize(
    ("options", "products"),
    [({}, 1), ({"accumulates": 3}, 3), ({"critic_steps": 2}, 3)],
    ids=["plain", "summed", "GAN"],
)
def test_one_whole_iteration_is_profiled_and_nothing_changes(options, products):
    hooks = nn.Module.__call__, torch.autograd.backward, data.DataLoader.__iter__
    batches = torch.randn(111, 4, 64)
    capture, result = captured(lambda: train(batches, **options))
    assert capture.is_done
    assert capture.capture().trace.count(b'"name": "aten::addmm"') == products
    assert result == train(batches, **options)
    assert hooks == (nn.Module.__call__, torch.autograd.backward, data.DataLoader.__iter__)


@pytest.mark.parametrize("calls", [0, 1, 3, 30])
def test_inference_and_short_blocks_give_a_profile_too(calls):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.ones(2, 8)
    capture = captured(lambda: [x @ x.T, *(model(x) for _ in range(calls))])[0].capture()
    assert (
        capture.trace.count(b'"name": "aten::addmm"') == {0: 0, 1: 4, 3: 8, 30: 2}[calls]
    )  # the observer doubles each
    assert bool(capture.warnings) == (calls < 30)


def test_a_range_of_the_users_may_outlast_a_profile():
    def loop():
        for length in (3, 2, 9):
            with torch.profiler.record_function("epoch"):
                for _ in range(length):
                    model(torch.ones(1, 2))

    model = nn.Linear(2, 2)
    assert captured(loop)[0].capture().trace.count(b'"name": "aten::addmm"') == 1


def test_a_loop_that_starts_its_own_profiler_goes_on():
    def loop():
        model(torch.ones(2)), model(torch.ones(2))
        with torch.autograd.profiler.profile(use_kineto=True) as own:
            model(torch.ones(2)), model(torch.ones(2))
        return own

    model = nn.Linear(2, 2)
    capture, own = captured(loop)
    assert "aten::linear" in [event.name for event in own.function_events]
    assert "torch.profiler is running too" in capture.capture().warnings[0]


def test_a_new_optimizer_in_each_iteration_does_not_keep_the_loop_observed():
    def loop():
        optimizers = [torch.optim.SGD([weight]) for _ in range(90)]
        for optimizer in optimizers:
            optimizer.step()

    weight = nn.Parameter(torch.ones(1))
    assert captured(loop)[0].count > 0


def test_an_error_in_the_loop_leaves_no_profiler_or_hook():
    with pytest.raises(RuntimeError, match="shapes"):
        captured(lambda: train([torch.ones(4, 64), torch.ones(4, 3)]))
    assert not torch.autograd._profiler_enabled()
    assert not torch._C._len_torch_dispatch_stack()


def test_the_wait_for_a_loader_is_a_finding():
    capture, _ = captured(lambda: train(data.DataLoader(Slow(), 4)))
    rows = step_rows(read_profile(capture.capture().trace))
    assert [finding.id for row in rows for finding in row.findings] == ["data-loader"]


def advice(dataset, **facts):
    from tcwork.auditing.capture.loaders import loader_notes

    notes = loader_notes(data.DataLoader(dataset), 22_000, 36_000) | {"cores": 16, "idle_us": 22_000} | facts
    return [finding.line for finding in diagnose(LoaderObservation(notes, "ran"), own_rules_only=True)]


def test_the_advised_workers_run_as_printed():
    (line,) = advice(Slow())
    assert line.startswith("num_workers=4, pin_memory=True  #")
    with warnings.catch_warnings(action="ignore"):  # about the cores of this machine
        assert eval(f"data.DataLoader(Slow(), {line}\n)").num_workers == 4
    assert advice(Slow(), idle_us=1000) == []
    assert advice(Slow(), workers=15) == [""]


SAMPLES, load, NOISE, LOG = {}, functools.cache(abs), random.Random(0), logging.Logger("data")
LOG.addHandler(logging.StreamHandler(io.StringIO()))


def noisy(value):
    return value + NOISE.random()


def test_a_logger_or_a_librarys_generator_is_no_obstacle_to_workers():
    class Logged(Slow):
        def __getitem__(self, index):
            LOG.info("loading"), print(index, file=sys.stderr)
            return index + random.random() + torch.rand(())

    assert advice(Logged()) == advice(Slow())


def test_workers_are_not_advised_where_they_would_change_the_data(tmp_path):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(4))

    class Cached(Slow):
        def __getitem__(self, index):
            self.cache[index] = index
            return index

    class ThroughAFunction(Slow):
        def __getitem__(self, index):
            return load(index)

    class ThroughAMethod(Slow):
        def __getitem__(self, index):
            return self.read(index)

        def read(self, index):
            return SAMPLES.setdefault(index, index)

    class Simulated(Slow):
        def __getitem__(self, index):
            return noisy(index)

    load(0), load(1)
    generator = torch.Generator()
    with (tmp_path / "samples").open("w") as file:
        for dataset in (
            Stream(),
            Cached(cache={}),
            ThroughAFunction(),
            ThroughAMethod(),
            data.Subset(Slow(file=file), [0]),
            Slow(augment=Slow(rng=generator)),
            Slow(augment=lambda x: x + torch.rand((), generator=generator)),
            Slow(augment=functools.partial(noisy)),
            data.Subset(data.ConcatDataset([Simulated()]), [0]),
        ):
            assert advice(dataset) == [""]


@pytest.mark.gpu
def test_a_watched_loop_on_a_gpu_is_audited_and_unchanged():
    with tc.watch() as watched:
        result = train(data.DataLoader(Slow(), 2), device="cuda")
    assert result == train(data.DataLoader(Slow(), 2), device="cuda")
    assert watched.audit.findings[0].id == "data-loader"
    assert watched.audit.gpu_us > 0
    assert any("test_watch.py" in row.where for row in watched.audit.rows if row.could_use)
    assert "Nothing was repeated" in str(watched.audit)


@pytest.mark.gpu
def test_a_step_that_fetches_its_batch_is_told_of_its_loader():
    model, batches = nn.Linear(64, 64).cuda(), iter(data.DataLoader(Slow(), 8))
    assert "data-loader" in [finding.id for finding in tc.audit(lambda: model(next(batches).cuda())).findings]
