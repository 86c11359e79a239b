"""The worker process and the live source, with a stand-in for the GPU."""

import os
import signal
import subprocess
import sys
import threading

import pytest

import tcwork as tc
from tcwork.kinds.attention.experiment import CHAINED
from tcwork.kinds.conv.experiment import INT8
from tcwork.kinds.operators import Workload
from tcwork.model.errors import OutOfGpuMemory
from tcwork.results.result import run_on, stages
from tcwork.sources.choice import imposed, replay_source
from tcwork.sources.worker.client import Worker
from tcwork.ui.results import result_report
from tests.support.fake_worker import DAWDLES, DIES, FILLS_THE_GPU, HAS_A_BUG, LACKS_A_PACKAGE, as_if_timed_today
from tests.support.processes import has_ended

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the worker runs on Linux")


@pytest.fixture(autouse=True)
def _tell_pid(monkeypatch):
    monkeypatch.setenv("FAKE_PID", "1")


def pid_of(worker):
    return int(worker.device().versions["pid"])


def test_it_stays_warm_in_a_session_of_its_own(fake_live):
    first = pid_of(fake_live.worker)
    assert run_on(tc.Conv(), fake_live).source == "live"
    assert pid_of(fake_live.worker) == first == os.getpgid(first)


@pytest.mark.parametrize(
    ("experiment", "reason"), [(tc.Conv(n=DIES), "ended with status 7"), (tc.Wmma(offset=1), "MISALIGNED")]
)
def test_a_crash_is_a_result_and_the_next_run_works(fake_live, experiment, reason):
    first = pid_of(fake_live.worker)
    crashed = run_on(experiment, fake_live)
    assert crashed.status == "crashed"
    assert reason in crashed.reason
    assert run_on(tc.Conv(), fake_live).correct
    assert has_ended(first)


def test_a_time_out_is_a_result_and_the_next_run_works(fake_live):
    worker = Worker("tests.support.fake_worker", run_seconds=2)
    first = pid_of(worker)
    late = worker.measure(tc.Conv(n=DAWDLES))
    assert (late.status, late.reason) == ("crashed", "No answer within 2 s, so the worker was stopped.")
    assert has_ended(first)
    assert worker.measure(tc.Conv()).correct
    worker.close()


def test_an_interrupt_leaves_no_late_reply_behind(fake_live):
    first = pid_of(fake_live.worker)
    threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fake_live.worker.measure(tc.Conv(n=DAWDLES))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert has_ended(first)
    assert fake_live.worker.measure(tc.GraphMatmul(k=1, engine=0)).status == "refused"


def test_an_idle_worker_leaves_and_is_replaced(fake_live, monkeypatch):
    monkeypatch.setenv("FAKE_IDLE", "0.2")
    assert has_ended(pid_of(fake_live.worker))
    monkeypatch.delenv("FAKE_IDLE")
    assert fake_live.worker.measure(tc.Conv()).correct


def test_it_does_not_outlive_a_killed_notebook(fake_live):
    program = (
        "import os; from tcwork.sources.worker.client import Worker; worker = Worker('tests.support.fake_worker');"
        "print(worker.device().versions['pid'], flush=True); os.kill(os.getpid(), 9)"
    )
    assert has_ended(int(subprocess.run([sys.executable, "-c", program], capture_output=True).stdout))


@pytest.mark.parametrize(("n", "message"), [(HAS_A_BUG, "KeyError: 'ours'"), (LACKS_A_PACKAGE, "cupy.*tcwork doctor")])
def test_our_own_faults_are_errors_not_refusals(fake_live, n, message):
    with pytest.raises(tc.TcworkError, match=message):
        run_on(tc.Conv(n=n), fake_live)
    assert run_on(tc.Conv(), fake_live).correct


SECOND_LAYER = Workload.of(  # of lesson 08's network, backward
    "conv",
    **{"n": 16, "c": 128, "k": 256, "groups": 1, "extents": (128, 128), "window": (3, 3), "stride": (2, 2)},
    **{"padding": (1, 1), "dilation": (1, 1), "output_padding": (0, 0), "is_transposed": False, "bias": False},
    **{"gradients": (True, True, False), "dtype": "bf16", "layout": "NCHW", "tf32": True, "cudnn": True},
)


def test_a_replay_reaches_the_worker_with_its_tuples_and_flags(fake_live):
    assert fake_live.count_replay(SECOND_LAYER) == {repr(SECOND_LAYER): True}
    timed = fake_live.replay(SECOND_LAYER)
    assert timed == as_if_timed_today(replay_source().replay(SECOND_LAYER))
    assert timed.gpu_us == pytest.approx(sum(kernel.gpu_us for kernel in timed.kernels), rel=0.05)


def test_a_replay_that_does_not_fit_has_an_error_of_its_own(fake_live):
    with pytest.raises(OutOfGpuMemory):
        fake_live.replay(SECOND_LAYER.changed({"n": FILLS_THE_GPU}))
    with pytest.raises(tc.TcworkError, match="lacks the replay"):
        fake_live.replay(SECOND_LAYER.changed({"n": 3}))


def test_broken_libraries_are_named(fake_live, monkeypatch):
    monkeypatch.setenv("FAKE_BROKEN", "1")
    with pytest.raises(tc.TcworkError, match=r"libcudnn\.so\.9.*tcwork doctor"):
        run_on(tc.Conv(), fake_live)


def test_timing_comes_first_and_counters_are_read_once_a_kernel(fake_live):
    assert [result.evidence for result in stages(tc.Matmul(), fake_live)] == ["rate", "counters"]
    assert [result.evidence for result in stages(tc.Matmul(), fake_live)] == ["counters"]


def test_refused_counters_leave_weaker_evidence(fake_live, monkeypatch):
    monkeypatch.setenv("FAKE_DENIED", "1")
    assert run_on(tc.Matmul(), fake_live).evidence == "rate"
    assert fake_live.counters_problem.is_permanent


def test_a_context_lost_while_counting_leaves_the_timing_and_costs_only_the_worker(fake_live, monkeypatch):
    monkeypatch.setenv("FAKE_FAILED_READING", "lost context")
    result = run_on(tc.Matmul(), fake_live)
    assert (result.status, result.evidence) == ("ran", "rate")
    monkeypatch.delenv("FAKE_FAILED_READING")
    assert run_on(tc.Matmul(), fake_live).evidence == "counters"


def test_a_bug_while_counting_is_still_reported(fake_live, monkeypatch):
    monkeypatch.setenv("FAKE_FAILED_READING", "live context")
    with pytest.raises(tc.TcworkError, match="RuntimeError"):
        run_on(tc.Matmul(), fake_live)


def test_a_fix_that_needs_a_missing_package_is_passed_over(fake_live, monkeypatch):
    monkeypatch.setenv("FAKE_LACKS", "split")
    assert tc.run(CHAINED.replace(head_dim=128)).fix().changes["path"] == "split"
    assert run_on(CHAINED.replace(head_dim=128), fake_live).fix().changes["path"] == "sdpa"


def test_a_timing_on_a_shared_gpu_says_so_wherever_it_is_shown(fake_live, monkeypatch, shown):
    def forms():
        result = tc.run(INT8.replace(c=132))
        for displayed in (result, result.fix(), tc.run(INT8).fix(), tc.compare(INT8)):
            shown.html = ""
            displayed._ipython_display_()
            yield shown.html
        yield from (result_report(result, result.fix()), str(result.to_dict()["warnings"]))

    with imposed(fake_live):
        assert not any("Another process" in text for text in forms())
        monkeypatch.setenv("FAKE_SHARED", "1")
        fake_live.worker.close()
        assert all("Another process" in text for text in forms())
