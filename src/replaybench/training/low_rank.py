"""A fast path: plain SGD on the built-in MLP, without autograd.

A layer's gradient is the product of two thin matrices, its errors and its inputs. Adding that product straight to the
weights saves writing the gradient out and reading it back, which is most of a small batch's step.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaybench.methods.base import Batch, Loss, Method, Step, new_share
from replaybench.methods.table import Parts
from replaybench.models.classifiers import MLP
from replaybench.training.network import Network

Factors = list[tuple[nn.Linear, Tensor, Tensor]]  # Each layer with its errors and its inputs.


def suits(network: Network, parts: Parts) -> bool:
    spec = network.spec
    plain_sgd = spec.optimizer == "sgd" and not (spec.momentum or spec.weight_decay)
    plain_parts = type(parts.method) is Method and type(parts.loss) is Loss and parts.loss.draws == 1
    is_mlp = (
        network.is_built_in and isinstance(network.model, MLP) and spec.head == "linear" and not network.target.is_loss
    )
    return spec.fast_paths and spec.precision == "float32" and plain_sgd and plain_parts and is_mlp


class LowRankDescent(Method):
    needs_host = False
    _pending: Factors
    _ahead: dict[Tensor, Tensor]
    _rate: float

    def __init__(self, network: Network) -> None:
        self._network, self._constants = network, cache(_constants)  # Kept for the run, since a graph refers to them.

    @torch.no_grad()
    def gradients(self, step: Any) -> Tensor:
        new = step.new
        self._ahead, self._rate = {}, step.optimizer.param_groups[0]["lr"]
        if step.lends_gradient:
            loss, self._pending = self._factors([new], (1.0,))
            step.stepped = self._step_ahead
            if old := step.replay():
                old_loss, factors = self._factors(old, (1.0,))
                loss, self._pending = loss + old_loss, self._pending + factors
            return loss
        old = step.replay()
        weights: tuple[float, ...] = (1.0,) * (1 + len(old))
        if old and self.settings.loss_scale != "sum":
            share = new_share(self.settings.loss_scale, len(new), len(old[0]), step.task)
            weights = share, 1 - share
        loss, self._pending = self._factors([new, *old], weights)
        return loss

    @torch.no_grad()
    def apply(self, step: Step) -> None:
        for weight, stepped in self._ahead.items():
            if self._network.inputs.is_on_device:  # A captured graph refers to this very memory.
                weight.copy_(stepped)
            else:
                weight.data = stepped
        for layer, errors, inputs in self._pending:
            layer.weight.addmm_(errors.t(), inputs, alpha=-self._rate)
            layer.bias.sub_(errors.sum(0), alpha=self._rate)

    def _step_ahead(self) -> dict[Tensor, Tensor]:
        """The weights after the new batch's part of the update. `apply` carries on from them."""
        if not self._ahead:
            for layer, errors, inputs in self._pending:
                self._ahead[layer.weight] = layer.weight.addmm(errors.T, inputs, alpha=-self._rate)
                self._ahead[layer.bias] = layer.bias.sub(errors.sum(0), alpha=self._rate)
            self._pending = []
        return self._ahead

    def _factors(self, batches: list[Batch], weights: tuple[float, ...]) -> tuple[Tensor, Factors]:
        """The weighted sum of the batches' mean cross-entropies, and its gradient."""
        model = self.model
        assert isinstance(model, MLP)
        first, second, head = model.first, model.second, model.head
        sizes = tuple(map(len, batches))
        x = torch.cat([batch.x for batch in batches]).flatten(1)
        hidden = functional.linear(x, first.weight, first.bias).relu_()
        features = functional.linear(hidden, second.weight, second.bias).relu_()
        logits = functional.linear(features, head.weight, head.bias)
        for batch, of_batch in zip(batches, logits.split_with_sizes(sizes), strict=True):
            batch.logits = of_batch
        self._network.cost.count("training", sum(sizes))

        classes, shares = self._constants(head.out_features, sizes, weights, x.device)
        targets = [batch.y for batch in batches]
        targets = [torch.cat(targets)] if all(y.ndim == 1 for y in targets) else targets
        targets = [y.unsqueeze(1).eq(classes) if y.ndim == 1 else y for y in targets]
        wanted = (torch.cat(targets) if targets[1:] else targets[0]) * shares
        log_probabilities = logits.log_softmax(1)
        head_errors = log_probabilities.exp().mul_(shares).sub_(wanted)
        second_errors = (head_errors @ head.weight).mul_(features.sign())
        first_errors = (second_errors @ second.weight).mul_(hidden.sign())
        factors = [(head, head_errors, features), (second, second_errors, hidden), (first, first_errors, x)]
        return wanted.mul_(log_probabilities).sum().neg_(), factors


def _constants(
    classes: int, sizes: tuple[int, ...], weights: tuple[float, ...], device: torch.device
) -> tuple[Tensor, Tensor]:
    shares = [[weight / size] for size, weight in zip(sizes, weights, strict=True) for _ in range(size)]
    return torch.arange(classes, device=device), torch.tensor(shares, device=device)
