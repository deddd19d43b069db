"""The few operations that NumPy and torch spell differently.

A rule is written once. It gets NumPy arrays on the host, where they are faster, and tensors inside a captured step.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any


def library_of(array: Array) -> Any:
    return torch if isinstance(array, Tensor) else np


def counting(n: int, like: Array) -> Array:
    return torch.arange(n, device=like.device) if isinstance(like, Tensor) else np.arange(n)


def as_float64(array: Array) -> Array:
    return array.double() if isinstance(array, Tensor) else array.astype(np.float64)


def least_first(values: Array) -> Array:
    """The positions that sort the values in ascending order. Ties keep their given order."""
    return values.argsort(stable=True) if isinstance(values, Tensor) else values.argsort(kind="stable")


def least(values: Array, k: int) -> Array:
    """The positions of the k least, in order, without sorting the rest."""
    if isinstance(values, Tensor):
        return values.topk(min(k, len(values)), largest=False).indices
    winners = np.argpartition(values, k)[:k] if k < len(values) else np.arange(len(values))
    return winners[np.argsort(values[winners])]
