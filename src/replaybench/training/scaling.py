"""From samples as a data set holds them to what a network takes. A saved model keeps every field."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_USUAL_SPREADS = 4


@dataclass
class Scaling:
    kind: str  # That of the data set.
    colour_mean: Tensor | None = None  # Both are shaped (3, 1, 1). Grey images have neither, and stay in [0, 1].
    colour_spread: Tensor | None = None
    fill: Tensor | None = None  # What stands in for each missing feature.
    moments: Tensor | None = None  # Each feature's mean, and then each one's spread.
    tames: bool = True

    def __call__(self, raw: Tensor) -> Tensor:
        if self.kind == "tokens":
            return raw.long()
        if self.kind == "features":
            raw = raw if self.fill is None else torch.where(raw.isnan(), self.fill, raw)
            if self.moments is None:
                return raw
            standard = (raw - self.moments[0]) / self.moments[1]
            return tamed(standard) if self.tames else standard
        if self.kind == "puzzles":
            return (255 - raw).float().div_(255)
        return self.from_pixels(raw.float().div_(255))

    def from_pixels(self, pixels: Tensor) -> Tensor:
        if self.colour_mean is None or self.colour_spread is None:
            return pixels
        return (pixels - self.colour_mean) / self.colour_spread

    def to_pixels(self, x: Tensor) -> Tensor:
        if self.colour_mean is None or self.colour_spread is None:
            return x
        return x * self.colour_spread + self.colour_mean


def moved(images: Tensor, origins: Tensor) -> Tensor:
    """Pixel p of image i is taken from its pixel `origins[i, p]`. One past the last pixel stands for black."""
    planes = functional.pad(images.flatten(2), (0, 1))
    return planes.gather(2, origins[:, None].expand(-1, images.shape[1], -1)).view(images.shape)


def tamed(standard: Tensor) -> Tensor:
    """Beyond four spreads, values grow only by their logarithm.

    A column that hardly varied in the first task would otherwise make later ones diverge.
    """
    usual = standard.clamp(-_USUAL_SPREADS, _USUAL_SPREADS)
    return usual + standard.sign() * (standard - usual).abs().log1p()
