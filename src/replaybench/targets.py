"""What a network learns to give: the loss and the outcome of each item.

An item's target is apart from its label, the integer that groups it for balancing and reports.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from replaybench.errors import ReplayBenchError


class Target:
    """A test item's outcome is its loss, and the metric is their mean."""

    is_loss = True
    is_standardized = False
    words: str

    def of(self, dataset: Any) -> np.ndarray:
        """Every row's target."""
        return dataset.targets

    def width(self, dataset: Any) -> int | None:
        """The model's outputs for one item, unless the model decides."""
        return len(dataset.target_names)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.losses(logits, targets).mean()

    def outcomes(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.losses(logits, targets).float()

    def packed(self, outcomes: np.ndarray) -> bytes:
        return outcomes.astype("<f4").tobytes()

    def unpacked(self, content: bytes, count: int) -> np.ndarray:
        return np.frombuffer(content, "<f4", count)

    def beside(self, logits: Tensor, targets: np.ndarray | Tensor) -> Tensor:
        """The targets on the logits' device."""
        targets = torch.from_numpy(targets) if isinstance(targets, np.ndarray) else targets
        return targets if targets.device == logits.device else targets.to(logits.device)


class Classification(Target):
    """A target is a position among the logits, or a probability for each. An outcome is whether the item is right."""

    is_loss, words = False, "accuracy"

    def of(self, dataset: Any) -> np.ndarray:
        return dataset.y.astype(np.int64)

    def width(self, dataset: Any) -> int:
        return len(dataset.class_names)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits, targets, reduction="none")

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits, targets)

    def outcomes(self, logits: Tensor, targets: Tensor) -> Tensor:
        """An item with no class to choose from is wrong."""
        return (logits.argmax(1) == targets) & logits.amax(1).isfinite()

    def packed(self, outcomes: np.ndarray) -> bytes:
        return np.packbits(outcomes).tobytes()

    def unpacked(self, content: bytes, count: int) -> np.ndarray:
        return np.unpackbits(np.frombuffer(content, np.uint8), count=count) > 0

    def beside(self, logits: Tensor, targets: np.ndarray | Tensor) -> Tensor:
        """Targets that come from the host may be a user's, and are checked."""
        if isinstance(targets, np.ndarray) and len(outside := targets[(targets < 0) | (targets >= logits.shape[-1])]):
            raise ReplayBenchError(
                f"label {outside[0]} is not one of the model's {logits.shape[-1]} outputs; "
                "map labels to output positions with ReplayBuffer(labels=lambda samples: ...)"
            )
        return super().beside(logits, targets)


class Regression(Target):
    words = "squared error in units of the training variance"
    is_standardized = True

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits - targets).square().mean(1)


class MultiLabel(Target):
    words = "binary cross-entropy"

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none").mean(1)


class NextToken(Target):
    """Sequences are of one length, so the mean over items is the mean over tokens."""

    words = "loss per token"

    def of(self, dataset: Any) -> np.ndarray:
        return np.asarray(dataset.x)

    def width(self, dataset: Any) -> None:
        return None

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        # Shifting the targets spares a copy of the logits. The last position has nothing to predict.
        following = functional.pad(targets[:, 1:].long(), (0, 1), value=-100)
        losses = functional.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="none")
        return losses.view(following.shape)[:, :-1].mean(1)


def are_probabilities(targets: Any) -> bool:
    """One-hot and soft labels are. Multi-label and regression targets are not."""
    rows = targets.double()
    return bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 0.02).all())


CLASSIFICATION = Classification()
TARGETS = {"class": CLASSIFICATION, "regression": Regression(), "multi-label": MultiLabel(), "next-token": NextToken()}
