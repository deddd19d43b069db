"""A table's columns as one vector of features for each row."""

from collections.abc import Iterator

import numpy as np

from replaybench.data.dataset import TRAIN
from replaybench.data.formats.numbers import read_numbers
from replaybench.data.formats.table import Table, is_missing
from replaybench.data.limits import MAX_ARRAY_BYTES, check_bytes
from replaybench.data.reading import Reading
from replaybench.data.user.columns import FEATURE, ONE_HOT, Roles
from replaybench.data.user.labels import numbered

_BLOCK_VALUES = 1 << 22


def add_features(reading: Reading, table: Table, roles: Roles, decimal: str) -> None:
    """Copies are found among the plain cells. Categories wait until the split has chosen the training rows."""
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
        train, gaps = reading.part == TRAIN, dict[int, int]()
        for place in np.flatnonzero(np.isnan(cells.min(axis=0))).tolist():
            is_gap = np.isnan(cells[:, place])
            gaps[place] = int(is_gap.sum())
            if is_gap[train].all():  # Values that training never sees could only disturb the test.
                cells[:, place] = 0
        if gaps:
            reading.notes.append(
                f"{sum(gaps.values()):,} missing cells of {roles.listed([indices[place] for place in gaps])} are "
                "filled with the median of the first task's training rows; --set missing=drop leaves such rows out"
            )
        yield from _with_one_hot(cells, categories, train)

    reading.blocks, reading.finish = [cells], finish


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
