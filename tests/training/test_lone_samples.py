"""One sample gives batch norm one value a channel after a linear layer, or on a feature map of 1x1."""

import copy

import pytest
import torch
from streams import COLOUR, noisy_net, result_of, saved
from torch import nn

from replaybench import Loss, Method, ReplayBenchError

ONE_AT_A_TIME = {"batch": 1, "passes": "joint"}


def one_pixel(input_shape, n_classes, **options):
    return nn.Sequential(nn.Conv2d(1, 4, 8), nn.BatchNorm2d(4, **options), nn.Flatten(), nn.Linear(4, n_classes))


class ExtraPass(Loss):
    def old(self, step, batch):
        return self.target.loss(self.model(batch.x[:1]), batch.y[:1])


@pytest.mark.parametrize(
    "settings",
    [
        {"replay_batch": 1},
        {"batch": 2},
        {"base_epochs": 1, "base_batch": 1},
        {"loss": ExtraPass},
        {"method": "agem", "replay_batch": 1},
        {"method": "gdumb", "memory": 1, "epochs": 1},
        {"method": "generative", "replay_batch": 1},
        {"select": "mir", "fast_paths": False, **ONE_AT_A_TIME},
        {"select": "mir", "samples_per_task": 1, "loss_scale": "mean"},
        {"samples_per_task": 1, "reestimate_norm": True},
        {"samples_per_task": 1, "tasks": 1},
        *({"select": "bald", "scoring_norm": norm, "candidates": 1, "replay_batch": 1} for norm in ("batch", "update")),
        {"select": "loss", "keep": "gss", "scoring_norm": "update", **ONE_AT_A_TIME},
    ],
    ids=str,
)
@pytest.mark.parametrize("model", [noisy_net, one_pixel])
def test_a_lone_sample_trains(model, settings):
    assert result_of(model=model, **{"samples_per_task": 3, "tasks": 2} | settings)["status"] == "finished"


def test_resnet_on_small_images_has_such_layers():
    weights = saved(data=COLOUR, samples_per_task=1, tasks=2, select="mir", loss_scale="mean").weights
    assert weights["stem.norm.num_batches_tracked"] > 0 == weights["layer4.1.second.norm.num_batches_tracked"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"batch": 1}, "cannot train on a batch of 1"),
        ({"memory": 1, "replay_batch": 1, "reestimate_norm": True}, "reestimate_norm needs a memory of 2"),
        ({"model": lambda *sizes: one_pixel(*sizes, track_running_stats=False)}, "set track_running_stats=True"),
    ],
)
def test_what_could_never_have_statistics_is_refused(settings, cause):
    with pytest.raises(ReplayBenchError, match=cause):
        result_of(**{"model": one_pixel} | settings)


def test_a_copy_uses_its_own_stored_statistics_and_only_for_a_lone_sample():
    class Copying(Method):
        def end_task(self, task):
            x, twin = next(task.batches(2)).x, copy.deepcopy(self.model).eval()
            before = int(twin[1].num_batches_tracked)
            twin[1].running_mean += 1
            stored = twin(x)
            torch.testing.assert_close(twin.train()(x[:1]), stored[:1])
            assert not torch.allclose(twin(x), stored)
            assert (twin[1].num_batches_tracked, self.model[1].num_batches_tracked) == (before + 1, before)

    assert result_of(model=one_pixel, method=Copying, tasks=2)["status"] == "finished"
