"""The generators of generative replay: dense for small grey images, convolutional for the rest."""

import itertools
import math

from torch import Tensor, nn
from torch.nn import functional


class VAE(nn.Module):
    """Works on pixels in [0, 1]."""

    def __init__(self, shape: tuple[int, ...], latent: int, convolutional: bool) -> None:
        super().__init__()
        self.shape, self.latent = shape, latent
        self.encoder, self.decoder = (_convolutional if convolutional else _dense)(shape, latent)

    def forward(self, pixels: Tensor, noise: Tensor) -> Tensor:
        """The negative evidence lower bound of each image."""
        mean, log_variance = self.encoder(pixels).chunk(2, dim=1)
        logits = self._logits(mean + noise * (log_variance / 2).exp())
        misfit = functional.binary_cross_entropy_with_logits(logits, pixels, reduction="none").flatten(1).sum(1)
        return misfit + (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2

    def decode(self, codes: Tensor) -> Tensor:
        return self._logits(codes).sigmoid()

    def reconstruct(self, pixels: Tensor) -> Tensor:
        return self.decode(self.encoder(pixels)[:, : self.latent])

    def _logits(self, codes: Tensor) -> Tensor:
        return self.decoder(codes)[..., : self.shape[1], : self.shape[2]]


def _dense(shape: tuple[int, ...], latent: int, width: int = 400) -> tuple[nn.Module, nn.Module]:
    pixels = math.prod(shape)
    return (
        nn.Sequential(nn.Flatten(), nn.Linear(pixels, width), nn.ReLU(), nn.Linear(width, 2 * latent)),
        nn.Sequential(nn.Linear(latent, width), nn.ReLU(), nn.Linear(width, pixels), nn.Unflatten(1, shape)),
    )


def _convolutional(shape: tuple[int, ...], latent: int) -> tuple[nn.Module, nn.Module]:
    widths = [shape[0], 32, 64, 64]
    smallest = (widths[-1], math.ceil(shape[1] / 8), math.ceil(shape[2] / 8))
    steps = list(itertools.pairwise(widths))
    down = [layer for few, many in steps for layer in (nn.Conv2d(few, many, 3, 2, 1), nn.ReLU())]
    up = [layer for few, many in steps[::-1] for layer in (nn.ReLU(), nn.ConvTranspose2d(many, few, 4, 2, 1))]
    return (
        nn.Sequential(*down, nn.Flatten(), nn.Linear(math.prod(smallest), 2 * latent)),
        nn.Sequential(nn.Linear(latent, math.prod(smallest)), nn.Unflatten(1, smallest), *up),
    )
