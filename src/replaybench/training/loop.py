"""The one training loop."""

import numpy as np

from replaybench.training.checkpoints import Checkpoints
from replaybench.training.learner import Learner
from replaybench.training.schedule import Schedule
from replaybench.training.steady import snapshot_steps
from replaybench.training.step import step


def train(learner: Learner, checkpoints: Checkpoints) -> None:
    """Carries on from wherever the learner is. The results are in `learner.progress`."""
    n_tasks = len(learner.network.tasks)
    while learner.progress.task < n_tasks:
        with checkpoints.first_task_shared(learner), learner.network.cost.timing("train_s"):
            schedule = learner.begin_task()
            _learn(learner, schedule, checkpoints)
        with learner.network.cost.timing("train_s"):
            learner.end_task(schedule)
        progress, outcomes = learner.progress, learner.test(n_tasks)
        progress.matrix.append(_means(outcomes))
        progress.matrix_items.append(_packed(outcomes))
        _add_to_curve(learner, outcomes[: schedule.task + 1], share_of_task=1)
        progress.task, progress.epoch = progress.task + 1, 0
        if progress.task < n_tasks:
            checkpoints.save(learner)


def _learn(learner: Learner, schedule: Schedule, checkpoints: Checkpoints) -> None:
    network, progress, eval_every = (
        learner.network,
        learner.progress,
        0 if schedule.is_base else learner.spec.eval_every,
    )
    while progress.epoch < schedule.epochs:
        batches = schedule.batches(network, progress.epoch)
        snapshots = snapshot_steps(schedule.epochs * len(batches)) if schedule.task + 1 == len(network.tasks) else []
        while progress.batch < len(batches):
            step(learner, schedule, batches[progress.batch])
            progress.batch += 1
            if (done := progress.epoch * len(batches) + progress.batch) in snapshots:
                with network.cost.timing("eval_s"):
                    learner.steady.add_snapshot(snapshots.index(done))
            share = (progress.epoch + progress.batch / len(batches)) / schedule.epochs
            if eval_every and progress.steps % eval_every == 0 and share < 1:
                _add_to_curve(learner, learner.test(schedule.task + 1), share)
            checkpoints.on_step(schedule.task + share, len(network.tasks))
            checkpoints.save_if_due(learner)
        stop = learner.stopping.says_stop(network, schedule.task, progress.epoch)
        progress.epoch, progress.batch = schedule.epochs if stop else progress.epoch + 1, 0


def _add_to_curve(learner: Learner, outcomes: list[np.ndarray], share_of_task: float) -> None:
    *earlier, current = (len(task.train) for task in learner.network.tasks[: len(outcomes)])
    samples = sum(earlier) + round(share_of_task * current)
    learner.progress.curve.append({"samples": samples, "task": len(earlier), "accuracies": _means(outcomes)})
    learner.progress.curve_items.append(_packed(outcomes))


def _means(outcomes: list[np.ndarray]) -> list[float]:
    return [float(task.mean()) for task in outcomes]


def _packed(outcomes: list[np.ndarray]) -> list[bytes]:
    return [np.packbits(task).tobytes() for task in outcomes]
