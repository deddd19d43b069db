"""Training a model, opening it again, and comparing its predictions with what its run reported."""

import numpy as np
import pytest
from streams import result_of

from replaybench import load_model


def trained(out, opening=None, **settings):
    result = result_of(out=out, save_model=True, **settings)
    return result, load_model(out, result, **opening or {})


def assert_as_reported(result, predicted, labels):
    """Each task's accuracy is the reported one."""
    labels = np.array(list(map(str, labels)))
    right = predicted == labels
    by_task = [right[np.isin(labels, task["classes"])].mean() for task in result["tasks"]]
    assert by_task == pytest.approx(result["accuracy_matrix"][-1])
    assert len(set(predicted)) > 1, "a model that gives one class would pass with any inputs"


def images(count, seed, channels=3, noise=150):
    """Four classes, noisy enough that a change in their preparation changes some predictions."""
    y = np.arange(count) % 4
    patterns = np.random.default_rng(0).integers(0, 256 - noise, (4, 10, 12, channels))
    return (patterns[y] + np.random.default_rng(seed).integers(0, noise, (count, 10, 12, channels))).astype("u1"), y
