"""The parts of `--preset best`, for use in your own loop."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from replaybench.errors import ReplayBenchError
from replaybench.selection.isolation import evaluation_copy, isolated, norm_layers
from replaybench.targets import CLASSIFICATION

__all__ = ["AveragedWeights", "NearestClassMean", "crop_and_flip", "reestimate_norm", "restricted_cross_entropy"]


def restricted_cross_entropy(logits: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
    """Cross-entropy with the softmax over `classes` alone, which may repeat.

    ER-ACE passes the new batch's own labels for the new batch, and all the classes seen so far for replay.
    """
    mask = logits.new_full(logits.shape[1:], -torch.inf).index_fill_(0, classes.to(logits.device, torch.int64), 0)
    return CLASSIFICATION.loss(logits + mask, labels)


def crop_and_flip(images: Tensor, rng: np.random.Generator, crop: int = 4, flip: bool = True) -> Tensor:
    """Shift each (C, H, W) image by up to `crop` pixels, filling with zeros, and mirror half of them."""
    if images.ndim != 4:
        raise ReplayBenchError(f"images must be shaped (samples, C, H, W), not {tuple(images.shape)}")
    if crop < 0:
        raise ReplayBenchError(f"crop must be 0 or more, not {crop}")
    drawn = draw_crops_and_flips(rng, len(images), crop, flip)
    moved = {name: torch.from_numpy(own).to(images.device, non_blocking=images.is_cuda) for name, own in drawn.items()}
    return cropped_and_flipped(images, crop, **moved)


def draw_crops_and_flips(rng: np.random.Generator, n: int, crop: int, flip: bool) -> dict[str, np.ndarray]:
    corners = {"corners": rng.integers(2 * crop + 1, size=(2, n))} if crop else {}
    return corners | ({"mirrored": rng.random((n, 1, 1, 1)) < 0.5} if flip else {})


def cropped_and_flipped(
    images: Tensor, crop: int, corners: Tensor | None = None, mirrored: Tensor | None = None
) -> Tensor:
    n, _, height, width = images.shape
    if corners is not None:
        windows = functional.pad(images, (crop,) * 4).unfold(2, height, 1).unfold(3, width, 1)
        images = windows[torch.arange(n, device=images.device), :, corners[0], corners[1]]
    return images if mirrored is None else torch.where(mirrored, images.flip(3), images)


class AveragedWeights:
    """A moving average of a model's weights and statistics, in `model`. The starting weights get no share of it."""

    def __init__(self, model: nn.Module, rate: float) -> None:
        if not 0 < rate <= 1:
            raise ReplayBenchError(f"the averaging rate must be above 0 and at most 1, not {rate}")
        self.model = evaluation_copy(model)
        self._live, self._rate, self._updates = model, rate, 0

    def update(self) -> None:
        """Call after each optimiser step."""
        blend(self.model, self._live, self.next_share())

    def next_share(self) -> float:
        self._updates += 1
        return self._rate / (1 - (1 - self._rate) ** self._updates)

    def state_dict(self) -> dict[str, Any]:
        return {"format": 1, "updates": self._updates, "model": self.model.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format") != 1:
            raise ReplayBenchError(f"these averaged weights have format {state.get('format')}; this release reads 1")
        self.model.load_state_dict(state["model"])
        self._updates = state["updates"]


@torch.no_grad()
def blend(average: nn.Module, model: nn.Module, share: float | Tensor) -> None:
    """Moves `average` this share of the way to `model`."""
    (averaged, copied), (live, others) = _averaged_and_copied(average), _averaged_and_copied(model)
    if isinstance(share, Tensor):
        shares = {dtype: share.to(dtype) for dtype in {weight.dtype for weight in averaged}}
        torch._foreach_lerp_(averaged, live, [shares[weight.dtype] for weight in averaged])
    else:
        torch._foreach_lerp_(averaged, live, float(share))
    if copied:
        torch._foreach_copy_(copied, others)


def _averaged_and_copied(model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """Buffers other than running statistics are counters and masks, whose average means nothing."""
    averaged: list[Tensor] = [weight for weight in model.parameters() if weight.is_floating_point()]
    copied: list[Tensor] = []
    for name, buffer in model.named_buffers():
        (averaged if name.endswith(("running_mean", "running_var")) else copied).append(buffer)
    return averaged, copied


@torch.no_grad()
def reestimate_norm(model: nn.Module, inputs: Tensor | Iterable[Tensor]) -> nn.Module:
    """A copy of the model, in evaluation mode, whose batch-norm statistics are those of `inputs`."""
    model, seen = evaluation_copy(model), 0
    layers = norm_layers(model)
    momenta = [layer.momentum for layer in layers]
    for layer in layers:
        layer.reset_running_stats()
    if isinstance(inputs, Tensor):
        # Strides, unlike runs, mix the classes of a buffer that is sorted by them.
        count = math.ceil(len(inputs) / 100)
        inputs = [inputs[start::count] for start in range(count)]
    with isolated(model, "update"):
        for batch in filter(len, inputs if layers else ()):
            seen += len(batch)
            for layer in layers:
                layer.momentum = len(batch) / seen
            model(batch)
    if layers and not seen:
        raise ReplayBenchError("there are no inputs to estimate the statistics from")
    for layer, momentum in zip(layers, momenta, strict=True):
        layer.momentum = momentum
    return model


class NearestClassMean:
    """Predicts the class whose mean normalised feature is nearest. A class without samples is never predicted."""

    def __init__(self, features: Tensor, labels: Tensor) -> None:
        if features.ndim != 2 or labels.shape != features.shape[:1] or not len(labels):
            raise ReplayBenchError(
                "class means need features shaped (samples, features) and a label for each, "
                f"not {tuple(features.shape)} and {tuple(labels.shape)}"
            )
        self.classes, positions = labels.to(features.device).unique(return_inverse=True)
        sums = functional.one_hot(positions).T.to(features) @ functional.normalize(features)
        self.means = functional.normalize(sums)

    def similarities(self, features: Tensor) -> Tensor:
        """Shaped (samples, len(classes))."""
        return functional.normalize(features) @ self.means.T

    def __call__(self, features: Tensor) -> Tensor:
        return self.classes[self.similarities(features).argmax(1)]
