"""ER-ACE: new samples compete only with each other, so they do not push old classes down."""

from types import MappingProxyType

import torch
from torch import Tensor

from replaybench.methods.base import Batch, Loss, Step
from replaybench.parts import restricted_cross_entropy
from replaybench.spec import Spec


class Asymmetric(Loss):
    summary = "new samples compete only with the classes of their own batch"
    defaults = MappingProxyType({"exclude_current": False, "replay_first_task": True})
    needs_classes, needs_host = True, False

    def new(self, step: Step, batch: Batch) -> Tensor:
        return restricted_cross_entropy(batch.logits, batch.y, batch.labels)

    def old(self, step: Step, *batches: Batch) -> Tensor:
        (batch,) = batches
        return self.target.loss(batch.logits.masked_fill(~step.seen_classes, -torch.inf), batch.y)

    def conflict(self, settings: Spec) -> str | None:
        if settings.exclude_current and settings.predict == "logits" and settings.scenario == "class":
            return (
                f"with loss={settings.loss} only replay teaches new classes against old ones, so it must include the "
                "current task (exclude_current=false, and no herding), unless predict=ncm"
            )
        return None


class AsymmetricWithUnseen(Asymmetric):
    summary = "as er-ace, but classes that are yet to come stay in both softmaxes"

    def new(self, step: Step, batch: Batch) -> Tensor:
        hidden = step.seen_classes.index_fill(0, batch.labels, False)
        return self.target.loss(batch.logits.masked_fill(hidden, -torch.inf), batch.y)

    old = Loss.old
