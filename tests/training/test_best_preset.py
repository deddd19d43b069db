"""What `--preset best` sets for each kind of image, and its optimiser in a run."""

import numpy as np
import pytest
import torch
from internals import learner_for, run_for
from streams import COLOUR, noisy_net, result_of
from torch import nn

from replaybench import ReplayBenchError, ReplayBuffer, parts
from replaybench.training.engine.capturable import why_not_captured

SMALL = {"data": COLOUR, "tasks": 2, "samples_per_task": 20, "batch": 5, "resnet_width": 2, "test_per_task": 4}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("muon", 0.02, 0.1, 29, False)),
        ({"tasks": 1}, ("muon", 0.02, 0.1, 25, True)),
        ({"scenario": "blurry"}, ("muon", 0.02, 0.1, 25, True)),
        ({"model": noisy_net}, ("sgd", 0.03, 0, 25, True)),
        ({"momentum": 0.5}, ("sgd", 0.03, 0, 25, True)),
        ({"optimizer": "adam"}, ("adam", 0.001, 0, 25, True)),
        ({"optimizer": "muon"}, ("muon", 0.02, 0.1, 29, False)),
    ],
)
def test_muon_is_for_the_built_in_resnet_and_a_lone_task_still_replays(settings, expected):
    spec = run_for(**{"data": COLOUR, "tasks": 2, "preset": "best"} | settings).spec
    assert (spec.optimizer, spec.lr, spec.weight_decay, spec.replay_batch, spec.replay_first_task) == expected


def test_only_the_digits_are_warped():
    others = np.zeros((40, 1, 16, 16), np.uint8) + np.arange(40, dtype=np.uint8)[:, None, None, None], np.arange(40) % 4
    specs = [run_for(data=data, preset="best").spec for data in ("mnist-5k", others)]
    assert [(spec.crop, spec.warp) for spec in specs] == [(1, 0.3), (2, 0)]


def test_a_run_pays_for_muons_arithmetic():
    weights = list(learner_for(**SMALL).network.model.parameters())
    optimizer = parts.Muon(weights)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    for _ in range(4):
        optimizer.step()
    with_muon, with_sgd = (result_of(**SMALL, optimizer=name)["cost"]["flops"] for name in ("muon", "sgd"))
    assert with_muon - with_sgd == 2 * optimizer.flops_of_last_step > 0  # The run has eight steps.


def test_the_compute_matched_control_replays_as_much_under_muon_as_under_sgd():
    matched = SMALL | {"select": "entropy", "control": "compute-matched", "replay_batch": 2, "candidates": 8}
    with_muon, with_sgd = (result_of(**matched, optimizer=name)["replay"]["by_age"] for name in ("muon", "sgd"))
    assert with_muon == with_sgd


def test_muon_is_refused_where_it_would_be_plain_sgd():
    with pytest.raises(ReplayBenchError, match="muon is for convolutions, and model mlp trains none"):
        result_of(optimizer="muon")


def test_the_graph_engine_does_not_repeat_one_of_muons_steps():
    plain, graph = (result_of(**SMALL, optimizer="muon", engine=engine) for engine in ("plain", "graph"))
    assert graph["cost"]["flops"] == plain["cost"]["flops"]
    assert "Muon" in why_not_captured(run_for(**SMALL, optimizer="muon", engine="graph"))


def test_mir_looks_ahead_by_a_plain_step_under_muon():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 3, 2), nn.Flatten())
    x, y = torch.randn(40, 1, 2, 2), torch.randint(3, (40,))

    def replayed(optimizer):
        buffer = ReplayBuffer(30, "mir")
        buffer.add((x[:30], y[:30]))
        return buffer.sample(5, model, incoming=(x[30:], y[30:]), optimizer=optimizer)[0]

    assert torch.equal(
        replayed(parts.Muon(model.parameters(), 0.5)), replayed(torch.optim.SGD(model.parameters(), 0.5))
    )
