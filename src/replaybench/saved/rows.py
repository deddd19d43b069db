"""New rows for a model that was trained on a table: from a file, a data frame, dicts or an array, to its features."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from replaybench.data.dataset import ReadOptions
from replaybench.data.formats.header import unnamed_column, width_without_header
from replaybench.data.formats.json_records import arrow_column, flat_cells
from replaybench.data.formats.numbers import as_numbers, find_decimal, read_numbers
from replaybench.data.formats.opening import read_as_utf8
from replaybench.data.formats.plain_columns import from_arrow, with_written_vectors
from replaybench.data.formats.table import Column, Table, Texts, is_missing, plain_name
from replaybench.data.intake import FeatureColumn, TableForm
from replaybench.data.user.data_files import DATA_SUFFIXES
from replaybench.data.user.parquet import read_whole_parquet
from replaybench.data.user.table_values import with_one_hot
from replaybench.data.user.tables import read_table_file
from replaybench.errors import ReplayBenchError, shown

_GIVEN = Path("X")  # What messages call rows that are not in a file.
_GAP, _UNKNOWN = -1, -2  # The codes of cells that are in no category.
_LONGEST_LINE = 1 << 20

log = logging.getLogger("replaybench")


def is_table_file(X: Any) -> bool:
    return isinstance(X, str | os.PathLike) and os.fspath(X).lower().endswith(DATA_SUFFIXES)


def named_columns(X: Any) -> list[tuple[Any, Any]] | None:
    """The columns of a data frame, a parquet file or a list of dicts. None if X is none of these."""
    if is_table_file(X) and os.fspath(X).lower().endswith(".parquet"):
        X = read_whole_parquet(Path(X).expanduser())
    if hasattr(X, "iloc"):  # pandas, which need not be installed.
        return list(X.items()) if X.ndim == 2 else None
    if hasattr(X, "__arrow_c_stream__") and hasattr(X, "columns"):
        return list(zip((table := pa.table(X)).column_names, table.columns, strict=True))
    if isinstance(X, list | tuple):  # A data frame's row has its column names too.
        X = [row.to_dict() if hasattr(row, "iloc") and row.ndim == 1 else row for row in X]
    if not (isinstance(X, list) and any(isinstance(row, Mapping) for row in X)):
        return None
    for number, row in enumerate(X):
        if not isinstance(row, Mapping):
            raise ReplayBenchError(f"X[{number}] is {shown(row)}, but other samples are dicts; make them alike")
    return [(key, [row.get(key) for row in X]) for key in dict.fromkeys(key for row in X for key in row)]


def table_of(X: Any, wanted: Sequence[FeatureColumn], form: TableForm) -> tuple[Table, list[int]]:
    """The rows, and where each of the wanted columns is among theirs."""
    if (columns := named_columns(X)) is not None:
        table = _from_columns(columns, Path(X) if is_table_file(X) else _GIVEN, form)
    elif is_table_file(X):
        table = _from_file(Path(X).expanduser(), wanted, form)
    else:
        table = _from_array(X)
    table = with_written_vectors(table)
    if (width := width_without_header(table)) is not None and (form.width_without_header or not is_table_file(X)):
        return _by_position(table, width, wanted, form)
    return table, _places(table, wanted)


def _from_file(path: Path, wanted: Sequence[FeatureColumn], form: TableForm) -> Table:
    names, has_header = [column.name.partition("[")[0] for column in wanted], form.width_without_header is None
    delimiter = None if has_header else form.delimiter
    first_line = "" if path.suffix.lower() == ".xlsx" else _first_line(path, form)
    if has_header and len(names) == 1 and plain_name(first_line.strip('"')) == plain_name(names[0]):
        delimiter = "\t"  # There is one column, so commas and spaces belong to its cells.
    options = ReadOptions(header=has_header, encoding=form.encoding, worksheet=form.worksheet)
    table = read_table_file(path, names, options, delimiter)
    ends_blank = not has_header and delimiter and first_line.strip(" ").endswith(delimiter)
    if ends_blank and width_without_header(table) != form.width_without_header:
        raise ReplayBenchError(f"{path}: its last column is empty, so it is unclear how many it has; write NA there")
    if table.overflow is not None:
        row = int(np.argmin(table.overflow.among([""])))
        raise ReplayBenchError(f"{table.where(row)} has more cells than there are columns; quote those with commas")
    return table


def _first_line(path: Path, form: TableForm) -> str:
    return bytes(read_as_utf8(path, form.encoding)[:_LONGEST_LINE]).partition(b"\n")[0].decode(errors="ignore")


def _from_columns(columns: list[tuple[Any, Any]], origin: Path, form: TableForm) -> Table:
    if not columns or not len(columns[0][1]):
        raise ReplayBenchError(f"{origin} holds no samples")
    if form.width_without_header and all(isinstance(name, int | np.integer) for name, _ in columns):
        columns = [(unnamed_column(index), cells) for index, (_, cells) in enumerate(columns)]
    flat = [part for name, cells in columns for part in _as_arrow(str(name), cells)]
    table = from_arrow(origin, pa.table([cells for _, cells in flat], [name for name, _ in flat]), len(columns[0][1]))
    return table if origin != _GIVEN else replace(table, lines=table.lines - 1)


def _as_arrow(name: str, cells: Any) -> list[tuple[str, Any]]:
    """Cells that are dicts give a column for each key, as in a JSON file."""
    if isinstance(cells, pa.ChunkedArray):
        return [(name, cells)]
    if isinstance(dtype := getattr(cells, "dtype", None), np.dtype) and dtype.kind in "biuf":
        return [(name, pa.array(np.asarray(cells)))]
    values = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells]
    if not any(isinstance(value, dict) for value in values):
        return [(name, arrow_column(values))]
    rows = [flat_cells(f"{_GIVEN}: row {row}", {name: value}) for row, value in enumerate(values)]
    keys = dict.fromkeys(key for row in rows for key in row)
    return [(key, arrow_column([row.get(key) for row in rows])) for key in keys]


def _from_array(X: Any) -> Table:
    X = X.detach().cpu().numpy() if hasattr(X, "detach") else X
    cells = X if isinstance(X, np.ndarray) else np.array(X, object)
    if cells.shape == (0,):
        raise ReplayBenchError("X holds no samples")
    if cells.ndim != 2:
        raise ReplayBenchError(
            f"X must be a table: a file's path, a data frame, a list of dicts or a 2-D array, not {shown(X)}; "
            "put a single row in a list"
        )
    return _from_columns([(unnamed_column(index), each) for index, each in enumerate(cells.T)], _GIVEN, TableForm())


def _by_position(table: Table, width: int, wanted: Sequence[FeatureColumn], form: TableForm) -> tuple[Table, list[int]]:
    """Columns without names are either all those of the run's table, or just the model's, in its order."""
    if width not in (len(wanted), form.width_without_header):
        whole = f", or all {form.width_without_header} of the run's table" if form.width_without_header else ""
        raise ReplayBenchError(
            f"{table.paths[0]}: has {width:,} columns without names, but the model takes {len(wanted):,}{whole}"
        )
    present, blank = dict(zip(table.names, table.columns, strict=True)), np.full(len(table.lines), np.nan)
    names = [unnamed_column(index) for index in range(width)]
    table = replace(table, names=names, columns=[present.get(name, blank) for name in names])
    return table, list(range(width)) if width == len(wanted) else _places(table, wanted)


def _places(table: Table, wanted: Sequence[FeatureColumn]) -> list[int]:
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for index, name in enumerate(table.names):
        exact.setdefault(name, []).append(index)
        loose.setdefault(plain_name(name), []).append(index)
    taken, places = {column.name: column.occurrence + 1 for column in wanted}, []
    for column in wanted:
        alike = [index for index in loose.get(plain_name(column.name), []) if table.names[index] not in taken]
        found = exact.get(column.name, alike)
        if len(found) <= column.occurrence:
            raise ReplayBenchError(
                f"{table.paths[0]}: has no column {column.name!r}, which the model needs, among {shown(table.names)}"
            )
        if len(found) > taken[column.name]:
            raise ReplayBenchError(f"{table.paths[0]}: has {len(found)} columns called {column.name!r}; leave one out")
        places.append(found[column.occurrence])
    return places


def features_of(X: Any, wanted: Sequence[FeatureColumn], form: TableForm) -> np.ndarray:
    """Float32, and NaN where a number is missing."""
    table, places = table_of(X, wanted, form)
    numeric = [place for place, column in zip(places, wanted, strict=True) if column.categories is None]
    # A file with another delimiter was written by another program, which may write its numbers otherwise too.
    decimal = find_decimal(table, numeric, form.decimal if table.delimiter in (None, form.delimiter) else None)
    cells = np.zeros((len(table.lines), len(wanted)), np.float32)
    for number, (place, column) in enumerate(zip(places, wanted, strict=True)):
        if not form.fills_gaps and len(gaps := np.flatnonzero(is_missing(table.columns[place]))):
            raise ReplayBenchError(
                f"{table.cell(gaps[0], place)}: is missing, and this model's run filled no gaps; give a value"
            )
        if column.categories is not None:
            cells[:, number] = _codes(table, place, column.categories)
        elif not column.is_blank:
            cells[:, number] = read_numbers(table, place, decimal)
    known = {
        number: np.array([_GAP if name is None else code for code, name in enumerate(column.categories)])
        for number, column in enumerate(wanted)
        if column.categories is not None
    }
    return np.concatenate(list(with_one_hot(cells, known)))


def _codes(table: Table, place: int, categories: tuple[str | None, ...]) -> np.ndarray:
    column = table.columns[place]
    codes = np.where(is_missing(column), _GAP, _among(column, categories))
    if len(unknown := np.flatnonzero(codes == _UNKNOWN)):
        log.warning(
            "%s: %r is no category that the model was trained on, so it counts as none of them (%s such cells)",
            table.cell(unknown[0], place),
            table.value(unknown[0], place),
            f"{len(unknown):,}",
        )
    return codes


def _among(column: Column, categories: tuple[str | None, ...]) -> np.ndarray:
    if isinstance(column, Texts):
        codes = {name: code for code, name in enumerate(categories)}
        return column.each([codes.get(cell, _UNKNOWN) for cell in column.values.to_pylist()])
    # Rows that happen to hold only the categories 1 and 2, and not "3+", reach a data frame as numbers.
    by_value = {value: code for code, value in enumerate(as_numbers(Texts.of_values(categories), "point").tolist())}
    return np.array([by_value.get(value, _UNKNOWN) for value in column.tolist()])
