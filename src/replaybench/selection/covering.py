"""Rules that spread the choice over the candidates' features. Both need only distances between candidates."""

import numpy as np
from numpy.random import Generator

from replaybench.selection.arrays import Array, as_float64, counting, least_first, library_of
from replaybench.selection.pool import Pool
from replaybench.selection.view import ModelView

_MOST_ITERATIONS = 100


def coreset(pool: Pool, k: int, view: ModelView, rng: Generator) -> Pool:
    """Max-min distance, starting from the first candidate, which is a random one."""
    distances = _squared_distances(pool, view)
    positions = counting(len(pool), distances)
    distances = library_of(distances).where(positions[:, None] == positions, -1, distances)
    return pool[_farthest_in_turn(distances, [1] * (min(k, len(pool)) - 1))]


def kmeans(pool: Pool, k: int, view: ModelView, rng: Generator) -> Pool:
    """The member nearest to the centre of each of k clusters."""
    distances, k = _squared_distances(pool, view), min(k, len(pool))
    xp, positions = library_of(distances), counting(len(pool), distances)
    to_centres, clusters = lloyd(distances, plus_plus_seeds(distances, k, rng))
    to_its_centre = xp.where(clusters[:, None] == positions[:k], to_centres, np.inf)
    # In a cluster of two, both members are equally near the centre. The tolerance keeps rounding from choosing.
    nearest = as_float64(to_its_centre <= xp.amin(to_its_centre, 0) + 1e-9 * distances.max()).argmax(0)
    # Identical candidates can leave fewer than k clusters. The first unchosen candidates then make up the number.
    return pool[least_first(xp.where(nearest[clusters] == positions, clusters, k + positions))[:k]]


def kmeans_noise(rng: Generator, n: int, k: int, width: object) -> np.ndarray:
    return rng.standard_exponential((min(k, n) - 1, n))


def plus_plus_seeds(distances: Array, k: int, rng: Generator) -> Array:
    return _farthest_in_turn(distances, kmeans_noise(rng, len(distances), k, None))


def _farthest_in_turn(distances: Array, divisors: Array) -> Array:
    """Picks the first point, and then each time the farthest from all picks so far.

    Each pick divides the distances by its row of `divisors`. Ones give max-min, and exponential noise k-means++.
    """
    xp = library_of(distances)
    # Each pick is an array of length 1. Indexing by a scalar tensor would make the CPU wait for the GPU.
    picks, nearest = [counting(1, distances)], distances[:1]
    for divisor in divisors:
        picks.append((nearest / divisor).argmax(1))
        nearest = xp.minimum(nearest, distances[picks[-1]])
    return xp.concatenate(picks)


def lloyd(distances: Array, seeds: Array) -> tuple[Array, Array]:
    """Each point's squared distance to each centre, and its cluster, at convergence."""
    xp, to_centres = library_of(distances), distances[:, seeds]
    clusters, numbers = to_centres.argmin(1), counting(len(seeds), distances)
    for _ in range(_MOST_ITERATIONS):
        members = as_float64(clusters[:, None] == numbers)
        sizes = members.sum(0)
        shares = members / (sizes + (sizes == 0))
        # The squared distance to a cluster's mean is the mean squared distance to its points, minus their variance.
        mean_distances = distances @ shares
        to_centres = xp.where(sizes > 0, mean_distances - (shares * mean_distances).sum(0) / 2, to_centres)
        previous, clusters = clusters, to_centres.argmin(1)
        # A captured graph cannot branch, so it runs every iteration. Those after convergence change nothing.
        if xp is np and (previous == clusters).all():
            break
    return to_centres, clusters


def _squared_distances(pool: Pool, view: ModelView) -> Array:
    features = view.features(pool)
    gram: Array = features @ features.T
    if pool.is_on_device:
        view.watch(gram)
    elif not np.isfinite((gram := gram.numpy()).diagonal()).all():
        view.refuse_non_finite()
    norms = gram.diagonal()
    return (norms[:, None] + norms - 2 * gram).clip(min=0)
