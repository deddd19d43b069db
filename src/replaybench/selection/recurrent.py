"""Gradients of recurrent layers in evaluation mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def recurrent_gradients(model: nn.Module) -> Iterator[None]:
    """Wrap a forward pass in this if a backward pass will follow. Enter it once the model's modes are set.

    cuDNN cannot backpropagate through a recurrent layer in evaluation mode, and training mode would turn dropout on.
    So this turns cuDNN off, as torch's native kernels have no such limit.
    """
    cudnn, before = torch.backends.cudnn, torch.backends.cudnn.enabled
    try:
        if any(isinstance(module, nn.RNNBase) and not module.training for module in model.modules()):
            cudnn.enabled = False
        yield
    finally:
        cudnn.enabled = before
