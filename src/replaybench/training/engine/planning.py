"""Splitting an update for the graph engine: the host draws and stores ahead, and the device does the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybench.methods.base import Batch
from replaybench.methods.source import Augmentation, StepPlan
from replaybench.selection import scores
from replaybench.selection.arrays import Array
from replaybench.selection.lookahead import Stepped
from replaybench.selection.pool import Pool
from replaybench.training.buffer_source import NO_MODEL, BufferSource, last_writes
from replaybench.training.learner import Learner
from replaybench.training.schedule import Schedule
from replaybench.training.step import plans, update


@dataclass
class PlannedDraw:
    """Stored items, of which `wanted` are replayed."""

    slots: Array
    rows: Array
    wanted: int
    augmentation: Augmentation
    noise: list[Array] | None = None  # The strategy's random numbers. None if it needs no model and has chosen.
    # For `account`, which may come after other items have taken these slots.
    ids: Array = field(default=None, compare=False)
    number: int = field(default=0, compare=False)


@dataclass
class PlannedStep(StepPlan):
    """The engine sends its arrays to the device, except those of fields that do not count in comparisons.

    Any other value is frozen into a graph, so plans that differ in one get two graphs.
    """

    is_last_update: bool
    draws: list[PlannedDraw]
    slots: Array | None  # Where the new items go.


@dataclass
class StepOutcome:
    chosen: list[Array]  # Positions within each planned draw.
    flops: dict[str, float]


class Planner:
    def __init__(self, learner: Learner) -> None:
        """From now on, the learner takes plans whose arrays are tensors."""
        self._learner = learner
        learner.network.inputs.keep_on_device()
        self._buffer = _PlannedBuffer(learner.source) if isinstance(learner.source, BufferSource) else None
        learner.source = self._buffer or learner.source

    def prepare(self, schedule: Schedule, rows: np.ndarray) -> Iterator[PlannedStep]:
        """On the host: candidates, random numbers and storage for each update on a batch. It never reads a weight."""
        learner = self._learner
        buffer = self._buffer if learner.parts_in_use(schedule.is_base)[2] is self._buffer else None
        for plan in plans(learner, schedule, rows):
            is_last = schedule.is_base or (plan.number + 1) % learner.spec.updates == 0
            draws, slots = (buffer.planned_draws(plan), buffer.planned_slots(plan)) if buffer else ([], None)
            yield PlannedStep(**vars(plan), is_last_update=is_last, draws=draws, slots=slots)

    def update(self, plan: PlannedStep) -> StepOutcome:
        """On the device: scores, the choice, losses and the optimiser. This is what a graph captures."""
        with self._learner.network.cost.apart() as flops:
            update(self._learner, plan)
        return StepOutcome(self._buffer.chosen if self._buffer and plan.draws else [], flops)

    def account(self, plan: PlannedStep, outcome: StepOutcome) -> None:
        """On the host again: use counts, the record of replay, and FLOPs. It may lag behind `update`."""
        self._learner.network.cost.add(outcome.flops)
        for draw, positions in zip(plan.draws, outcome.chosen, strict=True):
            assert self._buffer
            self._buffer.account(plan.stream_task, draw, positions)

    def tensors(self) -> list[Tensor]:
        """All that `update` changes."""
        network, average = self._learner.network, self._learner.average
        models = [network.model, *([average.model] if average else [])]
        moments = (value for state in network.optimizer.state.values() for value in state.values())
        weights = (tensor for model in models for tensor in (*model.parameters(), *model.buffers()))
        of_buffer = self._buffer.tensors() if self._buffer else []
        return [*weights, *filter(torch.is_tensor, moments), network.loss_total, *of_buffer]


class _PlannedBuffer(BufferSource):
    """Storing is planned some steps before the updates happen, so cached scores are kept apart, on the device."""

    def __init__(self, plain: BufferSource) -> None:
        vars(self).update(vars(plain))
        self.chosen: list[Array] = []
        self._scores = self.inputs.on_device(np.full(self.room + 1, np.nan)) if self.strategy.cached_score else None
        self._take_scores_from_memory()

    def tensors(self) -> list[Tensor]:
        return self.columns.tensors() + ([] if self._scores is None else [self._scores[:-1]])

    def planned_draws(self, plan: StepPlan) -> list[PlannedDraw]:
        with self.network.cost.selecting:
            return [draw for _ in range(self.draws_in(plan)) if (draw := self._planned_draw(plan))]

    def _planned_draw(self, plan: StepPlan) -> PlannedDraw | None:
        memory, noise = self.memory, None
        if self.strategy.is_blind:
            pool = memory.choose(plan.wanted, NO_MODEL, self.excluded_task(plan))
        else:
            drawing = memory.next_drawing()
            pool = drawing.candidates(self.spec.candidates, self.excluded_task(plan))
            memory.contents.draws = pool.items.step
            arguments = drawing.selection_rng, len(pool), plan.wanted, lambda: self.network.head_width
            noise = [draw(*arguments) for draw in self.strategy.noise if len(pool)]
        if not (wanted := min(plan.wanted, len(pool))):
            return None
        if noise and self._scores is not None and self.spec.candidates == "all":
            pool, noise = _padded(pool, noise)
        rows, augmentation = self.stored_rows()[pool.slots], self.inputs.draw_augmentation(wanted, plan.rng)
        return PlannedDraw(pool.slots, rows, wanted, augmentation, noise, pool.ids, pool.items.step)

    def planned_slots(self, plan: StepPlan) -> np.ndarray | None:
        if not plan.stores or self.stores_at_task_end:
            return None
        return last_writes(self.store(plan.task, plan.rows, NO_MODEL, score=False))

    def account(self, task: int, draw: PlannedDraw, positions: np.ndarray) -> None:
        self.record_use(task, draw.rows[positions])
        if draw.noise is not None:
            pool = self.memory.stored(draw.slots[positions])
            self.memory.count_use(pool[pool.ids == draw.ids[positions]], draw.number)

    def draw(self, plan: StepPlan, new: Batch, stepped: Stepped | None) -> list[Batch]:
        if not isinstance(plan, PlannedStep):  # A review, which draws nothing.
            return []
        view = NO_MODEL if self.strategy.is_blind else self.network.view(new, stepped)
        self.chosen, batches = [], []
        for draw in plan.draws:
            positions: Array = slice(None)
            if draw.noise is not None:
                cached = {} if self._scores is None else {"score": self._scores[draw.slots]}
                rng: Any = _DrawnAhead(draw.noise)
                with self.network.cost.selecting:
                    positions = self.strategy.rule(self.inputs.pool(draw.rows, **cached), draw.wanted, view, rng).slots
            self.chosen.append(positions)
            batch = self.inputs.batch(draw.rows[positions], draw.augmentation)
            batches.append(self.with_columns(batch, draw.slots[positions]))
        return batches

    def learn(self, plan: StepPlan, new: Batch, old: list[Batch]) -> None:
        new.slots = slots = plan.slots if isinstance(plan, PlannedStep) else None
        if self._scores is not None:
            with self.network.cost.selecting:
                self._rescore(old if slots is None else [*old, new], self._scores)
        if slots is not None and self.columns.are_wanted:
            self.columns.write(slots, new)

    def _rescore(self, batches: list[Batch], cached: Tensor) -> None:
        score: Any = self.strategy.cached_score
        view = self.network.view(None)
        for batch in batches:
            pool = self.inputs.pool(batch.rows)
            pool.known_logits = self.exact_logits(batch)
            cached[batch.slots] = scores.evaluate(score, pool, view, None)  # type: ignore[arg-type]

    def absorb(self, task: int, rows: np.ndarray, epochs: int) -> None:
        self._hand_scores_to_memory()
        super().absorb(task, rows, epochs)
        self._take_scores_from_memory()

    def state(self) -> dict[str, Any]:
        self._hand_scores_to_memory()
        return super().state()

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self._take_scores_from_memory()

    def _hand_scores_to_memory(self) -> None:
        if self._scores is not None and len(self.memory):
            self.memory.stored().set_column("score", self._scores[: len(self.memory)].cpu().numpy())

    def _take_scores_from_memory(self) -> None:
        if self._scores is not None and len(self.memory):
            self._scores[: len(self.memory)] = torch.from_numpy(self.memory.stored().scores)


def _padded(pool: Pool, noise: list[np.ndarray]) -> tuple[Pool, list[np.ndarray]]:
    """A proportional draw from the whole buffer, padded to one of few sizes so that its graph can be used again.

    Such a draw takes the items with the shortest random waits. The padding waits for ever, so it is never drawn.
    """
    (waits,), extra = noise, (0, (1 << (len(pool) - 1).bit_length()) - len(pool))
    return pool[np.pad(np.arange(len(pool)), extra)], [np.pad(waits, extra, constant_values=np.inf)]


class _DrawnAhead:
    """Stands in for the generator that a strategy's numbers have already been drawn from."""

    def __init__(self, noise: list[Array]) -> None:
        self._noise = iter(noise)

    def random(self, shape: int | tuple[int, ...], dtype: Any = None) -> Array:
        return next(self._noise).reshape(shape)

    standard_exponential = random
