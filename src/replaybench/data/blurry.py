"""Blurry streams: i-Blurry (Koh et al., 2022) and Si-Blurry (Moon et al., 2023), here without dropping any class."""

import numpy as np
from numpy.random import Generator

from replaybench.spec import Spec


def placed(
    labels: np.ndarray, is_training: np.ndarray, order: np.ndarray, spec: Spec, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's home task, and each sample's task. Only training samples of the blurry classes leave home."""
    tasks, n_disjoint = spec.task_count, round(spec.disjoint_share * len(order))
    is_even, home = spec.blur == "i-blurry", np.empty(len(order), np.int64)
    home[order] = np.arange(len(order)) % tasks if is_even else _uneven_homes(n_disjoint, len(order), tasks, rng)
    task = home[labels]
    rows = rng.permutation(np.flatnonzero(is_training & np.isin(labels, order[n_disjoint:])))
    if is_even:
        pool = _first_of_each(rows, labels, np.bincount(labels[rows], minlength=len(order)) * spec.blurry_share)
        task[pool] = rng.permutation(np.arange(len(pool)) % tasks)
    else:
        # A task takes back as many as it gives.
        pool = _first_of_each(rows, task, _cut(round(spec.blurry_share * len(rows)), tasks, rng))
        task[pool] = rng.permutation(task[pool])
    return home, task


def _uneven_homes(n_disjoint: int, n_classes: int, tasks: int, rng: Generator) -> np.ndarray:
    homes = np.concatenate([np.arange(tasks).repeat(_cut(n, tasks, rng)) for n in (n_disjoint, n_classes - n_disjoint)])
    # A task without a class of its own would be empty, so it takes one from the fullest.
    for empty in np.setdiff1d(np.arange(tasks), homes):
        homes[rng.choice(np.flatnonzero(homes == np.bincount(homes).argmax()))] = empty
    return homes


def _cut(n: int, parts: int, rng: Generator) -> np.ndarray:
    """Random sizes that add up to n."""
    return np.diff(np.sort(rng.integers(max(1, n), size=parts - 1)), prepend=0, append=n)


def _first_of_each(rows: np.ndarray, groups: np.ndarray, counts: np.ndarray) -> np.ndarray:
    rows = rows[np.argsort(groups[rows], kind="stable")]
    place = np.arange(len(rows)) - np.searchsorted(groups[rows], groups[rows])
    return rows[place < np.round(counts)[groups[rows]]]
