"""What a step asks of the place that replay comes from. There is a buffer, a generator, and this one: nothing."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from replaybench.methods.base import Batch
from replaybench.selection.arrays import Array
from replaybench.selection.lookahead import Stepped
from replaybench.selection.strategies import Strategy
from replaybench.training.inputs import Augmentation
from replaybench.training.network import Network
from replaybench.training.usage import Usage


@dataclass
class StepPlan:
    """What one update works on. The graph engine reads `compare=False` as "stays on the host"."""

    task: int  # As the learner is told it.
    stream_task: int = field(compare=False)  # The same, except in a blurry stream.
    is_base: bool
    number: int = field(compare=False)  # Of the update, counted over the whole run.
    rows: Array
    augmentation: Augmentation  # Of those rows.
    rng: Generator | None = field(compare=False)  # For the augmentation of what is replayed.
    wanted: int  # Items in a draw.
    stores: bool  # A batch is stored once, however many updates and epochs it gets.
    seen_classes: Array
    average_share: Array | None


class Source:
    usage: Usage | None = None
    stores_at_task_end = False

    def __init__(self, network: Network) -> None:
        self.network, self.spec, self.inputs = network, network.spec, network.inputs

    def draw(self, plan: StepPlan, new: Batch, stepped: Stepped | None) -> list[Batch]:
        """The augmented batches to replay. `stepped` gives the weights after a step on `new`, if they are at hand."""
        return []

    def learn(self, plan: StepPlan, new: Batch, old: list[Batch]) -> None:
        """Called in each update, after the backward pass and before the weights move."""

    def absorb(self, task: int, rows: np.ndarray, epochs: int) -> None:
        """Take in a task that did not arrive as a stream."""

    def end_task(self, task: int) -> None:
        pass

    def stored_rows(self) -> np.ndarray:
        return np.empty(0, np.int64)

    def stored_batch(self, slots: np.ndarray) -> Batch:
        raise NotImplementedError

    def stored_bytes(self) -> int:
        return 0

    def pictures(self) -> dict[str, np.ndarray]:
        """Grids of uint8 images, shaped (rows, columns, C, H, W), by file name."""
        return {}

    def state(self) -> dict[str, Any]:
        return {}

    def load(self, state: dict[str, Any]) -> None:
        pass

    def _as_run(self, strategy: Strategy) -> Strategy:
        """With the run's control, and paying for the networks of a user's score."""
        if "select" in self.network.run.functions:
            counted = self.network.cost.with_its_networks
            cached_score = strategy.cached_score and counted(strategy.cached_score)
            strategy = replace(strategy, rule=counted(strategy.rule), cached_score=cached_score)
        return strategy.controlled(self.spec.control) if self.spec.control else strategy
