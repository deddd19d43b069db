"""Estimating a run's time on this machine, from a few real steps."""

import math
import time
from collections.abc import Callable

import numpy as np

from replaybench.errors import Diverged
from replaybench.running.process_state import own_process_state
from replaybench.training.evaluation import loss_and_accuracy
from replaybench.training.learner import Learner
from replaybench.training.run import Run
from replaybench.training.schedule import lesson_for
from replaybench.training.setup import Setup

_TEST_ROWS = 64
_STORED_ROWS = 500


def estimated_seconds(run: Run) -> float:
    """For one run that does not stop early or share its first task."""
    with own_process_state(run.spec.threads):
        setup, spec = run.setup(), run.spec
        learner, rows = learner_in_mid_stream(setup)
        held = sum(len(task.train) for task in setup.tasks) if spec.memory == "unbounded" else spec.memory
        lessons = [lesson_for(setup, task, np.zeros(held, np.int64)) for task in range(len(setup.tasks))]
        first, later = (
            _seconds_of(lambda lesson=lesson: learner.step(lesson, rows[: lesson.batch]))  # type: ignore[misc]
            for lesson in (lessons[0], lessons[-1])
        )
        steps = [lesson.epochs * math.ceil(len(lesson.rows) / lesson.batch) for lesson in lessons]
        tested = np.resize(rows, _TEST_ROWS)
        per_test_sample = _seconds_of(lambda: loss_and_accuracy(learner.network, tested)) / _TEST_ROWS
    tests = len(setup.tasks) + (sum(steps) / spec.eval_every / 2 if spec.eval_every else 0)
    return first * steps[0] + later * sum(steps[1:]) + per_test_sample * tests * sum(len(t.test) for t in setup.tasks)


def learner_in_mid_stream(setup: Setup) -> tuple[Learner, np.ndarray]:
    """A throwaway learner with something to replay, and rows to step on."""
    learner, rows = Learner(setup), setup.tasks[0].train[:_STORED_ROWS]
    learner.source.absorb(0, rows, 1)
    learner.source.end_task(0)
    learner.objective.end_task(rows)
    return learner, rows


def _seconds_of(work: Callable[[], object]) -> float:
    """The median of a few calls, after one to warm up."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 12 and sum(times) < 0.2):
        start = time.perf_counter()
        try:
            work()
        except Diverged:
            break
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:] or times or [0]))
