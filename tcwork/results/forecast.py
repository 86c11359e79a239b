"""What a choice that was not recorded would probably do, going by the rules and by recorded runs like it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice, takewhile
from math import gcd
from typing import TYPE_CHECKING, Literal

from tcwork.diagnosis.failure_mode import Finding, mode_of
from tcwork.diagnosis.rules import diagnose
from tcwork.diagnosis.thresholds import is_clearly_faster
from tcwork.kinds import kind_of
from tcwork.kinds.matmul.dtype_rules import dtype_unsupported
from tcwork.model import gpus
from tcwork.model.dtypes import DTYPES
from tcwork.model.experiment import Experiment
from tcwork.model.measurement import TWO_METHODS, Device
from tcwork.results.fix import Fix
from tcwork.sources.choice import Source, replay_source
from tcwork.sources.nearby import nearest
from tcwork.sources.recording import SHIPPED, Replay

if TYPE_CHECKING:
    from tcwork.results.result import Result

_SHOWN = 3
_MOST_READ = 300  # this keeps the answer under 0.3 s
_MOST_COMPARED = 40
_WIDEST_ALIGNMENT = 16
_COUNTS = ("batch", "heads", "n", "h", "w")  # of matrices, images or pixels, which misalign nothing
_FEWEST_TO_GO_BY = 5000  # in a quick recording, the nearest runs give the wrong outcome one time in twenty
_ONLY_ON_TENSOR_CORES = ("fp8",)

Outcome = Literal["refused", "crashed", "wrong", "tensor-cores", "cuda-cores", "unknown"]
Basis = Literal[
    # Where the recording is dense, the nearest runs that the rules cannot tell from this one decide.
    "like-runs",
    "mixed-runs",  # they differ, show faults that the rules do not expect, or say nothing of other sizes
    "no-like-run",
    # Otherwise the rules do.
    "finding",
    "type-refused",  # only Tensor Cores multiply it, and this GPU's do not
    "type-on-cuda-cores",
    "type-may-be-converted",
    "counterexample",  # a run on the shipped recording's GPU contradicts the rules
    "other-gpus-finding",
    "like-runs-elsewhere",
    "no-finding",
]


@dataclass(frozen=True)
class Forecast:
    basis: Basis = "no-finding"
    deciding: Finding | None = None  # if the basis is "finding"
    nearest: tuple[Result, ...] = ()  # recorded runs to offer in its place
    unforeseen: tuple[Finding, ...] = ()  # the faults of like runs that the rules do not expect
    elsewhere: tuple[Result, ...] = ()  # on the shipped recording's GPU: the same experiment, or else the nearest
    counterexample: Result | None = None  # one of those
    # By finding, a recorded change that did not help: in the same experiment there, or else in the nearest run.
    no_gain: Mapping[str, Fix] = field(default_factory=dict)

    @property
    def shown(self) -> tuple[Result, ...]:
        """The recorded runs that are shown beside it. Nothing that is said of it rests on any other."""
        return (*self.elsewhere, *self.nearest)

    @property
    def is_refusal(self) -> bool:
        """Whether it states that the call is refused."""
        if self.basis == "like-runs":
            return self.outcomes == ["refused"]
        is_by_a_rule = self.basis == "finding" and self.deciding is not None and self.deciding.harm == "refused"
        return is_by_a_rule or self.basis == "type-refused"

    @property
    def outcomes(self) -> list[Outcome]:
        """The different outcomes of the nearest runs."""
        return list(dict.fromkeys(map(outcome_of, self.nearest)))


def outcome_of(run: Result) -> Outcome:
    if run.status != "ran":
        return "refused" if run.status == "refused" else "crashed"
    return "wrong" if not run.correct or any(finding.harm == "wrong" for finding in run.findings) else run.verdict


def expected_findings(experiment: Experiment, device: Device) -> tuple[Finding, ...]:
    """The findings that the rules give without a run."""
    return diagnose(kind_of(experiment).observation.without_a_run(experiment, device))


def forecast(missing: Result, source: Source, run_on: Callable[[Experiment, Source], Result]) -> Forecast:
    run = cache(run_on)

    def nearby() -> Iterator[Result]:
        recorded = nearest(source.recording, missing.experiment) if isinstance(source, Replay) else ()
        return (run(experiment, source) for experiment in islice(recorded, _MOST_READ))

    certain = [finding for finding in missing.findings if mode_of(finding).holds_for(missing.device)]
    deciding = min(certain, key=lambda finding: finding.harm != "refused", default=None)  # a refusal comes first
    is_dense = isinstance(source, Replay) and len(source.recording) >= _FEWEST_TO_GO_BY
    comparable = _comparable(missing, deciding, nearby()) if is_dense else ()
    with_its_faults = (result for result in nearby() if _shows(result, missing.findings))
    offered = comparable or _grouped_runs(missing.experiment, nearby())
    offered = offered or tuple(islice(with_its_faults, _SHOWN)) or tuple(islice(nearby(), _SHOWN))
    no_gain = dict(_failed_fixes(missing, offered)) | dict(_changes_without_gain(missing, run))
    if offered and is_dense:
        expected = {finding.id for finding in missing.findings}
        shown = {finding.id: finding for result in reversed(comparable) for finding in result.findings}
        unforeseen = tuple(finding for id, finding in shown.items() if id not in expected and not finding.is_limit)
        is_refused = bool(deciding and deciding.harm == "refused")
        is_settled = len(set(map(outcome_of, comparable))) == 1 and not unforeseen
        is_settled &= is_refused or not missing.is_irregular
        basis: Basis = "like-runs" if is_settled else "mixed-runs" if comparable else "no-like-run"
        return Forecast(basis, None, offered, unforeseen, no_gain=no_gain)

    elsewhere, alike = _elsewhere(missing, source, run)
    counterexample = next((result for result in alike if not _confirms(result, deciding)), None)
    if offered and not any(result.experiment.key == missing.experiment.key for result in elsewhere):
        elsewhere = alike = (counterexample,) if counterexample else ()  # its own GPU's neighbours say more
    if not offered:
        no_gain = dict(_failed_fixes(missing, alike)) | no_gain
    if not gpus.multiplies(missing.device, missing.experiment.math_dtype):
        basis, deciding = _without_its_type(missing)
    elif counterexample:
        basis = "counterexample"
    elif missing.findings:
        basis = "finding" if deciding else "other-gpus-finding"
    else:
        basis = "like-runs-elsewhere" if alike and not missing.is_irregular else "no-finding"
    return Forecast(basis, deciding, offered, (), elsewhere, counterexample, no_gain)


def _without_its_type(missing: Result) -> tuple[Basis, Finding | None]:
    """What decides where the GPU's Tensor Cores lack the type. That alone leaves open whether the call is refused."""
    for finding in missing.findings:
        if finding.harm == "refused" and finding.id != dtype_unsupported.mode.id:
            return "finding", finding
    dtype = missing.experiment.math_dtype
    if dtype == "tf32" and not missing.findings:  # fp32 is the only type that a library narrows by itself
        return "type-may-be-converted", None
    return "type-refused" if dtype in _ONLY_ON_TENSOR_CORES else "type-on-cuda-cores", None


def _changes_without_gain(missing: Result, run: Callable[[Experiment, Source], Result]) -> Iterator[tuple[str, Fix]]:
    """Looks up each change for speed in the shipped recording, unless the rules say that its GPU differs in that.

    In the same experiment, the change must be clearly faster. At other sizes, it must not be clearly slower.
    """
    for finding in missing.findings:
        if finding.harm != "slow" or not finding.fix:
            continue
        tried = next(_recorded_changes(missing.experiment, finding, run), None)
        if not (tried and tried.after) or TWO_METHODS in tried.warnings:
            continue
        before, after = tried.before, tried.after
        if before.experiment.key == missing.experiment.key:
            is_no_gain = not is_clearly_faster(before.gpu_us, after.gpu_us)
        else:
            is_no_gain = is_clearly_faster(after.gpu_us, before.gpu_us)
        changed = missing.experiment.replace(**finding.fix)
        there, here = (_faults(expected_findings(changed, each.device)) for each in (before, missing))
        if is_no_gain and there <= here:
            yield finding.id, tried


def _recorded_changes(ours: Experiment, finding: Finding, run: Callable[[Experiment, Source], Result]) -> Iterator[Fix]:
    """The finding's change in the shipped recording's runs with the same menus and faults, the nearest first."""
    shipped = replay_source(SHIPPED)
    device = run(ours, shipped).device
    faults = _faults(expected_findings(ours, device))
    with_its_menus = takewhile(lambda other: not _menus_changed(ours, other), nearest(shipped.recording, ours))
    for other in islice(chain([ours], with_its_menus), _MOST_COMPARED):
        if not _has_like_sizes(ours, other) or not (before := run(other, shipped)).gpu_us:
            continue
        expected = expected_findings(other, device)
        theirs = next((each for each in expected if each.fault == finding.fault), None)
        if theirs is None or _faults(expected) != faults:
            continue
        fields = (finding if other is ours else theirs).fix or {}  # a size is rounded up from its own value
        if fields.keys() == (finding.fix or {}).keys() and (after := run(other.replace(**fields), shipped)).source:
            yield Fix(before, after)


def _grouped_runs(ours: Experiment, nearby: Iterable[Result]) -> tuple[Result, ...]:
    """For a convolution in groups, the nearest runs that are grouped alike, since it gets other kernels."""

    def grouping(experiment: Experiment) -> str:
        fields = experiment.fields()
        return "" if fields.get("groups", 1) == 1 else "depthwise" if fields["groups"] == fields["c"] else "grouped"

    alike = (run for run in nearby if grouping(run.experiment) == grouping(ours))
    return tuple(islice(alike, _SHOWN)) if grouping(ours) else ()


def _elsewhere(
    missing: Result, source: Source, run: Callable[[Experiment, Source], Result]
) -> tuple[tuple[Result, ...], tuple[Result, ...]]:
    """The shipped recording's same run or nearest runs, and those of them that the rules cannot tell from this."""
    shipped = replay_source(SHIPPED)
    if source is shipped:
        return (), ()
    twin = run(missing.experiment, shipped)
    runs = (twin,) if twin.source else twin.forecast.nearest
    there = expected_findings(missing.experiment, twin.device)
    is_alike = [finding.id for finding in missing.findings] == [finding.id for finding in there]
    return runs, runs if is_alike and (twin.source or twin.forecast.basis != "no-like-run") else ()


def _comparable(missing: Result, deciding: Finding | None, nearby: Iterable[Result]) -> tuple[Result, ...]:
    """The nearest runs with the same menus that the rules cannot tell from the missing one."""
    ours = missing.experiment

    def is_alike(run: Result) -> bool:
        if _menus(run.experiment) != _menus(ours):
            return False  # its sizes leave one of our menus without effect, as a batch does a bias
        if deciding and deciding.harm == "refused" and run.status == "refused" and _shows(run, [deciding]):
            return True  # whatever its sizes
        if run.is_irregular and not missing.is_irregular:
            return False
        is_sized_alike = _has_like_sizes(ours, run.experiment) and any(
            _is_aligned_alike(ours, run.experiment, ignored) for ignored in (kind_of(ours).free_sizes(ours), ())
        )
        return is_sized_alike and _faults(expected_findings(run.experiment, run.device)) == _faults(missing.findings)

    with_its_menus = takewhile(lambda run: not _menus_changed(ours, run.experiment), nearby)
    return tuple(islice(filter(is_alike, with_its_menus), _SHOWN))


def _has_like_sizes(ours: Experiment, theirs: Experiment) -> bool:
    """Whether both have the same vectors among M, N and K, and theirs is no further from a size limit.

    Libraries have other kernels for vectors, a single head and groups, and a head dimension of 64 that runs says
    nothing about one of 512.
    """
    sizes = ("m", "n", "k") if "m" in ours.specs() else ours.specs().keys() & {"heads", "seq", "groups"}
    has_its_vectors = all((getattr(ours, name) == 1) == (getattr(theirs, name) == 1) for name in sizes)
    return has_its_vectors and all(getattr(theirs, name) >= getattr(ours, name) for name in ours.capped_sizes)


def _is_aligned_alike(ours: Experiment, theirs: Experiment, ignored: Sequence[str]) -> bool:
    """Whether the sizes that differ are aligned alike: 133 channels fare like 127, not like 132, and 4 not like 12."""
    changed = [name for name in _sizes_changed(ours, theirs) if name not in ignored]
    together = [name for name in changed if name in ("m", "n", "k") and "m" in ours.specs()]
    apart = [name for name in changed if name not in (*together, *_COUNTS)]

    def alignment(experiment: Experiment) -> object:
        sizes = {name: getattr(experiment, name) for name in changed}
        # The worst of M, N and K decides, and a size of 1 misaligns nothing.
        worst = gcd(max(DTYPES[ours.math_dtype].per_load, 8), *(sizes[name] for name in together if sizes[name] != 1))
        return worst, [(gcd(_WIDEST_ALIGNMENT, sizes[name]), min(sizes[name], _WIDEST_ALIGNMENT)) for name in apart]

    return alignment(ours) == alignment(theirs)


def _sizes_changed(ours: Experiment, theirs: Experiment) -> list[str]:
    return [name for name in theirs.changes_from(ours) if theirs.specs()[name].control == "size"]


def _menus(experiment: Experiment) -> set[str]:
    """The menus that have an effect, and are not at their defaults."""
    return {name for name, spec in experiment.specs().items() if spec.control != "size"} & experiment.to_dict().keys()


def _menus_changed(ours: Experiment, theirs: Experiment) -> int:
    return len(theirs.changes_from(ours)) - len(_sizes_changed(ours, theirs))


def _failed_fixes(missing: Result, runs: Sequence[Result]) -> Iterator[tuple[str, Fix]]:
    """The findings that no change helped in the nearest run that shows them."""
    for finding in missing.findings:
        fix = next((result.fix() for result in runs if finding.changes and _shows(result, [finding])), None)
        if fix and fix.after and not fix.worked:
            yield finding.id, fix


def _confirms(run: Result, expected: Finding | None) -> bool:
    harm = expected.harm if expected else None
    if run.status != "ran":
        return harm == "refused" or bool(expected and mode_of(expected).may_refuse)
    if expected is None and run.verdict == "cuda-cores":
        return False
    return harm != "refused" and (harm == "wrong" or bool(run.correct))


def _shows(result: Result, findings: Iterable[Finding]) -> bool:
    return _faults(findings) <= _faults(result.findings)


def _faults(findings: Iterable[Finding]) -> set[tuple[str, str]]:
    return {finding.fault for finding in findings}
