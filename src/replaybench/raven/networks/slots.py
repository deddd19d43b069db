"""A network that knows where RAVEN draws its objects, and so learns the rules in seconds."""

import math
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaybench.raven.networks.scorer import CANDIDATES, CONTEXT, PANELS, CandidateScorer


class _View(NamedTuple):
    """Round windows whose objects are described together. Centres are (row, column), in 160ths of the panel."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    radius: float
    hole: float = 0  # As a share of the radius.


_SINGLE = (
    _View((80,), (80,), 80),
    _View((80,), (80,), 80, hole=0.32),  # An outer object without what is inside it.
    _View((80,), (80,), 26.4),
    _View((80,), (40,), 40),
    _View((80,), (120,), 40),
    _View((40,), (80,), 40),
    _View((120,), (80,), 40),
)
_GRIDS = (
    _View((40, 120), (40, 120), 40),
    _View((25, 80, 132), (25, 80, 132), 26.4),
    _View((67, 92), (67, 92), 13.2),
)
_VIEWS = (*_SINGLE, *_GRIDS)
_FOLDS = (3, 4, 5, 6)
_LOOKS = 4 + len(_FOLDS)
_LAYOUT = sum(len(grid.rows) * len(grid.columns) + 1 for grid in _GRIDS)
_FEATURES_PER_VIEW, _LAYOUT_FEATURES = 4, 8


class SlotDescriptors(nn.Module):
    """Fixed descriptors of a panel, which turning an object hardly changes.

    For each view: the darkness at the centre, two radii, the ink for that size, and the 3- to 6-fold symmetry, each
    averaged over the filled slots. Then which slots of the grids are filled, and how many.
    """

    filters: Tensor
    membership: Tensor

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        slots = [(n, centre) for n, view in enumerate(_VIEWS) for centre in product(view.rows, view.columns)]
        filters = [self._filters(_VIEWS[n], centre, height, width) for n, centre in slots]
        self.register_buffer("filters", torch.stack(filters, 2).flatten(1), persistent=False)
        membership = functional.one_hot(torch.tensor([n for n, _ in slots])).float()
        self.register_buffer("membership", membership, persistent=False)

    @staticmethod
    def _filters(view: _View, centre: tuple[int, int], height: int, width: int) -> Tensor:
        offsets = ((torch.arange(n) + 0.5) * 160 / n - at - 0.5 for n, at in zip((height, width), centre, strict=True))
        down, across = torch.cartesian_prod(*offsets).T / view.radius
        radius, angle = torch.hypot(down, across), torch.atan2(down, across)
        # This stops short of neighbouring objects and dividing lines.
        window = ((view.hole <= radius) & (radius < 0.95)).float()
        window /= window.sum()
        middle = (-radius.square() / 0.02).softmax(0)
        middle[middle < 1e-12] = 0  # Denormal numbers would slow the product down.
        # High powers weigh the outline, so that the fill matters little.
        harmonics = [window * radius**4 * wave(fold * angle) for wave in (torch.cos, torch.sin) for fold in _FOLDS]
        return torch.stack([middle, window, window * radius**4, window * radius**6, *harmonics], 1)

    def forward(self, panels: Tensor) -> Tensor:
        # Small differences of large sums tell the shapes apart, so these need full precision.
        with torch.autocast(panels.device.type, enabled=False):
            sums = (panels.detach().flatten(1) @ self.filters).unflatten(1, (-1, len(self.membership)))
        middle, ink, fourth, sixth, cosines, sines = sums.split([1, 1, 1, 1, len(_FOLDS), len(_FOLDS)], 1)
        fourth = fourth + 1e-7
        area, filled = sixth / fourth, (40 * ink).clamp(max=1)
        radii = area.sqrt(), (fourth / (ink + 1e-4)) ** 0.25
        looks = torch.cat([middle, *radii, ink / (area + 0.02), torch.hypot(cosines, sines) / fourth], 1)
        counts = filled @ self.membership
        looks = (looks * filled) @ self.membership / (counts + 0.01)
        return torch.cat([looks.mT.flatten(1), filled[:, 0, len(_SINGLE) :], counts[:, 0, len(_SINGLE) :]], 1)


class _RuleMixture(nn.Module):
    """How well each candidate fits each feature.

    A rule gives every row the same weighted sum. The context says how far to trust each rule, and a feature that
    follows none then favours no candidate.
    """

    # Distribute Three, addition, subtraction, Progression, and two ways of being constant.
    ROW_WEIGHTS = ((1, 1, 1), (1, 1, -1), (1, -1, -1), (1, -2, 1), (0, 1, -1), (1, 0, -1))
    row_weights: Tensor

    def __init__(self, hidden: int = 16) -> None:
        super().__init__()
        rules = len(self.ROW_WEIGHTS)
        row_weights = functional.normalize(torch.tensor(self.ROW_WEIGHTS).float())
        self.register_buffer("row_weights", row_weights, persistent=False)
        self.log_tolerances = nn.Parameter(torch.full((2, rules, 1), math.log(0.4)))
        self.trust = nn.Sequential(nn.Linear(2 * rules + 2, hidden), nn.ReLU(), nn.Linear(hidden, rules))
        self.strictness = nn.Parameter(torch.ones(rules, 1))

    def forward(self, panels: Tensor) -> Tensor:
        # Scaled by the context alone, so that no candidate affects another's score.
        context = panels[:, :CONTEXT]
        variance = (context - context.mean(1, keepdim=True)).square().mean(1, keepdim=True)
        panels = panels * (variance + 0.1 * variance.mean(2, keepdim=True) + 1e-5).rsqrt()
        full_rows, last_row, candidates = panels.split([6, 2, CANDIDATES], 1)
        rows = full_rows.unflatten(1, (2, 3))
        sums = self.row_weights @ rows  # (problem, row, rule, feature)
        in_context, in_candidate = self.log_tolerances.exp()

        misfit = ((sums[:, 0] - sums[:, 1]) / in_context).square().log1p()
        steps = torch.cat([rows.diff(dim=2).flatten(1, 2), last_row.diff(dim=1)], 1)
        spreads = (
            (0.01 + changes.square().mean(1, keepdim=True)).log() for changes in (steps, steps - steps.mean(1, True))
        )
        evidence = torch.cat([misfit, (sums / in_context).square().mean(1).log1p(), *spreads], 1)
        trust = (self.trust(evidence.mT).mT - self.strictness * misfit).clamp(max=10).exp()

        wanted = sums.mean(1) - self.row_weights[:, :2] @ last_row
        gaps = (self.row_weights[:, 2:] * candidates[:, :, None] - wanted[:, None]) / in_candidate
        return (trust[:, None] / (1 + gaps.square())).sum(2).log1p()


class SlotReasoner(CandidateScorer):
    """One small network turns every view's descriptors into features, and one mixture of rules judges them all."""

    def __init__(self, input_shape: tuple[int, ...], hidden: int = 24) -> None:
        super().__init__(input_shape, smallest_side=16)
        self.descriptors = SlotDescriptors(*input_shape[1:])
        self.norm = nn.BatchNorm1d(len(_VIEWS) * _LOOKS + _LAYOUT)
        self.linear_looks = nn.Linear(_LOOKS, _FEATURES_PER_VIEW)
        self.looks = nn.Sequential(nn.Linear(_LOOKS, hidden), nn.ReLU(), nn.Linear(hidden, _FEATURES_PER_VIEW))
        self.layout = nn.Linear(_LAYOUT, _LAYOUT_FEATURES)
        self.rules = _RuleMixture()
        self.head = nn.Linear(len(_VIEWS) * _FEATURES_PER_VIEW + _LAYOUT_FEATURES, 1)
        # With positive weights, a good fit raises a candidate's score from the first step.
        nn.init.constant_(self.head.weight, 1 / 3)

    def candidate_features(self, x: Tensor) -> Tensor:
        looks, layout = self.norm(self.descriptors(x.flatten(0, 1))).split([len(_VIEWS) * _LOOKS, _LAYOUT], 1)
        looks = looks.reshape(-1, _LOOKS)
        features = (self.linear_looks(looks) + self.looks(looks)).view(len(layout), -1), self.layout(layout)
        return self.rules(torch.cat(features, 1).view(len(x), PANELS, -1)).flatten(0, 1)
