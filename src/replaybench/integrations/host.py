"""What replay needs to know about a framework's training run, and how its data sets are read."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from replaybench.memory import samples

ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Host:
    new_dataset: Any
    collate: Callable[[list[Any]], Any]
    prepare: Callable[[Any], Any]  # Does to a collated batch what the framework has done to a new one.
    seed: int
    rank: int
    processes: int
    item_losses: Callable[[nn.Module, Any], Tensor] | None = None
    batch_loss: Callable[[nn.Module, Any], Tensor] | None = None  # For a framework that has no loss for each item.
    forward: Callable[[nn.Module, Any], Tensor] | None = None


def count(batch: Any) -> int:
    return len(samples.leaves(batch, samples.outline(batch))[0])


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))


def fetched(dataset: Any, rows: list[int]) -> Any:
    fetch = getattr(dataset, "__getitems__", None)
    return fetch(rows) if fetch else [dataset[row] for row in rows]


def some_rows(dataset: Any) -> Any:
    if is_stream(dataset):
        return list(islice(dataset, ROWS_AT_ONCE))
    return fetched(dataset, np.unique(np.linspace(0, len(dataset) - 1, ROWS_AT_ONCE).round().astype(int)).tolist())
