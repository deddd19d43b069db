"""The metrics that a verdict can be on. Each is one entry in METRICS, and the rest of analysis asks that entry."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from replaybench import metrics
from replaybench.errors import ReplayBenchError, unknown_name

Array = NDArray[Any]
Curve = Sequence[Sequence[float]]  # At each evaluation, the accuracy or loss of each task seen so far.
ItemCurve = Sequence[Sequence[Array]]  # The same, with the outcomes of a task's test items in place of their mean.


@dataclass(frozen=True)
class ItemMatrix:
    """A run's matrix, item by item. An outcome is 1 or 0 for right or wrong, or else a loss."""

    outcomes: Array  # Row i holds every test item's outcome after task i.
    task: Array  # The task that each item belongs to.
    means: Array  # The ordinary matrix, with a column for each task.
    offline: "ItemMatrix | None" = None  # The offline reference, if it was tested on the same items.

    @property
    def tasks(self) -> int:
        return len(self.means)

    @property
    def tasks_since(self) -> Array:
        """For each outcome, how many tasks were learnt after the item's. Negative if its task is still to come."""
        return np.arange(self.tasks)[:, None] - self.task

    def after(self, rows: Array) -> Array:
        """Each item's outcome in one row: `rows[j]` for the items of task j."""
        return self.outcomes[rows[self.task], np.arange(len(self.task))]


@dataclass(frozen=True)
class Metric:
    """One way to score a run.

    Its `kind` says how it is shown: a share in percent, and a loss or a number from a user's training as it is.
    A metric's item scores are a number for each test item, such that the metric is the mean of the tasks' mean scores.
    They let its intervals cover the choice of test items. Without them, intervals cover seeds alone.
    """

    name: str
    words: str
    higher_is_better: bool = True
    kind: Literal["share", "loss", "user"] = "share"
    _: KW_ONLY
    meaning: str = ""  # Completes the sentence "This metric is ...".
    averaged: str = ""  # Where papers differ on which tasks the metric is averaged over, exports state this.

    # How to compute it. If neither function is given, it is measured during training.
    of_matrix: Callable[[Array], float] | None = None
    of_curve: Callable[[Curve], float] | None = None
    differs_when_blurry: bool = False  # A blurry stream measures it on the classes seen, which the curve does not hold.
    is_required: bool = False  # A finished result that lacks it is damaged.

    # How to compute its item scores. If neither function is given, only a result that stores them has them.
    scores_of_matrix: Callable[[ItemMatrix], Array | None] | None = None
    scores_of_curve: Callable[[ItemCurve], Array] | None = None
    scores_are_fractions: bool = False  # If so they are stored in half precision, and not as one bit each.
    measured_on: tuple[int | None, int | None] = (None, None)  # The start and end of a slice of the tasks.

    # What a run needs in order to have it.
    needs_two_tasks: bool = False
    needs_offline: bool = False
    needs_setting: str = ""  # One that must be on.

    # How it is shown.
    in_main_table: bool = False
    spare: int = 2  # A narrow terminal drops the columns with the highest number first.
    short_words: str = ""  # For a narrow heading.
    estimates_final: bool = False  # When verdicts are on it, charts show it in place of the final accuracy or loss.

    @property
    def needs_eval_every(self) -> bool:
        return self.of_curve is not None

    @property
    def is_retired(self) -> bool:
        """Only results of earlier releases have it."""
        return self.name in RENAMED_IN_FORMAT_3.values()

    @property
    def is_share(self) -> bool:
        return self.kind == "share"

    @property
    def is_loss(self) -> bool:
        return self.kind == "loss"

    @property
    def is_users(self) -> bool:
        return self.kind == "user"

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
        return self.words if self.is_users else self.words.capitalize() + " %" * self.is_share

    @property
    def shortened(self) -> "Metric":
        return replace(self, words=self.short_words or self.words)

    @property
    def definition(self) -> str:
        return f"{self.words.capitalize()} is {self.meaning}." if self.meaning else ""

    @property
    def unit(self) -> str:
        """The words that follow a difference, as in "2.1 points of accuracy" or "0.03 in loss"."""
        return f"points of {self.words}" if self.is_share else f"in {self.words}"


def _as_points(curve: Curve) -> metrics.Curve:
    return [{"task": len(point) - 1, "accuracies": point} for point in curve]


def _backward_transfer_scores(run: ItemMatrix) -> Array:
    change_since_learnt = run.outcomes - run.after(np.arange(run.tasks))
    return (change_since_learnt * (run.tasks_since > 0)).sum(0) * 2 / (run.tasks - 1)


def _old_task_forgetting_scores(run: ItemMatrix) -> Array:
    is_learnt = np.tri(run.tasks, dtype=bool)
    best_rows = np.where(is_learnt, run.means, -np.inf).argmax(0)
    return (run.after(best_rows) - run.outcomes[-1]) * run.tasks / (run.tasks - 1)


def _omega_scores(run: ItemMatrix) -> Array | None:
    """Omega is a ratio, and the same items count in both of its parts, so these are its first-order expansion."""
    if run.offline is None:
        return None
    dividend, divisor = run.means.mean(1, keepdims=True), run.offline.means.mean(1, keepdims=True)
    return ((run.outcomes + dividend * (1 - run.offline.outcomes / divisor)) / divisor).mean(0)


def _anytime_scores(curve: ItemCurve) -> Array:
    tasks = len(curve[-1])
    sums = [sum(point[task] / len(point) for point in curve if len(point) > task) for task in range(tasks)]
    return np.concatenate(sums) * tasks / len(curve)


def _worst_case_scores(curve: ItemCurve) -> Array:
    *earlier, last = curve[-1]
    lowest = [
        min((point[task] for point in curve if len(point) > task + 1), key=np.count_nonzero)
        for task in range(len(earlier))
    ]
    return np.concatenate([*lowest, last])


_STEADY = "the mean of 20 tests late in the last task, or the final test where those would misjudge a run"
_OF_AVERAGED_WEIGHTS = "from a test of the weights averaged over the end of training, as earlier releases made it"
_Loss = partial(Metric, higher_is_better=False, kind="loss")

# Tables show metrics in this order.
METRICS = {
    metric.name: metric
    for metric in (
        Metric(
            "accuracy",
            "accuracy",
            meaning="the mean over all tasks, tested after the last one",
            of_matrix=metrics.accuracy,
            scores_of_matrix=lambda run: run.outcomes[-1],
            is_required=True,
            in_main_table=True,
        ),
        Metric(
            "steady_accuracy",
            "steady accuracy",
            meaning=_STEADY,
            scores_are_fractions=True,
            in_main_table=True,
            short_words="steady",
            estimates_final=True,
        ),
        Metric(
            "task_incremental_accuracy",
            "task-incremental accuracy",
            meaning="the final accuracy when each task is tested among its own classes alone",
            needs_setting="test_within_tasks",
            in_main_table=True,
            short_words="within tasks",
        ),
        Metric(
            "forgetting",
            "forgetting",
            higher_is_better=False,
            meaning="the fall from a task's best accuracy to its last, averaged over all T tasks as Yang et al. do",
            averaged="over all T tasks",
            of_matrix=metrics.forgetting,
            scores_of_matrix=lambda run: run.after(run.means.argmax(0)) - run.outcomes[-1],
            is_required=True,
            in_main_table=True,
            spare=4,
        ),
        Metric(
            "old_task_forgetting",
            "old-task forgetting",
            higher_is_better=False,
            meaning="the fall from a task's best accuracy to its last, averaged over the T - 1 earlier tasks",
            averaged="over the T - 1 earlier tasks",
            of_matrix=metrics.old_task_forgetting,
            scores_of_matrix=_old_task_forgetting_scores,
            measured_on=(None, -1),
            needs_two_tasks=True,
            in_main_table=True,
            spare=7,
        ),
        Metric(
            "omega",
            "omega",
            meaning="the accuracy after each task as a share of an offline model's, averaged over the tasks",
            scores_of_matrix=_omega_scores,
            needs_offline=True,
            in_main_table=True,
            spare=4,
        ),
        Metric(
            "average_accuracy",
            "average accuracy",
            meaning="the mean over the tasks learnt so far, tested at the end of every task",
            of_matrix=metrics.average_accuracy,
            scores_of_matrix=lambda run: (run.outcomes * (run.tasks_since >= 0)).sum(0) * 2 / (run.tasks + 1),
        ),
        Metric(
            "anytime_accuracy",
            "anytime accuracy",
            meaning="the mean over all the tests made along the stream",
            of_curve=lambda curve: metrics.anytime_accuracy(_as_points(curve)),
            differs_when_blurry=True,
            scores_of_curve=_anytime_scores,
            scores_are_fractions=True,
        ),
        Metric(
            "worst_case_accuracy",
            "worst-case accuracy",
            meaning="the mean over tasks of the lowest accuracy since the task ended",
            of_curve=lambda curve: metrics.worst_case_accuracy(_as_points(curve)),
            scores_of_curve=_worst_case_scores,
        ),
        Metric(
            "backward_transfer",
            "backward transfer",
            meaning="the mean change in a task's accuracy since it was learnt",
            of_matrix=metrics.backward_transfer,
            scores_of_matrix=_backward_transfer_scores,
            needs_two_tasks=True,
        ),
        Metric(
            "forward_transfer",
            "forward transfer",
            meaning="the mean accuracy on tasks that had not been learnt yet",
            of_matrix=metrics.forward_transfer,
            scores_of_matrix=lambda run: (run.outcomes * (run.tasks_since < 0)).sum(0) * 2 / (run.tasks - 1),
            needs_two_tasks=True,
        ),
        _Loss(
            "loss",
            "loss",
            meaning="the mean over all tasks, tested after the last one",
            of_matrix=lambda matrix: matrix[-1].mean(),
            scores_of_matrix=lambda run: run.outcomes[-1],
            is_required=True,
            in_main_table=True,
        ),
        _Loss("steady_loss", "steady loss", meaning=_STEADY, estimates_final=True),
        _Loss(
            "old_loss",
            "old loss",
            meaning="the final loss on the earlier tasks",
            of_matrix=lambda matrix: matrix[-1, :-1].mean(),
            scores_of_matrix=lambda run: run.outcomes[-1] * (run.task < run.tasks - 1) * run.tasks / (run.tasks - 1),
            measured_on=(None, -1),
            needs_two_tasks=True,
            in_main_table=True,
        ),
        _Loss(
            "new_loss",
            "new loss",
            meaning="the final loss on the last task",
            of_matrix=lambda matrix: matrix[-1, -1],
            scores_of_matrix=lambda run: run.outcomes[-1] * (run.task == run.tasks - 1) * run.tasks,
            measured_on=(-1, None),
            needs_two_tasks=True,
            in_main_table=True,
        ),
        _Loss(
            "loss_forgetting",
            "forgetting",
            meaning="the rise from a task's lowest loss to its last, averaged over all T tasks",
            averaged="over all T tasks",
            of_matrix=lambda matrix: (matrix[-1] - matrix.min(0)).mean(),
            scores_of_matrix=lambda run: run.outcomes[-1] - run.after(run.means.argmin(0)),
            is_required=True,
            in_main_table=True,
            spare=4,
        ),
        _Loss(
            "anytime_loss",
            "anytime loss",
            meaning="the mean over all the tests made along the stream",
            of_curve=lambda curve: float(np.mean([np.mean(point) for point in curve])),
            scores_of_curve=_anytime_scores,
        ),
        Metric("averaged_weights_accuracy", "accuracy of averaged weights", meaning=_OF_AVERAGED_WEIGHTS),
        _Loss("averaged_weights_loss", "loss of averaged weights", meaning=_OF_AVERAGED_WEIGHTS),
    )
}
# In results and plans before format 3, "steady" meant a test of averaged weights with fresh batch-norm statistics.
# No run measures that now.
RENAMED_IN_FORMAT_3 = {"steady_accuracy": "averaged_weights_accuracy", "steady_loss": "averaged_weights_loss"}


def metrics_of(on_losses: bool) -> list[Metric]:
    """The metrics that a run can have today, if its target is measured by a loss or else by accuracy."""
    return [metric for metric in METRICS.values() if metric.is_loss == on_losses and not metric.is_retired]


def metric_named(text: object) -> Metric:
    """Hyphens may stand for underscores, and `_accuracy` may be left off."""
    name = str(text).replace("-", "_")
    if found := METRICS.get(name) or METRICS.get(f"{name}_accuracy"):
        return found
    raise unknown_name("metric", text, [name for name, metric in METRICS.items() if not metric.is_retired])


def metric_for(text: str | None, on_losses: bool) -> Metric:
    """The named metric, or by default the final loss or accuracy. For runs on losses, `loss_` may be left off."""
    metric = metric_named(text or ("loss" if on_losses else "accuracy"))
    metric = METRICS.get(f"loss_{metric.name}", metric) if on_losses else metric
    if metric.is_loss != on_losses:
        suitable = ", ".join(other.name for other in metrics_of(on_losses))
        measured = "a loss" if on_losses else "accuracy"
        raise ReplayBenchError(
            f"the metric {metric.name} does not suit a target measured by {measured}; use {suitable}"
        )
    return metric


def figures_of(matrix: Sequence[Sequence[float]], curve: Curve | None, on_losses: bool) -> dict[str, float]:
    """Every metric that follows from a run's matrix and, if it is given, from its curve."""
    figures, rows = {}, np.array(matrix)
    for metric in metrics_of(on_losses):
        if metric.needs_two_tasks and len(rows) < 2:
            continue
        if metric.of_matrix:
            figures[metric.name] = float(metric.of_matrix(rows))
        elif metric.of_curve and curve:
            figures[metric.name] = metric.of_curve(curve)
    return figures
