"""Each test item's outcome: how a result stores it, and what it adds to each metric."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from replaybench.analysis.measures import METRICS, Array, ItemMatrix, metrics_of

FORMAT = 2  # Format 1 lacks some keys.

ByTask = Sequence[Array]


def encode(
    rows: ByTask,
    matrix: Sequence[ByTask],
    curve: Sequence[ByTask],
    steady: ByTask | None = None,
    anytime: Array | None = None,
    groups: Array | None = None,
    within_tasks: ByTask | None = None,
) -> dict[str, Any]:
    """A result's `items`. `rows[j]` holds the row numbers of task j's test items.

    `matrix`, `curve` and `steady` hold those items' outcomes, task by task: whether each was right, or its loss.
    Of the curve only its metrics' item scores are kept, so the size does not grow with the number of evaluations.
    `anytime` holds the item scores for anytime accuracy, where they do not follow from the curve.
    `groups` holds a number for each row of the data set. Rows of one entity, and copies of a row, share a number.
    `within_tasks` holds the outcomes of a last test among each task's own classes.
    """
    on_losses = matrix[0][0].dtype != bool

    def packed_outcomes(outcomes: Array) -> str:
        return _packed(outcomes.astype("<f4") if on_losses else np.packbits(outcomes))

    stored = {
        "format": FORMAT,
        "rows": _packed(np.diff(np.concatenate(rows), prepend=0).astype("<i4")),
        "matrix": packed_outcomes(np.concatenate([task for row in matrix for task in row])),
    }
    if groups is not None:
        stored["groups"] = _packed(groups[np.concatenate(rows)].astype("<i4"))
    scores = {}
    if steady is not None:
        scores["steady_loss" if on_losses else "steady_accuracy"] = np.concatenate(steady)
    if len(curve) > len(matrix):  # Otherwise the curve holds only the tasks' ends, which the matrix has too.
        for metric in metrics_of(on_losses):
            if metric.scores_of_curve:
                scores[metric.name] = metric.scores_of_curve(curve)
    if within_tasks is not None:
        scores["task_incremental_accuracy"] = np.concatenate(within_tasks)
    if anytime is not None:
        scores["anytime_accuracy"] = anytime
    for name, values in scores.items():
        stored[name] = _packed(values.astype("<f2")) if METRICS[name].scores_are_fractions else packed_outcomes(values)
    return stored


class ItemOutcomes:
    """The outcomes of a finished run's test items, task after task. Raises a ValueError if they are damaged."""

    def __init__(self, result: Mapping[str, Any]) -> None:
        self._stored, self._are_losses = result["items"], "loss_matrix" in result
        self.sizes = np.array([task["test"] for task in result["tasks"]])
        self._tasks, self._count = len(self.sizes), int(self.sizes.sum())
        self.rows = np.cumsum(self._unpacked("rows", "<i4", self._count))
        # A unit is what was sampled independently: an item or, where items have groups, a whole group.
        self.units = self._unpacked("groups", "<i4", self._count) if "groups" in self._stored else self.rows
        by_task = np.split(self.units, np.cumsum(self.sizes)[:-1])
        self._unit_counts = np.array([len(set(task)) for task in by_task]) if "groups" in self._stored else self.sizes
        outcomes = self._outcomes("matrix", self._tasks * self._count).reshape(self._tasks, -1)
        means = np.array([self.task_means(row) for row in outcomes])
        self._matrix = ItemMatrix(outcomes, np.repeat(np.arange(self._tasks), self.sizes), means)

    def check(self, matrix: Sequence[Sequence[float]], metrics: Mapping[str, float]) -> None:
        if not np.allclose(self._matrix.means, matrix):
            raise ValueError("items does not agree with the matrix")
        for name in filter(METRICS.__contains__, self._stored):
            mean = self.task_means(self._stored_scores(name)).mean()
            # The tolerance allows for scores in half precision.
            if not np.isclose(mean, metrics.get(name, mean), rtol=1e-3, atol=1e-6):
                raise ValueError(f"items does not agree with metrics.{name}")

    def units_in(self, name: str) -> Array:
        """The number of units in each task that the metric is measured on."""
        start, end = METRICS[name].measured_on
        return self._unit_counts[start:end]

    def task_means(self, scores: Array) -> Array:
        return np.add.reduceat(scores, np.cumsum(self.sizes) - self.sizes, dtype=float) / self.sizes

    def deviations(self, scores: Array) -> Array:
        """What each item adds to the metric beyond its task's mean. Summed by unit, their squares give the variance."""
        counts = self._unit_counts
        # A task's only unit always equals that task's mean, so subtracting the mean would hide its noise.
        means = self.task_means(scores) * (counts > 1)
        weights = np.sqrt(counts / np.maximum(1, counts - 1)) / (self._tasks * self.sizes)
        return (scores - means[self._matrix.task]) * weights[self._matrix.task]

    def scores(self, name: str, offline: "ItemOutcomes | None" = None) -> Array | None:
        """The metric's item scores, or None if they are not known."""
        metric, matrix = METRICS[name], self._matrix
        if name in self._stored:
            return self._stored_scores(name)
        if metric.needs_two_tasks and self._tasks < 2:
            return None
        if metric.scores_of_curve:
            # Had the run been evaluated between the tasks' ends, the scores would be stored.
            by_task = (np.split(row, np.cumsum(self.sizes)) for row in matrix.outcomes)
            return metric.scores_of_curve([row[:seen] for seen, row in enumerate(by_task, start=1)])
        if offline is not None and np.array_equal(self.rows, offline.rows):
            matrix = replace(matrix, offline=offline._matrix)
        return metric.scores_of_matrix(matrix) if metric.scores_of_matrix else None

    def _stored_scores(self, name: str) -> Array:
        if METRICS[name].scores_are_fractions:
            return self._unpacked(name, "<f2", self._count).astype(float)
        return self._outcomes(name, self._count)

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
