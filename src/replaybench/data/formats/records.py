"""Tables whose cells have types: JSON lines, workbooks, and whatever else Arrow has read."""

import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
from pyarrow import types

from replaybench.data.formats.header import SAMPLED_ROWS, find_start, table_below
from replaybench.data.formats.opening import open_data, read_as_utf8
from replaybench.data.formats.table import Column, Table, Texts, as_text, plain_name
from replaybench.data.limits import MAX_TABLE_BYTES, check_bytes
from replaybench.errors import ReplayBenchError


def read_json_lines(path: Path) -> Table:
    content: Any = read_as_utf8(path)
    if re.search(b"NaN", content):  # No JSON, but Python writes it for a missing number.
        content = re.sub(rb'("(?:[^"\\\n]|\\.)*+")|NaN', lambda found: found[1] or b"null", content)
    filled = [bool(line[1]) for line in re.finditer(rb"[ \t]*(\S)?.*\n", content)]
    lines = np.flatnonzero(filled) + 1

    def parse(strings: Sequence[str] = ()) -> Any:
        # In one block, so that Arrow counts rows from the start.
        whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
        stated = pyarrow.json.ParseOptions(explicit_schema=pa.schema(dict.fromkeys(strings, pa.string())))
        return pyarrow.json.read_json(pa.BufferReader(pa.py_buffer(content)), whole, stated)

    try:
        records = parse()
        if dates := [field.name for field in records.schema if types.is_timestamp(field.type)]:
            records = parse(dates).select(records.column_names)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise ReplayBenchError(f"{path}: {_json_fault(bytes(content), lines, str(error))}") from error
    while any(types.is_struct(field.type) for field in records.schema):
        records = records.flatten()
    if not records.num_columns:
        raise ReplayBenchError(f"{path}: has no rows")
    table = from_arrow(path, records, records.num_rows)
    if len(lines) == records.num_rows:
        table.lines, table.unit = lines, "line"
    return table


def _json_fault(content: bytes, lines: np.ndarray, error: str) -> str:
    """Arrow names no line for bad syntax."""
    constants: list[str] = []
    for number, line in enumerate(content.split(b"\n"), 1):
        try:
            if line.strip() and not isinstance(json.loads(line, parse_constant=constants.append), dict):
                return f"line {number} is not a JSON object; each line needs one"
            if constants:
                return f"line {number}: {constants[0]} is not a finite number; mend it, or write null"
        except (ValueError, RecursionError) as fault:
            return f"line {number} is not a JSON object ({getattr(fault, 'msg', 'too large')}); each line needs one"
    error, _, row = " ".join(error.split()).removeprefix("JSON parse error: ").partition(" in row ")
    place = f"line {lines[int(row)]}: " if row.isdigit() and int(row) < len(lines) else ""
    return f"{place}{error}" + "; give a field one type, and null where it is missing" * ("changed" in error)


def from_arrow(path: Path, records: Any, count: int) -> Table:
    table = Table([path], [], [], np.arange(1, count + 1), np.zeros(count, np.int32), "row")
    for name, column in zip(records.column_names, records.columns, strict=True):
        for part_name, values in _plain_columns(name, column.combine_chunks()):
            table.names.append("index" if part_name.startswith("__index_level_") else part_name)
            table.columns.append(values)
    return table


def _plain_columns(name: str, column: Any) -> Iterator[tuple[str, Column]]:
    """Numbers as arrays, a column of equally long vectors as one column per position, and the rest as text."""
    kind = column.type
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        lengths = column.value_lengths().drop_null().unique().to_pylist()
        values = column.flatten().to_numpy(zero_copy_only=False)
        if len(lengths) == 1 and values.dtype.kind in "biuf" and (length := lengths[0]):
            vectors = values.reshape(-1, length)
            if column.null_count:
                vectors = np.full((len(column), length), np.nan)
                vectors[np.asarray(column.is_valid())] = values.reshape(-1, length)
            yield from ((f"{name}[{i}]" if length > 1 else name, vectors[:, i]) for i in range(length))
            return
    values = column.to_numpy(zero_copy_only=False) if not types.is_nested(kind) else None
    yield name, values if values is not None and values.dtype.kind in "biuf" else Texts.of_values(column.to_pylist())


def read_workbook(path: Path, header_names: Sequence[str], header: bool | None) -> Table:
    """The first visible sheet that holds anything."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    with open_data(path, "an xlsx workbook") as stream:
        check_bytes(path, sum(member.file_size for member in zipfile.ZipFile(stream).infolist()), MAX_TABLE_BYTES)
        stream.seek(0)
        book = CalamineWorkbook.from_filelike(stream)
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheet = next((sheet for sheet in map(book.get_sheet_by_name, names) if sheet.start), None)
        if sheet is None or sheet.start is None:
            raise ReplayBenchError(f"{path}: has no rows")
        top, grid = sheet.start[0] + 1, [list(map(_as_written, row)) for row in sheet.to_python()]
    rows = islice(((line, cells) for line, cells in enumerate(grid, top) if any(cells)), SAMPLED_ROWS)
    start = find_start(path, list(rows), set(map(plain_name, header_names)), header)
    for line, cells in enumerate(grid[start.line - top :], start.line):
        if any(cells[start.width :]):
            raise ReplayBenchError(f"{path}: row {line} has a cell to the right of the table; name its column")
    if len(names) > 1:
        start.notes.append(f"{path.name}: of its {len(names)} sheets, only {sheet.name!r} is read")
    columns = [Texts.of_values(cells) for cells in zip(*grid[start.line - top :], strict=True)][: start.width]
    table = table_below(path, start, columns, np.arange(start.line, top + len(grid)))
    table.unit = "row"
    return table


def _as_written(value: object) -> str:
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value)
