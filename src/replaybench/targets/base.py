"""What a kind of target declares: the labels that it is read from, its loss, and the outcome of a test item.

An item's target is what the network learns to give. Its label is only the integer that groups it for balancing and
reports. The two are the same for classes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Target:
    """By default the labels are rows of numbers, and a test item's outcome is its loss. The metric is their mean."""

    summary: str  # For `replaybench list`.
    words: str  # What reports call the metric.
    is_loss = True  # Lower outcomes are better.
    is_standardized = False  # Training sees each column with mean 0 and variance 1.
    samples_in_a_pass: int | None = None  # A limit for outputs so large that only a few fit in memory.
    shortlist: tuple[str, ...] = ("loss:hard", "mir")  # The strategies that are worth trying first.

    # What the readers of arrays, tables and Python data need to know.
    has_classes = False  # Each label is a class, given as a name, a number or a one-hot row.
    has_tags = False  # Labels may also be lists of tags. Each tag becomes a column of 0 and 1.
    is_sequence = False  # There are no labels: a text is its own target, with logits at every position.
    allowed = "a finite float32"  # What `allows` accepts, for the message that refuses a label.

    def allows(self, values: np.ndarray) -> np.ndarray:
        """Whether each of these float32 labels is valid."""
        return np.isfinite(values)

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The default settings for this target. `given` holds those that the user chose."""
        return {}

    def candidates(self, usual: int, batch: int, draw: int) -> int:
        """How many items a strategy chooses among by default."""
        return usual

    def of(self, dataset: Any) -> np.ndarray:
        """Every row's target."""
        return dataset.targets

    def width(self, dataset: Any) -> int | None:
        """How many outputs the model needs for one item, or None if the model decides that itself."""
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
