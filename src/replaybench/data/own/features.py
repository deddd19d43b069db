"""A table's columns as one vector of features for each row."""

from collections.abc import Iterator

import numpy as np

from replaybench.data.dataset import TRAIN
from replaybench.data.formats.numbers import read_numbers
from replaybench.data.formats.table import Table, is_missing
from replaybench.data.limits import MAX_ARRAY_BYTES, check_bytes
from replaybench.data.own.columns import ONE_HOT, SUSPECT, Roles
from replaybench.data.own.labels import numbered
from replaybench.data.reading import Reading


def feature_blocks(reading: Reading, table: Table, roles: Roles, decimal: str) -> Iterator[np.ndarray]:
    """Lazy, because medians and categories come from the training rows, which the split has yet to choose."""
    train, indices = reading.part == TRAIN, sorted(roles.columns("feature", SUSPECT, ONE_HOT))
    categories = {index: _categories(table, index, train) for index in roles.columns(ONE_HOT)}
    widths = [len(categories[index][1]) if index in categories else 1 for index in indices]
    check_bytes(reading.origin, 4 * len(train) * sum(widths), MAX_ARRAY_BYTES)
    x, filled = np.empty((len(train), sum(widths)), np.float32), {}
    for index, end, width in zip(indices, np.cumsum(widths), widths, strict=True):
        if index in categories:
            x[:, end - width : end] = np.equal.outer(*categories[index])
            continue
        numbers = read_numbers(table, index, decimal)
        if (gaps := np.isnan(numbers)).any():
            known, filled[index] = numbers[train & ~gaps].astype(np.float64), gaps.sum()
            # Where training has no value at all, the column is constant, so that it cannot disturb the test.
            numbers[gaps if len(known) else slice(None)] = np.median(known) if len(known) else 0
        x[:, end - 1] = numbers
    if filled:
        reading.notes.append(
            f"{sum(filled.values()):,} missing cells of {roles.listed(list(filled))} are filled with the median of "
            "their column's training rows; --set missing=drop leaves such rows out"
        )
    if gapped := {index: count for index in categories if (count := is_missing(table.columns[index]).sum())}:
        reading.notes.append(
            f"{sum(gapped.values()):,} missing cells of {roles.listed(list(gapped))} count as a category of their own"
        )
    yield x


def _categories(table: Table, index: int, train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's category, and those that occur in training."""
    column = table.columns[index]
    codes = np.where(is_missing(column), -1, numbered(list(map(str, column)))[0])
    return codes, np.unique(codes[train])
