"""What PyTorch does not pass on from the CUDA driver."""

from __future__ import annotations

from cuda.bindings import driver

_DEFAULT_STACK_BYTES = 1024


def context_fault() -> str | None:
    """The driver's words, if a kernel has killed the context."""
    (status,) = driver.cuCtxSynchronize()
    if status == driver.CUresult.CUDA_SUCCESS:
        return None
    _, meaning = driver.cuGetErrorString(status)
    return f"{status.name}: {meaning.decode()}"


def release_local_memory() -> None:
    """For a kernel that spills, the driver makes room for every thread that the GPU can hold, and then keeps it."""
    _, stack_bytes = driver.cuCtxGetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE)
    if stack_bytes and stack_bytes > _DEFAULT_STACK_BYTES:  # it is None if the context is dead
        driver.cuCtxSetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE, _DEFAULT_STACK_BYTES)


def current_context() -> int:
    _, context = driver.cuCtxGetCurrent()
    return int(context)


def clock_mhz() -> int:
    _, kilohertz = driver.cuDeviceGetAttribute(driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 0)
    return int(kilohertz) // 1000
