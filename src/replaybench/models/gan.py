"""Adversarial generators. In the conditional form the discriminator has a score for each class."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import softplus

from replaybench.models.generators import ImageGenerator, Objective, convolutional_pair, dense_pair
from replaybench.spec import Spec

_WIDTH = 128
_AVERAGING_RATE = 0.04
_DARK = -2.0  # The logit of about a digit's mean pixel.
_PENALTY = 10


class GAN(ImageGenerator):
    """With the non-saturating loss (Goodfellow et al., 2014).

    The `player` trains against the discriminator. Its weights swing, so the decoder is their moving average.
    """

    reads = ("gan_latent", "gan_lr")
    betas = (0.0, 0.99)
    discriminator_steps = 1
    centres_pixels = True  # Without this, the player soon stops drawing thin digits.

    def __init__(self, settings: Spec, shape: tuple[int, ...], classes: int, is_dense: bool) -> None:
        super().__init__(settings, shape, classes, is_dense)
        self.latent, self.lr = settings.gan_latent, settings.gan_lr
        layout = shape, classes or 1, self.latent + classes, partial(nn.LeakyReLU, 0.2)
        self.discriminator, self.player = dense_pair(*layout, _WIDTH) if is_dense else convolutional_pair(*layout)
        if is_dense:
            nn.init.constant_(self.player.get_parameter("2.bias"), _DARK)
        self.decoder = copy.deepcopy(self.player).requires_grad_(False)

    @classmethod
    def defaults(cls, is_dense: bool) -> dict[str, Any]:
        return {"generator_steps": 400}  # A GAN learns nothing in the few steps of a short stream.

    def objectives(self) -> dict[str, Objective]:
        return {
            "discriminator": Objective(self.discriminator_losses, list(self.discriminator.parameters())),
            "player": Objective(self.player_losses, list(self.player.parameters()), every=self.discriminator_steps),
        }

    def after_step(self) -> None:
        for averaged, live in zip(self.decoder.parameters(), self.player.parameters(), strict=True):
            averaged.lerp_(live.detach(), _AVERAGING_RATE)

    def discriminator_losses(self, pixels: Tensor, labels: Tensor, rng: Generator) -> Tensor:
        with torch.no_grad():
            fakes = self._fakes(labels, rng)
        real, fake = self._scores(torch.cat([pixels, fakes]), labels.repeat(2)).chunk(2)
        return softplus(-real) + softplus(fake)

    def player_losses(self, pixels: Tensor, labels: Tensor, rng: Generator) -> Tensor:
        return softplus(-self._scores(self._fakes(labels, rng), labels))

    def _fakes(self, labels: Tensor, rng: Generator) -> Tensor:
        return self.pixel_logits(self.player, self.noise(len(labels), rng, labels.device), labels).sigmoid()

    def _scores(self, pixels: Tensor, labels: Tensor) -> Tensor:
        scores = self.discriminator(2 * pixels - 1 if self.centres_pixels else pixels)
        return (scores.gather(1, labels[:, None]) if self.classes else scores)[:, 0]


class WassersteinGAN(GAN):
    """With a gradient penalty (Gulrajani et al., 2017)."""

    betas = (0.0, 0.9)
    discriminator_steps = 5
    centres_pixels = False

    @classmethod
    def defaults(cls, is_dense: bool) -> dict[str, Any]:
        return super().defaults(is_dense) | {"gan_lr": 0.005}

    def discriminator_losses(self, pixels: Tensor, labels: Tensor, rng: Generator) -> Tensor:
        with torch.no_grad():
            fakes = self._fakes(labels, rng)
        real, fake = self._scores(torch.cat([pixels, fakes]), labels.repeat(2)).chunk(2)
        share = torch.from_numpy(rng.random((len(pixels), 1, 1, 1), np.float32)).to(pixels.device)
        between = fakes.lerp(pixels, share.requires_grad_())  # The FLOP counter cannot take a leaf's gradient.
        (slope,) = torch.autograd.grad(self._scores(between, labels).sum(), between, create_graph=True)
        return fake - real + _PENALTY * (slope.flatten(1).norm(dim=1) - 1).square()

    def player_losses(self, pixels: Tensor, labels: Tensor, rng: Generator) -> Tensor:
        return -self._scores(self._fakes(labels, rng), labels)
