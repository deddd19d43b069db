"""The default network for puzzles."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaybench.raven.networks.scorer import CANDIDATES, CONTEXT, PANELS, CandidateScorer


class _EdgeHarmonics(nn.Module):
    """Fixed descriptors of 16 overlapping regions: the length of the edges, and their 3- to 6-fold symmetry.

    Turning, moving or shading a polygon hardly changes them. Small convolutions alone are slow to learn that.
    """

    FOLDS = (3, 4, 5, 6)
    SPANS = ((0, 1), (0, 0.46), (0.54, 1), (0.3, 0.7))  # The halves leave out the line between them.
    WIDTH = (1 + len(FOLDS)) * len(SPANS) ** 2
    kernels: Tensor
    regions: Tensor

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        slope = torch.outer(torch.tensor([1.0, 3, 3, 1]), torch.tensor([-1, -1.6, 1.6, 1])) / 20
        self.register_buffer("kernels", torch.stack([slope, slope.T])[:, None], persistent=False)
        regions = torch.kron(self._spans(height), self._spans(width)) * 32 / math.sqrt(height * width)
        self.register_buffer("regions", regions, persistent=False)

    def _spans(self, side: int) -> Tensor:
        centres = torch.arange(2, side - 1, 2) / side
        return torch.stack([(start < centres) & (centres < end) for start, end in self.SPANS], 1).float()

    def forward(self, panels: Tensor) -> Tensor:
        silhouettes = (8 * panels.detach()).clamp(max=1)  # The lightest grey is about 1/8.
        across, down = functional.conv2d(silhouettes, self.kernels, stride=2).flatten(2).unbind(1)
        strength, direction = torch.hypot(across, down), torch.atan2(down, across)
        length = strength @ self.regions
        descriptors = [length / 20]
        for fold in self.FOLDS:
            phase = fold * direction
            harmonic = torch.hypot((strength * phase.cos()) @ self.regions, (strength * phase.sin()) @ self.regions)
            descriptors.append(harmonic / (length + 1))
        return torch.cat(descriptors, 1)


class _SmallPanelEncoder(nn.Module):
    """Features for what is where, for what is anywhere, and for shape. Keeping the three apart speeds up learning."""

    def __init__(self, height: int, width: int, features_each: int = 24) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(nn.Conv2d(1, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU())
        self.placed = nn.Linear(32 * math.ceil(height // 4 / 2) * math.ceil(width // 4 / 2), features_each)
        self.pooled = nn.Linear(32 * 2, features_each)
        self.shape = nn.Sequential(_EdgeHarmonics(height, width), nn.Linear(_EdgeHarmonics.WIDTH, features_each))

    def forward(self, panels: Tensor) -> Tensor:
        # With one channel this only relabels the strides, which selects the faster channels-last kernels.
        maps = self.convolutions(panels.squeeze(1).unsqueeze(3).permute(0, 3, 1, 2))
        pooled = torch.cat([maps.mean((2, 3)), functional.max_pool2d(maps, maps.shape[2:]).flatten(1)], 1)
        return torch.cat([self.placed(maps.permute(0, 2, 3, 1).flatten(1)), self.pooled(pooled), self.shape(panels)], 1)


class SmallReasoner(CandidateScorer):
    """A network that trains on a CPU, made for 32x32 panels.

    Most rules give every row the same weighted sum. So for each panel feature, one layer sees how far such sums differ
    between the first two rows, and how far the candidate's row is from them. All features share that layer, so what
    one attribute teaches carries over to the others.
    """

    treats_samples_alike = True

    def __init__(self, input_shape: tuple[int, ...], hidden: int = 16) -> None:
        super().__init__(input_shape, smallest_side=16)
        self.panel_encoder = _SmallPanelEncoder(*input_shape[1:])
        # Learned, but starting from Distribute Three, addition, subtraction and Progression.
        self.row_weights = nn.Parameter(0.6 * torch.tensor([[1.0, 1, 1], [1, 1, -1], [1, -1, -1], [1, -2, 1]]))
        self.context_layer = nn.Linear(len(self.row_weights), hidden)
        self.candidate_layer = nn.Linear(len(self.row_weights), hidden, bias=False)
        self.head = nn.Linear(hidden, 1)

    def candidate_features(self, x: Tensor) -> Tensor:
        panels = self.panel_encoder(x.flatten(0, 1).unsqueeze(1)).view(len(x), PANELS, -1)
        # Scaled by the context alone, so that no candidate affects another's score.
        variance = panels[:, :CONTEXT].var(1, keepdim=True, correction=0).mean(2, keepdim=True)
        panels = panels * (variance + 1e-5).rsqrt()
        full_rows, last_row, candidates = panels.split([6, 2, CANDIDATES], 1)
        # Sums are (problem, row or candidate, weighting, feature).
        sums = self.row_weights @ full_rows.unflatten(1, (2, 3))
        last_sums = self.row_weights[:, :2] @ last_row[:, None] + self.row_weights[:, 2:] * candidates[:, :, None]
        context_gap = (sums[:, :1] - sums[:, 1:]).abs()
        candidate_gap = (last_sums - sums.mean(1, keepdim=True)).abs()
        evidence = (self.context_layer(context_gap.mT) + self.candidate_layer(candidate_gap.mT)).relu_()
        return 4 * evidence.mean(2).flatten(0, 1)  # The factor lets the logits grow apart in fewer steps.
