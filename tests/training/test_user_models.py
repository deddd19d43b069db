import numpy as np
import pytest
import torch
from streams import COLOUR, GREY, noisy_net, result_of, saved
from torch import nn

from replaybench import ReplayBenchError


class Recurrent(nn.Module):
    def __init__(self, input_shape=(1, 8, 8), n_classes=6):
        super().__init__()
        self.rows, self.head = nn.LSTM(8, 5, batch_first=True), nn.utils.spectral_norm(nn.Linear(5, n_classes))

    def forward(self, x):
        return self.head(self.rows(x[:, 0])[0][:, -1])

    def train(self, mode=True):
        super().train(mode)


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
        model = noisy_net(input_shape, n_classes)
        model[1].requires_grad_(False)
        return model

    start, end = (saved(model=partly_frozen, lr=lr).weights for lr in (1e-30, 0.1))
    assert torch.equal(start["1.weight"], end["1.weight"]) and not torch.equal(start["5.weight"], end["5.weight"])


def test_batch_norm_takes_a_lone_replayed_sample_but_not_a_stream_of_them():
    assert result_of(model=noisy_net, replay_batch=1)["status"] == "finished"
    with pytest.raises(ReplayBenchError, match="batch of 1"):
        result_of(model=noisy_net, batch=1)


def test_class_means_need_a_linear_layer_and_say_so_before_training(tmp_path):
    def convolutional(input_shape, n_classes):
        return nn.Sequential(nn.Conv2d(3, n_classes, 8), nn.Flatten())

    with pytest.raises(ReplayBenchError, match="set predict=logits"):
        result_of(data=COLOUR, preset="best", model=convolutional, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_saved_weights_and_class_means_are_the_tested_predictor(tmp_path):
    settings = {"model": noisy_net, "predict": "ncm", "average": 0.2, "lr": 1.0}
    result = result_of(**settings, out=tmp_path, save_model=True)
    weights, stored = (torch.load(tmp_path / result["files"][name]) for name in ("model.pt", "class-means.pt"))
    model, (x, y) = noisy_net((1, 8, 8), 6).eval(), GREY["test"]
    assert not torch.allclose(weights["1.weight"], saved(**settings | {"average": 0}).weights["1.weight"])
    model.load_state_dict(weights)
    predicted = stored["classes"][(model[:-1](torch.tensor(x) / 255) @ stored["means"].T).argmax(1)]
    assert np.mean(predicted.numpy() == y) == pytest.approx(result["metrics"]["accuracy"])


def test_a_users_function_does_not_pass_for_the_built_in_with_its_name():
    def resnet18(shape, n_classes):
        return noisy_net(shape, n_classes)

    def random(pool, view, rng):
        return view.losses(pool)

    with pytest.raises(ReplayBenchError, match="head has no effect with model own-resnet18"):
        result_of(model=resnet18, head="cosine")
    result = result_of(select=random, method="generative")
    assert result["spec"]["select"] == "own-random"
    assert result["cost"]["select_flops"] == result_of(select="loss", method="generative")["cost"]["select_flops"]
