"""How a buffer knows a sample again: by the id that the user gave it, or by a digest of its content."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybench.errors import ReplayBenchError
from replaybench.memory import samples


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
    """A set of ids as bits in 64-bit words, so that consecutive ids, such as row numbers, take about two bytes each."""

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


def digest_of(batch: Any) -> int:
    """64 bits that stand for a batch of one sample."""
    structure, digest = samples.outline(batch), hashlib.blake2b(digest_size=8)
    parts = dict(zip(map(samples.name_of, samples.paths(structure)), samples.leaves(batch, structure), strict=True))
    for name, part in sorted(parts.items()):
        digest.update(f"{name}{tuple(part.shape)}".encode())
        if part.numel():
            values = part.cpu().flatten().clone(memory_format=torch.contiguous_format)
            digest.update(values.view(torch.uint8).numpy().tobytes())
    return int.from_bytes(digest.digest(), "little", signed=True)


@dataclass(frozen=True)
class Digests:
    """The digest of each id that a trainer has offered. Ids with one digest are copies of one sample."""

    ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    values: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    def __len__(self) -> int:
        return len(self.ids)

    def extended(self, ids: Any, values: Any) -> "Digests":
        """A copy with these digests added. An id that already has one keeps it."""
        ids, firsts = np.unique(np.append(self.ids, np.asarray(ids, np.int64)), return_index=True)
        return Digests(ids, np.append(self.values, np.asarray(values, np.int64))[firsts])

    def with_copies(self, ids: np.ndarray) -> np.ndarray:
        return np.union1d(ids, self.ids[np.isin(self.values, self.values[np.isin(self.ids, ids)])])

    def state(self) -> Tensor:
        return torch.from_numpy(np.stack([self.ids, self.values]))
