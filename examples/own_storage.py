"""A storage rule. Try: replaybench run --set keep=examples/own_storage.py:rule"""

import numpy as np


def rule(pool, view, rng):
    """Equal room for each class, and within it the items that were trained on least, so the buffer stays fresh."""
    scores, freshness = np.empty(len(pool)), rng.random(len(pool)) - pool.uses
    for label in np.unique(pool.labels):
        members = np.flatnonzero(pool.labels == label)
        scores[members[np.argsort(-freshness[members])]] = -np.arange(len(members))
    return scores
