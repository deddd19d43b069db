"""Numbers in tables, with a decimal point or a decimal comma. One table has one convention."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replaybench.data.formats.table import MISSING, Column, Table, Texts, is_missing
from replaybench.errors import ReplayBenchError

_SPACES = " \u00a0\u202f\u2009'\u2019"  # These only ever group thousands.
_MINUS = "\u2212"


def _pattern(mark: str, grouping: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}{_SPACES}]\d{{3}})+)"
    return rf"[-+{_MINUS}]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"


_MARKS = {"point": (".", ","), "comma": (",", ".")}  # The decimal mark, and then the mark between thousands.
_PATTERNS = {name: _pattern(*marks) for name, marks in _MARKS.items()}
_NUMBER = re.compile("|".join(_PATTERNS.values()), re.ASCII)
# Cells such as "$5", "7%" and "3 kg" are meant as numbers too, so they are reported rather than left out.
_UNIT = rf"[{_SPACES}]?[-$€£¥%]|[{_SPACES}°]+[\pL/]{{1,4}}"
_MEANT_AS_NUMBER = rf"[-(]?[$€£¥]?[{_SPACES}]?(?:{_NUMBER.pattern})(?:{_UNIT})?\)?|(?i:[-+]?inf(?:inity)?|true|false)"


def looks_numeric(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def holds_numbers(column: Column) -> bool:
    """Whether a column is meant to hold numbers. One with a stray word still is, so that the word gets reported."""
    if not isinstance(column, Texts) or _plain(column) is not None:
        return not is_missing(column).all()
    numeric = _matches(column.values, _MEANT_AS_NUMBER)
    words = ~numeric & ~_matches(column.values, "|".join(map(re.escape, MISSING)))
    numbers, strays = column.each(numeric).sum(), column.each(words).sum()
    kinds = [len(column.values.filter(cells)[:10_000].unique()) for cells in (words, numeric)]
    if numbers <= strays:
        return kinds[0] == 1 and kinds[1] > 20  # A measurement that is mostly "-" or "unknown".
    few_kinds = kinds[0] <= 3 and kinds[1] >= 4 * kinds[0]
    return bool(few_kinds or strays <= max(1, numbers / 19))


def as_numbers(column: Column, decimal: str) -> np.ndarray:
    """The column as numbers, with NaN for each cell that is not one."""
    if not isinstance(column, Texts):
        return column
    if decimal == "point" and (plain := _plain(column)) is not None:
        return column.each(plain)
    mark, grouping = _MARKS[decimal]
    cells = pc.if_else(_matches(column.values, _PATTERNS[decimal]), column.values, None)
    cells = pc.replace_substring_regex(cells, f"[{grouping}{_SPACES}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, mark, "."), _MINUS, "-").cast(pa.float64())
    truths = pc.index_in(pc.ascii_lower(column.values), pa.array(["false", "true"]))
    return column.each(pc.coalesce(cells, truths.cast(pa.float64())))


def read_numbers(table: Table, index: int, decimal: str) -> np.ndarray:
    """Float32, and NaN where a cell is missing. Anything else that is no finite number is refused by line."""
    with np.errstate(over="ignore"):
        numbers = as_numbers(table.columns[index], decimal).astype(np.float32)
    bad = ~np.isfinite(numbers)
    if bad.any() and len(rows := np.flatnonzero(bad & ~is_missing(table.columns[index]))):
        raise ReplayBenchError(f"{table.cell(rows[0], index)}: {_fault(table.value(rows[0], index), decimal)}")
    return numbers


def compacted(table: Table, index: int, decimal: str) -> Column:
    """The column in its smaller form: as numbers, or as it is if it has few distinct texts, as pixels do."""
    column = table.columns[index]
    is_large = isinstance(column, Texts) and column.values.nbytes > 2 * len(column)
    return read_numbers(table, index, decimal) if is_large else column


def _fault(cell: str, decimal: str) -> str:
    if re.fullmatch(_PATTERNS[decimal], cell, re.ASCII):
        return f"{cell} is too large for float32"
    if looks_numeric(cell):
        return f"{cell!r} is not a number with a decimal {decimal}; a table keeps to one of --set decimal=point|comma"
    return (
        f"{cell[:60]!r} is not a finite number; mend it, write NA, or leave the column out with --set drop_columns=NAME"
    )


def find_decimal(table: Table, indices: Sequence[int], usual: str | None = None) -> str:
    """The convention of the first cell that fits only one, or else the `usual` one. `1,234` and `1.234` fit both."""
    # Points group thousands only in the countries whose spreadsheets write semicolons.
    doubtful, unsure = "[.,]" if table.delimiter == ";" else ",", ""
    for index in indices:
        if isinstance(column := table.columns[index], Texts) and _matches(column.values, ".*[.,].*").any():
            point, comma = (_matches(column.values, pattern) for pattern in _PATTERNS.values())
            if (point != comma).any():
                return "point" if point[(point != comma).argmax()] else "comma"
            if not unsure and (both := column.each(point & _matches(column.values, f".*{doubtful}.*"))).any():
                unsure = f"{table.cell(int(both.argmax()), index)}: {table.value(int(both.argmax()), index)}"
    if unsure and not usual:
        raise ReplayBenchError(f"{unsure} may have decimals or thousands; say which with --set decimal=point|comma")
    return usual or "point"


def _plain(column: Texts) -> Any:
    """The values as numbers, if Arrow can read them all. That is quicker than any pattern."""
    with suppress(pa.ArrowInvalid):
        return column.values.cast(pa.float64())
    return None


def _matches(cells: Any, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, f"^(?:{pattern})$"))
