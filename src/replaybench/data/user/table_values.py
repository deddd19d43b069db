"""A table's cells as what a network takes and learns: features, classes, quantities or tags."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from replaybench.data.dataset import TRAIN, ReadOptions
from replaybench.data.formats.numbers import as_numbers, holds_numbers, read_numbers
from replaybench.data.formats.table import MISSING, Table, Texts, is_missing
from replaybench.data.intake import FeatureColumn, occurrences
from replaybench.data.limits import MAX_ARRAY_BYTES, check_bytes
from replaybench.data.reading import Reading
from replaybench.data.user.columns import FEATURE, ONE_HOT, Roles
from replaybench.data.user.labels import as_texts, numbered
from replaybench.errors import ReplayBenchError

_BLOCK_VALUES = 1 << 22


def unlabelled(table: Table, columns: list[int], options: ReadOptions) -> np.ndarray:
    """The rows with a missing label. Among tags, an empty cell is not missing, but means that no tag applies."""
    if options.wants_tags and _holds_tags(table, columns):
        texts = [column for index in columns if isinstance(column := table.columns[index], Texts)]
        return np.any([np.zeros(len(table.lines), bool), *(column.among(MISSING[1:]) for column in texts)], axis=0)
    return np.any([is_missing(table.columns[index]) for index in columns], axis=0)


def read_classes(table: Table, columns: list[int]) -> list[str]:
    if len(columns) == 1:
        labels = as_texts(table.columns[columns[0]], table.paths[0])
        if all(re.fullmatch(r"\[.*\]", label) for label in set(labels)) and any("'," in label for label in labels):
            raise ReplayBenchError(f"{table.cell(0, columns[0])}: holds lists of labels; use --set target=multi-label")
        return labels
    flags = np.column_stack([as_numbers(table.columns[index], "point") for index in columns])
    binary = np.isin(flags, (0, 1)).all(axis=1)
    if len(bad := np.flatnonzero(~binary | (flags.sum(axis=1) != 1))):
        raise ReplayBenchError(
            f"{table.where(bad[0])}: as classes, its {len(columns)} label columns need one 1 and otherwise 0; "
            f"otherwise use --set target={'multi-label' if binary.all() else 'regression'}"
        )
    return [table.names[columns[position]] for position in flags.argmax(axis=1)]


def read_targets(
    table: Table, columns: list[int], options: ReadOptions, decimal: str
) -> tuple[np.ndarray, tuple[str, ...]]:
    if options.wants_tags and _holds_tags(table, columns):
        return _read_tags(table, columns)
    for index in columns:
        if not holds_numbers(table.columns[index]):
            raise ReplayBenchError(f"{table.cell(0, index)}: holds text, but target={options.target} needs numbers")
    targets = np.column_stack([read_numbers(table, index, decimal) for index in columns])
    if (target := options.classless_target) and len(bad := np.argwhere(~target.allows(targets))):
        row, index = bad[0, 0], columns[bad[0, 1]]
        raise ReplayBenchError(f"{table.cell(row, index)}: {table.value(row, index)} is not {target.allowed}")
    return targets, tuple(table.names[index] for index in columns)


def _holds_tags(table: Table, columns: list[int]) -> bool:
    """Whether the labels are tags: they come from one column or one list, and are not all 0 and 1."""
    if len({table.names[index].partition("[")[0] for index in columns}) > 1:
        return False
    cells = [table.columns[index] for index in columns]
    return not all((np.isin(as_numbers(column, "point"), (0, 1)) | is_missing(column)).all() for column in cells)


def _read_tags(table: Table, columns: list[int]) -> tuple[np.ndarray, tuple[str, ...]]:
    cells = [as_texts(table.columns[index], table.paths[0]) for index in columns]
    distinct = {cell for column in cells for cell in column}
    separator = next((mark for mark in "|;," if any(mark in cell for cell in distinct)), None)
    tags = {cell: _tags(cell, separator) for cell in distinct}
    names = numbered([tag for found in tags.values() for tag in found])[1]
    check_bytes(table.paths[0], 4 * len(table.lines) * len(names), MAX_ARRAY_BYTES, f" for {len(names):,} tags")
    places = {name: place for place, name in enumerate(names)}
    targets = np.zeros((len(table.lines), len(names)), np.float32)
    for column in cells:
        for row, cell in enumerate(column):
            targets[row, [places[tag] for tag in tags[cell]]] = 1
    return targets, names


def _tags(cell: str, separator: str | None) -> list[str]:
    tags = cell.split(separator)
    if cell.startswith("[") and cell.endswith("]"):
        tags = re.split(r"[,\s]+" if "," not in cell else ",", cell[1:-1])
        with suppress(ValueError, SyntaxError):  # NumPy prints lists without commas, and people without quotes.
            tags = list(map(str, ast.literal_eval(re.sub(r"(?<=')\s+(?=')", ",", cell))))
    return [re.sub(r"^(\d+)\.0$", r"\1", tag.strip()) for tag in tags if tag.strip() not in ("", "nan")]


def add_features(reading: Reading, table: Table, roles: Roles, decimal: str) -> None:
    """Gives the reading its features.

    Copies are looked for among the plain cells. Categories become one-hot later, in `finish`, because only the training
    rows may decide which categories exist.
    """
    indices = sorted(roles.columns(FEATURE, ONE_HOT))
    check_bytes(reading.origin, 4 * len(table.lines) * len(indices), MAX_ARRAY_BYTES)
    cells = np.empty((len(table.lines), len(indices)), np.float32)
    spellings: dict[int, tuple[str, ...]] = {}  # Of each column of categories.
    for place, index in enumerate(indices):
        column = table.columns[index]
        if roles.given[index] == ONE_HOT:
            codes, spellings[place] = numbered(list(map(str, column)))
            cells[:, place] = np.where(is_missing(column), -1, codes)
        else:
            cells[:, place] = read_numbers(table, index, decimal)

    def finish(cells: np.ndarray) -> Iterator[np.ndarray]:
        train, gaps, blank = reading.part == TRAIN, dict[int, int](), set[int]()
        for place in np.flatnonzero(np.isnan(cells.min(axis=0))).tolist():
            is_gap = np.isnan(cells[:, place])
            gaps[place] = int(is_gap.sum())
            if is_gap[train].all():
                # The model learns nothing about this column, so its values could only disturb the test.
                cells[:, place] = 0
                blank.add(place)
        if gaps:
            reading.notes.append(
                f"{sum(gaps.values()):,} missing cells of {roles.listed([indices[place] for place in gaps])} are "
                "filled with the median of the first task's training rows; --set missing=drop leaves such rows out"
            )
        values = {place: np.unique(cells[train, place]) for place in spellings}
        categories = {
            place: tuple(None if code < 0 else spellings[place][int(code)] for code in codes)
            for place, codes in values.items()
        }
        earlier = occurrences(table.names)
        columns = (
            FeatureColumn(table.names[index], earlier[index], categories.get(place), place in blank)
            for place, index in enumerate(indices)
        )
        reading.intake = replace(reading.intake, columns=tuple(columns))
        yield from with_one_hot(cells, values)

    reading.blocks, reading.finish = [cells], finish


def with_one_hot(cells: np.ndarray, values: dict[int, np.ndarray]) -> Iterator[np.ndarray]:
    """`values` has the codes that training saw in each column of categories. Any other code gives all zeros."""
    if not values:
        yield cells
        return
    step = max(1, _BLOCK_VALUES // (cells.shape[1] + sum(map(len, values.values()))))
    for start in range(0, len(cells), step):
        columns = enumerate(cells[start : start + step].T[:, :, None])
        yield np.hstack([column == values[at] if at in values else column for at, column in columns], dtype=np.float32)
