"""BiC (Wu et al., 2019): after each task, a scale and a shift of the new classes' logits, fitted on held-out items."""

import math
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from replaybench.errors import ReplayBenchError
from replaybench.methods.base import TaskView
from replaybench.methods.incremental import Rebalanced
from replaybench.spec import Spec

_BATCH = 100


class BiasCorrection(Rebalanced):
    summary = "Wu et al.: distillation on the task and the buffer, then a correction of the new classes' logits"

    def __init__(self, temperature: float = 2.0, held_out_share: float = 0.1, shift_penalty: float = 0.05) -> None:
        super().__init__(temperature)
        self.held_out_share, self.shift_penalty = held_out_share, shift_penalty
        self.correction: dict[str, Any] = {"classes": [], "scale": 1.0, "shift": 0.0}  # Only the latest applies.

    def conflict(self, settings: Spec) -> str | None:
        if not 0 < self.held_out_share <= 0.5:
            return f"held_out_share should be above 0 and at most 0.5, not {self.held_out_share}"
        if self.shift_penalty < 0:
            return f"shift_penalty should be 0 or more, not {self.shift_penalty}"
        if settings.reestimate_norm:
            return "method=bic fits its correction under the trained batch-norm statistics; set reestimate_norm=false"
        return super().conflict(settings)

    def stream_conflict(self, settings: Spec, classes: list[set[int]]) -> str | None:
        least = 2 * len(set().union(*classes[:-1]))
        too_small = settings.memory != "unbounded" and settings.memory < least
        reason = (
            f"method=bic needs a memory of {least} or more: of each old class, one item to hold out and one to learn"
        )
        return super().stream_conflict(settings, classes) or (reason if too_small else None)

    def begin_task(self, task: TaskView) -> None:
        super().begin_task(task)
        if not self.is_biased_by(task):
            return
        items = [(batch.rows, batch.labels.cpu().numpy()) for batch in chain(task.stored(_BATCH), task.batches(_BATCH))]
        rows, labels = map(np.concatenate, zip(*items, strict=True))
        each = max(1, math.floor(round(self.held_out_share * np.isin(labels, self.old).sum() / len(self.old), 9)))
        for age, classes in (("old", self.old), ("new", self.new)):
            by_class = [np.random.permutation(rows[labels == label]) for label in classes]
            held_out = np.concatenate([of_class[: min(each, len(of_class) // 2)] for of_class in by_class])
            if not len(held_out):
                raise ReplayBenchError(
                    f"method=bic has nothing to hold out in task {task.number + 1}: no {age} class has two samples"
                )
            task.hold_out(held_out)

    def end_task(self, task: TaskView) -> None:
        new, is_biased = self.new, self.is_biased_by(task)
        super().end_task(task)
        self.correction = {"classes": [], "scale": 1.0, "shift": 0.0}
        if is_biased:
            items = [(self.teachers_logits(batch.x), batch.y) for batch in task.held_out(_BATCH)]
            logits, y = (torch.cat(parts).cpu() for parts in zip(*items, strict=True))
            self.correction = fitted(logits, y, self.old, new, self.shift_penalty)

    def teachers_logits(self, x: Tensor) -> Tensor:
        return corrected(super().teachers_logits(x), **self.correction)

    def predict(self, model: nn.Module, x: Tensor) -> Tensor:
        """Within a task the model needs no correction, since it learns from a corrected teacher."""
        scores = super().predict(model, x)
        return scores if self.new else corrected(scores, **self.correction)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"correction": self.correction}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.correction = state["correction"]


def corrected(logits: Tensor, classes: list[int], scale: float | Tensor, shift: float | Tensor) -> Tensor:
    scores = logits.clone()
    scores[:, classes] = scale * logits[:, classes] + shift
    return scores


def fitted(logits: Tensor, y: Tensor, seen: list[int], new: list[int], shift_penalty: float) -> dict[str, Any]:
    """It takes a fixed number of steps, since on items that are all classified rightly the best scale is infinite."""
    positions = (y[:, None] == torch.tensor(seen)).long().argmax(1)
    class_weights = 1 / positions.bincount(minlength=len(seen)).clamp(min=1)  # A small class may have held out fewer.
    pair = torch.tensor([1.0, 0.0], requires_grad=True)
    optimizer = torch.optim.Adam([pair], lr=0.05)
    for _ in range(200):
        optimizer.zero_grad()
        scale, shift = pair
        loss = cross_entropy(corrected(logits, new, scale, shift)[:, seen], positions, class_weights)
        (loss + shift_penalty * shift**2).backward()
        optimizer.step()
    return {"classes": new, "scale": pair[0].item(), "shift": pair[1].item()}
