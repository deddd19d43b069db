"""Sigmoid distillation, and prediction by the exemplars' means, after Rebuffi et al.'s iCaRL (CVPR 2017).

Try: replaybench compare --method replay,examples/own_prediction.py:Exemplars
"""

import copy
from types import MappingProxyType

import torch
from torch.nn.functional import binary_cross_entropy_with_logits, normalize, one_hot

from replaybench import Method
from replaybench.parts import NearestClassMean


class Exemplars(Method):
    defaults = MappingProxyType({"keep": "herding"})
    ignores = ("loss_scale", "passes")

    def __init__(self):
        self.old, self.old_classes, self.means = None, None, None

    def begin_task(self, task):
        self.old = copy.deepcopy(self.model).eval()

    def gradients(self, step):
        batches = [step.new, *step.replay()]
        step.forward(*batches)
        x, y, logits = (torch.cat([getattr(batch, name) for batch in batches]) for name in ("x", "y", "logits"))
        wanted = one_hot(y, logits.shape[1]).float()
        if self.old_classes is not None:
            with torch.no_grad():
                wanted[:, self.old_classes] = self.old(x)[:, self.old_classes].sigmoid()
        loss = binary_cross_entropy_with_logits(logits, wanted, reduction="sum") / len(y)
        loss.backward()
        return loss

    @torch.no_grad()
    def end_task(self, task):
        self.model.eval()
        exemplars = [(self.model.replay_features(batch.x), batch.labels) for batch in task.stored(100)]
        nearest = NearestClassMean(*map(torch.cat, zip(*exemplars, strict=True)))
        self.old_classes, self.means = nearest.classes, nearest.means

    def predict(self, model, x):
        scores = torch.full_like(model(x), -torch.inf)
        if self.means is not None:
            scores[:, self.old_classes] = normalize(model.replay_features(x)) @ self.means.T
        return scores

    def state_dict(self):
        return {"old": self.old.state_dict(), "classes": self.old_classes, "means": self.means}

    def load_state_dict(self, state):
        self.begin_task(None)
        self.old.load_state_dict(state["old"])
        self.old_classes, self.means = state["classes"], state["means"]
