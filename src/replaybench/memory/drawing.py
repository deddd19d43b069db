"""From the stored items to a strategy's choice: candidates first, then its rule."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.random import Generator

from replaybench.selection.pool import Items, Pool
from replaybench.selection.strategies import Strategy
from replaybench.selection.view import ModelView

Candidates = int | Literal["all"]


def default_candidates(strategy: Strategy, k: int) -> Candidates:
    """Yang et al. choose 10 of 50 candidates. Larger draws keep that ratio, so that there is always a choice."""
    return "all" if strategy.whole_buffer else max(50, 5 * k)


class Drawing:
    """One draw from the first `size` slots."""

    view: ModelView  # Given to `choose`.

    def __init__(self, items: Items, size: int, strategy: Strategy, stream: Callable[[str], Generator]) -> None:
        self.items, self.size, self.strategy = items, size, strategy
        self.candidate_rng, self.selection_rng = stream("candidates"), stream("selection")

    def choose(self, k: int, candidates: Candidates, exclude_task: int | None, view: ModelView) -> Pool:
        self.view = view
        if not self.strategy.balanced:
            return self._apply(self.candidates(candidates, exclude_task), k)
        stored = self.items.columns["task"][: self.size]
        # A large buffer stores a task's items mostly side by side, so dropping repeats first makes np.unique cheap.
        run_starts = np.append(stored[:1], stored[1:][stored[1:] != stored[:-1]])
        tasks = [task for task in np.unique(run_starts) if task != exclude_task]
        if len(tasks) > k:
            tasks = list(self.candidate_rng.choice(tasks, k, replace=False))
        chosen = [self._from_task(task, k, len(tasks), candidates) for task in tasks]
        return Pool(self.items, np.concatenate([np.empty(0, np.int64), *chosen]))

    def candidates(self, count: Candidates, exclude_task: int | None) -> Pool:
        return self._pool(count, lambda tasks: tasks != exclude_task, exclude_task is None)

    def _from_task(self, task: int, k: int, n_tasks: int, candidates: Candidates) -> np.ndarray:
        """One task's share of k.

        As in Hayes and Kanan, it is rounded down, and drawn with replacement from a small task.
        """
        share = k // n_tasks
        pool = self._pool(candidates if candidates == "all" else candidates // n_tasks, lambda tasks: tasks == task)
        if self.strategy.samples and len(everything := pool.everything()) < k:
            shuffled = (everything[self.candidate_rng.permutation(len(everything))] for _ in range(share))
            return np.concatenate([self._apply(pool, 1).slots for pool in shuffled])
        return self._apply(pool, share).slots

    def _apply(self, pool: Pool, k: int) -> Pool:
        return self.strategy.rule(pool, k, self.view, self.selection_rng) if len(pool) else pool

    def _pool(self, candidates: Candidates, allows: Callable[[np.ndarray], np.ndarray], every: bool = False) -> Pool:
        tasks, size = self.items.columns["task"], self.size

        def drawable() -> np.ndarray:
            return np.arange(size) if every else np.flatnonzero(allows(tasks[:size]))

        if candidates == "all":
            slots = drawable()
            return Pool(self.items, slots if self.strategy.whole_buffer else self.candidate_rng.permutation(slots))
        # Trying a few random slots, and more only if too many are excluded, does not slow down as the buffer grows.
        tries = candidates if every else 4 * candidates
        while True:
            slots = self.candidate_rng.choice(size, min(tries, size), replace=False)
            slots = slots if every else slots[allows(tasks[slots])]
            if len(slots) >= candidates or tries >= size:
                return Pool(self.items, slots[:candidates], drawable)
            tries *= 4
