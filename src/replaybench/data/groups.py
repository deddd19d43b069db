"""Finding the rows that belong together: exact copies of a sample, and the rows of one entity."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

_DIGEST_BYTES = 16
_MARGIN_OVER_CHANCE = 3
_FEWEST_NATURAL_TWINS = 50
_FEWEST_TWINS_OF_A_CLASS = 10
_LARGEST_SHARE = 0.2  # Of all rows, for a group that copies have chained together.


class Copies:
    """Notes a digest of each sample that passes through, so that no sample is read a second time."""

    def __init__(self) -> None:
        self._digests = bytearray()

    def watching(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for block in blocks:
            for sample in block.reshape(len(block), -1):
                content = sample + 0 if sample.dtype.kind == "f" else sample  # Adding makes -0.0 equal to 0.0.
                self._digests += hashlib.sha256(content.tobytes()).digest()[:_DIGEST_BYTES]
            yield block

    def numbers(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """One number for the copies of a sample, and -1 for a sample without any. `x` holds what was watched."""
        digests = np.frombuffer(self._digests, f"V{_DIGEST_BYTES}")
        _, first, numbers, counts = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
        is_copied = counts > 1
        if len(counts) <= len(np.unique(y)) and counts.min() >= _FEWEST_TWINS_OF_A_CLASS:
            is_copied[:] = False  # With one sample for each class, as in "yes" and "no", the samples are categories.
        if x.ndim == 2 and is_copied.any():
            is_copied[is_copied] = ~_are_natural(x, first[is_copied], counts[is_copied])
        return np.where(is_copied[numbers], numbers, -1)


def _are_natural(x: np.ndarray, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Whether these vectors occur `counts` times only because their columns have few values.

    Such rows are separate observations, and new data will repeat them too. Keeping them together would test only
    combinations that training never saw, and a class of one combination could not be split at all.
    """
    twins_by_chance = np.full(len(rows), len(x) - 1.0)
    is_discrete = counts >= _FEWEST_NATURAL_TWINS  # Columns may depend on each other, which chance does not foresee.
    for column in x.T:
        values, frequencies = np.unique(column, return_counts=True)
        cells = column[rows]
        twins_by_chance *= frequencies[np.searchsorted(values, cells)] / len(x)
        is_discrete &= np.isnan(cells) | (cells == np.round(cells))
        natural = is_discrete | (counts - 1 <= _MARGIN_OVER_CHANCE * twins_by_chance)
        if not natural.any():
            break
    return natural


def joined_groups(copies: np.ndarray, entities: np.ndarray | None) -> np.ndarray | None:
    """A group for each row, counted in order of appearance, or None if all stand alone. -1 links a row to none."""
    groups = _connected([copies] if entities is None else [copies, entities])
    if entities is not None:
        # Many people write "thanks". Such samples can chain most entities into one group that cannot be split.
        by_entity = _connected([entities, np.where(entities < 0, copies, -1)])
        if np.bincount(groups).max() > max(_LARGEST_SHARE * len(groups), 2 * np.bincount(by_entity).max()):
            groups = by_entity
    return groups if groups.max() + 1 < len(groups) else None


def _connected(links: list[np.ndarray]) -> np.ndarray:
    count = len(links[0])
    if all((numbers < 0).all() for numbers in links):
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph  # It takes a while to load, and most sources have no groups.

    rows, firsts = [], []
    for numbers in links:
        linked = np.flatnonzero(numbers >= 0)
        _, first, inverse = np.unique(numbers[linked], return_index=True, return_inverse=True)
        rows.append(linked)
        firsts.append(linked[first[inverse]])
    edges = np.concatenate(rows).astype(np.int32), np.concatenate(firsts).astype(np.int32)
    graph = coo_array((np.ones(len(edges[0]), bool), edges), shape=(count, count))
    _, first, inverse = np.unique(
        csgraph.connected_components(graph, directed=False)[1], return_index=True, return_inverse=True
    )
    return np.argsort(np.argsort(first))[inverse]
