"""Progress, predictions, the cell magic and the explorers."""

import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from lessons import PATHS

import tcwork as tc
from tcwork.course import check, magic, predict, progress, show
from tcwork.course.formats import FORMATS
from tcwork.course.rehearsal import cells
from tcwork.kernels.toolchain import ToolchainMissing

SOLVED = tc.Matmul(m=2048, n=1024, k=3072)
SAMPLE = Path(__file__).parent / "data" / "progress-v1.json"
ONE_TILE = next(c for c in cells(PATHS["05-wmma.ipynb"], "code") if c.startswith("%%cuda")).partition("\n")[2]


def test_progress_is_noted_once_and_shown(shown):
    assert check("first-fix", SOLVED)
    written = progress.progress_path().stat().st_ino
    assert check("first-fix", SOLVED.replace(dtype="bf16"))
    assert progress.progress_path().stat().st_ino == written
    show.progress()
    assert "✓ Get a product onto Tensor Cores" in shown.html
    assert shown.text.startswith("1 of ")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_opens_and_keeps_what_it_holds(encoding):
    progress.progress_path().write_bytes(SAMPLE.read_text().replace("\n", "\r\n").encode(encoding))
    assert check("first-fix", SOLVED)
    assert progress.solved().items() > json.loads(SAMPLE.read_text())["solved"].items()


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('{"format": "tcwork-pro', "damaged"),
        ('{"format": "tcwork-progress", "version": 1, "solved": 3}', "damaged"),
        ('{"format": "tcwork-progress", "version": 2}', "Upgrade tcwork"),
        ("[]", "not a tcwork progress file"),
    ],
)
def test_a_bad_progress_file_is_left_alone_and_stops_nothing(content, said, shown):
    progress.progress_path().write_text(content)
    mark = check("first-fix", SOLVED)
    show.progress()
    assert (mark.state, said in mark.footnote, said in shown.html) == ("solved", True, True)
    assert progress.progress_path().read_text() == content


def test_an_interrupted_write_leaves_the_old_progress(monkeypatch, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    shutil.copy(SAMPLE, progress.progress_path())
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        check("first-fix", SOLVED)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [SAMPLE.read_bytes()]


def test_a_prediction_is_marked_against_the_run():
    assert predict.outcome("?", tc.Matmul()).answer("Tensor Cores run") is True
    assert predict.outcome("?", tc.Matmul(dtype="fp32")).answer("Tensor Cores run") is False
    assert predict.outcome("?", tc.Matmul(m=777)).answer("Tensor Cores run") is None
    assert predict.ratio("?", tc.Matmul(), tc.Matmul(k=4095)).answer("Faster") is True
    assert predict.least("?", {"a": tc.Matmul(dtype="fp8"), "b": tc.Matmul()}).answer("a") is False


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("line", "cell", "phrases"),
    [
        ("arch=RTX 2080 ti,SM90", ONE_TILE, ["HMMA.1688", "HMMA.16816", "values were not tested"]),
        ("", ONE_TILE.replace("(b_tile, b,", "(b_tile, bb,"), ["Line 12:", "&quot;bb&quot; is undefined"]),
        ("", ONE_TILE.replace("int k)", "float k)"), ["must define"]),
        ("", ONE_TILE.replace('extern "C" ', ""), ["bare name"]),
        ("", f"#error <b>bold</b>\n{ONE_TILE}", ["Line 2:", "&lt;b&gt;bold"]),
        ("arch=volta", ONE_TILE, ["arch must be"]),
        ("m=0", ONE_TILE, ["m must be"]),
    ],
    ids=["two-architectures", "typo", "signature", "mangled", "markup", "bad-arch", "bad-size"],
)
def test_the_magic_without_a_gpu(line, cell, phrases, shown):
    magic.cuda(line, cell)
    assert [phrase for phrase in phrases if phrase not in shown.html] == []


def test_the_magic_without_a_compiler(monkeypatch, shown):
    def missing(*_):
        raise ToolchainMissing("NVRTC is not installed.")

    monkeypatch.setattr("tcwork.course.compiling.compile_cubin", missing)
    magic.cuda("exercise=linear-kernel", ONE_TILE)
    assert "Nothing was compiled or tested" in shown.text
    assert "Not tested." in shown.text


@pytest.mark.gpu
def test_the_magic_runs_and_checks_the_kernel(shown):
    magic.cuda("", ONE_TILE)
    magic.cuda("", ONE_TILE.replace("half, wmma::row_major> a_tile", "half, wmma::col_major> a_tile"))
    assert "16x16x16: ran, tensor-cores" in shown.text
    assert "A was read transposed." in shown.html


@pytest.mark.torch
@pytest.mark.parametrize(("name", "dtype"), [("fp16", "float16"), ("bf16", "bfloat16"), ("fp8", "float8_e4m3fn")])
def test_formats_round_as_torch_does(name, dtype):
    import torch

    rng, narrow = np.random.default_rng(0), getattr(torch, dtype)
    values = torch.tensor(rng.standard_normal(3000) * 2.0 ** rng.integers(-30, 7, 3000)).float()
    assert [FORMATS[name].store(x).value for x in values.tolist()] == values.to(narrow).double().tolist()
    assert FORMATS[name].largest == torch.finfo(narrow).max


def test_the_explorers_follow_their_controls():
    layouts, bits = show.layouts(), show.bits()
    layouts.sliders["c"].value, layouts.sliders["h"].value, layouts.sliders["w"].value = 7, 1, 0
    assert [f"address <b>{at}</b>" in layouts.picture.value for at in (45, 31, 39)] == [True] * 3
    bits.number.value = "70000"
    assert bits.picture.value.count("overflow<") == 2
    assert FORMATS["fp16"].store(65520).value == math.inf
    bits.number.value = "<b>"
    assert "&lt;b&gt;" in bits.picture.value
