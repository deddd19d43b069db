"""Columns that identify rows or entities. As features they would give the label away in a table sorted by class."""

import re

import numpy as np
import pyarrow.compute as pc

from replaybench.data.entities import (
    WHOLE_NAMES,
    holds_entities,
    holds_recurring_names,
    name_in_words,
    names_entity,
    names_id,
)
from replaybench.data.formats.numbers import as_numbers, holds_numbers
from replaybench.data.formats.table import Column, Table, Texts
from replaybench.data.user.column_kinds import count_kinds, sampled_cells

_ROW_NUMBER_NAME = re.compile(
    r"((.*_)?(row|sample|time|step|frame|window|trial)_)?idx|unnamed:_\d+|row_?(id|num|number|no)|#"
)
_ROW_NUMBER_UNLESS_MEASURED = re.compile(r"index|row|no\.?|nr\.?")  # These may also be measured: NO is a gas.
_HINT_OF_ID = re.compile(r".*(id|(?<![a-z])(no|nr|key)\.?|number|serial|hash)|id_.*")
_ORDINARY_WORD = re.compile(
    r".*(paid|acid|grid|valid|humid|lipid|fluid|liquid|solid|rapid|hybrid|covid|[^n]oid)|(.*_)?(bid|aid|mid|kid)"
)
_ID_IF_NUMBERS = re.compile(r".*code|case|animal|device")  # A column of words under such a name is a category.
_COUNT_NAME = re.compile(r"(?!groups|subjects).*s")  # Numbers under a plural such as `customers` are counts, not ids.
_MEASUREMENT_NAME = re.compile(
    r"(.*_)?(price|cost|income|salary|wage|revenue|sale|profit|budget|amount|balance|value|total|count|population"
    r"|area|size|volume|weight|length|distance|duration)s?(_.*)?"
)
_MOMENT_NAME = re.compile(r"(.*_)?(timestamp|date|datetime)|.*ed_at")
_FEWEST_COUNTED_ROWS = 6
_FEWEST_JUDGED_ROWS = 30
_MOST_PLAIN_VALUES = 20


def has_id_name(table: Table, index: int) -> bool:
    name = table.names[index]
    return has_row_number_name(table, index) or names_id(name) or name_in_words(name).endswith(("_idx", ".idx"))


def has_row_number_name(table: Table, index: int) -> bool:
    name = name_in_words(table.names[index])
    if not name:
        return index == 0  # The index column of pandas and R.
    if _ROW_NUMBER_UNLESS_MEASURED.fullmatch(name):
        point, comma = (as_numbers(table.columns[index], decimal) for decimal in ("point", "comma"))
        # A mark between thousands is no fraction: 1,001, or 1.001 in a file with semicolons, is a whole row number.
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
    """Whether a column identifies, by its values alone or by many values under a name like `patient` or `orderid`."""
    if _has_fractions(as_numbers(column[:8], "point")):
        return False
    name = name_in_words(name)
    has_hint = bool(_HINT_OF_ID.fullmatch(name)) and not _ORDINARY_WORD.fullmatch(name)
    numbers = as_numbers(column, "point") if holds_numbers(column) else None
    if numbers is not None and _has_fractions(numbers):
        return False
    if name in WHOLE_NAMES and holds_recurring_names(name, count_kinds(column), len(column)):
        return True
    if names_entity(name) and (numbers is None or not _COUNT_NAME.fullmatch(name)):
        return holds_entities(name, sampled_cells(column), count_kinds(column))
    if numbers is None:
        return (has_hint or _are_numbered(sampled_cells(column))) and count_kinds(column) > _MOST_PLAIN_VALUES
    if has_hint or _ID_IF_NUMBERS.fullmatch(name):
        return count_kinds(column) > min(_MOST_PLAIN_VALUES, len(column) / 2)
    return _were_issued(numbers) or (bool(_MOMENT_NAME.fullmatch(name)) and _may_be_issued(numbers))


def may_identify_or_measure(name: str, column: Column) -> bool:
    """Whether numbers are ambiguous. Account numbers are sorted and hardly repeat, but so may incomes be."""
    if _has_fractions(as_numbers(column[:8], "point")) or _MEASUREMENT_NAME.fullmatch(name_in_words(name)):
        return False
    return _may_be_issued(as_numbers(column, "point"))


def _are_numbered(cells: list[str]) -> bool:
    """Whether all cells are one prefix and a number, as in M-017 and M-018."""
    stems = {match and match[1] for match in (re.fullmatch(r"([^\W\d]+[-_ ]?)\d+", cell) for cell in cells)}
    return len(stems) == 1 and None not in stems


def _were_issued(numbers: np.ndarray) -> bool:
    """Whether numbers are serial: many are consecutive, yet they repeat far less than such measurements would."""
    numbers = numbers[np.isfinite(numbers)].astype(np.float64)
    values = np.unique(numbers)
    repeats_by_chance = np.sum(np.diff(values) == 1) / 2
    return _hardly_repeat(numbers) and bool(repeats_by_chance >= 5 * (1 + len(numbers) - len(values)))


def _may_be_issued(numbers: np.ndarray) -> bool:
    numbers = numbers[np.isfinite(numbers)].astype(np.float64)
    if _has_fractions(numbers) or not _hardly_repeat(numbers):
        return False
    steps = np.diff(numbers)
    is_in_order = max((steps >= 0).mean(), (steps <= 0).mean()) >= 0.8
    is_of_one_length = numbers.min() >= 1e6 and len(np.unique(np.floor(np.log10(numbers)))) == 1
    return bool(is_in_order or is_of_one_length)


def _hardly_repeat(numbers: np.ndarray) -> bool:
    return len(numbers) >= _FEWEST_JUDGED_ROWS and len(np.unique(numbers)) >= 0.9 * len(numbers)


def _has_fractions(numbers: np.ndarray) -> bool:
    return bool((numbers[np.isfinite(numbers)] % 1).any())
