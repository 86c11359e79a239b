"""The steps at which a run can be refused, or crash."""

from __future__ import annotations

from enum import StrEnum


class Stage(StrEnum):
    """The values stand in recordings and in JSON, so they never change."""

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

    @classmethod
    def from_label(cls, label: str | None) -> Stage | None:
        """None for any other label, such as the name of a cuDNN function."""
        label = label or ""
        return _BY_LABEL.get(label) or _BY_LABEL.get(label.rpartition(" ")[0])


_BY_LABEL = {stage.value: stage for stage in Stage}
