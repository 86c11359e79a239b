"""Times `tc.tune`, torch.compile and `tc.audit` on model steps, each in a process that no profiler has slowed."""

from __future__ import annotations

import inspect
import json
import math
import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import geometric_mean, median
from typing import Any, cast

import torch

import tcwork
from tcwork.auditing.auditor import audit
from tcwork.commands.bench.ladder_table import markdown_row
from tcwork.commands.bench.steps import CASES, Step, build, resnet18_training
from tcwork.cuda.flags import keeping_flags, save_flags
from tcwork.diagnosis.thresholds import WORTH_A_SWITCH
from tcwork.tuning import Settings, tune_step
from tcwork.tuning.graphs import WARM_UP_CALLS
from tcwork.tuning.report import Tuning
from tcwork.tuning.search import COMPILING

_ROUNDS, _ROUND_SECONDS, _MOST_CALLS, _SIDE_BY_SIDE = 5, 0.06, 50, 6
_TRAPS = ("channels-last", "autocast", "tf32")
_LEAST_SHARE, _PROMISED_WITHIN, _MOST_SECONDS = 0.85, 0.15, 10


def _seconds(step: Step, calls: int = 1) -> float:
    with keeping_flags():
        getattr(step, "set_flags", lambda: None)()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls


def wall_ms(steps: Sequence[Step]) -> list[float]:
    """The median time of each step. They take turns, and a short one runs many times in a row, as in a loop."""
    for step in steps:
        _seconds(step, WARM_UP_CALLS)
    calls = [min(math.ceil(_ROUND_SECONDS / _seconds(step)), _MOST_CALLS) for step in steps]
    rounds = [list(map(_seconds, steps, calls)) for _ in range(_ROUNDS)]
    return [1e3 * median(samples) for samples in zip(*rounds, strict=True)]


def _variables_of(step: Callable[..., object]) -> dict[str, Any]:
    """Those that it and its inner functions use, which in a script would be globals."""
    own = dict(inspect.getclosurevars(step).nonlocals)
    inner = (_variables_of(value) for value in own.values() if inspect.isfunction(value))
    return {name: value for variables in (*inner, own) for name, value in variables.items()}


def pasted(step: Step, code: str) -> Step:
    variables: dict[str, Any] = {"torch": torch, **_variables_of(step), "step": step}
    with keeping_flags():  # TF32 must not reach the other forms
        exec(code, variables)
        changed: Any = partial(variables["step"])
        changed.set_flags = save_flags()
    return cast(Step, changed)


def _following(name: str, tuning: Tuning) -> tuple[Step, float]:
    """A fresh step with the advice followed, and the time that was promised for it."""
    edit = next((each for each in tuning.suggestions if CASES[name].edit and CASES[name].edit in each.line), None)
    if edit is None:
        return pasted(build(name), tuning.code), tuning.after_us / 1e3
    promised_ms = (tuning.after_us - edit.saved_us) / 1e3
    in_order = sorted(tuning.changes, key=lambda change: tuning.code.index(change.statements))
    unpadded = [change.line for change in in_order if not change.id.startswith("pad-")]
    return pasted(build(name, is_fixed=True), "\n".join(unpadded)), promised_ms


def tuning_row(name: str) -> list[str]:
    step = build(name)
    step()
    tuning = tcwork.tune(step)
    advised, promised = _following(name, tuning)
    written, reference, ours = wall_ms([step, build(name, is_fixed=True), advised])
    advice = [each.id for each in tuning.changes] + [f"edit: {each.id}" for each in tuning.suggestions]
    share = None if CASES[name].is_trap else (written - ours) / (written - reference)
    missed = {
        "a trap is advised": share is None and any(change.id.startswith(_TRAPS) for change in tuning.changes),
        "saving": share is not None and share < _LEAST_SHARE,
        "promise": bool(advice) and abs(ours / promised - 1) > _PROMISED_WITHIN,
        "time": tuning.seconds > _MOST_SECONDS,
    }
    return [
        name,
        f"{written:.2f}",
        *(f"{ms:.2f}" if share is not None or advice else "–" for ms in (reference, promised, ours)),
        "–" if share is None else f"{share:.0%}",
        f"{tuning.seconds:.1f} s",
        ", ".join(advice) or ("names the inf" if tuning.problem else "none"),
        f"MISSES {', '.join(key for key in missed if missed[key])}" if any(missed.values()) else "met",
    ]


def compile_row(name: str, all_compiled: Any, gpu_lock: Any) -> tuple[float, float, float]:
    """The times of the step as written, under torch.compile alone, and with the advice of `compile=True`."""
    stages = [COMPILING]  # during which others may use the GPU
    with ExitStack() as turn, warnings.catch_warnings(action="ignore"):

        def progress(stage: str) -> None:
            if stage == COMPILING:
                turn.close()
            elif stages[-1] == COMPILING:
                turn.enter_context(gpu_lock)
            stages.append(stage)

        try:
            step = build(name)
            advised, _ = _following(name, tune_step(step, Settings(compile=True, budget_s=math.inf, progress=progress)))
            turn.close()
            compiled = torch.compile(build(name))
            for _ in range(WARM_UP_CALLS):
                _seconds(compiled), _seconds(advised)
        finally:
            turn.close()
            all_compiled.wait()
    with gpu_lock:
        written, alone, ours = wall_ms([step, compiled, advised])
    return written, alone, ours


def print_tuning_table() -> None:
    times = ("As written", "Reference", "Promised", "Pasted")
    _print_header(("Step", *times, "Of the reference's saving", "Tuning", "Advice", "Targets"))
    for name in CASES:
        print(markdown_row(tuning_row(name)), flush=True)
        torch.cuda.empty_cache()


def print_compile_table(*names: str) -> None:
    """Compiles several steps side by side, since that takes minutes. They take turns on the GPU."""
    left, gains = list(names) or [name for name, case in CASES.items() if not case.is_trap], []
    _print_header(("Step", "As written", "torch.compile alone", "Pasted, with `compile=True`", "Faster by"))
    context = multiprocessing.get_context("spawn")
    while group := left[:_SIDE_BY_SIDE]:
        del left[:_SIDE_BY_SIDE]
        with context.Manager() as manager, ProcessPoolExecutor(len(group), context) as pool:
            shared = manager.Barrier(len(group)), manager.Lock()
            for name, future in [(name, pool.submit(compile_row, name, *shared)) for name in group]:
                if error := future.exception():  # as torch.compile alone does for the GAN
                    print(markdown_row([name, "–", "–", "–", f"raised {type(error).__name__}"]), flush=True)
                    continue
                _, alone, ours = times = future.result()
                gains.append(alone / ours)
                print(markdown_row([name, *(f"{ms:.2f}" for ms in times), f"{gains[-1]:.2f}×"]), flush=True)
    is_met = geometric_mean(gains) >= 2 and min(gains) > 1 - WORTH_A_SWITCH
    print(f"Geometric mean {geometric_mean(gains):.2f}×, lowest {min(gains):.2f}×: {'met' if is_met else 'MISSES'}")


def print_audit_times() -> None:
    step, seconds = resnet18_training(), []
    step()  # it loads cuDNN, with or without an audit
    one_call = _seconds(step)
    for _ in range(4):
        start = time.perf_counter()
        report = audit(step)
        seconds.append(time.perf_counter() - start)
    first = seconds[0] - report.runs * one_call
    print(json.dumps({"launches": report.launches, "first": first, "warm": median(seconds[1:])}))


def _print_header(titles: Sequence[str]) -> None:
    print(markdown_row(titles), markdown_row(["---"] * len(titles)), sep="\n")


if __name__ == "__main__":
    tables: dict[str, Any] = {"tune": print_tuning_table, "compile": print_compile_table, "audit": print_audit_times}
    tables[sys.argv[1]](*sys.argv[2:])
