"""A phase after each task that corrects the bias towards its classes, after Wu et al.'s BiC (CVPR 2019).

Try: replaybench compare --method replay,examples/own_phase.py:BiasCorrection
"""

import torch
from torch.nn.functional import cross_entropy

from replaybench import Method


class BiasCorrection(Method):
    """One item in `held_out_every` is never trained on. Those that the buffer holds then fit a scale and a shift."""

    ignores = ("loss_scale", "passes")

    def __init__(self, held_out_every=10, penalty=0.05):
        self.held_out_every, self.penalty = held_out_every, penalty
        self.correction = {}

    def is_held_out(self, batch):
        return torch.as_tensor(batch.rows % self.held_out_every == 0, device=batch.y.device)

    def begin_task(self, task):
        self.correction = {}

    def gradients(self, step):
        batches = [step.new, *step.replay()]
        step.forward(*batches)
        loss = sum((self.target.losses(batch.logits, batch.y) * ~self.is_held_out(batch)).mean() for batch in batches)
        loss.backward()
        return loss

    def end_task(self, task):
        self.model.eval()
        with torch.no_grad():
            held_out = [(self.model(batch.x), batch.y, self.is_held_out(batch)) for batch in task.stored(100)]
        logits, y, is_held_out = map(torch.cat, zip(*held_out, strict=True))
        if task.number == 0 or not is_held_out.any():
            return
        pair = torch.tensor([1.0, 0.0], device=y.device, requires_grad=True)
        optimizer = torch.optim.Adam([pair], lr=0.05)
        for _ in range(100):
            optimizer.zero_grad()
            scores = corrected(logits[is_held_out], task.classes, pair)
            (cross_entropy(scores, y[is_held_out]) + self.penalty * pair[1] ** 2).backward()
            optimizer.step()
        self.correction = {"classes": task.classes, "pair": pair.detach()}

    def predict(self, model, x):
        return corrected(model(x), **self.correction) if self.correction else model(x)

    def state_dict(self):
        return self.correction

    def load_state_dict(self, state):
        self.correction = state


def corrected(logits, classes, pair):
    return logits.index_copy(1, classes, pair[0] * logits[:, classes] + pair[1])
