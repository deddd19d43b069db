"""Parquet files as Hugging Face writes them: encoded images or features, with labels."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaybench.data.dataset import ReadOptions
from replaybench.data.formats.images import Picture, decode
from replaybench.data.formats.opening import blaming, open_data
from replaybench.data.formats.table import Column, Table
from replaybench.data.limits import MAX_ARRAY_BYTES, check_bytes
from replaybench.data.options import allow_only
from replaybench.data.own.columns import find_roles
from replaybench.data.own.labels import as_texts, name_classes
from replaybench.data.own.tables import PartFiles, aligned, labelled, note_unused, read_tables
from replaybench.data.reading import Reading
from replaybench.errors import ReplayBenchError

_EXPECTED = "a parquet file"


def read_parquet(origin: Path, files: PartFiles, options: ReadOptions) -> Reading:
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError:
        raise ReplayBenchError(f"{origin}: parquet needs pyarrow; pip install 'replaybench[parquet]'") from None
    schemas = [_checked_schema(path) for path in files]
    images = [field.name for field in schemas[0] if _holds_images(field.type)]
    if len(images) > 1:
        raise ReplayBenchError(f"{origin}: the columns {' and '.join(map(repr, images))} each hold images; keep one")
    tables = aligned([_read_table(path, images) for path in files])
    roles = find_roles(tables[0], options.label_column, [] if images else None)
    if images:
        allow_only(options, f"{origin}, parquet images", "label_column", "image_size")
        reading = labelled(origin, tables, files, roles)
        note_unused(reading, tables[0], [i for i in range(len(tables[0].names)) if i not in roles.values()])
        reading.blocks = decode(lambda: _pictures(files, images[0]), len(reading.y), options.image_size, reading.notes)
    else:
        reading = read_tables(origin, tables, files, options)
    label = tables[0].names[roles["label"]]
    stated = {
        names for path, schema in zip(files, schemas, strict=True) if (names := _class_names(path, schema, label))
    }
    if len(stated) > 1:
        raise ReplayBenchError(f"{origin}: its files give different class names to the labels in {label!r}")
    if stated:
        name_classes(reading, stated.pop())
    return reading


def _checked_schema(path: Path) -> Any:
    from pyarrow.parquet import ParquetFile

    with open_data(path, _EXPECTED) as stream:
        file = ParquetFile(stream)
        if not file.metadata.num_rows:
            raise ReplayBenchError(f"{path}: has no rows")
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        # Runs of equal values take no room in the file, and eight bytes each in memory.
        values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        check_bytes(path, max(8 * values, *(group.total_byte_size for group in groups)), MAX_ARRAY_BYTES)
        return file.schema_arrow


def _holds_images(kind: Any) -> bool:
    from pyarrow import types

    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(types.is_binary(kind) or types.is_large_binary(kind))


def _read_table(path: Path, images: list[str]) -> Table:
    from pyarrow.parquet import ParquetFile

    with open_data(path, _EXPECTED) as stream:
        file = ParquetFile(stream)
        table = Table(path, [], [], range(1, file.metadata.num_rows + 1))
        content = file.read([name for name in file.schema_arrow.names if name not in images], use_threads=False)
        for name, column in zip(content.column_names, content.columns, strict=True):
            for part_name, values in _plain_columns(path, name, column.combine_chunks()):
                table.names.append("index" if part_name.startswith("__index_level_") else part_name)
                table.columns.append(values)
        return table


def _plain_columns(path: Path, name: str, column: Any) -> Iterator[tuple[str, Column]]:
    """Numbers as arrays, a column of equally long vectors as one column per position, and the rest as text."""
    from pyarrow import types

    kind = column.type
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        lengths = set(column.value_lengths().to_pylist())
        values = column.flatten().to_numpy(zero_copy_only=False)
        if len(lengths) == 1 and values.dtype.kind in "biuf" and (length := lengths.pop()):
            vectors = values.reshape(-1, length)
            yield from ((f"{name}[{i}]" if length > 1 else name, vectors[:, i]) for i in range(length))
            return
    values = column.to_numpy(zero_copy_only=False) if not types.is_nested(kind) else None
    if values is not None and values.dtype.kind in "biuf":
        yield name, values
    else:
        yield name, as_texts(np.fromiter(column.to_pylist(), object), path)


def _pictures(files: PartFiles, column: str) -> Iterator[Picture]:
    from pyarrow.parquet import ParquetFile

    for path in files:
        with open_data(path, _EXPECTED) as stream:
            batches = ParquetFile(stream).iter_batches(256, columns=[column], use_threads=False)
            for row, cell in enumerate((cell for batch in batches for cell in batch.column(0).to_pylist()), 1):
                content = cell["bytes"] if isinstance(cell, dict) else cell
                if content is None:
                    raise ReplayBenchError(f"{path}: row {row}: the image is missing, or stored outside the file")
                yield f"{path}: row {row}", content


def _class_names(path: Path, schema: Any, label: str) -> tuple[str, ...]:
    with blaming(path, "parquet with Hugging Face's metadata"):
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        return tuple(map(str, described.get("info", {}).get("features", {}).get(label, {}).get("names", ())))
