"""Replay from a buffer. It holds row numbers, so it stays small however large the samples are."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from replaybench.memory.memory import Memory
from replaybench.memory.policies import DROP
from replaybench.methods.base import Batch
from replaybench.methods.table import Parts
from replaybench.selection import scores
from replaybench.selection.access import Access
from replaybench.selection.arrays import library_of
from replaybench.selection.lookahead import Stepped
from replaybench.selection.pool import Pool
from replaybench.selection.view import ModelView
from replaybench.training.columns import StoredColumns
from replaybench.training.inputs import in_stored_order
from replaybench.training.network import Network
from replaybench.training.plan import Array, PlannedDraw, StepPlan
from replaybench.training.source import Source
from replaybench.training.usage import Usage

_ALWAYS_FITS = 1_000_000
_NO_MODEL = ModelView(None)


class BufferSource(Source):
    def __init__(self, network: Network, parts: Parts) -> None:
        super().__init__(network)
        spec, inputs, storage = self.spec, self.inputs, parts.storage
        self.usage: Usage = Usage(network.dataset, len(network.tasks))
        self.strategy, self._parts = self._as_run(parts.strategy), parts
        if "keep" in network.run.functions:
            storage = replace(storage, place=network.cost.with_its_networks(storage.place))
        self.stores_at_task_end = storage.at_task_end
        self.needs_host = self.strategy.needs_host or storage.needs_host
        self._is_blind = self.strategy.is_blind

        def load(stored: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            return inputs.samples(stored[0].numpy())

        def targets(stored: tuple[Tensor, Tensor]) -> Tensor:
            return torch.from_numpy(inputs.targets(stored[0].numpy()))

        # Room that the stream cannot fill would change nothing, and might not fit.
        stream = sum(len(task.train) for task in network.tasks)
        capacity = None if spec.memory == "unbounded" else min(spec.memory, max(stream, _ALWAYS_FITS))
        self.memory = Memory(capacity, self.strategy, spec.seed, spec.candidates, storage, Access(), load, targets)
        room = min(capacity or stream, stream)
        self._task_of = np.zeros(len(network.dataset.y), np.int32)  # For the record. The memory may not be told.
        for number, task in enumerate(network.tasks):
            self._task_of[task.train] = number
        self._columns = StoredColumns(network, parts.loss, room)
        # The memory may be some steps ahead of `update`, which therefore keeps the cached scores by itself.
        self._scores: Array | None = (
            np.full(room + 1, np.nan) if self.strategy.cached_score and not self.needs_host else None
        )

    def keep_on_device(self) -> None:
        if self._scores is not None:
            self._scores = self.inputs.on_device(self._scores)

    def tensors(self) -> list[Tensor]:
        return self._columns.tensors() + ([] if self._scores is None else [self._scores[:-1]])

    # Host

    def prepare_draws(self, task: int, count: int, wanted: int, rng: Generator | None) -> list[PlannedDraw]:
        if self.needs_host:
            return []
        with self.network.cost.selecting:
            return list(self._draws(task, count, wanted, rng, _NO_MODEL if self._is_blind else None))

    def _draws(
        self, task: int, count: int, k: int, rng: Generator | None, view: ModelView | None
    ) -> Iterator[PlannedDraw]:
        """Given a view, the strategy chooses here. Without one, the draws hold its candidates."""
        memory = self.memory
        excluded = task if task and self.spec.exclude_current else None
        for _ in range(count if k and len(memory) and (task or self.spec.replay_first_task) else 0):
            noise = None
            if view:
                pool = memory.choose(k, view, excluded)
            else:
                drawing = memory.next_drawing()
                pool = drawing.candidates(self.spec.candidates, excluded)
                memory.contents.draws = pool.items.step
                arguments = drawing.selection_rng, len(pool), k, lambda: self.network.head_width
                noise = [draw(*arguments) for draw in self.strategy.noise if len(pool)]
            if wanted := min(k, len(pool)):
                if noise and isinstance(self._scores, Tensor) and self.spec.candidates == "all":
                    pool, noise = _padded(pool, noise)
                rows, augmentation = self.stored_rows()[pool.slots], self.inputs.draw_augmentation(wanted, rng)
                yield PlannedDraw(pool.slots, rows, wanted, augmentation, noise, pool.ids, pool.items.step)

    def prepare_storage(self, task: int, rows: np.ndarray) -> np.ndarray | None:
        return None if self.needs_host or self.stores_at_task_end else self._store(task, rows, _NO_MODEL, score=False)

    def _store(
        self,
        task: int,
        rows: np.ndarray,
        view: ModelView,
        uses: int = 1,
        logits: Tensor | None = None,
        score: bool = True,
    ) -> np.ndarray:
        sample = torch.from_numpy(rows), torch.from_numpy(self.inputs.labels(rows))
        with self.network.cost.selecting:
            slots = self.memory.add(sample, view, task, uses, logits, score)
        drawable_at_once = not self.spec.exclude_current if task else self.spec.replay_first_task
        if drawable_at_once:
            self.usage.offer(rows[slots != DROP])
        if self._columns.are_wanted or self._scores is not None:
            # Of two writes to one slot a device may keep either, so the earlier item is dropped here.
            last = {slot: position for position, slot in enumerate(slots.tolist())}
            slots = np.array([slot if last[slot] == position else DROP for position, slot in enumerate(slots.tolist())])
        return slots

    def account(self, task: int, draw: PlannedDraw, positions: np.ndarray) -> None:
        rows = draw.rows[positions]
        self.usage.record(self.inputs.labels(rows), task - self._task_of[rows], rows)
        if draw.noise is not None:
            pool = self.memory.stored(draw.slots[positions])
            self.memory.count_use(pool[pool.ids == draw.ids[positions]], draw.number)

    # Device

    def draw(self, plan: StepPlan, count: int, new: Batch, stepped: Stepped | None) -> tuple[list[Batch], list[Array]]:
        view = _NO_MODEL if self._is_blind else self.network.view(partial(self.inputs.pool_of, new), stepped)
        with self.network.cost.selecting:
            if self.needs_host:
                plan.draws = list(self._draws(plan.task, count, plan.wanted, plan.rng, view))
            chosen = [self._choose(draw, view) for draw in plan.draws]
        batches = []
        for draw, positions in zip(plan.draws, chosen, strict=True):
            batches.append(batch := self.inputs.batch(draw.rows[positions], draw.augmentation))
            batch.slots = draw.slots[positions]
            batch.stored = self._columns.read(batch)
        return batches, chosen

    def _choose(self, draw: PlannedDraw, view: ModelView) -> Array:
        if draw.noise is None:
            return slice(None)
        pool = self.inputs.pool(draw.rows, **({} if self._scores is None else {"score": self._scores[draw.slots]}))
        return self.strategy.rule(pool, draw.wanted, view, _DrawnAhead(draw.noise)).slots  # type: ignore[arg-type]

    def learn(self, plan: StepPlan, new: Batch, old: list[Batch]) -> None:
        slots = plan.slots
        if self._scores is not None:
            new.slots = slots
            with self.network.cost.selecting:
                self._rescore(old if slots is None else [*old, new], self._scores)
        elif self.needs_host:
            view = self.network.view(partial(self.inputs.pool_of, new))
            for batch in old if self.strategy.cached_score else ():
                with self.network.cost.selecting:
                    self.memory.rescore(self.memory.stored(batch.slots), view, self._exact_logits(batch))
            if plan.stores and not self.stores_at_task_end:
                slots = self._store(plan.task, new.rows, view, logits=self._exact_logits(new))
        if slots is not None and self._columns.are_wanted:
            self._columns.write(slots, new)

    def _rescore(self, batches: list[Batch], cached: Array) -> None:
        score: Any = self.strategy.cached_score
        view = self.network.view(None)
        # Known logits are scored in one call. A pass may depend on its batch, so each then gets its own.
        for own in [batches] if batches and self._has_exact_logits else ([batch] for batch in batches):
            pool, start = self.inputs.pool(library_of(cached).concatenate([batch.rows for batch in own])), 0
            if self._has_exact_logits:
                pool.known_logits = torch.cat([in_stored_order(batch, batch.logits) for batch in own])
            values = scores.evaluate(score, pool, view, None)  # type: ignore[arg-type]
            for batch in own:
                cached[batch.slots] = values[start : (start := start + len(batch))]

    def _exact_logits(self, batch: Batch) -> Tensor | None:
        return in_stored_order(batch, batch.logits.detach()) if self._has_exact_logits else None

    @cached_property
    def _has_exact_logits(self) -> bool:
        """Whether a cached score can take the training pass's logits, since an evaluation pass would give the same."""
        is_plain = not (self._parts.method.overrides("gradients") or self._parts.loss.overrides("total"))
        is_alike = self.network.treats_samples_alike and not self.spec.alters_images
        return bool(self.strategy.cached_score) and is_plain and is_alike

    # Between tasks

    def absorb(self, task: int, rows: np.ndarray, epochs: int) -> None:
        inputs = self.inputs
        self._hand_scores_to_memory()
        for part in [rows] if self.stores_at_task_end else np.array_split(rows, -(-len(rows) // 32)):
            view = self.network.view(partial(inputs.pool, part), norm="running")
            slots = self._store(task, part, view, epochs)
            if self._columns.are_wanted:
                batch = inputs.batch(part)
                batch.logits = view.logits(inputs.pool(part)).float().to(inputs.device)
                if self._parts.loss.needs_features:
                    batch.features = view.features(inputs.pool(part), final=True).float().to(inputs.device)
                self._columns.write(slots, batch)
        self._take_scores_from_memory()

    def end_task(self, task: int) -> None:
        if task + 1 < len(self.network.tasks):
            self.usage.offer(self.stored_rows())

    def stored_rows(self) -> np.ndarray:
        size = len(self.memory)
        return self.memory.contents.tensors[0].numpy()[:size] if size else super().stored_rows()

    def stored_batch(self, slots: np.ndarray) -> Batch:
        batch = self.inputs.batch(self.stored_rows()[slots])
        batch.slots = slots
        batch.stored = self._columns.read(batch)
        return batch

    def stored_bytes(self) -> int:
        columns = self._columns.state(len(self.memory)).values()
        return self.inputs.bytes_of(self.stored_rows()) + sum(column.nbytes for column in columns)

    def state(self) -> dict[str, Any]:
        self._hand_scores_to_memory()
        columns = self._columns.state(len(self.memory))
        return {"memory": self.memory.state(), "columns": columns, "usage": self.usage.state()}

    def load(self, state: dict[str, Any]) -> None:
        self.memory.load(state["memory"])
        self._columns.load(state["columns"])
        self.usage.load(state["usage"])
        self._take_scores_from_memory()

    def _hand_scores_to_memory(self) -> None:
        if self._scores is not None and len(self.memory):
            self.memory.stored().set_column("score", torch.as_tensor(self._scores[: len(self.memory)]).cpu().numpy())

    def _take_scores_from_memory(self) -> None:
        if self._scores is not None and len(self.memory):
            torch.as_tensor(self._scores)[: len(self.memory)] = torch.from_numpy(self.memory.stored().scores)


def _padded(pool: Pool, noise: list[np.ndarray]) -> tuple[Pool, list[np.ndarray]]:
    """A proportional draw from the whole buffer, in one of few sizes so that its graph can be used again.

    Copies of an item change no other's weight, and with a clock that never rings they are never drawn.
    """
    (clocks,), extra = noise, (0, (1 << (len(pool) - 1).bit_length()) - len(pool))
    return pool[np.pad(np.arange(len(pool)), extra)], [np.pad(clocks, extra, constant_values=np.inf)]


class _DrawnAhead:
    """Passes for the generator that `prepare` has already drawn a strategy's numbers from."""

    def __init__(self, noise: list[Array]) -> None:
        self._noise = iter(noise)

    def random(self, shape: int | tuple[int, ...], dtype: Any = None) -> Array:
        return next(self._noise).reshape(shape)

    standard_exponential = random
