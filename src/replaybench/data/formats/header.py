"""Where a table starts, and whether its first row names the columns."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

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
    room: int  # The width including any empty cells at the header's end.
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
        width = max(usual, _width(first))
        return Start(rows[index][0], None, width, width, notes)
    if header is None and not (mentions(first, wanted) or _is_plainly_header(first, cells[index + 1 :])):
        raise ReplayBenchError(
            f"{path}: it is unclear whether line {line} names the columns or is a sample; "
            "say which with --set header=true|false"
        )
    return Start(line, first[: _width(first)], _width(first), len(first), notes)


def table_below(path: Path, start: Start, columns: list[Texts], lines: np.ndarray, delimiter: str = ",") -> Table:
    """The table without its blank rows and columns, and without the headers that joining files with `cat` repeats.

    Columns past the header's last name are columns like any other if most rows fill them, and otherwise overflow.
    """
    blank, repeated = np.ones(len(lines), bool), np.full(len(lines), bool(start.header))
    for index, column in enumerate(columns):
        blank &= blank.any() and column.among([""])
        repeated &= repeated.any() and column.among((start.header or [])[index : index + 1] or [""])
    if not (kept := ~(blank | repeated)).any():
        raise ReplayBenchError(f"{path}: has a header, but no rows")
    lines = lines if kept.all() else lines[kept]
    table = Table([path], [], [], lines, np.zeros(len(lines), np.int8), notes=start.notes)
    header, overflow = start.header or [], list[Texts]()
    for index in range(len(columns)):
        column = columns[index] = columns[index] if kept.all() else columns[index][kept]
        name = header[index] if index < len(header) else None
        if not name and (filled := ~column.among([""])).mean() <= (0.5 if index >= start.width else 0):
            overflow += [column] if filled.any() else []
        else:
            table.names.append(unnamed_column(index) if name is None else name)
            table.columns.append(column)
    if overflow:
        rests = ("".join(delimiter + cell for cell in row if cell) for row in zip(*overflow, strict=True))
        table.overflow = Texts.of(pa.array(rests, pa.string()))
    return table


def unnamed_column(index: int) -> str:
    return f"column {index + 1}"


def width_without_header(table: Table) -> int | None:
    """How many columns it has, counting the blank ones that were left out. None if it names its columns."""
    numbers = [int(found[1]) for name in table.names if (found := re.fullmatch(r"column (\d{1,9})", name))]
    return max(numbers, default=None) if len(numbers) == len(table.names) else None


def mentions(cells: list[str], wanted: set[str]) -> bool:
    return any(plain_name(cell) in wanted for cell in cells)


def _first_row(rows: list[list[str]], wanted: set[str]) -> tuple[int, bool]:
    """The index of the table's first row, and whether that row is a header."""
    counts = Counter(map(_filled, rows))
    width = max(counts, key=lambda width: (width > 1, counts[width], width))
    wide = [index for index, cells in enumerate(rows) if _filled(cells) >= max(min(2, width), width / 2)]
    for index in wide:
        # A wanted name marks the header even beside numbers, such as wavelengths. But a value such as the label `y` can
        # look like a wanted name, so a row that looks like a sample and repeats it is no header.
        marks = [column for column, cell in enumerate(rows[index]) if plain_name(cell) in wanted]
        if marks and not (_recurs(rows[index], rows, marks) and _is_sample(rows[index], rows)):
            if any(_filled(above) >= width and _is_sample(above, rows) for above in rows[:index]):
                break  # Samples are never skipped as a title.
            return index, True
    start = next(index for index in wide if _filled(rows[index]) >= width - 1)
    return start, _counts_columns(rows[start]) or not _is_sample(rows[start], rows[start + 1 :])


def _counts_columns(cells: list[str]) -> bool:
    """Whether the cells are 0, 1, 2 and so on, which is how pandas heads unnamed columns."""
    filled = [cell for cell in cells if cell]
    return len(filled) > 2 and filled == [str(index) for index in range(len(filled))]


def _is_sample(cells: list[str], others: list[list[str]]) -> bool:
    if any(map(is_image_name, cells)) or 2 * sum(map(looks_numeric, cells)) >= _filled(cells):
        return True
    if _names_values(cells, others):
        return False
    if _recurs(cells, others, _words(cells)):
        return True
    if _is_plainly_header(cells, others):
        return False
    # It is a sample if it has a number above numbers, or a sentence above sentences.
    pairs = [(cell, below) for cell, below in _columns_below(cells, others) if below]
    return _filled(cells) >= len(pairs) and any(
        all(map(is_kind, (cell, *below[:10]))) for cell, below in pairs for is_kind in (looks_numeric, _is_sentence)
    )


def _is_plainly_header(cells: list[str], others: list[list[str]]) -> bool:
    """Whether a cell is unlike all that are below it: a name above numbers, sentences or a few recurring words."""
    if _counts_columns(cells) or _names_values(cells, others) or _filled(cells) < 2 or len(others) < 2:
        return True
    for cell, below in _columns_below(cells, others):
        if below and cell not in (*MISSING, *below) and not looks_numeric(cell):
            heads_sentences = len(cell.split()) == 1 and all(map(_is_sentence, below[:10]))
            if heads_sentences or len(set(below)) <= len(below) / 2:
                return True
    return False


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) >= 4


def _columns_below(cells: list[str], others: list[list[str]]) -> Iterator[tuple[str, list[str]]]:
    """Each cell, with those below it that are not missing."""
    others = _besides(cells, others)
    for column, cell in enumerate(cells):
        yield cell, [other[column] for other in others if column < len(other) and other[column] not in MISSING]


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
    """The other rows, except those that repeat `cells`, as the headers of joined files do."""
    return [other for other in others if other[: _width(other)] != cells[: _width(cells)]]


def _names_values(cells: list[str], others: list[list[str]]) -> bool:
    """Whether a word heads a column of numbers or image names, and does not recur in that column."""
    return any(
        cell not in (*MISSING, *below) and not _is_value(cell) and sum(map(_is_value, below)) > 0.9 * len(below)
        for cell, below in _columns_below(cells, others)
    )


def _is_value(cell: str) -> bool:
    return looks_numeric(cell) or is_image_name(cell) or cell.lower() in ("true", "false")


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _width(cells: list[str]) -> int:
    return max(index + 1 for index, cell in enumerate(cells) if cell)
