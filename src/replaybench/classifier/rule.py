"""From the sums to scores and probabilities: linear discriminants, corrected for classes with few samples.

Everything here is a function of the sums alone, so nothing depends on the order in which the samples came.
The constants were chosen on validation data, as docs/classifier.md describes.
"""

import numpy as np
from scipy.linalg import cholesky, lapack
from scipy.special import polygamma, softmax

_PRIOR_SAMPLES = 0.25  # For each feature. Uncorrelated features weigh in the covariance as this many samples would.
_MOST_BETWEEN = 100  # A class that lies far off may raise a column's guessed variance only so many times.
_TAIL = 20  # Added to squared distances, so that a table of few columns gets nearly a Gaussian's probabilities.


def variances_of_columns(within: np.ndarray, total: np.ndarray, samples: int, classes: int) -> np.ndarray:
    """Each column's variance within a class, from its sums of squares about the class means and about the mean."""
    variances, varies = np.zeros(len(total)), total > 0
    if samples < 2 or not varies.any():
        return variances
    within, total, freedom = within[varies], total[varies], samples - classes
    # All samples' variance counts as one more observation, so that classes of one sample have a scale too.
    overall = total / (samples - 1)
    is_measured = (within > 1e-9 * total) & (freedom > 0)
    observed = np.where(is_measured, within + np.minimum(overall, _MOST_BETWEEN * within / max(freedom, 1)), overall)
    logs = np.log(observed / (freedom + 1))
    # With few samples, variances differ by chance. Only the spread beyond that is kept.
    by_chance = polygamma(1, (samples - 1) / 2)
    kept = 1 - by_chance / max(logs.var(), by_chance)
    variances[varies] = np.exp(logs.mean() + kept * (logs - logs.mean()))
    return variances


class Rule:
    """It works on whitened features, in which the shared covariance is the identity."""

    def __init__(self, counts: np.ndarray, means: np.ndarray, scatter: np.ndarray, variances: np.ndarray) -> None:
        """Features whose variance is given as 0 are left out, and all are if there is only one class."""
        self._used = np.flatnonzero(variances) if len(counts) > 1 else np.arange(0)
        width, classes, freedom = len(self._used), len(counts), counts.sum() - len(counts)
        if width < len(variances):
            means, scatter = means[:, self._used], scatter[np.ix_(self._used, self._used)]
        self._centre = means.mean(0)
        self._whitening, spread = _whitening_and_spread(scatter, variances[self._used], freedom)
        whitened = (means - self._centre) @ self._whitening
        lengths = (whitened**2).sum(1)
        self._weights = self._whitening @ whitened.T
        self._offsets = _offsets(lengths, spread / counts, counts)
        self._typical_distance = spread or width
        # With many features, a Gaussian's probabilities are all 0 or 1. They are softened until the usual gap between
        # two classes' scores gives the odds that were seen to hold. A table of few columns needs little of that.
        gap = np.median(lengths) * classes / max(classes - 1, 1)
        self._temperature = np.clip(gap / (5 + 2 * np.log(classes)), 1, 1 + width / 10)

    def scores(self, features: np.ndarray) -> np.ndarray:
        return (features[:, self._used] - self._centre) @ self._weights - self._offsets

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        """As under Student's t, they grow more even the farther a sample lies from the nearest class."""
        scores = self.scores(features)
        lengths = (((features[:, self._used] - self._centre) @ self._whitening) ** 2).sum(1)
        distances = np.maximum(lengths - 2 * scores.max(1), 0)
        remoteness = (distances + self._typical_distance + _TAIL) / (2 * self._typical_distance + _TAIL)
        return softmax(scores / (self._temperature * remoteness[:, None]), axis=1)


def _whitening_and_spread(scatter: np.ndarray, variances: np.ndarray, freedom: int) -> tuple[np.ndarray, float]:
    """The spread is the squared distance that a new sample is expected to have from its class's true mean."""
    if not (width := len(variances)):
        return scatter, 0
    prior = _PRIOR_SAMPLES * width
    covariance = scatter / (freedom + prior) if freedom else np.zeros_like(scatter)
    ridge = variances * prior / (freedom + prior)
    covariance[np.diag_indices(width)] += ridge
    whitening, _ = lapack.dtrtri(cholesky(covariance.T, overwrite_a=True, check_finite=False), overwrite_c=True)
    # The learned samples lie nearer than new ones will. This corrects for that as generalised cross-validation does.
    fitted = width - np.einsum("ij,ij->i", whitening, whitening) @ ridge
    return whitening, max(fitted, 0) * (freedom + prior) / max(freedom - fitted, 0.1) if freedom else 0


def _offsets(lengths: np.ndarray, errors: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Plain LDA subtracts half of each mean's squared length, and then hardly ever predicts a class of few samples.

    That length includes the mean's own error, whose expected square is given. So the error is taken off, and where it
    is large the length is drawn toward the typical one. The centre is the mean of the means, and shares their errors.
    """
    classes = len(counts)
    of_centre = errors.sum() / classes**2
    excess = errors * (1 - 2 / classes) + of_centre
    typical = max(np.average(lengths - excess, weights=counts), lengths.mean() / 10)
    doubt = np.divide(excess**2, typical**2 + excess**2, out=np.zeros(classes), where=excess > 0)
    return ((1 - doubt) * (lengths - excess) + doubt * typical) / 2 - (errors / classes - of_centre)
