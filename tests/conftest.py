import gc
import importlib.util
import os
import sys
from functools import cache
from types import SimpleNamespace

import pytest

import tcwork as tc
from tcwork.commands.bench import browser
from tcwork.cuda.compiler import ToolchainMissing, matrix_opcodes
from tcwork.model.errors import TcworkError
from tcwork.model.measurement import Device
from tcwork.sources.choice import live_source, replay_source
from tcwork.sources.live import Live
from tcwork.sources.worker.client import Worker
from tests.support.cubins import ENVIRONMENTS

OUTER_MODE = os.environ.get("TCWORK_MODE", "auto").strip().lower()
REQUIRED = set(os.environ.get("TCWORK_TESTS_REQUIRE", "").split()) | ({"gpu"} if OUTER_MODE == "live" else set())
PACKAGES = {
    "torch": ["torch"],
    "hugging_face": ["torch", "transformers", "peft", "lightning", "accelerate"],
    "triton": ["torch", "triton"],
}


@cache
def lacking(need):
    """Why this machine cannot run the tests with this mark, if it cannot."""
    if need == "browser":
        return browser.missing()
    if need in PACKAGES:
        missing = [name for name in PACKAGES[need] if not importlib.util.find_spec(name)]
        return f"{missing[0]} is not installed" if missing else None
    if need == "cuda_versions":
        return None if all(path.exists() for path in ENVIRONMENTS.values()) else "run .ci/cuda-versions first"
    if need == "gpu" and OUTER_MODE == "replay":
        return "TCWORK_MODE=replay"
    try:
        live_source() if need == "gpu" else matrix_opcodes('extern "C" __global__ void f() {}', "sm_80")
    except (ToolchainMissing, TcworkError) as error:
        return str(error)
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "recorded" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.xdist_group("recorded"))  # so that one process decodes and diagnoses them


def pytest_collection_finish():
    if OUTER_MODE != "live":
        gc.freeze()  # collections then pass over the imported libraries
        gc.set_threshold(50_000)  # and take less of the suite's time


def pytest_runtest_setup(item):
    for need in ("gpu", "browser", *PACKAGES, "compiler", "cuda_versions"):
        if item.get_closest_marker(need) and (reason := lacking(need)):
            (pytest.fail if need in REQUIRED else pytest.skip)(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_lack_a_gpu = item.get_closest_marker("gpu") and "gpu" not in REQUIRED
    if report.skipped and not may_lack_a_gpu and any(item.get_closest_marker(need) for need in REQUIRED):
        report.outcome, report.longrepr = "failed", f"This test may not skip here: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _plain_layers(monkeypatch):
    """Takes out what pasted lines put into PyTorch's classes."""
    if nn := sys.modules.get("torch.nn"):
        for kind in (nn.Sequential, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d):
            monkeypatch.setattr(kind, "forward", kind.forward)


@pytest.fixture(autouse=True)
def _mode(request, monkeypatch, tmp_path):
    """GPU tests run live, with counters as the caller set them. All others see the shipped recording."""
    monkeypatch.delenv("TCWORK_RECORDING", raising=False)
    monkeypatch.setenv("TCWORK_PROGRESS", str(tmp_path / "progress.json"))
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("TCWORK_MODE", "live")
    else:
        monkeypatch.setenv("TCWORK_MODE", "replay")
        monkeypatch.delenv("TCWORK_COUNTERS", raising=False)


@pytest.fixture(params=["recorded", pytest.param("live", marks=pytest.mark.gpu)])
def on_hopper(request, _mode):
    """Runs a test of H100 behaviour twice: on the recording, and live. Gives the expected source."""
    if request.param == "live" and live_source().worker.device().arch != "sm_90":
        pytest.skip("these expectations are those of an H100 or H200")
    return request.param


@pytest.fixture(scope="session")
def recorded():
    """Every result in the shipped recording."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TCWORK_MODE", "replay")
        for variable in ("TCWORK_COUNTERS", "TCWORK_RECORDING"):
            patch.delenv(variable, raising=False)
        results = [tc.run(experiment) for experiment in replay_source().recording.experiments()]
    gc.collect()
    gc.freeze()
    return results


@pytest.fixture
def gpu():
    """Descriptions of GPUs, for rules that depend on one."""
    known = {
        "V100": ("Tesla V100-SXM2-16GB", (7, 0), 80, 1530),
        "T4": ("Tesla T4", (7, 5), 40, 1590),
        "GTX 1650": ("NVIDIA GeForce GTX 1650", (7, 5), 14, 1665),
        "RTX 3090": ("NVIDIA GeForce RTX 3090", (8, 6), 82, 1695),
        "A100": ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1410),
        "RTX 5090": ("NVIDIA GeForce RTX 5090", (12, 0), 170, 2407),
        "H100": ("NVIDIA H100 80GB HBM3", (9, 0), 132, 1980),
    }
    return lambda name: Device(*known[name], memory_bytes=2**34)


@pytest.fixture
def shown(monkeypatch):
    """All that is displayed: `html` and `text` joined, and the `figures`."""
    seen = SimpleNamespace(html="", text="", figures=[])

    def display(bundle, raw=False):
        if not raw:
            return bundle._ipython_display_()
        seen.html += bundle.get("text/html", "")
        seen.text += bundle["text/plain"] + "\n"
        return seen.figures.extend(value for key, value in bundle.items() if "plotly" in key)

    for module in ("tcwork.ui.display", "tcwork.course.magic"):
        monkeypatch.setattr(f"{module}.display", display)
    return seen


@pytest.fixture
def fake_live():
    """A live source whose worker process is real, but answers from the recording."""
    source = Live(Worker("tests.support.fake_worker"))
    yield source
    source.worker.close()


@pytest.fixture
def triton_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
