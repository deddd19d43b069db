"""A fast path: plain SGD on the built-in MLP, without autograd.

A layer's gradient is the product of two thin matrices, its errors and its inputs. Adding that product straight to the
weights saves writing the gradient out and reading it back, which is most of a small batch's step.
"""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaybench.models.classifiers import MLP
from replaybench.training.inputs import Batch
from replaybench.training.network import Network
from replaybench.training.objectives import Objective, Step, new_share

Factors = list[tuple[nn.Linear, Tensor, Tensor]]  # Each layer with its errors and its inputs.


def suits(network: Network) -> bool:
    spec = network.spec
    plain_sgd = spec.optimizer == "sgd" and not (spec.momentum or spec.weight_decay)
    return (
        spec.fast_paths and plain_sgd and network.setup.build is None and spec.model == "mlp" and spec.head == "linear"
    )


class LowRankCrossEntropy(Objective):
    _pending: Factors
    _ahead: dict[Tensor, Tensor]

    @torch.no_grad()
    def backward(self, step: Step) -> Tensor:
        new = step.new
        self._ahead = {}
        if self.lends_gradient:
            loss, self._pending = self._factors([new], (1.0,))
            if old := step.draw(1, self._step_ahead):
                old_loss, factors = self._factors(old, (1.0,))
                loss, self._pending = loss + old_loss, self._pending + factors
            return loss
        old = step.draw(1)
        weights: tuple[float, ...] = (1.0,) * (1 + len(old))
        if old and self.spec.loss_scale != "sum":
            share = new_share(self.spec.loss_scale, len(new), len(old[0]), step.task)
            weights = share, 1 - share
        loss, self._pending = self._factors([new, *old], weights)
        return loss

    @torch.no_grad()
    def update(self) -> None:
        for weight, stepped in self._ahead.items():
            weight.data = stepped
        for layer, errors, inputs in self._pending:
            layer.weight.addmm_(errors.T, inputs, alpha=-self.spec.lr)
            layer.bias.sub_(errors.sum(0), alpha=self.spec.lr)

    def _step_ahead(self) -> dict[Tensor, Tensor]:
        """The weights after the new batch's part of the update. `update` carries on from them."""
        if not self._ahead:
            for layer, errors, inputs in self._pending:
                self._ahead[layer.weight] = layer.weight.addmm(errors.T, inputs, alpha=-self.spec.lr)
                self._ahead[layer.bias] = layer.bias.sub(errors.sum(0), alpha=self.spec.lr)
            self._pending = []
        return self._ahead

    def _factors(self, batches: list[Batch], weights: tuple[float, ...]) -> tuple[Tensor, Factors]:
        """The weighted sum of the batches' mean cross-entropies, and its gradient."""
        model = self.network.model
        assert isinstance(model, MLP)
        first, second, head = model.first, model.second, model.head
        sizes = tuple(map(len, batches))
        x = torch.cat([batch.x for batch in batches]).flatten(1)
        hidden = functional.linear(x, first.weight, first.bias).relu_()
        features = functional.linear(hidden, second.weight, second.bias).relu_()
        logits = functional.linear(features, head.weight, head.bias)
        for batch, own in zip(batches, logits.split_with_sizes(sizes), strict=True):
            batch.logits = own
        self.network.cost.count("training", sum(sizes))

        one_hot, shares = _constants(head.out_features, sizes, weights, x.device)
        wanted = torch.cat([one_hot[b.y] if b.targets is None else b.targets.softmax(1) for b in batches]).mul_(shares)
        log_probabilities = logits.log_softmax(1)
        head_errors = log_probabilities.exp().mul_(shares).sub_(wanted)
        second_errors = (head_errors @ head.weight).mul_(features.sign())
        first_errors = (second_errors @ second.weight).mul_(hidden.sign())
        factors = [(head, head_errors, features), (second, second_errors, hidden), (first, first_errors, x)]
        return -(wanted * log_probabilities).sum(), factors


@lru_cache(maxsize=8)
def _constants(
    classes: int, sizes: tuple[int, ...], weights: tuple[float, ...], device: torch.device
) -> tuple[Tensor, Tensor]:
    shares = [[weight / size] for size, weight in zip(sizes, weights, strict=True) for _ in range(size)]
    return torch.eye(classes, device=device), torch.tensor(shares, device=device)
