"""Replay sources: nothing, or a buffer. The generator is in `generative.py`."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybench.memory.memory import Memory, loose_pool
from replaybench.memory.policies import DROP
from replaybench.selection.access import Access
from replaybench.selection.lookahead import Stepped
from replaybench.selection.view import ModelView
from replaybench.training.inputs import Batch
from replaybench.training.network import Network
from replaybench.training.usage import Usage

_ALWAYS_FITS = 1_000_000


class Source:
    """Replays nothing."""

    usage: Usage | None = None
    stores_at_task_end = False

    def __init__(self, network: Network) -> None:
        self.network, self.spec = network, network.spec

    def draw(self, task: int, new: Batch, stepped: Stepped | None) -> Batch | None:
        return None

    def learn(self, task: int, new: Batch, old: list[Batch], is_last_update: bool) -> None:
        """Called in each update, after the backward pass and before the weights move."""

    def absorb(self, task: int, rows: np.ndarray, epochs: int) -> None:
        """Take in a task that did not arrive as a stream."""

    def end_task(self, task: int) -> None:
        pass

    def stored_rows(self) -> np.ndarray:
        return np.empty(0, np.int64)

    def pictures(self) -> dict[str, np.ndarray]:
        """Grids of uint8 images, shaped (rows, columns, C, H, W), by file name."""
        return {}

    def state(self) -> dict[str, Any]:
        return {}

    def load(self, state: dict[str, Any]) -> None:
        pass


class Selecting(Source):
    """A source whose candidates go through a strategy."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.usage: Usage = Usage(network.setup)
        strategy = network.setup.strategy
        self.strategy = strategy.controlled(self.spec.control) if self.spec.control else strategy

    def view(self, new: Batch, stepped: Stepped | None = None) -> ModelView:
        return self.network.view(lambda: loose_pool((new.x, new.y), Access()), stepped)


class BufferSource(Selecting):
    """The buffer holds row numbers, so it stays small however large the samples are."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        spec, inputs = self.spec, network.inputs

        def load(stored: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
            return inputs.x(stored[0].numpy()), inputs.on_device(stored[1].numpy())

        # Room that the stream cannot fill would change nothing, and might not fit.
        stream = sum(len(task.train) for task in network.setup.tasks)
        capacity = None if spec.memory == "unbounded" else min(spec.memory, max(stream, _ALWAYS_FITS))
        self.memory = Memory(capacity, self.strategy, spec.seed, spec.candidates, spec.keep, Access(), load)
        self.stores_at_task_end = spec.keep == "herding"

    def draw(self, task: int, new: Batch, stepped: Stepped | None) -> Batch | None:
        if not (task or self.spec.replay_first_task):
            return None
        excluded = task if task and self.spec.exclude_current else None
        with self.network.cost.selecting:
            pool = self.memory.choose(self.spec.replay_batch, self.view(new, stepped), excluded)
        if not len(pool):
            return None
        batch = self.network.inputs.batch(self.stored_rows()[pool.slots])
        batch.pool = pool
        if self.spec.loss == "der++":
            batch.targets = self.memory.contents.read(pool.slots)[2].to(batch.x.device)
        self.usage.record(pool.labels, task - pool.tasks, batch.rows)
        return batch

    def learn(self, task: int, new: Batch, old: list[Batch], is_last_update: bool) -> None:
        view = self.view(new)
        if self.strategy.cached_score:
            with self.network.cost.selecting:
                for batch in old:
                    assert batch.pool is not None
                    self.memory.rescore(batch.pool, view, self._exact_logits(batch))
        if is_last_update and not self.stores_at_task_end:
            assert new.rows is not None
            stored_logits = new.stored_order_logits() if self.spec.loss == "der++" else None
            self._store(task, new.rows, view, 1, stored_logits, self._exact_logits(new))

    def absorb(self, task: int, rows: np.ndarray, epochs: int) -> None:
        inputs = self.network.inputs
        parts = [rows] if self.stores_at_task_end else np.array_split(rows, -(-len(rows) // 32))
        for part in parts:
            view = self.network.view(partial(inputs.pool, part), norm="running")
            logits = view.logits(inputs.pool(part)).float().to(inputs.device) if self.spec.loss == "der++" else None
            self._store(task, part, view, epochs, logits, None)

    def end_task(self, task: int) -> None:
        if task + 1 < len(self.network.setup.tasks):
            self.usage.offer(self.stored_rows())

    def stored_rows(self) -> np.ndarray:
        return (
            self.memory.contents.tensors[0].numpy()[: len(self.memory)] if len(self.memory) else super().stored_rows()
        )

    def state(self) -> dict[str, Any]:
        return {"memory": self.memory.state(), "usage": self.usage.state()}

    def load(self, state: dict[str, Any]) -> None:
        self.memory.load(state["memory"])
        self.usage.load(state["usage"])

    def _exact_logits(self, batch: Batch) -> Tensor | None:
        """The training pass's logits, where an evaluation pass would give the same."""
        if not (self.strategy.cached_score and self.network.treats_samples_alike):
            return None
        return None if self.spec.crop or self.spec.flip or self.spec.loss == "scr" else batch.stored_order_logits()

    def _store(
        self, task: int, rows: np.ndarray, view: ModelView, uses: int, stored: Tensor | None, known: Tensor | None
    ) -> None:
        sample = (torch.from_numpy(rows), torch.from_numpy(self.network.inputs.labels(rows)))
        batch = sample if stored is None else (*sample, stored)
        with self.network.cost.selecting:
            slots = self.memory.add(batch, view, task, uses, known)
        drawable_at_once = not self.spec.exclude_current if task else self.spec.replay_first_task
        if drawable_at_once:
            self.usage.offer(rows[slots != DROP])
