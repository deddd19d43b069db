"""The one training loop."""

from replaybench.training.checkpoints import Checkpoints
from replaybench.training.learner import Learner
from replaybench.training.schedule import Lesson


def train(learner: Learner, checkpoints: Checkpoints) -> None:
    """Carries on from wherever the learner is. The results are in `learner.progress`."""
    n_tasks = len(learner.setup.tasks)
    while learner.progress.task < n_tasks:
        with checkpoints.first_task_shared(learner), learner.network.cost.timing("train_s"):
            lesson = learner.begin_task()
            _learn(learner, lesson, checkpoints)
        with learner.network.cost.timing("train_s"):
            learner.end_task(lesson)
        progress, row = learner.progress, learner.test(n_tasks)
        progress.matrix.append(row)
        _add_to_curve(learner, row[: lesson.task + 1], share_of_task=1)
        progress.task, progress.epoch = progress.task + 1, 0
        if progress.task < n_tasks:
            checkpoints.save(learner)


def _learn(learner: Learner, lesson: Lesson, checkpoints: Checkpoints) -> None:
    progress, eval_every = learner.progress, 0 if lesson.is_base else learner.spec.eval_every
    while progress.epoch < lesson.epochs:
        batches = lesson.batches(learner.setup, progress.epoch)
        while progress.batch < len(batches):
            learner.step(lesson, batches[progress.batch])
            progress.batch += 1
            share = (progress.epoch + progress.batch / len(batches)) / lesson.epochs
            if eval_every and progress.steps % eval_every == 0 and share < 1:
                _add_to_curve(learner, learner.test(lesson.task + 1), share)
            checkpoints.on_step(lesson.task + share, len(learner.setup.tasks))
            checkpoints.save_if_due(learner)
        stop = learner.stopping.says_stop(learner.network, lesson.task, progress.epoch)
        progress.epoch, progress.batch = lesson.epochs if stop else progress.epoch + 1, 0


def _add_to_curve(learner: Learner, accuracies: list[float], share_of_task: float) -> None:
    *earlier, current = (len(task.train) for task in learner.setup.tasks[: len(accuracies)])
    samples = sum(earlier) + round(share_of_task * current)
    learner.progress.curve.append({"samples": samples, "task": len(earlier), "accuracies": accuracies})
