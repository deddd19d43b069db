"""What iCaRL, BiC and weight aligning share: each task brings new classes, and the last task's model is a teacher."""

from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from replaybench.methods.base import Method, Step, TaskView
from replaybench.parts import evaluation_copy, restricted_cross_entropy
from replaybench.spec import Spec


class ClassIncremental(Method):
    schedule = "mixed"
    defaults = MappingProxyType({"keep": "herding"})
    needs_classes = True

    def __init__(self) -> None:
        self.teacher: nn.Module | None = None
        self.old: list[int] = []  # The classes of the tasks that have ended.
        self.new: list[int] = []  # Those of the task in training. Between tasks there are none.

    def stream_conflict(self, settings: Spec, classes: list[set[int]]) -> str | None:
        for number, of_task in enumerate(classes):
            if of_task & set().union(*classes[:number]):
                return (
                    f"method={settings.method} tells old classes from new ones, so each must come in one task only, "
                    f"but task {number + 1} of this {settings.scenario} scenario repeats a class"
                )
        return None

    def begin_task(self, task: TaskView) -> None:
        self.new = task.classes.tolist()

    def end_task(self, task: TaskView) -> None:
        self.teacher = evaluation_copy(self.model)
        self.old, self.new = self.old + task.classes.tolist(), []

    @torch.no_grad()
    def teachers_logits(self, x: Tensor) -> Tensor:
        assert self.teacher is not None
        return super().predict(self.teacher, x)

    def state_dict(self) -> dict[str, Any]:
        return {
            "teacher": None if self.teacher is None else self.teacher.state_dict(),
            "old": self.old,
            "new": self.new,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.old, self.new = state["old"], state["new"]
        if state["teacher"] is not None:
            self.teacher = evaluation_copy(self.model)
            self.teacher.load_state_dict(state["teacher"])


class Rebalanced(ClassIncremental):
    """Wu et al.'s loss, for a method that removes the bias towards the new classes after each task."""

    def __init__(self, temperature: float = 2.0) -> None:
        super().__init__()
        self.temperature = temperature

    def conflict(self, settings: Spec) -> str | None:
        if settings.average:
            return f"method={settings.method} corrects the trained weights, not the averaged ones; set average=0"
        return None

    def gradients(self, step: Step) -> Tensor:
        batch, seen = step.new, self.old + self.new
        step.forward(batch)
        loss = restricted_cross_entropy(batch.logits, batch.y, torch.tensor(seen))
        if self.old:
            taught = (self.teachers_logits(batch.x)[:, self.old] / self.temperature).softmax(1)
            mismatch = cross_entropy(batch.logits[:, self.old] / self.temperature, taught)
            loss = loss.lerp(mismatch, len(self.old) / len(seen))
        loss.backward()
        return loss

    def is_biased_by(self, task: TaskView) -> bool:
        """Whether the task's classes are trained after others."""
        return bool(self.old) and task.number >= self.settings.pretrained_tasks

    def predict(self, model: nn.Module, x: Tensor) -> Tensor:
        """The outputs of classes that are yet to come were never trained, so they must not win."""
        logits, seen = super().predict(model, x), self.old + self.new
        scores = torch.full_like(logits, -torch.inf)
        scores[:, seen] = logits[:, seen]
        return scores
