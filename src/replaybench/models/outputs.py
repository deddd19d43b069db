"""Models that return several outputs. The logits are the first of a tuple or list, or a dict's `logits`."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn


class LogitsOnly(nn.Module):
    """Such a model as scoring and testing see it. Its state is the model's own."""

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
