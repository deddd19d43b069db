"""Testing a model. Nothing here changes training."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from replaybench.errors import Diverged, ReplayBenchError
from replaybench.methods.base import Method
from replaybench.models.building import as_built
from replaybench.parts import NearestClassMean
from replaybench.selection.isolation import isolated
from replaybench.selection.layers import through_head
from replaybench.training.network import Network, described


class Tester:
    """Predicts as the run's settings say, on a model that the caller has isolated. `seen` is the classes so far."""

    def __init__(
        self, network: Network, model: nn.Module, method: Method, stored_rows: np.ndarray, seen: np.ndarray
    ) -> None:
        self._network, self._model, self._method, self._seen = network, model, method, seen
        self._class_scores: Callable[[Tensor], Tensor] | None = None
        if method.overrides("predict"):
            self._class_scores = partial(_predicted_by, method, network, as_built(model))
        elif network.spec.predict == "ncm":
            self._class_scores = _class_mean_scores(network, model, stored_rows)

    def outputs(self, task: int, rows: np.ndarray) -> Tensor:
        return self._predictor(task)(self._network.inputs.x(rows))

    def outcomes(self, task: int, rows: np.ndarray, mask: str | None = None) -> np.ndarray:
        """`mask` replaces the run's `test_mask`."""
        network, parts = self._network, []
        allowed = {"seen": self._seen, "task": network.tasks[task].classes}.get(mask or network.spec.test_mask)
        for scores, wanted in _scored(network, self._predictor(task), rows):
            if not scores.max() < torch.inf:
                raise Diverged("the model's outputs are NaN or infinite")
            if allowed is not None:
                barred = ~np.isin(np.arange(scores.shape[1]), allowed)
                scores = scores.masked_fill(network.inputs.on_device(barred), -torch.inf)
            parts.append(network.target.outcomes(scores, wanted))
        if not np.isfinite(outcomes := torch.cat(parts).cpu().numpy()).all():
            raise Diverged("the test loss is infinite")
        return outcomes

    def _predictor(self, task: int) -> Callable[[Tensor], Tensor]:
        return self._class_scores or self._method.as_tested_on(task, self._model)


def _predicted_by(method: Method, network: Network, model: nn.Module, x: Tensor) -> Tensor:
    with network.blame("method"):
        scores = method.hook("predict")(model, x)
    if not (isinstance(scores, Tensor) and scores.ndim > 1 and len(scores) == len(x)):
        raise ReplayBenchError(
            f"the method {network.spec.method} must return a row of scores for each of {len(x)} samples "
            f"from predict(), not {described(scores)}"
        )
    return scores


def loss_and_merit(network: Network, model: nn.Module, rows: np.ndarray) -> tuple[float, float]:
    """The merit is the accuracy or, for a target without classes, minus the loss."""
    target = network.target
    with isolated(model), torch.no_grad():
        chunks = _scored(network, model, rows)
        losses, outcomes = zip(*((target.losses(*pair), target.outcomes(*pair)) for pair in chunks), strict=True)
    merit = torch.cat(outcomes).cpu().double().mean().item()
    return torch.cat(losses).mean().item(), -merit if target.is_loss else merit


def _scored(network: Network, model: Callable[[Tensor], Tensor], rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
    """Outputs and targets, a few at a time, since all of them may not fit."""
    inputs, done = network.inputs, 0
    for x in _chunks(network, rows):
        wanted = inputs.on_device(inputs.targets(rows[done : (done := done + len(x))]))
        yield inputs.in_reported_units(model(x)), inputs.in_reported_units(wanted)


def class_means(network: Network, model: nn.Module, stored_rows: np.ndarray) -> NearestClassMean | None:
    if not len(stored_rows):
        return None
    with isolated(model), torch.no_grad():
        features = torch.cat([final_features(model, x) for x in _chunks(network, stored_rows)])
    return NearestClassMean(features, torch.from_numpy(network.inputs.labels(stored_rows)))


def final_features(model: nn.Module, x: Tensor) -> Tensor:
    remedy = "predict=ncm uses that layer's input, so set predict=logits"
    return through_head(model, partial(model, x), remedy).features.flatten(1)


def _class_mean_scores(network: Network, model: nn.Module, stored_rows: np.ndarray) -> Callable[[Tensor], Tensor]:
    means = class_means(network, model, stored_rows)

    def class_scores(x: Tensor) -> Tensor:
        scores = torch.full((len(x), len(network.dataset.class_names)), -torch.inf, device=x.device)
        if means:
            scores[:, means.classes] = means.similarities(final_features(model, x))
        return scores

    return class_scores


def _chunks(network: Network, rows: np.ndarray) -> Iterator[Tensor]:
    # On a CPU, feature maps that fit its cache are faster than large batches.
    values = 200_000 if network.device.type == "cpu" else 4_000_000
    by_inputs = min(1024, max(16, values // network.dataset.x[0].size))
    size = network.target.samples_in_a_pass or network.run.family.test_batch or by_inputs
    return (network.inputs.x(rows[start : start + size]) for start in range(0, len(rows), size))
