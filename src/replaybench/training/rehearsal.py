"""A few steps on a throwaway learner, to time them, to price them, or to try the user's parts."""

import inspect
import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import CodeType

import numpy as np
import torch

from replaybench.errors import Diverged, ReplayBenchError
from replaybench.methods.base import Loss, Method, Part
from replaybench.spec import Spec
from replaybench.training.checkpoints import checked_state
from replaybench.training.cost import Cost
from replaybench.training.devices import repeatable_process
from replaybench.training.evaluation import loss_and_merit
from replaybench.training.learner import Learner
from replaybench.training.run import Run
from replaybench.training.schedule import Schedule, schedule_for
from replaybench.training.steady import passes_over_test_items
from replaybench.training.step import step

_HOOKS = ("gradients", "apply", "total", "new", "old", "store", "predict", "begin_task", "end_task")

log = logging.getLogger("replaybench")

_TEST_ROWS = 64


def in_mid_stream(run: Run, first_steps: int = 0, stored_rows: int = 500) -> tuple[Learner, Schedule]:
    """A learner with some of the first task behind it, and the second task's schedule."""
    stream = sum(len(task.train) for task in run.tasks)
    # A caller may repeat one batch many times, which must not grow the buffer beyond a real run's.
    memory = stream if run.spec.memory == "unbounded" else min(stream, run.spec.memory)
    learner = Learner(run.changed(memory=memory, air_steps=0))
    first = learner.begin_task()
    stepped = first.batches(learner.network, 0)[: first_steps if first.epochs else 0]
    for rows in stepped:
        step(learner, first, rows)
    rest = first.rows[sum(map(len, stepped)) : stored_rows]
    stores_by_step = learner.parts.method.source == "buffer" and not learner.source.stores_at_task_end
    if len(rest) and stores_by_step and not first.is_base:
        learner.source.absorb(0, rest, 1)
    learner.end_task(replace(first, rows=first.new_rows[:stored_rows], arrived=None, epochs=1))
    learner.progress.task = min(1, len(learner.network.tasks) - 1)
    return learner, learner.begin_task()


def try_users_parts(run: Run) -> None:
    """Calls each of their hooks, so that a fault shows now and not after the first task."""
    learner, schedule = in_mid_stream(run, first_steps=2)
    for rows in [schedule.usual_rows] * 2 if schedule.replay_share else schedule.batches(learner.network, 0)[:2]:
        step(learner, schedule, rows)
    if learner.checked and not schedule.is_base:
        _check_what_is_asked_for(run, learner, learner.checked.called)
    if run.parts.method.overrides("predict"):
        learner.outputs_on_a_few_items()
    checked_state(learner)


def _check_what_is_asked_for(run: Run, learner: Learner, called: set[str]) -> None:
    spec, parts = run.spec, learner.parts
    for part in (parts.method, parts.loss):
        _refuse_misspelt_hooks(part)
    if parts.method.replays and "replay" not in called and len(learner.network.tasks) > 1:
        log.warning(
            "method %s with loss %s asked for no replay in a trial of the second task; "
            "if it never does, select, keep, memory and replay_batch have no effect",
            *(spec.method, spec.loss),
        )
    of_loss = {"total"} if parts.loss.overrides("total") else {"new", "old"}
    for setting, hooks in {"loss": of_loss, "loss_scale": {"total"}, "passes": {"total"}}.items():
        if run.settings[setting] not in (None, Spec.model_fields[setting].default) and not hooks & called:
            raise ReplayBenchError(
                f"the setting {setting} has no effect with method {spec.method}, which never asks for it"
            )


def _refuse_misspelt_hooks(part: Part) -> None:
    """A hook with a wrong name is never called, so the run would be plain replay under the user's name."""
    functions = {name: member for name, member in vars(type(part)).items() if inspect.isfunction(member)}
    called = {name for function in functions.values() for name in _names_in(function.__code__)}
    unused = sorted(name for name in functions.keys() - called - set(_HOOKS) if not name.startswith("_"))
    hooks = [hook for hook in _HOOKS if hasattr(Loss if isinstance(part, Loss) else Method, hook)]
    for name, hook in itertools.product(unused, hooks):
        is_alike = set(hook.removesuffix("s").split("_")) <= set(name.removesuffix("s").split("_"))
        if is_alike and not part.overrides(hook):
            raise ReplayBenchError(
                f"{type(part).__name__} has {name}, which no step calls; did you mean {hook}? "
                "If not, start its name with an underscore"
            )


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def estimated_seconds(run: Run) -> float:
    """A run's time here, if it shares no first task. Early stopping is taken to need thrice its patience."""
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
        steps = [min(each.steps, most_epochs * each.steps_in_an_epoch) for each in schedules]
        tested = np.resize(second.rows, run.target.samples_in_a_pass or _TEST_ROWS)
        testing = _seconds_of(lambda: loss_and_merit(network, network.model, tested), network.device)
        per_test_sample = testing / len(tested)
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
