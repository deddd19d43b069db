"""SCR: the new and replayed samples and an augmented copy of both, pulled together by class."""

from types import MappingProxyType

import torch
from torch import Tensor
from torch.nn import functional

from replaybench.methods.base import Loss, Step


class Contrastive(Loss):
    summary = "supervised contrastive loss, tested by class means"
    outputs = 128  # There is no classifier: the last layer serves as the projection head.
    defaults = MappingProxyType({"predict": "ncm", "replay_batch": 100})
    reads, ignores = ("scr_head",), ("head",)
    needs_classes, needs_augmentation, needs_host = True, True, False

    def total(self, step: Step) -> Tensor:
        batches = [step.new, *step.replay()]
        views = [*map(step.unaugmented, batches), *batches]
        step.forward(*views)
        projections, labels = torch.cat([view.logits for view in views]), torch.cat([view.labels for view in views])
        return supervised_contrastive_loss(projections, labels, temperature=0.1)


def supervised_contrastive_loss(projections: Tensor, labels: Tensor, temperature: float) -> Tensor:
    directions = functional.normalize(projections)
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    log_shares = (directions @ directions.T / temperature).masked_fill(itself, -torch.inf).log_softmax(1)
    positives = (labels[:, None] == labels) & ~itself
    return -(log_shares.masked_fill(~positives, 0).sum(1) / positives.sum(1)).mean()
