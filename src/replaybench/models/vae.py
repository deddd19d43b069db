"""A variational auto-encoder. In the conditional form the decoder alone is told the class."""

from typing import Any

from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from replaybench.models.generators import ImageGenerator, Objective, convolutional_pair, dense_pair
from replaybench.spec import Spec


class VAE(ImageGenerator):
    reads = ("vae_latent", "vae_lr")

    def __init__(self, settings: Spec, shape: tuple[int, ...], classes: int, is_dense: bool) -> None:
        super().__init__(settings, shape, classes, is_dense)
        self.latent, self.lr = settings.vae_latent, settings.vae_lr
        layout = shape, 2 * self.latent, self.latent + classes, nn.ReLU
        self.encoder, self.decoder = dense_pair(*layout, width=400) if is_dense else convolutional_pair(*layout)

    @classmethod
    def defaults(cls, is_dense: bool) -> dict[str, Any]:
        return {} if is_dense else {"vae_latent": 32, "vae_lr": 0.001}

    def objectives(self) -> dict[str, Objective]:
        return {"vae": Objective(self.losses, list(self.parameters()))}

    def losses(self, pixels: Tensor, labels: Tensor, rng: Generator) -> Tensor:
        """The negative evidence lower bound."""
        mean, log_variance = self.encoder(pixels).chunk(2, dim=1)
        codes = mean + self.noise(len(pixels), rng, pixels.device) * (log_variance / 2).exp()
        logits = self.pixel_logits(self.decoder, codes, labels)
        misfit = functional.binary_cross_entropy_with_logits(logits, pixels, reduction="none").flatten(1).sum(1)
        return misfit + (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2

    def reconstruct(self, pixels: Tensor, labels: Tensor) -> Tensor:
        return self.decode(self.encoder(pixels)[:, : self.latent], labels)
