"""Testing a model. Nothing here changes training."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from replaybench.data.scenarios import Task
from replaybench.errors import Diverged
from replaybench.parts import NearestClassMean, reestimate_norm
from replaybench.selection.isolation import isolated
from replaybench.selection.layers import through_head
from replaybench.training.inputs import Inputs
from replaybench.training.network import Network


def model_to_test(network: Network, model: nn.Module, stored_rows: np.ndarray) -> nn.Module:
    return with_norm_of(network, model, stored_rows) if network.spec.reestimate_norm and len(stored_rows) else model


def with_norm_of(network: Network, model: nn.Module, rows: np.ndarray) -> nn.Module:
    count = math.ceil(len(rows) / 100)
    return reestimate_norm(model, (network.inputs.x(rows[start::count]) for start in range(count)))


def outcomes(
    network: Network, model: nn.Module, stored_rows: np.ndarray, tasks: list[Task], current: int
) -> list[np.ndarray]:
    """For each task, the target's metric of each test item."""
    spec = network.spec
    seen = np.concatenate([task.classes for task in network.tasks[: current + 1]])
    with isolated(model), torch.no_grad():
        class_scores = model if spec.predict == "logits" else _class_mean_scores(network, model, stored_rows)
        return [
            _outcomes(network, class_scores, task.test, {"seen": seen, "task": task.classes}.get(spec.test_mask))
            for task in tasks
        ]


def loss_and_accuracy(network: Network, rows: np.ndarray) -> tuple[float, float]:
    with isolated(network.model), torch.no_grad():
        logits = torch.cat([network.model(x) for x in _chunks(network.inputs, rows)]).cpu()
    target, wanted = network.target, network.inputs.targets(rows)
    return target.loss(logits, torch.from_numpy(wanted)).item(), float(target.outcomes(logits.numpy(), wanted).mean())


def _outcomes(
    network: Network, class_scores: Callable[[Tensor], Tensor], rows: np.ndarray, allowed: np.ndarray | None
) -> np.ndarray:
    scores = torch.cat([class_scores(x) for x in _chunks(network.inputs, rows)]).cpu().numpy()
    if np.isnan(scores).any() or np.isposinf(scores).any():
        raise Diverged("the model's outputs are NaN or infinite")
    if allowed is not None:
        scores[:, ~np.isin(np.arange(scores.shape[1]), allowed)] = -np.inf
    return network.target.outcomes(scores, network.inputs.targets(rows))


def class_means(network: Network, model: nn.Module, stored_rows: np.ndarray) -> NearestClassMean | None:
    if not len(stored_rows):
        return None
    with isolated(model), torch.no_grad():
        features = torch.cat([final_features(model, x) for x in _chunks(network.inputs, stored_rows)])
    return NearestClassMean(features, torch.from_numpy(network.inputs.labels(stored_rows)))


def final_features(model: nn.Module, x: Tensor) -> Tensor:
    remedy = "predict=ncm uses that layer's input, so set predict=logits"
    return through_head(model, partial(model, x), remedy).features.flatten(1)


def _class_mean_scores(network: Network, model: nn.Module, stored_rows: np.ndarray) -> Callable[[Tensor], Tensor]:
    means = class_means(network, model, stored_rows)

    def class_scores(x: Tensor) -> Tensor:
        scores = x.new_full((len(x), len(network.dataset.class_names)), -torch.inf)
        if means:
            scores[:, means.classes] = means.similarities(final_features(model, x))
        return scores

    return class_scores


def _chunks(inputs: Inputs, rows: np.ndarray) -> Iterator[Tensor]:
    # On a CPU, feature maps that fit its cache are faster than large batches.
    values = 200_000 if inputs.device.type == "cpu" else 4_000_000
    size = min(1024, max(16, values // math.prod(inputs.dataset.x.shape[1:])))
    return (inputs.x(rows[start : start + size]) for start in range(0, len(rows), size))
