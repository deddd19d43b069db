"""Columns that identify rows or entities. As features they would give the label away in a table sorted by class."""

import re

import numpy as np
import pyarrow.compute as pc

from replaybench.data.entities import holds_entities, name_in_words, names_entity, names_id
from replaybench.data.formats.numbers import as_numbers, holds_numbers
from replaybench.data.formats.table import Column, Table, Texts
from replaybench.data.own.column_kinds import count_kinds, sampled_cells

_ROW_NUMBER_NAME = re.compile(r"(.*[_.])?idx|unnamed:_\d+|row_?(id|num|number|no)|#")
_ROW_NUMBER_UNLESS_MEASURED = re.compile(r"index|row|no\.?|nr\.?")  # NO is a gas too.
_HINT_OF_ID = re.compile(r".*(id|(?<![a-z])(no|nr|key)\.?|number|serial)|id_.*")
_ORDINARY_WORD = re.compile(
    r".*(paid|acid|grid|valid|humid|lipid|fluid|liquid|solid|rapid|hybrid|covid|[^n]oid)|(.*_)?(bid|aid|mid|kid)"
)
_FEWEST_COUNTED_ROWS = 6
_FEWEST_JUDGED_ROWS = 30
_MOST_PLAIN_VALUES = 20


def has_id_name(table: Table, index: int) -> bool:
    return has_row_number_name(table, index) or names_id(table.names[index])


def has_row_number_name(table: Table, index: int) -> bool:
    name = name_in_words(table.names[index])
    if not name:
        return index == 0  # The index column of pandas and R.
    if _ROW_NUMBER_UNLESS_MEASURED.fullmatch(name):
        point, comma = (as_numbers(table.columns[index], decimal) for decimal in ("point", "comma"))
        # Row 1,001 has no fraction, nor has row 1.001 between semicolons.
        grouped = np.isnan(point) | ((table.delimiter == ";") & np.isfinite(comma) & (comma > point))
        return not _has_fractions(np.where(grouped, comma, point))
    return bool(_ROW_NUMBER_NAME.fullmatch(name))


def counts_rows(column: Column) -> bool:
    if isinstance(column, Texts):
        if len(column.values) < len(column) or not pc.all(pc.ascii_is_decimal(column.values)).as_py():
            return False
        column = column.values.filter(pc.less(pc.binary_length(column.values), 19)).cast("int64").to_numpy()
    return (
        len(column) >= _FEWEST_COUNTED_ROWS
        and column.dtype.kind in "iu"
        and bool((np.diff(np.sort(column)) == 1).all())
    )


def may_identify(name: str, column: Column) -> bool:
    """By a name such as `patient`, `orderid` or `Serial No.` over many values, or else by the values alone."""
    if _has_fractions(as_numbers(column[:8], "point")):
        return False
    name = name_in_words(name)
    has_hint = bool(_HINT_OF_ID.fullmatch(name)) and not _ORDINARY_WORD.fullmatch(name)
    numbers = as_numbers(column, "point") if holds_numbers(column) else None
    if numbers is not None and _has_fractions(numbers):
        return False
    if names_entity(name):
        return holds_entities(name, sampled_cells(column), count_kinds(column))
    if numbers is None:
        return (has_hint or _are_numbered(sampled_cells(column))) and count_kinds(column) > _MOST_PLAIN_VALUES
    if has_hint or name.endswith("code"):
        return count_kinds(column) > min(_MOST_PLAIN_VALUES, len(column) / 2)
    return _were_issued(numbers[np.isfinite(numbers)].astype(np.float64))


def _are_numbered(cells: list[str]) -> bool:
    """As in M-017 and M-018."""
    stems = {match and match[1] for match in (re.fullmatch(r"([^\W\d]+[-_ ]?)\d+", cell) for cell in cells)}
    return len(stems) == 1 and None not in stems


def _were_issued(numbers: np.ndarray) -> bool:
    """Whether whole numbers that hardly repeat were handed out one by one, unlike prices, incomes or counts."""
    count, kinds = len(numbers), len(np.unique(numbers))
    if count < _FEWEST_JUDGED_ROWS or kinds < 0.9 * count:
        return False
    steps = np.diff(numbers)
    is_in_order = max((steps >= 0).mean(), (steps <= 0).mean()) >= 0.8
    is_of_one_length = numbers.min() >= 1e6 and len(np.unique(np.floor(np.log10(numbers)))) == 1
    # Measurements that lie as close together as these would often coincide.
    repeats_by_chance = np.sum(np.diff(np.unique(numbers)) == 1) / 2
    return bool(is_in_order or is_of_one_length or repeats_by_chance >= 5 * (1 + count - kinds))


def _has_fractions(numbers: np.ndarray) -> bool:
    return bool((numbers[np.isfinite(numbers)] % 1).any())
