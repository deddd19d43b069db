"""Which rows a method trains on during each task, and for how long."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import nn

from replaybench.data.scenarios import in_order
from replaybench.methods.base import Method
from replaybench.spec import Spec
from replaybench.training.evaluation import loss_and_merit
from replaybench.training.network import Network


@dataclass(frozen=True)
class Schedule:
    task: int
    rows: np.ndarray
    epochs: int
    batch: int
    is_base: bool
    mixes_tasks: bool
    replay_share: float | None = None  # Of each batch, in place of new samples.
    arrived: np.ndarray | None = None  # The task's rows, if `rows` has stored ones too or lacks held-out ones.
    step_limit: int | None = None  # The last epoch ends early, once there have been this many steps.

    @property
    def new_rows(self) -> np.ndarray:
        return self.rows if self.arrived is None else self.arrived

    def without(self, held_out: list[int]) -> "Schedule":
        if not held_out:
            return self
        rest = replace(self, rows=self.rows[~np.isin(self.rows, held_out)], arrived=self.new_rows)
        return rest.lasting(self.step_limit) if self.step_limit else rest

    @property
    def steps_in_an_epoch(self) -> int:
        if self.replay_share is not None:
            return len(self.rows) // self.batch
        return 1 + len(self._starts)

    @property
    def steps(self) -> int:
        return self.step_limit or self.epochs * self.steps_in_an_epoch

    @property
    def _starts(self) -> range:
        """Of the batches after the first. A last batch of one joins its neighbour, since batch norm needs two."""
        return range(self.batch, len(self.rows) - 1 if self.batch > 1 else len(self.rows), self.batch)

    def lasting(self, steps: int) -> "Schedule":
        """Less than one pass leaves out the rows that never arrive, so that they are not stored either."""
        rows = self.rows if self.mixes_tasks else self.rows[: steps * self.batch]
        return replace(self, rows=rows, epochs=math.ceil(steps / self.steps_in_an_epoch), step_limit=steps)

    @property
    def usual_rows(self) -> np.ndarray:
        """A batch of new rows that leaves room for the largest draw."""
        return self.rows[: self.batch - math.ceil(round(self.batch * (self.replay_share or 0), 9))]

    def batches(self, network: Network, epoch: int) -> list[np.ndarray]:
        rows, ends = self.rows, None
        if self.replay_share is not None:
            # Every share takes the same number of full batches, so a larger one leaves more of the task out.
            trained = self.batch * np.arange(1, len(rows) // self.batch + 1)
            ends = trained - np.floor(trained * self.replay_share + 0.5).astype(int)
            is_sorted = network.spec.order != "shuffled"
            rows = rows[np.arange(ends[-1]) * len(rows) // ends[-1]] if is_sorted else rows[: ends[-1]]
        if epoch or self.mixes_tasks:
            shuffled = network.streams.at(f"epochs of task {self.task}", epoch).permutation(rows)
            rows = shuffled if self.mixes_tasks else in_order(network.dataset, shuffled, network.spec.order)
        batches = np.split(rows, self._starts if ends is None else ends[:-1])
        return batches[: self.step_limit - epoch * len(batches)] if self.step_limit else batches


def schedule_for(network: Network, method: Method, task: int, stored_rows: np.ndarray) -> Schedule:
    schedule, steps = _by_epochs(network, method, task, stored_rows), network.spec.steps_per_task
    return schedule if steps == "off" or schedule.is_base or not schedule.epochs else schedule.lasting(steps)


def _by_epochs(network: Network, method: Method, task: int, stored_rows: np.ndarray) -> Schedule:
    spec, schedule, rows = network.spec, method.schedule, _trained_and_held_out(network, task)[0]
    if task == 0 and spec.base_epochs:
        return Schedule(task, rows, spec.base_epochs, spec.base_batch, is_base=True, mixes_tasks=False)
    if task < spec.pretrained_tasks:
        return Schedule(task, rows, 0, spec.batch, is_base=False, mixes_tasks=False)
    if spec.replay_share != "off" and (task or spec.replay_first_task) and len(rows) >= spec.batch:
        return Schedule(task, rows, spec.epochs, spec.batch, False, False, spec.replay_share)
    if schedule == "mixed":
        mixed = np.concatenate([rows, stored_rows])
        return Schedule(task, mixed, spec.epochs, spec.batch, is_base=False, mixes_tasks=True, arrived=rows)
    if schedule == "cumulative":
        rows = np.concatenate([_trained_and_held_out(network, number)[0] for number in range(task + 1)])
    elif schedule == "buffer":
        rows = stored_rows
    return Schedule(
        task, rows, spec.epochs, spec.batch, is_base=False, mixes_tasks=schedule in ("cumulative", "buffer")
    )


def _trained_and_held_out(network: Network, number: int) -> tuple[np.ndarray, np.ndarray]:
    """Early stopping needs samples that are neither trained on nor reported, and may take a tenth of the task's."""
    spec, task = network.spec, network.tasks[number]
    if spec.patience == "off" or (len(task.validation) and spec.evaluate_on == "test"):
        return task.train, task.validation
    is_held_out = np.isin(task.train, network.rows_for_stopping)
    return task.train[~is_held_out], task.train[is_held_out] if is_held_out.any() else task.train


def scheduled_rate(spec: Spec, schedule: Schedule, epoch: int) -> float | None:
    """None if the settings leave the rate alone."""
    if spec.lr_restarts:
        return spec.lr * share_under_restarts(epoch)
    if spec.lr_drops == "off" or schedule.is_base:
        return None
    return spec.lr / 10 ** sum(epoch >= drop for drop in spec.lr_drops)


def share_under_restarts(epoch: int) -> float:
    """The share of the learning rate: a tenth to warm up, then cosines from 1 towards 0.01 over 1, 2, 4, ... epochs."""
    if not epoch:
        return 0.1
    length = 1 << (epoch.bit_length() - 1)  # This is also the epoch at which the cosine began.
    return 0.01 + 0.99 * (1 + math.cos(math.pi * (epoch - length) / length)) / 2


@dataclass
class EarlyStopping:
    """Stops on the validation loss, and keeps the weights with the best validation accuracy."""

    least_loss: float = math.inf
    epochs_since: int = 0
    best_accuracy: float = -math.inf  # Or minus the loss, where the target is no class.
    loss_at_best: float = math.inf
    best_weights: dict[str, Any] = field(default_factory=dict)

    def says_stop(self, network: Network, model: nn.Module, task: int, epoch: int) -> bool:
        spec = network.spec
        if spec.patience == "off":
            return False
        rows = np.concatenate([_trained_and_held_out(network, number)[1] for number in range(task + 1)])
        loss, accuracy = loss_and_merit(network, model, rows)
        network.cost.count("forward", len(rows))
        self.epochs_since = 0 if loss < self.least_loss else self.epochs_since + 1
        self.least_loss = min(self.least_loss, loss)
        # On a few validation samples many epochs tie, and the first of them is the least trained.
        if (accuracy, -loss) > (self.best_accuracy, -self.loss_at_best):
            self.best_accuracy, self.loss_at_best = accuracy, loss
            self.best_weights = {name: value.clone() for name, value in model.state_dict().items()}
        return self.epochs_since > spec.patience and epoch >= spec.min_epochs
