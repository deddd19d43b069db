"""What a step asks of the place that replay comes from. There is a buffer, a generator, and this one: nothing."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator
from torch import Tensor

from replaybench.methods.base import Batch
from replaybench.selection.lookahead import Stepped
from replaybench.selection.strategies import Strategy
from replaybench.training.network import Network
from replaybench.training.plan import Array, PlannedDraw, StepPlan
from replaybench.training.usage import Usage


class Source:
    usage: Usage | None = None
    stores_at_task_end = False
    needs_host = False  # If so it prepares nothing, and does all its work during `update`.

    def __init__(self, network: Network) -> None:
        self.network, self.spec, self.inputs = network, network.spec, network.inputs

    def keep_on_device(self) -> None:
        pass

    def tensors(self) -> list[Tensor]:
        """Those that `draw` and `learn` change."""
        return []

    def prepare_draws(self, task: int, count: int, wanted: int, rng: Generator | None) -> list[PlannedDraw]:
        return []

    def prepare_storage(self, task: int, rows: np.ndarray) -> np.ndarray | None:
        return None

    def draw(self, plan: StepPlan, count: int, new: Batch, stepped: Stepped | None) -> tuple[list[Batch], list[Array]]:
        """The augmented batches, and the positions chosen within each planned draw."""
        return [], []

    def learn(self, plan: StepPlan, new: Batch, old: list[Batch]) -> None:
        """Called in each update, after the backward pass and before the weights move."""

    def account(self, task: int, draw: PlannedDraw, positions: np.ndarray) -> None:
        pass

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
