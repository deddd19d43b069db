"""The compute-matched control: random replay that spends a strategy's FLOPs on a larger replay batch."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from replaybench.errors import ReplayBenchError
from replaybench.models.building import Build
from replaybench.selection.isolation import isolated
from replaybench.selection.layers import through_head
from replaybench.training.learner import Learner
from replaybench.training.network import Network
from replaybench.training.setup import Setup


def compute_matched(setup: Setup) -> tuple[Setup, float]:
    """The control's setup, and the FLOPs that the strategy spends on selection."""
    spec = setup.spec
    selection_flops, flops_per_slot = _rehearse(setup)
    replay_batch = spec.replay_batch + (round(selection_flops / flops_per_slot) if flops_per_slot else 0)
    changes = {
        "control": None,
        "select": "random:balanced" if setup.strategy.balanced else "random",
        "replay_batch": replay_batch,
        "candidates": spec.candidates if spec.candidates == "all" else max(spec.candidates, replay_batch),
    }
    return Setup(spec.model_copy(update=changes), setup.dataset, None, setup.build), selection_flops


def _rehearse(setup: Setup) -> tuple[float, float]:
    """A whole run's FLOPs for selection, and for one more item in every replay batch.

    How many samples a strategy scores does not depend on the weights, so a tiny network at the real one's prices tells.
    """
    real = Network(setup)
    # What a storage policy costs, the control pays too.
    changes: dict[str, Any] = {"control": None, "average": 0.0, "keep": "reservoir", "lr": 1e-9, "base_lr": 1e-9}
    learner = Learner(Setup(setup.spec.model_copy(update=changes), setup.dataset, setup.score, _stand_in_for(real)))
    learner.network.treats_samples_alike = real.treats_samples_alike  # If so, cached scores cost nothing.
    cost, progress = learner.network.cost, learner.progress
    cost.prices |= real.cost.prices
    for progress.task in range(len(setup.tasks)):
        lesson = learner.begin_task()
        for rows in () if lesson.is_base else lesson.batches(setup, 0):
            learner.step(lesson, rows)
        learner.end_task(lesson)
    per_item = cost.prices["training"] * (2 if setup.spec.loss == "scr" else 1)
    if setup.method.source == "generator":
        per_item += cost.prices["decode"] + cost.prices["forward"] + cost.prices["vae"]
    assert learner.source.usage is not None
    return cost.totals["select_flops"], per_item * learner.source.usage.by_class.sum() / setup.spec.replay_batch


def _stand_in_for(real: Network) -> Build:
    """Alike in what decides which passes a strategy makes: an embedding, and whether anything follows the head."""
    model, ends_with_head = real.model, False
    with isolated(model), torch.no_grad(), suppress(ReplayBenchError):  # It may have no linear layer.
        x = real.inputs.x(real.setup.tasks[0].train[:2])
        ends_with_head = through_head(model, partial(model, x), remedy="").head_gives_logits
    return partial(_EmbeddingStandIn if hasattr(model, "replay_features") else _StandIn, ends_with_head)


class _StandIn(nn.Module):
    def __init__(self, ends_with_head: bool, input_shape: tuple[int, ...], n_classes: int) -> None:
        super().__init__()
        self.after_head = nn.Identity() if ends_with_head else nn.LogSoftmax(1)
        self.stride = math.ceil(math.prod(input_shape) / 16)
        self.head = nn.Linear(len(range(0, math.prod(input_shape), self.stride)), n_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.after_head(self.head(torch.flatten(x, 1)[:, :: self.stride]))


class _EmbeddingStandIn(_StandIn):
    replay_features = _StandIn.forward
