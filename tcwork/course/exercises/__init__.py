"""The checks behind the exercises. The tasks, hints and solutions are in the notebooks."""

from tcwork.course.exercises import audits, functions, kernels, repairs
from tcwork.course.exercises.exercise import Exercise

_ALL: list[Exercise] = [*functions.EXERCISES, *repairs.EXERCISES, *kernels.EXERCISES, *audits.EXERCISES]
EXERCISES = {exercise.id: exercise for exercise in sorted(_ALL, key=lambda exercise: exercise.number)}
