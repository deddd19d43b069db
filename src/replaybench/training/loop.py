"""The one training loop."""

from contextlib import nullcontext

import numpy as np

from replaybench.training.checkpoints import Checkpoints
from replaybench.training.engine.capturable import why_not_captured
from replaybench.training.engine.graph import GraphEngine
from replaybench.training.engine.group import end_turn, off_the_default_stream
from replaybench.training.learner import Learner
from replaybench.training.schedule import Schedule, scheduled_rate
from replaybench.training.steady import Snapshots
from replaybench.training.step import review, step

# Reading the loss makes the CPU wait for a GPU, so it is read only once in this many steps.
# The graph engine plans that many steps at a time.
_BLOCK = 50


def train(learner: Learner, checkpoints: Checkpoints) -> list[np.ndarray] | None:
    """Carries on from wherever the learner is. Returns the steady outcomes; the rest is in `learner.progress`."""
    network, n_tasks = learner.network, len(learner.network.tasks)
    is_planned = learner.spec.engine == "graph" and not why_not_captured(learner.run)
    with off_the_default_stream(network.device) if is_planned else nullcontext():
        engine, snapshots = GraphEngine(learner) if is_planned else None, Snapshots(learner)
        while learner.progress.task < n_tasks:
            with checkpoints.first_task_shared(learner), network.cost.timing("train_s"):
                schedule = learner.begin_task()
                _learn(learner, schedule, checkpoints, engine, snapshots)
            if schedule.task + 1 == n_tasks:
                snapshots.note_end_of_stream()
            with network.cost.timing("train_s"):
                learner.end_task(schedule)
                review(learner, schedule)
            progress, outcomes = learner.progress, learner.test(n_tasks)
            progress.matrix.append(_means(outcomes))
            progress.matrix_items.append(_packed(learner, outcomes))
            _add_to_curve(learner, outcomes[: schedule.task + 1], share_of_task=1)
            progress.task, progress.epoch = progress.task + 1, 0
            if schedule.epochs and progress.task < n_tasks:
                checkpoints.save(learner)
        return snapshots.outcomes(final=outcomes)


def _learn(
    learner: Learner, schedule: Schedule, checkpoints: Checkpoints, engine: GraphEngine | None, snapshots: Snapshots
) -> None:
    network, progress = learner.network, learner.progress
    eval_every = 0 if schedule.is_base else learner.spec.eval_every
    while progress.epoch < schedule.epochs:
        batches = schedule.batches(network, progress.epoch)
        if (rate := scheduled_rate(learner.spec, schedule, progress.epoch)) is not None:
            network.set_rates([rate] * len(network.optimizer.param_groups))
        snapshot_steps = snapshots.steps_in(schedule.task, schedule.steps)
        done = progress.epoch * schedule.steps_in_an_epoch + progress.batch
        while progress.batch < len(batches):
            if engine:
                # A block of planned steps must end wherever the loss or the weights are read.
                pauses = [period - progress.steps % period for period in (_BLOCK, eval_every) if period]
                block = batches[progress.batch :][: min(pauses + [at - done for at in snapshot_steps if at > done])]
                engine.steps(schedule, block)
            else:
                block = [batches[progress.batch]]
                step(learner, schedule, block[0])
            progress.batch, done = progress.batch + len(block), done + len(block)
            if progress.steps % _BLOCK == 0:
                learner.refuse_non_finite_loss()
            if done in snapshot_steps:
                snapshots.take([number for number, at in enumerate(snapshot_steps) if at == done])
            share = done / schedule.steps
            if eval_every and progress.steps % eval_every == 0:
                _test_along_the_way(learner, share)
            checkpoints.on_step(schedule.task + share, len(network.tasks))
            checkpoints.save_if_due(learner)
            if not engine and learner.spec.engine == "graph":  # The other runs of its group need their turns.
                with network.cost.timing(None, waits=False):
                    end_turn()
        stop = learner.stopping.says_stop(network, learner.predicting_model, schedule.task, progress.epoch)
        progress.epoch, progress.batch = schedule.epochs if stop else progress.epoch + 1, 0


def _test_along_the_way(learner: Learner, share_of_task: float) -> None:
    begun, outcomes = learner.progress.task + 1, None
    if learner.spec.scenario == "blurry":  # A class may arrive before its task, so every task is tested.
        learner.add_anytime_point(outcomes := learner.test(len(learner.network.tasks)))
    if share_of_task < 1:
        _add_to_curve(learner, (outcomes or learner.test(begun))[:begun], share_of_task)


def _add_to_curve(learner: Learner, outcomes: list[np.ndarray], share_of_task: float) -> None:
    *earlier, current = (len(task.train) for task in learner.network.tasks[: len(outcomes)])
    samples = sum(earlier) + round(share_of_task * current)
    learner.progress.curve.append({"samples": samples, "task": len(earlier), "accuracies": _means(outcomes)})
    learner.progress.curve_items.append(_packed(learner, outcomes))


def _means(outcomes: list[np.ndarray]) -> list[float]:
    return [float(task.mean(dtype=np.float64)) for task in outcomes]


def _packed(learner: Learner, outcomes: list[np.ndarray]) -> list[bytes]:
    return [learner.network.target.packed(task) for task in outcomes]
