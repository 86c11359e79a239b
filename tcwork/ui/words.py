"""The sentences about a result, and the numbers and labels that all reports share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from tcwork.diagnosis.evidence import Evidence
from tcwork.kinds import own_code_of
from tcwork.model import gpus
from tcwork.model.experiment import Experiment, describe_fields
from tcwork.model.fields import Value
from tcwork.model.measurement import LEFT_IN_L2, WARM_L2, Device, Measurement, Stage, warnings_about
from tcwork.model.probe import ProbeResult
from tcwork.results.comparison import Comparison, varied_fields
from tcwork.results.fix import Fix
from tcwork.results.result import Result
from tcwork.results.roofline import Bound
from tcwork.ui.blocks import Tone

ROLES = {
    "tensor": "Tensor Core math",
    "plain": "CUDA core math",
    "conversion": "Conversion, padding",
    "unknown": "Unknown",
}
CORES = {"tensor-cores": "Tensor Cores", "cuda-cores": "CUDA cores", "unknown": "unknown"}
BAR_ROLES = ROLES | {
    "wrong": "Wrong numbers",
    "other": "No matrix work",
    "step": "A whole step",
    "events": "Timed by CUDA events",
    "saved": "Saved at the same precision",
    "saved-inexactly": "Saved at lower precision",
    "replayed": "Saved on a replay",
    "elsewhere": "Measured on another GPU",
    "bound": "Bound, not measured",
}
_EVIDENCE = {
    "counters": "hardware counters",
    "sass": "the kernel's SASS",
    "rate": "a rate that CUDA cores cannot reach",
    "name": "kernel names only",
}
_SELF_EXPLAINING = ("layout", "dtype", "math", "path")  # their values need no field name


def counted(count: int, noun: str, plural: str = "") -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}" if count else f"no {noun}"


def listed(items: Sequence[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)


def cut(text: str, longest: int = 44) -> str:
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def duration(microseconds: float) -> str:
    if microseconds >= 10**8:
        return f"{microseconds / 10**6:,.1f} s"
    if microseconds >= 10_000:
        return f"{microseconds / 1000:,.1f} ms"
    if 0 < microseconds < 0.05:
        return "<0.1 µs"
    return f"{microseconds:,.0f} µs" if microseconds >= 100 else f"{microseconds:.1f} µs"


def times(factor: float) -> str:
    return f"{factor:.0f}×" if factor >= 10 else f"{factor:.1f}×"


def relative_error(result: Result) -> str:
    if result.error is None:
        return "NaN or inf"
    return two_digits(result.error)


def two_digits(error: float) -> str:
    return f"{error:.1e}".replace("e-0", "e-").replace("e+00", "") if error else "0"


def rate(result: Result) -> str:
    return tera_rate(result.tflops or 0, "OP/s" if result.experiment.math_dtype == "int8" else "FLOP/s")


def tera_rate(tera: float, unit: str) -> str:
    value, prefix = (tera, "T") if tera >= 1 else (1000 * tera, "G")
    return f"{value:,.0f} {prefix}{unit}" if value >= 100 else f"{value:.3g} {prefix}{unit}"


def question_asked(result: Result) -> str | None:
    """The other architecture that cuDNN or the compiler was asked about, if any."""
    arch = result.experiment.active_fields().get("target_arch", "native")
    return None if arch == "native" else str(arch)


def headline(result: Result) -> tuple[Tone, str]:
    stage = result.measurement.known_stage
    if result.is_from_the_rules:
        return "neutral", f"Nothing ran: the {result.device.name} has no recording."
    if result.measurement.is_out_of_memory:
        return "neutral", "This did not fit in the GPU's free memory."
    if result.status == "not-recorded":
        return "neutral", "This choice was not recorded, and nothing ran."
    if result.status == "crashed" and stage is Stage.WORKER:
        return "bad", "The worker was lost. A fresh one takes over."
    if result.status == "crashed":
        return "bad", "The kernel killed its CUDA context."
    if stage is Stage.COMPILATION_FOR:
        return "bad", f"It does not compile for {question_asked(result)}."
    if stage is Stage.HEURISTICS_FOR:
        return "bad", f"cuDNN refuses this for an {question_asked(result)} GPU."
    if stage is Stage.SAFETY_CHECK:
        return "bad", f"Refused by {stage}."
    if result.status == "refused":
        return "bad", f"Refused at the {result.measurement.stage} stage."
    if not result.correct:
        return "bad", "Wrong numbers, and no error was raised."
    if result.verdict == "unknown":
        return "neutral", "It ran, but the evidence does not show which cores it used."
    if result.verdict == "cuda-cores":
        return "slow", "Tensor Cores did not run."
    if any(finding.harm == "wrong" for finding in result.findings):
        return "slow", "Tensor Cores ran, but the code has a hidden bug."
    if any(finding.harm == "inexact" for finding in result.findings):
        return "slow", "Tensor Cores ran, and precision was lost."
    if result.far_faster:
        return "neutral", "Tensor Cores ran, but another setting is much faster."
    return ("slow", "Tensor Cores ran, but not well.") if result.findings else ("good", "Tensor Cores ran.")


def outcome(result: Result) -> str:
    """A result in a few words, for the end of a bar or a table's cell."""
    if result.gpu_us is None:
        return result.status.replace("-", " ")
    return duration(result.gpu_us) + ("" if result.correct else ", wrong numbers")


def outcome_and_cores(result: Result) -> str:
    is_known = result.correct and result.verdict != "unknown"
    return outcome(result) + (f" on {CORES[result.verdict]}" if is_known else "")


def least_times(result: Result) -> str:
    """The roofline's bounds, and what could beat them."""
    if result.forecast.is_refusal:
        return ""
    if not result.bounds:
        return "" if result.source else f"tcwork has no published peaks for the {result.device.name}, and so no bound."
    each = [f"{duration(bound.us)} on {cores_of(result, bound)}, set by {bound.by}" for bound in result.bounds]
    said = [f"Least time by published peaks, not measured: {'; '.join(each)}."]
    if any(bound.by == "math" for bound in result.bounds) and result.experiment.may_save_operations:
        said.append("Winograd and FFT can beat a math bound.")
    if result.gpu_us and any(result.gpu_us < bound.memory_us for bound in result.bounds):
        said.append("Data that is still in L2 can beat a memory bound.")
    return " ".join(said)


def cores_of(result: Result, bound: Bound) -> str:
    """The cores of a bound, with the type that Tensor Cores would round the input to."""
    is_narrowed = bound.cores == "tensor-cores" and (
        bound.dtype == "tf32" or bound.dtype != result.experiment.math_dtype
    )
    return CORES[bound.cores] + (f" in {bound.dtype}" if is_narrowed else "")


def other_run(missing: Result, run: Result) -> str:
    """What distinguishes a recorded run from the one that was asked for."""
    changes = describe_fields(run.experiment.changes_from(missing.experiment))
    if changes and run.device.name == missing.device.name:
        return f"Another run: {changes}"
    where = f"{gpus.short_name(run.device.name)}, not the {gpus.short_name(missing.device.name)}"
    return f"{where}: {changes or 'the same run'}"


def origin(result: Result) -> str:
    if result.is_from_the_rules:
        return f"From tcwork's rules for the {result.device.name}"
    opening = {"live": "Live on", "recorded": "Recorded on", None: "The recording is from"}[result.source]
    return f"{opening} {result.device.name}{older_method(result.measurement)}"


def older_method(measurement: Measurement) -> str:
    """The label of a time that today's timer did not take; empty for any other."""
    return f", with {LEFT_IN_L2}" if measurement.timing_method == WARM_L2 else ""


def warning(*measured: Measurement | ProbeResult) -> str:
    """The reasons to doubt these timings; empty if there are none."""
    together = warnings_about(*(each for each in measured if isinstance(each, Measurement)))
    return " ".join(dict.fromkeys([*(doubt for each in measured for doubt in each.warnings), *together]))


def measured_on(source: Literal["live", "recorded"], device: Device) -> str:
    return f"{source.capitalize()} on {device.name}"


def provenance(result: Result) -> str:
    return f"{origin(result)} ({result.device.software})" if result.device.software else origin(result)


def evidence(level: Evidence | None) -> str | None:
    return f"Evidence: {_EVIDENCE[level]}" if level else None


def reason_lines(result: Result) -> list[str]:
    """The lines of a refusal, with the reason first. Triton quotes the kernel before it gives its reason."""
    lines = (result.reason or "").splitlines()
    return [lines[-1], *lines[:-1]] if lines and lines[0].startswith("CompilationError: at ") else lines


def reason_opening(result: Result) -> list[str]:
    """The first line of a refusal; and after cuDNN's bare status, its first real reason too."""
    return reason_lines(result)[: 2 if result.measurement.library_calls else 1]


def remarks(result: Result) -> list[str]:
    opcodes = result.measurement.matrix_opcodes
    said = [f"The kernel's SASS contains {', '.join(opcodes)}."] if opcodes else []
    if compiled := result.measurement.compiled:
        said.append(compiler_choices(compiled))
    if cublas_us := result.measurement.cublas_us:
        said.append(f"cuBLAS takes {duration(cublas_us)} on the same matrices.")
    if result.measurement.known_stage is Stage.HEURISTICS_FOR:
        said.append("This is cuDNN's answer, not a run on such a GPU.")
    return said + _answer_only(result)


def compiler_choices(compiled: Mapping[str, Value]) -> str:
    loads = "asynchronous" if compiled["async_loads"] else "synchronous"
    return (
        f"Triton chose {compiled['instruction']} and {loads} loads. Registers per thread: {compiled['registers']}; "
        f"spills: {compiled['spills']}; shared memory: {int(compiled['shared_bytes']) / 1024:.0f} KiB."
    )


def _answer_only(result: Result) -> list[str]:
    arch = question_asked(result)
    if not arch or result.status != "ran":
        return []
    if own_code_of(result.experiment):
        return [f"It compiles for {arch}; the run was on the GPU named here."]
    return [f"cuDNN says that an {arch} GPU would accept it; the run was on the GPU named here."]


def fix_summary(fix: Fix) -> str | None:
    before, after = fix.before, fix.after
    if after is None:
        return None
    changes, doubt = f"`{describe_fields(fix.changes)}`", warning(before.measurement, after.measurement)
    if not fix.worked:
        return f"Tried {changes}: {outcome(before)} → {outcome(after)}. It does not help here. {doubt}".strip()
    parts = [f"{changes}: {outcome(before)} → {outcome(after)}"]
    if before.correct and fix.speedup and fix.speedup > 1.1:
        parts.append(f"{times(fix.speedup)} faster")
    if after.verdict == "tensor-cores" and before.verdict != after.verdict:
        parts.append("on Tensor Cores")
    if before.correct and any(finding.harm == "wrong" for finding in before.findings):
        parts.append("and the hidden bug is gone")
    elif before.status != "ran":
        parts.append(f"error {relative_error(after)}")
    elif relative_error(before) != relative_error(after):
        parts.append(f"error {relative_error(before)} → {relative_error(after)}")
    return " ".join([f"{', '.join(parts)}.", *fix.costs, *_answer_only(after), doubt]).strip()


def labels_of(comparison: Comparison) -> Sequence[str]:
    names = comparison.labels or labels([result.experiment for result in comparison])
    if not comparison.gpus:
        return names
    return [f"{name} · {gpu.removeprefix('NVIDIA ')}" for name, gpu in zip(names, comparison.gpus, strict=True)]


def labels(experiments: Sequence[Experiment]) -> list[str]:
    """A short name for each, made of what distinguishes it from the others."""
    varied = varied_fields(experiments)

    def label(experiment: Experiment) -> str:
        fields = experiment.described()
        names = [name for name in fields if name in varied]
        if "kind" in varied or not names:
            names = [name for name in fields if name in ("kind", "dtype", *experiment.to_dict())]
        return " · ".join(
            str(fields[name]) if name in ("kind", *_SELF_EXPLAINING) else f"{name}={fields[name]}" for name in names
        )

    return [label(experiment) for experiment in experiments]
