"""The compute-matched control: random replay that spends a strategy's FLOPs on a larger replay batch."""

import math
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from replaybench.errors import ReplayBenchError
from replaybench.models.building import Build
from replaybench.selection.isolation import isolated
from replaybench.selection.layers import through_head
from replaybench.training.learner import Learner
from replaybench.training.network import Network
from replaybench.training.rehearsal import in_mid_stream
from replaybench.training.run import Run
from replaybench.training.step import step


def compute_matched(run: Run) -> tuple[Run, float]:
    """The control's run, and the FLOPs that the strategy spends on selection."""
    spec = run.spec
    control = run.changed(control=None, select="random:balanced" if run.parts.strategy.balanced else "random")
    selection_flops, replayed = _rehearse(run)
    flops_per_slot = _flops_per_replayed_item(control) * replayed / spec.replay_batch
    replay_batch = spec.replay_batch + (round(selection_flops / flops_per_slot) if flops_per_slot else 0)
    candidates = spec.candidates if spec.candidates == "all" else max(spec.candidates, replay_batch)
    return control.changed(replay_batch=replay_batch, candidates=candidates), selection_flops


def _harmless(run: Run) -> Run:
    """A run that cannot diverge, without the storage policy and the generator's budget, which the control has too."""
    steps = "stream" if run.spec.generator_steps == "stream" else 1
    if run.spec.optimizer == "muon":  # It costs the control as much, and a stand-in has no kernels for it.
        run = run.changed(optimizer="sgd")
    return run.changed(control=None, average=0.0, keep="reservoir", lr=1e-9, base_lr=1e-9, generator_steps=steps)


def _rehearse(run: Run) -> tuple[float, int]:
    """A whole run's FLOPs for selection, and the number of items that it replays.

    How many samples a strategy scores does not depend on the weights, so a tiny network stands in, at the real one's
    prices. A user's loss or method may depend on the real network, and gets that.
    """
    real = Network(run)
    learner = Learner(_harmless(run), None if run.has_users_update else _stand_in_for(real))
    learner.network.treats_samples_alike = real.treats_samples_alike  # It makes cached scores free.
    cost, progress = learner.network.cost, learner.progress
    cost.prices |= real.cost.prices
    for progress.task in range(len(real.tasks)):
        schedule = learner.begin_task()
        for progress.epoch in range(0 if schedule.is_base else schedule.epochs):
            for rows in schedule.batches(real, progress.epoch):
                step(learner, schedule, rows)
        progress.epoch = 0
        learner.end_task(schedule)
    assert learner.source.usage is not None
    return cost.totals["select_flops"], int(learner.source.usage.by_class.sum())


def _flops_per_replayed_item(run: Run) -> float:
    """Measured, since only the parts know how often they pass an item through which networks."""

    def flops_of_a_step(replay_batch: int) -> float:
        one_update = {"select": "random", "updates": 1, "memory": "unbounded", "candidates": replay_batch}
        learner, schedule = in_mid_stream(_harmless(run).changed(replay_batch=replay_batch, **one_update))
        before = learner.network.cost.totals["flops"]
        step(learner, schedule, schedule.usual_rows)
        return learner.network.cost.totals["flops"] - before

    return (flops_of_a_step(2) - flops_of_a_step(1)) / run.parts.loss.draws


def _stand_in_for(real: Network) -> Build:
    """Like the real one, it may have `replay_features` or a layer after its head. These decide a strategy's passes."""
    if real.target.is_sequence:
        return lambda shape, n_classes: _TokenStandIn(vocabulary=int(real.dataset.x.max()) + 1)
    model, ends_with_head = real.model, False
    with isolated(model), torch.no_grad(), suppress(ReplayBenchError):  # It may have no linear layer.
        x = real.inputs.x(real.tasks[0].train[:2])
        ends_with_head = through_head(model, partial(model, x), remedy="").head_gives_logits
    return partial(_EmbeddingStandIn if hasattr(model, "replay_features") else _StandIn, ends_with_head)


class _StandIn(nn.Module):
    def __init__(self, ends_with_head: bool, input_shape: tuple[int, ...], n_classes: int) -> None:
        super().__init__()
        self.after_head = nn.Identity() if ends_with_head else nn.LogSoftmax(1)
        self.stride = math.ceil(math.prod(input_shape) / 16)
        self.head = nn.Linear(len(range(0, math.prod(input_shape), self.stride)), n_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.after_head(self.head(torch.flatten(x, 1)[:, :: self.stride].float()))


class _EmbeddingStandIn(_StandIn):
    replay_features = _StandIn.forward


class _TokenStandIn(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, 1), nn.Linear(1, vocabulary)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.embedding(x))
