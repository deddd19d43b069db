"""A-GEM (Chaudhry et al., 2019): the new batch's gradient, without the part that would raise the replayed loss."""

import torch
from torch import Tensor

from replaybench.methods.base import Method, Step


class AveragedGEM(Method):
    summary = "one pass, with gradients projected so that they do not harm replayed samples (A-GEM)"
    ignores = ("loss_scale", "passes")
    needs_host = False

    def gradients(self, step: Step) -> Tensor:
        loss = step.new_loss()
        gradient = step.gradient(loss)
        if step.replay():
            gradient = projected(gradient, step.gradient(step.old_loss()))
        step.set_gradient(gradient)
        return loss


def projected(gradient: Tensor, reference: Tensor) -> Tensor:
    overlap, length = gradient @ reference, reference @ reference
    return gradient - torch.where((overlap < 0) & (length > 0), overlap / length, 0) * reference
