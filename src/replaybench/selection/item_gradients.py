"""A fast path: every item's own gradient from one pass, for a network of linear layers alone.

An item's gradient in such a layer is the outer product of its errors and its inputs. The product of two items'
gradients follows from those vectors, so no gradient is ever written out.
"""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

Factors = list[tuple[Tensor, Tensor]]  # Each layer's errors and inputs, with a row for each item.


def linear_layers(model: nn.Module) -> list[nn.Linear]:
    """The model's layers, if it has no other weights and trains them all. Otherwise, none."""
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and layer.bias is not None]
    weights = list(model.parameters())
    suits = len(weights) == 2 * len(layers) and all(weight.requires_grad for weight in weights)
    return layers if suits else []


def factors_of(layers: list[nn.Linear], losses: Callable[[], Tensor]) -> Factors:
    """`losses` makes the pass, in which each layer must see every item once."""
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}

    def record(layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
        inputs[layer], outputs[layer] = given[0].detach(), output
        return output.clone()  # An in-place activation may follow.

    with torch.enable_grad(), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record))
        errors = torch.autograd.grad(losses().sum(), [outputs[layer] for layer in layers])
    return [(of_layer.float(), inputs[layer].float()) for layer, of_layer in zip(layers, errors, strict=True)]


def cosines(items: Factors, others: Factors, sizes: list[int]) -> Tensor:
    """Shaped (items, batches): each item's gradient against that of each batch, where `sizes` divides up `others`."""
    in_batch = torch.block_diag(*(others[0][0].new_ones(size, 1) for size in sizes))
    # The 1 is the input that a bias sees.
    item_squares = torch.stack([errors.square().sum(1) * (x.square().sum(1) + 1) for errors, x in items]).sum(0)
    batch_squares = (_products(others, others) @ in_batch * in_batch).sum(0)
    item_lengths, batch_lengths = (squares.clamp(min=1e-24).sqrt() for squares in (item_squares, batch_squares))
    return _products(items, others) @ in_batch / item_lengths[:, None] / batch_lengths


def _products(first: Factors, second: Factors) -> Tensor:
    """Of every gradient in `first` with every gradient in `second`."""
    pairs = zip(first, second, strict=True)
    return torch.stack([(errors @ others.T) * (x @ other_x.T + 1) for (errors, x), (others, other_x) in pairs]).sum(0)
