"""Weight aligning (Zhao et al., 2020): after each task, new classes' weights get the old ones' mean length."""

import torch

from replaybench.methods.base import TaskView
from replaybench.methods.incremental import Rebalanced
from replaybench.parts import output_layer
from replaybench.spec import Spec


class WeightAligning(Rebalanced):
    summary = "Zhao et al.: distillation on the task and the buffer, then new classes' weights scaled to the old length"

    def __init__(self, temperature: float = 2.0, may_lengthen: bool = True) -> None:
        super().__init__(temperature)
        self.may_lengthen = may_lengthen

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
            factor = lengths[self.old].mean() / lengths[self.new].mean()
            # After short training the new rows are the shorter ones, and lengthening them adds to their lead.
            weight[self.new] *= factor if self.may_lengthen else factor.clamp(max=1)
        super().end_task(task)
