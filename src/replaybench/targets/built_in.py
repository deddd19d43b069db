"""Classes, quantities, tags and next tokens as targets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from replaybench.errors import ReplayBenchError
from replaybench.targets.base import Target


class Classification(Target):
    """A target is a position among the logits, or a probability for each. An outcome is whether the item is right."""

    summary = "one of several classes, judged by accuracy"
    is_loss, has_classes, words = False, True, "accuracy"

    def of(self, dataset: Any) -> np.ndarray:
        return dataset.y.astype(np.int64)

    def width(self, dataset: Any) -> int:
        return len(dataset.class_names)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits, targets, reduction="none")

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits, targets)

    def outcomes(self, logits: Tensor, targets: Tensor) -> Tensor:
        """An item whose logits are all masked out counts as wrong."""
        return (logits.argmax(1) == targets) & logits.amax(1).isfinite()

    def packed(self, outcomes: np.ndarray) -> bytes:
        return np.packbits(outcomes).tobytes()

    def unpacked(self, content: bytes, count: int) -> np.ndarray:
        return np.unpackbits(np.frombuffer(content, np.uint8), count=count) > 0

    def beside(self, logits: Tensor, targets: np.ndarray | Tensor) -> Tensor:
        """NumPy targets may come from a user's buffer, so their range is checked."""
        if isinstance(targets, np.ndarray) and len(outside := targets[(targets < 0) | (targets >= logits.shape[-1])]):
            raise ReplayBenchError(
                f"label {outside[0]} is not one of the model's {logits.shape[-1]} outputs; "
                "map labels to output positions with ReplayBuffer(labels=lambda samples: ...)"
            )
        return super().beside(logits, targets)


def _adam_unless_asked(given: Mapping[str, Any], sgd_rate: float) -> dict[str, Any]:
    wants_sgd = given.get("optimizer", "sgd" if "momentum" in given else "adam") == "sgd"
    return {"lr": sgd_rate} if wants_sgd else {"optimizer": "adam", "lr": 0.001}


class Regression(Target):
    summary = "one or more quantities, judged by squared error"
    words = "squared error in units of the training variance"
    is_standardized = True

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return _adam_unless_asked(given, sgd_rate=0.01)  # SGD diverges easily on correlated columns.

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits - targets).square().mean(1)


class MultiLabel(Target):
    summary = "any number of tags, judged by binary cross-entropy"
    words = "binary cross-entropy"
    has_tags = True
    allowed = "0 or 1"

    def allows(self, values: np.ndarray) -> np.ndarray:
        return np.isin(values, (0, 1))

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return _adam_unless_asked(given, sgd_rate=0.1)  # SGD learns a mean over many labels slowly.

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none").mean(1)


class NextToken(Target):
    """Sequences are of one length, so the mean over items is the mean over tokens."""

    summary = "a text's next token, judged by loss per token"
    words = "loss per token"
    is_sequence = True
    samples_in_a_pass = 4  # Every token has a logit for each word of the vocabulary.
    shortlist = ("loss:hard",)

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"batch": 8, "memory": "unbounded", "replay_share": 0.25}  # The same share as ReplayTrainer's.

    def candidates(self, usual: int, batch: int, draw: int) -> int:
        # Scoring a sequence costs a third as much as training on it, so there are few candidates.
        return max(batch, 4 * draw)

    def of(self, dataset: Any) -> np.ndarray:
        return np.asarray(dataset.x)

    def width(self, dataset: Any) -> None:
        return None

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        # Shifting the targets rather than the logits avoids a large copy. The last position has nothing to predict.
        following = functional.pad(targets[:, 1:].long(), (0, 1), value=-100)
        losses = functional.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="none")
        return losses.view(following.shape)[:, :-1].mean(1)
