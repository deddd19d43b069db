"""Building a model, and checking it before it trains."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from replaybench.errors import ReplayBenchError, one_line
from replaybench.models.outputs import LogitsOnly, logits_in

Build = Callable[[tuple[int, ...], int], nn.Module]


def checked_build(build: Build, name: str, pair: torch.Tensor, width: int | None) -> nn.Module:
    """Builds a model and tries it on two samples, so that a mismatch shows before training.

    It comes back on the CPU, wherever its builder put it, and the run then moves it to the run's device.
    """
    shape = tuple(pair.shape[1:])
    try:
        model = build(shape, width or 0)
        if not isinstance(model, nn.Module):
            raise ReplayBenchError(f"it returned {type(model).__name__}, not an nn.Module")
        model.cpu().eval()
        with torch.no_grad():
            outputs = model(pair)
        found = getattr(logits_in(outputs), "shape", None)
        model = model if isinstance(outputs, torch.Tensor) else LogitsOnly(model)
        if width and found != (2, width):
            raise ReplayBenchError(f"it must give logits shaped (2, {width}) for two samples, not {found}")
        if not any(weight.requires_grad for weight in model.parameters()):
            raise ReplayBenchError("it has no parameter to train")
    except Exception as error:
        raise ReplayBenchError(f"model {name} does not work on inputs shaped {shape}: {one_line(error)}") from error
    model.train()
    return model


def treats_samples_alike(model: nn.Module) -> bool:
    """True if a sample's logits depend on neither its batch nor the mode. A network must declare that."""
    declares_it = vars(type(model)).get("treats_samples_alike", False)  # A subclass may not.
    return declares_it and not any(isinstance(module, _NormBase | _DropoutNd) for module in model.modules())
