"""Rules that spread the choice over the candidates' features. Both need only distances between candidates."""

import numpy as np
from numpy.random import Generator

from replaybench.selection.pool import Pool
from replaybench.selection.view import ModelView

_MOST_ITERATIONS = 100


def coreset(pool: Pool, k: int, view: ModelView, rng: Generator) -> Pool:
    """Max-min distance, starting from the first candidate, which is a random one."""
    distances = _squared_distances(pool, view)
    np.fill_diagonal(distances, -1)
    chosen, nearest = [0], distances[0]
    while len(chosen) < min(k, len(pool)):
        chosen.append(int(nearest.argmax()))
        nearest = np.minimum(nearest, distances[chosen[-1]])
    return pool[chosen]


def kmeans(pool: Pool, k: int, view: ModelView, rng: Generator) -> Pool:
    """The member nearest to the centre of each of k clusters."""
    distances = _squared_distances(pool, view)
    to_centres, clusters = lloyd(distances, plus_plus_seeds(distances, min(k, len(pool)), rng))
    present = np.unique(clusters)
    own = np.where(clusters[:, None] == present, to_centres[:, present], np.inf)
    # Both members of a pair are equally near, and rounding must not choose between them.
    chosen = (own <= own.min(0) + 1e-9 * distances.max()).argmax(0)
    # Identical candidates can leave fewer than k clusters.
    return pool[list(dict.fromkeys([*chosen.tolist(), *range(len(pool))]))[:k]]


def kmeans_noise(rng: Generator, n: int, k: int, width: object) -> np.ndarray:
    return rng.standard_exponential((min(k, n) - 1, n))


def plus_plus_seeds(distances: np.ndarray, k: int, rng: Generator) -> list[int]:
    clocks = rng.standard_exponential((k - 1, len(distances)))
    seeds, nearest = [0], distances[0]
    for clock in clocks:
        seeds.append(int((nearest / clock).argmax()))
        nearest = np.minimum(nearest, distances[seeds[-1]])
    return seeds


def lloyd(distances: np.ndarray, seeds: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each point's squared distance to each centre, and its cluster, at convergence."""
    to_centres = distances[:, seeds]
    clusters, numbers = to_centres.argmin(1), np.arange(len(seeds))
    for _ in range(_MOST_ITERATIONS):
        members = clusters[:, None] == numbers
        sizes = members.sum(0)
        shares = members / np.maximum(sizes, 1)
        # Distance to a mean is the mean distance to its points, less their own spread.
        mean_distances = distances @ shares
        to_centres = np.where(sizes, mean_distances - (shares * mean_distances).sum(0) / 2, to_centres)
        previous, clusters = clusters, to_centres.argmin(1)
        if (previous == clusters).all():
            break
    return to_centres, clusters


def _squared_distances(pool: Pool, view: ModelView) -> np.ndarray:
    features = view.features(pool)
    gram = (features @ features.T).numpy()
    norms = gram.diagonal()
    if not np.isfinite(norms).all():
        view.refuse_non_finite()
    return np.maximum(norms[:, None] + norms - 2 * gram, 0)
