"""Objectives: `backward` makes a step's draws and passes, and `update` moves the weights."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from replaybench.parts import restricted_cross_entropy
from replaybench.selection.isolation import evaluation_copy, isolated
from replaybench.selection.lookahead import Stepped, stepped_by_own_gradients
from replaybench.training.inputs import Batch
from replaybench.training.network import Network
from replaybench.training.sources import Source
from replaybench.training.spec import Spec

_FISHER_BATCH = 32


class Step:
    """The batches of one update, augmented."""

    def __init__(self, task: int, batch: Batch, source: Source, rng: np.random.Generator) -> None:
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


class Distillation(Objective):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.teacher: nn.Module | None = None

    def new_loss(self, new: Batch) -> Tensor:
        if self.teacher is None:
            return super().new_loss(new)
        temperature = self.spec.temperature
        self.network.cost.count("forward", len(new))
        with torch.no_grad():
            taught = (self.teacher(new.x) / temperature).softmax(1)
        mismatch = functional.cross_entropy(new.logits / temperature, taught)
        return super().new_loss(new) + self.spec.distill_lambda * temperature**2 * mismatch

    def end_task(self, rows: np.ndarray) -> None:
        self.teacher = evaluation_copy(self.network.model)

    def state(self) -> dict[str, Any]:
        return {} if self.teacher is None else {"teacher": self.teacher.state_dict()}

    def load(self, state: dict[str, Any]) -> None:
        if state:
            self.teacher = evaluation_copy(self.network.model)
            self.teacher.load_state_dict(state["teacher"])


class ElasticWeights(Objective):
    """EWC as Hayes and Kanan scale it: squared gradients of batch means, summed over batches and tasks."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.importance: dict[str, Tensor] = {}
        self.anchor: dict[str, Tensor] = {}
        # SGD on the penalty's gradient overshoots and diverges once lr * lambda * F passes 1, and F grows with the
        # task's size. A proximal step minimises the same loss and cannot.
        self.is_proximal = self.spec.optimizer == "sgd" and not self.spec.momentum

    def new_loss(self, new: Batch) -> Tensor:
        held = () if self.is_proximal else self._held()
        penalty = sum((importance * (weight - anchor).square()).sum() for weight, importance, anchor in held)
        return super().new_loss(new) + self.spec.ewc_lambda * penalty

    @torch.no_grad()
    def update(self) -> None:
        super().update()
        for weight, importance, anchor in self._held() if self.is_proximal else ():
            stiffness = 2 * self.spec.lr * self.spec.ewc_lambda * importance
            weight.lerp_(anchor, stiffness / (1 + stiffness))

    def end_task(self, rows: np.ndarray) -> None:
        network, weights = self.network, self._weights()
        network.cost.count("training", len(rows))
        with isolated(network.model):
            for start in range(0, len(rows), _FISHER_BATCH):
                logits = network.model(network.inputs.x(rows[start : start + _FISHER_BATCH]))
                loss = functional.cross_entropy(logits, logits.argmax(1))
                gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
                for name, gradient in zip(weights, gradients, strict=True):
                    self.importance[name] = gradient.square() + self.importance.get(name, 0)
        self.anchor = {name: weight.detach().clone() for name, weight in weights.items()}

    def state(self) -> dict[str, Any]:
        return {"importance": self.importance, "anchor": self.anchor}

    def load(self, state: dict[str, Any]) -> None:
        device = self.network.setup.device
        self.importance, self.anchor = (
            {n: v.to(device) for n, v in state[key].items()} for key in ("importance", "anchor")
        )

    def _held(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        weights = self._weights()
        return [(weights[name], self.importance[name], anchor) for name, anchor in self.anchor.items()]

    def _weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.network.model.named_parameters() if weight.requires_grad}


def objective_kind(spec: Spec) -> type[Objective]:
    by_method = {"distillation": Distillation, "ewc": ElasticWeights}
    by_loss = {"ce": Objective, "er-ace": Asymmetric, "der++": DarkExperience, "scr": Contrastive}
    return by_method.get(spec.method, by_loss[spec.loss])
