import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tcwork as tc
from tcwork import doctor, lab, machine
from tcwork.cli import main, parse_experiment
from tcwork.machine import Gpu, gpu_extra

VECTOR = "conv n=32 c=128 h=56 w=56 k=128 r=3 layout=NCHW_VECT_C dtype=int8x32 math=TENSOR_OP_MATH"


@pytest.fixture
def run(capsys):
    def run(words):
        status = main(words.split())
        return status, *capsys.readouterr()

    return run


def test_the_vector_layout_is_answered_from_the_recording_with_a_recorded_fix(run):
    status, out, _ = run(f"run {VECTOR} --json")
    answer = json.loads(out)
    assert (status, answer["status"], answer["source"], answer["verdict"]) == (
        0,
        "ran",
        "recorded",
        "cuda-cores",
    )
    assert (answer["evidence"], answer["correct"], answer["error"], answer["reason"]) == (
        "counters",
        True,
        0,
        None,
    )
    assert sum(kernel["gpu_us"] for kernel in answer["kernels"]) == pytest.approx(answer["gpu_us"], rel=0.02)
    (finding,) = answer["findings"]
    assert finding["id"] == "vector-layout"

    assert (answer["measured_fix"]["worked"], answer["measured_fix"]["changes"]) == (True, finding["fix"])

    fields = answer["experiment"] | finding["fix"]
    fixed = json.loads(run(f"run --json {fields.pop('kind')} " + " ".join(f"{n}={v}" for n, v in fields.items()))[1])
    assert (fixed["source"], fixed["verdict"], fixed["findings"]) == ("recorded", "tensor-cores", [])


@pytest.mark.parametrize(
    ("words", "phrases"),
    [
        (VECTOR, ["Tensor Cores did not run.", "Recorded on NVIDIA H100", "[vector-layout]", "× faster"]),
        ("graph-matmul k=1 engine=0", ["engine configuration", "CUDNN_STATUS_NOT_SUPPORTED", "engine=A"]),
        ("wmma threads=16", ["Wrong numbers", "NaN or inf"]),
        ("wmma offset=1", ["killed its CUDA context"]),
        ("matmul k=4079", ["not recorded", "Expected: ", "Nearest recorded", "k=4080"]),
        ("conv api=torch math=FMA_MATH", ["No effect with these settings: math"]),
        ("attention target_arch=sm_86", ["cuDNN says that an sm_86 card would take it"]),
        ("matmul --code k=4095", ["import torch", "(4096, 4095)"]),
    ],
)
def test_any_answer_exits_0(run, words, phrases):
    status, out, _ = run(f"run {words}")
    assert status == 0
    assert [phrase for phrase in phrases if phrase not in " ".join(out.split())] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("cnov", "Did you mean conv?"),
        ("conv c=0", "c must be a whole number"),
        ("conv c=", "got ''"),
        ("conv int8", "name=value"),
        ("conv c=4 C=8", "given twice"),
        ("conv chanels=4", "no field 'chanels'"),
        ("conv --jsno", "Unknown option"),
    ],
)
def test_bad_input_exits_2_with_one_line(run, words, message):
    status, out, err = run(f"run {words}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_bad_setting_is_bad_input(run, monkeypatch):
    monkeypatch.setenv("TCWORK_MODE", "lvie")
    assert run("run conv") == (2, "", "tcwork: TCWORK_MODE must be one of auto, live, replay; got 'lvie'.\n")


@pytest.mark.parametrize("words", [["M=4,096,", "N=32,", "K=1"], ["M = 4096, N = 32; k= 1"], ["m=4096,n=32,k=1"]])
def test_pasted_sizes(words):
    assert parse_experiment("Graph_Matmul", words) == tc.GraphMatmul(m=4096, n=32, k=1)


@pytest.mark.parametrize(
    ("driver", "capability", "extra"),
    [
        ("580.65", (9, 0), "cu13"),
        ("580.65", (7, 0), "cu12"),
        ("570.1", (8, 6), "cu12"),
        ("470.2", (7, 5), None),
        ("580.65", (6, 1), None),
    ],
)
def test_the_extra_fits_driver_and_card(driver, capability, extra):
    assert gpu_extra(Gpu("card", driver, capability)) == extra


@pytest.mark.skipif(sys.platform != "linux", reason="GPUs are looked for on Linux")
@pytest.mark.parametrize(
    ("script", "visible", "found"),
    [
        ("echo 'Tesla T4, 550.54.15, 7.5'", "0", Gpu("Tesla T4", "550.54.15", (7, 5))),
        ("echo 'Tesla T4, 550.54.15, 7.5'", "", None),
        ("echo 'No devices were found'; exit 6", "0", None),
    ],
)
def test_finding_the_gpu(tmp_path, monkeypatch, script, visible, found):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.find_gpu.__wrapped__() == found


def test_doctor_names_the_cure(run, monkeypatch):
    def no_torch():
        raise tc.TcworkError("Running live needs torch.")

    monkeypatch.setattr(doctor, "live_source", no_torch)
    for gpu, cure in [
        (None, "recorded results"),
        (Gpu("V100", "580.1", (7, 0)), '".[cu12]"'),
        (Gpu("T4", "470.1", (7, 5)), "driver 525"),
    ]:
        monkeypatch.setattr(doctor, "find_gpu", lambda gpu=gpu: gpu)
        assert cure in run("doctor")[1]


@pytest.mark.parametrize(
    ("driver", "packages", "has_second_cudnn", "said"),
    [
        ("580.1", "torch==2.11+cpu", False, "NO  torch          2.11+cpu is a build without CUDA"),
        ("550.1", "torch==2.11 nvidia-cudnn-cu13==9", False, "needs driver 580"),
        ("580.1", "torch==2.11 nvidia-cudnn-cu12==9 nvidia-cudnn-cu13==9", False, "??  cuDNN          the cu12 and"),
        ("580.1", "torch==2.11 nvidia-cudnn-cu13==9", True, "unset LD_LIBRARY_PATH"),
        ("580.1", "torch==2.11 nvidia-cudnn-cu13==9", False, None),
    ],
)
def test_doctor_reads_the_installed_packages(monkeypatch, tmp_path, driver, packages, has_second_cudnn, said):
    (tmp_path / ("libcudnn.so.9" if has_second_cudnn else "libother.so")).touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(doctor, "find_gpu", lambda: Gpu("T4", driver, (7, 5)))
    monkeypatch.setattr(doctor, "_version", dict(package.split("==") for package in packages.split()).get)
    monkeypatch.setattr(doctor, "_live_checks", lambda _: ())
    lines = [str(check) for check in doctor.checks()][2:]
    assert [said in line for line in lines] == ([True] if said else [])


@pytest.mark.parametrize("shape", ["4096x32x1", "4096×32×1", "4,096X32x1"])
def test_a_shape_is_read_as_m_n_k_and_echoed(run, shape):
    status, out, _ = run(f"run graph-matmul {shape} engine=0")
    assert (status, "m=4096 n=32 k=1" in out.splitlines()[0]) == (0, True)


def test_learners_get_output_free_copies_and_keep_their_edits(tmp_path):
    lab.copy_notebooks(tmp_path)
    copy = tmp_path / lab.FIRST_NOTEBOOK
    code = [cell for cell in json.loads(copy.read_bytes())["cells"] if cell["cell_type"] == "code"]
    assert code
    assert not any(cell["outputs"] or cell["execution_count"] for cell in code)
    copy.write_text("mine")
    lab.copy_notebooks(tmp_path)
    assert copy.read_text() == "mine"


def test_a_newer_edition_is_announced_and_an_edit_is_not_taken_for_one(tmp_path, monkeypatch):
    def edit(path):
        notebook = json.loads(path.read_bytes())
        notebook["cells"][0]["source"] = "changed"
        path.write_text(json.dumps(notebook))

    shipped, mine = Path(shutil.copy(lab.shipped_notebooks()[0], tmp_path)), tmp_path / "mine"
    monkeypatch.setattr(lab, "shipped_notebooks", lambda: [shipped])
    lab.copy_notebooks(mine)
    edit(mine / shipped.name)
    edited = (mine / shipped.name).read_bytes()
    assert lab.copy_notebooks(mine) == []
    edit(shipped)
    assert (lab.copy_notebooks(mine), (mine / shipped.name).read_bytes()) == ([shipped.name], edited)


def test_too_old_a_python_gets_the_command_that_mends_it(tmp_path):
    script = shutil.copy(Path(__file__).parents[1] / "scripts" / "bootstrap.py", tmp_path)
    program = f"import runpy, sys; sys.version_info = (3, 9); runpy.run_path({script!r}, run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1
    assert "make lab PYTHON=python3." in done.stderr
