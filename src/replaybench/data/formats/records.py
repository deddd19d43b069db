"""Tables that Arrow has read, whose cells have types."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pyarrow import types

from replaybench.data.formats.table import Column, Table, Texts
from replaybench.data.formats.vectors import as_vectors, as_written_numbers, vector_columns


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
        column = as_written_numbers(column)
    if is_list and (vectors := as_vectors(column)) is not None:
        yield from vector_columns(name, vectors)
        return
    values = column.to_numpy(zero_copy_only=False) if not types.is_nested(kind) else None
    yield name, values if values is not None and values.dtype.kind in "biuf" else Texts.of_values(column.to_pylist())
