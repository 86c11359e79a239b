"""The notebooks: what is committed, and how their code behaves on the recording and on older GPUs."""

import json
import re
import shutil
import subprocess
import sys

import pytest

import tcwork as tc
from tcwork.course.exercises import Mark
from tcwork.course.kernels import KernelTask
from tcwork.course.lessons import all_exercises, all_lessons
from tcwork.course.predict import Prediction
from tcwork.course.rehearsal import cells, rehearse, run_cells
from tcwork.course.triton_task import TritonTask
from tcwork.sources.choice import imposed, replay_source
from tcwork.sources.live import Live
from tcwork.sources.recording import Replay
from tcwork.ui.widgets.playground import Playground
from tests.support.lessons import PATHS, each_lesson, solutions, tasks
from tests.support.older_gpu import OlderGpu
from tests.support.playground_tasks import do_tasks

LESSONS = all_lessons()


def checked_in_python(notebook):
    """Each task and then its solution, since a solution may build on the task's cell."""
    return {
        name: f"{tasks(notebook)[name]}\n{code}"
        for name, code in solutions(notebook).items()
        if not isinstance(all_exercises()[name], KernelTask | TritonTask)
    }


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_committed_notebooks_are_executed_small_and_show_on_github(path):
    notebook = json.loads(path.read_bytes())
    code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"] if output.get("name") != "stdout"]
    assert {output["output_type"] for output in outputs} <= {"display_data", "execute_result"}
    assert all(output["data"].keys() & {"image/png", "text/html"} for output in outputs)
    assert "widgets" not in notebook["metadata"]
    assert "widget-view" not in path.read_text("utf-8")
    assert path.stat().st_size < 600_000


def test_lessons_link_to_their_neighbours_and_to_nothing_missing():
    assert sorted(PATHS) == [*(lesson.notebook for lesson in LESSONS), "playground.ipynb"]
    for place, lesson in enumerate(LESSONS):
        prose = re.sub("```.*?```", "", "".join(cells(PATHS[lesson.notebook], "markdown")), flags=re.S)
        links = set(re.findall(r"\]\(([^)#]+)", prose))
        assert {other.notebook for other in LESSONS[max(place - 1, 0) : place + 2]} - links <= {lesson.notebook}
        assert links <= PATHS.keys()


@each_lesson(runs_its_cells=False)
def test_a_lesson_has_exercises_with_hints_and_solutions(notebook):
    own = next(lesson.exercises for lesson in LESSONS if lesson.notebook == notebook.name)
    assert list(tasks(notebook)) == list(solutions(notebook)) == [exercise.id for exercise in own]
    assert len(own) >= 3
    assert sum(not exercise.needs_gpu for exercise in own) >= 2
    assert "".join(cells(notebook, "markdown")).count("<summary>Hint") == len(own)


@each_lesson()
def test_the_recording_answers_a_lesson_and_its_playground_tasks_and_no_exercise_starts_solved(notebook):
    asked = []

    class Watched(Replay):
        def stages(self, experiment):
            asked.append(experiment)
            return super().stages(experiment)

    with imposed(source := Watched(replay_source().recording)):
        values = rehearse(notebook)
    assert [experiment for experiment in asked if source.recording.get(experiment) is None] == []
    assert {value.state for value in values if isinstance(value, Mark)} == {"unattempted"}
    do_tasks(notebook, next(value for value in values if isinstance(value, Playground)))
    predictions = [value for value in values if isinstance(value, Prediction)]
    assert predictions
    for prediction in predictions:
        assert {prediction.answer(choice) for choice in prediction.choices} == {True, False}, prediction


@each_lesson(runs_its_cells=False)
def test_published_solutions_pass(on_hopper, notebook):
    answers = checked_in_python(notebook)
    marks = run_cells(["import tcwork as tc; from tcwork.course import check", *answers.values()])[1:]
    assert [mark for mark in marks if not mark] == []


@pytest.mark.parametrize("name", ["T4", "V100"])
@each_lesson()
def test_a_lesson_holds_up_on_an_older_gpu(notebook, name, gpu, shown):
    answers = checked_in_python(notebook)
    with imposed(Live(OlderGpu(gpu(name)))):
        values = run_cells([*cells(notebook, "code"), *answers.values()])
        for value in values:  # IPython would swallow an error in these
            getattr(value, "_ipython_display_", lambda: None)()
        for prediction in (value for value in values if isinstance(value, Prediction)):
            assert prediction.answer(prediction.choices[0]) is not None, prediction
    assert [mark for mark in values[-len(answers) :] if not mark] == []
    assert f"Live on {gpu(name).name}" in shown.html
    if notebook.name[:2] in ("00", "01", "03", "04", "06", "07"):  # these need TF32, bf16, fp8 or fused attention
        assert "For comparison" in shown.html
        assert "Recorded on NVIDIA H100" in shown.html


def test_an_older_gpus_refusal_comes_first_and_then_the_labelled_recording(gpu, shown):
    with imposed(Live(OlderGpu(gpu("T4")))):
        tc.run(tc.Matmul(dtype="fp8", b_layout="col_major"))._ipython_display_()
    assert re.search(
        "Refused.*Live on Tesla T4.*For comparison.*Tensor Cores ran.*Recorded on NVIDIA", shown.html, re.S
    )


def test_nbval_fails_on_a_changed_result(tmp_path):
    notebook = json.loads(PATHS[LESSONS[0].notebook].read_bytes())
    notebook["cells"] = notebook["cells"][:2]
    text = json.dumps(notebook)
    for name, edit in {"same": "(?!)", "verdict": "Tensor Cores did not run", "rate": r"\d+ TFLOP"}.items():
        (tmp_path / f"{name}.ipynb").write_text(re.sub(edit, "changed", text))
    shutil.copy(PATHS[LESSONS[0].notebook].with_name("conftest.py"), tmp_path)
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "-p", "no:cacheprovider", "-rpf"]
    said = subprocess.run([*command, "--color=no"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert sorted(re.findall(r"(?m)^(PASSED|FAILED) (\w+)", said)) == [
        ("FAILED", "rate"),
        ("FAILED", "verdict"),
        ("PASSED", "same"),
    ]


def test_the_check_of_the_machine_runs_by_itself_after_a_restart():
    *_, check_this_machine = cells(PATHS["playground.ipynb"], "code")
    (_, last_checked) = run_cells([check_this_machine, "preset"])
    assert last_checked == tc.PRESETS[-1]
