"""CSV and TSV files as people and spreadsheets save them."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from replaybench.data.formats.images import is_image_name
from replaybench.data.formats.listing import composed
from replaybench.data.formats.numbers import looks_numeric
from replaybench.data.formats.opening import open_data, read_at_most
from replaybench.data.formats.table import Column, Table, plain_name
from replaybench.data.limits import MAX_TABLE_BYTES, check_bytes
from replaybench.errors import ReplayBenchError

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".csv.gz", ".tsv.gz")
_DELIMITERS = "\t;|,"  # In a tie the first wins: commas also occur inside numbers and text.
_SAMPLED_ROWS = 100
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\x1a"))

_Row = tuple[int, list[str]]  # Line number and cells.


def read_delimited(path: Path, header_names: Sequence[str]) -> Table:
    """`header_names` are names that mark a row as the header, so that titles above it can be skipped."""
    text = _read_text(path)
    wanted = {plain_name(name) for name in header_names}
    try:
        delimiter = max(_DELIMITERS, key=lambda candidate: _fit(text, candidate, wanted))
        rows = list(_rows(text, delimiter))
    except csv.Error as error:
        raise ReplayBenchError(f"{path}: is not a table ({error}); a quotation mark may be left open") from error
    if not rows or _usual_width(rows[:_SAMPLED_ROWS]) < 2:
        raise ReplayBenchError(f"{path}: has no columns separated by commas, semicolons or tabs")
    start, has_header = _find_start(rows[:_SAMPLED_ROWS], wanted)
    notes = [f"{path.name}: the text above line {rows[start][0]} was skipped as a title"] if start else []
    first = rows[start][1]
    # Joining files with `cat` repeats the header.
    body = [row for row in rows[start:] if not has_header or row[1] != first]
    if not body:
        raise ReplayBenchError(f"{path}: has a header, but no rows")
    width = max(i + 1 for i, cell in enumerate(first) if cell)
    for line, cells in body:
        if len(cells) < width or any(cells[width:]):
            raise ReplayBenchError(
                f"{path}: line {line} has {len(cells)} cells, but line {rows[start][0]} has {width}"
                + ("; decimal commas need quotes, or semicolons between cells" if _split_numbers(cells, width) else "")
            )
    names = first[:width] if has_header else [f"column {index + 1}" for index in range(width)]
    if not has_header:
        notes.append(f"{path.name} has no header; line {rows[start][0]} is a sample")
    columns: list[Column] = list(islice(zip(*(cells for _, cells in body), strict=False), width))
    used = [index for index in range(width) if first[index] or any(columns[index])]
    lines = [line for line, _ in body]
    return Table(path, [names[i] for i in used], [columns[i] for i in used], lines, delimiter, tuple(notes))


def _split_numbers(cells: list[str], width: int) -> bool:
    return len(cells) > width and sum(cell.lstrip("-").isdigit() for cell in cells) >= 2


def _read_text(path: Path) -> str:
    with open_data(path, "a table") as stream:
        content = read_at_most(stream, MAX_TABLE_BYTES + 1)
    check_bytes(path, len(content), MAX_TABLE_BYTES, "; save it as npz or parquet")
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ReplayBenchError(f"{path}: is a workbook or an archive, not text; save it as CSV")
    for encoding in _likely_encodings(content):
        try:
            text = content.decode(encoding)
        except UnicodeError:
            continue
        if "\0" not in text:
            return composed(text.translate(_INVISIBLE))
    raise ReplayBenchError(f"{path}: corrupt, or not text in UTF-8, UTF-16 or Windows-1252")


def _likely_encodings(content: bytearray) -> tuple[str, ...]:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return ("utf-32",)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ("utf-16",)
    if content[1:4:2] == b"\0\0":
        return ("utf-16-le",)
    return ("utf-8", "cp1252")


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """The rows that are not blank."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    short: dict[str, str] = {}  # Pixel tables repeat a few hundred strings millions of times.
    for raw in reader:
        cells = [short.setdefault(cell, cell) if len(cell) < 5 else cell for cell in map(str.strip, raw)]
        if any(cells) and not re.fullmatch("sep=.?", cells[0]):
            yield reader.line_num, cells


def _fit(text: str, delimiter: str, wanted: set[str]) -> tuple[bool, bool, int]:
    try:
        rows = list(islice(_rows(text[: 1 << 21], delimiter), _SAMPLED_ROWS))
    except csv.Error:
        rows = []
    if not rows:
        return False, False, 0
    width, count = Counter(len(cells) for _, cells in rows).most_common(1)[0]
    return width > 1, any(_mentions(cells, wanted) for _, cells in rows if len(cells) > 1), count


def _mentions(cells: list[str], wanted: set[str]) -> bool:
    return any(plain_name(cell) in wanted for cell in cells)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _usual_width(rows: list[_Row]) -> int:
    counts = Counter(_filled(cells) for _, cells in rows)
    return max(counts, key=lambda width: (width > 1, counts[width], width))


def _find_start(rows: list[_Row], wanted: set[str]) -> tuple[int, bool]:
    """The index of the table's first row, and whether that row is a header."""
    width = _usual_width(rows)
    wide = [(index, cells) for index, (_, cells) in enumerate(rows) if _filled(cells) >= max(2, width / 2)]
    for index, cells in wide:
        # Headers may hold numbers (wavelengths, say), but then a value such as the label `y` could pass for a name.
        if _mentions(cells, wanted) and not _is_value_in_its_column(cells, rows, wanted):
            if any(_filled(above) >= width and _mostly_values(above) for _, above in rows[:index]):
                break  # Samples are never skipped as a title.
            return index, True
    start = next(index for index, cells in wide if _filled(cells) >= width - 1)
    first = [cell for cell in rows[start][1] if cell]
    counts_columns = len(first) > 2 and first == [str(index) for index in range(len(first))]  # As pandas names them.
    return start, counts_columns or not _mostly_values(first)


def _is_value_in_its_column(cells: list[str], rows: list[_Row], wanted: set[str]) -> bool:
    marks = [column for column, cell in enumerate(cells) if plain_name(cell) in wanted]
    recurs = any(other != cells and other[mark : mark + 1] == [cells[mark]] for _, other in rows for mark in marks)
    return recurs and _mostly_values(cells)


def _mostly_values(cells: list[str]) -> bool:
    return any(map(is_image_name, cells)) or 2 * sum(map(looks_numeric, cells)) >= _filled(cells)
