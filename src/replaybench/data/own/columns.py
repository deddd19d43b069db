"""Which column of a table is what."""

import re
from collections.abc import Sequence

import numpy as np

from replaybench.data.formats.numbers import holds_no_numbers
from replaybench.data.formats.table import Column, Table, plain_name
from replaybench.errors import ReplayBenchError

_CLEAR_LABEL_NAMES = ("label", "labels", "class", "target", "fine_label")
_WEAK_LABEL_NAMES = ("y", "category")  # These may be a coordinate or a feature, so the clear names come first.
LABEL_NAMES = _CLEAR_LABEL_NAMES + _WEAK_LABEL_NAMES
_ID_NAME = re.compile(r"(.*[_.])?(id|idx|index|uuid)|unnamed:_\d+|row(_?(id|num|number|no))?|no\.?|nr\.?|#")
_MEASURED_INDEX = re.compile(r".+[_.]index")  # body_mass_index, refractive_index
_FEWEST_COUNTED_ROWS = 6


def find_roles(table: Table, label_column: str | None, image_columns: Sequence[int] | None = None) -> dict[str, int]:
    """The columns of the label and, if present, of task, split and level.

    Where samples are images, `image_columns` lists the image columns; a single other column must be the label.
    """
    names = [plain_name(name) for name in table.names]
    roles = {}
    for role in ("task", "split", "level"):
        if names.count(role) > 1:
            raise ReplayBenchError(f"{table.path}: has several columns called {role}")
        if role in names:
            roles[role] = names.index(role)
    candidates = _label_candidates(table, label_column)
    taken = {*roles.values(), *(image_columns or ())}
    spare = [index for index in range(len(names)) if index not in taken and not _has_id_name(table, index)]
    if not candidates and label_column is None and image_columns is not None:
        candidates = spare if len(spare) == 1 else []
    elif label_column is None and image_columns is None and [names[index] for index in candidates] == ["y"]:
        # In a table of x, y and species, y is a coordinate.
        candidates += [index for index in spare if index not in candidates and holds_no_numbers(table.columns[index])]
    if len(candidates) != 1:
        raise ReplayBenchError(f"{table.path}: {_label_fault(table, label_column, candidates)}")
    return {role: index for role, index in roles.items() if index != candidates[0]} | {"label": candidates[0]}


def _label_candidates(table: Table, label_column: str | None) -> list[int]:
    if label_column in table.names:
        return [index for index, name in enumerate(table.names) if name == label_column]
    for wanted in (
        [(plain_name(label_column),)] if label_column is not None else [_CLEAR_LABEL_NAMES, _WEAK_LABEL_NAMES]
    ):
        if found := [index for index, name in enumerate(table.names) if plain_name(name) in wanted]:
            return found
    return {"first": [0], "last": [len(table.names) - 1]}.get(label_column or "", [])


def _label_fault(table: Table, label_column: str | None, candidates: list[int]) -> str:
    if candidates:
        listed = " and ".join(repr(table.names[index]) for index in candidates)
        return f"the columns {listed} could each be the label; choose one with --set label_column=NAME"
    shown = list(map(repr, table.names))
    listed = ", ".join(shown if len(shown) <= 8 else [*shown[:4], "...", *shown[-3:]])
    missing = "no column called label" if label_column is None else f"no column {label_column!r}"
    return f"has {missing} among {listed}; choose one with --set label_column=NAME (or first, or last)"


def has_label_name(table: Table, index: int) -> bool:
    return plain_name(table.names[index]) in (*_CLEAR_LABEL_NAMES, "coarse_label")


def identifies_rows(table: Table, index: int) -> bool:
    """In a table sorted by class, an id would give the label away."""
    return _has_id_name(table, index) or _counts_rows(table.columns[index])


def _has_id_name(table: Table, index: int) -> bool:
    name = table.names[index]
    if not name:
        return index == 0  # The index column of pandas and R.
    words = plain_name(re.sub("(?<=[a-z])(?=[A-Z])", "_", name))
    return bool(_ID_NAME.fullmatch(words)) and not _MEASURED_INDEX.fullmatch(words)


def _counts_rows(cells: Column) -> bool:
    if len(cells) < _FEWEST_COUNTED_ROWS:
        return False
    if isinstance(cells, np.ndarray):
        numbers = cells.tolist() if cells.dtype.kind in "iu" else []
    elif len(set(cells)) == len(cells):
        numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 19]
    else:
        return False
    return len(set(numbers)) == len(cells) and max(numbers) - min(numbers) == len(cells) - 1
