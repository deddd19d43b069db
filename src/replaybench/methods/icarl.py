"""iCaRL (Rebuffi et al., 2017): labels teach the new classes' sigmoids, and the last task's model the old ones'."""

from types import MappingProxyType

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from replaybench.errors import ReplayBenchError
from replaybench.methods.base import Step, TaskView
from replaybench.methods.incremental import ClassIncremental
from replaybench.parts import evaluation_copy
from replaybench.spec import Spec


class ICaRL(ClassIncremental):
    summary = "Rebuffi et al.: sigmoid distillation on the task and its herded exemplars, tested by class means"
    defaults = MappingProxyType({"keep": "herding", "predict": "ncm"})
    defined_by = ("predict",)

    def stream_conflict(self, settings: Spec, classes: list[set[int]]) -> str | None:
        count = len(set().union(*classes))
        if settings.memory != "unbounded" and settings.memory < count:
            return f"method=icarl never predicts a class without an exemplar, so it needs a memory of {count} or more"
        return super().stream_conflict(settings, classes)

    def begin_task(self, task: TaskView) -> None:
        super().begin_task(task)
        if not self.old:
            self._refuse_a_softmax(next(task.batches(2)).x)

    def gradients(self, step: Step) -> Tensor:
        batch = step.new
        step.forward(batch)
        wanted = one_hot(batch.y, batch.logits.shape[1]).to(batch.logits)
        if self.old:  # An exemplar's label is overruled too.
            wanted[:, self.old] = self.teachers_logits(batch.x)[:, self.old].sigmoid()
        seen = self.old + self.new
        loss = binary_cross_entropy_with_logits(batch.logits[:, seen], wanted[:, seen])
        loss.backward()
        return loss

    @torch.no_grad()
    def _refuse_a_softmax(self, x: Tensor) -> None:
        """The sigmoid of a probability is never below a half, and that of its logarithm never above."""
        outputs = super().predict(evaluation_copy(self.model), x)
        if any(torch.allclose(values.sum(1), values.new_ones(())) for values in (outputs, outputs.exp())):
            raise ReplayBenchError(
                f"method=icarl takes each logit's sigmoid, but model {self.settings.model} ends in a softmax; remove it"
            )
