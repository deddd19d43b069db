"""The ids that users give their samples."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybench.errors import ReplayBenchError


def checked_ids(ids: Any) -> np.ndarray:
    ids = ids.cpu() if isinstance(ids, Tensor) else list(ids) if isinstance(ids, set | frozenset) else ids
    try:
        values = np.asarray(ids)
        if values.ndim == 1 and (not values.size or (values.dtype.kind in "iu" and values.max() < 2**63)):
            return values.astype(np.int64)
    except (TypeError, ValueError):
        pass
    raise ReplayBenchError("ids must be a sequence of 64-bit integers, such as the samples' row numbers")


class IdSet:
    """A bit for each id, in words of 64, so that a data set's row numbers take two bytes each."""

    def __init__(self, state: Tensor | None = None) -> None:
        self._words: dict[int, int] = {}
        if state is not None:
            places, words = state.cpu().numpy()
            self._words = dict(zip(places.tolist(), words.astype(np.uint64).tolist(), strict=True))

    def __bool__(self) -> bool:
        return bool(self._words)

    def holds(self, ids: np.ndarray) -> np.ndarray:
        return np.array([self._words.get(one >> 6, 0) >> (one & 63) & 1 for one in ids.tolist()], bool)

    def add(self, ids: np.ndarray) -> None:
        for one in ids.tolist():
            self._words[one >> 6] = self._words.get(one >> 6, 0) | 1 << (one & 63)

    def restorer(self, ids: np.ndarray) -> Callable[[], None]:
        """Call this before `add(ids)`. It returns a function that undoes the addition."""
        before = {place: self._words.get(place) for place in (ids >> 6).tolist()}

        def restore() -> None:
            for place, word in before.items():
                if word is None:
                    self._words.pop(place, None)
                else:
                    self._words[place] = word

        return restore

    def without(self, other: "IdSet") -> np.ndarray:
        words = ((place, word & ~other._words.get(place, 0)) for place, word in self._words.items())
        ids = [place << 6 | bit for place, word in words for bit in range(word.bit_length()) if word >> bit & 1]
        return np.array(ids, np.int64)

    def blocks(self, bits: int) -> set[int]:
        """Which blocks of 2**bits consecutive ids hold any id of this set."""
        return {place >> (bits - 6) for place in self._words}

    def state(self) -> Tensor:
        places, words = np.fromiter(self._words, np.int64), np.fromiter(self._words.values(), np.uint64)
        return torch.from_numpy(np.stack([places, words.astype(np.int64)]))
