"""Intervals, paired tests and their correction, on plain lists of numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Student's t without scipy.stats, which takes several times as long to import.
from scipy.special import stdtr, stdtrit

from replaybench.errors import ReplayBenchError

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 1000

# Two equal differences of accuracies can still differ in their last bits.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Estimate:
    """A mean over n seeds with its 95% t interval, which is unbounded for one seed."""

    mean: float
    margin: float
    n: int

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin


@dataclass(frozen=True)
class Difference(Estimate):
    """A mean paired difference, with its two-sided, uncorrected p-value and the differences' standard deviation."""

    p: float
    sd: float

    @property
    def identical(self) -> bool:
        return self.mean == 0 and self.sd == 0


def estimate(values: ArrayLike) -> Estimate:
    sample = _sample(values)
    n = len(sample)
    margin = stdtrit(n - 1, 1 - ALPHA / 2) * sample.std(ddof=1) / math.sqrt(n) if n > 1 else math.inf
    return Estimate(float(sample.mean()), float(margin), n)


def paired_difference(a: ArrayLike, b: ArrayLike) -> Difference:
    """The paired t test of a - b, where a[i] and b[i] share a seed. One pair gives p = 1 and an unbounded interval."""
    first, second = _sample(a), _sample(b)
    if len(first) != len(second):
        raise ReplayBenchError(f"cannot pair {len(first)} values with {len(second)}")
    differences = first - second
    n, mean = len(differences), float(differences.mean())
    if abs(mean) < _ROUNDING:
        mean = 0.0
    if n == 1:
        return Difference(mean, math.inf, n, p=1.0, sd=0.0)
    sd = float(differences.std(ddof=1))
    if sd >= _ROUNDING:
        p = 2 * stdtr(n - 1, -abs(mean) * math.sqrt(n) / sd)
        return Difference(mean, estimate(differences).margin, n, p=float(p), sd=sd)
    if mean == 0:
        return Difference(mean, 0.0, n, p=1.0, sd=0.0)
    # Accuracies are counts, so a few seeds can differ by the same amount through luck, and t would be infinite.
    # The exact sign test needs no variance.
    p = 2.0 ** (1 - n)
    return Difference(mean, 0.0 if p < ALPHA else math.inf, n, p=p, sd=0.0)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down correction, in the order given."""
    corrected, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values, kind="stable")):
        highest = max(highest, (len(p_values) - rank) * p_values[index])
        corrected[index] = min(1.0, highest)
    return corrected


def seeds_needed(difference: Difference, level: float) -> int | None:
    """The seeds in all that would find the observed difference at `level` with 80% power; None beyond MOST_SEEDS."""
    if difference.n < 2 or difference.mean == 0:
        return None
    seeds = np.arange(difference.n + 1, MOST_SEEDS + 1)
    if difference.sd == 0:
        enough = 2.0 ** (1 - seeds) < level
    else:
        t_needed = stdtrit(seeds - 1, 1 - level / 2) + stdtrit(seeds - 1, POWER)
        enough = abs(difference.mean) / difference.sd * np.sqrt(seeds) >= t_needed
    return int(seeds[enough][0]) if enough.any() else None


def _sample(values: ArrayLike) -> NDArray[np.float64]:
    sample = np.asarray(values, dtype=np.float64)
    if sample.ndim != 1 or not sample.size or not np.isfinite(sample).all():
        raise ReplayBenchError("statistics need a flat list of at least one number, without NaN or infinity")
    return sample
