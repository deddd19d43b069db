"""Running a network in bfloat16. Its weights, its last layer and all that is computed from its outputs stay float32."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from replaybench.errors import ReplayBenchError
from replaybench.models.outputs import as_built, with_each_tensor
from replaybench.selection.isolation import isolated
from replaybench.selection.layers import through_head


@dataclass
class _Cast:
    """An object and not a closure, so that a copy of the model calls its own method."""

    method: Callable[..., Tensor]
    is_low: bool

    def __call__(self, x: Tensor, *others: Any, **keywords: Any) -> Tensor:
        # Cached casts of the weights would outlive a look-ahead or a capture.
        with torch.autocast(x.device.type, torch.bfloat16, self.is_low, cache_enabled=False):
            return with_each_tensor(_as_float32, self.method(x, *others, **keywords))


def _as_float32(output: Tensor) -> Tensor:
    return output.float() if output.is_floating_point() else output


def _in_float32(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0].float(), *inputs[1:]


def use_bfloat16(model: nn.Module, sample: Tensor) -> None:
    with suppress(ReplayBenchError), isolated(model), torch.no_grad():  # It may have no linear layer.
        # With 8 bits of precision in the logits, many scores would tie.
        for head in through_head(model, partial(model, sample), remedy="").heads:
            head.forward = _Cast(head.forward, is_low=False)  # type: ignore[method-assign, assignment]
        head.register_forward_pre_hook(_in_float32)  # In a hook, so that its features are float32 to all who look.
    for name in ("forward", "replay_features"):
        if hasattr(model, name):
            setattr(as_built(model), name, _Cast(getattr(as_built(model), name), is_low=True))


def emulates_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return not torch.cuda.is_bf16_supported(including_emulation=False)
    # An older torch does not tell.
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)() if device.type == "cpu" else {}
    return bool(capabilities) and not any(has for name, has in capabilities.items() if "bf16" in name)
