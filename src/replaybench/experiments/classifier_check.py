"""Whether `IncrementalClassifier` can stand in for a learner that replays nothing."""

import numpy as np

from replaybench.analysis.summary import ArmSummary
from replaybench.data.user.columns import FEATURE
from replaybench.training.run import Run

WIDEST_FOR_LDA = 4096  # Its matrix grows with the square of the features, and solving it with the cube.
RANDOM_FEATURES = 2000  # What the classifier takes with an encoder.


def classifier_takes(run: Run) -> bool:
    """The classifier reads samples as they are, so the run must not have filled, encoded or cut them."""
    spec, dataset = run.spec, run.dataset
    if not run.parts.method.keeps_sums or spec.max_tokens or spec.image_size:
        return False
    if spec.encoder:
        return True
    columns = sum(role == FEATURE for _, role in dataset.columns) if dataset.columns else dataset.x.shape[1]
    return columns == dataset.x.shape[1] <= WIDEST_FOR_LDA and not np.isnan(np.asarray(dataset.x).min())


def checked_against(arm: ArmSummary, raced: Run) -> tuple[bool, str]:
    """Fits the classifier on the race's features. Gives whether it keeps up with the arm, and the finding in words."""
    from replaybench.classifier.estimator import IncrementalClassifier

    assert arm.comparison
    seed = min(arm.finished)  # The classifier has no noise, but the seed may choose the samples.
    dataset, tasks = raced.dataset, raced.with_seed(seed).tasks
    model = IncrementalClassifier(random_features=RANDOM_FEATURES if raced.spec.encoder else 0)
    for task in tasks:
        model.partial_fit(dataset.take(task.train), dataset.y[task.train])
    accuracy = 100 * np.mean([model.score(dataset.take(task.test), dataset.y[task.test]) for task in tasks])
    of_arm = 100 * arm.finished[seed]["metrics"]["accuracy"]
    keeps_up = bool(accuracy >= of_arm - arm.comparison.within)
    finding = f"On the same data, IncrementalClassifier scores {accuracy:.1f}% and {arm.label} {of_arm:.1f}%"
    return keeps_up, f"{finding}, so deploy {'the classifier' if keeps_up else arm.label}."
