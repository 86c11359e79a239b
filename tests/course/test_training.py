"""Lesson 13: its cells live and from a recording, and whether the figures bear out its prose."""

import dataclasses
import math
import re
from itertools import pairwise

import pytest

import tcwork as tc
from tcwork.commands import cli
from tcwork.course import examples, show, traces
from tcwork.course.recorded_cells import MAGIC, cells_probe
from tcwork.course.rehearsal import cells, rehearse, run_cells
from tcwork.model.measurement import OLDER_CODE
from tcwork.sources.choice import current_source, imposed, replay_source, source_named
from tcwork.sources.recording import Recording, Replay
from tests.support.lessons import PATHS

NOTEBOOK = PATHS["13-training.ipynb"]
OPENING, *OTHERS = cells(NOTEBOOK, "code")
STEPS = [cell for cell in OTHERS if cell.startswith(MAGIC)]
(GEMMS,) = (cell for cell in OTHERS if cell.startswith("def gemms"))
FROM_THE_H100 = "Recorded on NVIDIA H100 80GB HBM3, from the code in this cell"


@pytest.fixture
def _recorded(monkeypatch):
    monkeypatch.setenv("TCWORK_MODE", "replay")


def test_the_figures_bear_out_the_prose(on_hopper):
    reading = current_source().probe(cells_probe())
    assert OLDER_CODE not in reading.warnings
    (failed,), (rates, unchanged), (mixed,), (sizes,), (scaled,), (scales,), _ = reading.values.values()

    last = {name: run[-1] / failed["fp32"][-1] for name, run in (failed | mixed | scaled).items()}
    assert min(last["model.bfloat16()"], last["autocast to fp16"]) > 5
    assert [last["autocast to bf16"], last["with GradScaler"]] == pytest.approx([1, 1], abs=0.05)
    assert failed["autocast to fp16"][-1] == pytest.approx(failed["autocast to fp16"][-50], rel=0.05)
    assert max(unchanged["fp32"]) < 0.005 < 0.5 < unchanged["bf16"][rates.index(5e-5)]

    at_first, stalled, rescaled = (
        sum(count for exponent, count in zip(*histogram, strict=True) if exponent < -25) / sum(histogram[1])
        for histogram in sizes.values()
    )
    assert rescaled < 0.001 < at_first < 0.5 < stalled
    assert scales[0] == 65536
    assert {following / scale for scale, following in pairwise(scales)} == {0.5, 1, 2}


def test_the_recorded_times_bear_out_the_prose():
    *_, (_, times) = replay_source().probe(cells_probe()).values.values()
    (launching, narrow), *_, (wide_launching, wide) = times["fp32"]
    assert narrow < 1.2 * launching
    assert sum(us for _, us in times["AMP"][:3]) > sum(us for _, us in times["fp32"][:3])
    assert wide > 2 * max(wide_launching, times["AMP"][-1][1])


@pytest.mark.usefixtures("_recorded")
def test_a_comment_is_no_change_and_an_edited_cell_shows_no_recording(shown):
    run_cells([OPENING, STEPS[0].replace("\ndef", "\n# Mine\ndef")])
    assert (FROM_THE_H100 in shown.html, "needs a GPU" in shown.html) == (True, False)
    run_cells([OPENING, STEPS[0].replace("lr=5e-5", "lr=1e-3")])
    assert (shown.html.count(FROM_THE_H100), "needs a GPU" in shown.html) == (1, True)


@pytest.mark.usefixtures("_recorded")
def test_a_cell_whose_earlier_cells_have_changed_since_the_recording_says_so(monkeypatch, shown):
    changed = dataclasses.replace(cells_probe(), text=cells_probe().text.replace("8192", "4096"))
    monkeypatch.setattr("tcwork.course.recorded_cells.cells_probe", lambda: changed)
    run_cells([OPENING, STEPS[1]])
    assert "recorded with an earlier version" in shown.html


def test_a_recording_without_the_lesson_shows_the_shipped_training_runs_and_no_times_of_its_own(shown, tmp_path):
    with imposed(Replay(Recording(source_named("H200").device(), "2026-01-01", tmp_path / "empty.json"))):
        rehearse(NOTEBOOK)
        *_, three = run_cells([OPENING, GEMMS, "tc.compare(gemms())"])
    assert shown.html.count(FROM_THE_H100) == len(STEPS)
    assert {(result.device.name, result.gpu_us) for result in three} == {("NVIDIA H200", None)}


def test_the_tables_count_what_fp16_loses_and_what_the_scaler_skips(shown):
    show.gradient_sizes({"dY": ([-26, -25, -15, -14, 15, 16], [1, 2, 4, 8, 16, 69])})
    assert re.findall(r"[\d.]+%(?=<)", shown.html) == ["1.0%", "6.0%", "24.0%", "69.0%"]
    show.loss_scale([4, 8, 4, 2, 2])
    assert "skipped 2 of 4 steps" in shown.html
    show.losses({"fp32": [1, 0.5], "<b>half": [1, float("nan")]})
    assert ("&lt;b&gt;half" in shown.html, "nan" in shown.html.lower()) == (True, True)


def test_an_odd_layer_size_misaligns_all_three_gemms_and_an_odd_batch_none(on_hopper, shown):
    run_cells([OPENING, GEMMS, *(cell for cell in OTHERS if cell.startswith("odd ="))])
    rows = re.findall(r"<td[^>]*>\d+ (\w+): (.*?)</tr>", shown.html, re.S)
    assert [size for size, row in rows if "align1" in row] == 3 * ["inputs"] + 3 * ["outputs"]
    assert len(rows) == 9


@pytest.mark.torch
@pytest.mark.usefixtures("_recorded")
def test_the_three_gemms_are_those_that_a_linear_layer_runs():
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    ran = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.mm.default:
                a, b = args
                ran.append((*a.shape, b.shape[1], *("row_major" if x.is_contiguous() else "col_major" for x in args)))
            return operator(*args, **(kwargs or {}))

    layer, x, dy = torch.nn.Linear(3, 7, bias=False), torch.ones(5, 3, requires_grad=True), torch.ones(5, 7)
    with Watch():
        layer(x).backward(dy)
    gemms = run_cells([OPENING, GEMMS, "gemms(tokens=5, inputs=3, outputs=7)"])[-1].values()
    assert sorted(ran) == sorted((gemm.m, gemm.k, gemm.n, gemm.a_layout, gemm.b_layout) for gemm in gemms)


def test_the_command_and_the_last_cell_pass_the_script_and_its_arguments(monkeypatch):
    asked = []

    def job_for(script, args):
        asked.append((str(script), args))
        raise tc.TcworkError("Far enough.")

    monkeypatch.setattr("tcwork.tuning.scripts.tuner.job_for", job_for)
    (command,) = re.findall(r"```sh\ntcwork (.*)", "".join(cells(NOTEBOOK, "markdown")))
    (cell,) = (cell for cell in OTHERS if "tc.tune(" in cell)
    cli.main(command.split())
    with pytest.raises(tc.TcworkError, match="Far enough"):
        run_cells([OPENING, cell.replace('"", []  # such as ', "")])
    assert asked == 2 * [("train.py", ["--batch-size", "256"])]


@pytest.mark.gpu
def test_on_a_gpu_half_weights_give_nan_and_the_watched_loop_runs_as_printed():
    (watching,) = re.findall(r"```python\n(with tc.watch.*?)```", "".join(cells(NOTEBOOK, "markdown")), re.S)
    *_, losses, _, audit = run_cells(
        [OPENING, STEPS[0], "train(new_model().half(), steps=3)", watching, "watched.audit"]
    )
    assert math.isnan(losses[-1])
    assert "cuda-cores" in {row.verdict for row in audit.rows}


@pytest.mark.torch
def test_live_the_cells_run_as_written(monkeypatch, fake_live, shown):
    monkeypatch.setattr(traces, "runs_live", lambda: True)
    monkeypatch.setattr(examples, "live_source", lambda: fake_live)
    on_the_cpu = {'"cuda"': '"cpu"', ".cuda()": "", "8192": "8", "steps=300": "steps=2"}
    first, second = (re.sub("|".join(map(re.escape, on_the_cpu)), lambda m: on_the_cpu[m[0]], c) for c in STEPS[:2])
    *_, shares = run_cells([OPENING, first, second, "shares"])
    _, recorded = list(replay_source().probe(cells_probe()).values.values())[1]
    assert shares["bf16"] == pytest.approx(recorded["bf16"], abs=0.05)
    assert ("Weights left unchanged" in shown.html, "Recorded on" in shown.html) == (True, False)
