"""What a run gives: plain data, the same live or recorded, with no judgement in it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

import msgspec

Status = Literal["ran", "refused", "crashed", "not-recorded"]
TimingMethod = Literal["cold-l2", "warm-l2"]
COLD_L2: TimingMethod = "cold-l2"  # the timer's
WARM_L2: TimingMethod = "warm-l2"  # that of recordings before version 3
LEFT_IN_L2 = "inputs left in L2"
TWO_METHODS = (
    f"These times are not comparable: some were recorded with their {LEFT_IN_L2}, which can make a call faster. "
    "`tcwork record` times those again."
)
SHARED_GPU = "Another process was using the GPU, so this timing may be too long."
OLDER_CODE = "This was recorded with an earlier version of tcwork's own code, so today's may give another result."
BY_EVENTS = (
    "Timed by CUDA events, since CUPTI reported no kernels. The time includes a few µs around each launch, and the "
    "kernels' names are unknown. Run `tcwork doctor` for the fix."
)


class Stage(StrEnum):
    """Where a run was refused or crashed. The values are stored in recordings and in JSON, so they never change."""

    # tcwork's own
    MEMORY_CHECK = "memory check"
    ALLOCATION = "allocation"
    ARCHITECTURE_CHECK = "architecture check"
    SAFETY_CHECK = "tcwork's own check"
    WORKER = "worker"
    PROBE = "probe"
    # cuDNN's legacy API
    INPUT_DESCRIPTOR = "input descriptor"
    FILTER_DESCRIPTOR = "filter descriptor"
    OUTPUT_DESCRIPTOR = "output descriptor"
    ALGORITHM_QUERY = "algorithm list"
    ALGORITHM_LIST = "v7 list"
    WORKSPACE_QUERY = "workspace query"
    FILTER_REORDERING = "filter reordering"
    # cuDNN's graph API
    TENSOR = "tensor"  # followed by its name
    OPERATION = "operation"
    OPERATION_GRAPH = "operation graph"
    DEVICE_DESCRIPTION = "device description"
    HEURISTICS = "heuristics"
    HEURISTICS_FOR = "heuristics for"  # followed by another architecture
    ENGINE = "engine"
    ENGINE_CONFIGURATION = "engine configuration"
    EXECUTION_PLAN = "execution plan"
    VARIANT_PACK = "variant pack"
    # Standalone programs
    PYTORCH_CALL = "PyTorch call"
    CUDNN_FRONTEND = "cuDNN frontend"
    COMPILATION = "compilation"
    COMPILATION_FOR = "compilation for"  # followed by another architecture
    LAUNCH = "launch"
    EXECUTION = "execution"

    def of(self, subject: str) -> str:
        """The label of a stage that names its subject, such as "tensor A"."""
        return f"{self} {subject}"


_STAGES = {stage.value: stage for stage in Stage}


@dataclass(frozen=True)
class Device:
    """A GPU and its software.

    Attributes:
        name: The driver's name for it.
        capability: The compute capability, such as (9, 0).
        multiprocessors: The number of SMs.
        clock_mhz: The SM clock rate; 0 if it is not known.
        memory_bytes: The size of its memory.
        versions: The versions of the driver and the libraries, by name.
    """

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    clock_mhz: int
    memory_bytes: int
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def arch(self) -> str:
        """The architecture, such as "sm_90"."""
        return "sm_{}{}".format(*self.capability)

    @property
    def software(self) -> str:
        """The `versions`, as one line of text."""
        return ", ".join(f"{name} {version}" for name, version in self.versions.items())

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Device:
        """A device from its attributes, as JSON gives them."""
        return msgspec.convert(data, cls)


@dataclass(frozen=True)
class Kernel:
    """The raw measurement of one kernel.

    Attributes:
        name: The kernel's full name.
        gpu_us: The total time of its launches in one call, as the median over the timed calls.
        launches: How many times one call launches it.
        counted_matrix_math: Whether the hardware counters saw matrix instructions; None if they were not read.
    """

    name: str
    gpu_us: float
    launches: int = 1
    counted_matrix_math: bool | None = None


@dataclass(frozen=True)
class Attempt:
    """One algorithm, engine or graph that cuDNN listed or was asked for, and its answer.

    Attributes:
        candidate: What was tried, such as "engine 0".
        stage: The last stage that it reached.
        status: cuDNN's status.
        detail: cuDNN's reasons for a refusal, or its notes on the candidate.
        chosen: Whether this is the one that was used.
    """

    candidate: str
    stage: str
    status: str
    detail: str = ""
    chosen: bool = False


@dataclass(frozen=True)
class Measurement:
    """The raw data of one run. It holds no verdict, so a recording stays valid when the rules change.

    Attributes:
        status: "ran", "refused", "crashed" or "not-recorded".
        device: The GPU and the library versions.
        kernels: The kernels, in launch order.
        gpu_us: The total kernel time of a call, as the median over the timed calls.
        quartiles_us: The lower and upper quartiles of that time.
        wall_us: The time of a call by the host's clock, including launch overhead.
        timed_calls: How many calls were timed.
        correct: Whether the output matches the reference.
        error: The error relative to the reference; None if the output contains NaN or inf.
        tolerance: The largest error that counts as correct.
        stage: Where it was refused or crashed.
        reason: The library's message. For a learner's kernel, what is wrong with its output.
        attempts: The algorithms or engines that cuDNN listed or was asked for.
        library_calls: The cuDNN calls that were made, as C.
        matrix_opcodes: The matrix instructions in our own kernel's SASS; None if it was not read.
        source_hash: The hash of our own kernel's source.
        resources: For a GEMM rung, its `registers` per thread, its `shared_bytes` and `threads` per block,
            its `blocks`, and the fields of its plan if it has one.
        profile: For a GEMM rung, the hardware counters that explain its speed.
        gpu_was_shared: Whether another process used the GPU during the timing.
        compiled: What Triton chose: `instruction`, `async_loads`, `narrow_loads`, `registers`, `spills` and so on.
        cublas_us: For a Triton kernel, cuBLAS's time on the same matrices; None if cuBLAS refuses them.
        timing_method: "cold-l2" if L2 was cleared before each timed call; "warm-l2" in an older recording.
        code_has_changed: Whether this was recorded with an earlier version of our own kernel.
    """

    status: Status
    device: Device
    kernels: tuple[Kernel, ...] = ()
    gpu_us: float | None = None
    quartiles_us: tuple[float, float] | None = None
    wall_us: float | None = None
    timed_calls: int = 0
    correct: bool | None = None
    error: float | None = None
    tolerance: float | None = None
    stage: str | None = None
    reason: str | None = None
    attempts: tuple[Attempt, ...] = ()
    library_calls: tuple[str, ...] = ()
    matrix_opcodes: tuple[str, ...] | None = None
    source_hash: str | None = None
    resources: dict[str, int] | None = None
    profile: dict[str, float] | None = None
    gpu_was_shared: bool = False
    compiled: dict[str, int | str | bool] | None = None
    cublas_us: float | None = None
    timing_method: TimingMethod | None = None
    code_has_changed: bool = False

    @property
    def is_out_of_memory(self) -> bool:
        """Whether it did not fit in the GPU's free memory, which says nothing about the experiment."""
        return self.known_stage in (Stage.MEMORY_CHECK, Stage.ALLOCATION)

    @property
    def known_stage(self) -> Stage | None:
        """The `stage` as an enum member; None if there is none, or if it is the name of a cuDNN function."""
        label = self.stage or ""
        return _STAGES.get(label) or _STAGES.get(label.rpartition(" ")[0])

    @property
    def is_counted(self) -> bool:
        """Whether the hardware counters were read for every kernel."""
        return not self.is_timed_by_events and all(kernel.counted_matrix_math is not None for kernel in self.kernels)

    @property
    def is_timed_by_events(self) -> bool:
        """Whether CUPTI gave no kernels, so that `gpu_us` is the time between two CUDA events."""
        return self.status == "ran" and not self.kernels

    @property
    def warnings(self) -> tuple[str, ...]:
        """Reasons to doubt the time."""
        doubts = {
            SHARED_GPU: self.gpu_was_shared,
            BY_EVENTS: self.is_timed_by_events,
            OLDER_CODE: self.code_has_changed,
        }
        return tuple(doubt for doubt, holds in doubts.items() if holds)

    def with_counters(self, counted: dict[str, bool]) -> Measurement:
        """The same run with these counter readings, by kernel name, and no others."""
        kernels = (dataclasses.replace(k, counted_matrix_math=counted.get(k.name)) for k in self.kernels)
        return dataclasses.replace(self, kernels=tuple(kernels), profile=self.profile if counted else None)

    def to_dict(self) -> dict[str, Any]:
        """The attributes, as plain data for JSON."""
        return dataclasses.asdict(self)  # msgspec would leave out the defaults of a measurement that it decoded

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Measurement:
        """The inverse of `to_dict`."""
        return msgspec.convert(data, cls)


def has_two_methods(measurements: Iterable[Measurement]) -> bool:
    return len({each.timing_method for each in measurements} - {None}) > 1


def warnings_about(*measurements: Measurement) -> tuple[str, ...]:
    """Reasons to doubt these times, or a comparison of them."""
    own = dict.fromkeys(doubt for each in measurements for doubt in each.warnings)
    return (*own, TWO_METHODS) if has_two_methods(measurements) else tuple(own)
