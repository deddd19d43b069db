"""Replay from a buffer. It holds row numbers, so it stays small however large the samples are."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybench.errors import ReplayBenchError
from replaybench.memory.memory import Memory
from replaybench.memory.policies import DROP
from replaybench.methods.base import Batch, Loss
from replaybench.methods.source import Source, StepPlan, Usage
from replaybench.methods.table import Parts
from replaybench.selection.access import Access
from replaybench.selection.arrays import Array
from replaybench.selection.lookahead import Stepped
from replaybench.selection.view import ModelView
from replaybench.training.inputs import in_drawn_order, in_stored_order
from replaybench.training.network import Network, described

_ALWAYS_FITS = 1_000_000
NO_MODEL = ModelView(None)


class BufferSource(Source):
    def __init__(self, network: Network, parts: Parts) -> None:
        self.network, self.spec, self.inputs = network, network.spec, network.inputs
        spec, inputs, storage = self.spec, self.inputs, parts.storage
        self.usage: Usage = Usage(network.dataset, len(network.tasks))
        self.strategy, self._parts = parts.strategy, parts
        self.stores_at_task_end = (
            storage.at_task_end or parts.method.schedule == "mixed" or spec.storing == "task-share"
        )
        self._draws_blind = self.strategy.is_blind
        self._stores_blind = storage.is_blind and not self.strategy.cached_score

        def load(stored: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            return inputs.samples(stored[0].numpy())

        def targets(stored: tuple[Tensor, Tensor]) -> Tensor:
            return torch.from_numpy(inputs.targets(stored[0].numpy()))

        # A capacity beyond the stream's length changes nothing, and a huge one could not be allocated.
        stream = sum(len(task.train) for task in network.tasks)
        if spec.storing == "every-epoch":
            by_steps = (
                0 if spec.steps_per_task == "off" else spec.steps_per_task * (spec.batch + 1) * len(network.tasks)
            )
            stream = stream * spec.epochs + by_steps
        capacity = None if spec.memory == "unbounded" else min(spec.memory, max(stream, _ALWAYS_FITS))
        self.memory = Memory(capacity, self.strategy, spec.seed, spec.candidates, storage, Access(), load, targets)
        self.room = min(capacity or stream, stream)
        # For the record of what was replayed. In a blurry stream, the memory is not told an item's task.
        self._task_of = np.zeros(len(network.dataset.y), np.int32)
        for number, task in enumerate(network.tasks):
            self._task_of[task.train] = number
        self.columns = StoredColumns(network, parts.loss, self.room)

    def draw(self, plan: StepPlan, new: Batch, stepped: Stepped | None) -> list[Batch]:
        view, batches = NO_MODEL if self._draws_blind else self.network.view(new, stepped), []
        for _ in range(self.draws_in(plan)):
            with self.network.cost.selecting:
                slots = self.memory.choose(plan.wanted, view, self.excluded_task(plan)).slots
            if len(slots):
                rows = self.stored_rows()[slots]
                self.record_use(plan.stream_task, rows)
                batch = self.inputs.batch(rows, self.inputs.draw_augmentation(len(rows), plan.rng))
                batches.append(self.with_columns(batch, slots))
        return batches

    def learn(self, plan: StepPlan, new: Batch, old: list[Batch]) -> None:
        view = NO_MODEL if self._stores_blind else self.network.view(new)
        for batch in old if self.strategy.cached_score else ():
            with self.network.cost.selecting:
                self.memory.rescore(self.memory.stored(batch.slots), view, self.exact_logits(batch))
        if plan.stores and not self.stores_at_task_end:
            slots = self.store(plan.task, new.rows, view, logits=self.exact_logits(new))
            if self.columns.are_wanted:
                self.columns.write(last_writes(slots), new)

    def draws_in(self, plan: StepPlan) -> int:
        replays = plan.wanted and len(self.memory) and (plan.task or self.spec.replay_first_task)
        return self._parts.loss.draws if replays else 0

    def excluded_task(self, plan: StepPlan) -> int | None:
        return plan.task if plan.task and self.spec.exclude_current else None

    def record_use(self, task: int, rows: np.ndarray) -> None:
        self.usage.record(self.inputs.labels(rows), task - self._task_of[rows], rows)

    def with_columns(self, batch: Batch, slots: Any) -> Batch:
        batch.slots = slots
        if self.columns.are_wanted:
            batch.stored = self.columns.read(batch)
        return batch

    def store(
        self,
        task: int,
        rows: np.ndarray,
        view: ModelView,
        uses: int = 1,
        logits: Tensor | None = None,
        score: bool = True,
    ) -> np.ndarray:
        """Returns the slot that each row was given, or DROP."""
        sample = torch.from_numpy(rows), torch.from_numpy(self.inputs.labels(rows))
        with self.network.cost.selecting:
            slots = self.memory.add(sample, view, task, uses, logits, score)
        drawable_at_once = not self.spec.exclude_current if task else self.spec.replay_first_task
        if drawable_at_once:
            self.usage.offer(rows[slots != DROP])
        return slots

    def exact_logits(self, batch: Batch) -> Tensor | None:
        return in_stored_order(batch, batch.logits.detach()) if self._has_exact_logits else None

    @cached_property
    def _has_exact_logits(self) -> bool:
        """Whether a cached score can take the training pass's logits, since an evaluation pass would give the same."""
        is_plain = not (self._parts.method.overrides("gradients") or self._parts.loss.overrides("total"))
        is_alike = self.network.treats_samples_alike and not self.spec.alters_images
        return bool(self.strategy.cached_score) and is_plain and is_alike

    def absorb(self, task: int, rows: np.ndarray, epochs: int) -> None:
        inputs = self.inputs
        rows = self._share_of(task, rows) if self.spec.storing == "task-share" else rows
        for part in [rows] if self._parts.storage.at_task_end else np.array_split(rows, -(-len(rows) // 32)):
            view = self.network.view(part, norm="running")
            slots = self.store(task, part, view, epochs)
            if self.columns.are_wanted:
                batch = inputs.batch(part)
                batch.logits = view.logits(inputs.pool(part)).float().to(inputs.device)
                if self._parts.loss.needs_features:
                    batch.features = view.features(inputs.pool(part), final=True).float().to(inputs.device)
                self.columns.write(last_writes(slots), batch)

    def _share_of(self, task: int, rows: np.ndarray) -> np.ndarray:
        """The task's equal share of the buffer, chosen at random and as evenly as can be among its classes."""
        assert self.spec.memory != "unbounded"
        rows = self.network.streams.at("task share", task).permutation(rows)
        labels, turns = self.inputs.labels(rows), np.empty(len(rows), np.int64)
        for label in np.unique(labels):
            turns[labels == label] = np.arange(np.count_nonzero(labels == label))
        return rows[np.argsort(turns, kind="stable")[: self.spec.memory // len(self.network.tasks)]]

    def end_task(self, task: int) -> None:
        if task + 1 < len(self.network.tasks):
            self.usage.offer(self.stored_rows())

    def stored_rows(self) -> np.ndarray:
        size = len(self.memory)
        return self.memory.contents.tensors[0].numpy()[:size] if size else super().stored_rows()

    def stored_batch(self, slots: np.ndarray) -> Batch:
        return self.with_columns(self.inputs.batch(self.stored_rows()[slots]), slots)

    def stored_bytes(self) -> int:
        columns = self.columns.state(len(self.memory)).values()
        return self.inputs.bytes_of(self.stored_rows()) + sum(column.nbytes for column in columns)

    def state(self) -> dict[str, Any]:
        columns = self.columns.state(len(self.memory))
        return {"memory": self.memory.state(), "columns": columns, "usage": self.usage.state()}

    def load(self, state: dict[str, Any]) -> None:
        self.memory.load(state["memory"])
        self.columns.load(state["columns"])
        self.usage.load(state["usage"])


def last_writes(slots: np.ndarray) -> np.ndarray:
    """Marks as dropped any item whose slot a later one takes, since a GPU may apply two writes in either order."""
    last = {slot: position for position, slot in enumerate(slots.tolist())}
    return np.array([slot if last[slot] == position else DROP for position, slot in enumerate(slots.tolist())])


class StoredColumns:
    """What a loss stores with each item, on the device and by slot. A spare last row takes the dropped items."""

    def __init__(self, network: Network, loss: Loss, room: int) -> None:
        self._network, self._loss, self._room = network, loss, room
        self.are_wanted = loss.overrides("store")
        self._tensors: dict[str, Tensor] = {}

    def write(self, slots: Array, batch: Batch) -> None:
        with self._network.cost.watching(), self._network.blame("loss"):
            columns = self._loss.hook("store")(batch)
        self._check(columns, len(batch))
        for name, values in columns.items():
            values = in_stored_order(batch, values.detach()) if name == "logits" else values.detach()
            if name not in self._tensors:
                self._tensors[name] = values.new_zeros((self._room + 1, *values.shape[1:]), device=batch.x.device)
            self._tensors[name][self._network.inputs.on_device(slots)] = values.to(batch.x.device)

    def read(self, batch: Batch) -> dict[str, Tensor]:
        columns = {name: tensor[self._network.inputs.on_device(batch.slots)] for name, tensor in self._tensors.items()}
        return columns | ({"logits": in_drawn_order(batch, columns["logits"])} if "logits" in columns else {})

    def tensors(self) -> list[Tensor]:
        return [tensor[:-1] for tensor in self._tensors.values()]

    def state(self, size: int) -> dict[str, Tensor]:
        return {name: tensor[:size].clone() for name, tensor in self._tensors.items()}

    def load(self, state: dict[str, Tensor]) -> None:
        for name, values in state.items():
            self._tensors[name] = values.new_zeros((self._room + 1, *values.shape[1:]), device=self._network.device)
            self._tensors[name][: len(values)] = values

    def _check(self, columns: object, n: int) -> None:
        must = f"the loss {self._network.spec.loss} must store"
        if not isinstance(columns, Mapping):
            raise ReplayBenchError(f"{must} a dict of tensors, not {described(columns)}")
        if self._tensors and columns.keys() != self._tensors.keys():
            raise ReplayBenchError(f"{must} the same names each time: {list(self._tensors)}, not {list(columns)}")
        for name, values in columns.items():
            if not isinstance(values, Tensor) or values.shape[:1] != (n,):
                raise ReplayBenchError(f"{must} {name!r} as a tensor with {n} rows, not {described(values)}")
            held = self._tensors.get(name, values)
            if held.shape[1:] != values.shape[1:] or held.dtype != values.dtype:
                raise ReplayBenchError(f"{must} {name!r} in the same shape and type each time")
