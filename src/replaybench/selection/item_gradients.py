"""A fast path: every item's own gradient from one pass, for a network of linear layers alone.

An item's gradient in such a layer is the outer product of its errors and its inputs. Its length, and its product with
any direction, follow from those two vectors, so the gradient itself is never written out.
"""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn


def linear_layers(model: nn.Module) -> list[nn.Linear]:
    """The model's layers, if it has no other weights and trains them all. Otherwise, none."""
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and layer.bias is not None]
    weights = list(model.parameters())
    suits = len(weights) == 2 * len(layers) and all(weight.requires_grad for weight in weights)
    return layers if suits else []


def cosines(layers: list[nn.Linear], losses: Callable[[], Tensor], directions: Tensor) -> Tensor:
    """Shaped (items, directions). `losses` makes the pass, in which each layer must see every item once."""
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}

    def record(layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
        inputs[layer], outputs[layer] = given[0].detach(), output
        return output.clone()  # An in-place activation may follow.

    with torch.enable_grad(), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record))
        all_errors = torch.autograd.grad(losses().sum(), [outputs[layer] for layer in layers])

    parts = directions.split([weight.numel() for layer in layers for weight in (layer.weight, layer.bias)], 1)
    products, squares = [], []
    for layer, errors, of_weight, of_bias in zip(layers, all_errors, parts[::2], parts[1::2], strict=True):
        x, errors = inputs[layer].to(directions), errors.to(directions)
        changes = torch.einsum("ni,doi->ndo", x, of_weight.unflatten(1, layer.weight.shape)) + of_bias
        products.append((changes * errors[:, None]).sum(2))
        squares.append(errors.square().sum(1) * (x.square().sum(1) + 1))
    lengths = torch.stack(squares).sum(0).sqrt()
    return torch.stack(products).sum(0) / lengths.clamp(min=1e-12)[:, None]
