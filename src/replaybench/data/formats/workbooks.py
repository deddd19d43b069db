"""Tables in xlsx workbooks."""

import zipfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from replaybench.data.formats.header import SAMPLED_ROWS, Row, find_start, table_below
from replaybench.data.formats.numbers import looks_numeric
from replaybench.data.formats.opening import open_data
from replaybench.data.formats.table import Table, Texts, as_text, plain_name
from replaybench.data.limits import MAX_TABLE_BYTES, check_bytes
from replaybench.errors import ReplayBenchError, unknown_name


def read_workbook(path: Path, header_names: Sequence[str], header: bool | None, worksheet: str | None) -> Table:
    """The named sheet, or else the only visible one that holds a table of samples."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    wanted = set(map(plain_name, header_names))
    with open_data(path, "an xlsx workbook") as stream:
        check_bytes(path, sum(member.file_size for member in zipfile.ZipFile(stream).infolist()), MAX_TABLE_BYTES)
        stream.seek(0)
        book = CalamineWorkbook.from_filelike(stream)
        if worksheet is not None and worksheet not in book.sheet_names:
            raise unknown_name(f"worksheet of {path.name}", worksheet, book.sheet_names)
        visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = [sheet for sheet in map(book.get_sheet_by_name, [worksheet] if worksheet else visible) if sheet.start]
        if not sheets:
            raise ReplayBenchError(f"{path}: has no rows")
        sheet = sheets[0] if len(sheets) == 1 else _sheet_of_samples(path, sheets, wanted)
        rows = _rows(sheet)
    start = find_start(path, list(islice((row for row in rows if any(row[1])), SAMPLED_ROWS)), wanted, header)
    if len(sheets) > 1:
        start.notes.append(f"{path.name}: the sheet {sheet.name!r} is read; --set worksheet=NAME chooses another")
    rows = [row for row in rows if row[0] >= start.line]
    columns = [Texts.of_values(cells) for cells in zip(*(cells for _, cells in rows), strict=True)]
    table = table_below(path, start, columns, np.array([line for line, _ in rows]))
    table.unit = "row"
    return table


def _rows(sheet: Any, count: int | None = None) -> list[Row]:
    grid = (list(map(_as_written, row)) for row in sheet.to_python(nrows=count))
    return list(enumerate(grid, sheet.start[0] + 1))


def _sheet_of_samples(path: Path, sheets: list[Any], wanted: set[str]) -> Any:
    heads = [[cells for _, cells in _rows(sheet, SAMPLED_ROWS) if sum(map(bool, cells)) > 1] for sheet in sheets]
    labelled = [sheet for sheet, head in zip(sheets, heads, strict=True) if _has_column(head, wanted)]
    found = labelled or [sheet for sheet, head in zip(sheets, heads, strict=True) if len(head) > 3]
    if len(found) != 1:
        names = ", ".join(repr(sheet.name) for sheet in (found or sheets)[:8])
        raise ReplayBenchError(
            f"{path}: it is unclear which of the sheets {names} holds the samples; choose with --set worksheet=NAME"
        )
    return found[0]


def _has_column(rows: list[list[str]], wanted: set[str]) -> bool:
    """Whether a wanted name heads a column of values, and is not just listed in a sheet that explains the columns."""
    for index, cells in enumerate(rows):
        for place in (place for place, cell in enumerate(cells) if plain_name(cell) in wanted):
            below = [other[place] for other in rows[index + 1 :] if other[place]]
            if len(set(below)) < len(below) or any(map(looks_numeric, below)):
                return True
    return False


def _as_written(value: object) -> str:
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value)
