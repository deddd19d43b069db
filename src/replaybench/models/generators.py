"""What generative replay asks of a generator, and the networks that generators are made of."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from replaybench.spec import Spec


@dataclass(frozen=True)
class Objective:
    losses: Callable[[Tensor, Tensor, Generator], Tensor]  # Of each image, from pixels and labels.
    weights: list[Tensor]
    every: int = 1  # It is minimised once in this many steps.


class ImageGenerator(nn.Module):
    """Works on pixels in [0, 1]. With no `classes` it is unconditional, and ignores all labels."""

    reads: tuple[str, ...] = ()  # Settings that apply only to generators that read them.
    decoder: nn.Module
    latent: int  # The size of a code.
    lr: float
    betas = (0.9, 0.999)

    def __init__(self, settings: Spec, shape: tuple[int, ...], classes: int, is_dense: bool) -> None:
        """`is_dense` says that the images are small and grey, so that they need no convolutions."""
        super().__init__()
        self.shape, self.classes = shape, classes

    @classmethod
    def defaults(cls, is_dense: bool) -> dict[str, Any]:
        return {}

    def objectives(self) -> dict[str, Objective]:
        """Each takes its own step of Adam, in this order."""
        raise NotImplementedError

    def after_step(self) -> None:
        pass

    def reconstruct(self, pixels: Tensor, labels: Tensor) -> Tensor | None:
        return None

    def decode(self, codes: Tensor, labels: Tensor) -> Tensor:
        return self.pixel_logits(self.decoder, codes, labels).sigmoid()

    def pixel_logits(self, decoder: nn.Module, codes: Tensor, labels: Tensor) -> Tensor:
        if self.classes:
            codes = torch.cat([codes, labels[:, None] == torch.arange(self.classes, device=codes.device)], 1)
        return decoder(codes)[..., : self.shape[1], : self.shape[2]]

    def noise(self, n: int, rng: Generator, device: torch.device) -> Tensor:
        return torch.from_numpy(rng.standard_normal((n, self.latent), np.float32)).to(device)


Activation = Callable[[], nn.Module]


def dense_pair(
    shape: tuple[int, ...], outputs: int, inputs: int, activation: Activation, width: int
) -> tuple[nn.Module, nn.Module]:
    """A network from images to so many `outputs`, and one from so many `inputs` to images."""
    pixels = math.prod(shape)
    return (
        nn.Sequential(nn.Flatten(), nn.Linear(pixels, width), activation(), nn.Linear(width, outputs)),
        nn.Sequential(nn.Linear(inputs, width), activation(), nn.Linear(width, pixels), nn.Unflatten(1, shape)),
    )


def convolutional_pair(
    shape: tuple[int, ...], outputs: int, inputs: int, activation: Activation
) -> tuple[nn.Module, nn.Module]:
    widths = [shape[0], 32, 64, 64]
    smallest = (widths[-1], math.ceil(shape[1] / 8), math.ceil(shape[2] / 8))
    steps = list(itertools.pairwise(widths))
    down = [layer for few, many in steps for layer in (nn.Conv2d(few, many, 3, 2, 1), activation())]
    up = [layer for few, many in steps[::-1] for layer in (activation(), nn.ConvTranspose2d(many, few, 4, 2, 1))]
    return (
        nn.Sequential(*down, nn.Flatten(), nn.Linear(math.prod(smallest), outputs)),
        nn.Sequential(nn.Linear(inputs, math.prod(smallest)), nn.Unflatten(1, smallest), *up),
    )
