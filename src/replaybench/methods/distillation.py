"""Distillation: nothing is replayed, and predictions stay near those of the last task's model."""

from typing import Any

import torch
from torch import Tensor, nn

from replaybench.methods.base import Method, Step, TaskView
from replaybench.parts import evaluation_copy


class Distillation(Method):
    summary = "as finetune-batch, kept near the last task's predictions"
    schedule, source = "epochs", None
    reads = ("distill_lambda", "temperature")
    needs_softmax, needs_host = True, False
    teacher: nn.Module | None = None

    def gradients(self, step: Step) -> Tensor:
        loss, temperature = step.loss(), self.settings.temperature
        if self.teacher is not None:
            with torch.no_grad():
                taught = (super().predict(self.teacher, step.new.x) / temperature).softmax(1)
            mismatch = self.target.loss(step.new.logits / temperature, taught)
            loss = loss + self.settings.distill_lambda * temperature**2 * mismatch
        loss.backward()
        return loss

    def end_task(self, task: TaskView) -> None:
        self.teacher = evaluation_copy(self.model)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.teacher is None else {"teacher": self.teacher.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self.teacher = evaluation_copy(self.model)
            self.teacher.load_state_dict(state["teacher"])
