import io

import numpy as np
import pytest
import torch
from streams import COLOUR, GREY, noisy_net, result_of, run_for, trained
from torch import nn

from replaybench.errors import ReplayBenchError
from replaybench.experiments.designer import Designer
from replaybench.models.classifiers import MLP
from replaybench.running.result import execute
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.flops import prices_of
from replaybench.training.network import initial_model


class Recurrent(nn.Module):
    def __init__(self, input_shape=(1, 8, 8), n_classes=6):
        super().__init__()
        self.rows, self.head = nn.LSTM(8, 5, batch_first=True), nn.utils.spectral_norm(nn.Linear(5, n_classes))

    def forward(self, x):
        return self.head(self.rows(x[:, 0])[0][:, -1])

    def train(self, mode=True):
        super().train(mode)


def test_grouped_convolutions_and_recurrent_layers_are_priced():
    grouped = nn.Sequential(nn.Conv2d(1, 16, 1), nn.Conv2d(16, 16, 3, padding=1, groups=16))
    first, depthwise = 2 * 64 * 16, 2 * 64 * 16 * 9
    pair = torch.zeros(2, 1, 8, 8)
    assert prices_of(grouped, pair) == {"forward": first + depthwise, "training": 2 * first + 3 * depthwise}
    assert prices_of(Recurrent(), pair)["forward"] == 8 * 2 * (8 + 5) * 4 * 5 + 2 * 5 * 6


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "distillation"},
        {"method": "generative"},
        {"method": "ewc"},
        {"reestimate_norm": True, "average": 0.1},
    ],
)
def test_a_model_with_computed_weights_can_be_copied(settings):
    assert result_of(model=Recurrent, samples_per_task=10, **settings)["status"] == "finished"


def test_frozen_layers_stay_frozen():
    def partly_frozen(input_shape, n_classes):
        model = MLP(input_shape, n_classes)
        model.first.requires_grad_(False)
        return model

    learner = trained(model=partly_frozen)
    assert torch.equal(learner.network.model.first.weight, initial_model(learner.run).first.weight)


def test_batch_norm_takes_a_lone_replayed_sample_but_not_a_stream_of_them():
    assert result_of(model=noisy_net, replay_batch=1)["status"] == "finished"
    with pytest.raises(ReplayBenchError, match="batch of 1"):
        result_of(model=noisy_net, batch=1)


def test_class_means_need_a_linear_layer_and_say_so_before_training():
    designer = Designer()
    run = designer.run_for(
        {"data": COLOUR, "preset": "best", "model": lambda _, n: nn.Sequential(nn.Conv2d(3, n, 8), nn.Flatten())}
    )
    with pytest.raises(ReplayBenchError, match="set predict=logits"):
        designer.check([run])


def test_the_saved_weights_and_class_means_are_the_tested_predictor():
    settings = {"model": noisy_net, "predict": "ncm", "average": 0.2, "lr": 1.0}
    output = execute(run_for(**settings), Checkpoints(), save_model=True)
    weights, stored = (torch.load(io.BytesIO(output.files[name])) for name in ("model.pt", "class-means.pt"))
    model, (x, y) = noisy_net((1, 8, 8), 6).eval(), GREY["test"]
    torch.testing.assert_close(weights, dict(trained(**settings).average.model.state_dict()))
    model.load_state_dict(weights)
    predicted = stored["classes"][(model[:-1](torch.tensor(x) / 255) @ stored["means"].T).argmax(1)]
    assert np.mean(predicted.numpy() == y) == pytest.approx(output.result["metrics"]["accuracy"])


def test_a_users_function_does_not_pass_for_the_built_in_with_its_name():
    def resnet18(shape, n_classes):
        return noisy_net(shape, n_classes)

    def random(pool, view, rng):
        return view.losses(pool)

    with pytest.raises(ReplayBenchError, match="head has no effect with model own-resnet18"):
        Designer().run_for({"data": GREY, "model": resnet18}, {"head": "cosine"})
    result = result_of(select=random, method="generative")
    assert result["spec"]["select"] == "own-random"
    assert result["cost"]["select_flops"] == result_of(select="loss", method="generative")["cost"]["select_flops"]
