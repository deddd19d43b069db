"""Objectives that replay nothing, and hold the model near its past instead."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from replaybench.selection.isolation import evaluation_copy, isolated
from replaybench.training.inputs import Batch
from replaybench.training.network import Network
from replaybench.training.objectives import Objective

_FISHER_BATCH = 32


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
