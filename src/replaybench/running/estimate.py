"""Estimating a run's time on this machine, from a few real steps."""

import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from replaybench.errors import Diverged
from replaybench.running.process_state import own_process_state
from replaybench.training.evaluation import loss_and_merit
from replaybench.training.network import SEQUENCES_IN_A_PASS
from replaybench.training.rehearsal import in_mid_stream
from replaybench.training.run import Run
from replaybench.training.schedule import schedule_for
from replaybench.training.step import step

_TEST_ROWS = 64


def estimated_seconds(run: Run) -> float:
    """For one run that does not stop early or share its first task."""
    with own_process_state(run.spec.threads):
        learner, second = in_mid_stream(run)
        network, spec, tasks = learner.network, run.spec, learner.network.tasks
        held = sum(len(task.train) for task in tasks) if spec.memory == "unbounded" else spec.memory
        stored = np.zeros(held, np.int64)
        schedules = [schedule_for(network, learner.parts.method, task, stored) for task in range(len(tasks))]
        first, later = (
            _seconds_of(partial(step, learner, schedule, second.rows[: len(schedule.usual_rows)]))
            for schedule in (schedules[0], schedules[-1])
        )
        steps = [schedule.epochs * math.ceil(len(schedule.rows) / schedule.batch) for schedule in schedules]
        tested = np.resize(second.rows, SEQUENCES_IN_A_PASS if run.dataset.target == "next-token" else _TEST_ROWS)
        per_test_sample = _seconds_of(lambda: loss_and_merit(network, network.model, tested)) / len(tested)
    tests = len(tasks) + 1 + (sum(steps) / spec.eval_every / 2 if spec.eval_every else 0)
    return first * steps[0] + later * sum(steps[1:]) + per_test_sample * tests * sum(len(task.test) for task in tasks)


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
