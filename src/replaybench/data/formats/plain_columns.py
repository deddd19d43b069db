"""Turning Arrow's typed cells, and lists of numbers such as embeddings, into plain columns of numbers or text."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from replaybench.data.formats.table import MISSING, Column, Table, Texts, is_missing
from replaybench.errors import ReplayBenchError

_NUMBER = re.compile(r"[-+]?[\d.]+(?:[eE][-+]?\d+)?|nan|NaN|None|null")
_LIST_OF_NUMBERS = rf"^\[(?:[][,'\s]|{_NUMBER.pattern})*\]$"


def _as_vectors(column: Any) -> np.ndarray | None:
    """An Arrow column of equally long lists of numbers as (N, D), with NaN where a list is missing. Else None."""
    values = column.flatten().to_numpy(zero_copy_only=False)
    lengths = column.value_lengths().fill_null(-1).to_numpy()
    # An empty list of whole numbers may mean that no tag applies, but an empty list of floats is a missing embedding.
    is_present = lengths > 0 if values.dtype.kind == "f" else lengths >= 0
    if values.dtype.kind not in "biuf" or not len(values) or np.ptp(lengths[is_present]):
        return None
    if is_present.all():
        return values.reshape(len(column), -1)
    vectors = np.full((len(column), lengths.max()), np.nan)
    vectors[is_present] = values.reshape(-1, lengths.max())
    return vectors


def _as_written_numbers(column: Any) -> Any:
    """Lists of strings as lists of floats, if they spell decimals. Whole numbers stay text, since they may be tags."""
    with suppress(pa.ArrowInvalid):
        if pc.any(pc.match_substring(column.flatten(), ".")).as_py():
            return column.cast(pa.list_(pa.float64()))
    return column


def _vector_columns(name: str, vectors: np.ndarray) -> Iterator[tuple[str, Column]]:
    for place, column in enumerate(vectors.T):
        yield f"{name}[{place}]" if vectors.shape[1] > 1 else name, column


def with_written_vectors(table: Table) -> Table:
    """Expands cells such as `[0.1, 0.2]` or `[0.1 0.2]`, which is how pandas writes lists and arrays in a CSV."""
    named: list[tuple[str, Column]] = []
    for name, column in zip(table.names, table.columns, strict=True):
        vectors = _written_vectors(column) if _holds_lists_of_numbers(column) else None
        named += [(name, column)] if vectors is None else _vector_columns(name, vectors)
    table.columns.clear()  # Otherwise the old table would keep the replaced cells in memory.
    return replace(table, names=[name for name, _ in named], columns=[column for _, column in named])


def refuse_lists_of_numbers(table: Table, index: int) -> None:
    """Lists that could not become columns would otherwise pass for text, and be left out."""
    if not _holds_lists_of_numbers(column := table.columns[index]):
        return
    lengths = np.where(is_missing(column), -1, [len(_NUMBER.findall(str(cell))) for cell in column])
    usual = np.bincount(lengths[lengths >= 0]).argmax()
    odd = np.flatnonzero((lengths >= 0) & (lengths != usual))
    row, fault = 0, "holds lists that are no plain vectors of numbers with a decimal point; give each number a column"
    if len(odd):
        row, fault = odd[0], f"has {lengths[odd[0]]:,} numbers, but most have {usual:,}; mend it"
    raise ReplayBenchError(
        f"{table.cell(row, index)}: {fault}, or leave the column out with --set drop_columns={table.names[index]!r}"
    )


def _holds_lists_of_numbers(column: Column) -> bool:
    if not isinstance(column, Texts) or not pc.any(pc.starts_with(column.values[:1000], "[")).as_py():
        return False
    present = column.values.filter(pc.invert(pc.is_in(column.values, pa.array(MISSING))))
    return bool(pc.all(pc.match_substring_regex(present, _LIST_OF_NUMBERS)).as_py())


def _written_vectors(column: Any) -> np.ndarray | None:
    cells = pa.concat_arrays(getattr(column.values, "chunks", [column.values]))
    inner = pc.utf8_trim(pc.replace_substring(cells, ",", " "), "[] \n")
    lists = pc.utf8_split_whitespace(pc.if_else(pc.is_in(inner, pa.array(MISSING)), None, inner))
    vectors = _as_vectors(_as_written_numbers(lists))
    return None if vectors is None else column.each(vectors)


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
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if is_list and types.is_string(kind.value_type):
        column = _as_written_numbers(column)
    if is_list and (vectors := _as_vectors(column)) is not None:
        yield from _vector_columns(name, vectors)
        return
    values = column.to_numpy(zero_copy_only=False) if not types.is_nested(kind) else None
    yield name, values if values is not None and values.dtype.kind in "biuf" else Texts.of_values(column.to_pylist())
