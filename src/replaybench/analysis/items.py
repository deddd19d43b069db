"""Each test item's outcome: how a result stores it, and what it adds to each metric."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

FORMAT = 2  # Format 1 lacks some keys.
_STORED_AS_OUTCOMES = (
    "worst_case_accuracy",
    "steady_loss",
    "anytime_loss",
    "averaged_weights_accuracy",
    "averaged_weights_loss",
)
_STORED_IN_HALF_PRECISION = ("steady_accuracy", "anytime_accuracy")

Array = NDArray[Any]
ByTask = Sequence[Array]


def encode(
    rows: ByTask,
    matrix: Sequence[ByTask],
    curve: Sequence[ByTask],
    steady: ByTask | None = None,
    anytime: Array | None = None,
    groups: Array | None = None,
) -> dict[str, Any]:
    """A result's `items`. `rows[j]` names task j's test items, and the rest say which were right, or give their losses.

    Of the curve only what its metrics need is kept, so the size does not grow with the number of evaluations.
    `anytime` holds the items' scores for anytime accuracy, where they do not follow from the curve.
    `groups` holds a number for each row of the data set, which rows of one entity and copies share.
    """
    on_losses = matrix[0][0].dtype != bool

    def outcomes(tasks: ByTask) -> str:
        return _packed(np.concatenate(tasks).astype("<f4") if on_losses else np.packbits(np.concatenate(tasks)))

    stored = {
        "format": FORMAT,
        "rows": _packed(np.diff(np.concatenate(rows), prepend=0).astype("<i4")),
        "matrix": outcomes([task for row in matrix for task in row]),
    }
    if groups is not None:
        stored["groups"] = _packed(groups[np.concatenate(rows)].astype("<i4"))
    if steady is not None and on_losses:
        stored["steady_loss"] = outcomes(steady)
    elif steady is not None:
        stored["steady_accuracy"] = _packed(np.concatenate(steady).astype("<f2"))
    if len(curve) > len(matrix) and on_losses:
        stored["anytime_loss"] = outcomes([_anytime(curve)])
    elif len(curve) > len(matrix):
        stored["worst_case_accuracy"] = outcomes([_worst_case(curve)])
        anytime = _anytime(curve) if anytime is None else anytime
    if anytime is not None:
        stored["anytime_accuracy"] = _packed(anytime.astype("<f2"))
    return stored


class Items:
    """A finished run's test items, task after task. Damaged ones raise a ValueError."""

    def __init__(self, result: Mapping[str, Any]) -> None:
        self._stored, self._are_losses = result["items"], "loss_matrix" in result
        self.sizes = np.array([task["test"] for task in result["tasks"]])
        self._tasks, self._count = len(self.sizes), int(self.sizes.sum())
        self.rows = np.cumsum(self._unpacked("rows", "<i4", self._count))
        # What was sampled independently: an item, or the whole of its group.
        self.units = self._unpacked("groups", "<i4", self._count) if "groups" in self._stored else self.rows
        by_task = np.split(self.units, np.cumsum(self.sizes)[:-1])
        self._unit_counts = np.array([len(set(task)) for task in by_task]) if "groups" in self._stored else self.sizes
        self._task = np.repeat(np.arange(self._tasks), self.sizes)
        self._matrix = self._outcomes("matrix", self._tasks * self._count).reshape(self._tasks, -1)
        self._means = np.array([self.task_means(row) for row in self._matrix])

    def check(self, matrix: Sequence[Sequence[float]], metrics: Mapping[str, float]) -> None:
        if not np.allclose(self._means, matrix):
            raise ValueError("items does not agree with the matrix")
        for name in self._stored:
            if (scores := self.scores(name)) is None:
                continue
            mean = self.task_means(scores).mean()
            # Some scores have half precision.
            if not np.isclose(mean, metrics.get(name, mean), rtol=1e-3, atol=1e-6):
                raise ValueError(f"items does not agree with metrics.{name}")

    def units_in(self, metric: str) -> Array:
        """How many each task has, of the tasks that the metric is measured on."""
        counts = self._unit_counts
        return {"old_loss": counts[:-1], "new_loss": counts[-1:]}.get(metric, counts)

    def task_means(self, scores: Array) -> Array:
        return np.add.reduceat(scores, np.cumsum(self.sizes) - self.sizes, dtype=float) / self.sizes

    def deviations(self, scores: Array) -> Array:
        """What each item adds to the metric beyond its task's mean. Summed by unit, their squares give the variance."""
        counts = self._unit_counts
        means = self.task_means(scores) * (counts > 1)  # A task's only unit has no mean to differ from.
        weights = np.sqrt(counts / np.maximum(1, counts - 1)) / (self._tasks * self.sizes)
        return (scores - means[self._task]) * weights[self._task]

    def scores(self, metric: str, offline: "Items | None" = None) -> Array | None:
        """A number for each item, such that the metric is the mean of the tasks' means. None if that is not known."""
        matrix, task, tasks, every = self._matrix, self._task, self._tasks, np.arange(self._count)
        if metric in _STORED_IN_HALF_PRECISION and metric in self._stored:
            return self._unpacked(metric, "<f2", self._count).astype(float)
        if metric in _STORED_AS_OUTCOMES and metric in self._stored:
            return self._outcomes(metric, self._count)
        after = np.arange(tasks)[:, None]
        match metric:
            case "accuracy" | "loss":
                return matrix[-1]
            case "old_loss" if tasks > 1:
                return matrix[-1] * (task < tasks - 1) * tasks / (tasks - 1)
            case "new_loss":
                return matrix[-1] * (task == tasks - 1) * tasks
            case "loss_forgetting":
                return matrix[-1] - matrix[self._means.argmin(0)[task], every]
            case "forgetting":
                return matrix[self._means.argmax(0)[task], every] - matrix[-1]
            case "average_accuracy":
                return (matrix * (after >= task)).sum(0) * 2 / (tasks + 1)
            case "backward_transfer" if tasks > 1:
                return ((matrix - matrix[task, every]) * (after > task)).sum(0) * 2 / (tasks - 1)
            case "forward_transfer" if tasks > 1:
                return (matrix * (after < task)).sum(0) * 2 / (tasks - 1)
            case "anytime_accuracy" | "anytime_loss" | "worst_case_accuracy":
                curve = [np.split(row, np.cumsum(self.sizes))[: seen + 1] for seen, row in enumerate(matrix)]
                return _worst_case(curve) if metric == "worst_case_accuracy" else _anytime(curve)
            case "omega" if offline is not None and np.array_equal(self.rows, offline.rows):
                # A ratio, to first order. The same items move its divisor too.
                own, divisor = (run._means.mean(1, keepdims=True) for run in (self, offline))
                return ((matrix + own * (1 - offline._matrix / divisor)) / divisor).mean(0)
        return None

    def _outcomes(self, name: str, count: int) -> Array:
        if self._are_losses:
            return self._unpacked(name, "<f4", count).astype(float)
        return np.unpackbits(self._unpacked(name, "u1", (count + 7) // 8), count=count).view(np.int8)

    def _unpacked(self, name: str, dtype: str, count: int) -> Array:
        size = count * np.dtype(dtype).itemsize
        try:
            raw = zlib.decompressobj().decompress(base64.b64decode(self._stored[name]), size + 1)
        except (KeyError, TypeError, ValueError, OverflowError, zlib.error) as error:
            raise ValueError(f"items.{name} cannot be decoded") from error
        if len(raw) != size:
            raise ValueError(f"items.{name} does not match the number of test items")
        return np.frombuffer(raw, dtype)


def _packed(array: Array) -> str:
    return base64.b64encode(zlib.compress(array.tobytes(), 6)).decode()


def _anytime(curve: Sequence[ByTask]) -> Array:
    tasks = len(curve[-1])
    sums = [sum(point[task] / len(point) for point in curve if len(point) > task) for task in range(tasks)]
    return np.concatenate(sums) * tasks / len(curve)


def _worst_case(curve: Sequence[ByTask]) -> Array:
    *earlier, last = curve[-1]
    lowest = [
        min((point[task] for point in curve if len(point) > task + 1), key=np.count_nonzero)
        for task in range(len(earlier))
    ]
    return np.concatenate([*lowest, last])
