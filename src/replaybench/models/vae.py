"""A variational auto-encoder. In the conditional form the decoder alone is told the class."""

from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from replaybench.models.generators import ImageGenerator, Objective, convolutional_pair, dense_pair
from replaybench.spec import Spec


class VAE(ImageGenerator):
    def __init__(self, settings: Spec, shape: tuple[int, ...], classes: int, is_dense: bool) -> None:
        super().__init__(shape, settings.vae_latent, classes)
        self.lr, layout = settings.vae_lr, (shape, 2 * self.latent, self.latent + classes, nn.ReLU)
        self.encoder, self.decoder = dense_pair(*layout, width=400) if is_dense else convolutional_pair(*layout)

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
