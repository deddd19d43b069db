"""Rules: a pool and k in, at most k of its items out.

A pool of candidates arrives in random order, and rules break ties by that order.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from numpy.random import Generator
from torch.nn.functional import normalize

from replaybench.selection import scores
from replaybench.selection.arrays import Array, least, least_first
from replaybench.selection.pool import Pool
from replaybench.selection.view import ModelView

Rule = Callable[[Pool, int, ModelView, Generator], Pool]
_EPSILON = 1e-7


def first(pool: Pool, k: int, view: ModelView, rng: Generator) -> Pool:
    return pool[:k]


def top(score: scores.Score, sign: int = 1) -> Rule:
    def rule(pool: Pool, k: int, view: ModelView, rng: Generator) -> Pool:
        return pool[least_first(-sign * scores.evaluate(score, pool, view, rng))[:k]]

    return rule


def proportional(score: scores.Score, sign: int, inverse: bool) -> Rule:
    def rule(pool: Pool, k: int, view: ModelView, rng: Generator) -> Pool:
        weights = replay_weights(sign * scores.evaluate(score, pool, view, rng), inverse)
        # Dividing exponential noise by the weights and taking the k least samples by weight, without replacement.
        return pool[least(proportional_noise(rng, len(pool), k, None) / weights, k)]

    return rule


def proportional_noise(rng: Generator, n: int, k: int, width: object) -> np.ndarray:
    return rng.standard_exponential(n)


def replay_weights(preference: Array, inverse: bool) -> Array:
    """Hayes and Kanan shift a quantity so that its least value is 1, and invert it if low values are preferred."""
    return 1 / (preference.max() - preference + (1 + _EPSILON)) if inverse else preference - preference.min() + 1


def class_balanced(pool: Pool, k: int, view: ModelView, rng: Generator) -> Pool:
    classes = [iter(rng.choice(members, min(k, len(members)), replace=False)) for members in pool.by_class()]
    return _in_turns(pool, k, classes)


def even_aser(pool: Pool, k: int, view: ModelView, rng: Generator) -> Pool:
    """ASER on freshly drawn, class-balanced candidates, with as many evaluation points as candidates in each class."""
    if pool.items.is_filling:
        return pool[:k]
    even = class_balanced(pool.everything(), len(pool), view, rng)[rng.permutation(len(pool))]
    worth = scores.adversarial_shapley(even, view, rng, per_class=max(map(len, even.by_class())))
    return even[least_first(-worth)[:k]]


def grasp(pool: Pool, k: int, view: ModelView, rng: Generator) -> Pool:
    """Class by class, the most typical items first. Each draw makes an item less likely to return."""
    classes, distances = pool.by_class(), pool.scores
    unmeasured = np.isnan(distances)
    # All distances are measured again, which resets the penalties, once a whole class or a tenth of the items lack one.
    if unmeasured.mean() > 0.1 or any(unmeasured[members].all() for members in classes):
        features = view.features(pool, final=True)
        view.refuse_non_finite()
        for members in classes:
            centre = normalize(features[members].mean(0), dim=0)
            distances[members] = (1 - normalize(features[members]) @ centre).clamp(min=0).numpy()
        unmeasured[:] = False

    def picks(members: np.ndarray) -> Iterator[int]:
        waiting = members
        distances[members] = np.nan_to_num(distances[members], nan=np.nanmax(distances[members]))
        while len(waiting):
            position = np.argmin(rng.standard_exponential(len(waiting)) * (distances[waiting] + _EPSILON))
            picked, waiting = waiting[position], np.delete(waiting, position)
            distances[picked] += distances[members].max()
            if distances[picked] > 1e200:  # They grow exponentially, and only their ratios matter.
                distances[members] *= 1e-100
            yield picked

    chosen = _in_turns(pool, k, [picks(members) for members in classes])
    # A new item used its class's largest distance for this draw only. It stays NaN, to count as unmeasured above.
    pool.set_column("score", np.where(unmeasured, np.nan, distances))
    return chosen


def _in_turns(pool: Pool, k: int, classes: list[Iterator[int]]) -> Pool:
    """One item from each class in a cycle that carries on from draw to draw. A class that runs out is skipped."""

    def cycle(waiting: list[Iterator[int]]) -> Iterator[int]:
        while waiting:
            members = waiting.pop(0)
            for position in islice(members, 1):
                waiting.append(members)
                yield position

    start = pool.items.step * k % len(classes)
    return pool[np.fromiter(islice(cycle(classes[start:] + classes[:start]), k), np.int64)]


def placebo(rule: Rule) -> Rule:
    """A control that does all of the rule's work, and then chooses at random."""

    def control(pool: Pool, k: int, view: ModelView, rng: Generator) -> Pool:
        rule(pool, k, view, rng)
        return pool[:k]

    return control


def class_matched(rule: Rule) -> Rule:
    """A control that replays the classes that the rule chose, but random stored items of them."""

    def control(pool: Pool, k: int, view: ModelView, rng: Generator) -> Pool:
        wanted, stored = rule(pool, k, view, rng).labels, pool.everything()
        labels = stored.labels
        picks = [
            rng.choice(np.flatnonzero(labels == label), count, replace=False)
            for label, count in zip(*np.unique(wanted, return_counts=True), strict=True)
        ]
        return stored[np.concatenate(picks)]

    return control
