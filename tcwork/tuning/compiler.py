"""Keeps torch.compile out of a tuning's comparisons, times and budget, and its trials out of the user's limit."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tcwork.auditing.capture.watcher import compiler_stance

_RECOMPILES_IN_TRIALS = 16


def seconds_compiling() -> float:
    """In this process so far."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return float(dynamo.calculate_time_spent()["total_wall_time"]) if dynamo else 0


def clock_without_compiling() -> float:
    return time.perf_counter() - seconds_compiling()


def eagerly() -> AbstractContextManager[object]:
    """A context in which compiled code runs as written, so that hooks and patches neither miss it nor end up in it."""
    return compiler_stance("force_eager")


def graphs_compiled() -> int:
    """In this process so far."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0


@contextmanager
def sparing_the_recompile_limit() -> Iterator[None]:
    """A context whose recompilations leave the user as many as before. Past the limit, a model runs eagerly."""
    if not (before := graphs_compiled()):
        yield
        return
    config: Any = sys.modules["torch._dynamo.config"]
    config.recompile_limit += _RECOMPILES_IN_TRIALS
    try:
        yield
    finally:
        config.recompile_limit -= max(_RECOMPILES_IN_TRIALS - (graphs_compiled() - before), 0)
