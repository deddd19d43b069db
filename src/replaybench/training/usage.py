"""A record of what was replayed."""

from typing import Any

import numpy as np
import torch

from replaybench.data.dataset import Dataset

_MOST_REPLAYED = 8


class Usage:
    def __init__(self, dataset: Dataset, tasks: int) -> None:
        self.dataset = dataset
        self.by_class = np.zeros(len(dataset.class_names), np.int64)
        self.by_age = np.zeros(tasks, np.int64)
        self.by_row = np.zeros(len(dataset.y), np.int32)
        self.offered = np.zeros(len(dataset.y), bool)

    def offer(self, rows: np.ndarray) -> None:
        """Note samples that a strategy can now draw."""
        self.offered[rows] = True

    def record(self, labels: np.ndarray, ages: np.ndarray, rows: np.ndarray | None) -> None:
        np.add.at(self.by_class, labels, 1)
        np.add.at(self.by_age, ages, 1)
        if rows is not None:
            np.add.at(self.by_row, rows, np.int32(1))  # Of its own type, or NumPy takes a slow path.

    def most_replayed(self) -> np.ndarray:
        replayed = np.flatnonzero(self.by_row)
        return replayed[np.argsort(-self.by_row[replayed], kind="stable")[:_MOST_REPLAYED]]

    def summary(self) -> dict[str, Any] | None:
        if not self.by_class.any():
            return None
        counts, names = self.by_row[self.offered], self.dataset.class_names
        return {
            "by_class": self.by_class.tolist(),
            "by_age": self.by_age.tolist(),
            "evenness": 1 - gini(counts) if counts.any() else None,
            "never_replayed": float((counts == 0).mean()) if counts.any() else None,
            "most_replayed": [
                {"row": int(row), "label": names[self.dataset.y[row]], "count": int(self.by_row[row])}
                for row in self.most_replayed()
            ],
        }

    def state(self) -> dict[str, Any]:
        return {name: torch.from_numpy(getattr(self, name)) for name in ("by_class", "by_age", "by_row", "offered")}

    def load(self, state: dict[str, Any]) -> None:
        for name, values in state.items():
            setattr(self, name, values.cpu().numpy().copy())


def gini(counts: np.ndarray) -> float:
    n = len(counts)
    return float((2 * np.arange(1, n + 1) - n - 1) @ np.sort(counts).astype(np.float64) / (n * counts.sum()))
