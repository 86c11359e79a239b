"""A measurement, with its verdict and findings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

from tcwork.diagnosis.evidence import Evidence, JudgedKernel, Judgement, judge, tflops
from tcwork.diagnosis.failure_mode import Finding
from tcwork.diagnosis.kernel_names import Verdict
from tcwork.diagnosis.observation import Observation
from tcwork.diagnosis.rules import diagnose, notes_on
from tcwork.kinds import kind_of, program_for
from tcwork.model import gpus
from tcwork.model.display import Displayable
from tcwork.model.errors import BadInput
from tcwork.model.experiment import Experiment
from tcwork.model.measurement import Device, Measurement, Status
from tcwork.results.fix import Fix, FixSearch, far_faster_setting
from tcwork.results.forecast import Forecast, forecast
from tcwork.results.roofline import Bound, Limit, bounds
from tcwork.sources.choice import Source, replay_source
from tcwork.sources.recording import RulesOnly


@dataclass(frozen=True, repr=False, eq=False)
class Result(Displayable):
    """One run of an experiment, live or recorded. In a notebook it displays as a plot with an explanation.

    Attributes:
        experiment: What was run.
        measurement: The raw data, from which everything else is derived.
    """

    experiment: Experiment
    measurement: Measurement
    _origin: Source

    @property
    def status(self) -> Status:
        """One of "ran", "refused", "crashed" and "not-recorded"."""
        return self.measurement.status

    @property
    def source(self) -> Literal["live", "recorded"] | None:
        """Either "live" or "recorded"; None if the recording lacks this experiment."""
        return None if self.status == "not-recorded" else self._origin.name

    @property
    def device(self) -> Device:
        """The GPU and the library versions."""
        return self.measurement.device

    @property
    def verdict(self) -> Verdict:
        """One of "tensor-cores", "cuda-cores" and "unknown"."""
        return self._judgement.verdict

    @property
    def evidence(self) -> Evidence | None:
        """What the verdict is based on: "counters", "sass", "rate" or "name"."""
        return self._judgement.evidence

    @property
    def kernels(self) -> tuple[JudgedKernel, ...]:
        """The kernels in launch order, each with its `name`, `verdict`, `gpu_us`, `launches` and `role`."""
        return self._judgement.kernels

    @property
    def gpu_us(self) -> float | None:
        """The kernel time of one call, in microseconds."""
        return self.measurement.gpu_us

    @property
    def correct(self) -> bool | None:
        """Whether the output matches a float64 reference; None if nothing ran."""
        return self.measurement.correct

    @property
    def error(self) -> float | None:
        """The output's relative error; None if nothing ran, or if it holds NaN or inf."""
        return self.measurement.error

    @property
    def reason(self) -> str | None:
        """The library's own words for a refusal or a crash."""
        return self.measurement.reason

    @property
    def warnings(self) -> tuple[str, ...]:
        """Reasons to doubt the time."""
        return self.measurement.warnings

    @property
    def tflops(self) -> float | None:
        """The rate of useful operations, in 10¹² per second."""
        return tflops(self.experiment, self.measurement)

    @property
    def peak_share(self) -> float | None:
        """The rate as a fraction of the GPU's published Tensor Core peak for this type, where that is known."""
        accumulator = str(self.experiment.active_fields().get("accumulate", "fp32"))
        peak = gpus.tensor_peak_tflops(self.device, self.experiment.math_dtype, accumulator)
        return self.tflops / peak if self.tflops and peak else None

    @property
    def bound_us(self) -> float | None:
        """The least time that the GPU's published figures allow, if it has any. It is not a measurement."""
        return self.bounds[0].us if self.bounds else None

    @property
    def bound_by(self) -> Limit | None:
        """What sets `bound_us`: "math" or "memory"."""
        return self.bounds[0].by if self.bounds else None

    @cached_property
    def bounds(self) -> tuple[Bound, ...]:
        return bounds(self.experiment, self.device)

    @property
    def shown_bounds(self) -> tuple[Bound, ...]:
        return () if self.forecast.is_refusal else self.bounds  # a call that is refused has no time to bound

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """The failure modes that it shows, the worst first. If nothing ran, those that the rules expect."""
        return diagnose(self._observation)

    @property
    def notes(self) -> tuple[str, ...]:
        """If nothing ran, what is documented for this experiment on this GPU and is no mistake."""
        return notes_on(self._observation, self.findings)

    @property
    def may_be_refused(self) -> bool:
        return bool(self.notes) and any(self._observation.possible_refusals())  # for a reason that `notes` gives

    @property
    def is_irregular(self) -> bool:
        return any(self._observation.irregularities())

    @cached_property
    def forecast(self) -> Forecast:
        return Forecast() if self.source else forecast(self, self._origin, run_on)

    @property
    def nearest(self) -> tuple[Experiment, ...]:
        """Recorded experiments close to one that was not recorded. They show its finding, if any nearby does."""
        return tuple(result.experiment for result in self.forecast.nearest)

    @property
    def is_from_the_rules(self) -> bool:
        return isinstance(self._origin, RulesOnly)

    @cached_property
    def fix_search(self) -> FixSearch:
        return FixSearch(self, partial(run_on, source=self._origin))

    @cached_property
    def far_faster(self) -> Fix | None:
        """For a recorded run without a finding, a recorded setting that does its work several times as fast."""
        if self.source != "recorded" or not self.correct or self.findings:
            return None
        return far_faster_setting(self, partial(run_on, source=self._origin))

    @property
    def advised(self) -> Experiment | None:
        """If nothing ran, the experiment with the first advised change that no recorded run speaks against."""
        if self.source:
            return None
        fixes = (finding.fix for finding in self.findings if finding.id not in self.forecast.no_gain)
        return next((self.experiment.replace(**fix) for fix in fixes if fix), None)

    @cached_property
    def recorded_twin(self) -> Result | None:
        """If the live GPU lacks the features or the memory for this experiment, the same on the recorded GPU."""
        if self.source != "live":
            return None
        has_type = gpus.multiplies(self.device, self.experiment.math_dtype)
        if has_type and self.verdict == "tensor-cores":
            return None
        twin = run_on(self.experiment, replay_source())
        if twin.source and self.measurement.is_out_of_memory:
            return twin
        if not twin.source or twin.device.arch == self.device.arch:
            return None
        does_better = twin.verdict == "tensor-cores" or (twin.status == "ran" and self.status != "ran")
        return twin if does_better or not has_type else None

    @property
    def code(self) -> str:
        """A standalone program, or the cuDNN calls that were made, below a description of their buffers."""
        if program := program_for(self.experiment):
            return program.text
        calls = self.measurement.library_calls
        buffers = kind_of(self.experiment).buffers(self.experiment) if calls else ()
        return "".join(f"{line}\n" for line in [*(buffer.comment for buffer in buffers), *calls])

    def fix(self) -> Fix:
        """Runs the candidate changes, one on top of another where one is not enough, and returns the best."""
        return self.fix_search.finish()

    def to_dict(self) -> dict[str, Any]:
        """The object that `tcwork run --json` prints, without its `measured_fix`."""
        measured = self.measurement.to_dict()
        outcome = ("status", "source", "verdict", "evidence", "correct", "error", "reason", "warnings")
        speed = ("gpu_us", "tflops", "peak_share", "bound_us", "bound_by")
        details = ("stage", "tolerance", "quartiles_us", "wall_us", "timed_calls", "attempts", "matrix_opcodes")
        return {
            "experiment": self.experiment.described(),
            **{name: getattr(self, name) for name in (*outcome, *speed)},
            "kernels": [vars(kernel) | {"role": kernel.role} for kernel in self.kernels],
            "findings": [self._finding_dict(finding) for finding in self.findings],
            **{name: measured[name] for name in (*details, "timing_method", "compiled", "cublas_us", "device")},
            "notes": list(self.notes),
            "ignored_fields": self.experiment.ignored_fields(),
            "nearest": [experiment.to_dict() for experiment in self.nearest],
        }

    def _finding_dict(self, finding: Finding) -> dict[str, Any]:
        tried = self.forecast.no_gain.get(finding.id)
        return {name: getattr(finding, name) for name in ("id", "fix", "detail", "expected")} | {
            "did_not_help": tried and tried.to_comparison()
        }

    def __repr__(self) -> str:
        """A summary without timings, so that notebook tests can compare it."""
        outcome = f"ran, {self.verdict}" if self.status == "ran" else self.status
        if self.correct is False:
            outcome = f"WRONG NUMBERS, {outcome}"
        ids = ", ".join(finding.id for finding in self.findings) or "none"
        return f"{self.experiment}: {outcome}; {'findings' if self.source else 'expected'}: {ids}"

    @cached_property
    def _observation(self) -> Observation:
        return observe(self.experiment, self.measurement, self.verdict)

    @cached_property
    def _judgement(self) -> Judgement:
        return judge(self.experiment, self.measurement)


def observe(experiment: Experiment, measurement: Measurement, verdict: Verdict) -> Observation:
    return kind_of(experiment).observation.of_run(experiment, measurement, verdict)


def stages(experiment: Experiment, source: Source) -> Iterator[Result]:
    """The timed result first, then the same with stronger evidence."""
    if not isinstance(experiment, Experiment):
        raise BadInput(f"Expected an experiment, such as tcwork.Conv(); got {experiment!r}.")
    experiment = experiment.for_gpu(source.device)
    return (Result(experiment, measurement, source) for measurement in source.stages(experiment))


def run_on(experiment: Experiment, source: Source) -> Result:
    *_, last = stages(experiment, source)
    return last
