"""The weights that an optimiser's next step would give, without taking it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from replaybench.errors import ReplayBenchError, one_line
from replaybench.muon import Muon

Stepped = Callable[[], dict[Tensor, Tensor]]  # Gives each weight's value after the step.


def trained_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]


def as_vector(gradients: Sequence[Tensor | None], weights: Sequence[Tensor]) -> Tensor:
    """The gradients as one dense vector, with zeros for the weights that have none."""
    pairs = zip(gradients, weights, strict=True)
    dense = (torch.zeros_like(weight) if gradient is None else gradient.to_dense() for gradient, weight in pairs)
    return torch.cat([gradient.flatten() for gradient in dense])


@torch.no_grad()
def stepped_weights(optimizer: Optimizer, gradients: Mapping[Tensor, Tensor | None]) -> dict[Tensor, Tensor]:
    # A framework's wrapper may skip steps and is tied to the real run, so use the plain optimiser inside it.
    while len(within := _optimizers_within(optimizer)) == 1:
        (optimizer,) = within
    # Most of Muon's steps leave its kernels where they are, so a plain step along the gradient stands in for them.
    if _is_plain_sgd(optimizer) or isinstance(optimizer, Muon):
        return {
            weight: weight.add(gradient, alpha=-float(group["lr"]))
            for group in optimizer.param_groups
            for weight in group["params"]
            if (gradient := gradients.get(weight)) is not None
        }
    try:
        if within:
            raise TypeError("it holds several optimisers")
        state = (value for held in optimizer.state.values() for value in held.values() if isinstance(value, Tensor))
        # The state is cloned here, since deepcopy would copy it through its storage and not as a device operation.
        twin = copy.deepcopy(optimizer, {id(value): value.clone() for value in state})
        # deepcopy shares functions, so a method patched onto the instance would still step the real optimiser.
        for name in [name for name, value in vars(twin).items() if callable(value) and hasattr(type(twin), name)]:
            delattr(twin, name)
        stepped = dict(zip(trained_parameters(optimizer), trained_parameters(twin), strict=True))
        if any(copied is weight for weight, copied in stepped.items()):
            raise TypeError("the copy shares the real weights")
        for weight, copied in stepped.items():
            gradient = gradients.get(weight)
            copied.grad = gradient if gradient is None else gradient.clone()
        with optimizer.register_step_pre_hook(_refuse_real_step):
            twin.step()
    except (TypeError, AttributeError) as error:
        raise ReplayBenchError(
            f"cannot look ahead with a copy of {type(optimizer).__name__} ({one_line(error)}); pass an SGD optimizer"
        ) from error
    return stepped


def _optimizers_within(optimizer: Optimizer) -> list[Optimizer]:
    held = (item for value in vars(optimizer).values() for item in (value if isinstance(value, list) else [value]))
    return list({id(item): item for item in held if isinstance(item, Optimizer) and item is not optimizer}.values())


def _refuse_real_step(*_: object) -> None:
    raise TypeError("the copy's step calls the real optimiser")


def stepped_by_own_gradients(optimizer: Optimizer) -> dict[Tensor, Tensor]:
    return stepped_weights(optimizer, {weight: weight.grad for weight in trained_parameters(optimizer)})


def _is_plain_sgd(optimizer: Optimizer) -> bool:
    extras = ("momentum", "weight_decay", "maximize")
    return type(optimizer) is SGD and not any(group[name] for group in optimizer.param_groups for name in extras)


@contextmanager
def weights_replaced(weights: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Swaps the weights in place. Unlike torch.func.functional_call, this works however the model is called."""
    originals = {weight: weight.data for weight in weights}
    try:
        for weight, replacement in weights.items():
            weight.data = replacement.data
        yield
    finally:
        for weight, data in originals.items():
            weight.data = data
