"""What the networks for puzzles share."""

import torch
from torch import Tensor, nn

from replaybench.errors import ReplayBenchError

PANELS, CONTEXT, CANDIDATES = 16, 8, 8


class CandidateScorer(nn.Module):
    head: nn.Linear

    def __init__(self, input_shape: tuple[int, ...], smallest_side: int) -> None:
        super().__init__()
        if len(input_shape) != 3 or input_shape[0] != PANELS or min(input_shape[1:]) < smallest_side:
            raise ReplayBenchError(
                f"{type(self).__name__} needs puzzles of {PANELS} panels of at least {smallest_side}x{smallest_side} "
                f"pixels, not samples of shape {tuple(input_shape)}"
            )

    def candidate_features(self, x: Tensor) -> Tensor:
        """The head's input, (8 B, D), with each problem's candidates in adjacent rows."""
        raise NotImplementedError

    def replay_features(self, x: Tensor) -> Tensor:
        return self.candidate_features(x).view(len(x), CANDIDATES, -1).mean(1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.candidate_features(x)).view(len(x), CANDIDATES)


def completed(panels: Tensor) -> Tensor:
    """From each panel's features (B, 16, D) to the nine panels that each candidate completes, (8 B, 9, D)."""
    context = panels[:, None, :CONTEXT].expand(-1, CANDIDATES, -1, -1)
    return torch.cat([context, panels[:, CONTEXT:, None]], dim=2).flatten(0, 1)
