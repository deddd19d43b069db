"""Gradients of recurrent layers in evaluation mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def recurrent_gradients(model: nn.Module) -> Iterator[None]:
    """For a forward pass that a backward pass follows. Enter it once the model's modes are set.

    cuDNN refuses that for a recurrent layer in evaluation mode, and training mode would turn its dropout on.
    Torch's own kernels have no such limit.
    """
    cudnn, before = torch.backends.cudnn, torch.backends.cudnn.enabled
    try:
        if any(isinstance(module, nn.RNNBase) and not module.training for module in model.modules()):
            cudnn.enabled = False
        yield
    finally:
        cudnn.enabled = before
