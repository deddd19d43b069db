"""How to call a user's model on a user's samples."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from replaybench.errors import ReplayBenchError

_INPUT_KEYS = ("x", "input", "inputs", "image", "images")
_LABEL_KEYS = ("y", "label", "labels", "target", "targets")
OTHER_OBJECTIVES = "or for a model that is no classifier, select by loss and pass loss=..."


@dataclass(frozen=True)
class Access:
    forward: Callable[[nn.Module, Any], Tensor] | None = None
    features: str | Callable[[nn.Module, Any], Tensor] | None = None
    labels: str | int | Callable[[Any], Tensor] | None = None
    loss: Callable[[nn.Module, Any], Tensor] | None = None

    def losses_of(self, model: nn.Module, samples: Any, n: int) -> Tensor:
        assert self.loss is not None
        losses = self.loss(model, samples)
        if not isinstance(losses, Tensor) or losses.shape != (n,):
            found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise ReplayBenchError(
                f"loss= must give one loss per item, shape ({n},), not {found}; "
                'use reduction="none", and reduce every dimension but the first'
            )
        return losses

    def logits_of(self, model: nn.Module, samples: Any) -> Tensor:
        logits = self.forward(model, samples) if self.forward else self.call(model, model, samples)
        if not isinstance(logits, Tensor) or logits.ndim != 2:
            found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
            raise ReplayBenchError(
                f"the model must give logits shaped (samples, classes), not {found}; "
                f"say how to get them with ReplayBuffer(forward=lambda model, samples: ...), {OTHER_OBJECTIVES}"
            )
        return logits

    def call(self, method: Callable[[Tensor], Tensor], model: nn.Module, samples: Any) -> Tensor:
        """The model, or one of its methods, on the samples' inputs."""
        inputs = samples if isinstance(samples, Tensor) else _usual_part(samples, 0, _INPUT_KEYS)
        if not isinstance(inputs, Tensor):
            raise ReplayBenchError(
                "cannot tell which part of a sample is the model's input; "
                f"say how to call the model with ReplayBuffer(forward=lambda model, samples: ...), {OTHER_OBJECTIVES}"
            )
        weight = next(model.parameters(), None)
        try:
            return method(inputs if weight is None else inputs.to(weight.device))
        except RuntimeError as error:
            if weight is None or weight.dtype == inputs.dtype or "type" not in str(error):
                raise
            raise ReplayBenchError(
                f"a {weight.dtype} model cannot take these {inputs.dtype} inputs; "
                "convert them with ReplayBuffer(forward=...) or ReplayBuffer(transform=...)"
            ) from error

    def labels_of(self, samples: Any) -> Tensor | None:
        """One integer per sample, or None if the samples have no such part."""
        if self.labels is None:
            return _as_labels(usual_target(samples))
        try:
            labels = _as_labels(self.labels(samples) if callable(self.labels) else samples[self.labels])
        except (KeyError, IndexError, TypeError) as error:
            raise ReplayBenchError(f"labels={self.labels!r} finds nothing in these samples") from error
        if labels is None:
            raise ReplayBenchError(f"labels={self.labels!r} must give a tensor with one integer per sample")
        return labels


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


def usual_target(samples: Any) -> Any:
    return _usual_part(samples, 1, _LABEL_KEYS)


def usual_target_key(samples: Any) -> str | int | None:
    return _usual_key(samples, 1, _LABEL_KEYS)


def _usual_part(samples: Any, position: int, keys: tuple[str, ...]) -> Any:
    key = _usual_key(samples, position, keys)
    return None if key is None else samples[key]


def _usual_key(samples: Any, position: int, keys: tuple[str, ...]) -> str | int | None:
    if isinstance(samples, Mapping):
        found = [key for key in keys if key in samples]
        return found[0] if len(found) == 1 else None
    return position if isinstance(samples, tuple | list) and len(samples) > position else None


def _as_labels(part: Any) -> Tensor | None:
    if not isinstance(part, Tensor) or part.is_floating_point() or part.is_complex() or part.ndim == 0:
        return None
    if part.ndim == 1 and part.dtype == torch.int64:
        return part
    return part.flatten().to(torch.int64) if part.numel() == len(part) else None
