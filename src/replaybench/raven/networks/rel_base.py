"""Rel-Base, the network of Hayes and Kanan's experiments."""

import math

import torch
from torch import Tensor, nn

from replaybench.raven.networks.scorer import CONTEXT, PANELS, CandidateScorer, completed


class _PositionDropout(nn.Dropout1d):
    """Zeroes all channels at a position, where `Dropout1d` zeroes all positions of a channel."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class _SpanMeans(nn.AdaptiveAvgPool1d):
    """Apple GPUs refuse a length that is no multiple of the output's, so there the same spans are averaged singly."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_mps:
            return super().forward(x)
        length, count = x.shape[-1], self.count
        spans = (x[..., n * length // count : math.ceil((n + 1) * length / count)] for n in range(count))
        return torch.stack([span.mean(-1) for span in spans], -1)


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


class Residual1d(nn.Module):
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


class RelBase(CandidateScorer):
    """Rel-Base of Spratley, Ehinger & Miller (ECCV 2020), published for 80x80 panels."""

    def __init__(self, input_shape: tuple[int, ...]) -> None:
        # A panel of 16x16 shrinks to one pixel, which leaves the last pooling fewer inputs than outputs.
        super().__init__(input_shape, smallest_side=17)
        self.panel_encoder = nn.Sequential(_Residual2d(1, 64, 64), _Residual2d(64, 64, 16))
        self.sequence_encoder = nn.Sequential(
            Residual1d(CONTEXT + 1, 64, 128),
            nn.MaxPool1d(6, 4, 1),
            Residual1d(128, 128, 64),
            _SpanMeans(16),
            nn.Flatten(),
        )
        self.hidden = nn.Sequential(nn.Linear(1024, 512), nn.ELU(), nn.BatchNorm1d(512), nn.Dropout(0.5))
        self.head = nn.Linear(512, 1)

    def panel_features(self, x: Tensor) -> Tensor:
        return self.panel_encoder(x.flatten(0, 1).unsqueeze(1))

    def candidate_features(self, x: Tensor) -> Tensor:
        panels = self.panel_features(x).reshape(len(x), PANELS, -1)
        return self.hidden(self.sequence_encoder(completed(panels)))
