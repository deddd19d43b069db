"""Measuring the floating-point operations of a pass: those of its matrix products and convolutions."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from replaybench.selection.isolation import evaluation_copy, kept_random_state


def flops_of(work: Callable[[], object]) -> int:
    counter = FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.convolution_backward: _convolution_backward}
    )
    # The counter cannot see into the fused kernels for recurrent layers and attention.
    fuses, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        with kept_random_state(), sdpa_kernel(SDPBackend.MATH), counter:
            work()
    finally:
        torch.backends.mkldnn.enabled = fuses
    return counter.get_total_flops()


def _convolution_backward(output: torch.Size, inputs: torch.Size, weight: torch.Size, *rest: Any, **_: Any) -> int:
    """Each gradient costs one forward pass. Torch's own formula ignores groups."""
    is_transposed, wanted = rest[4], rest[7]
    return 2 * math.prod(inputs if is_transposed else output) * math.prod(weight[1:]) * (wanted[0] + wanted[1])


def prices_of(model: nn.Module, *pair: torch.Tensor) -> dict[str, int]:
    """FLOPs per sample of each kind of pass, from the model's arguments for two samples."""
    twin: Any = evaluation_copy(model).cpu()
    passes = {"forward": lambda: twin(*pair)}
    if any(weight.requires_grad for weight in twin.parameters()):
        passes["training"] = lambda: twin(*pair).sum().backward()
    if hasattr(twin, "replay_features"):
        passes["embedding"] = lambda: twin.replay_features(*pair)
    return {kind: flops_of(work) // 2 for kind, work in passes.items()}
