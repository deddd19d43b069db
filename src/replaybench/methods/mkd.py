"""Momentum knowledge distillation (Michel et al., 2024): replay, with a moving average of the network as a teacher."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import kl_div

from replaybench.methods.base import Method, Step
from replaybench.models.building import logits_in
from replaybench.parts import evaluation_copy
from replaybench.spec import Spec


class MomentumDistillation(Method):
    summary = "Michel et al.: replay, with distillation from a moving average of the weights"
    needs_softmax = True

    def __init__(self, distill_lambda: float = 5.5, temperature: float = 4.0, teacher_rate: float = 0.01) -> None:
        self.distill_lambda, self.temperature, self.teacher_rate = distill_lambda, temperature, teacher_rate
        self.teacher: nn.Module | None = None

    def conflict(self, settings: Spec) -> str | None:
        if not 0 < self.teacher_rate <= 1:
            return f"teacher_rate should be above 0 and at most 1, not {self.teacher_rate}"
        return None

    def gradients(self, step: Step) -> Tensor:
        teacher, loss = self._teacher(), step.loss()
        batches = [step.new, *step.replay()]
        if skipped := [batch for batch in batches if batch.logits is None]:  # A user's loss may leave some out.
            step.forward(*skipped)
        views = [batches]
        if self.settings.alters_images:
            views.append([step.unaugmented(batch) for batch in batches])
            step.forward(*views[1])
        with torch.no_grad():
            taught = logits_in(teacher(torch.cat([batch.x for batch in batches])))
        for view in views:
            logits = torch.cat([batch.logits for batch in view])
            loss = loss + self.distill_lambda / len(views) * divergence(taught, logits, self.temperature)
        loss.backward()
        return loss

    @torch.no_grad()
    def apply(self, step: Step) -> None:
        step.optimizer.step()
        for slow, fast in zip(self._teacher().parameters(), self.model.parameters(), strict=True):
            if fast.requires_grad:
                slow.lerp_(fast, self.teacher_rate)

    def predict(self, model: nn.Module, x: Tensor) -> Tensor:
        """With the mean of the student's weights and the teacher's, and the student's batch-norm statistics."""
        teacher = model if self.teacher is None else self.teacher
        pairs = zip(model.named_parameters(), teacher.parameters(), strict=True)
        means = {name: (fast + slow) / 2 for (name, fast), slow in pairs if fast.requires_grad}
        return logits_in(functional_call(model, means, x))

    def state_dict(self) -> dict[str, Any]:
        return {} if self.teacher is None else {"teacher": self.teacher.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._teacher().load_state_dict(state["teacher"])

    def _teacher(self) -> nn.Module:
        """It is made at the first step and not in `begin_task`, since the method needs no task boundaries."""
        if self.teacher is None:
            self.teacher = evaluation_copy(self.model)
            self.teacher.train()  # Its averaged weights have no statistics of their own, so it takes each batch's.
        return self.teacher


def divergence(taught: Tensor, logits: Tensor, temperature: float) -> Tensor:
    wanted, given = ((values / temperature).log_softmax(1) for values in (taught, logits))
    return temperature**2 * kl_div(given, wanted, reduction="batchmean", log_target=True)
