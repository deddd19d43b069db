"""Choosing samples during a framework's step, at a cost that does not grow with the old data."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybench.memory.drawing import default_candidates
from replaybench.memory.memory import Memory
from replaybench.selection.pool import Items, Pool
from replaybench.selection.view import ModelView

_UNSCORED = -1  # No task has this number.


class SmallPassView(ModelView):
    """Runs the model on no more samples at once than training does."""

    def __init__(self, *arguments: Any, largest_pass: int, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._largest_pass = largest_pass

    def _passes(self, pool: Pool, kind: str, compute: Callable[[Pool], Tensor]) -> Tensor:
        def in_parts(whole: Pool) -> Tensor:
            size = self._largest_pass
            return torch.cat([compute(whole[start : start + size]) for start in range(0, len(whole) or 1, size)])

        return super()._passes(pool, kind, in_parts)


class BatchLossView(SmallPassView):
    """For a loss that is one number for a whole batch. A sample's loss is that of a batch with it alone."""

    def __init__(self, *arguments: Any, new_batch: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._new_batch = new_batch

    def lookahead(self) -> ModelView:
        # The new batch stands as one item, since only its collator knows how to take it apart.
        view = copy.copy(self)
        view._incoming = lambda: Pool(Items(lambda _: self._new_batch, {}), np.arange(1))
        ahead = ModelView.lookahead(view)
        ahead._incoming = self._incoming
        return ahead

    def _users_losses(self, pool: Pool) -> Tensor:
        loss_of = super()._users_losses
        return torch.cat([loss_of(pool[item : item + 1]) for item in range(len(pool))])


def chosen_slots(memory: Memory, k: int, view: ModelView, rng: np.random.Generator) -> np.ndarray:
    pool = _among_scored(memory, k, view, rng)
    if pool is None:
        pool = memory.propose(k, view, None)
    memory.rescore(pool, view)
    memory.record(pool)
    return pool.slots


def _among_scored(memory: Memory, k: int, view: ModelView, rng: np.random.Generator) -> Pool | None:
    """While many items lack a cached score, scores a few more of them and draws among those that have one."""
    if not (memory.strategy.cached_score and memory.contents.may_lack_scores):
        return None
    columns, limit = memory.contents.columns, max(50, 5 * k)
    unscored = np.flatnonzero(np.isnan(columns["score"][: len(memory)]))
    if len(unscored) <= limit:
        return None
    memory.rescore(memory.stored(rng.choice(unscored, limit, replace=False)), view)
    drawing = memory.next_drawing()
    drawing.items.columns = columns | {"task": np.where(np.isnan(columns["score"]), _UNSCORED, columns["task"])}
    return drawing.choose(k, memory.candidates or default_candidates(memory.strategy, k), _UNSCORED, view)
