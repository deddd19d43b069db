import copy

import numpy as np
import pytest
import torch
from streams import learner_for, noisy_net, result_of, trained

from replaybench import parts
from replaybench.analysis.items import Items
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.loop import train
from replaybench.training.steady import snapshot_steps


def test_snapshots_are_spread_over_the_last_two_fifths_of_a_task():
    assert snapshot_steps(100) == list(range(62, 101, 2))
    assert [snapshot_steps(steps) for steps in (1, 2, 10)] == [[1], [2], [7, 8, 9, 10]]


def test_the_steady_model_is_the_mean_of_those_weights_with_the_streams_statistics():
    learner, weights = learner_for(model=noisy_net, batch=3), []
    model = learner.network.model
    train(learner, Checkpoints(on_step=lambda *_: weights.append(copy.deepcopy(model.state_dict()))))
    mean = copy.deepcopy(model)
    mean.load_state_dict({name: sum(step[name] for step in weights[-4:]) / 4 for name in weights[0]})
    stream = learner.network.inputs.x(np.hstack([task.train for task in learner.network.tasks]))
    expected, found = parts.reestimate_norm(mean, stream).state_dict(), learner.steady.model().state_dict()
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(found["1.weight"], model[1].weight)


def test_steady_weights_are_blind_to_what_scoring_does_to_batch_norm():
    plain, placebo = trained(model=noisy_net), trained(model=noisy_net, select="placebo", scoring_norm="update")
    assert not torch.equal(plain.network.model[2].running_mean, placebo.network.model[2].running_mean)
    torch.testing.assert_close(plain.steady.model().state_dict(), placebo.steady.model().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("settings", [{"eval_every": 2}, {"method": "offline", "patience": 1}, {"predict": "ncm"}])
def test_a_results_items_add_up_to_its_metrics(settings):
    result = result_of(model=noisy_net, class_order="seeded", **settings)
    items = Items(result)
    assert "steady_accuracy" in result["metrics"]
    for metric, value in result["metrics"].items():
        assert items.task_means(items.scores(metric)).mean() == pytest.approx(value, abs=1e-3)
