"""Adapting the layers of any model, so that it runs in bfloat16, or so that its batch norm takes a lone sample."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from replaybench.errors import ReplayBenchError
from replaybench.models.building import as_built, with_each_tensor
from replaybench.selection.isolation import isolated, norm_layers
from replaybench.selection.layers import through_head


@dataclass
class _Cast:
    """An object and not a closure, so that a copy of the model calls its own method."""

    method: Callable[..., Tensor]
    is_low: bool

    def __call__(self, x: Tensor, *others: Any, **keywords: Any) -> Tensor:
        # Cached casts of the weights would be out of date after a look-ahead or in a captured graph.
        with torch.autocast(x.device.type, torch.bfloat16, self.is_low, cache_enabled=False):
            return with_each_tensor(_as_float32, self.method(x, *others, **keywords))


def _as_float32(output: Tensor) -> Tensor:
    return output.float() if output.is_floating_point() else output


def _in_float32(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0].float(), *inputs[1:]


def use_bfloat16(model: nn.Module, sample: Tensor) -> None:
    """The weights, the last layer and all that is computed from its outputs stay float32."""
    with suppress(ReplayBenchError), isolated(model), torch.no_grad():  # It may have no linear layer.
        # With 8 bits of precision in the logits, many scores would tie.
        for head in through_head(model, partial(model, sample), remedy="").heads:
            head.forward = _Cast(head.forward, is_low=False)  # type: ignore[method-assign, assignment]
        head.register_forward_pre_hook(_in_float32)  # A hook, so that other hooks see float32 features too.
    for name in ("forward", "replay_features"):
        if hasattr(model, name):
            setattr(as_built(model), name, _Cast(getattr(as_built(model), name), is_low=True))


def emulates_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return not torch.cuda.is_bf16_supported(including_emulation=False)
    # An older torch does not tell.
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)() if device.type == "cpu" else {}
    return bool(capabilities) and not any(has for name, has in capabilities.items() if "bf16" in name)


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
    """Batch norm over a single value has no statistics, so from now on such a pass uses the stored ones.

    Returns whether the model has a norm layer to which one sample gives a single value for each channel.
    """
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
    for layer in layers:  # Every one, since some may run only in training and so were not seen above.
        layer.forward = _RestingIfLone(layer, layer.forward)
    return bool(flat)
