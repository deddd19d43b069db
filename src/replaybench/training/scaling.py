"""Standardising a table's columns by the tasks that have begun, so that no run depends on what is still to come."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

_USUAL_SPREADS = 4


def moments_so_far(tasks: Iterable[np.ndarray]) -> np.ndarray:
    """Shaped (tasks, 2, columns): each column's mean and spread over that task's rows and all earlier ones."""
    count, mean, squares, moments = 0, np.zeros(()), np.zeros(()), []
    for values in tasks:
        gap, share = values.mean(0, dtype=np.float64) - mean, len(values) / (count + len(values))
        squares = squares + len(values) * values.var(0, dtype=np.float64) + gap**2 * count * share
        count, mean = count + len(values), mean + gap * share
        spread = np.sqrt(squares / count)
        moments.append([mean, np.where(spread > 0, spread, 1)])
    return np.array(moments, np.float32)


def tamed(standard: Tensor) -> Tensor:
    """Beyond four spreads, values grow only by their logarithm.

    A column that hardly varied in the first task would otherwise make later ones diverge.
    """
    usual = standard.clamp(-_USUAL_SPREADS, _USUAL_SPREADS)
    return usual + standard.sign() * (standard - usual).abs().log1p()
