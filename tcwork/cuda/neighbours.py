"""Is another process using the GPU? One that only holds a context, like an idle notebook's worker, is not."""

from __future__ import annotations

import os
import time
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import pynvml
import torch

_BUSY_PERCENT = 10  # meant to pass over a desktop's own drawing, which is untried
_ACCOUNTS_SECONDS = 0.2  # asking takes 2 ms, so runs in quick succession share an answer
# An empty launch returns in about 20 µs. Behind another process it took 300 to 2,500 µs, on an H200.
_STALL_SECONDS, _LAUNCHES, _MOST_STALLS = 250e-6, 12, 3


def gpu_is_shared() -> bool:
    """The driver's accounts cover the last second, but a container hides whose they are; stalls show anywhere."""
    return any(map(is_stranger, _busy_processes(time.monotonic() // _ACCOUNTS_SECONDS))) or _launches_stall()


def is_stranger(pid: int) -> bool:
    """Still running, and neither this notebook nor one of its workers."""
    try:
        parent = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[1])
        is_worker = b"tcwork.sources.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()
    except (OSError, IndexError):
        return False
    is_sibling = is_worker and parent == os.getppid()
    return pid not in (os.getpid(), os.getppid()) and parent != os.getpid() and not is_sibling


@lru_cache(maxsize=1)
def _busy_processes(_period: float) -> list[int]:
    since_us = int((time.time() - 1) * 1e6)
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(_nvml_handle(torch.cuda.current_device()), since_us)
    except pynvml.NVMLError:
        return []  # nothing ran, or this driver keeps no accounts
    return [sample.pid for sample in samples if sample.smUtil >= _BUSY_PERCENT]


@cache
def _nvml_handle(device: int) -> Any:
    pynvml.nvmlInit()
    # By UUID, since NVML's index ignores CUDA_VISIBLE_DEVICES.
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")


def _launches_stall() -> bool:
    def round_trip() -> float:
        start = time.perf_counter()
        scratch.zero_()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    scratch = torch.empty(1, device="cuda")
    round_trip()  # it may load the kernel, or wait for our own work
    return sum(round_trip() > _STALL_SECONDS for _ in range(_LAUNCHES)) > _MOST_STALLS
