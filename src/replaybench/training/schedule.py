"""Which rows a method trains on during each task, and for how long."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replaybench.data.scenarios import in_order
from replaybench.randomness import Streams
from replaybench.training.evaluation import loss_and_accuracy
from replaybench.training.network import Network
from replaybench.training.setup import Setup


@dataclass(frozen=True)
class Lesson:
    task: int
    rows: np.ndarray
    epochs: int
    batch: int
    is_base: bool
    mixes_tasks: bool

    def batches(self, setup: Setup, epoch: int) -> list[np.ndarray]:
        rows = self.rows
        if epoch or self.mixes_tasks:
            shuffled = Streams(setup.spec.seed).at(f"epochs of task {self.task}", epoch).permutation(rows)
            rows = shuffled if self.mixes_tasks else in_order(setup.dataset, shuffled, setup.spec.order)
        # A last batch of one joins its neighbour, since batch norm cannot train on it.
        last_start = len(rows) - 1 if self.batch > 1 else len(rows)
        return np.split(rows, range(self.batch, last_start, self.batch))


def lesson_for(setup: Setup, task: int, stored_rows: np.ndarray) -> Lesson:
    spec, schedule, rows = setup.spec, setup.method.schedule, setup.tasks[task].train
    if task == 0 and spec.base_epochs:
        return Lesson(task, rows, spec.base_epochs, spec.base_batch, is_base=True, mixes_tasks=False)
    if schedule == "cumulative":
        rows = np.concatenate([earlier.train for earlier in setup.tasks[: task + 1]])
    elif schedule == "buffer":
        rows = stored_rows
    return Lesson(task, rows, spec.epochs, spec.batch, is_base=False, mixes_tasks=schedule in ("cumulative", "buffer"))


@dataclass
class EarlyStopping:
    """Stops on the validation loss, and keeps the weights with the best validation accuracy."""

    least_loss: float = math.inf
    epochs_since: int = 0
    best_accuracy: float = -1.0
    best_weights: dict[str, Any] = field(default_factory=dict)

    def says_stop(self, network: Network, task: int, epoch: int) -> bool:
        spec = network.spec
        if spec.patience == "off":
            return False
        rows = np.concatenate([earlier.validation for earlier in network.setup.tasks[: task + 1]])
        loss, accuracy = loss_and_accuracy(network, rows)
        network.cost.count("forward", len(rows))
        self.epochs_since = 0 if loss < self.least_loss else self.epochs_since + 1
        self.least_loss = min(self.least_loss, loss)
        if accuracy > self.best_accuracy:
            self.best_accuracy = accuracy
            self.best_weights = {name: value.clone() for name, value in network.model.state_dict().items()}
        return self.epochs_since > spec.patience and epoch >= spec.min_epochs
