"""Estimating a run's time on this machine, from a few real steps."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from replaybench.errors import Diverged
from replaybench.running.process_state import repeatable_process
from replaybench.training.cost import Cost
from replaybench.training.evaluation import loss_and_merit
from replaybench.training.rehearsal import in_mid_stream
from replaybench.training.run import Run
from replaybench.training.schedule import schedule_for
from replaybench.training.steady import passes_over_test_items
from replaybench.training.step import step

_TEST_ROWS = 64


def estimated_seconds(run: Run) -> float:
    """For one run that does not share its first task. Early stopping is guessed to take thrice its patience."""
    with repeatable_process(run.spec.threads):
        learner, second = in_mid_stream(run)
        network, spec, tasks = learner.network, run.spec, learner.network.tasks
        stream = sum(len(task.train) for task in tasks)
        stored = np.zeros(stream if spec.memory == "unbounded" else min(stream, spec.memory), np.int64)
        schedules = [schedule_for(network, learner.parts.method, task, stored) for task in range(len(tasks))]
        first, later = (
            _seconds_of(partial(step, learner, schedule, second.rows[: len(schedule.usual_rows)]), network.device)
            for schedule in (schedules[0], schedules[-1])
        )
        most_epochs = math.inf if spec.patience == "off" else max(spec.min_epochs, 3 * spec.patience)
        steps = [min(each.epochs, most_epochs) * math.ceil(len(each.rows) / each.batch) for each in schedules]
        tested = np.resize(second.rows, run.target.samples_in_a_pass or _TEST_ROWS)
        per_test_sample = _seconds_of(lambda: loss_and_merit(network, network.model, tested), network.device) / len(
            tested
        )
    tests = len(tasks) + passes_over_test_items(tasks) + (sum(steps) / spec.eval_every / 2 if spec.eval_every else 0)
    return first * steps[0] + later * sum(steps[1:]) + per_test_sample * tests * sum(len(task.test) for task in tasks)


def _seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """The median of a few calls, after one to warm up."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 12 and sum(times) < 0.2):
        cost = Cost(device)
        try:
            with cost.timing("train_s"):  # This waits for a GPU, which would otherwise seem to take no time.
                work()
        except Diverged:
            break
        times.append(cost.totals["train_s"])
    return float(np.median(times[1:] or times or [0]))
