"""EWC as Hayes and Kanan scale it: squared gradients of batch means, summed over batches and tasks."""

from typing import Any

import torch
from torch import Tensor

from replaybench.methods.base import Method, Step, TaskView
from replaybench.selection.access import recurrent_gradients
from replaybench.selection.isolation import isolated

_FISHER_BATCH = 32


class ElasticWeights(Method):
    summary = "as finetune-batch, kept near the last task's weights"
    schedule, source = "epochs", None
    reads = ("ewc_lambda",)
    needs_softmax, needs_host = True, False

    def __init__(self) -> None:
        self.importance: dict[str, Tensor] = {}
        self.anchor: dict[str, Tensor] = {}

    @property
    def is_proximal(self) -> bool:
        # SGD on the penalty's gradient overshoots and diverges once lr * lambda * F passes 1, and F grows with the
        # task's size. A proximal step minimises the same loss and cannot.
        return self.settings.optimizer == "sgd" and not self.settings.momentum

    def gradients(self, step: Step) -> Tensor:
        loss, held = step.loss(), () if self.is_proximal else self._held()
        penalty = sum((importance * (weight - anchor).square()).sum() for weight, importance, anchor in held)
        loss = loss + self.settings.ewc_lambda * penalty
        loss.backward()
        return loss

    @torch.no_grad()
    def apply(self, step: Step) -> None:
        step.optimizer.step()
        for weight, importance, anchor in self._held() if self.is_proximal else ():
            stiffness = 2 * self.settings.lr * self.settings.ewc_lambda * importance
            weight.lerp_(anchor, stiffness / (1 + stiffness))

    def end_task(self, task: TaskView) -> None:
        if task.is_last:
            return
        weights = self._weights()
        with isolated(self.model), recurrent_gradients(self.model):
            for batch in task.batches(_FISHER_BATCH):
                logits = self.model(batch.x)
                loss = self.target.loss(logits, logits.argmax(1))
                gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
                for name, gradient in zip(weights, gradients, strict=True):
                    self.importance[name] = gradient.to_dense().square() + self.importance.get(name, 0)
        self.anchor = {name: weight.detach().clone() for name, weight in weights.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"importance": self.importance, "anchor": self.anchor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = next(self.model.parameters()).device
        self.importance, self.anchor = (
            {name: value.to(device) for name, value in state[key].items()} for key in ("importance", "anchor")
        )

    def _held(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        weights = self._weights()
        return [(weights[name], self.importance[name], anchor) for name, anchor in self.anchor.items()]

    def _weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
