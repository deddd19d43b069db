"""The parts of `--preset best`, for use in your own loop, and helpers for a method of your own."""

import math
from collections.abc import Iterable, Mapping, Sized
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from replaybench.errors import ReplayBenchError, check_type, shown, whole
from replaybench.muon import Muon
from replaybench.selection.isolation import evaluation_copy, isolated, norm_layers, tensors_in
from replaybench.selection.layers import through_head
from replaybench.targets import CLASSIFICATION

__all__ = [
    "AveragedWeights",
    "Muon",
    "NearestClassMean",
    "crop_and_flip",
    "evaluation_copy",
    "output_layer",
    "reestimate_norm",
    "restricted_cross_entropy",
    "warp",
]


def restricted_cross_entropy(logits: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
    """Cross-entropy with the softmax over `classes` alone, which may repeat.

    For an asymmetric loss, pass the new batch's labels for the new batch, and all the classes so far for replay.
    """
    _check_tensors(logits=logits, labels=labels, classes=classes)
    is_soft = labels.shape == logits.shape and labels.is_floating_point()
    if not logits.is_floating_point() or not (is_soft or labels.dtype in (torch.int64, torch.uint8)):
        raise ReplayBenchError(f"logits must be floats and labels int64, not {logits.dtype} and {labels.dtype}")
    mask = logits.new_full(logits.shape[1:], -torch.inf).index_fill_(0, classes.to(logits.device, torch.int64), 0)
    return CLASSIFICATION.loss(logits + mask, labels)


def crop_and_flip(images: Tensor, rng: np.random.Generator, crop: int = 4, flip: bool = True) -> Tensor:
    """Shift each (C, H, W) image by up to `crop` pixels, filling with zeros, and mirror half of them."""
    _check_images(images)
    crop = whole("crop", crop, 0)
    check_type("flip", flip, int | np.bool_ | None, "True or False")
    if (crop and not hasattr(rng, "integers")) or (flip and not hasattr(rng, "random")):
        raise ReplayBenchError(f"rng must be a generator from numpy.random.default_rng, not {type(rng).__name__}")
    drawn = draw_crops_and_flips(rng, len(images), crop, flip)
    moved = {key: torch.from_numpy(part).to(images.device, non_blocking=images.is_cuda) for key, part in drawn.items()}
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


def warp(images: Tensor, rng: np.random.Generator, strength: float = 0.3) -> Tensor:
    """Turn, stretch and shear each (C, H, W) image about its centre, filling with zeros.

    Each entry of the image's 2x2 matrix differs from the identity's by a uniform amount of up to `strength`.
    """
    _check_images(images)
    check_type("rng", rng, np.random.Generator, "a generator from numpy.random.default_rng")
    if not images.is_floating_point():
        raise ReplayBenchError(f"images must be floats to be warped, not {images.dtype}")
    if not (isinstance(strength, Real) and 0 <= strength < 1):
        raise ReplayBenchError(f"strength must be at least 0 and below 1, not {shown(strength)}")
    return warped(images, torch.from_numpy(draw_warps(rng, len(images), strength)).to(images))


def draw_warps(rng: np.random.Generator, n: int, strength: float) -> np.ndarray:
    matrices = np.eye(2) + rng.uniform(-strength, strength, (n, 2, 2))
    return np.concatenate([matrices, np.zeros((n, 2, 1))], 2).astype(np.float32)


def warped(images: Tensor, matrices: Tensor) -> Tensor:
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)


class AveragedWeights:
    """A moving average of a model's weights and statistics, in `model`. The starting weights get no share of it."""

    def __init__(self, model: nn.Module, rate: float) -> None:
        check_type("model", model, nn.Module, "an nn.Module")
        if not (isinstance(rate, Real) or getattr(rate, "shape", None) == ()) or not 0 < rate <= 1:
            raise ReplayBenchError(f"the averaging rate must be above 0 and at most 1, not {shown(rate)}")
        self.model = evaluation_copy(model)
        self._live, self._rate, self._updates = model, rate, 0

    def update(self) -> None:
        """Call after each optimiser step."""
        blend(self.model, self._live, self.next_share())

    def next_share(self) -> float:
        self._updates += 1
        return self._rate / (1 - (1 - self._rate) ** self._updates)

    def state_dict(self) -> dict[str, Any]:
        """The average and the number of updates, as plain data for a checkpoint."""
        return {"format": 1, "updates": self._updates, "model": self.model.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what `state_dict` gave."""
        check_type("state", state, Mapping, "a dict")
        if state.get("format") != 1:
            raise ReplayBenchError(f"these averaged weights have format {state.get('format')}; this release reads 1")
        check_type("state['model']", state.get("model"), Mapping, "a dict")
        updates = whole("state['updates']", state.get("updates"), 0)
        self.model.load_state_dict(state["model"])
        self._updates = updates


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
    check_type("model", model, nn.Module, "an nn.Module")
    if isinstance(inputs, str | Mapping) or not (isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")):
        raise ReplayBenchError(f"inputs must be a tensor or an iterable of batches, not {type(inputs).__name__}")
    model, seen = evaluation_copy(model), 0
    layers = norm_layers(model)
    momenta = [layer.momentum for layer in layers]
    for layer in layers:
        layer.reset_running_stats()
    if isinstance(inputs, Tensor):
        # Batches are taken by strides, so that they mix the classes even if the inputs are sorted by class.
        count = math.ceil(len(inputs) / 100)
        inputs = [inputs[start::count] for start in range(count)]
    with isolated(model, "update"):
        for batch in inputs if layers else ():
            check_type("each batch", batch, Sized, "a tensor")
            if not len(batch):
                continue
            seen += len(batch)
            for layer in layers:
                layer.momentum = len(batch) / seen
            try:
                model(batch)
            except (TypeError, AttributeError):
                check_type("each batch", batch, Tensor, "the model's input alone")
                raise
            except ValueError as error:
                if len(batch) > 1:
                    raise
                raise ReplayBenchError(f"a batch of one sample has no statistics; give two or more: {error}") from error
    if layers and not seen:
        raise ReplayBenchError("there are no inputs to estimate the statistics from")
    for layer, momentum in zip(layers, momenta, strict=True):
        layer.momentum = momentum
    return model


class NearestClassMean:
    """Predicts the class whose mean normalised feature is nearest. A class without samples is never predicted."""

    def __init__(self, features: Tensor, labels: Tensor) -> None:
        _check_tensors(features=features, labels=labels)
        if features.ndim != 2 or labels.shape != features.shape[:1] or not len(labels):
            raise ReplayBenchError(
                "class means need features shaped (samples, features) and a label for each, "
                f"not {tuple(features.shape)} and {tuple(labels.shape)}"
            )
        if not features.is_floating_point():
            raise ReplayBenchError(f"features must be floats, not {features.dtype}")
        self.classes, positions = labels.to(features.device).unique(return_inverse=True)
        directions = functional.normalize(features)
        # Products add up in a fixed order on every device. Blocks keep them small with thousands of classes.
        blocks = torch.arange(len(self.classes), device=features.device).split(1024)
        sums = [(positions[:, None] == block).T.to(features) @ directions for block in blocks]
        self.means = functional.normalize(torch.cat(sums))

    def similarities(self, features: Tensor) -> Tensor:
        """Shaped (samples, len(classes))."""
        _check_tensors(features=features)
        if not features.is_floating_point() or features.ndim < 2 or features.shape[-1] != self.means.shape[1]:
            found = f"{features.dtype} shaped {tuple(features.shape)}"
            raise ReplayBenchError(f"features must be floats shaped (samples, {self.means.shape[1]}), not {found}")
        return functional.normalize(features) @ self.means.T

    def __call__(self, features: Tensor) -> Tensor:
        return self.classes[self.similarities(features).argmax(1)]


@torch.no_grad()
def output_layer(model: nn.Module, x: Tensor) -> nn.Linear:
    """The plain linear layer whose outputs are the model's logits, found by a pass over the inputs `x`."""
    check_type("model", model, nn.Module, "an nn.Module")
    _check_tensors(x=x)
    remedy = "the logits must come straight from one plain nn.Linear"

    def logits() -> Tensor:
        outputs = model(x)
        return outputs["logits"] if isinstance(outputs, Mapping) else tensors_in(outputs)[0]

    with isolated(model):
        seen = through_head(model, logits, remedy)
    layer = seen.heads[0]
    plain = functional.linear(seen.inputs[0], layer.weight, layer.bias)
    gives_logits = plain.shape == seen.logits.shape and torch.allclose(plain, seen.logits, atol=1e-5, equal_nan=True)
    if not (gives_logits and isinstance(layer.weight, nn.Parameter)):  # A parametrised weight is made anew each time.
        raise ReplayBenchError(f"the model's last layer has no row of weights that alone gives a logit; {remedy}")
    return layer


def _check_tensors(**values: Any) -> None:
    for name, value in values.items():
        check_type(name, value, Tensor, "a tensor")


def _check_images(images: Any) -> None:
    _check_tensors(images=images)
    if images.ndim != 4:
        raise ReplayBenchError(f"images must be shaped (samples, C, H, W), not {tuple(images.shape)}")
