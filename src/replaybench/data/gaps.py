"""A table's missing numbers. They are stored as NaN, since only a run knows which rows arrive first."""

import numpy as np

from replaybench.data.dataset import Dataset


def gap_values(dataset: Dataset, rows: np.ndarray) -> np.ndarray | None:
    """Each column's median over these rows, or 0 where they have no value. None if the data has no gap."""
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
