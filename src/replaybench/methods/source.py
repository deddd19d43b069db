"""Where replay comes from: what a step asks of a source, what a source may use of the run, and its record of use."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from replaybench.data.dataset import Dataset
from replaybench.data.scenarios import Task
from replaybench.methods.base import Batch
from replaybench.randomness import Streams
from replaybench.selection.arrays import Array
from replaybench.selection.lookahead import Stepped
from replaybench.selection.view import ModelView
from replaybench.spec import Spec

_MOST_REPLAYED = 8

Augmentation = dict[str, Array]  # The random numbers that it has drawn for one batch.


@dataclass
class StepPlan:
    """What one update works on. The graph engine sends every field to the device but those with `compare=False`."""

    task: int  # As the parts are told it, which in a blurry stream is always 0.
    stream_task: int = field(compare=False)  # The true one, for the record of use.
    is_base: bool
    number: int = field(compare=False)  # Of the update, counted over the whole run.
    rows: Array
    augmentation: Augmentation  # Of those rows.
    rng: Generator | None = field(compare=False)  # For the augmentation of what is replayed.
    wanted: int  # Items in a draw.
    stores: bool  # A batch is stored once, however many updates and epochs it gets.
    seen_classes: Array
    average_share: Array | None


class RunInputs(Protocol):
    """The run's samples, scaled and on its device."""

    device: torch.device

    def on_device(self, values: Array) -> Tensor: ...
    def labels(self, rows: Array) -> Array: ...
    def samples(self, rows: Array) -> tuple[Tensor, Tensor]: ...
    def to_pixels(self, x: Tensor) -> Tensor: ...
    def from_pixels(self, pixels: Tensor) -> Tensor: ...
    def draw_augmentation(self, n: int, rng: Generator | None) -> Augmentation: ...
    def augmented(self, batch: Batch, augmentation: Augmentation) -> Batch: ...


class RunCost(Protocol):
    """A source measures the FLOPs of each kind of work for one sample, and then counts the samples."""

    @property
    def selecting(self) -> AbstractContextManager[None]: ...
    def measure(self, kind: str, work: Callable[[], object]) -> None: ...
    def count(self, kind: str, samples: int) -> None: ...
    def count_selection(self, kind: str, samples: int) -> None: ...


class RunNetwork(Protocol):
    """The model in training, and what goes with it."""

    spec: Spec
    dataset: Dataset
    tasks: list[Task]
    streams: Streams
    model: nn.Module

    @property
    def inputs(self) -> RunInputs: ...
    @property
    def cost(self) -> RunCost: ...
    def view(self, incoming: Batch, stepped: Stepped | None) -> ModelView: ...


class Source:
    """This one replays nothing. A buffer and a generator override what they need."""

    usage: "Usage | None" = None
    stores_at_task_end = False

    def draw(self, plan: StepPlan, new: Batch, stepped: Stepped | None) -> list[Batch]:
        """The augmented batches to replay. `stepped` gives the weights after a step on `new`, if they are at hand."""
        return []

    def learn(self, plan: StepPlan, new: Batch, old: list[Batch]) -> None:
        """Called in each update, after the backward pass and before the weights move."""

    def absorb(self, task: int, rows: np.ndarray, epochs: int) -> None:
        """Take in a task that did not arrive as a stream."""

    def end_task(self, task: int) -> None:
        pass

    def stored_rows(self) -> np.ndarray:
        return np.empty(0, np.int64)

    def stored_batch(self, slots: np.ndarray) -> Batch:
        raise NotImplementedError

    def stored_bytes(self) -> int:
        return 0

    def pictures(self) -> dict[str, np.ndarray]:
        """Grids of uint8 images, shaped (rows, columns, C, H, W), by file name."""
        return {}

    def state(self) -> dict[str, Any]:
        return {}

    def load(self, state: dict[str, Any]) -> None:
        pass


class Usage:
    """What was replayed: by class, by how many tasks ago it came, and by row."""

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
            np.add.at(self.by_row, rows, np.int32(1))  # NumPy takes a slow path if the two types differ.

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
