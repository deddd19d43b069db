"""CSV files and their kin, as people and spreadsheets save them. Arrow splits the cells."""

import csv
import io
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from replaybench.data.formats.header import SAMPLED_ROWS, Row, Start, find_start, mentions, table_below
from replaybench.data.formats.opening import read_as_utf8
from replaybench.data.formats.table import Table, Texts, plain_name
from replaybench.data.limits import MAX_COLUMNS
from replaybench.errors import ReplayBenchError, one_line

_DELIMITERS = "\t;|,"  # In a tie the earlier one wins, since commas also occur in numbers and text.
_SAMPLED_BYTES = 1 << 21
_QUOTED = '"(?:[^"]|"")*"'


def read_delimited(
    path: Path,
    header_names: Sequence[str],
    header: bool | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
) -> Table:
    """`header_names` are names that mark a row as the header."""
    content = read_as_utf8(path, encoding)
    _refuse_too_wide(path, content)
    # The csv module would otherwise refuse long texts.
    csv.field_size_limit(max(csv.field_size_limit(), _SAMPLED_BYTES))
    if _is_tsv_without_quoting(content):
        content = _replaced(_replaced(content, '"', '""'), '([^\t\n]*"[^\t\n]*)', r'"\1"')
    wanted = {plain_name(name) for name in header_names}
    delimiter = delimiter or _find_delimiter(_head(content), wanted)
    if delimiter == " ":
        content = _replaced(_replaced(content, "[ \t]+", " "), "(?m)^ | $", "")
    elif re.search(f'(?:^|[{delimiter}\n]) +"'.encode(), content):
        # After a space, Arrow would read a quotation mark as part of the text.
        content = _replaced(content, f"(^|[{delimiter}\n]) *({_QUOTED})", r"\1\2")
    try:
        rows = list(islice(_rows(_head(content), delimiter), SAMPLED_ROWS))
        start = find_start(path, rows, wanted, header)
        body = [cells for line, cells in rows if line > start.line]
        is_one_wider = {(len(cells), bool(cells[-1])) for cells in body} == {(start.room + 1, True)}
        if start.header and delimiter in " \t" and is_one_wider:
            start.header = ["", *start.header]  # R gives its row names no heading.
            start.width, start.room = start.width + 1, start.room + 1
        count = max(start.room, mode(map(len, body or [[]])))
        first = start.line + (sum(cell.count("\n") for cell in start.header) + 1 if start.header else 0)
        # Every block costs memory for each column, so wide tables get larger blocks.
        block = 1 << 18 if count < 64 else max(3 << 18, count << 10)
        try:
            pieces, lines, odd = _split(path, content, delimiter, first, count, block)
        except pa.ArrowInvalid:  # A row was longer than a block, so read the whole file as one.
            pieces, lines, odd = _split(path, content, delimiter, first, count, len(content))
        del content  # The file's bytes take as much memory as the cells do.
        columns = [Texts.joined(pieces.pop(0)) for _ in range(count)]
        others = [(lines[place], row) for place, text in odd.items() for _, row in _rows(text, delimiter)]
        lines = np.delete(lines, list(odd))
        table = table_below(path, start, *_fitted(path, start, columns, lines, others, delimiter == ","), delimiter)
    except (csv.Error, pa.ArrowInvalid) as error:
        raise ReplayBenchError(
            f"{path}: is not a table ({one_line(error)}); a quotation mark may be left open"
        ) from error
    table.delimiter = delimiter
    return table


def _split(
    path: Path, content: Any, delimiter: str, first: int, count: int, block: int
) -> tuple[list[list[Texts]], np.ndarray, dict[int, str]]:
    """From line `first` on: each column in pieces, each row's line, and the rows without `count` cells."""
    offset = max((end.end() for end in islice(re.finditer(b"\n", content), first - 1)), default=0)
    odd: dict[int, str] = {}  # The texts of those rows, by their place among all rows.

    def set_aside(row: Any) -> str:
        odd[row.number - 1] = row.text
        return "skip"

    names = list(map(str, range(count)))
    batches = pyarrow.csv.open_csv(
        pa.BufferReader(pa.py_buffer(content)[offset:] or b"\n"),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=block),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    # `spans` counts the lines that each row takes.
    pieces, spans = [[Texts.of_values(())] for _ in names], array("i", [first])
    for batch in batches:
        cells = pa.concat_arrays(batch.columns)
        spans.extend((pc.count_substring(cells, "\n").to_numpy().reshape(count, -1).sum(axis=0) + 1).tolist())
        cells = pc.utf8_trim_whitespace(cells)
        for index, column in enumerate(pieces):
            column.append(Texts.of(cells.slice(index * len(batch), len(batch))))
        pa.default_memory_pool().release_unused()
    lines = np.insert(spans, [place + 1 - n for n, place in enumerate(odd)], [t.count("\n") + 1 for t in odd.values()])
    if (lines[1:] > 1).any():
        _refuse_open_quotes(path, content, delimiter, offset)
    return pieces, lines.cumsum(dtype=lines.dtype, out=lines)[:-1], odd


def _fitted(
    path: Path, start: Start, columns: list[Texts], lines: np.ndarray, others: list[Row], has_commas: bool
) -> tuple[list[Texts], np.ndarray]:
    """Merges the `others`, rows that Arrow set aside for their length, back into the columns and lines.

    A row may be longer or shorter than the header only by empty cells at its end.
    """
    count, room = len(columns), start.room
    overfull = [(lines[row], count) for extra in columns[room:] for row in np.flatnonzero(~extra.among([""]))[:1]]
    misfits = [(line, len(row)) for line, row in others if len(row) < start.width or any(row[room:])]
    if overfull or misfits:
        line, found = min(overfull + misfits)
        needs_quotes = "; commas in numbers or texts need quotes" if found > room and has_commas else ""
        raise ReplayBenchError(f"{path}: line {line} has {found} cells, but line {start.line} has {room}{needs_quotes}")
    if not others:
        return columns[:room], lines
    lines = np.append(lines, [line for line, _ in others])
    order = lines.argsort()
    added = (Texts.of_values(row[index] if index < len(row) else "" for _, row in others) for index in range(room))
    return [Texts.joined(pair)[order] for pair in zip(columns, added, strict=False)], lines[order]


def _refuse_too_wide(path: Path, content: Any) -> None:
    """Each column costs time and memory however few rows there are, so their number is limited."""
    for line in re.finditer(b"(?m)^.{%d,}" % MAX_COLUMNS, content):
        outside_quotes = re.sub(b'"[^"]*"', b"", line[0])
        marks = max(outside_quotes.count(mark.encode()) for mark in _DELIMITERS)
        if (marks or len(outside_quotes.split(maxsplit=MAX_COLUMNS))) >= MAX_COLUMNS:
            number = bytes(content[: line.start()]).count(b"\n") + 1
            raise ReplayBenchError(
                f"{path}: line {number} has more than the limit of {MAX_COLUMNS:,} cells; "
                "give each sample a line, or save wide data as npz"
            )


def _quoted_cells(content: Any, delimiter: str, offset: int = 0) -> Iterator[re.Match[bytes]]:
    """Cells that start with a quotation mark. The groups are the text, and the closing mark if it ends the cell."""
    pattern = f'(?<![^{delimiter}\n])"((?:[^"]++|"")*+)("[ \t]*(?=[{delimiter}\n]))?'
    return re.compile(pattern.encode()).finditer(content, offset)


def _is_tsv_without_quoting(content: Any) -> bool:
    """Whether quotation marks are plain text here: some are left open, and yet every line is a whole row."""
    counts = [line.count("\t") for line in _head(content).split("\n")[:SAMPLED_ROWS] if line.strip()]
    if not counts or not (tabs := mode(counts)) or not re.search(b'(?:^|[\t\n])"', content):
        return False
    if all(match[2] and b"\n" not in match[1] for match in _quoted_cells(content, "\t")):
        return False
    widths = np.array([line[0].count(b"\t") for line in re.finditer(b".+", content) if line[0].strip()])
    return bool((widths[(widths == tabs).argmax() :] == tabs).all())  # Titles may come first.


def _refuse_open_quotes(path: Path, content: Any, delimiter: str, offset: int) -> None:
    """Refuses a stray quotation mark at the start of a cell, which would swallow the rows up to the next one."""
    for match in _quoted_cells(content, delimiter, offset):
        if not match[2] and b"\n" in match[1]:
            line = bytes(content[: match.start()]).count(b"\n") + 1
            raise ReplayBenchError(f"{path}: line {line}: a quotation mark is left open; quote the cell, and double it")


def _replaced(content: Any, pattern: str, replacement: str) -> Any:
    text = pa.array([bytes(content)], pa.large_binary())
    return memoryview(pc.replace_substring_regex(text, pattern, replacement)[0].as_buffer())


def _head(content: Any) -> str:
    head = bytes(content[:_SAMPLED_BYTES]).decode(errors="ignore")
    return head[: head.rfind("\n") + 1] or head


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    """The rows that are not blank. Titles differ in length from other rows, so Arrow cannot read them."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        if any(cells) and not re.fullmatch("sep=.?", cells[0]):
            yield line, cells
        line = reader.line_num + 1


def _find_delimiter(head: str, wanted: set[str]) -> str:
    fits = {delimiter: _fit(head, delimiter, wanted) for delimiter in _DELIMITERS}
    best = max(fits, key=fits.__getitem__)
    is_aligned = best == "\t" and re.match(r" *[\d.]+  +[\d.]+ .*\t", head)  # Spaces and tabs mixed.
    if fits[best][0] and not is_aligned:
        return best
    splits, _, count = _fit("\n".join(" ".join(line.split()) for line in head.split("\n")), " ", wanted)
    return " " if splits and count > 0.75 * fits[best][2] else best


def _fit(head: str, delimiter: str, wanted: set[str]) -> tuple[bool, bool, int]:
    """Whether most rows have several cells, whether one looks like the header, and how many are equally long."""
    try:
        rows = [cells for _, cells in islice(_rows(head, delimiter), SAMPLED_ROWS)]
    except csv.Error:
        rows = []
    if not rows:
        return False, False, 0
    width, count = Counter(map(len, rows)).most_common(1)[0]
    return width > 1, any(mentions(cells, wanted) for cells in rows if len(cells) > 1), count
