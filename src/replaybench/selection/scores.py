"""Scores: one number per item, and larger always means harder."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from replaybench.errors import Blame, ReplayBenchError
from replaybench.selection.access import OTHER_OBJECTIVES
from replaybench.selection.arrays import Array
from replaybench.selection.pool import Pool
from replaybench.selection.view import ModelView, dropout_noise
from replaybench.targets import CLASSIFICATION

Score = Callable[[Pool, ModelView, Generator], Any]


def entropy(pool: Pool, view: ModelView, rng: Generator) -> Tensor:
    return _entropy(_probabilities(view.logits(pool), pool, view))


def confidence(pool: Pool, view: ModelView, rng: Generator) -> Tensor:
    return -_probabilities(view.logits(pool), pool, view).amax(-1)


def margin(pool: Pool, view: ModelView, rng: Generator) -> Tensor:
    probabilities = _probabilities(view.logits(pool), pool, view)
    return probabilities.amin(-1) - probabilities.amax(-1)


def top_two_margin(pool: Pool, view: ModelView, rng: Generator) -> Tensor:
    best, second = _probabilities(view.logits(pool), pool, view).topk(2).values.unbind(-1)
    return second - best


def bald(pool: Pool, view: ModelView, rng: Generator) -> Tensor:
    probabilities = _probabilities(view.dropout_logits(pool, rng), pool, view)
    return _entropy(probabilities.mean(1)) - _entropy(probabilities).mean(1)


def bald_noise(rng: Generator, n: int, k: int, width: Callable[[], int]) -> np.ndarray:
    return dropout_noise(rng, width())


def interference(pool: Pool, view: ModelView, rng: Generator) -> Tensor:
    # The look-ahead goes first so that both passes start from the same normalisation statistics.
    return view.lookahead().losses(pool) - view.losses(pool)


def rise_over_least(pool: Pool, view: ModelView, rng: Generator) -> np.ndarray:
    """As `interference`, but measured from the item's least loss as a candidate, which is cached as its score."""
    ahead = view.lookahead().losses(pool).numpy()
    pool.set_column("score", np.fmin(pool.scores, view.losses(pool).numpy()))
    return ahead - pool.scores


def loss(pool: Pool, view: ModelView, rng: Generator) -> Tensor:
    return view.losses(pool)


def logit_distance(pool: Pool, view: ModelView, rng: Generator) -> Tensor:
    logits = view.logits(pool)
    return -logits.gather(1, CLASSIFICATION.beside(logits, pool.targets)[:, None])[:, 0].abs()


def true_confidence(pool: Pool, view: ModelView, rng: Generator) -> Tensor:
    logits = view.logits(pool)
    return -(-CLASSIFICATION.losses(logits, CLASSIFICATION.beside(logits, pool.targets))).exp()


def true_margin(pool: Pool, view: ModelView, rng: Generator) -> Tensor:
    logits = view.logits(pool)
    true = CLASSIFICATION.beside(logits, pool.targets)[:, None]
    return logits.scatter(1, true, -torch.inf).amax(1) - logits.gather(1, true)[:, 0]


def time_since_use(pool: Pool, view: ModelView, rng: Generator) -> np.ndarray:
    return pool.items.step - pool.last_used


def fewest_uses(pool: Pool, view: ModelView, rng: Generator) -> np.ndarray:
    return -pool.uses


def adversarial_shapley(pool: Pool, view: ModelView, rng: Generator, per_class: int = 2) -> np.ndarray:
    """ASER's score: how much an item helps to classify stored items, minus how much it helps with the new batch."""
    incoming, stored = view.incoming, pool.everything()
    # A candidate among the evaluation points would be its own nearest neighbour.
    others = stored[~np.isin(stored.slots, pool.slots)]
    others = others if len(others) else pool
    old = others[np.concatenate([rng.permutation(members)[:per_class] for members in others.by_class()])]
    features = view.features(pool, final=True)

    def mean_worth(points: Pool) -> np.ndarray:
        distances = torch.cdist(view.features(points, final=True), features).numpy()
        view.refuse_non_finite()
        return knn_shapley(distances, points.labels[:, None] == pool.labels).mean(0)

    return mean_worth(old) - mean_worth(incoming)


def knn_shapley(distances: np.ndarray, same_label: np.ndarray, neighbours: int = 3) -> np.ndarray:
    """Each candidate's (column's) Shapley value for classifying each point (row) by its nearest neighbours."""
    order = np.argsort(distances, axis=1, kind="stable")
    agrees = np.take_along_axis(same_label, order, 1).astype(np.float64)
    rank = np.arange(1, agrees.shape[1])
    steps = (agrees[:, :-1] - agrees[:, 1:]) * np.minimum(neighbours, rank) / (neighbours * rank)
    steps = np.hstack([steps, agrees[:, -1:] / agrees.shape[1]])
    values = np.empty_like(steps)
    np.put_along_axis(values, order, steps[:, ::-1].cumsum(1)[:, ::-1], 1)
    return values


def evaluate(score: Score, pool: Pool, view: ModelView, rng: Generator) -> Array:
    """The score as checked float64 values."""
    name = getattr(score, "__name__", type(score).__name__)
    with Blame(name):
        result = score(pool, view, rng)
    if pool.is_on_device:
        view.watch(result)
        return result
    values = checked_scores(result, len(pool), f"{name} must return")
    if not np.isfinite(values).all():
        view.refuse_non_finite()
        raise ReplayBenchError(f"{name} returned NaN or infinity")
    return values


def checked_scores(result: Any, n: int, demand: str) -> np.ndarray:
    try:
        values = np.asarray(result.detach().cpu().double() if isinstance(result, Tensor) else result, np.float64)
    except (TypeError, ValueError) as error:
        raise ReplayBenchError(f"{demand} numbers, not {type(result).__name__}") from error
    if values.shape != (n,):
        raise ReplayBenchError(f"{demand} one number per item, shape ({n},), not {values.shape}")
    return values


def _probabilities(logits: Tensor, pool: Pool, view: ModelView) -> Tensor:
    if logits.shape[-1] < 2:
        raise ReplayBenchError(
            "this strategy needs a logit for each class, but the model gives only one; "
            f"add a column of zeros with ReplayBuffer(forward=lambda model, samples: ...), {OTHER_OBJECTIVES}"
        )
    view.refuse_other_targets(pool, logits.shape[-1])
    return logits.softmax(-1)


def _entropy(probabilities: Tensor) -> Tensor:
    # torch.xlogy would be simpler, but is not vectorised.
    return -(probabilities * probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()).sum(-1)
