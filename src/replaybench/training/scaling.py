"""Filling a table's gaps and standardising its columns, by the tasks that have begun and never by those to come."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from replaybench.data.dataset import Dataset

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


def gap_values(dataset: Dataset, rows: np.ndarray) -> np.ndarray | None:
    """Each column's median over these rows, or 0 where they have no value. None if the data has no gap.

    Gaps are stored as NaN, since only a run knows which rows arrive first.
    """
    gapped = np.flatnonzero(np.isnan(np.asarray(dataset.x).min(axis=0)))
    if not len(gapped):
        return None
    samples, values = dataset.take(np.sort(rows)), np.zeros(dataset.x.shape[1], np.float32)
    for column in gapped:
        known = samples[~np.isnan(samples[:, column]), column]
        values[column] = np.median(known.astype(np.float64)) if len(known) else 0
    return values


def filled(samples: np.ndarray, values: np.ndarray | None) -> np.ndarray:
    return samples if values is None else np.where(np.isnan(samples), values, samples)
