"""GPUs with little memory, and slow ones."""

import subprocess
import sys

import pytest

import tcwork as tc
from tcwork.commands.record import quick_experiments
from tcwork.course import network, traces
from tcwork.kinds.gemm.experiment import OUR_RUNGS
from tcwork.kinds.gemm.races import RACES
from tcwork.sources.choice import replay_source
from tcwork.sources.worker.client import RUN_SECONDS
from tests.support.crowded_gpu import crowded_gpu
from tests.support.lessons import PATHS

SLOWER, FP64_PER_SECOND = 20, 0.2e12
CALLS_BESIDES_THE_TIMED = 5  # the first, two for the check, and the warm-up


def test_every_preset_and_answer_fits_beside_a_context_in_3_gib():
    assert [experiment for experiment in quick_experiments() if experiment.memory_bytes > 1.6 * 2**30] == []


def test_no_request_of_the_lessons_outlasts_the_limit_on_a_slow_gpu():
    for result in filter(lambda result: result.gpu_us, map(tc.run, quick_experiments())):
        in_fp64 = result.experiment.operations / FP64_PER_SECOND
        call = max(SLOWER * result.gpu_us / 1e6, in_fp64 if result.experiment.math_dtype == "fp64" else 0)
        assert in_fp64 + call * (CALLS_BESIDES_THE_TIMED + result.measurement.timed_calls) < RUN_SECONDS, result

    for (m, n, k), probe in RACES.items():
        assert len(probe.parts) == len(OUR_RUNGS)
        slowest = SLOWER * max(map(sum, replay_source().probe(probe).values.values())) / 1e6
        assert 2 * m * n * k / FP64_PER_SECOND + slowest * (3 + 3 * (2 + 3)) < RUN_SECONDS, probe.name

    steps = replay_source().probe(network.STEPS).values
    assert len(network.STEPS.parts) == len(steps)
    assert 2 * 25 * SLOWER * max(step["wall_us"] for step in steps.values()) / 1e6 < RUN_SECONDS


def test_a_probe_in_parts_is_one_request_each_and_shows_progress(fake_live, monkeypatch):
    asked, said = [], []

    def answer(request, answer_type):
        asked.append(request.text)
        return answer_type(replay_source().device(), {len(asked): 1}, gpu_was_shared=len(asked) == 2)

    monkeypatch.setattr(fake_live.worker, "_ask", answer)
    probe = next(iter(RACES.values()))
    reading = fake_live.probe(probe, said.append)
    assert tuple(asked) == probe.parts
    assert (len(reading.values), reading.gpu_was_shared, said[1]) == (19, True, "part 2 of 19")


@pytest.mark.torch
@pytest.mark.parametrize(("free_gib", "batch"), [(70, 16), (6, 8), (1.8, 2), (0.5, 1)])
def test_the_networks_batch_leaves_room_for_its_weights_and_the_libraries(monkeypatch, free_gib, batch):
    from tcwork.course import tagger

    assert f"WORDS = {traces.FULL_BATCH}, " in network.NETWORK_SOURCE
    monkeypatch.setattr(tagger, "BATCH", traces.FULL_BATCH)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (free_gib * 2**30, 80 * 2**30))
    assert traces.fit_batch.__wrapped__() == batch


def test_making_room_rests_a_running_worker_and_starts_none(fake_live, monkeypatch):
    worker, rested = fake_live.worker, []
    monkeypatch.setattr(worker, "free_memory", lambda: rested.append(True))
    worker.close()
    worker.make_room()
    assert (rested, worker._process) == ([], None)
    worker.measure(tc.Conv())
    worker.make_room()
    assert rested == [True]


# These also hold a CUDA context in the notebook's own process, which another lesson's kernel would not have.
WITH_OWN_STEPS = [name for name in PATHS if name.startswith(("08", "10", "13"))]
# After these, the worker keeps the libraries of Triton and torch.compile.
ALONE = [*WITH_OWN_STEPS, *(name for name in PATHS if name.startswith(("11", "12")))]
SITTINGS = [[name for name in PATHS if name not in ALONE], *([name] for name in ALONE)]


@pytest.mark.gpu
@pytest.mark.parametrize("notebooks", SITTINGS, ids=lambda names: names[0][:2])
def test_every_lesson_exercise_and_preset_runs_live_with_3_gib_free(notebooks):
    command = [sys.executable, "-m", "tests.support.whole_course", *notebooks]
    with crowded_gpu(free_bytes=3 * 2**30):
        done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-3000:]
