"""A network with several outputs, and a loss that trains them all.

Try: replaybench run --model examples/own_heads.py:build --set loss=examples/own_heads.py:EveryHead --set width=200
"""

import math

from torch import nn

from replaybench import Loss


class TwoDepths(nn.Module):
    def __init__(self, inputs, width, classes):
        super().__init__()
        self.first, self.second = nn.Linear(inputs, width), nn.Linear(width, width)
        self.early_head, self.head = nn.Linear(width, classes), nn.Linear(width, classes)

    def forward(self, x):
        early = self.first(x.flatten(1)).relu()
        return {"logits": self.head(self.second(early).relu()), "early": self.early_head(early)}


def build(input_shape, n_classes, width=100):
    return TwoDepths(math.prod(input_shape), width, n_classes)


class EveryHead(Loss):
    def new(self, step, batch):
        return sum(self.target.loss(output, batch.y) for output in batch.outputs.values())

    old = new
