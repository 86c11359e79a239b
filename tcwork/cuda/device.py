"""The state of the GPU: its context, its L2 cache, its clock, and whether another process is using it."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from statistics import median
from typing import Any

import pynvml
import torch
from cuda.bindings import driver

_DEFAULT_STACK_BYTES = 1024
_L2_FILLS, _ROW = 2.4, 4096  # L2 does not always evict its oldest line, so filling it once would leave some
_CYCLES_PER_US = 2000  # roughly; it only sizes the head start
_FIRST_HEAD_START_US, _LONGEST_HEAD_START_US = 200, 20_000
_PROBE_CYCLES = 200_000
_SLOWER, _REMEMBERED = 1.03, 31  # readings of a rested H100 vary by about that much
_POLL_SECONDS, _LONGEST_WAIT_SECONDS = 0.002, 0.5
_BUSY_PERCENT = 10  # meant to pass over a desktop's own drawing, which is untried
_ACCOUNTS_SECONDS = 0.2  # asking takes 2 ms, so runs in quick succession share an answer
# An empty launch returns in about 20 µs. Behind another process it took 300 to 2,500 µs, on an H200.
_STALL_SECONDS, _LAUNCHES, _MOST_STALLS = 250e-6, 12, 3


def context_fault() -> str | None:
    """The driver's error, if a kernel has killed the context."""
    (status,) = driver.cuCtxSynchronize()
    if status == driver.CUresult.CUDA_SUCCESS:
        return None
    _, meaning = driver.cuGetErrorString(status)
    return f"{status.name}: {meaning.decode()}"


def release_local_memory() -> None:
    """Frees the memory that the driver reserves for every thread of a kernel that spills, and then keeps."""
    _, stack_bytes = driver.cuCtxGetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE)
    if stack_bytes and stack_bytes > _DEFAULT_STACK_BYTES:  # it is None if the context is dead
        driver.cuCtxSetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE, _DEFAULT_STACK_BYTES)


def current_context() -> int:
    _, context = driver.cuCtxGetCurrent()
    return int(context)


def clock_mhz() -> int:
    _, kilohertz = driver.cuDeviceGetAttribute(driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 0)
    return int(kilohertz) // 1000


def l2_clearer() -> Callable[[], object]:
    """A function that evicts everything from L2, in one kernel. Its buffer lives only as long as it does.

    It reads the buffer. Writing would leave dirty lines, which the next kernel would pay to evict.
    """
    size = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    buffer = torch.empty(math.ceil(_L2_FILLS * size / (4 * _ROW)), _ROW, dtype=torch.float32, device="cuda")
    return lambda: buffer.sum(1)


def queued_times_us(call: Callable[[], object], count: int, before: Callable[[], object] = lambda: None) -> list[float]:
    """The GPU time of each call, without `before`. They queue up behind a spinning kernel, to hide the host's pace."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times, head_start_us = [], float(_FIRST_HEAD_START_US)
    for _ in range(1 + count):  # the first finds how long the host needs
        torch.cuda._sleep(int(head_start_us * _CYCLES_PER_US))
        began = time.perf_counter()
        before()
        start.record()
        call()
        end.record()
        head_start_us = min(1.5e6 * (time.perf_counter() - began), _LONGEST_HEAD_START_US)
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return times[1:]


def spin_us() -> float:
    """The time of a fixed number of cycles."""
    return queued_times_us(lambda: torch.cuda._sleep(_PROBE_CYCLES), 1)[0]


class Clock:
    """Waits for the GPU's clock, which drops by up to a third for about a quarter of a second after heavy work."""

    def __init__(self, read_us: Callable[[], float] = spin_us) -> None:
        self._read_us = read_us
        self._rested_us: deque[float] = deque(maxlen=_REMEMBERED)

    def wait_for_full_speed(self) -> None:
        deadline, reading = time.monotonic() + _LONGEST_WAIT_SECONDS, self._read_us()
        while self._rested_us and reading > _SLOWER * median(self._rested_us):
            if time.monotonic() > deadline:
                self._rested_us.clear()  # a hot or shared GPU stays slow, and must not cost this wait each time
            time.sleep(_POLL_SECONDS)
            reading = self._read_us()
        self._rested_us.append(reading)


@cache
def _clock(_device: int) -> Clock:
    return Clock()


def wait_for_full_speed() -> None:
    if torch.cuda.is_initialized():
        _clock(torch.cuda.current_device()).wait_for_full_speed()


def gpu_is_shared() -> bool:
    """Whether another process is using the GPU.

    The driver's accounts cover the last second, but a container hides whose they are. Stalled launches show anywhere.
    """
    return any(map(is_other_process, _busy_processes(time.monotonic() // _ACCOUNTS_SECONDS))) or _launches_stall()


def is_other_process(pid: int) -> bool:
    """Whether the process is running, and is neither this notebook nor one of its workers."""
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
