"""The Scattering Compositional Learner of Wu, Dong, Grosse & Ba (arXiv 2007.04212)."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from replaybench.raven.networks.scorer import CONTEXT, PANELS, CandidateScorer, completed

_CHANNELS = (1, 16, 16, 32, 32)
_GROUPS, _GROUP_WIDTH, _RELATIONS = 10, 8, 5
_FEATURES = _GROUPS * _GROUP_WIDTH


def _mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers[:-1])


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential()
        for _ in range(2):
            linear = nn.Linear(width, width)
            nn.init.normal_(linear.weight, std=0.005)
            self.branch.extend([nn.LayerNorm(width), nn.ReLU(), linear])

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class _Relation(nn.Module):
    """One number for a feature's values in nine panels."""

    def __init__(self) -> None:
        super().__init__()
        self.mlp, self.residual = _mlp(CONTEXT + 1, 64, 32, 1), _Residual(1)

    def forward(self, values: Tensor) -> Tensor:
        # The layer norm of a single value is a constant, so the block adds the same to every input.
        return self.mlp(values) + self.residual(values.new_zeros(1))


class ScatteringLearner(CandidateScorer):
    """Published for 160x160 panels. At other sizes only the width of `placing` differs."""

    def __init__(self, input_shape: tuple[int, ...]) -> None:
        super().__init__(input_shape, smallest_side=16)
        self.convolutions = nn.Sequential()
        for inputs, outputs in pairwise(_CHANNELS):
            self.convolutions.extend([nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU(True)])
        self.placing = nn.Linear(math.prod(math.ceil(side / 16) for side in input_shape[1:]), _FEATURES)
        self.attributes = nn.Sequential(_mlp(_CHANNELS[-1] * _GROUP_WIDTH, 128, _GROUP_WIDTH), _Residual(_GROUP_WIDTH))
        self.mixing = _Residual(_FEATURES)
        self.relations = nn.ModuleList(_Relation() for _ in range(_RELATIONS))
        self.hidden = nn.Sequential(nn.Linear(_FEATURES * _RELATIONS, 128), nn.ReLU())
        self.head = nn.Linear(128, 1)

    def candidate_features(self, x: Tensor) -> Tensor:
        pixels = 255 * (1 - x.flatten(0, 1))  # The authors do not scale them.
        # With one channel this only relabels the strides, which selects the faster channels-last kernels.
        maps = self.convolutions(pixels.unsqueeze(3).permute(0, 3, 1, 2))
        groups = self.placing(maps.flatten(2)).unflatten(2, (_GROUPS, _GROUP_WIDTH)).transpose(1, 2).flatten(2)
        panels = self.mixing(self.attributes(groups).view(len(x), PANELS, _FEATURES))
        values = completed(panels).mT.flatten(0, 1)
        relations = torch.stack([relation(values).view(-1, _FEATURES) for relation in self.relations]).softmax(0)
        return self.hidden(relations.permute(1, 2, 0).flatten(1))
