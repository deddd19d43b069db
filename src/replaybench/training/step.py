"""One step: the updates on one batch of new samples."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from replaybench.errors import ReplayBenchError
from replaybench.methods.base import Batch, Loss
from replaybench.methods.source import Source, StepPlan
from replaybench.parts import blend
from replaybench.selection.isolation import seed_global_generators
from replaybench.selection.lookahead import Stepped, stepped_by_own_gradients, trained_parameters
from replaybench.training.learner import Learner
from replaybench.training.network import described
from replaybench.training.schedule import Schedule


def step(learner: Learner, schedule: Schedule, rows: np.ndarray) -> None:
    if learner.network.uses_global_randomness:
        seed_global_generators(learner.network.streams.at("dropout", learner.progress.steps))
    for plan in plans(learner, schedule, rows):
        update(learner, plan)


def update(learner: Learner, plan: StepPlan) -> None:
    network, (method, loss, source) = learner.network, learner.parts_in_use(plan.is_base)
    passes = Passes(learner, plan, loss, source)
    with network.cost.watching():
        network.loss_total += method.gradients(passes).detach()  # It asks for the loss, and the loss asks for replay.
    # Before the weights move, so that stored scores and logits are those that the batch was trained with.
    source.learn(plan, passes.new, passes.replayed)
    with network.cost.watching():
        method.apply(passes)
    network.clear_gradients()
    if learner.average and plan.average_share is not None:
        blend(learner.average.model, network.model, plan.average_share)


def plans(learner: Learner, schedule: Schedule, rows: np.ndarray) -> Iterator[StepPlan]:
    """One for each update on this batch."""
    spec, inputs, progress = learner.spec, learner.network.inputs, learner.progress
    updates = 1 if schedule.is_base else spec.updates
    numbers = range(progress.steps * updates, (progress.steps + 1) * updates)
    average = None if schedule.is_base else learner.average
    progress.steps += 1
    learner.note_classes(rows)
    for number in numbers:
        rng = learner.network.streams.at("augmentation", number) if inputs.augments else None
        yield StepPlan(
            task=0 if spec.scenario == "blurry" else schedule.task,
            stream_task=schedule.task,
            is_base=schedule.is_base,
            number=number,
            rows=rows,
            augmentation=inputs.draw_augmentation(len(rows), rng),
            rng=rng,
            wanted=spec.replay_batch if schedule.replay_share is None else schedule.batch - len(rows),
            stores=number == numbers[-1] and (not progress.epoch or spec.storing == "every-epoch"),
            seen_classes=learner.seen_classes,
            average_share=np.array(average.next_share()) if average else None,
        )


def review(learner: Learner, schedule: Schedule) -> None:
    """One pass over the buffer after a streamed task. Its items are the new batch, and nothing is drawn or stored."""
    spec, network, stored = learner.spec, learner.network, learner.source.stored_rows()
    if not (spec.review and schedule.epochs and len(stored)) or schedule.is_base:
        return
    rng, size = network.streams.at("review", schedule.task), min(max(1, spec.largest_draw), len(stored))
    batches = rng.permutation(stored)[len(stored) % size :].reshape(-1, size)
    rates = [group["lr"] for group in network.optimizer.param_groups]
    network.set_rates([spec.review * rate for rate in rates])
    for number, rows in enumerate(batches, start=learner.progress.steps * spec.updates):
        plan = StepPlan(
            task=schedule.task,
            stream_task=schedule.task,
            is_base=False,
            number=number,
            rows=rows,
            augmentation=network.inputs.draw_augmentation(size, rng if network.inputs.augments else None),
            rng=None,
            wanted=0,
            stores=False,
            seen_classes=learner.seen_classes,
            average_share=np.array(learner.average.next_share()) if learner.average else None,
        )
        update(learner, plan)
    network.set_rates(rates)


class Passes:
    """The `Step` that a method and a loss work through."""

    def __init__(self, learner: Learner, plan: StepPlan, loss: Loss, source: Source) -> None:
        self._network, self._plan, self._loss, self._source = learner.network, plan, loss, source
        self._needs_features = not plan.is_base and (
            learner.parts.method.needs_features or learner.parts.loss.needs_features
        )
        self.task, self.epoch, self.optimizer = plan.task, learner.progress.epoch, learner.network.optimizer
        self.new = learner.network.inputs.batch(plan.rows, plan.augmentation)
        self.lends_gradient = learner.lends_gradient
        self.one_pass = learner.spec.passes == "joint" or (
            learner.network.treats_samples_alike and not self.lends_gradient
        )
        self.replayed: list[Batch] = []
        self.stepped: Stepped | None = None  # Gives the weights after a step on the new batch, once that is known.
        self.has_drawn = False
        self._unused_logits: set[int] = set()  # The ids of batches whose last pass no loss has used yet.

    @property
    def seen_classes(self) -> Tensor:
        return self._network.inputs.on_device(self._plan.seen_classes)

    def replay(self) -> list[Batch]:
        if not self.has_drawn:
            self.has_drawn = True
            with self._network.cost.watching(False):
                self.replayed = self._source.draw(self._plan, self.new, self.stepped)
        return self.replayed

    def unaugmented(self, batch: Batch) -> Batch:
        return self._network.inputs.batch(batch.rows)

    def augmented(self, batch: Batch) -> Batch:
        inputs = self._network.inputs
        if not inputs.augments:
            raise ReplayBenchError("step.augmented needs augmented images: set crop or flip, or distort")
        plain = Batch(batch.x, batch.y, batch.labels) if batch.rows is None else self.unaugmented(batch)
        return inputs.augmented(plain, inputs.draw_augmentation(len(batch), self._rng_of_views))

    @cached_property
    def _rng_of_views(self) -> Generator:
        """Extra views draw from a separate stream, so the run's usual augmentation stays paired with other arms'."""
        return self._network.streams.at("further views", self._plan.number)

    def forward(self, *batches: Batch) -> None:
        self._network.forward(batches, self._needs_features)
        self._unused_logits.update(map(id, batches))

    def loss(self) -> Tensor:
        loss = self._loss.total(self)
        if not loss.requires_grad:
            raise ReplayBenchError(f"the loss {self._network.spec.loss} does not depend on any trained weight")
        return loss

    def new_loss(self) -> Tensor:
        self._take_logits([self.new])
        loss = self._loss.new(self, self.new)
        if not self.lends_gradient or self.has_drawn:
            return loss
        # The strategy looks ahead by this gradient, so it is taken now, and not again with the whole loss.
        loss.backward()
        self.stepped = partial(stepped_by_own_gradients, self.optimizer)
        return loss.detach().requires_grad_()

    def old_loss(self) -> Tensor:
        if not self.replay():
            return self.new.x.new_zeros(())
        self._take_logits(self.replayed)
        return self._loss.old(self, *self.replayed)

    def gradient(self, loss: Tensor) -> Tensor:
        weights = trained_parameters(self.optimizer)
        parts = torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
        return torch.cat([part.to_dense().flatten() for part in parts])

    def set_gradient(self, gradient: Tensor) -> None:
        weights = trained_parameters(self.optimizer)
        sizes = [weight.numel() for weight in weights]
        if not isinstance(gradient, Tensor) or gradient.shape != (sum(sizes),):
            raise ReplayBenchError(
                f"the method {self._network.spec.method} must give set_gradient a tensor shaped ({sum(sizes)},), "
                f"not {described(gradient)}"
            )
        for weight, part in zip(weights, gradient.detach().split(sizes), strict=True):
            # In the weight's own memory layout, which a fused optimiser takes for granted.
            weight.grad = torch.empty_like(weight).copy_(part.view(weight.shape))

    def _take_logits(self, batches: list[Batch]) -> None:
        """A pass serves one loss only, since the weights may have moved by the time of the next."""
        for batch in batches:
            if id(batch) not in self._unused_logits:
                self.forward(batch)
            self._unused_logits.remove(id(batch))
