"""Each test item's outcome: how a result stores it, and what it adds to each metric."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

FORMAT = 1

Array = NDArray[Any]
ByTask = Sequence[Array]


def encode(
    rows: ByTask, matrix: Sequence[ByTask], curve: Sequence[ByTask], steady: ByTask | None = None
) -> dict[str, Any]:
    """A result's `items`. `rows[j]` names task j's test items, and the rest say which of them were classified right.

    Of the curve only what its two metrics need is kept, so the size does not grow with the number of evaluations.
    """
    stored = {
        "format": FORMAT,
        "rows": _packed(np.diff(np.concatenate(rows), prepend=0).astype("<i4")),
        "matrix": _packed(np.packbits(np.concatenate([task for row in matrix for task in row]))),
    }
    if steady is not None:
        stored["steady_accuracy"] = _packed(np.packbits(np.concatenate(steady)))
    if len(curve) > len(matrix):
        stored["worst_case_accuracy"] = _packed(np.packbits(_worst_case(curve)))
        stored["anytime_accuracy"] = _packed(_anytime(curve).astype("<f2"))
    return stored


class Items:
    """A finished run's test items, task after task. Damaged ones raise a ValueError."""

    def __init__(self, result: Mapping[str, Any]) -> None:
        self._stored = result["items"]
        self.sizes = np.array([task["test"] for task in result["tasks"]])
        self._tasks, self._count = len(self.sizes), int(self.sizes.sum())
        self.rows = np.cumsum(self._unpacked("rows", "<i4", self._count))
        self._task = np.repeat(np.arange(self._tasks), self.sizes)
        self._matrix = self._bits("matrix", self._tasks * self._count).reshape(self._tasks, -1)
        self._accuracies = np.array([self.task_means(row) for row in self._matrix])

    def check(self, matrix: Sequence[Sequence[float]]) -> None:
        for name in self._stored.keys() & {"steady_accuracy", "worst_case_accuracy", "anytime_accuracy"}:
            self.scores(name)
        if not np.allclose(self._accuracies, matrix):
            raise ValueError("items does not agree with accuracy_matrix")

    def task_means(self, scores: Array) -> Array:
        return np.add.reduceat(scores, np.cumsum(self.sizes) - self.sizes, dtype=float) / self.sizes

    def deviations(self, scores: Array) -> Array:
        """What each item adds to the metric beyond its task's mean. Their squares sum to the sampling variance."""
        # A task's only item has no mean to differ from, so all of it counts.
        means = self.task_means(scores) * (self.sizes > 1)
        weights = 1 / (self._tasks * np.sqrt(self.sizes * np.maximum(1, self.sizes - 1)))
        return (scores - means[self._task]) * weights[self._task]

    def scores(self, metric: str, offline: "Items | None" = None) -> Array | None:
        """A number for each item, such that the metric is the mean of the tasks' means. None if that is not known."""
        matrix, task, tasks, every = self._matrix, self._task, self._tasks, np.arange(self._count)
        if metric == "anytime_accuracy" and metric in self._stored:
            return self._unpacked(metric, "<f2", self._count).astype(float)
        if metric in ("steady_accuracy", "worst_case_accuracy") and metric in self._stored:
            return self._bits(metric, self._count)
        after = np.arange(tasks)[:, None]
        match metric:
            case "accuracy":
                return matrix[-1]
            case "forgetting":
                return matrix[self._accuracies.argmax(0)[task], every] - matrix[-1]
            case "average_accuracy":
                return (matrix * (after >= task)).sum(0) * 2 / (tasks + 1)
            case "backward_transfer" if tasks > 1:
                return ((matrix - matrix[task, every]) * (after > task)).sum(0) * 2 / (tasks - 1)
            case "forward_transfer" if tasks > 1:
                return (matrix * (after < task)).sum(0) * 2 / (tasks - 1)
            case "anytime_accuracy" | "worst_case_accuracy":
                curve = [np.split(row, np.cumsum(self.sizes))[: seen + 1] for seen, row in enumerate(matrix)]
                return _anytime(curve) if metric == "anytime_accuracy" else _worst_case(curve)
            case "omega" if offline is not None and np.array_equal(self.rows, offline.rows):
                # A ratio, to first order. The same items move its divisor too.
                own, divisor = (run._accuracies.mean(1, keepdims=True) for run in (self, offline))
                return ((matrix + own * (1 - offline._matrix / divisor)) / divisor).mean(0)
        return None

    def _bits(self, name: str, count: int) -> Array:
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
