"""Records the workbook on this machine's GPU."""

from __future__ import annotations

import datetime
import multiprocessing
import re
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tcwork.course import examples, network
from tcwork.course.exercises import Repair
from tcwork.course.lessons import all_exercises, all_lessons
from tcwork.course.rehearsal import rehearse
from tcwork.course.traces import LessonStep
from tcwork.diagnosis.failure_mode import CATALOGUE
from tcwork.kinds import KINDS, PRESETS, from_dict
from tcwork.kinds.kind import Kind
from tcwork.kinds.operators import Workload
from tcwork.kinds.plan import around_presets, every_size, main_menus
from tcwork.model.errors import BadInput, NoProfiler, TcworkError
from tcwork.model.experiment import Experiment
from tcwork.model.files import shipped_notebooks
from tcwork.model.measurement import WARM_L2, Device, Measurement, Stage
from tcwork.model.probe import Probe, ProbeResult, Progress, silent
from tcwork.results.fix import candidates
from tcwork.results.result import Result, run_on
from tcwork.sources.bulk import Precompiler, Timed, measure_again, with_evidence, with_progress
from tcwork.sources.choice import imposed, replay_source
from tcwork.sources.live import Live
from tcwork.sources.nearby import size_steps
from tcwork.sources.recording import SHIPPED, OutdatedReading, Recording, Replay
from tcwork.sources.worker.client import Worker
from tcwork.ui.progress import progress_line

_SAVE_EVERY_SECONDS = 30


class _RunLog(Replay):
    """Answers from the recording, and notes each experiment that is asked for."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self.asked: list[Experiment] = []

    def stages(self, experiment: Experiment) -> Iterator[Measurement]:
        self.asked.append(experiment)
        return super().stages(experiment)


class Recorder(_RunLog):
    """Answers from the recording, and first runs and adds whatever that lacks."""

    def __init__(self, recording: Recording, live: Live) -> None:
        super().__init__(recording)
        self.left_out: dict[Experiment, Measurement] = {}  # for want of memory or time, which may be there next time
        self._live, self._saved_at = live, time.monotonic()
        self._seen: set[object] = set()
        self._precompiler = Precompiler(live.worker, self._measure)

    def stages(self, experiment: Experiment) -> Iterator[Measurement]:
        if experiment not in self.left_out and self._needs_recording(self.recording.get(experiment), experiment.key):
            self._keep(experiment, run_on(experiment, self._live).measurement)
        return super().stages(experiment)

    def probe(self, probe: Probe, progress: Progress = silent) -> ProbeResult:
        if self._needs_recording(self.recording.reading(probe), probe.name):
            self.recording.add_reading(probe, self._live.probe(probe, progress))
        return super().probe(probe)

    def replay(self, workload: Workload) -> Measurement:
        if self._needs_recording(self.recording.replay(workload), workload):
            self.recording.add_replay(workload, self._live.replay(workload))
        return super().replay(workload)

    def precompile(self, experiments: Iterable[Experiment]) -> None:
        with closing(self._precompiler.results(self._missing(experiments))) as results:
            self._keep_with_evidence(results)

    def measure_all(self, experiments: Sequence[Experiment]) -> None:
        """Records those that are missing, faster than asking for them one by one."""
        self.precompile(experiments)
        runs = with_progress(self._missing(experiments), "Measuring")
        self._keep_with_evidence((experiment, self._measure(self._live.worker, experiment)) for experiment in runs)

    def renew(self, kind: Kind[Any]) -> None:
        """Measures the kind's outdated entries again, with their fixes.

        They go by size, so that a run which is cut short leaves few comparisons between two timing methods.
        """
        held = {each: self.recording.get(each) for each in self.recording.experiments(kind.name)}
        outdated = sorted((each for each in held if _is_lacking(held[each])), key=lambda each: each.operations)
        profiled = {each for each, measurement in held.items() if measurement and measurement.profile}
        for is_thorough in (True, False):
            self._live.is_thorough = is_thorough
            _record_with_fixes(self, [each for each in outdated if (each in profiled) == is_thorough])

    def make_room_for_left_out(self) -> list[Experiment]:
        """Returns those that did not fit, and replaces the worker: a new one has fewer libraries' kernels loaded."""
        again = [experiment for experiment, measurement in self.left_out.items() if measurement.is_out_of_memory]
        for experiment in again:
            del self.left_out[experiment]
        if again:
            self._live.worker.close()
        return again

    def close(self) -> None:
        self._precompiler.close()
        self.recording.save()

    def _measure(self, worker: Worker, experiment: Experiment) -> Measurement:
        return measure_again(self._live, worker, experiment, self.recording.get(experiment))

    def _missing(self, experiments: Iterable[Experiment]) -> list[Experiment]:
        wanted = _distinct(experiment.for_gpu(self.device) for experiment in experiments)
        return [each for each in wanted if each not in self.left_out and _is_lacking(self.recording.get(each))]

    def _keep_with_evidence(self, timings: Iterable[Timed]) -> None:
        for experiment, measurement in with_evidence(self._live, timings):
            self._keep(experiment, measurement)

    def _keep(self, experiment: Experiment, measurement: Measurement) -> None:
        if measurement.is_out_of_memory or measurement.known_stage is Stage.WORKER:
            self.left_out[experiment] = measurement
        else:
            self.recording.add(experiment, measurement)
        if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
            self.recording.save()
            self._saved_at = time.monotonic()

    def _needs_recording(self, held: Measurement | ProbeResult | None, key: object) -> bool:
        """Whether it is lacking, or was disturbed by another process and has not been taken again in this run."""
        is_first = key not in self._seen
        self._seen.add(key)
        return _is_lacking(held) or bool(held and held.gpu_was_shared and is_first)


def _is_lacking(held: Measurement | ProbeResult | None) -> bool:
    """Whether the recording holds nothing, or only what an earlier version of our code or our timer gave."""
    if held is None or held.timing_method == WARM_L2:
        return True
    return isinstance(held, OutdatedReading) or (isinstance(held, Measurement) and held.code_has_changed)


def lesson_notebooks() -> list[Path]:
    return [path for path in shipped_notebooks() if path.name in {lesson.notebook for lesson in all_lessons()}]


def lesson_steps() -> list[LessonStep]:
    """Every step that has a trace, in the order to profile them: the examples start with the host-bound one."""
    return [*map(examples.lesson_step, examples.NAMES), *map(network.lesson_step, network.TRACED)]


def quick_experiments() -> list[Experiment]:
    """What the lessons need besides their own runs: the presets, and the plausible answers to the exercises."""
    repairs = [exercise for exercise in all_exercises().values() if isinstance(exercise, Repair)]
    answers = [answer for exercise in repairs for answer in exercise.plausible_answers()]
    return _distinct([*(preset.experiment for preset in PRESETS), *answers])


def core_experiments() -> list[Experiment]:
    """The quick experiments, the reproducers, the real layers, and what lies around each preset."""
    core = quick_experiments()
    core += [mode.reproducer for mode in CATALOGUE.values() if mode.reproducer]
    for kind in KINDS.values():
        core += [*kind.more_to_record(), *kind.real_layers.values()]
    return _distinct([*core, *around_presets(PRESETS)])


def offered_shapes(recording: Recording, kind: Kind[Any]) -> list[Experiment]:
    """The real layers, and the presets at each size that a playground offers with this recording."""
    shapes = list(kind.real_layers.values())
    for start in (preset.experiment for preset in kind.presets):
        shapes += every_size(kind, start, size_steps(recording, start))
    return list(dict.fromkeys(shapes))


def record_workbook(source: Live, folder: Path, *, is_quick: bool) -> Recorder:
    """Records the workbook. What matters most comes first, so that a recording which was cut short is useful too."""
    recording = _open(folder, source.device())
    recording.save()  # fails now, not after minutes of work, if the folder is not writable
    with closing(Recorder(recording, source)) as recorder:
        for kind in reversed(KINDS.values()):  # the first kinds have by far the most
            recorder.renew(kind)
        source.is_thorough = True
        _record_lessons(recorder, lesson_notebooks())
        _record_with_fixes(recorder, _distinct([*recorder.asked, *quick_experiments()]))
        _record_with_fixes(recorder, recorder.make_room_for_left_out())
        if is_quick:
            return recorder
        source.is_thorough = False
        for probe in (probe for kind in KINDS.values() for probe in kind.probes):
            with progress_line(f"Recording {probe.name}") as progress:
                recorder.probe(probe, progress)
        _record_with_fixes(recorder, core_experiments())
        for kind in reversed(KINDS.values()):
            _record_with_fixes(recorder, _distinct(kind.around_layers()))
            _record_main_menus(recorder, kind)
    return recorder


def _record_main_menus(recorder: Recorder, kind: Kind[Any]) -> None:
    """Records the main menus at every offered size, in rounds, since a fix may bring a new size."""
    done: set[Experiment] = set()
    while shapes := [each for each in offered_shapes(recorder.recording, kind) if each not in done]:
        _record_with_fixes(recorder, _distinct(form for shape in shapes for form in main_menus(kind, shape)))
        done.update(shapes)


def _record_lessons(recorder: Recorder, notebooks: Sequence[Path]) -> None:
    if not notebooks:
        return
    _record_traces(recorder.recording.path)
    recorder.precompile([*_asked_by(notebooks), *quick_experiments()])
    with imposed(recorder):
        for notebook in tqdm(notebooks, unit="lesson"):
            rehearse(notebook)
        for step in lesson_steps():
            step.audit()  # which records its fixes


def _asked_by(notebooks: Sequence[Path]) -> list[Experiment]:
    """The experiments that the notebooks run on the shipped recording: nearly all that they will ask of this GPU."""
    log = _RunLog(replay_source(SHIPPED).recording)
    with imposed(log):
        for notebook in notebooks:
            with suppress(TcworkError):  # a probe that is about to be recorded for the first time
                rehearse(notebook)
    return log.asked


def _record_traces(recording: Path) -> None:
    """Records the lessons' traces in a process of its own, whose GPU memory is free again afterwards."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            for step in lesson_steps():
                process.submit(step.record_trace, recording).result()
        except NoProfiler as error:
            warnings.warn(f"The lessons' traces are left out. {error.cause}", stacklevel=1)


def _record_with_fixes(recorder: Recorder, experiments: list[Experiment]) -> None:
    """Records the experiments, then their fixes, then the fixes of those."""
    known = {experiment.key for experiment in experiments}
    while experiments:
        recorder.measure_all(experiments)
        fixes = []
        for experiment in experiments:
            for fixed in _fixes_of(run_on(experiment, recorder)):
                if fixed.key not in known:
                    known.add(fixed.key)
                    fixes.append(fixed)
        experiments = fixes


def _fixes_of(result: Result) -> Iterator[Experiment]:
    # A field that has no effect here may have one after a fix, so both forms have fixes to record.
    forms = dict.fromkeys([result.experiment, from_dict(result.experiment.to_dict())])
    for finding in result.findings:
        yield from (fixed for form in forms for fixed, _ in candidates(form, finding.changes))


def _distinct(experiments: Iterable[Experiment]) -> list[Experiment]:
    return list({experiment.key: experiment for experiment in experiments}.values())


def _open(folder: Path, device: Device) -> Recording:
    path = folder / f"{re.sub('[^a-z0-9]+', '-', device.name.lower()).strip('-')}.json"
    if not path.exists():
        return Recording(device, datetime.date.today().isoformat(), path)
    recording = Recording.load(path)
    if recording.device.versions != device.versions:
        raise BadInput(
            f"{path} was recorded with {recording.device.software}, and this machine has {device.software}. "
            "Move it away, or choose another folder with --out."
        )
    return recording
