"""Rel-AIR: Rel-Base on the objects that a frozen front end finds, in place of whole panels."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaybench.raven.networks.air import cropped
from replaybench.raven.networks.front_end import MOST_SLOTS, FrontEnd
from replaybench.raven.networks.rel_base import RelBase, Residual1d


class RelAIR(RelBase):
    """Rel-AIR of Spratley, Ehinger & Miller (ECCV 2020), published for 80x80 panels."""

    def __init__(self, input_shape: tuple[int, ...]) -> None:
        super().__init__(input_shape)
        width = 16 * math.prod(math.ceil(side / 16) for side in input_shape[1:])
        self.front_end = FrontEnd()
        # A bilinear layer, written as a linear one of all products so that its FLOPs are seen.
        self.placing = nn.Sequential(nn.Linear(3 * width, width), nn.ELU(), nn.BatchNorm1d(width))
        self.merging = nn.Sequential(Residual1d(MOST_SLOTS, 128, 128), Residual1d(128, 128, 1))

    def objects(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Which slots are filled (16 B, 9), and each object's crop, of a panel's size, and pose, in about 0 to 1."""
        poses = self.front_end.poses_in(x).flatten(0, 1)
        if self.training:  # So that the solver learns no order of the slots.
            poses = poses.take_along_dim(torch.rand(poses.shape[:2], device=x.device).argsort(1)[..., None], 1)
        is_filled = poses[..., 0] != 0
        panels, poses = x.flatten(0, 1)[is_filled.nonzero()[:, 0]], poses[is_filled]
        with torch.autocast(x.device.type, enabled=False):
            crops = cropped(panels, poses, x.shape[2:])
        scaled = torch.cat([(poses[:, :1] - 1) / 3.5, (poses[:, 1:] + 2.5) / 5], 1)
        return functional.pad(is_filled, (0, MOST_SLOTS - is_filled.shape[1])), crops, scaled

    def panel_features(self, x: Tensor) -> Tensor:
        is_filled, crops, poses = self.objects(x)
        looks = self.panel_encoder(crops[:, None]).flatten(1)
        placed = self.placing((looks[:, :, None] * poses[:, None]).flatten(1))
        slots = placed.new_zeros(*is_filled.shape, placed.shape[1])
        slots[is_filled] = placed
        return self.merging(slots)
