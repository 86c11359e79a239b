"""Runs the named notebooks and their solutions live, and fails if memory ran out or a recording had to stand in."""

import sys
import time

import tcwork as tc
from tcwork.course import progress, traces
from tcwork.course.rehearsal import cells, run_cells
from tcwork.sources.choice import live_source
from tests.support.lessons import PATHS, solutions, tasks

worker, problems = live_source().worker, []
measure, live_or_recorded = worker.measure, traces.live_or_recorded


def watched(experiment):
    measurement = measure(experiment)
    if measurement.is_out_of_memory:
        problems.append((experiment, measurement.reason))
    return measurement


def only_live(live, recorded):
    report = live_or_recorded(live, recorded)
    problems.extend(warning for warning in report.warnings if "recording" in warning or "not measured" in warning)
    return report


worker.measure, traces.live_or_recorded = watched, only_live
for name in sys.argv[1:]:
    notebook, start = PATHS[name], time.monotonic()
    if name == "playground.ipynb":
        for preset in tc.PRESETS:
            tc.run(preset.experiment).fix()
    answers = [
        code if code.startswith("%%") else f"{tasks(notebook)[exercise]}\n{code}"
        for exercise, code in solutions(notebook).items()
    ]
    run_cells([*cells(notebook, "code"), *answers])
    problems += [f"{exercise} is not solved" for exercise in solutions(notebook) if exercise not in progress.solved()]
    print(f"{name}: {time.monotonic() - start:.0f} s, {len(problems)} problems so far", flush=True)
assert problems == [], problems
worker.close()
