"""A table's columns as one vector of features for each row."""

from collections.abc import Iterator

import numpy as np

from replaybench.data.dataset import TRAIN
from replaybench.data.formats.numbers import read_numbers
from replaybench.data.formats.table import Table, is_missing
from replaybench.data.limits import MAX_ARRAY_BYTES, check_bytes
from replaybench.data.own.columns import FEATURE, ONE_HOT, Roles
from replaybench.data.own.labels import numbered
from replaybench.data.reading import Reading

_BLOCK_VALUES = 1 << 22


def add_features(reading: Reading, table: Table, roles: Roles, decimal: str) -> None:
    """Copies are found among the plain cells. Gaps and categories wait until the split has chosen the training rows."""
    indices = sorted(roles.columns(FEATURE, ONE_HOT))
    check_bytes(reading.origin, 4 * len(table.lines) * len(indices), MAX_ARRAY_BYTES)
    cells = np.empty((len(table.lines), len(indices)), np.float32)
    categories = [place for place, index in enumerate(indices) if roles.given[index] == ONE_HOT]
    for place, index in enumerate(indices):
        column = table.columns[index]
        if roles.given[index] == ONE_HOT:
            cells[:, place] = np.where(is_missing(column), -1, numbered(list(map(str, column)))[0])
        else:
            cells[:, place] = read_numbers(table, index, decimal)

    def finish(cells: np.ndarray) -> Iterator[np.ndarray]:
        gaps = _fill_gaps(cells, reading)
        if gaps:
            reading.notes.append(
                f"{sum(gaps.values()):,} missing cells of {roles.listed([indices[place] for place in gaps])} are "
                "filled with the median of the first task's training rows; --set missing=drop leaves such rows out"
            )
        yield from _with_one_hot(cells, categories, reading.part == TRAIN)

    reading.blocks, reading.finish = [cells], finish


def _fill_gaps(cells: np.ndarray, reading: Reading) -> dict[int, int]:
    """Fills in place, and counts each column's gaps. Without tasks, only the first class is sure to arrive first."""
    train = reading.part == TRAIN
    first = train & ((reading.y if reading.task is None else reading.task) == 0)
    counts = {}
    for place in np.flatnonzero(np.isnan(cells.min(axis=0))).tolist():
        column = cells[:, place]
        gaps = np.isnan(column)
        counts[place], known = int(gaps.sum()), column[first & ~gaps].astype(np.float64)
        # Where training has no value at all, the column is constant, so that it cannot disturb the test.
        column[slice(None) if gaps[train].all() else gaps] = np.median(known) if len(known) else 0
    return counts


def _with_one_hot(cells: np.ndarray, categories: list[int], train: np.ndarray) -> Iterator[np.ndarray]:
    """A category that training lacks is all zeros. A missing one counts as a category."""
    if not categories:
        yield cells
        return
    values = {place: np.unique(cells[train, place]) for place in categories}
    step = max(1, _BLOCK_VALUES // (cells.shape[1] + sum(map(len, values.values()))))
    for start in range(0, len(cells), step):
        columns = enumerate(cells[start : start + step].T[:, :, None])
        yield np.hstack([column == values[at] if at in values else column for at, column in columns], dtype=np.float32)
