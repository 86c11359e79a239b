"""The playground and the boxes, without a browser."""

import random
import re
import threading
import time

import ipywidgets
import pytest

import tcwork as tc
from tcwork.course.rehearsal import cells
from tcwork.kinds import KINDS
from tcwork.kinds.conv.experiment import INT8, INT8X32
from tcwork.kinds.gemm.experiment import BENCH_SHAPES, RUNGS
from tcwork.kinds.matmul.experiment import OUTLIERS, SCALED_IN_EACH_CALL
from tcwork.model.files import shipped_notebooks
from tcwork.sources.choice import current_source, replay_source
from tcwork.sources.nearby import size_steps
from tcwork.ui import forecast_words, words
from tcwork.ui.results import code_diff, summary
from tcwork.ui.widgets.boxes import _example
from tcwork.ui.widgets.controls import Controls
from tests.support.routes import fields_to_choose, route_through
from tests.support.traces import SGEMM, mm, trace


def shown(widget):
    """All the HTML that a panel shows."""
    if widget.layout.display == "none":
        return ""
    value = getattr(widget, "value", "") if type(widget).__name__ == "HTML" else ""
    return value + "".join(map(shown, getattr(widget, "children", ())))


def bar_labels(playground):
    layout = playground._plot.outputs[0]["data"]["application/vnd.plotly.v1+json"]["layout"]
    return [annotation["text"] for annotation in layout["annotations"][::2]]


class Gated:
    """A live source whose runs wait to be let through."""

    name = "live"

    def __init__(self):
        self.started, self.entered, self.gate = [], threading.Event(), threading.Event()

    def device(self):
        return replay_source().device()

    def stages(self, experiment):
        self.started.append(experiment)
        self.entered.set()
        assert self.gate.wait(30)
        if experiment.fields().get("n") == 13:
            raise RuntimeError("<b>unlucky</b>")
        yield from replay_source().stages(experiment)


@pytest.fixture
def gated(monkeypatch):
    source = Gated()
    monkeypatch.setattr("tcwork.ui.widgets.playground.current_source", lambda: source)
    yield source
    source.gate.set()


def test_a_control_changes_the_verdict_and_the_fix_changes_the_controls():
    playground = tc.playground(INT8)
    assert playground.wait().verdict == "tensor-cores"
    assert playground.apply_fix.disabled
    playground.controls["math"].value = "FMA_MATH"
    assert playground.wait().verdict == "cuda-cores"
    assert bar_labels(playground) == ["Now: FMA_MATH", "Earlier: TENSOR_OP_MATH"]

    playground.apply_fix.click()
    assert playground.wait().experiment == INT8
    assert playground.controls["math"].value == "TENSOR_OP_MATH"
    assert "Fix applied" in shown(playground)
    assert "Recorded on NVIDIA H100" in shown(playground)
    assert "cuDNN 9." in shown(playground)


def _is_valid(start, name, value):
    try:
        return bool(start.replace(**{name: value}))
    except tc.BadInput:
        return False


def test_it_does_not_block_shows_that_it_is_busy_and_the_latest_choice_wins(gated):
    playground = tc.playground(tc.Conv())
    assert gated.entered.wait(30)
    assert "tcw-busy" in shown(playground)
    with pytest.raises(TimeoutError):
        playground.wait(timeout=0.01)
    playground.controls["dtype"].value = "fp32"
    playground.controls["dtype"].value = "bf16"
    gated.gate.set()
    assert playground.wait().experiment.dtype == "bf16"
    assert [experiment.dtype for experiment in gated.started] == ["fp16", "bf16"]
    assert len(bar_labels(playground)) == 1
    assert "tcw-busy" not in shown(playground)


def test_a_new_choice_does_not_wait_for_the_rest_of_a_fix_search(gated, monkeypatch):
    stages = gated.stages

    def change_a_control_during_the_first_attempt(experiment):
        if len(gated.started) == 1:
            playground.select(tc.Conv())
        return stages(experiment)

    monkeypatch.setattr(gated, "stages", change_a_control_during_the_first_attempt)
    playground = tc.playground(INT8.replace(c=132, math="FMA_MATH", algo=0))
    gated.gate.set()
    assert playground.wait().experiment == tc.Conv()
    assert len(gated.started) == 3


def test_an_error_in_the_fix_search_leaves_the_result_on_screen(gated, monkeypatch):
    stages = gated.stages
    monkeypatch.setattr(gated, "stages", lambda e: stages(e.replace(n=13) if e.pad_to > 1 else e))
    gated.gate.set()
    playground = tc.playground(INT8.replace(c=132))
    with pytest.raises(RuntimeError):
        playground.wait()
    assert "Tensor Cores did not run" in shown(playground)
    assert "unlucky" in shown(playground)


def test_the_timing_is_shown_before_the_proof(fake_live, monkeypatch):
    proceed, count = threading.Event(), fake_live.worker.count
    monkeypatch.setattr(fake_live.worker, "count", lambda experiment: proceed.wait(30) and count(experiment))
    monkeypatch.setattr("tcwork.ui.widgets.playground.current_source", lambda: fake_live)
    playground = tc.playground(tc.Matmul())
    assert playground.wait(until=lambda _: True).evidence == "rate"
    assert "Gathering evidence" in shown(playground)
    proceed.set()
    assert playground.wait().evidence == "counters"
    assert "hardware counters" in shown(playground)


@pytest.mark.parametrize(
    ("typed", "error", "message"),
    [("13", RuntimeError, "&lt;b&gt;unlucky"), ("<i>", tc.BadInput, "&lt;i&gt;")],
)
def test_errors_are_shown_as_text_and_raised_by_wait_and_can_be_fixed(gated, typed, error, message):
    gated.gate.set()
    playground = tc.playground(tc.Conv())
    playground.wait()
    playground.controls["n"].value = typed
    with pytest.raises(error):
        playground.wait()
    assert message in shown(playground)
    assert "Tensor Cores ran" not in shown(playground)
    playground.controls["n"].value = " 8 "
    assert playground.wait().experiment.n == 8


def test_a_preset_leads_back_from_settings_that_make_no_experiment(gated):
    gated.gate.set()
    playground = tc.playground(INT8X32)
    menu = playground._controls.preset
    title = menu.value
    playground.controls["api"].value = "torch"
    menu.value = title
    assert playground.wait().experiment == INT8X32


def test_a_choice_that_was_not_recorded_offers_the_nearest():
    playground = tc.playground(INT8.replace(c=133))
    assert playground.wait().status == "not-recorded"
    assert "Expected, not measured" in shown(playground)
    playground._nearest.children[1].click()
    assert playground.wait().experiment == INT8.replace(c=130)  # refused, like 133


@pytest.mark.parametrize("kind", KINDS)
def test_every_control_gives_the_result_of_its_new_value(kind):
    playground = tc.playground(kind)
    for field in fields_to_choose(kind):
        preset, moves = route_through(kind, field)
        playground.select(preset.experiment)
        for name, experiment in moves:
            playground.controls[name].value = getattr(experiment, name)
            assert playground.wait().experiment.key == experiment.key
            assert summary(tc.run(experiment)).html in shown(playground)


def test_only_controls_with_an_effect_are_shown():
    playground = tc.playground(tc.Conv())
    assert playground.controls["reorder"].layout.display == "none"
    playground.select(INT8X32)
    assert playground.controls["reorder"].layout.display is None


def test_an_engine_beyond_the_menu_can_be_opened():
    assert tc.playground(tc.GraphMatmul(engine=12)).wait().experiment.engine == 12


def test_show_code_gives_the_calls_and_the_fix_as_a_diff():
    playground = tc.playground(INT8.replace(math="DEFAULT_MATH"))
    result = playground.wait()
    playground.show_code.value = True
    assert "cudnnConvolutionForward" in shown(playground)
    assert code_diff(result, result.fix().after).splitlines() == [
        "-cudnnSetConvolutionMathType(conv_desc, CUDNN_DEFAULT_MATH);",
        "+cudnnSetConvolutionMathType(conv_desc, CUDNN_TENSOR_OP_MATH);",
    ]
    plain = tc.run(tc.Matmul(dtype="fp32"))
    assert code_diff(plain, plain.fix().after) == '+torch.set_float32_matmul_precision("high")'


def test_a_typed_shape_is_read_and_a_setting_without_effect_is_named():
    panel = tc.playground(tc.Conv(n=8, h=14))
    panel._controls.typed.value = "32x128x56x56 tf32=False"
    assert panel.wait().experiment.key == tc.Conv().key
    assert "<code>tf32</code> has no effect" in panel._summary.value
    assert tc.Attention("2 × 4 × 512 × 64") == tc.Attention(batch=2, heads=4, seq=512, head_dim=64)


def _menus(panel):
    """Each control on screen, with the values that it could move to."""
    for name, control in panel.controls.items():
        offered = getattr(control, "_options_values", (False, True))
        others = [value for value in offered if value != control.value]
        if control.layout.display != "none" and others:
            yield name, others


def test_the_recording_has_every_option_of_every_menu(recorded):
    held = {
        (result.experiment.kind, *pair) for result in recorded for pair in result.experiment.active_fields().items()
    }
    specs = [(kind.name, name, spec) for kind in KINDS.values() for name, spec in kind.experiment.specs().items()]
    lacking = [
        (name, option) for kind, name, spec in specs for option in spec.options if (kind, name, option) not in held
    ]
    assert lacking == []


@pytest.mark.parametrize(
    ("start", "moves"),
    [
        (tc.Triton(), {"n": 4095, "b_layout": "row_major"}),
        (tc.Triton(), {"block_n": 256, "num_warps": 4}),
        (tc.Triton(block_k=128, num_stages=4), {"block_k": 64}),
        (SCALED_IN_EACH_CALL, {"quantize": "fused", "n": 1024, "dtype": "bf16"}),
        (OUTLIERS, {"scale_per": "row", "dtype": "fp8"}),
        (tc.Gemm(rung="wgmma"), {"m": 4097, "rung": "split"}),
    ],
    ids=repr,
)
def test_the_moves_that_the_last_lessons_suggest_move_nothing_else(start, moves):
    panel = tc.playground(start)
    for name, value in moves.items():
        panel.controls[name].value = value
        start = start.replace(**{name: value})
        assert (panel.wait().experiment.key, panel.wait().source) == (start.key, "recorded")


# Each task of playground.ipynb: its kind, its preset, and its moves with what each must show.
RAN, SLOW, REFUSED = "Tensor Cores ran", "Tensor Cores did not run", "Refused"
TASKS = {
    "Step **C in**": ("conv", None, [("c", c, SLOW if c % 16 else RAN) for c in (128, 132, 136, 140, 144)]),
    "Does it help on this GPU?": ("conv", "INT8x32, the forum's fix", [("c", 128, SLOW)]),
    "v7 algorithm list": ("conv", "INT8x32, the forum's fix", [("c", 128, "v7 algorithm list")]),
    "Go through the engines": ("graph-matmul", None, [("engine", i, RAN if i == 7 else REFUSED) for i in range(9)]),
    "With engine 0": ("graph-matmul", None, [("k", 2, "align2"), ("k", 7, "align1"), ("k", 8, RAN)]),
    "set **Autocast** to fp16": (
        "matmul",
        "FP32 with default flags",
        [("autocast", "fp16", RAN), ("autocast", "off", SLOW), ("tf32", True, RAN)],
    ),
    "What does the fix gain": ("matmul", "The same, at the forum's size", [("m", 40, "Measured fix")]),
    "set **K** to 4095": (
        "matmul",
        "Healthy FP16",
        [("k", 4095, "unaligned"), ("k", 4096, RAN), ("m", 4095, "Nothing")],
    ),
    "five changes": (
        "attention",
        None,
        [
            (name, value, "Recorded on")
            for name, values in {
                "virtual": (False, True),
                "k_layout": ("packed", "swapped"),
                "reorder": (False, True),
                "heuristic": ("INSTANT", "FALLBACK"),
                "alignment": (16,),
            }.items()
            for value in values
        ],
    ),
    "the longest **Sequence**": (
        "attention",
        "The same graph on this GPU",
        [
            *(("seq", seq, RAN if seq <= 512 else REFUSED) for seq in (64, 512, 513, 1024, 10)),
            *(("head_dim", size, RAN if size == 64 else REFUSED) for size in (32, 60, 64, 128)),
        ],
    ),
    "Switch **Values**": ("wmma", None, [("data", "random", "Wrong numbers")]),
    "set **ldm**": ("wmma", "Healthy: one tile", [("ldm", 17, "wmma-ldm"), ("ldm", 18, "wmma-ldm")]),
    "set **Offset**": ("wmma", "Healthy: one tile", [("offset", 1, "misaligned address")]),
}
WORDED = [
    line for cell in cells(shipped_notebooks()[-1], "markdown") for line in cell.splitlines() if line.startswith("- ")
]


@pytest.mark.parametrize("task", WORDED, ids=lambda task: task[2:40])
def test_every_task_of_the_playground_notebook_can_be_done_as_worded(task):
    ((kind, preset, moves),) = (steps for words, steps in TASKS.items() if words in task)
    panel = tc.playground(kind)
    assert set(re.findall(r"\*\*(.+?)\*\*", task)) <= {panel.controls[name].description for name, _, _ in moves}
    assert re.findall(r"(?<!\*)\*([^*]+)\*(?!\*)", task) in ([], [preset])
    if preset:
        panel._controls.preset.value = preset
    for name, value, seen in moves:
        assert panel.controls[name].layout.display != "none"
        panel.controls[name].value = value
        assert (panel.wait().source, panel._controls.also_moved) == ("recorded", {})
        assert seen in shown(panel)


def test_typing_best_shows_the_rung_that_it_stands_for():
    panel = tc.playground("gemm")
    panel._controls.typed.value = "rung=best"
    panel.controls["m"].value = 1024
    assert (panel.wait().experiment, panel.wait().source) == (tc.Gemm(rung="split", m=1024), "recorded")


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_no_move_from_a_preset_or_a_real_layer_changes_another_control(kind, monkeypatch):
    starts = [*(preset.experiment for preset in kind.presets), *kind.real_layers.values()]
    controls = Controls(starts[0], None, lambda **_: None, ipywidgets.HTML())
    controls.recording_in_use = recording = replay_source().recording
    for start in starts:
        controls.write(start)
        steps = size_steps(recording, start)
        with monkeypatch.context() as patch:
            patch.setattr(controls, "write", lambda _: None)  # so that each move is from the start
            for name, now in start.active_fields().items():
                control, spec = controls.fields[name], start.specs()[name]
                before, is_size = control.value, name in steps
                for value in {*steps[name], now - 1, now + 1} if is_size else spec.options or [not now]:
                    control.value = str(value) if is_size else value
                    if _is_valid(start, name, value):
                        assert controls.read(name) == start.replace(**{name: value})
                    elif is_size:
                        with pytest.raises(tc.BadInput):
                            controls.read(name)
                control.value = before


@pytest.mark.parametrize("kind", KINDS)
def test_a_random_walk_moves_another_menu_only_if_it_must_and_says_so(kind):
    walk, panel = random.Random(kind), tc.playground(kind)
    for _ in range(12):
        before = panel.wait().experiment
        name, values = walk.choice(list(_menus(panel)))
        panel.controls[name].value = value = walk.choice(values)
        try:
            others = panel.wait().experiment.changes_from(before).keys() - {name}
        except tc.BadInput:
            assert not _is_valid(before, name, value)
            panel.select(before)
            continue
        assert panel.controls[name].value == value
        assert not others or (name not in before.shape_fields and not _is_valid(before, name, value))
        assert all(before.specs()[other].options for other in others)
        assert all(f"{before.specs()[other].label} to <code>" in shown(panel) for other in others)


def test_the_fewest_other_controls_move():
    panel = tc.playground(INT8X32)
    panel.controls["api"].value = "torch"
    assert panel.wait().experiment.changes_from(INT8X32).keys() == {"api", "layout", "dtype"}
    assert "also set Layout to <code>NHWC</code> and Data type to" in shown(panel)


def test_a_real_layer_keeps_its_type_at_another_size_and_a_button_leads_to_a_recorded_run():
    layer = tc.Matmul("512x3072x768 b_layout=col_major")  # GPT-2's MLP up
    panel = tc.playground(layer)
    panel.controls["n"].value = 4088
    assert (panel.wait().experiment, panel.wait().source) == (layer.replace(n=4088), None)
    assert "Expected: it runs on Tensor Cores" in shown(panel)
    assert bar_labels(panel)[0].startswith("Bound on Tensor Cores")
    assert f"n=3072 ({words.outcome(tc.run(layer))})" in str(panel._nearest.children)
    panel._nearest.children[1].click()
    assert (panel.wait().source, panel.wait().experiment.dtype) == ("recorded", layer.dtype)


def test_a_gpu_without_a_recording_gets_its_bound_and_a_button_to_the_same_run_on_the_h100():
    panel = tc.playground(tc.Matmul(), gpu="T4")
    assert [label.split()[0] for label in bar_labels(panel)] == ["T4:", "T4:", "H100"]
    panel._nearest.children[1].click()
    assert (panel.wait().experiment, panel.wait().source) == (tc.Matmul(), "recorded")


def test_a_live_run_reaches_the_page_when_it_asks_and_never_from_a_thread(gated, monkeypatch):
    senders = set()
    monkeypatch.setattr(ipywidgets.Widget, "_send", lambda *_, **__: senders.add(threading.current_thread()))
    panel = tc.playground(INT8.replace(c=132))
    gated.gate.set()
    assert "Measured fix" in shown(polled(panel))
    assert senders == {threading.current_thread()}


def polled(panel):
    """The panel, once the page has stopped asking for news."""
    deadline = time.monotonic() + 90
    while panel._script.polls:
        assert time.monotonic() < deadline
        time.sleep(0.01)
        panel._script._handle_custom_msg({}, [])
    return panel


def test_a_panel_follows_its_controls_and_its_fix(on_hopper):
    panel = polled(tc.playground(INT8.replace(c=132)))
    assert "Measured fix" in shown(panel)
    for dtype in ("bf16", "fp32", "fp16"):  # faster than a GPU answers
        panel.controls["dtype"].value = dtype
    result = polled(panel).wait()
    assert (result.source, result.experiment.dtype, result.correct) == (on_hopper, "fp16", True)
    assert bar_labels(panel)[0].startswith("Now")
    assert "fp16" in bar_labels(panel)[0]
    assert "fp16" in bar_labels(panel)[0]


def test_the_gpu_menu_takes_any_gpu_by_name_and_says_why_it_refuses_one():
    panel = tc.playground("matmul")
    menu, (typed, _) = panel.gpu.children[0], panel.gpu.children[1].children
    assert {"T4 (rules only)", "RTX 4090 (rules only)"} < set(menu.options)
    menu.value = menu.options[-1]
    typed.value = "<b>Radeon"
    assert "&lt;b&gt;Radeon" in shown(panel.gpu)
    assert panel.wait().source == "recorded"
    typed.value = "NVIDIA GeForce RTX 2070"
    assert (panel.wait().device.arch, menu.value, shown(panel.gpu)) == ("sm_75", "RTX 2070 (rules only)", "")


@pytest.mark.parametrize(
    ("experiment", "said"),
    [
        (tc.Matmul("8192x50257x768"), ["Expected: it runs on Tensor Cores", "Try <code>pad_to=8</code>"]),
        (INT8.replace(c=133), ["Expected: it is refused", "Try <code>pad_to=16</code>"]),
        (INT8.replace(c=172), ["Expected: it runs on CUDA cores", "C = 172"]),
        (tc.GraphMatmul(engine=5, m=1536), ["cannot tell", "refused. They show <code>fixed-engine", "engine=A"]),
        (tc.GraphMatmul("1536x64x200 engine=5 alignment=4"), ["cannot tell", "like this one, it is refused"]),
        (tc.Conv("48x3x224x224 k=64 r=7 stride=2 api=torch"), ["<code>c=8</code>, but it did not help with"]),
    ],
)
def test_a_typed_shape_gets_an_expectation_and_neighbours_with_its_finding(experiment, said):
    panel = tc.playground(experiment)
    result = panel.wait()
    assert [text for text in said if text not in shown(panel)] == []
    assert len(result.nearest) == len(panel._nearest.children) - 1 > 0
    for other in result.nearest:
        assert {finding.id for finding in result.findings} <= {finding.id for finding in tc.run(other).findings}


@pytest.mark.parametrize(
    "beyond",
    [
        *(tc.Attention(path="torch", backend=backend, head_dim=512) for backend in ("flash", "cudnn", "auto")),
        tc.Attention(head_dim=264),
        tc.Conv(r=31),
    ],
    ids=repr,
)
def test_no_outcome_is_promised_beyond_the_largest_recorded_head_or_filter(beyond):
    result = tc.run(beyond)
    assert forecast_words.expectation(result).startswith("The rules expect" if result.findings else "The rules cannot")
    assert ("attention-backend" in repr(result)) == ("backend=" in repr(beyond))


@pytest.mark.parametrize("shape", ["1x5120x5120", "1x11008x4096 b_layout=col_major dtype=bf16"])
def test_an_aligned_shape_gets_no_finding_of_a_neighbours_size(shape):
    assert "They show" not in forecast_words.expectation(tc.run(tc.Matmul(shape)))


@pytest.mark.parametrize("shape", ["(8, 3, 224, 112)", "torch.Size([8, 3, 224, 112])", "[8,3,224,112]", "8x3x224x112"])
def test_an_inputs_shape_can_be_pasted_as_pytorch_prints_it(shape):
    assert tc.Conv(f"{shape} k=64") == tc.Conv(n=8, c=3, h=224, w=112, k=64)
    assert tc.Attention(shape) == tc.Attention(batch=8, heads=3, seq=224, head_dim=112)


def test_a_shape_of_the_wrong_rank_is_told_the_form_of_its_own_kind():
    with pytest.raises(tc.BadInput, match="n x c x h x w"):
        tc.Conv("32x128x56")


def test_a_rung_that_must_pad_offers_one_that_need_not_as_a_measured_fix():
    (preset,) = (preset for preset in tc.PRESETS if "sizes that it pads" in preset.title)
    padded = tc.run(preset.experiment)
    fixed = padded.fix().after
    assert fixed.experiment == preset.experiment.replace(rung="split")
    assert fixed.gpu_us < padded.gpu_us


def test_applying_fixes_never_goes_in_a_circle(recorded):
    after = {result.experiment.key: result.fix().after.experiment.key for result in recorded if result.fix().worked}
    for start in after:
        route = [start]
        while route[-1] in after and route.count(route[-1]) == 1:
            route.append(after[route[-1]])
        assert len(set(route)) == len(route), route


@pytest.mark.parametrize("shape", BENCH_SHAPES, ids=str)
def test_no_rung_is_green_while_it_is_far_from_cublas(shape):
    runs = {rung: tc.run(tc.Gemm("{}x{}x{}".format(*shape), rung=rung)) for rung in RUNGS}
    for result in runs.values():
        while result.fix().worked:
            result = result.fix().after
        assert result.gpu_us < 1.12 * runs["async-store"].gpu_us, result
    assert [run for run in runs.values() if not run.findings and run.gpu_us > 1.25 * runs["cublas"].gpu_us] == []


@pytest.mark.parametrize(
    ("experiment", "line"),
    [
        (INT8.replace(c=132), "+// x: 32 x 144 x 56 x 56, int8, NHWC, 14,450,688 bytes. Allocate it anew, zero it"),
        (INT8.replace(r=7), "+// x: 32 x 128 x 56 x 56, fp16, NHWC, 25,690,112 bytes"),
    ],
)
def test_a_diff_of_cudnn_calls_shows_the_buffers_that_must_change(experiment, line):
    result = tc.run(experiment)
    assert line in code_diff(result, result.fix().after)


def test_the_algorithm_list_marks_the_row_with_the_math_type_that_was_set():
    panel = tc.playground(INT8)
    panel.wait()
    assert "listed with TENSOR_OP_MATH</td><td>← called, with TENSOR_OP_MATH" in shown(panel)
    assert shown(panel).count("← called") == 1


def test_a_vector_type_is_not_explained_by_what_plain_int8_does():
    finding, *_ = tc.run(INT8X32.replace(c=132)).findings
    assert "only partly filled" in finding.detail
    assert "CUDA cores" not in finding.detail + finding.cause


def test_a_live_panel_that_is_asked_about_the_recorded_gpu_moves_no_typed_size(gated):
    gated.gate.set()
    panel = tc.playground(tc.Conv())
    panel.gpu.value = "NVIDIA H100 80GB HBM3"
    panel.controls["dtype"].value = "bf16"
    assert (panel.wait().experiment, panel.wait().source) == (tc.Conv(dtype="bf16"), "recorded")
    assert "also set" not in shown(panel)


def test_the_boxes_take_values_from_python():
    upload, paste = tc.audit(), tc.explain()
    upload.upload.value = [{"name": "t.json", "content": memoryview(trace(mm(SGEMM, dtype="float")))}]
    paste.text.value = "cudnn status 9"
    assert [finding.id for finding in upload.findings] == ["tf32-off"]
    assert "CUDNN_LOGLEVEL_DBG" in paste.answer.value


def uploaded(content):
    box = tc.audit()
    box.upload.value = [{"name": "file", "content": memoryview(content)}]
    return box


def test_the_saved_copy_of_an_upload_box_has_the_findings():
    box = uploaded(trace(mm(SGEMM, dtype="float")))
    assert box.findings[0].title in box._script.copy


@pytest.mark.parametrize("content", [b"", b" \n", b"hello", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256))])
def test_the_upload_box_refuses_what_is_no_profile_as_a_file(content):
    box = uploaded(content)
    assert "The file" in shown(box)
    assert not box._output.outputs


def test_the_upload_box_explains_a_log():
    assert "CUDNN_LOGLEVEL_DBG" in str(uploaded(b"cudnn status 9")._output.outputs)


def fp32_on(gpu, major):
    device = {"id": 0, "name": gpu, "computeMajor": major, "computeMinor": 0}
    return uploaded(trace(mm(SGEMM, dtype="float"), gpu_name=None, deviceProperties=[device]))


@pytest.mark.parametrize(("gpu", "major"), [("Tesla V100-DGXS-32GB", 7), ("NVIDIA A100-PG509-200", 8)])
def test_a_button_under_a_trace_opens_its_finding_with_its_type_on_its_gpu(gpu, major):
    box = fp32_on(gpu, major)
    (button,) = box._buttons.children
    button.click()
    result = box._opened.children[0].wait()
    assert (result.device.capability, result.experiment.dtype) == ((major, 0), "fp32")
    assert result.findings[0].id == box.findings[0].id


def test_a_button_under_a_trace_runs_its_finding(on_hopper):
    box = fp32_on(current_source().device().name, 9)
    box._buttons.children[0].click()
    panel = polled(box._opened.children[0])
    assert panel.wait().findings[0].id == box.findings[0].id == "tf32-off"
    assert panel.wait().source == on_hopper
    assert "Measured fix" in shown(panel)


def test_a_finding_gets_no_example_of_another_operation_or_type():
    (finding,) = fp32_on("Tesla V100-DGXS-32GB", 7).findings
    example = _example(finding, "V100")
    assert (finding.id, example.kind, example.dtype) == ("dtype-unsupported", "matmul", "fp32")
    assert _example(finding, "A100") is None
