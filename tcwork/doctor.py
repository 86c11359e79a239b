"""What this machine can run, and the command that mends what it cannot."""

from __future__ import annotations

import importlib.metadata
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tcwork.diagnosis import cards
from tcwork.diagnosis.modes.machine import ONE_CUDNN, OPEN_COUNTERS
from tcwork.errors import TcworkError
from tcwork.experiments import Attention, Conv, Gemm, GraphMatmul, Matmul, Wmma
from tcwork.machine import OLDEST_CARD, OLDEST_DRIVER, find_gpu, gpu_extra
from tcwork.result import run_on
from tcwork.sources import Live, counters_wanted, live_source, replay_source

_SMALL_RUNS = (
    Conv(n=2, h=14, w=14), Matmul(m=512, n=384, k=256), GraphMatmul(), Attention(batch=1, seq=128), Wmma(),
    Gemm(rung="padded", m=256, n=384, k=128),
)  # fmt: skip


class Check(NamedTuple):
    subject: str
    is_fine: bool
    finding: str
    cure: str = ""
    is_warning: bool = False  # a risk; the runs below show whether it does harm

    def __str__(self) -> str:
        cure = f"\n{'':19}{self.cure}" if self.cure and (self.is_warning or not self.is_fine) else ""
        mark = "??" if self.is_warning else "ok" if self.is_fine else "NO"
        return f"{mark:3} {self.subject:14} {self.finding}{cure}"


def checks() -> Iterator[Check]:
    recording = replay_source().recording
    yield Check("recording", True, f"{len(recording):,} results from {recording.device.name}")
    gpu = find_gpu()
    if gpu is None:
        cure = (
            "The workbook shows recorded results. With an NVIDIA card on Linux, install its driver and run `make lab`."
        )
        yield Check("GPU", False, "nvidia-smi shows none", cure)
        return
    extra = gpu_extra(gpu)
    is_old_card = gpu.capability < OLDEST_CARD["cu12"]
    cure = (
        "The card is older than Volta; use the recordings."
        if is_old_card
        else f"Install driver {OLDEST_DRIVER['cu12']} or later."
    )
    yield Check("GPU", extra is not None, f"{gpu.name}, driver {gpu.driver}", cure)
    if extra is not None:
        install = f'In the clone, run: pip install -e ".[{extra}]"'
        yield from _package_checks(extra, install)
        yield from _live_checks(install)


def _package_checks(extra: str, install: str) -> Iterator[Check]:
    """What the installed packages show, before any of them is loaded."""
    torch = _version("torch") or ""
    cudnns = [name for name in ("cu12", "cu13") if _version(f"nvidia-cudnn-{name}")]
    afresh = f"Run: pip uninstall torch nvidia-cudnn-cu12 nvidia-cudnn-cu13. {install}"
    if torch.endswith("+cpu"):
        yield Check("torch", False, f"{torch} is a build without CUDA", afresh)
    elif cudnns == ["cu13"] and extra == "cu12":
        needs = f"driver {OLDEST_DRIVER['cu13']} and a Turing card or later"
        yield Check("torch", False, f"{torch} is built for CUDA 13, which needs {needs}", afresh)
    if len(cudnns) > 1:
        yield Check("cuDNN", True, "the cu12 and cu13 wheels have written over each other", afresh, is_warning=True)
    folders = (Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder)
    others = [folder for folder in folders if "site-packages" not in folder.parts and any(folder.glob("libcudnn*.so*"))]
    if cudnns and others:
        cure = "Take that folder out of LD_LIBRARY_PATH, or run: unset LD_LIBRARY_PATH"
        yield Check("cuDNN", True, f"there is a second one in {others[0]}", cure, is_warning=True)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _live_checks(install: str) -> Iterator[Check]:
    try:
        source = live_source()
        device = source.worker.device()
    except TcworkError as error:
        yield Check("libraries", False, _first_sentences(error), install)
        return
    yield Check("libraries", True, device.software)
    if not cards.has_tensor_cores(device):
        yield Check("Tensor Cores", False, "this card has none", "To see them at work: TCWORK_MODE=replay tcwork lab")
    for experiment in _SMALL_RUNS:
        try:
            result = run_on(experiment, source)
        except TcworkError as error:
            yield Check(experiment.kind, False, _first_sentences(error), install)
            continue
        said = (result.reason or "wrong numbers").splitlines()[0]
        cures = {"wmma-headers": install, "library-mismatch": ONE_CUDNN}
        cure = next((cures[finding.id] for finding in result.findings if finding.id in cures), "")
        yield Check(
            experiment.kind,
            bool(result.correct),
            f"runs on {result.verdict}" if result.correct else said,
            cure,
        )
    yield _counters(source)


def _counters(source: Live) -> Check:
    if not counters_wanted():
        return Check("counters", False, "switched off by TCWORK_COUNTERS, so weaker evidence is used")
    problem = source.counters_problem
    return Check(
        "counters",
        not problem,
        f"{problem}; weaker evidence is used" if problem else "readable",
        f"Optional. {OPEN_COUNTERS}",
    )


def _first_sentences(error: TcworkError) -> str:
    return str(error).partition(" Run `tcwork doctor`")[0]
