"""Finding the rows that belong together: exact copies of a sample, and the rows of one entity."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

_DIGEST_BYTES = 16
_MARGIN_OVER_CHANCE = 3
_FEWEST_NATURAL_TWINS = 50
_FEWEST_TWINS_OF_A_CLASS = 10
_LARGEST_SHARE = 0.2  # The largest share of all rows that copies may chain into one group.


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
        _, numbers, counts = np.unique(digests, return_inverse=True, return_counts=True)
        twins = counts[numbers] - 1
        is_copy = twins > 0
        if len(counts) <= len(np.unique(y)) and counts.min() >= _FEWEST_TWINS_OF_A_CLASS:
            # Each class has just one distinct sample, such as "yes" or "no". Those are categories rather than copies.
            is_copy[:] = False
        if x.ndim == 2 and is_copy.any():
            is_copy &= ~_are_natural(x, twins)
        return np.where(is_copy, numbers, -1)


def _are_natural(x: np.ndarray, twins: np.ndarray) -> np.ndarray:
    """Whether each vector has its number of `twins` only because the columns have few values.

    Such rows are separate observations, and new data will repeat them too. Keeping them together would test only
    combinations that training never saw, and a class of one combination could not be split at all.
    """
    # Columns that depend on each other repeat more than chance predicts, so very common whole-number rows pass.
    is_common = twins + 1 >= _FEWEST_NATURAL_TWINS
    for column in x.T:
        if not is_common.any():
            break
        is_common &= np.isnan(column) | (column == np.round(column))
    allowed = _MARGIN_OVER_CHANCE * _twins_by_chance(x)
    # A row with a one-in-ten chance of a twin never has that twin explained on its own. So rows that are about equally
    # likely are also judged together.
    pools = np.unique(np.floor(np.log10(allowed + np.finfo(float).tiny)), return_inverse=True)[1]
    is_explained = np.bincount(pools, twins) <= np.bincount(pools, allowed)
    return is_common | (twins <= allowed) | is_explained[pools]


def _twins_by_chance(x: np.ndarray) -> np.ndarray:
    """How many twins each row would have if the variables were independent."""
    expected = np.full(len(x), len(x) - 1.0)
    for codes in _variables(x):
        expected *= np.bincount(codes)[codes] / len(x)
        if _MARGIN_OVER_CHANCE * expected.sum() < 1:
            # Further columns can only lower this, and it already explains no twin.
            break
    return expected


def _variables(x: np.ndarray) -> Iterator[np.ndarray]:
    """Each column's values as codes. Adjacent 0/1 columns that exclude each other count as one one-hot variable."""
    one_hot = np.zeros(len(x), np.int64)
    for place, column in enumerate(x.T, 1):
        values, codes = np.unique(column, return_inverse=True)
        if len(values) > 2:
            yield codes
            continue
        if one_hot[codes == 1].any():
            yield one_hot
            one_hot = np.zeros(len(x), np.int64)
        one_hot[codes == 1] = place
    yield one_hot


def joined_groups(copies: np.ndarray, entities: np.ndarray | None) -> np.ndarray | None:
    """Each row's group, numbered in order of appearance, or None if no rows are linked. A code of -1 links nothing."""
    groups = _connected([copies] if entities is None else [copies, entities])
    if entities is not None:
        # A common sample, such as "thanks", can chain most entities into one group that cannot be split. Copies then do
        # not join entities.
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
