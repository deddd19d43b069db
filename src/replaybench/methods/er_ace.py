"""ER-ACE: new samples compete only with each other, so they do not push old classes down."""

from types import MappingProxyType

import torch
from torch import Tensor

from replaybench.methods.base import Batch, Loss, Step
from replaybench.spec import Spec


class Asymmetric(Loss):
    summary = "new samples compete only with their own batch's classes, and those yet to come"
    defaults = MappingProxyType({"exclude_current": False, "replay_first_task": True})
    needs_classes, needs_host = True, False

    def new(self, step: Step, batch: Batch) -> Tensor:
        hidden = step.seen_classes.index_fill(0, batch.labels, False)
        return self.target.loss(batch.logits.masked_fill(hidden, -torch.inf), batch.y)

    def conflict(self, settings: Spec) -> str | None:
        if settings.exclude_current and settings.predict == "logits" and settings.scenario == "class":
            return (
                f"with loss={settings.loss} only replay teaches new classes against old ones, so it must include the "
                "current task (exclude_current=false, and no herding), unless predict=ncm"
            )
        return None
