"""Learners that keep only sums of their inputs, so that they cannot forget: class means, and streaming LDA."""

import math
from collections.abc import Callable
from types import MappingProxyType

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from replaybench.data.dataset import Dataset
from replaybench.errors import ReplayBenchError
from replaybench.methods.base import Method, Step
from replaybench.spec import Spec

WIDEST = 12_288  # The products then take 1.2 GB.
_OF_A_NETWORK = "model head adapter lora_rank optimizer lr momentum weight_decay updates epochs precision average"


class ClassMeans(nn.Module):
    """Called with labels it learns, and without them it scores the classes. One that it has not seen scores -inf."""

    counts: Tensor
    sums: Tensor

    def __init__(self, width: int, n_classes: int) -> None:
        super().__init__()
        self.register_buffer("counts", torch.zeros(n_classes, dtype=torch.float64))
        self.register_buffer("sums", torch.zeros(n_classes, width, dtype=torch.float64))

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        features = self.features(x.flatten(1).double(), is_learning=labels is not None)
        if labels is None:
            return self.scores(features).masked_fill(self.counts == 0, -torch.inf)
        self.add(features, labels)
        return features

    def features(self, x: Tensor, is_learning: bool) -> Tensor:
        return x

    def add(self, features: Tensor, labels: Tensor, times: int = 1) -> None:
        """With `times=-1`, it takes samples out again."""
        self.counts.index_add_(0, labels, features.new_ones(len(labels)), alpha=times)
        self.sums.index_add_(0, labels, features, alpha=times)

    def means(self) -> Tensor:
        return self.sums / self.counts.clamp(min=1)[:, None]

    def rescale(self, factor: Tensor, shift: Tensor) -> None:
        """Makes the sums those of `factor * x + shift`, for every x so far."""
        self.sums.mul_(factor).addr_(self.counts, shift)

    def scores(self, features: Tensor) -> Tensor:
        return normalize(features) @ normalize(self.sums).T


class Discriminant(ClassMeans):
    """Hayes and Kanan's streaming LDA in its exact form, on the inputs or on random Fourier features of them."""

    products: Tensor
    frequencies: Tensor
    phases: Tensor
    bandwidth: Tensor

    def __init__(
        self, inputs: int, n_classes: int, ridge: float, random_features: int, generator: torch.Generator | None = None
    ) -> None:
        if (width := random_features or inputs) > WIDEST:
            raise ReplayBenchError(f"slda takes at most {WIDEST:,} features, not {width:,}; set fewer random_features")
        super().__init__(width, n_classes)
        self.register_buffer("products", torch.zeros(width, width, dtype=torch.float64))
        frequencies = torch.randn(inputs, random_features, dtype=torch.float64, generator=generator)
        phases = torch.rand(random_features, dtype=torch.float64, generator=generator) * 2 * math.pi
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("phases", phases)
        self.register_buffer("bandwidth", torch.zeros((), dtype=torch.float64))
        self.ridge, self._solved_for = ridge, -1.0

    def features(self, x: Tensor, is_learning: bool) -> Tensor:
        if not len(self.phases):
            return x
        if is_learning and not self.counts.any():
            # RanDumb's kernel: gamma is one over the dimensions times the variance of all values.
            self.bandwidth.fill_((2 / (x.shape[1] * x.var(correction=0))).sqrt().nan_to_num(1, 1))
        return (x @ self.frequencies * self.bandwidth + self.phases).cos() * math.sqrt(2 / len(self.phases))

    def add(self, features: Tensor, labels: Tensor, times: int = 1) -> None:
        super().add(features, labels, times)
        torch.addmm(self.products, features.T, features, alpha=times, out=self.products)
        self._solved_for = -1.0

    def scatter(self) -> Tensor:
        """The sum of the outer products of each sample's difference from its class's mean."""
        return self.products - self.sums.T @ self.means()

    def rescale(self, factor: Tensor, shift: Tensor) -> None:
        total = self.sums.sum(0) * factor
        self.products.mul_(factor).mul_(factor[:, None])
        self.products.addr_(total, shift).addr_(shift, total + self.counts.sum() * shift)
        super().rescale(factor, shift)
        self._solved_for = -1.0

    def scores(self, features: Tensor) -> Tensor:
        if self._solved_for != (n := self.counts.sum().item()):
            means, covariance = self.means(), self.scatter() / max(1, n)
            covariance.diagonal().add_(self.ridge * covariance.diagonal().mean().clamp(min=1e-12))
            weights = torch.linalg.solve(covariance, means.T)
            self._solved_for, self._weights, self._offsets = n, weights, (weights * means.T).sum(0) / 2
        return features @ self._weights - self._offsets


class NearestMean(Method):
    summary = "no network and no buffer: the class whose mean is nearest by cosine"
    source = None
    needs_classes = keeps_sums = True
    ignores = (*_OF_A_NETWORK.split(), "base_epochs", "freeze_norm", "pretrained_tasks")
    defaults = MappingProxyType({"device": "cpu"})  # Not every accelerator has float64.

    def network(self, build: Callable[[], nn.Module], settings: Spec, dataset: Dataset) -> nn.Module:
        return ClassMeans(dataset.x[0].size, len(dataset.class_names))

    def further_networks(self) -> list[nn.Module]:
        return [self.model]

    def gradients(self, step: Step) -> Tensor:
        return self.model(step.new.x, step.new.y).sum() * 0

    def apply(self, step: Step) -> None:
        pass


class StreamingLDA(NearestMean):
    summary = "no network and no buffer: linear discriminants from class means and a shared covariance"
    reads = ("lda_ridge", "random_features")

    def network(self, build: Callable[[], nn.Module], settings: Spec, dataset: Dataset) -> nn.Module:
        return Discriminant(dataset.x[0].size, len(dataset.class_names), settings.lda_ridge, settings.random_features)
