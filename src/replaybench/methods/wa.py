"""Weight aligning (Zhao et al., 2020): after each task, the new classes' weights get the old ones' mean length."""

import torch

from replaybench.methods.base import TaskView
from replaybench.methods.incremental import Rebalanced
from replaybench.parts import output_layer
from replaybench.spec import Spec


class WeightAligning(Rebalanced):
    summary = "Zhao et al.: distillation on the task and the buffer, then new classes' weights scaled like the old"

    def conflict(self, settings: Spec) -> str | None:
        if settings.head == "cosine":
            return "method=wa changes the lengths of the last layer's weights, which head=cosine ignores"
        return super().conflict(settings)

    @torch.no_grad()
    def end_task(self, task: TaskView) -> None:
        # It is looked for after the first task too, so that a model without one is refused early.
        weight = output_layer(self.model, next(task.batches(2)).x).weight
        if self.is_biased_by(task):
            lengths = weight.norm(dim=1)
            weight[self.new] *= lengths[self.old].mean() / lengths[self.new].mean()
        super().end_task(task)
