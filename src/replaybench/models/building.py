"""Building a model and checking it before it trains. It may return several outputs, of which one is the logits."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from replaybench.errors import ReplayBenchError, one_line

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
    declares_it = vars(type(model)).get("treats_samples_alike", False)  # Not inherited: a subclass may differ.
    return declares_it and not any(isinstance(module, _NormBase | _DropoutNd) for module in model.modules())


class LogitsOnly(nn.Module):
    """A model with several outputs, as scoring and testing see it. Its state_dict is that of the model within."""

    def __init__(self, whole: nn.Module) -> None:
        super().__init__()
        self.whole = whole

    def forward(self, x: Tensor) -> Tensor:
        return logits_in(self.whole(x))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name) if name == "replay_features" else super().__getattr__(name)

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        return self.whole.state_dict(*arguments, **options)

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        return self.whole.load_state_dict(*arguments, **options)


def as_built(model: nn.Module) -> nn.Module:
    """The model as its builder made it, which is how a user's parts see it."""
    return model.whole if isinstance(model, LogitsOnly) else model


def logits_in(outputs: Any) -> Any:
    """The first of a tuple or list, or a dict's `logits`."""
    if isinstance(outputs, Mapping):
        return outputs.get("logits")
    return outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs


def with_each_tensor(change: Callable[[Tensor], Tensor], outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return {name: with_each_tensor(change, output) for name, output in outputs.items()}
    if isinstance(outputs, tuple | list):
        changed = [with_each_tensor(change, output) for output in outputs]
        return outputs._make(changed) if hasattr(outputs, "_make") else type(outputs)(changed)
    return change(outputs) if isinstance(outputs, Tensor) else outputs
