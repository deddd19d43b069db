"""Where a table starts, and whether its first row names the columns."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from replaybench.data.formats.images import is_image_name
from replaybench.data.formats.numbers import looks_numeric
from replaybench.data.formats.table import MISSING, Table, Texts, plain_name
from replaybench.errors import ReplayBenchError

SAMPLED_ROWS = 100
Row = tuple[int, list[str]]  # The number of its first line, and its cells.


@dataclass
class Start:
    line: int
    header: list[str] | None
    width: int
    notes: list[str]


def find_start(path: Path, rows: list[Row], wanted: set[str], header: bool | None) -> Start:
    """`rows` are the first that are not blank. A `wanted` name marks the header, so that titles can be skipped."""
    if not rows:
        raise ReplayBenchError(f"{path}: has no rows")
    cells = [row for _, row in rows]
    index, found = _first_row(cells, set() if header is False else wanted)
    has_header, first, line = found if header is None else header, cells[index], rows[index][0]
    while not has_header and index and _is_sparse_sample(cells[index - 1], cells[index:]):
        index -= 1
    notes = [f"{path.name}: the text above line {rows[index][0]} was skipped as a title"] if index else []
    if not has_header:
        notes.append(f"{path.name} has no header; line {rows[index][0]} is a sample")
        usual = Counter(map(_width, cells[index:])).most_common(1)[0][0]
        return Start(rows[index][0], None, max(usual, _width(first)), notes)
    if header is None and not (mentions(first, wanted) or _names_values(first, cells[index + 1 :])):
        notes.append(f"{path.name}: line {line} is taken as the header; if it is a sample, use --set header=false")
    return Start(line, first[: _width(first)], _width(first), notes)


def table_below(path: Path, start: Start, columns: list[Texts], lines: np.ndarray) -> Table:
    """The table without its blank rows and columns, and without the headers that joining files with `cat` repeats."""
    blank, repeated = np.ones(len(lines), bool), np.full(len(lines), bool(start.header))
    for index, column in enumerate(columns):
        blank &= blank.any() and column.among([""])
        repeated &= repeated.any() and column.among((start.header or [])[index : index + 1])
    if not (kept := ~(blank | repeated)).any():
        raise ReplayBenchError(f"{path}: has a header, but no rows")
    lines = lines if kept.all() else lines[kept]
    table = Table([path], [], [], lines, np.zeros(len(lines), np.int8), notes=start.notes)
    for index in range(start.width):
        column = columns[index] = columns[index] if kept.all() else columns[index][kept]
        if (start.header and start.header[index]) or not column.among([""]).all():
            table.names.append(start.header[index] if start.header else f"column {index + 1}")
            table.columns.append(column)
    return table


def mentions(cells: list[str], wanted: set[str]) -> bool:
    return any(plain_name(cell) in wanted for cell in cells)


def _first_row(rows: list[list[str]], wanted: set[str]) -> tuple[int, bool]:
    """The index of the table's first row, and whether that row is a header."""
    counts = Counter(map(_filled, rows))
    width = max(counts, key=lambda width: (width > 1, counts[width], width))
    wide = [index for index, cells in enumerate(rows) if _filled(cells) >= max(min(2, width), width / 2)]
    for index in wide:
        # Headers may hold numbers (wavelengths, say), but then a value such as the label `y` could pass for a name.
        marks = [column for column, cell in enumerate(rows[index]) if plain_name(cell) in wanted]
        if marks and not (_recurs(rows[index], rows, marks) and _is_sample(rows[index], rows)):
            if any(_filled(above) >= width and _is_sample(above, rows) for above in rows[:index]):
                break  # Samples are never skipped as a title.
            return index, True
    start = next(index for index in wide if _filled(rows[index]) >= width - 1)
    first = [cell for cell in rows[start] if cell]
    counts_columns = len(first) > 2 and first == [str(index) for index in range(len(first))]  # As pandas names them.
    return start, counts_columns or not _is_sample(rows[start], rows[start + 1 :])


def _is_sample(cells: list[str], others: list[list[str]]) -> bool:
    if any(map(is_image_name, cells)) or 2 * sum(map(looks_numeric, cells)) >= _filled(cells):
        return True
    return _recurs(cells, others, _words(cells)) and not _names_values(cells, others)


def _is_sparse_sample(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row with gaps is a sample rather than a title."""
    if len(cells) < len(below[0]) or _filled(cells) < 2 or _names_values(cells, below):
        return False
    return not _words(cells) or _recurs(cells, below, _words(cells))


def _words(cells: list[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if cell not in MISSING and not looks_numeric(cell)]


def _recurs(cells: list[str], others: list[list[str]], columns: list[int]) -> bool:
    return any(other[index : index + 1] == [cells[index]] for other in _besides(cells, others) for index in columns)


def _besides(cells: list[str], others: list[list[str]]) -> list[list[str]]:
    """Without the copies of a header."""
    return [other for other in others if other[: _width(other)] != cells[: _width(cells)]]


def _names_values(cells: list[str], others: list[list[str]]) -> bool:
    """Whether a word stands over a column of numbers or of images, and not in it."""
    others = _besides(cells, others)
    for column, cell in enumerate(cells):
        if cell not in MISSING and not _is_value(cell):
            below = [other[column] for other in others if column < len(other) and other[column] not in MISSING]
            if cell not in below and sum(map(_is_value, below)) > 0.9 * len(below):
                return True
    return False


def _is_value(cell: str) -> bool:
    return looks_numeric(cell) or is_image_name(cell) or cell.lower() in ("true", "false")


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _width(cells: list[str]) -> int:
    return max(index + 1 for index, cell in enumerate(cells) if cell)
