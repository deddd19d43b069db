"""Numbers in tables, with a decimal point or a decimal comma. One table has one convention."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from replaybench.data.formats.table import Column, Table
from replaybench.errors import ReplayBenchError

_SPACES = " \u00a0\u202f\u2009'\u2019"  # These only ever group thousands.


def _pattern(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}{_SPACES}]\d{{3}})+)"
    return re.compile(rf"[-+\u2212]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?", re.ASCII)


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}
_TO_PYTHON = {
    "point": str.maketrans("\u2212", "-", "," + _SPACES),
    "comma": str.maketrans("\u2212,", "-.", "." + _SPACES),
}
# With room for a currency sign or bracket before, and a unit after.
_MEANT_AS_NUMBER = re.compile(r"\W{0,3}(\d[\d.,'\s]*(e[-+]?\d+)?\D{0,6}|nan|inf|infinity|true|false)", re.IGNORECASE)
_TRUTH_VALUES = {"true": 1.0, "false": 0.0}


def looks_numeric(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _PATTERNS.values())


def holds_no_numbers(cells: Column) -> bool:
    """True for names, dates and remarks. False even for broken numbers, which must be reported rather than dropped."""
    return not isinstance(cells, np.ndarray) and not any(map(_MEANT_AS_NUMBER.fullmatch, dict.fromkeys(cells)))


def read_numbers(table: Table, columns: Sequence[int], decimal: str) -> np.ndarray:
    """Float32 (rows, columns). NaN, infinity and anything that is no number are refused by row and column."""
    numbers = np.empty((len(table.lines), len(columns)), np.float32)
    for position, index in enumerate(columns):
        cells = table.columns[index]
        with np.errstate(over="ignore"):
            if isinstance(cells, np.ndarray):
                numbers[:, position] = cells
            else:
                values = {cell: _value(cell, decimal) for cell in set(cells)}
                numbers[:, position] = [values[cell] for cell in cells]
        if len(bad := np.flatnonzero(~np.isfinite(numbers[:, position]))):
            raise ReplayBenchError(f"{table.cell(bad[0], index)}: {_fault(str(cells[bad[0]]), decimal)}")
    return numbers


def _value(cell: str, decimal: str) -> float:
    if _PATTERNS[decimal].fullmatch(cell):
        return float(cell.translate(_TO_PYTHON[decimal]))
    return _TRUTH_VALUES.get(cell.lower(), np.nan)


def _fault(cell: str, decimal: str) -> str:
    if not cell:
        return "the value is missing"
    if _PATTERNS[decimal].fullmatch(cell):
        return f"{cell} is too large for float32"
    if looks_numeric(cell):
        return f"{cell!r} is not a number with a decimal {decimal}; a table keeps to one of --set decimal=point|comma"
    return f"{cell!r} is not a finite number"


def find_decimal(tables: Sequence[Table], columns: Sequence[int]) -> str:
    """The convention of the first cell that fits only one. `1,234` and `1.234` fit both."""
    unsure = ""
    for table, index in itertools.product(tables, columns):
        cells = table.columns[index]
        for cell in () if isinstance(cells, np.ndarray) else dict.fromkeys(cells):
            if "," not in cell and "." not in cell:
                continue
            fitting = [name for name, pattern in _PATTERNS.items() if pattern.fullmatch(cell)]
            if len(fitting) == 1:
                return fitting[0]
            # Points group thousands only in the countries whose spreadsheets write semicolons.
            if fitting and not unsure and ("," in cell or table.delimiter == ";"):
                unsure = f"{table.cell(list(cells).index(cell), index)}: {cell}"
    if unsure:
        raise ReplayBenchError(f"{unsure} may have decimals or thousands; say which with --set decimal=point|comma")
    return "point"
