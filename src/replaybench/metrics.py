"""Continual-learning metrics.

In an accuracy matrix, row i holds the accuracy on each of the T tasks after training through task i. A curve is a
result's `curve`: points in stream order, each with its `task` (from 0) and the `accuracies` on the tasks seen so far.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaybench.errors import ReplayBenchError, check_type

__all__ = [
    "accuracy",
    "anytime_accuracy",
    "average_accuracy",
    "backward_transfer",
    "forgetting",
    "forward_transfer",
    "old_task_forgetting",
    "omega",
    "worst_case_accuracy",
]

Curve = Sequence[Mapping[str, Any]]


def accuracy(matrix: ArrayLike) -> float:
    """The mean accuracy over all tasks after the last one (Yang et al., equation 8)."""
    return float(_square(matrix)[-1].mean())


def forgetting(matrix: ArrayLike) -> float:
    """Each task's best accuracy in any row minus its last, averaged over all T tasks (Yang et al., equation 9)."""
    rows = _square(matrix)
    return float((rows.max(axis=0) - rows[-1]).mean())


def old_task_forgetting(matrix: ArrayLike) -> float:
    """Each earlier task's best accuracy since it was learnt minus its last, averaged over those T - 1 tasks.

    This is the forgetting that Mammoth reports.
    """
    rows = _several_tasks(matrix, "old-task forgetting")
    return float((np.tril(rows).max(axis=0) - rows[-1])[:-1].mean())


def omega(matrix: ArrayLike, offline: ArrayLike, *, from_base: bool = False) -> float:
    """The mean ratio of a row's mean to `offline`, the offline model's mean accuracy after the same task.

    With `from_base`, the first row is divided by its own mean and so counts as 1, as in Hayes and Kanan's figures.
    """
    check_type("from_base", from_base, bool | np.bool_, "True or False")
    rows = _square(matrix)
    reference = _numbers(offline, "the offline reference")
    if reference.shape != (len(rows),):
        raise ReplayBenchError(
            f"the offline reference needs one accuracy for each of {len(rows)} tasks, not shape {reference.shape}"
        )
    if from_base:
        reference = np.append(rows[0].mean(), reference[1:])
    if not reference.all():
        raise ReplayBenchError("omega is undefined where the offline reference has an accuracy of 0")
    return float((rows.mean(axis=1) / reference).mean())


def average_accuracy(matrix: ArrayLike) -> float:
    """The mean of the diagonal and everything below it, which is every test of a task that had been learnt."""
    rows = _square(matrix)
    return float(rows[np.tril_indices(len(rows))].mean())


def backward_transfer(matrix: ArrayLike) -> float:
    """The mean of R[i, j] - R[j, j] over all j < i. Negative when later tasks harm earlier ones."""
    rows = _several_tasks(matrix, "backward transfer")
    return float((rows - rows.diagonal())[np.tril_indices(len(rows), -1)].mean())


def forward_transfer(matrix: ArrayLike) -> float:
    """The mean accuracy on tasks not yet trained on. Nothing is subtracted, so without transfer it is at chance."""
    rows = _several_tasks(matrix, "forward transfer")
    return float(rows[np.triu_indices(len(rows), 1)].mean())


def anytime_accuracy(curve: Curve) -> float:
    """The mean, over evaluation points, of the mean accuracy on the tasks seen so far."""
    return float(np.mean([point.mean() for point in _points(curve)]))


def worst_case_accuracy(curve: Curve) -> float:
    """De Lange et al.'s: each earlier task counts at its lowest since it ended, and the last at its final accuracy."""
    points = _points(curve)
    *earlier, last = points[-1]
    lowest = [min(point[task] for point in points if len(point) > task + 1) for task in range(len(earlier))]
    return float(np.mean([*lowest, last]))


def _numbers(values: ArrayLike, what: str) -> NDArray[np.float64]:
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ReplayBenchError(f"{what} must hold numbers only, in rows of equal length") from error
    if not np.isfinite(array).all():
        raise ReplayBenchError(f"{what} holds NaN or infinity")
    if (array < 0).any():
        raise ReplayBenchError(f"{what} holds a negative accuracy")
    return array


def _square(matrix: ArrayLike) -> NDArray[np.float64]:
    rows = _numbers(matrix, "the accuracy matrix")
    if rows.ndim != 2 or rows.shape[0] != rows.shape[1] or not rows.size:
        raise ReplayBenchError(f"the accuracy matrix needs one row and one column per task, not shape {rows.shape}")
    return rows


def _several_tasks(matrix: ArrayLike, metric: str) -> NDArray[np.float64]:
    rows = _square(matrix)
    if len(rows) < 2:
        raise ReplayBenchError(f"{metric} needs at least two tasks")
    return rows


def _points(curve: Curve) -> list[NDArray[np.float64]]:
    try:
        listed = [(int(point["task"]), point["accuracies"]) for point in curve]
    except (TypeError, ValueError, LookupError) as error:
        raise ReplayBenchError("a curve is a list of points, each with a 'task' and its 'accuracies'") from error
    if not listed:
        raise ReplayBenchError("the curve has no points")
    points, previous_task = [], 0
    for task, accuracies in listed:
        point = _numbers(accuracies, "the curve")
        if task < previous_task:
            raise ReplayBenchError("the curve's points must be in stream order, with tasks counted from 0")
        if point.shape != (task + 1,):
            raise ReplayBenchError(f"a point in task {task} needs {task + 1} accuracies, not shape {point.shape}")
        points.append(point)
        previous_task = task
    return points
