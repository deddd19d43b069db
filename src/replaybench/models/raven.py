"""Networks for RAVEN puzzles.

Both take (B, 16, H, W) panels scaled to 1 - pixel / 255. They score each candidate apart from the others, so they
cannot find the answer by comparing candidates.
"""

import math

import torch
from torch import Tensor, nn

from replaybench.errors import ReplayBenchError

_PANELS, _CONTEXT, _CANDIDATES = 16, 8, 8


class _CandidateScorer(nn.Module):
    head: nn.Linear

    def __init__(self, input_shape: tuple[int, ...], smallest_side: int) -> None:
        super().__init__()
        if len(input_shape) != 3 or input_shape[0] != _PANELS or min(input_shape[1:]) < smallest_side:
            raise ReplayBenchError(
                f"{type(self).__name__} needs puzzles of {_PANELS} panels of at least {smallest_side}x{smallest_side} "
                f"pixels, not samples of shape {tuple(input_shape)}"
            )

    def candidate_features(self, x: Tensor) -> Tensor:
        """The head's input, (8 B, D), with each problem's candidates in adjacent rows."""
        raise NotImplementedError

    def replay_features(self, x: Tensor) -> Tensor:
        return self.candidate_features(x).view(len(x), _CANDIDATES, -1).mean(1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.candidate_features(x)).view(len(x), _CANDIDATES)


class _PositionDropout(nn.Dropout1d):
    """Zeroes all channels at a position, where `Dropout1d` zeroes all positions of a channel."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class _Residual2d(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.units = nn.Sequential(self._unit(inputs, hidden), self._unit(hidden, outputs))
        self.shortcut = nn.Sequential(
            nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.Conv2d(inputs, outputs, 1, bias=False)
        )

    @staticmethod
    def _unit(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 7, 2, 3), nn.ELU(), nn.BatchNorm2d(outputs), nn.Dropout2d(0.1))

    def forward(self, x: Tensor) -> Tensor:
        return self.units(x) + self.shortcut(x)


class _Residual1d(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.units = nn.Sequential(self._unit(inputs, hidden), self._unit(hidden, outputs))
        self.shortcut = nn.Conv1d(inputs, outputs, 1, bias=False)

    @staticmethod
    def _unit(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv1d(inputs, outputs, 7, 1, 3)
        return nn.Sequential(convolution, nn.ELU(), nn.BatchNorm1d(outputs), _PositionDropout(0.1))

    def forward(self, x: Tensor) -> Tensor:
        return self.units(x) + self.shortcut(x)


class RelBase(_CandidateScorer):
    """Rel-Base of Spratley, Ehinger & Miller (ECCV 2020), published for 80x80 panels."""

    def __init__(self, input_shape: tuple[int, ...]) -> None:
        # A panel of 16x16 shrinks to one pixel, which leaves the last pooling fewer inputs than outputs.
        super().__init__(input_shape, smallest_side=17)
        self.panel_encoder = nn.Sequential(_Residual2d(1, 64, 64), _Residual2d(64, 64, 16))
        self.sequence_encoder = nn.Sequential(
            _Residual1d(_CONTEXT + 1, 64, 128),
            nn.MaxPool1d(6, 4, 1),
            _Residual1d(128, 128, 64),
            nn.AdaptiveAvgPool1d(16),
            nn.Flatten(),
        )
        self.hidden = nn.Sequential(nn.Linear(1024, 512), nn.ELU(), nn.BatchNorm1d(512), nn.Dropout(0.5))
        self.head = nn.Linear(512, 1)

    def candidate_features(self, x: Tensor) -> Tensor:
        panels = self.panel_encoder(x.flatten(0, 1).unsqueeze(1)).reshape(len(x), _PANELS, -1)
        context = panels[:, None, :_CONTEXT].expand(-1, _CANDIDATES, -1, -1)
        sequences = torch.cat([context, panels[:, _CONTEXT:, None]], dim=2)
        return self.hidden(self.sequence_encoder(sequences.flatten(0, 1)))


class SmallReasoner(_CandidateScorer):
    """A network that trains on a CPU, made for 32x32 panels.

    Every panel becomes a vector of features. For each feature, a few learned weightings of a row's three values act as
    rules: a rule holds when it gives every row the same total. A candidate scores well if it extends a rule that the
    first two rows follow. All features share the rules, so what one attribute teaches carries over to the others.
    """

    def __init__(self, input_shape: tuple[int, ...], features: int = 64, rules: int = 4) -> None:
        super().__init__(input_shape, smallest_side=8)
        self.convolutions = nn.Sequential(nn.Conv2d(2, 24, 8, 4, 2), nn.ReLU(), nn.Conv2d(24, 48, 3, 2, 1), nn.ReLU())
        cells = math.prod(math.ceil(side // 4 / 2) for side in input_shape[1:])
        self.placed = nn.Linear(48 * cells, features - 24)
        self.pooled = nn.Linear(48 * 2, 24)
        self.rules = nn.Parameter(0.6 * torch.tensor([[1.0, 1, 1], [1, 1, -1], [1, -1, -1], [1, -2, 1]]))
        self.trust = nn.Linear(rules, rules)
        self.head = nn.Linear(features, 1)
        with torch.no_grad():
            self.trust.weight.copy_(0.5 - 2 * torch.eye(rules))
            self.head.weight.fill_(4 / features)

    def candidate_features(self, x: Tensor) -> Tensor:
        panels = x.flatten(0, 1)
        maps = self.convolutions(torch.stack([panels, (8 * panels).clamp(max=1)], -1).permute(0, 3, 1, 2))
        cells = maps.permute(0, 2, 3, 1).flatten(1, 2)
        z = torch.cat([self.placed(cells.flatten(1)), self.pooled(torch.cat([cells.mean(1), cells.amax(1)], 1))], 1)
        z = z.view(len(x), _PANELS, -1)
        z = z * (z[:, :8].var(1, keepdim=True, correction=0).mean(2, keepdim=True) + 1e-5).rsqrt()
        rows = self.rules @ z[:, :6].unflatten(1, (2, 3))
        third = (self.rules[:, :2] @ z[:, 6:8])[:, None] + self.rules[:, 2:] * z[:, 8:, None]
        trust = self.trust((rows[:, 0] - rows[:, 1]).abs().mT).mT
        return (trust[:, None] - 2 * (third - rows.mean(1, keepdim=True)).abs()).logsumexp(2).flatten(0, 1)
