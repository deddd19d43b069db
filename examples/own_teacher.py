"""Distillation from a moving average of the network, after Michel et al. (arXiv 2309.02870).

Try: replaybench compare --method replay,examples/own_teacher.py:MomentumTeacher --set crop=2 --tune weight=1,3
"""

import copy

import torch
from torch.func import functional_call
from torch.nn.functional import kl_div

from replaybench import Method


class MomentumTeacher(Method):
    def __init__(self, weight=1.0, rate=0.01, temperature=4.0):
        self.weight, self.rate, self.temperature = weight, rate, temperature
        self.teacher = None

    def begin_task(self, task):
        if self.teacher is None:
            self.teacher = copy.deepcopy(self.model).eval()

    def gradients(self, step):
        loss = step.loss()
        for batch in (step.new, *step.replay()):
            with torch.no_grad():
                taught = (self.teacher(step.augmented(batch).x) / self.temperature).softmax(1)
            mismatch = kl_div((batch.logits / self.temperature).log_softmax(1), taught, reduction="batchmean")
            loss = loss + self.weight * self.temperature**2 * mismatch
        loss.backward()
        return loss

    @torch.no_grad()
    def apply(self, step):
        step.optimizer.step()
        for slow, fast in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            slow.lerp_(fast, self.rate)

    def predict(self, model, x):
        """With the mean of the teacher's weights and the student's."""
        slow = dict(self.teacher.named_parameters())
        return functional_call(model, {name: (fast + slow[name]) / 2 for name, fast in model.named_parameters()}, x)

    def state_dict(self):
        return self.teacher.state_dict()

    def load_state_dict(self, state):
        self.begin_task(None)
        self.teacher.load_state_dict(state)
