"""What a network learns to give: the loss and the metric of each item.

An item's target is apart from its label, the integer that groups it for balancing and reports.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from replaybench.errors import ReplayBenchError


class Classification:
    """A target is a position among the logits, or a probability for each."""

    def of(self, dataset: Any) -> np.ndarray:
        """Every row's target."""
        return dataset.y.astype(np.int64)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self._loss(logits, targets, "none")

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean of `losses`."""
        return self._loss(logits, targets, "mean")

    def outcomes(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Whether each item is right. The metric is their mean. An item with no class to choose from is wrong."""
        return (scores.argmax(1) == targets) & np.isfinite(scores.max(1))

    def beside(self, logits: Tensor, targets: np.ndarray | Tensor) -> Tensor:
        """The targets on the logits' device. Those that come from the host may be a user's, and are checked."""
        if isinstance(targets, np.ndarray):
            if len(outside := targets[(targets < 0) | (targets >= logits.shape[-1])]):
                raise ReplayBenchError(
                    f"label {outside[0]} is not one of the model's {logits.shape[-1]} outputs; "
                    "map labels to output positions with ReplayBuffer(labels=lambda samples: ...)"
                )
            targets = torch.from_numpy(targets)
        return targets if targets.device == logits.device else targets.to(logits.device)

    def _loss(self, logits: Tensor, targets: Tensor, reduction: str) -> Tensor:
        return functional.cross_entropy(logits, targets, reduction=reduction)


def are_probabilities(targets: Any) -> bool:
    """One-hot and soft labels are. Multi-label and regression targets are not."""
    rows = targets.double()
    return bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 0.02).all())


CLASSIFICATION = Classification()
