"""The metrics that a verdict can be on: their names and directions."""

from dataclasses import dataclass

from replaybench.errors import unknown_name


@dataclass(frozen=True)
class Metric:
    """The benchmark's own are shares, and are shown in percent. A user's is shown as it is."""

    name: str
    words: str
    higher_is_better: bool = True
    is_share: bool = True

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def scale(self) -> int:
        return 100 if self.is_share else 1

    @property
    def heading(self) -> str:
        return f"{self.words.capitalize()} %" if self.is_share else self.words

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
    )
}


def metric_named(text: object) -> Metric:
    """Hyphens may stand for underscores, and `_accuracy` may be left off."""
    name = str(text).replace("-", "_")
    if found := METRICS.get(name) or METRICS.get(f"{name}_accuracy"):
        return found
    raise unknown_name("metric", text, METRICS)
