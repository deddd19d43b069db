import numpy as np
import pytest
import torch
from streams import REGRESSION, result_of, saved

import replaybench
from replaybench import ReplayBenchError

X, _, SITE = REGRESSION
BY_TARGET = {"regression": REGRESSION, "multi-label": (X, (X[:, :3] * (SITE[:, None] - 0.9) > 0).astype(int), SITE)}


@pytest.mark.parametrize("target", BY_TARGET)
def test_replay_lowers_the_held_out_loss_of_earlier_tasks(target):
    common = {"data": BY_TARGET[target], "target": target, "lr": 0.003, "optimizer": "adam", "updates": 5}
    plain, replayed = result_of(method="finetune", **common), result_of(select="max-loss", **common)
    assert replayed["metrics"]["old_loss"] < 0.7 * plain["metrics"]["old_loss"]


def test_compare_has_strategies_of_its_own_for_losses():
    records = replaybench.compare(data=REGRESSION, target="regression", lr=0.01, seeds=1, jobs=1)
    assert {record["select"] for record in records} == {"random", "loss", "loss:easy", "mir"}


def test_regression_is_measured_in_units_of_the_training_variance():
    y, is_training = REGRESSION[1], np.arange(240) < 180
    masks = {"train": is_training, "test": ~is_training}
    data = {part: (X[mask], y[mask], SITE[mask]) for part, mask in masks.items()}
    run = saved(data=data, target="regression", standardize=False, model=lambda shape, n: torch.nn.Linear(4, n))
    first, tested = y[is_training & (SITE == 0)], ~is_training & (SITE == 0)
    outputs = X[tested] @ run.weights["weight"][0].numpy() + run.weights["bias"].item()
    error = np.square(outputs * first.std() + first.mean() - y[tested]).mean() / y[is_training].var()
    assert run.result["loss_matrix"][-1][0] == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{"select": name} for name in ("entropy", "bald", "min-margin", "placebo")]
    + [{"method": name} for name in ("ewc", "distillation", "ncm", "gdumb")]
    + [{"loss": "er-ace"}, {"predict": "ncm"}, {"scenario": "class"}],
    ids=str,
)
def test_what_needs_classes_is_refused(settings):
    with pytest.raises(ReplayBenchError, match="needs class"):
        result_of(data=REGRESSION, target="regression", **settings)
