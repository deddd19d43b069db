"""Intervals and tests over seeds and test items, on plain numbers. docs/statistics.md gives the reasons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Student's t without scipy.stats, which takes several times as long to import.
from scipy.special import stdtrit

from replaybench.errors import ReplayBenchError

ALPHA = 0.05
FEWEST_SEEDS = 5  # Fewer say too little about the spread to estimate anything from it.

# The sequential test mixes over true differences with this variance, in units of the seeds' variance.
_MIXING = 4.0
# The test items are sampled once, but a sequential test combines their error with a new seed error at every look.
# Dividing the items' significance level by this allows for that, at any ratio of the two errors.
# results/simulation.py tries the worst ratio.
_ITEMS_UNDER_LOOKS = 3
# The variance is raised as if this many more items differed. Otherwise a few items that all agree would give none.
_PSEUDO_ITEMS = 2
_OUTLIER_LEVEL = 0.01
_SMALLEST_P = 1e-30
# Two equal differences of accuracies can still differ in their last bits.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class ItemNoise:
    """The standard error that more seeds cannot reduce, because all seeds share one sample of test items."""

    error: float
    df: float


@dataclass(frozen=True)
class Estimate:
    """A mean over n seeds. If `sequential`, its intervals and p-values hold however often they are looked at."""

    mean: float
    sd: float
    n: int
    items: ItemNoise | None = None
    sequential: bool = False

    @cached_property
    def margin(self) -> float:
        """Half the 95% interval, which is unbounded for one seed."""
        return self.margin_at(ALPHA)

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin

    @property
    def identical(self) -> bool:
        return self.mean == 0 and self.sd == 0

    @cached_property
    def p(self) -> float:
        """The two-sided, uncorrected p-value against a true mean of zero."""
        return self._level_of(abs(self.mean))

    def p_beyond(self, limit: float) -> float:
        """The p-value of the equivalence test, against a true mean of `limit` or more in either direction."""
        return self._level_of(limit - abs(self.mean))

    def times(self, factor: float) -> Self:
        items = self.items and replace(self.items, error=self.items.error * abs(factor))
        return replace(self, mean=self.mean * factor, sd=self.sd * abs(factor), items=items)

    def margin_at(self, level: float) -> float:
        tail = level / 2 / (_ITEMS_UNDER_LOOKS if self.sequential else 1)
        of_items = -stdtrit(self.items.df, tail) * self.items.error if self.items else 0
        return math.hypot(self._margin_of_seeds(level), of_items)

    def _margin_of_seeds(self, level: float) -> float:
        if self.n < 2:
            return math.inf
        if self.sd == 0:
            # Accuracies are counts, so a few seeds can agree through luck. The exact sign test needs no variance.
            certain = self.n >= FEWEST_SEEDS if self.identical else 2.0 ** (1 - self.n) < level
            return 0 if certain else math.inf
        critical = _sequential_t(self.n, level) if self.sequential else -stdtrit(self.n - 1, level / 2)
        return critical * self.sd / math.sqrt(self.n)

    def _level_of(self, margin: float) -> float:
        """The smallest level whose interval fits this margin. A p-value found so always agrees with its interval."""
        if margin <= 0 or self.margin_at(1) >= margin:
            return 1.0
        low, high = math.log(_SMALLEST_P), 0.0
        for _ in range(32):
            middle = (low + high) / 2
            low, high = (low, middle) if self.margin_at(math.exp(middle)) < margin else (middle, high)
        return math.exp(high)


def estimate(values: ArrayLike, items: ItemNoise | None = None) -> Estimate:
    sample = _sample(values)
    return paired_difference(sample, np.zeros_like(sample), items)


def paired_difference(a: ArrayLike, b: ArrayLike, items: ItemNoise | None = None, sequential: bool = False) -> Estimate:
    """The mean of a - b, where a[i] and b[i] share a seed."""
    first, second = _sample(a), _sample(b)
    if len(first) != len(second):
        raise ReplayBenchError(f"cannot pair {len(first)} values with {len(second)}")
    differences, rounding = first - second, _ROUNDING * max(np.abs(first).max(), np.abs(second).max())
    n, mean = len(first), float(differences.sum()) / len(first)
    sd = math.dist(differences, [mean] * n) / math.sqrt(max(1, n - 1))
    return Estimate(mean if abs(mean) > rounding else 0.0, sd if sd > rounding else 0.0, n, items, sequential)


def item_noise(deviations: NDArray[Any], sizes: NDArray[Any], are_counted: bool = True) -> ItemNoise:
    """The error from the choice of test items. `deviations` has a row for each seed and a column for each item.

    `sizes` holds the number of items in each task, and tasks count equally. Only the covariance between different seeds
    on the same item is taken, since the rest of an item's variance is in the seeds' spread already.
    `are_counted` says that items are right or wrong. Losses get no pseudo-items, since they do not agree by chance and
    have no natural scale.
    """
    seeds = len(deviations)
    common = (np.square(deviations.sum(0)).sum() - np.square(deviations).sum()) / max(1, seeds * (seeds - 1))
    variance = max(0.0, common) + are_counted * _PSEUDO_ITEMS / (len(sizes) * sizes.min()) ** 2
    df = (1 / sizes).sum() ** 2 / (1 / sizes**2 / np.maximum(1, sizes - 1)).sum()  # Satterthwaite's
    return ItemNoise(math.sqrt(variance), float(df))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down correction, in the order given."""
    corrected, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values, kind="stable")):
        highest = max(highest, (len(p_values) - rank) * p_values[index])
        corrected[index] = min(1.0, highest)
    return corrected


def low_outliers(values: Sequence[float]) -> list[int]:
    """The positions of the values that lie far below the rest, by the generalised ESD test. At most a fifth can."""
    order, count = np.argsort(values, kind="stable"), 0
    for rank in range(len(values) // FEWEST_SEEDS):
        suspect, *rest = (values[index] for index in order[rank:])
        critical = -stdtrit(len(rest) - 1, _OUTLIER_LEVEL / (len(rest) + 1)) * math.sqrt(1 + 1 / len(rest))
        if np.mean(rest) - suspect > critical * np.std(rest, ddof=1) + _ROUNDING * abs(suspect):
            count = rank + 1
    return order[:count].tolist()


def unseen_share(seeds: int) -> float:
    """How common an event can be, as a share of runs, and still have a 5% chance of showing in none of the seeds."""
    return 1 - ALPHA ** (1 / seeds)


def _sequential_t(n: int, level: float) -> float:
    """The |t| at which the mixture likelihood ratio of the t statistic reaches 1 / level.

    That ratio is a martingale under the null, so by Ville's inequality it ever does so with a chance below `level`.
    """
    shrink = 1 / (1 + n * _MIXING)
    ratio = (level**2 * shrink) ** (-1 / n)
    return math.sqrt((n - 1) * (ratio - 1) / (1 - ratio * shrink)) if ratio * shrink < 1 else math.inf


def _sample(values: ArrayLike) -> NDArray[np.float64]:
    sample = np.asarray(values, dtype=np.float64)
    if sample.ndim != 1 or not sample.size or not np.isfinite(sample).all():
        raise ReplayBenchError("statistics need a flat list of at least one number, without NaN or infinity")
    return sample
