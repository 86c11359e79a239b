"""Records the workbook on this machine's GPU."""

from __future__ import annotations

import datetime
import multiprocessing
import re
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from tcwork.course import examples, network
from tcwork.course.exercises.repairs import Repair
from tcwork.course.lessons import all_exercises, all_lessons
from tcwork.course.rehearsal import rehearse
from tcwork.diagnosis.failure_mode import CATALOGUE
from tcwork.kinds import KINDS, PRESETS, from_dict, kind_of
from tcwork.kinds.plan import around_presets, at_every_size, at_real_layers
from tcwork.model.errors import BadInput, NoProfiler
from tcwork.model.experiment import Experiment
from tcwork.model.measurement import Device, Measurement
from tcwork.model.notebooks import shipped_notebooks
from tcwork.model.probe import Probe, ProbeResult, Progress, silent
from tcwork.model.stage import Stage
from tcwork.results.fix import candidates
from tcwork.results.result import run_on
from tcwork.sources.choice import imposed
from tcwork.sources.live import Live
from tcwork.sources.nearby import size_steps
from tcwork.sources.recording import Recording
from tcwork.sources.replay import Replay
from tcwork.ui.progress import progress_line

_SAVE_EVERY_SECONDS = 30


class Recorder(Replay):
    """Answers from the recording, and first runs and adds whatever that lacks."""

    def __init__(self, recording: Recording, live: Live) -> None:
        super().__init__(recording)
        self.asked: list[Experiment] = []
        self.left_out: dict[Experiment, Measurement] = {}  # for want of memory or time, which may be there next time
        self._live, self._saved_at = live, time.monotonic()
        self._seen: set[object] = set()

    def stages(self, experiment: Experiment) -> Iterator[Measurement]:
        self.asked.append(experiment)
        if experiment not in self.left_out and self._is_wanting(self.recording.get(experiment), experiment.key):
            measurement = run_on(experiment, self._live).measurement
            if measurement.is_out_of_memory or measurement.known_stage is Stage.WORKER:
                self.left_out[experiment] = measurement
            else:
                self.recording.add(experiment, measurement)
        if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
            self.recording.save()
            self._saved_at = time.monotonic()
        return super().stages(experiment)

    def probe(self, probe: Probe, progress: Progress = silent) -> ProbeResult:
        if self._is_wanting(self.recording.reading(probe), probe.name):
            self.recording.add_reading(probe, self._live.probe(probe, progress))
        return super().probe(probe)

    def _is_wanting(self, held: Measurement | ProbeResult | None, key: object) -> bool:
        """A timing that another process disturbed is taken again, once per run of `tcwork record`."""
        is_first = key not in self._seen
        self._seen.add(key)
        return held is None or (held.gpu_was_shared and is_first)


def lesson_notebooks() -> list[Path]:
    return [path for path in shipped_notebooks() if path.name in {lesson.notebook for lesson in all_lessons()}]


def quick_experiments() -> list[Experiment]:
    """What the lessons need besides their own runs: the presets, and the plausible answers to the exercises."""
    repairs = [exercise for exercise in all_exercises().values() if isinstance(exercise, Repair)]
    answers = [answer for exercise in repairs for answer in exercise.plausible_answers()]
    return _distinct([*(preset.experiment for preset in PRESETS), *answers])


def core_experiments() -> list[Experiment]:
    """Those, the reproducers, the real layers, and what lies around each preset."""
    core = quick_experiments()
    core += [mode.reproducer for mode in CATALOGUE.values() if mode.reproducer]
    for kind in KINDS.values():
        core += [*kind.more_to_record(), *kind.real_layers.values()]
    return _distinct([*core, *around_presets(PRESETS)])


def main_menu_experiments(recording: Recording) -> list[Experiment]:
    """The main menus at each real layer, and at each size that a playground offers with this recording."""
    planned = [experiment for kind in KINDS.values() for experiment in at_real_layers(kind)]
    for start in (preset.experiment for preset in PRESETS):
        planned += at_every_size(kind_of(start), start, size_steps(recording, start))
    return _distinct(planned)


def record_workbook(source: Live, folder: Path, *, is_quick: bool) -> Recorder:
    """What matters most comes first, so that a recording which was cut short is useful too."""
    recorder = record(source, folder, quick_experiments(), lesson_notebooks())
    if is_quick:
        return recorder
    source.reads_profiles = False  # only a lesson shows them
    with _saving(recorder.recording):
        for probe in (probe for kind in KINDS.values() for probe in kind.probes):
            with progress_line(f"Recording {probe.name}") as progress:
                recorder.probe(probe, progress)
        _record_with_fixes(recorder, core_experiments())
        _record_main_menus(recorder)
    return recorder


def _record_main_menus(recorder: Recorder) -> None:
    """A fix may be recorded at a new size, which the size menus then offer too."""
    done: set[Experiment] = set()
    while planned := [each for each in main_menu_experiments(recorder.recording) if each not in done]:
        _record_with_fixes(recorder, planned)
        done.update(planned)


def record(source: Live, folder: Path, experiments: Iterable[Experiment], notebooks: Sequence[Path] = ()) -> Recorder:
    """Records what the notebooks run, the experiments, and every fix offered. What the file holds is kept."""
    recording = _open(folder, source.worker.device())
    recording.save()  # fails now, not after minutes of work, if the folder is not writable
    recorder = Recorder(recording, source)
    with _saving(recording):
        if notebooks:
            _record_traces(recording.path)
        with imposed(recorder):
            for notebook in tqdm(notebooks, unit="lesson", disable=not notebooks):
                rehearse(notebook)
            if notebooks:
                _audit_every_trace()
        _record_with_fixes(recorder, _distinct([*recorder.asked, *experiments]))
    return recorder


@contextmanager
def _saving(recording: Recording) -> Iterator[None]:
    try:
        yield
    finally:
        recording.save()


def _record_traces(recording: Path) -> None:
    """In a process of its own, whose GPU memory is free again afterwards."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            process.submit(examples.record_traces, recording).result()  # first, since a profiler slows later launches
            process.submit(network.record_traces, recording).result()
        except NoProfiler as error:
            warnings.warn(f"The lessons' traces are left out. {error.cause}", stacklevel=1)


def _audit_every_trace() -> None:
    """Which records their fixes."""
    for fixes in network.TRACED:
        network.audit(*fixes)
    for name in examples.NAMES:
        examples.audit(name)


def _record_with_fixes(recorder: Recorder, experiments: list[Experiment]) -> None:
    queue, known = deque(experiments), {experiment.key for experiment in experiments}
    with tqdm(total=len(queue), unit="run", mininterval=2) as progress:
        while queue:
            experiment = queue.popleft()
            # A field that has no effect here may have one after a fix, so both forms have fixes to record.
            forms = (experiment, from_dict(experiment.to_dict()))
            for finding in run_on(experiment, recorder).findings:
                for fixed, _ in (pair for form in forms for pair in candidates(form, finding.changes)):
                    if fixed.key not in known:
                        known.add(fixed.key)
                        queue.append(fixed)
            progress.total = len(known)
            progress.update()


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
