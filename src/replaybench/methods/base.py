"""The seams that every loss and method is written against, ours and the user's. docs/own-parts.md is their manual."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from replaybench.data.dataset import Dataset
from replaybench.models.building import logits_in
from replaybench.spec import Spec
from replaybench.targets import Target


@dataclass
class Batch:
    x: Tensor
    y: Tensor  # The targets.
    labels: Tensor  # The classes or groups, by which items are balanced and reported.
    stored: dict[str, Tensor] = field(default_factory=dict)  # What the loss stored with them.
    logits: Tensor = None  # type: ignore[assignment]  # Set by the step's forward pass.
    features: Tensor = None  # type: ignore[assignment]  # Likewise, for a part that needs them.
    outputs: Any = None  # Likewise, all that the model returned for these items.
    rows: Any = None  # In the data set. Generated samples have none.
    slots: Any = None  # In the buffer.
    order: Tensor | None = None  # For puzzles, which stored candidate stands at each position.

    def __len__(self) -> int:
        return self.y.shape[0]


@dataclass(frozen=True)
class TaskView:
    number: int
    is_last: bool
    classes: Tensor  # The labels of the task's training samples.
    batches: Callable[[int], Iterator[Batch]]  # Those samples in batches of this size, not augmented.
    stored: Callable[[int], Iterator[Batch]]  # Likewise, the items that the buffer holds.
    hold_out: Callable[[np.ndarray], None]  # In `begin_task`, keeps these rows out of the task's steps.
    held_out: Callable[[int], Iterator[Batch]]  # Those items, in batches of this size.


class Step(Protocol):
    """One update, as a part sees it."""

    task: int
    epoch: int
    new: Batch
    optimizer: torch.optim.Optimizer
    one_pass: bool  # Whether new and replayed samples go through the model together.

    @property
    def seen_classes(self) -> Tensor:
        """For each class, whether the stream has brought it yet."""

    def replay(self) -> list[Batch]:
        """The batches that the strategy chooses; none while there is nothing to replay."""

    def unaugmented(self, batch: Batch) -> Batch: ...

    def augmented(self, batch: Batch) -> Batch:
        """The same items under a new draw of the run's augmentation."""

    def forward(self, *batches: Batch) -> None:
        """One training pass over all the batches, which sets their logits."""

    def loss(self) -> Tensor:
        """The run's whole loss."""

    def new_loss(self) -> Tensor: ...

    def old_loss(self) -> Tensor:
        """Zero while there is nothing to replay."""

    def gradient(self, loss: Tensor) -> Tensor:
        """Over all trained weights, as one vector."""

    def set_gradient(self, gradient: Tensor) -> None: ...


class Part:
    # The run sets these three before it calls anything.
    settings: Spec
    model: nn.Module
    target: Target

    summary = ""  # For `replaybench list`.
    defaults: Mapping[str, Any] = MappingProxyType({})  # Settings that it does not work without.
    reads: tuple[str, ...] = ()  # Settings that apply only where a part reads them.
    ignores: tuple[str, ...] = ()  # Settings that have no effect with it.
    needs_features = False
    needs_classes = False
    needs_softmax = False  # It treats the outputs as logits over classes, or over a puzzle's candidates.
    needs_host = True  # It may read a tensor's value or count in Python during a step, so no graph can capture it.

    def begin_task(self, task: TaskView) -> None:
        """Called before each task. By default it does nothing."""

    def end_task(self, task: TaskView) -> None:
        """Called after each task. By default it does nothing."""

    def conflict(self, settings: Spec) -> str | None:
        """A reason to refuse a run with these settings, or None."""
        return None

    def hook(self, name: str) -> Callable[..., Any]:
        """The class's method of this name. The part itself may keep something else under it, such as an `old` model."""
        return inspect.getattr_static(type(self), name).__get__(self, type(self))

    def overrides(self, *hooks: str) -> bool:
        base = Loss if isinstance(self, Loss) else Method
        return any(getattr(type(self), hook) is not getattr(base, hook) for hook in hooks)

    def declarations(self) -> dict[str, Any]:
        """The members that the run reads as it goes."""
        of_kind = ("draws", "outputs") if isinstance(self, Loss) else ("schedule", "source", "restarts")
        return {name: getattr(self, name) for name in ("settings", "model", "target", *of_kind)}


class Loss(Part):
    """What a run minimises. Subclass it, override what differs, and give your class as the setting `loss`.

    By default it is the target's loss, such as cross-entropy, on the new batch and on a replayed one.
    """

    draws = 1
    outputs: int | None = None  # The model's width, for a loss that trains no classifier.
    needs_augmentation = False

    def total(self, step: Step) -> Tensor:
        """The whole loss of an update. The default combines `new` and `old` as the setting `loss_scale` says."""
        if step.one_pass:
            step.forward(step.new, *step.replay())
        new_loss, old = step.new_loss(), step.replay()
        if not old:
            return new_loss
        if self.settings.loss_scale == "sum":
            return new_loss + step.old_loss()
        return step.old_loss().lerp(
            new_loss, new_share(self.settings.loss_scale, len(step.new), len(old[0]), step.task)
        )

    def new(self, step: Step, batch: Batch) -> Tensor:
        """The loss of the new batch, as one number."""
        return self.target.loss(batch.logits, batch.y)

    def old(self, step: Step, *batches: Batch) -> Tensor:
        """The loss of the replayed batches, as one number. It is not called while there is nothing to replay."""
        first, *others = (self.target.loss(batch.logits, batch.y) for batch in batches)
        return sum(others, first)

    def store(self, batch: Batch) -> dict[str, Tensor]:
        """Tensors to keep with the batch's items, a row for each. They return in a replayed batch's `stored`."""
        return {}


class Method(Part):
    """How a run moves its weights. Subclass it, override what differs, and give your class as the setting `method`.

    By default it takes one step of the optimiser down the run's loss.
    """

    # stream: one pass. epochs: several over the new task. cumulative: over all tasks so far. buffer: over the buffer.
    # mixed: over the new task and the buffer, shuffled together. The task is stored at its end.
    schedule: Literal["stream", "epochs", "cumulative", "buffer", "mixed"] = "stream"
    source: Literal["buffer", "generator"] | None = "buffer"
    restarts = False  # A new network is trained for each task.
    keeps_sums = False  # It has sums of its inputs in place of a network.
    defined_by: tuple[str, ...] = ()  # Settings that a user cannot change, since it would then be another method.

    @property
    def replays(self) -> bool:
        return self.schedule == "stream" and self.source is not None

    @property
    def takes_a_strategy(self) -> bool:
        return self.replays and "select" not in self.defined_by

    def stream_conflict(self, settings: Spec, classes: list[set[int]]) -> str | None:
        """A reason to refuse a stream whose tasks have these sets of labels, or None."""
        return None

    def network(self, build: Callable[[], nn.Module], settings: Spec, dataset: Dataset) -> nn.Module:
        """What it trains. `build` makes the run's model."""
        return build()

    def enter_task(self, task: int) -> bool:
        """Unlike `begin_task`, also called on resuming. Returns whether a pass now costs something else."""
        return False

    def further_networks(self) -> list[nn.Module]:
        """What its network holds beyond one plain model, which counts as stored."""
        return []

    def as_tested_on(self, task: int, model: nn.Module) -> Callable[[Tensor], Tensor]:
        return model

    def gradients(self, step: Step) -> Tensor:
        """Leaves a gradient on each weight. The loss that it returns is watched for divergence."""
        loss = step.loss()
        loss.backward()
        return loss

    def apply(self, step: Step) -> None:
        """Moves the weights. The default steps the optimiser."""
        step.optimizer.step()

    def predict(self, model: nn.Module, x: Tensor) -> Tensor:
        """A score for each class. `model` is the network under test, so it is the averaged one under `average`."""
        return logits_in(model(x))


def new_share(loss_scale: str, n_new: int, n_old: int, task: int) -> float:
    return {"sum": 0.5, "mean": n_new / (n_new + n_old), "tasks": 1 / max(2, task + 1)}[loss_scale]
