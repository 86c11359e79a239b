"""Does the tasks under each lesson's "Playground" heading, one after another, through the panel's own controls."""

import re

from tcwork.course.rehearsal import cells
from tcwork.kinds import kind_of

FIX, CODE = "Apply fix", "Show code"
HEALTHY = "tensor-cores; findings: none"
# For each task, its moves, with words that the panel must then show. A move is a button, a preset, or "label=value".
TASKS = {
    "00": [
        [("Autocast=fp16", "float16_copy_kernel")],
        [("Autocast=off", "tf32-off"), ("Data type=fp64", HEALTHY)],
        [("Healthy FP16", HEALTHY), ("M=1", "tensor-cores; findings: memory-bound")],
    ],
    "01": [
        [
            *[("Healthy INT8", HEALTHY), ("Output type=fp32", "cuda-cores")],
            *[("Healthy INT8", HEALTHY), ("Algorithm=0", "cuda-cores")],
            *[("Healthy INT8", HEALTHY), ("R filter=7", "cuda-cores")],
        ],
        [("INT8x32", "vector-layout"), ("Filter order=NO_REORDER", "WRONG NUMBERS")],
        [("Healthy FP16", HEALTHY), ("C in=127", "nhwcAddPaddingKernel")],
    ],
    "02": [
        [("K=2", "align2"), ("K=7", "align1"), ("K=8", "nvjet")],
        [("Healthy", HEALTHY), ("Alignment=1", "tensor A"), ("Healthy", HEALTHY), ("Rank=4", "heuristics stage")],
        [("Healthy", HEALTHY), ("Engine=0", "calls cuBLASLt")],
    ],
    "03": [
        [("FP32 under autocast", "float16_copy_kernel"), ("Call=out", "autocast-skipped")],
        [("Call=plain", HEALTHY), ("Autocast=bf16", "2.9e-3"), ("Autocast=fp16", "3.6e-4")],
        [("complex64 under autocast", "cuda-cores"), (FIX, HEALTHY), (CODE, "view_as_real")],
    ],
    "04": [
        [("Ask about=sm_80", HEALTHY), ("Ask about=sm_89", "refused"), ("Ask about=sm_120", "refused")],
        [("Flash attention with a mask tensor", "attn_mask"), ("Mask=causal", HEALTHY)],
        [("Healthy", HEALTHY), ("Head dim=60", "head-dim"), (FIX, "pad_to=8")],
    ],
    "05": [
        [(CODE, "crt/mma.h")],
        [("Values=random", "WRONG NUMBERS"), ("Stored as=as_declared", HEALTHY)],
        [
            *[("Healthy: one tile", "HMMA"), ("Data type=bf16", "F32.BF16"), ("Data type=tf32", "F32.TF32")],
            *[("Data type=int8", "IMMA"), ("Data type=fp64", "DMMA")],
        ],
    ],
    "06": [
        [(FIX, "direct_copy_kernel")],
        [
            *[("Healthy FP16", HEALTHY), ("Offset=1", "align1"), ("Offset=2", "align2")],
            *[("Offset=4", "align2"), ("Offset=8", HEALTHY)],
        ],
        [("Offset=0", HEALTHY), ("M=1", "tensor-cores; findings: memory-bound")],
    ],
    "07": [
        [("Accumulator=fp32", HEALTHY), ("Accumulator=fp16", "precision was lost")],
        [("TF32 times the identity", "precision was lost"), ("Data type=fp16", HEALTHY)],
        [("FP16 scores that overflow", "fp16-overflow"), ("K=8", "fp16-overflow")],
    ],
    "08": [[(FIX, HEALTHY), (CODE, "import torch")], []],  # the second task is an edit of the cell
    "09": [
        [("Rung=warp-tile", "starved"), (FIX, "'shared'"), (FIX, "'padded'"), (FIX, "'pipelined'"), (FIX, HEALTHY)],
        [("The best WMMA rung", "'pipelined'"), ("M=256", "starved-kernel")],
        [(CODE, "__global__")],
    ],
    "09b": [
        [("M=4097", "Memcpy DtoD")],
        [("M=4096", HEALTHY), ("K=4097", "direct_copy_kernel"), ("Rung=cublas", "unaligned-size")],
        [("Rung=async-store", "starved-kernel"), ("K=256", HEALTHY)],
        [(CODE, "__global__")],
    ],
    "09d": [
        [("M=256", HEALTHY)],
        [("Rung=edges", "starved-kernel")],
        [("Rung=split", HEALTHY), ("M=4096", HEALTHY), ("K=4097", "direct_copy_kernel")],
    ],
    "10": [[("Layout=NHWC", HEALTHY)], [("Layout=NCHW", "nchwToNhwcKernel")]],
    "11": [
        [
            *[("Healthy: fp16", HEALTHY), ("M=4095", HEALTHY), ("B layout=row_major", HEALTHY)],
            *[("Healthy: fp16", HEALTHY), ("N=4095", HEALTHY), ("B layout=row_major", "triton-stride")],
            *[("Healthy: fp16", HEALTHY), ("K=4095", "triton-stride"), ("B layout=row_major", "triton-stride")],
        ],
        [("Healthy: fp16", HEALTHY), ("Block N=256", "spills: 0"), ("Warps=4", "spills: 256")],
        [
            *[("Too much shared memory", "refused"), ("Stages=3", HEALTHY)],
            *[("Too much shared memory", "refused"), ("Block K=64", HEALTHY)],
        ],
    ],
    "12": [
        [
            *[(FIX, "quantize='fused'"), ("N=2048", "scaling-overhead"), ("Data type=bf16", HEALTHY)],
            *[("Data type=fp8", "scaling-overhead"), ("N=1024", "scaling-overhead"), ("Data type=bf16", HEALTHY)],
        ],
        [("FP8, scaled in each call", "scaling"), ("B layout=row_major", "refused"), ("Data type=bf16", HEALTHY)],
        [
            *[("INT8 weights, widened in each call", "scaling-overhead"), ("M=8", "scaling-overhead")],
            *[("N=14336", "scaling-overhead"), (FIX, "quantize='weight-only-fused'"), ("M=256", "too-many-tokens")],
        ],
        [
            *[("INT8 with outliers", "int8-outliers"), ("Scale per=row", "findings: scaling-overhead")],
            *[("Scale per=tensor", "int8-outliers"), ("Data type=fp8", HEALTHY)],
        ],
    ],
    "13": [
        [("A layout=row_major", HEALTHY)],
        [("A layout=col_major", "unaligned-size"), (FIX, "direct_copy_kernel")],
    ],
}


def do_tasks(notebook, panel):
    (section,) = (cell.partition("## Playground")[2] for cell in cells(notebook, "markdown") if "## Playground" in cell)
    for wording, moves in zip(re.findall(r"^- .*", section, re.M), TASKS[notebook.name.split("-")[0]], strict=True):
        named = {name for _, name in re.findall(r"(\*\*?)([^*]+)\1", wording)}  # controls and presets
        assert named <= {move.partition("=")[0] for move, _ in moves}, wording
        for move, said in moves:
            panel.show_code.value = move == CODE
            if move != CODE:
                _make(move, panel)
            assert panel.wait().source == "recorded", move
            assert said in f"{panel.wait()!r} {_text_of(panel)}", (wording, move)


def _make(move, panel):
    before = panel.wait().experiment
    label, _, text = move.partition("=")
    if move == FIX:
        assert not panel.apply_fix.disabled
        panel.apply_fix.click()
    elif text:
        ((name, spec),) = ((name, spec) for name, spec in before.specs().items() if spec.label == label)
        assert name in before.active_fields(), move
        panel.controls[name].value = spec.read(text)  # which raises if the menu lacks it
        assert panel.wait().experiment.key == before.replace(**{name: text}).key, move
    else:
        (preset,) = (preset for preset in kind_of(before).presets if preset.title.startswith(move))
        panel.select(preset.experiment)


def _text_of(widget):
    own = re.sub("<[^>]*>", "", widget.value) if type(widget).__name__ == "HTML" else ""
    return " ".join([own, *map(_text_of, getattr(widget, "children", ()))])
