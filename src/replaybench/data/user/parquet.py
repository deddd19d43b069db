"""Parquet files as Hugging Face writes them: encoded images, texts or features, with labels."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyarrow import types
from pyarrow.parquet import ParquetFile

from replaybench.data.dataset import ReadOptions
from replaybench.data.formats.images import Decoding, Picture
from replaybench.data.formats.opening import blaming, open_data
from replaybench.data.formats.plain_columns import from_arrow
from replaybench.data.formats.table import Table
from replaybench.data.limits import MAX_ARRAY_BYTES, check_bytes
from replaybench.data.parts import PartFiles
from replaybench.data.reading import Reading
from replaybench.data.user.labels import name_classes
from replaybench.data.user.tables import read_tables
from replaybench.errors import ReplayBenchError

_EXPECTED = "a parquet file"


def read_parquet(origin: Path, files: PartFiles, options: ReadOptions) -> Reading:
    schemas = {path: _checked_schema(path) for path in files}
    encoded = [field.name for field in next(iter(schemas.values())) if _holds_images(field.type)]
    images = [] if options.text_column else [name for name in encoded if name not in (options.drop_columns or ())]
    if len(images) > 1:
        listed = " and ".join(map(repr, images))
        raise ReplayBenchError(
            f"{origin}: the columns {listed} each hold images; leave one out with --set drop_columns=NAME"
        )
    dropped = tuple(name for name in options.drop_columns or () if name not in encoded)
    tables = [_read_table(path, encoded) for path in files]
    reading, table, labels = read_tables(
        origin, tables, files, replace(options, drop_columns=dropped or None), bool(images)
    )
    if images:
        reading.columns = ((images[0], "image"), *reading.columns)
        reading.intake = replace(reading.intake, fields=(images[0],))
        reading.blocks = Decoding(
            lambda: _pictures(table, images[0]), len(reading.y), options.image_size, reading.notes
        )
    label = table.names[labels[0]].partition("[")[0]
    stated = {names for path in table.paths if (names := _class_names(path, schemas[path], label))}
    if len(stated) > 1:
        raise ReplayBenchError(f"{origin}: its files give different class names to the labels in {label!r}")
    if stated and not options.classless_target:
        name_classes(reading, stated.pop())
    elif stated:
        known = {str(position): name for position, name in enumerate(stated.pop())}
        reading.target_names = tuple(known.get(name, name) for name in reading.target_names)
    return reading


def read_whole_parquet(path: Path) -> Any:
    """As an Arrow table."""
    _checked_schema(path)
    with open_data(path, _EXPECTED) as stream:
        return ParquetFile(stream).read(use_threads=False)


def _checked_schema(path: Path) -> Any:
    with open_data(path, _EXPECTED) as stream:
        file = ParquetFile(stream)
        if not file.metadata.num_rows:
            raise ReplayBenchError(f"{path}: has no rows")
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        # A run of equal values takes almost no room in the file, but eight bytes for each value in memory.
        values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        check_bytes(path, max(8 * values, *(group.total_byte_size for group in groups)), MAX_ARRAY_BYTES)
        return file.schema_arrow


def _holds_images(kind: Any) -> bool:
    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(types.is_binary(kind) or types.is_large_binary(kind))


def _read_table(path: Path, images: list[str]) -> Table:
    with open_data(path, _EXPECTED) as stream:
        file = ParquetFile(stream)
        records = file.read([name for name in file.schema_arrow.names if name not in images], use_threads=False)
        return from_arrow(path, records, file.metadata.num_rows)


def _pictures(table: Table, column: str) -> Iterator[Picture]:
    for number, path in enumerate(table.paths):
        kept = set(table.lines[table.files == number].tolist())
        with open_data(path, _EXPECTED) as stream:
            batches = ParquetFile(stream).iter_batches(256, columns=[column], use_threads=False)
            for row, cell in enumerate((cell for batch in batches for cell in batch.column(0).to_pylist()), 1):
                if row not in kept:
                    continue
                content = cell["bytes"] if isinstance(cell, dict) else cell
                if content is None:
                    raise ReplayBenchError(f"{path}: row {row}: the image is missing, or stored outside the file")
                yield f"{path}: row {row}", content


def _class_names(path: Path, schema: Any, label: str) -> tuple[str, ...]:
    with blaming(path, "parquet with Hugging Face's metadata"):
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        feature = described.get("info", {}).get("features", {}).get(label, {})
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # Lists of labels.
        return tuple(map(str, feature.get("names", ())))
