"""The metrics that a verdict can be on: their names, units and directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from replaybench import metrics
from replaybench.errors import ReplayBenchError, unknown_name


@dataclass(frozen=True)
class Metric:
    """A share is shown in percent. A loss, and a number from a user's own training, are shown as they are."""

    name: str
    words: str
    higher_is_better: bool = True
    kind: Literal["share", "loss", "own"] = "share"

    @property
    def is_share(self) -> bool:
        return self.kind == "share"

    @property
    def is_loss(self) -> bool:
        return self.kind == "loss"

    @property
    def is_own(self) -> bool:
        return self.kind == "own"

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def scale(self) -> int:
        return 100 if self.is_share else 1

    @property
    def default_within(self) -> float:
        """A point of accuracy, or a hundredth of a loss: 1% of perplexity, or of the targets' variance."""
        return self.scale / 100

    @property
    def heading(self) -> str:
        return self.words if self.is_own else self.words.capitalize() + " %" * self.is_share

    @property
    def unit(self) -> str:
        """As it follows a difference."""
        return f"points of {self.words}" if self.is_share else f"in {self.words}"


METRICS = {
    metric.name: metric
    for metric in (
        Metric("accuracy", "accuracy"),
        Metric("steady_accuracy", "steady accuracy"),
        Metric("forgetting", "forgetting", higher_is_better=False),
        Metric("omega", "omega"),
        Metric("average_accuracy", "average accuracy"),
        Metric("anytime_accuracy", "anytime accuracy"),
        Metric("worst_case_accuracy", "worst-case accuracy"),
        Metric("backward_transfer", "backward transfer"),
        Metric("forward_transfer", "forward transfer"),
        Metric("loss", "loss", False, "loss"),
        Metric("steady_loss", "steady loss", False, "loss"),
        Metric("old_loss", "old loss", False, "loss"),
        Metric("new_loss", "new loss", False, "loss"),
        Metric("loss_forgetting", "forgetting", False, "loss"),
        Metric("anytime_loss", "anytime loss", False, "loss"),
        Metric("averaged_weights_accuracy", "accuracy of averaged weights"),
        Metric("averaged_weights_loss", "loss of averaged weights", False, "loss"),
    )
}
# In results and plans before format 3, "steady" meant a test of averaged weights with fresh batch-norm statistics.
# No run measures that now.
RENAMED_IN_FORMAT_3 = {"steady_accuracy": "averaged_weights_accuracy", "steady_loss": "averaged_weights_loss"}
_CURRENT = [name for name in METRICS if name not in RENAMED_IN_FORMAT_3.values()]


def metric_named(text: object) -> Metric:
    """Hyphens may stand for underscores, and `_accuracy` may be left off."""
    name = str(text).replace("-", "_")
    if found := METRICS.get(name) or METRICS.get(f"{name}_accuracy"):
        return found
    raise unknown_name("metric", text, _CURRENT)


def metric_for(text: str | None, on_losses: bool) -> Metric:
    """The named metric, or else the final one, of runs that measure losses or of runs that measure accuracy."""
    metric = metric_named(text or ("loss" if on_losses else "accuracy"))
    metric = METRICS["loss_forgetting"] if on_losses and metric.name == "forgetting" else metric
    if metric.is_loss != on_losses:
        suitable = ", ".join(name for name in _CURRENT if METRICS[name].is_loss == on_losses)
        measured = "a loss" if on_losses else "accuracy"
        raise ReplayBenchError(
            f"the metric {metric.name} does not suit a target measured by {measured}; use {suitable}"
        )
    return metric


def figures_of(
    matrix: Sequence[Sequence[float]], curve: Sequence[Sequence[float]] | None, on_losses: bool
) -> dict[str, float]:
    """Every metric that follows from a run's matrix and, if it is given, from its curve's figures."""
    if on_losses:
        rows = np.array(matrix)
        found = {"loss": rows[-1].mean(), "loss_forgetting": (rows[-1] - rows.min(0)).mean()}
        found |= {"old_loss": rows[-1, :-1].mean(), "new_loss": rows[-1, -1]} if len(rows) > 1 else {}
        found |= {"anytime_loss": np.mean([np.mean(point) for point in curve])} if curve else {}
        return {name: float(value) for name, value in found.items()}
    of_matrix = [metrics.accuracy, metrics.forgetting, metrics.average_accuracy]
    if len(matrix) > 1:
        of_matrix += [metrics.backward_transfer, metrics.forward_transfer]
    of_curve = [metrics.anytime_accuracy, metrics.worst_case_accuracy] if curve else []
    points = [{"task": len(point) - 1, "accuracies": point} for point in curve or ()]
    return {f.__name__: f(matrix) for f in of_matrix} | {f.__name__: f(points) for f in of_curve}
