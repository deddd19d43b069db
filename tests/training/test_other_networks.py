"""Networks that a user's part runs by itself count towards the run's FLOPs."""

import numpy as np
import pytest
import torch
from torch import nn

import replaybench

Y = np.arange(80) % 4
X = np.random.default_rng(0).normal(size=(80, 4)) + 3 * np.eye(4)[Y]
SETTINGS = {"data": {"train": (X, Y), "test": (X[:8] + 1, Y[:8])}, "candidates": 20}
TEACHER = nn.Sequential(nn.Linear(4, 50), nn.ReLU(), nn.Linear(50, 1))
PRICE = 2 * (4 * 50 + 50)  # Of one sample.
STEPS, DRAWS = 8, 4


def extra(**settings):
    """FLOPs beyond random replay's: in all, and for selection."""
    plain, found = (replaybench.run(**SETTINGS, **more)["cost"] for more in ({}, settings))
    return found["flops"] - plain["flops"], found["select_flops"]


def by_teacher(pool, view, rng):
    return TEACHER(input=pool.samples[0])[:, 0].detach()


def test_a_scores_network_counts_as_selection_beside_the_models_passes():
    assert extra(select=by_teacher) == (DRAWS * 20 * PRICE,) * 2
    both = extra(select=lambda pool, view, rng: by_teacher(pool, view, rng) + view.features(pool).sum(1))
    alone = extra(select=lambda pool, view, rng: view.features(pool).sum(1))
    assert both[1] - alone[1] == DRAWS * 20 * PRICE and alone[1] > 0


def test_a_storage_rules_network_counts():
    assert extra(keep=by_teacher, memory=500)[1] == sum(range(10, 81, 10)) * PRICE


def test_the_compute_matched_control_spends_it():
    result = replaybench.run(**SETTINGS, select=by_teacher, control="compute-matched")
    assert result["matched"]["select_flops"] == DRAWS * 20 * PRICE


@pytest.mark.parametrize("learns", [False, True])
def test_a_losss_network_counts_with_its_backward_pass(learns):
    class Taught(replaybench.Loss):
        def new(self, step, batch):
            with torch.set_grad_enabled(learns):
                more = TEACHER(batch.x).sum() * 0
            return super().new(step, batch) + more

    assert extra(loss=Taught) == (STEPS * 10 * PRICE * (3 if learns else 1), 0)


def test_a_single_layer_of_the_model_counts_once():
    class Probing(replaybench.Loss):
        needs_features = True

        def new(self, step, batch):
            with torch.no_grad():
                self.model.head(batch.features)
            return super().new(step, batch)

    assert extra(loss=Probing) == (STEPS * 10 * 2 * 400 * 4, 0)
