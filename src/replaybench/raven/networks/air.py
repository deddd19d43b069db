"""Attend, Infer, Repeat (Eslami et al., NeurIPS 2016): explains a panel as a few objects, each drawn in a window."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional

SIDE, _WINDOW = 40, 20
_STATE, _HIDDEN, _WHAT, _POSE = 256, 200, 50, 3
_PIXEL_SPREAD = 0.3
_ODDS_OF_ANOTHER_OBJECT = 0.01
_SCALE_SPREAD = 0.02  # With the published 0.4, one window grows until it takes in the whole panel.


class Scene(NamedTuple):
    """All are (panel, slot, ...). A pose is (scale, x, y), and a larger scale is a smaller window."""

    another: Tensor  # The logit that this slot is filled, given that the one before is.
    poses: Tensor
    what: Tensor
    divergence: Tensor  # The KL divergence of the pose and the code from their priors.

    @property
    def count_log_probabilities(self) -> Tensor:
        """The log probability of each count of objects, from 0 to the number of slots."""
        reached = functional.pad(functional.logsigmoid(self.another).cumsum(1), (1, 0))
        return reached + functional.pad(functional.logsigmoid(-self.another), (0, 1))

    @property
    def counts(self) -> Tensor:
        return self.count_log_probabilities.argmax(1)


def _resampled(images: Tensor, zoom: Tensor, shift: Tensor, size: tuple[int, ...]) -> Tensor:
    """Bilinear samples at `zoom * position + shift`, where an image spans -1 to 1 and is zero beyond.

    Two matrix products give what `grid_sample` does, faster, and with gradients that repeat on a GPU.
    """

    def weights(offset: Tensor, outputs: int, inputs: int) -> Tensor:
        centres = (2 * torch.arange(outputs, device=images.device) + 1) / outputs - 1
        pixels = ((zoom[..., None] * centres + offset[..., None] + 1) * inputs - 1) / 2
        return (1 - (pixels[..., None] - torch.arange(inputs, device=images.device)).abs()).relu()

    down, across = weights(shift[..., 1], size[0], images.shape[-2]), weights(shift[..., 0], size[1], images.shape[-1])
    return down @ images @ across.mT


def cropped(panels: Tensor, poses: Tensor, size: tuple[int, ...]) -> Tensor:
    return _resampled(panels, 1 / poses[..., 0], -poses[..., 1:] / poses[..., :1], size)


def pasted(windows: Tensor, poses: Tensor, size: tuple[int, ...]) -> Tensor:
    return _resampled(windows, poses[..., 0], poses[..., 1:], size)


def shrunk(panels: Tensor) -> Tensor:
    return functional.interpolate(panels[:, None], (SIDE, SIDE), mode="bilinear", antialias=True)[:, 0]


def _mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, outputs))


class AIR(nn.Module):
    """Takes (B, 40, 40) panels, with ink as 1. It has a slot for each of the `scales` that it expects."""

    pose_means: Tensor
    pose_spread: Tensor

    def __init__(self, scales: Sequence[float]) -> None:
        super().__init__()
        self.slots = len(scales)
        self.register_buffer("pose_means", torch.tensor([[scale, 0, 0] for scale in scales]), persistent=False)
        self.register_buffer("pose_spread", torch.tensor([_SCALE_SPREAD, 1, 1]), persistent=False)
        # An LSTM cell in two parts, since the panel's share of its gates is the same for every slot.
        self.panel_gates = nn.Linear(SIDE**2, 4 * _STATE)
        self.slot_gates = nn.Linear(_STATE + _POSE + _WHAT, 4 * _STATE, bias=False)
        self.start = nn.Parameter(torch.zeros(2 * _STATE + _POSE + _WHAT))
        self.attend = _mlp(_STATE, 1 + 2 * _POSE)
        self.encode = _mlp(_WINDOW**2, 2 * _WHAT)
        self.decode = _mlp(_WHAT, _WINDOW**2)

    def forward(self, panels: Tensor, samples: bool = False) -> Scene:
        """Explains each panel. Poses and codes are their distributions' means, unless `samples` asks for draws."""
        from_panel = self.panel_gates(panels.flatten(1))
        cell, state, pose, what = self.start.expand(len(panels), -1).split([_STATE, _STATE, _POSE, _WHAT], 1)
        slots = []
        for pose_mean in self.pose_means:
            admit, keep, new, show = (from_panel + self.slot_gates(torch.cat([state, pose, what], 1))).chunk(4, 1)
            cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
            state = show.sigmoid() * cell.tanh()
            another, of_pose = self.attend(state).split([1, 2 * _POSE], 1)
            pose, pose_cost = _drawn(of_pose, pose_mean, self.pose_spread, samples)
            what, what_cost = _drawn(self.encode(cropped(panels, pose, (_WINDOW, _WINDOW)).flatten(1)), 0, 1, samples)
            slots.append((another[:, 0], pose, what, pose_cost + what_cost))
        return Scene(*(torch.stack(column, 1) for column in zip(*slots, strict=True)))

    def canvases(self, scene: Scene) -> Tensor:
        """The picture that the first n objects make, for each n from 0 to the number of slots."""
        windows = (self.decode(scene.what) - 2).sigmoid().unflatten(-1, (_WINDOW, _WINDOW))
        return functional.pad(pasted(windows, scene.poses, (SIDE, SIDE)).cumsum(1), (0, 0, 0, 0, 1, 0))

    def bounds(self, panels: Tensor, scene: Scene) -> Tensor:
        """Each panel's evidence lower bound for each count of objects, without the likelihood's constant."""
        misfit = (self.canvases(scene) - panels[:, None]).square().sum((2, 3)) / (2 * _PIXEL_SPREAD**2)
        prior = (torch.arange(self.slots + 1, device=panels.device) * math.log(_ODDS_OF_ANOTHER_OBJECT)).log_softmax(0)
        return prior - misfit - functional.pad(scene.divergence.cumsum(1), (1, 0))

    def loss(self, panels: Tensor) -> Tensor:
        """The negative bound. Summing over the counts gives exactly what sampling one would estimate."""
        scene = self(panels, samples=True)
        log_chances = scene.count_log_probabilities
        return (log_chances.exp() * (log_chances - self.bounds(panels, scene))).sum(1).mean()


def _drawn(
    outputs: Tensor, prior_mean: Tensor | float, prior_spread: Tensor | float, samples: bool
) -> tuple[Tensor, Tensor]:
    """A value, and its distribution's divergence from the prior."""
    shift, spread = outputs.chunk(2, 1)
    posterior = Normal(prior_mean + shift, prior_spread * functional.softplus(spread), validate_args=False)
    prior = Normal(torch.zeros_like(shift) + prior_mean, prior_spread, validate_args=False)
    return posterior.rsample() if samples else posterior.mean, kl_divergence(posterior, prior).sum(1)
