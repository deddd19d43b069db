"""SCR's distortions and CutMix. Their random numbers are drawn by NumPy, and applied on the device."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

_TO_GREY = np.tile([0.299, 0.587, 0.114], (3, 1))
_ABOUT_GREY = np.cross(np.eye(3), np.ones(3)) / np.sqrt(3)  # A quarter turn of the colours about the grey axis.


def draw_distortions(rng: Generator, n: int, channels: int) -> dict[str, np.ndarray]:
    """A window of 20 to 100% of the area; colour jitter for 80% of the images; grey for 20%."""
    area, aspect = rng.uniform(0.2, 1, n), (4 / 3) ** rng.uniform(-1, 1, n)
    sides = np.sqrt(np.stack([area * aspect, area / aspect], 1)).clip(max=1)[..., None]
    windows = np.concatenate([sides * np.eye(2), (1 - sides) * rng.uniform(-1, 1, (n, 2, 1))], 2)
    brightness, contrast, saturation, hue = rng.uniform(-1, 1, (4, n, 1, 1)) * (rng.random((n, 1, 1)) < 0.8)
    colours = np.eye(channels)
    if channels == 3:
        is_grey = rng.random((n, 1, 1)) < 0.2
        colours = np.where(is_grey, _TO_GREY, colour_change(1 + 0.4 * saturation, 0.1 * hue))
    drawn = {"windows": windows, "contrast": 1 + 0.4 * contrast, "colours": (1 + 0.4 * brightness) * colours}
    return {name: values.astype(np.float32) for name, values in drawn.items()}


def colour_change(saturation: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Matrices that scale the saturation and turn the hue."""
    cosine, sine = np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)
    turned = cosine * np.eye(3) + sine * _ABOUT_GREY + (1 - cosine) / 3
    return turned @ (saturation * np.eye(3) + (1 - saturation) * _TO_GREY)


def distorted(pixels: Tensor, windows: Tensor, contrast: Tensor, colours: Tensor) -> Tensor:
    """For pixels from 0 to 1."""
    grid = functional.affine_grid(windows, list(pixels.shape), align_corners=False)
    flat = functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False).flatten(2)
    return (colours @ flat.mean((1, 2), keepdim=True).lerp(flat, contrast)).clamp(0, 1).view(pixels.shape)


def draw_cutmix(rng: Generator, n: int, height: int, width: int, chance: float) -> dict[str, np.ndarray]:
    """One box for the batch, with a uniform share of the area before the edges cut it. It may be empty."""
    side, spans = np.sqrt(rng.random()) * (rng.random() < chance), []
    for size in (height, width):
        offsets, half = np.arange(size) - rng.integers(size), int(size * side) // 2
        spans.append((-half <= offsets) & (offsets < half))
    return {"box": spans[0][:, None] & spans[1], "partners": rng.permutation(n)}


def cutmixed(images: Tensor, labels: Tensor, n_classes: int, box: Tensor, partners: Tensor) -> tuple[Tensor, Tensor]:
    """The images with their partners' pixels in the box, and each class's share of each image."""
    one_hot = (labels[:, None] == torch.arange(n_classes, device=labels.device)).float()
    return torch.where(box, images[partners], images), one_hot.lerp(one_hot[partners], box.float().mean())
