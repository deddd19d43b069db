"""A set of buffer slots, with lazy access to what they hold."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from replaybench.errors import ReplayBenchError


class NoLabels(ReplayBenchError):
    pass


@dataclass
class Items:
    """Where a pool's slots point: the buffer, a batch on its way in, or generated samples."""

    load: Callable[[np.ndarray], Any]
    columns: dict[str, np.ndarray]
    step: int = 0
    targets: Callable[[np.ndarray], Any] | None = None  # By slot. If None, the targets are the labels.
    is_filling: bool = False  # The buffer has a capacity, and has had room for every item so far.
    before_write: Callable[[np.ndarray, np.ndarray], None] | None = None  # Called with the column and the slots.


def _column(name: str, doc: str) -> Any:
    return property(lambda pool: pool.column(name), doc=doc)


class Pool:
    labels = _column("label", "Class labels.")
    tasks = _column("task", "The task given when each item was added.")
    ids = _column("id", "Each item's position in the stream.")
    uses = _column("uses", "Times trained on: once on arrival, and once for each replay.")
    last_used = _column("last_used", "The number of the last draw that took the item, or that preceded its arrival.")
    scores = _column("score", "Cached scores, NaN where there is none.")

    def __init__(self, items: Items, slots: np.ndarray, drawable: Callable[[], np.ndarray] | None = None) -> None:
        self.items = items
        self.slots = slots
        self.known_logits: Tensor | None = None
        self._drawable = drawable or (lambda: slots)

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, positions: Any) -> "Pool":
        """A smaller pool. Positions count within this pool, never within the buffer."""
        return Pool(self.items, self.slots[positions], self._drawable)

    @property
    def is_on_device(self) -> bool:
        """True inside the graph engine's captured step, where slots and columns are tensors that must not be read."""
        return isinstance(self.slots, Tensor)

    @cached_property
    def samples(self) -> Any:
        """The items, in the structure in which they were added."""
        return self.items.load(self.slots)

    @property
    def targets(self) -> Any:
        return self.items.targets(self.slots) if self.items.targets else self.labels

    def everything(self) -> "Pool":
        """All the items that this pool's candidates were drawn from."""
        return Pool(self.items, self._drawable())

    def column(self, name: str) -> np.ndarray:
        if name not in self.items.columns:
            if name == "label":
                raise NoLabels(
                    "this strategy needs one integer label per sample: add (inputs, labels), "
                    "or say where they are with ReplayBuffer(labels=...); for losses on other targets, pass loss=..."
                )
            raise ReplayBenchError(f"this strategy needs each item's {name!r}, which only stored items have")
        return self.items.columns[name][self.slots]

    def set_column(self, name: str, values: np.ndarray | float) -> None:
        if self.items.before_write:
            self.items.before_write(self.items.columns[name], self.slots)
        self.items.columns[name][self.slots] = values

    def by_class(self) -> list[np.ndarray]:
        """Positions of each class's items, in label order."""
        labels = self.labels
        order = np.argsort(labels, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else []
