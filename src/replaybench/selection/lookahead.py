"""The weights that an optimiser's next step would give, without taking it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from replaybench.errors import ReplayBenchError, one_line

Stepped = Callable[[], dict[Tensor, Tensor]]  # Gives each weight's value after the step.


def trained_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]


@torch.no_grad()
def stepped_weights(optimizer: Optimizer, gradients: Mapping[Tensor, Tensor | None]) -> dict[Tensor, Tensor]:
    if _is_plain_sgd(optimizer):
        return {
            weight: weight.add(gradient, alpha=-float(group["lr"]))
            for group in optimizer.param_groups
            for weight in group["params"]
            if (gradient := gradients.get(weight)) is not None
        }
    twin = copy.deepcopy(optimizer)
    stepped = dict(zip(trained_parameters(optimizer), trained_parameters(twin), strict=True))
    for weight, copied in stepped.items():
        gradient = gradients.get(weight)
        copied.grad = gradient if gradient is None else gradient.clone()
    try:
        twin.step()
    except (TypeError, AttributeError) as error:
        raise ReplayBenchError(
            f"cannot look ahead with a copy of {type(optimizer).__name__} ({one_line(error)}); pass an SGD optimizer"
        ) from error
    return stepped


def stepped_by_own_gradients(optimizer: Optimizer) -> dict[Tensor, Tensor]:
    return stepped_weights(optimizer, {weight: weight.grad for weight in trained_parameters(optimizer)})


def _is_plain_sgd(optimizer: Optimizer) -> bool:
    extras = ("momentum", "weight_decay", "maximize")
    return type(optimizer) is SGD and not any(group[name] for group in optimizer.param_groups for name in extras)


@contextmanager
def weights_replaced(weights: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Works for any way of calling the model, which torch.func.functional_call does not."""
    originals = {weight: weight.data for weight in weights}
    try:
        for weight, replacement in weights.items():
            weight.data = replacement.data
        yield
    finally:
        for weight, data in originals.items():
            weight.data = data
