"""Running experiments: one, several side by side, or a sweep."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from tcwork.model.display import Displayable
from tcwork.model.errors import BadInput
from tcwork.model.experiment import Experiment
from tcwork.results.result import Result, run_on
from tcwork.sources.choice import current_source, replay_source, source_named
from tcwork.sources.recording import Recording, Replay

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_RUNS = 10**6


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Displayable, Sequence[Result]):
    """A sequence of results that displays as a plot and a table.

    Attributes:
        results: The results, in the order in which they were requested.
        swept: The fields that a sweep varied. The first is the plot's x axis.
        labels: The labels that were given to `compare`, if any.
        gpus: The GPU of each result, if two GPUs are compared.
    """

    results: tuple[Result, ...]
    swept: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | Sequence[Result]:
        return self.results[index]

    def __len__(self) -> int:
        return len(self.results)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One dict per result, ready for `pandas.DataFrame` or `csv.DictWriter`."""
        columns = ("status", "source", "verdict", "evidence", "gpu_us", "tflops", "correct", "error")
        varied = self.swept or varied_fields([result.experiment for result in self.results])
        return [
            ({"gpu": self.gpus[index]} if self.gpus else {})
            | {name: getattr(result.experiment, name, None) for name in varied}
            | {name: getattr(result, name) for name in columns}
            | {"timing_method": result.measurement.timing_method}
            | {"findings": [finding.id for finding in result.findings]}
            for index, result in enumerate(self.results)
        ]

    @property
    def recorded_twin(self) -> Comparison | None:
        """The same runs on the recorded GPU, if this one lacks what any of them needs."""
        if self.gpus or not any(result.recorded_twin for result in self.results):
            return None
        recorded = tuple(run_on(result.experiment, replay_source()) for result in self.results)
        return Comparison(recorded, self.swept, self.labels)

    @property
    def figure(self) -> Figure:
        """The plot, as a plotly figure."""
        return self.views.figure(self)

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.results))


def run(experiment: Experiment, *, gpu: str | None = None) -> Result:
    """Runs live, or looks up the recording. A refusal or a crash is a result, not an exception.

    With a `gpu` such as "T4", the answer is from that GPU's recording, or else what the rules expect, with no time.
    """
    return run_on(experiment, source_named(gpu))


def compare(*experiments: Experiment | Mapping[str, Experiment], beside: str | Path | None = None) -> Comparison:
    """Runs each experiment, and shows their kernels side by side. One dict gives them labels of your own.

    `beside` is a recording of another GPU; its result then follows each of ours.
    """
    named = experiments[0] if len(experiments) == 1 and isinstance(experiments[0], Mapping) else None
    given: Sequence[Any] = experiments if named is None else list(named.values())
    if not given:
        raise BadInput("compare needs at least one experiment.")
    labels = tuple(map(str, named or ()))
    if beside is None:
        return Comparison(_run_all(given), labels=labels)
    if not isinstance(beside, str | Path):
        raise BadInput(f"beside must be the path of a recording; got {beside!r}.")
    other = Replay(Recording.load(Path(beside).expanduser()))
    pairs = [(result, run_on(result.experiment, other)) for result in _run_all(given)]
    ours, theirs = (result.device.name for result in pairs[0])
    gpus = (ours, theirs if theirs != ours else f"{theirs} ({other.recording.path.name})")
    twice = tuple(label for label in labels for _ in gpus)
    return Comparison(tuple(itertools.chain(*pairs)), labels=twice, gpus=gpus * len(pairs))


def sweep(experiment: Experiment, /, **values: Iterable[object]) -> Comparison:
    """Runs every combination of the values; the first field is the x axis, and the others make the lines."""
    if not isinstance(experiment, Experiment) or not values:
        raise BadInput("sweep needs an experiment and values for a field, as in sweep(Conv(), c=range(96, 161, 4)).")
    axes = {}
    for name, given in values.items():
        is_many = isinstance(given, Iterable) and not isinstance(given, str)
        steps = list(itertools.islice(given, _MOST_RUNS + 1)) if is_many else [given]
        if not steps:
            raise BadInput(f"sweep got no values for {name}.")
        if (field := experiment.field_name(name)) in axes:
            raise BadInput(f"sweep got {field} twice.")
        axes[field] = steps
    if math.prod(map(len, axes.values())) > _MOST_RUNS:
        raise BadInput(f"A sweep takes at most {_MOST_RUNS:,} runs; the values of {', '.join(axes)} make more.")
    # All are validated before any runs.
    grid = [experiment.replace(**dict(zip(axes, point, strict=True))) for point in itertools.product(*axes.values())]
    return Comparison(_run_all(grid), tuple(axes))


def varied_fields(experiments: Sequence[Experiment]) -> list[str]:
    """The fields that tell these experiments apart, where they have an effect."""
    described = [experiment.described() for experiment in experiments]
    names = dict.fromkeys(name for fields in described for name in fields)
    return [name for name in names if len({fields[name] for fields in described if name in fields}) > 1]


def _run_all(experiments: Sequence[Experiment]) -> tuple[Result, ...]:
    source = current_source()
    if source.name == "live":  # a recording answers at once, and a progress bar would only flicker
        from tqdm.auto import tqdm

        experiments = tqdm(experiments, unit="run", leave=False)
    return tuple(run_on(experiment, source) for experiment in experiments)
