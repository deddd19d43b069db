"""The `Step` that a method and a loss work through. It checks what a user's parts give back."""

from functools import cached_property, partial
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor

from replaybench.errors import ReplayBenchError
from replaybench.methods.base import Batch
from replaybench.methods.source import StepPlan
from replaybench.selection.lookahead import Stepped, stepped_by_own_gradients, trained_parameters
from replaybench.training.learner import Learner
from replaybench.training.network import described


class Passes:
    def __init__(self, learner: Learner, plan: StepPlan) -> None:
        self._network, self._plan, self._learner = learner.network, plan, learner
        self._method, self._loss, self.source = learner.parts_in_use(plan.is_base)
        self._needs_features = self._method.needs_features or self._loss.needs_features
        self.task, self.epoch, self.optimizer = plan.task, learner.progress.epoch, learner.network.optimizer
        self.new = learner.network.inputs.batch(plan.rows, plan.augmentation)
        self.lends_gradient = learner.lends_gradient
        self.one_pass = learner.spec.passes == "joint" or (
            learner.network.treats_samples_alike and not self.lends_gradient
        )
        self.replayed: list[Batch] = []
        self.stepped: Stepped | None = None  # The look-ahead, once the new batch's gradient is at hand.
        self._has_drawn = False
        self._unused_logits: set[int] = set()  # Batches, by id. Each loss gets a pass of its own.

    def gradients(self) -> Tensor:
        with self._network.cost.watching(), self._network.blame("method"):
            loss = self._checked(self._method.hook("gradients")(self), "method", "gradients")
        must_leave_gradients = self._network.run.has_users_update and not self._method.overrides("apply")
        if must_leave_gradients and all(weight.grad is None for weight in trained_parameters(self.optimizer)):
            raise ReplayBenchError(
                f"the method {self._network.spec.method} left no gradient; call backward() or step.set_gradient()"
            )
        return loss

    def apply(self) -> None:
        with self._network.cost.watching(), self._network.blame("method"):
            self._method.hook("apply")(self)

    @property
    def seen_classes(self) -> Tensor:
        return self._network.inputs.on_device(self._plan.seen_classes)

    def replay(self) -> list[Batch]:
        if not self._has_drawn:
            self._has_drawn = True
            self._learner.called.add("replay")
            with self._network.cost.watching(False):
                self.replayed = self.source.draw(self._plan, self.new, self.stepped)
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
        """A stream of their own, so that further views change no other arm's pairing."""
        return self._network.streams.at("further views", self._plan.number)

    def forward(self, *batches: Batch) -> None:
        self._network.forward(batches, self._needs_features)
        self._unused_logits.update(map(id, batches))

    def loss(self) -> Tensor:
        loss = self._of_loss("total")
        if not loss.requires_grad:
            raise ReplayBenchError(f"the loss {self._network.spec.loss} does not depend on any trained weight")
        return loss

    def new_loss(self) -> Tensor:
        loss = self._of_loss("new", self.new)
        if not self.lends_gradient or self._has_drawn:
            return loss
        loss.backward()
        self.stepped = partial(stepped_by_own_gradients, self.optimizer)
        return loss.detach().requires_grad_()

    def old_loss(self) -> Tensor:
        return self._of_loss("old", *self.replayed) if self.replay() else self.new.x.new_zeros(())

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

    def _of_loss(self, hook: str, *batches: Batch) -> Tensor:
        for batch in batches:
            if id(batch) not in self._unused_logits:
                self.forward(batch)
            self._unused_logits.remove(id(batch))
        self._learner.called.add(hook)
        with self._network.blame("loss"):
            return self._checked(self._loss.hook(hook)(self, *batches), "loss", hook)

    def _checked(self, loss: Any, setting: str, hook: str) -> Tensor:
        if not isinstance(loss, Tensor) or loss.ndim:
            raise ReplayBenchError(
                f"the {setting} {getattr(self._network.spec, setting)} must return a loss from {hook}() "
                f"as a tensor with no dimensions, not {described(loss)}"
            )
        return loss
