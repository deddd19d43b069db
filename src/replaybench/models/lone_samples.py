"""Batch norm over a single value has no statistics, so a lone sample uses the stored ones."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from replaybench.errors import ReplayBenchError
from replaybench.selection.isolation import isolated, norm_layers


@dataclass
class _RestingIfLone:
    """An object and not a closure, so that a copy of the model calls its own layer."""

    layer: nn.Module
    forward: Callable[..., Tensor]

    def __call__(self, x: Tensor, *others: Any, **keywords: Any) -> Tensor:
        if not self.layer.training or x.numel() > x.shape[1]:
            return self.forward(x, *others, **keywords)
        self.layer.training = False
        try:
            return self.forward(x, *others, **keywords)
        finally:
            self.layer.training = True


def allow_lone_samples(model: nn.Module, sample: Tensor) -> bool:
    """Holds for any later pass, whoever makes it. False if no norm layer gets one value a channel from one sample."""
    layers, flat = norm_layers(model), set()

    def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].numel() == inputs[0].shape[1]:
            if layer.running_mean is None:
                raise ReplayBenchError(f"the model's {layer} cannot take a lone sample; set track_running_stats=True")
            flat.add(layer)

    with ExitStack() as hooks, isolated(model), torch.no_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record))
        if layers:
            model(sample)
    for layer in layers:  # Some may run in training alone.
        layer.forward = _RestingIfLone(layer, layer.forward)
    return bool(flat)
