"""Objectives: `backward` makes a step's draws and passes, and `update` moves the weights."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from replaybench.parts import restricted_cross_entropy
from replaybench.selection.lookahead import Stepped, stepped_by_own_gradients
from replaybench.training.inputs import Batch
from replaybench.training.network import Network
from replaybench.training.sources import Source


class Step:
    """The batches of one update, augmented."""

    def __init__(self, task: int, batch: Batch, source: Source, rng: np.random.Generator | None) -> None:
        self.task, self._source, self._rng = task, source, rng
        self.new = source.network.inputs.augmented(batch, rng)
        self.old: list[Batch] = []

    def draw(self, draws: int, stepped: Stepped | None = None) -> list[Batch]:
        """Replay batches; none while there is nothing to replay."""
        for _ in range(draws):
            if (drawn := self._source.draw(self.task, self.new, stepped)) is not None:
                self.old.append(self._source.network.inputs.augmented(drawn, self._rng))
        return self.old


class Objective:
    """Cross-entropy on the new batch and on a replay batch."""

    draws = 1
    has_plain_new_loss = True

    def __init__(self, network: Network) -> None:
        self.network, self.spec = network, network.spec
        lookahead = "incoming" in network.setup.strategy.needs and "logits" in network.setup.strategy.needs
        self.lends_gradient = (
            lookahead and self.has_plain_new_loss and self.spec.loss_scale == "sum" and self.spec.fast_paths
        )
        self.one_pass = self.spec.passes == "joint" or (network.treats_samples_alike and not self.lends_gradient)

    def backward(self, step: Step) -> Tensor:
        network, new = self.network, step.new
        if self.one_pass:
            old = step.draw(self.draws)
            network.forward(new, *old)
            new_loss = self.new_loss(new)
        else:
            network.forward(new)
            new_loss = self.new_loss(new)
            stepped = None
            if self.lends_gradient:
                new_loss.backward()
                new_loss, stepped = new_loss.detach(), partial(stepped_by_own_gradients, network.optimizer)
            old = step.draw(self.draws, stepped)
            for batch in old:
                network.forward(batch)
        loss = self._combined(new_loss, self.old_loss(*old), len(new), len(old[0]), step.task) if old else new_loss
        if loss.requires_grad:
            loss.backward()
        return loss.detach()

    def update(self) -> None:
        optimizer = self.network.optimizer
        optimizer.step()
        optimizer.zero_grad()

    def new_loss(self, new: Batch) -> Tensor:
        return functional.cross_entropy(new.logits, new.y)

    def old_loss(self, *old: Batch) -> Tensor:
        (batch,) = old
        return functional.cross_entropy(batch.logits, batch.y if batch.targets is None else batch.targets.softmax(1))

    def observe(self, rows: np.ndarray) -> None:
        """Called with each new batch before its updates."""

    def end_task(self, rows: np.ndarray) -> None:
        """Called after each task but the last, with its training rows."""

    def state(self) -> dict[str, Any]:
        return {}

    def load(self, state: dict[str, Any]) -> None:
        pass

    def _combined(self, new_loss: Tensor, old_loss: Tensor, n_new: int, n_old: int, task: int) -> Tensor:
        if self.spec.loss_scale == "sum":
            return new_loss + old_loss
        return old_loss.lerp(new_loss, new_share(self.spec.loss_scale, n_new, n_old, task))


def new_share(loss_scale: str, n_new: int, n_old: int, task: int) -> float:
    return {"sum": 0.5, "mean": n_new / (n_new + n_old), "tasks": 1 / max(2, task + 1)}[loss_scale]


class Asymmetric(Objective):
    """ER-ACE: new samples compete only with each other, so they do not push old classes down."""

    has_plain_new_loss = False

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.seen: set[int] = set()

    def observe(self, rows: np.ndarray) -> None:
        self.seen.update(self.network.inputs.labels(rows).tolist())

    end_task = observe  # Base initialisation does not pass through `observe`.

    def new_loss(self, new: Batch) -> Tensor:
        return restricted_cross_entropy(new.logits, new.y, new.y)

    def old_loss(self, *old: Batch) -> Tensor:
        seen = self.network.inputs.on_device(np.fromiter(self.seen, np.int64))
        return restricted_cross_entropy(old[0].logits, old[0].y, seen)

    def state(self) -> dict[str, Any]:
        return {"seen": sorted(self.seen)}

    def load(self, state: dict[str, Any]) -> None:
        self.seen = set(state["seen"])


class DarkExperience(Objective):
    """DER++: one draw is held to its stored logits, and another to its labels."""

    draws = 2

    def old_loss(self, *old: Batch) -> Tensor:
        first, second = old
        assert first.targets is not None
        drift = functional.mse_loss(first.logits, first.targets)
        return self.spec.der_alpha * drift + self.spec.der_beta * functional.cross_entropy(second.logits, second.y)


class Contrastive(Objective):
    """SCR: the new and replayed samples and an augmented copy of both, pulled together by class."""

    temperature = 0.1

    def backward(self, step: Step) -> Tensor:
        batches = [step.new, *step.draw(self.draws)]
        views = [self.network.inputs.batch(batch.rows) for batch in batches if batch.rows is not None] + batches
        self.network.forward(*views)
        projections, labels = torch.cat([view.logits for view in views]), torch.cat([view.y for view in views])
        loss = supervised_contrastive_loss(projections, labels, self.temperature)
        loss.backward()
        return loss.detach()


def supervised_contrastive_loss(projections: Tensor, labels: Tensor, temperature: float) -> Tensor:
    directions = functional.normalize(projections)
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    log_shares = (directions @ directions.T / temperature).masked_fill(itself, -torch.inf).log_softmax(1)
    positives = (labels[:, None] == labels) & ~itself
    return -(log_shares.masked_fill(~positives, 0).sum(1) / positives.sum(1)).mean()


LOSSES = {"ce": Objective, "er-ace": Asymmetric, "der++": DarkExperience, "scr": Contrastive}
