"""The weights behind `steady_accuracy`: a mean of snapshots from the end of the last task.

Snapshots are taken between steps, so they cost a step nothing and are the same under every engine.
"""

from typing import Any

import numpy as np
from torch import nn

from replaybench.parts import blend
from replaybench.selection.isolation import evaluation_copy, norm_layers
from replaybench.training.evaluation import with_norm_of
from replaybench.training.network import Network

_SHARE_OF_TASK, _SNAPSHOTS, _NORM_SAMPLES = 0.4, 20, 500


def snapshot_steps(steps: int) -> list[int]:
    """After which of the last task's steps, counted from 1."""
    spaced = np.linspace(steps, (1 - _SHARE_OF_TASK) * steps, _SNAPSHOTS, endpoint=False)
    return sorted(set(np.ceil(spaced - 1e-9).astype(int).tolist()))


class SteadyWeights:
    def __init__(self, network: Network) -> None:
        self._network, self._snapshots = network, 0
        self._mean: nn.Module | None = None
        self._is_whole = True
        # Early stopping has chosen its weights already, and their neighbours are not at the end. Sums do not wander.
        self._is_the_model = network.spec.patience != "off" or network.keeps_sums

    def add_snapshot(self, number: int) -> None:
        """A checkpoint from before this metric lacks the first ones, and its run then goes without."""
        if self._is_the_model:
            return
        self._is_whole &= number == self._snapshots
        self._snapshots += 1
        if self._mean is None:
            self._mean = evaluation_copy(self._network.model)
        blend(self._mean, self._network.model, 1 / self._snapshots)

    def model(self) -> nn.Module | None:
        """Batch norm is measured on samples of the whole stream, which are the same for every arm."""
        network = self._network
        mean = network.model if self._is_the_model else self._mean if self._is_whole else None
        if mean is None or not norm_layers(mean):
            return mean
        stream = np.sort(np.concatenate([task.train for task in network.tasks]))
        return with_norm_of(network, mean, network.streams.at("steady norm").permutation(stream)[:_NORM_SAMPLES])

    def state(self) -> dict[str, Any]:
        mean = None if self._mean is None else self._mean.state_dict()
        return {"snapshots": self._snapshots, "is_whole": self._is_whole, "mean": mean}

    def load(self, state: dict[str, Any]) -> None:
        self._snapshots, self._is_whole = state["snapshots"], state["is_whole"]
        if state["mean"] is not None:
            self._mean = evaluation_copy(self._network.model)
            self._mean.load_state_dict(state["mean"])
