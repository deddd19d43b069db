import math

import numpy as np
import pytest
import torch
from streams import REGRESSION, result_of, run_for, trained

import replaybench
from replaybench import ReplayBenchError
from replaybench.targets import TARGETS

X, _, SITE = REGRESSION
BY_TARGET = {"regression": REGRESSION, "multi-label": (X, (X[:, :3] * (SITE[:, None] - 0.9) > 0).astype(int), SITE)}


def test_worked_losses():
    logits = torch.tensor([[0.0, math.log(3)]])
    assert TARGETS["regression"].losses(torch.tensor([[1.0, 4.0]]), torch.tensor([[0.0, 1.0]])).tolist() == [5]
    assert TARGETS["multi-label"].loss(logits, torch.tensor([[1.0, 0.0]])) == pytest.approx(math.log(2 * 4) / 2)
    # The first position predicts the second token, and the last predicts nothing.
    sequence = torch.stack([logits[0], -logits[0], 99 * logits[0]])[None]
    assert TARGETS["next-token"].loss(sequence, torch.tensor([[0, 1, 1]])) == pytest.approx(math.log(4 / 3 * 4) / 2)


@pytest.mark.parametrize("target", BY_TARGET)
def test_replay_lowers_the_held_out_loss_of_earlier_tasks(target):
    common = {"data": BY_TARGET[target], "target": target, "lr": 0.003, "optimizer": "adam", "updates": 5}
    plain, replayed = result_of(method="finetune", **common), result_of(select="max-loss", **common)
    assert replayed["metrics"]["old_loss"] < 0.7 * plain["metrics"]["old_loss"]


def test_compare_has_strategies_of_its_own_for_losses():
    records = replaybench.compare(data=REGRESSION, target="regression", lr=0.01, seeds=1, jobs=1)
    assert {record["select"] for record in records} == {"random", "loss", "loss:easy", "mir"}


def test_regression_is_measured_in_units_of_the_training_variance():
    learner = trained(data=REGRESSION, target="regression", lr=0.01)
    network, rows = learner.network, learner.network.tasks[0].test
    first, known = (network.dataset.targets[part] for part in (network.tasks[0].train, network.dataset.part == 0))
    predicted = network.model(network.inputs.x(rows)).detach().numpy() * first.std() + first.mean()
    error = np.square(predicted - network.dataset.targets[rows]).mean() / known.var()
    assert learner.progress.matrix[-1][0] == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{"select": name} for name in ("entropy", "bald", "min-margin", "placebo")]
    + [{"method": name} for name in ("ewc", "distillation", "ncm", "gdumb")]
    + [{"loss": "er-ace"}, {"predict": "ncm"}, {"scenario": "class"}],
    ids=str,
)
def test_what_needs_classes_is_refused(settings):
    with pytest.raises(ReplayBenchError, match="needs class"):
        run_for(data=REGRESSION, target="regression", **settings)
