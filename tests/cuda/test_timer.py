"""The timer, on made-up launches."""

import itertools

import pytest

import tcwork as tc

try:
    from tcwork.cuda import device
    from tcwork.cuda.timer import summarize, time_call, time_in_turns
except ImportError:
    pass  # the mark skips these tests, with the reason

pytestmark = pytest.mark.torch


def test_the_timer_gives_medians_of_whole_calls():
    calls = [[("copy", 1.0), ("copy", 2.0), ("gemm", gemm)] for gemm in (10.0, 11.0, 12.0, 13.0, 500.0)]
    timing = summarize(calls, wall_us=40)
    assert [(k.name, k.gpu_us, k.launches) for k in timing.kernels] == [("copy", 3, 2), ("gemm", 12, 1)]
    assert (timing.gpu_us, timing.quartiles_us) == (15, (14, 16))


class FakeGpu:
    """Logs launches. A kernel takes half as long if the launch before it was not the clearing, whose name is "sum"."""

    def __init__(self):
        self.launched = []

    def clear(self):
        self.launched.append(("sum", 40.0))

    def launch(self, *kernels):
        is_cold = self.launched[-1:] == [("sum", 40.0)]
        self.launched += [(name, us if is_cold else us / 2) for name, us in kernels]

    def capture(self, call):
        start = len(self.launched)
        call()
        return self.launched[start:]


@pytest.fixture
def fake(monkeypatch):
    gpu = FakeGpu()
    monkeypatch.setattr(device, "l2_clearer", lambda: gpu.clear)
    return gpu


def test_each_timed_call_finds_l2_cleared_and_the_clearing_does_not_show(fake):
    timing = time_call(lambda: fake.launch(("sum", 2.0), ("gemm", 6.0)), lambda: None, fake.capture)
    assert [(k.name, k.gpu_us, k.launches) for k in timing.kernels] == [("sum", 2, 1), ("gemm", 6, 1)]
    assert timing.quartiles_us == (8, 8)


def test_the_wall_time_leaves_out_the_clearing(fake):
    before_capture = []

    def capture(call):
        before_capture.extend(fake.launched)
        return fake.capture(call)

    time_call(lambda: fake.launch(("gemm", 6.0)), lambda: None, capture)
    assert set(before_capture) == {("gemm", 3)}


def test_the_timer_captures_calls_one_by_one_where_they_differ(fake):
    names = itertools.cycle("ab")
    timing = time_call(lambda: fake.launch((next(names), 5.0)), lambda: None, fake.capture)
    assert (timing.gpu_us, {kernel.name for kernel in timing.kernels}) == (5, {"a", "b"})


def test_two_calls_are_timed_in_turns_each_after_a_clearing(fake):
    ours, theirs = (lambda: fake.launch(("sum", 1.0), ("ours", 5.0))), (lambda: fake.launch(("sum", 4.0)))
    assert time_in_turns(ours, theirs, 2, lambda: None, fake.capture) == [6, 4]
    assert [us for _, us in fake.launched[-10:]] == [40, 1, 5, 40, 4] * 2


@pytest.mark.parametrize("reported", [[], [("kernel", 0.0)] * 30, None], ids=["none", "zeros", "only the clearing"])
def test_without_kernel_times_the_timer_uses_events(monkeypatch, fake, reported):
    monkeypatch.setattr(device, "queued_times_us", lambda _call, count, before: [7.0 * (before == fake.clear)] * count)
    capture = fake.capture if reported is None else lambda _: reported
    timing = time_call(lambda: None, lambda: None, capture)
    assert (timing.kernels, timing.gpu_us, timing.quartiles_us) == ((), 7, (7, 7))
    assert time_in_turns(lambda: None, lambda: None, 1, lambda: None, capture) == [7, 7]


@pytest.mark.gpu
def test_weights_that_fit_in_l2_are_read_from_memory():
    result = tc.run(tc.Matmul(m=16, n=2048, k=4096, b_layout="col_major"))
    assert (result.correct, result.measurement.timing_method) == (True, "cold-l2")
    assert not any("at::native::reduce_kernel" in kernel.name for kernel in result.kernels)
    assert result.gpu_us > (result.bound_us or 0)


def test_a_timing_waits_until_the_clock_has_recovered():
    readings = iter([100, 117, 110, 102, 100, 99])
    gpu = device.Clock(lambda: next(readings))
    gpu.wait_for_full_speed()
    gpu.wait_for_full_speed()
    assert list(readings) == [100, 99]


def test_a_gpu_that_stays_slow_is_waited_for_only_once(monkeypatch):
    monkeypatch.setattr(device, "_LONGEST_WAIT_SECONDS", 0.02)
    count = itertools.count()
    gpu = device.Clock(lambda: 120 if next(count) else 100)
    gpu.wait_for_full_speed()
    gpu.wait_for_full_speed()
    before = next(count)
    gpu.wait_for_full_speed()
    assert next(count) == before + 2
