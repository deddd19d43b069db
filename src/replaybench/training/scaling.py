"""Standardising a table's columns by the tasks that have begun, so that no run depends on what is still to come."""

from collections.abc import Iterable

import numpy as np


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
