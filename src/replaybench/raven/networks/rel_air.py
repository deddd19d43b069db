"""Rel-AIR: Rel-Base on the objects that a frozen front end finds, in place of whole panels."""

import math
from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaybench.raven.networks.air import AIR, cropped, shrunk
from replaybench.raven.networks.rel_base import RelBase, Residual1d
from replaybench.raven.networks.scorer import CONTEXT, PANELS

# The published numbers of slots. Each scale gives a window that just holds the largest object of its place.
SCALES = {
    "Center": [1.1],
    "2x2Grid": [2.2] * 4,
    "3x3Grid": [3.3] * 9,
    "Left-Right": [2.2] * 2,
    "Up-Down": [2.2] * 2,
    "Out-InCenter": [3.3, 1.1],
    "Out-InGrid": [3.3, 1.1],
}
SLOTS = max(map(len, SCALES.values()))


class FrontEnd(nn.ModuleDict):
    """An AIR for each configuration. No task is told, so a problem goes to the one that best explains its context."""

    def __init__(self) -> None:
        super().__init__({name: AIR(scales) for name, scales in SCALES.items()})
        self.requires_grad_(False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each panel's count of objects (B, 16), and its slots' poses (B, 16, slots, 3)."""
        fits, counts, poses = [], [], []
        with torch.autocast(x.device.type, enabled=False):  # It was trained in float32.
            panels = shrunk(x.detach().flatten(0, 1))
            for air in cast(Iterable[AIR], self.values()):
                scene = air(panels)
                fits.append(air.bounds(panels, scene).logsumexp(1).view(len(x), PANELS)[:, :CONTEXT].sum(1))
                counts.append(scene.counts.view(len(x), PANELS))
                padded = functional.pad(scene.poses, (0, 0, 0, SLOTS - air.slots), value=1)
                poses.append(padded.unflatten(0, (len(x), PANELS)))
        best = torch.stack(fits).argmax(0), torch.arange(len(x), device=x.device)
        return torch.stack(counts)[best], torch.stack(poses)[best]


class RelAIR(RelBase):
    """Rel-AIR of Spratley, Ehinger & Miller (ECCV 2020), published for 80x80 panels."""

    def __init__(self, input_shape: tuple[int, ...]) -> None:
        super().__init__(input_shape)
        width = 16 * math.prod(math.ceil(side / 16) for side in input_shape[1:])
        self.front_end = FrontEnd()
        # A bilinear layer, written as a linear one of all products so that its FLOPs are seen.
        self.placing = nn.Sequential(nn.Linear(3 * width, width), nn.ELU(), nn.BatchNorm1d(width))
        self.merging = nn.Sequential(Residual1d(SLOTS, 128, 128), Residual1d(128, 128, 1))

    def objects(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Crops of the panels' size (16 B, slots, H, W), and poses in about 0 to 1. Both are zero in an empty slot."""
        counts, poses = (found.flatten(0, 1) for found in self.front_end(x))
        slots = torch.arange(SLOTS, device=x.device).expand(poses.shape[:2])
        if self.training:  # So that the solver learns no order of the slots.
            slots = torch.rand(slots.shape, device=x.device).argsort(1)
        poses, is_filled = poses.take_along_dim(slots[..., None], 1), (slots < counts[:, None])[..., None]
        with torch.autocast(x.device.type, enabled=False):
            crops = cropped(x.flatten(0, 1)[:, None], poses, x.shape[2:])
        scaled = torch.cat([(poses[..., :1] - 1) / 3.5, (poses[..., 1:] + 2.5) / 5], 2)
        return crops * is_filled[..., None], scaled * is_filled

    def panel_features(self, x: Tensor) -> Tensor:
        crops, poses = self.objects(x)
        looks = self.panel_encoder(crops.flatten(0, 1)[:, None]).flatten(1)
        placed = self.placing((looks[:, :, None] * poses.flatten(0, 1)[:, None]).flatten(1))
        return self.merging(placed.unflatten(0, poses.shape[:2]))
