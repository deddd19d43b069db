"""Streams in which every task holds all the images, with their pixels moved. They are moved as they are read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from replaybench.data.dataset import Dataset
from replaybench.errors import ReplayBenchError
from replaybench.randomness import Streams

_MOST_ROWS = 20_000_000  # Each takes about 50 bytes in a run, for its labels and its record of use.


@dataclass(eq=False, kw_only=True)
class Repeated(Dataset):
    """Row t * N + i is image i of the source as task t shows it. `x` holds only the source's N images, so use `take`.

    `origins[t, p]` is the pixel from which task t takes its pixel p. One past the last pixel stands for black.
    """

    source: Dataset
    origins: np.ndarray

    def take(self, rows: np.ndarray | slice) -> np.ndarray:
        rows = np.arange(*rows.indices(len(self.y))) if isinstance(rows, slice) else rows
        tasks, images = np.divmod(rows, len(self.x))
        samples = self.source.take(images)
        moved = samples.reshape(*samples.shape[:2], self.origins.shape[1])
        planes = np.concatenate([moved, np.zeros_like(moved[..., :1])], 2)
        for task in np.unique(tasks):
            is_its = tasks == task
            moved[is_its] = planes[is_its].take(self.origins[task], axis=2)
        return moved.reshape(samples.shape)


def _permutation(number: int, height: int, width: int, rng: Generator) -> tuple[str, np.ndarray]:
    return f"permutation {number + 1}", rng.permutation(height * width)


def _rotation(number: int, height: int, width: int, rng: Generator) -> tuple[str, np.ndarray]:
    degrees = rng.uniform(0, 180)
    return f"turned by {degrees:.1f} degrees", rotation_origins(height, width, degrees)


def rotation_origins(height: int, width: int, degrees: float) -> np.ndarray:
    """Anticlockwise about the centre, by the nearest pixel."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    down, right = np.mgrid[:height, :width] + 0.5 - np.reshape([height / 2, width / 2], (2, 1, 1))
    row = np.floor(height / 2 + cosine * down + sine * right).astype(np.int64)
    column = np.floor(width / 2 + cosine * right - sine * down).astype(np.int64)
    is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return np.where(is_inside, row * width + column, height * width).ravel()


# By scenario, what gives a task's name and origins.
MOVES: dict[str, Callable[[int, int, int, Generator], tuple[str, np.ndarray]]] = {
    "permuted": _permutation,
    "rotated": _rotation,
}


def repeated(source: Dataset, scenario: str, tasks: int, seed: int) -> Repeated:
    if source.kind != "images":
        raise ReplayBenchError(f"--scenario {scenario} needs images, but {source.name} holds {source.kind}")
    count = len(source.y)
    if tasks * count > _MOST_ROWS:
        raise ReplayBenchError(f"{tasks:,} tasks of {count:,} images are over the limit of {_MOST_ROWS:,} samples")
    streams, (height, width) = Streams(seed), source.x.shape[2:]
    moves = (MOVES[scenario](number, height, width, streams.at("moves", number)) for number in range(tasks))
    names, origins = zip(*moves, strict=True)
    # An image's forms in all tasks are one group, so that an interval counts them as one test item.
    by_row = {name: getattr(source, name) for name in ("y", "part", "level", "targets")}
    by_row["groups"] = np.arange(count) if source.groups is None else source.groups
    columns: dict[str, Any] = {
        name: np.concatenate([values] * tasks) for name, values in by_row.items() if values is not None
    }
    columns |= {"task": np.arange(tasks).repeat(count), "task_names": names}
    return Repeated(**{**vars(source), **columns}, source=source, origins=np.array(origins))
