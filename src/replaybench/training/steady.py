"""Steady accuracy and loss: the mean outcome of the model, as it is, at snapshots late in the last task.

It estimates what the final figure estimates, with less of SGD's jitter. docs/statistics.md has the definition.
"""

import numpy as np
import torch

from replaybench.data.scenarios import Task
from replaybench.randomness import Streams
from replaybench.training.learner import Learner

_SHARE_OF_TASK = 0.4
_SNAPSHOTS = 20
_LARGE_TEST_SET = 5000


def snapshot_steps(steps: int) -> list[int]:
    """After which of the last task's steps, counted from 1. In a short task, several snapshots share a step."""
    spaced = np.linspace(steps, (1 - _SHARE_OF_TASK) * steps, _SNAPSHOTS, endpoint=False)
    return np.ceil(spaced[::-1] - 1e-9).astype(int).tolist()


def passes_over_test_items(tasks: list[Task]) -> int:
    """At how many snapshots each item is tested. With few items, testing each once would be too noisy."""
    return 1 if sum(len(task.test) for task in tasks) > _LARGE_TEST_SET else 5


class Snapshots:
    """It keeps its sums in the learner's progress, so that checkpoints hold them."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._sizes = [len(task.test) for task in learner.network.tasks]
        self._slices = _SNAPSHOTS // passes_over_test_items(learner.network.tasks)
        # Every arm and seed has the same slices, and each slice has its share of every task.
        dealt = np.split(np.arange(sum(self._sizes)) % self._slices, np.cumsum(self._sizes)[:-1])
        self._slice_of = np.concatenate([Streams(0).at("snapshot slices").permutation(task) for task in dealt])
        self._are_taken = _only_jitters(learner)
        self._before_the_end = torch.empty(0)

    def steps_in(self, task: int, steps: int) -> list[int]:
        return snapshot_steps(steps) if self._are_taken and task + 1 == len(self._sizes) else []

    def take(self, numbers: list[int]) -> None:
        """Takes the snapshots with these numbers, which all fall on this step. Each tests one slice of the items."""
        learner, progress = self._learner, self._learner.progress
        times = np.bincount(np.array(numbers) % self._slices, minlength=self._slices)[self._slice_of]
        outcomes = np.zeros(len(times))
        if times.any():  # Fewer items than slices leave some slices empty.
            outcomes[times > 0] = np.concatenate(learner.test_items(self._by_task(times > 0)))
        weighted = torch.from_numpy(outcomes * times)
        progress.snapshot_sums = weighted if progress.snapshot_sums is None else progress.snapshot_sums + weighted
        rates = [float(group["lr"]) for group in learner.network.optimizer.param_groups]
        progress.snapshot_rates += [rates] * len(numbers)

    def note_end_of_stream(self) -> None:
        """To be called after the last step, before any part is told that the task has ended."""
        if self._are_taken:
            self._before_the_end = self._learner.outputs_on_a_few_items()

    def outcomes(self, final: list[np.ndarray]) -> list[np.ndarray] | None:
        """Each test item's mean outcome, by task. None if the run resumed from a checkpoint that held no snapshots."""
        sums, rates = self._learner.progress.snapshot_sums, self._learner.progress.snapshot_rates
        if not self._are_taken or any(rate != rates[0] for rate in rates) or self._has_changed_since_the_end():
            return final
        if sums is None or len(rates) < _SNAPSHOTS:
            return None
        return self._by_task(sums.numpy() / (_SNAPSHOTS // self._slices))

    def _has_changed_since_the_end(self) -> bool:
        """Outputs show any change, whether to weights, to a hook on the model or to the buffer's class means."""
        return not torch.equal(self._before_the_end, self._learner.outputs_on_a_few_items())

    def _by_task(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum(self._sizes)[:-1])


def _only_jitters(learner: Learner) -> bool:
    """Whether the model late in the last task is the final one but for noise, as far as the settings tell."""
    spec, network = learner.spec, learner.network
    return not (
        network.keeps_sums  # Class means and LDA have no SGD noise.
        or learner.parts.method.restarts  # A new network is still learning every task, and may stop early.
        or spec.patience != "off"
        or spec.lr_restarts
        or spec.order != "shuffled"  # What comes last in a sorted task is unlike what came before.
        or (spec.base_epochs and len(network.tasks) == 1)  # Base weights are shared by runs that test differently.
    )
