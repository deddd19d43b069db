"""Knowing a sample by its content, whatever its row and its data set."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybench.memory import samples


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
        """An id that has a digest keeps it."""
        ids, firsts = np.unique(np.append(self.ids, np.asarray(ids, np.int64)), return_index=True)
        return Digests(ids, np.append(self.values, np.asarray(values, np.int64))[firsts])

    def with_copies(self, ids: np.ndarray) -> np.ndarray:
        return np.union1d(ids, self.ids[np.isin(self.values, self.values[np.isin(self.ids, ids)])])

    def state(self) -> Tensor:
        return torch.from_numpy(np.stack([self.ids, self.values]))
