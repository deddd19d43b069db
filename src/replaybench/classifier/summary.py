"""All that the classifier keeps of its samples: `slda`'s sums, for classes that come and go."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from replaybench.classifier.labels import joined
from replaybench.classifier.rule import Rule, variances_of_columns
from replaybench.errors import ReplayBenchError
from replaybench.methods.moments import WIDEST, Discriminant

_BLOCK = 2048
_ROUNDING = 1e-13  # Of a sum in float64, with room for the errors of many additions.
# An encoder's last digits depend on the batch and the device. No variance below this, over all features, is trusted.
_ENCODERS_NOISE = 1e-4
_TOLERANCE = 0.01  # By how much of a typical sample the sums may be impossible after forgetting.


@dataclass(frozen=True, eq=False)
class Summary:
    """It never changes, so a call that fails leaves the earlier one whole."""

    classes: np.ndarray
    moments: Discriminant  # Of the features less `origin`, with a row for each of the classes.
    origin: Tensor  # The mean of all features. Without it, rounding would swamp a column such as a timestamp.
    residue: Tensor  # For each feature, the most that rounding can have left of the forgotten samples' squares.
    is_embedding: bool  # Only a sample's direction counts, and all features have the same unit.

    @classmethod
    def empty(cls, classes: np.ndarray, inputs: int, random_features: int, is_embedding: bool) -> "Summary":
        if (width := random_features or inputs) > WIDEST:
            raise ReplayBenchError(
                f"the classifier takes at most {WIDEST:,} features, not {width:,}; "
                "use fewer columns, or random_features=2000"
            )
        moments = Discriminant(inputs, len(classes), 0, random_features, torch.Generator().manual_seed(0))
        moments.bandwidth.fill_(1)  # Embeddings get unit length, so this need not be taken from any data.
        zeros = torch.zeros(width, dtype=torch.float64)
        return cls(classes, moments, zeros, zeros, is_embedding)

    @property
    def counts(self) -> np.ndarray:
        return self.moments.counts.numpy().astype(np.int64)

    def with_samples(self, x: np.ndarray, labels: np.ndarray) -> "Summary":
        summary = self._copy_for(joined(self.classes, labels))
        if not self.counts.any():
            summary = replace(summary, origin=next(self._blocks(x[:1]))[0])
        summary._add(x, labels, times=1)
        return summary._centred()

    def without_samples(self, x: np.ndarray, labels: np.ndarray) -> "Summary":
        removed = self._counts_to_remove(labels)
        summary = self._copy_for(self.classes)
        summary._add(x, labels, times=-1)
        is_gone = summary.counts == 0
        left_over = (summary.moments.sums.numpy()[is_gone] ** 2 / (self._variances + self._noise())).mean(1)
        if (is_wrong := left_over > _TOLERANCE**2 * removed[is_gone]).any():
            raise _never_learned(f"these are not the samples that class {self.classes[is_gone][is_wrong][0]} learned")
        # Only the order of magnitude is kept, since the exact value would tell what was forgotten.
        residue = 10 ** (_ROUNDING * self.moments.products.diagonal().clamp(min=0)).log10().ceil()
        summary = replace(summary._copy_for(self.classes[~is_gone]), residue=residue.maximum(self.residue))._centred()
        # An encoder's noise is as large as the samples were, even if hardly any remain.
        if not is_gone.all() and not summary._is_possible((self if self.is_embedding else summary)._variances):
            raise _never_learned("some of these samples were not learned under these labels, or are forgotten already")
        return summary

    def predictions(self, x: np.ndarray) -> np.ndarray:
        return self.classes[np.concatenate([self._rule.scores(block.numpy()).argmax(1) for block in self._blocks(x)])]

    def probabilities(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([self._rule.probabilities(block.numpy()) for block in self._blocks(x)])

    @cached_property
    def _rule(self) -> Rule:
        return Rule(self.counts, self.moments.means().numpy(), self.moments.scatter().numpy(), self._variances)

    @cached_property
    def _variances(self) -> np.ndarray:
        """A cautious guess at each feature's variance within a class. It is 0 for a feature that never varied."""
        total = self.moments.products.diagonal().numpy()
        within = total - (self.moments.sums * self.moments.means()).sum(0).numpy()
        samples, classes = self.counts.sum(), len(self.classes)
        if not self.is_embedding:
            return variances_of_columns(within, np.where(total > self._noise(), total, 0), samples, classes)
        # All samples' variance counts as one more observation, so that classes of one sample have a scale too.
        shared = (within.mean() + total.mean() / max(samples - 1, 1)) / (samples - classes + 1)
        return np.full(len(total), max(shared, _ENCODERS_NOISE / len(total)))

    def _noise(self) -> np.ndarray:
        """For each feature, a sum of squares that rounding alone can give. It is never 0, so it can divide."""
        return (self.residue + self.moments.counts.sum() * (_ROUNDING * self.origin) ** 2).numpy() + 1e-100

    def _blocks(self, x: np.ndarray) -> Iterator[Tensor]:
        for start in range(0, len(x), _BLOCK):
            rows = torch.from_numpy(np.array(x[start : start + _BLOCK], np.float64))
            yield self.moments.features(normalize(rows) if self.is_embedding else rows, is_learning=False) - self.origin

    def _copy_for(self, classes: np.ndarray) -> "Summary":
        """A copy with a row for each of these sorted classes, which the caller may still change."""
        moments = copy.deepcopy(self.moments)
        _, old, new = np.intersect1d(self.classes, classes, return_indices=True)
        moments.counts = moments.counts.new_zeros(len(classes))
        moments.sums = moments.sums.new_zeros(len(classes), len(self.origin))
        moments.counts[new], moments.sums[new] = self.moments.counts[old], self.moments.sums[old]
        return replace(self, classes=classes, moments=moments)

    def _add(self, x: np.ndarray, labels: np.ndarray, times: int) -> None:
        rows = torch.from_numpy(np.searchsorted(self.classes, labels))
        for features, their_rows in zip(self._blocks(x), rows.split(_BLOCK), strict=True):
            self.moments.add(features, their_rows, times)
        if not self.moments.products.diagonal().isfinite().all():
            raise ReplayBenchError("X holds values whose squares do not fit a float; scale them down")

    def _centred(self) -> "Summary":
        origin = self.origin + self.moments.sums.sum(0) / self.moments.counts.sum().clamp(min=1)
        self.moments.rescale(torch.ones_like(origin), self.origin - origin)  # The origin's move, as it was rounded.
        return replace(self, origin=origin)

    def _counts_to_remove(self, labels: np.ndarray) -> np.ndarray:
        if len(unknown := np.setdiff1d(joined(self.classes, labels), self.classes)):
            raise _never_learned(f"there is no class {unknown[0]}")
        removed = np.bincount(np.searchsorted(self.classes, labels), minlength=len(self.classes))
        if (removed > self.counts).any():
            row = (removed > self.counts).argmax()
            raise _never_learned(f"class {self.classes[row]} has {self.counts[row]:,} samples, not {removed[row]:,}")
        return removed

    def _is_possible(self, variances: np.ndarray) -> bool:
        """Whether some samples have these sums. Taking out a stranger can leave a negative variance."""
        scatter = self.moments.scatter()
        scatter.diagonal().add_(torch.from_numpy(len(variances) * (_TOLERANCE * variances + self._noise())))
        return not torch.linalg.cholesky_ex(scatter).info


def _never_learned(cause: str) -> ReplayBenchError:
    return ReplayBenchError(f"nothing was forgotten: {cause}")
