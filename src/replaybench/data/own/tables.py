"""Tables of features, or of image paths, with a label for each row."""

from pathlib import Path

import numpy as np

from replaybench.data.dataset import ReadOptions
from replaybench.data.formats.delimited import read_delimited
from replaybench.data.formats.images import decode_files, is_image_name
from replaybench.data.formats.listing import decomposed
from replaybench.data.formats.numbers import find_decimal, holds_no_numbers, read_numbers
from replaybench.data.formats.table import Table
from replaybench.data.options import allow_only
from replaybench.data.own.columns import LABEL_NAMES, find_roles, has_label_name, identifies_rows
from replaybench.data.own.labels import annotated, as_texts
from replaybench.data.parts import part_column
from replaybench.data.reading import Reading, text_block
from replaybench.errors import ReplayBenchError

PartFiles = dict[Path, int | None]  # Each file with the part that its name states; None for a file on its own.


def read_text_tables(origin: Path, files: PartFiles, options: ReadOptions) -> Reading:
    header_names = LABEL_NAMES if options.label_column in (None, "first", "last") else (options.label_column,)
    return read_tables(origin, [read_delimited(path, header_names) for path in files], files, options)


def read_tables(origin: Path, tables: list[Table], files: PartFiles, options: ReadOptions) -> Reading:
    tables = aligned(tables)
    paths = [index for index, cells in enumerate(tables[0].columns) if is_image_name(str(cells[0]))]
    if len(paths) > 1:
        listed = " and ".join(repr(tables[0].names[index]) for index in paths)
        raise ReplayBenchError(f"{tables[0].path}: the columns {listed} each name images; keep one")
    roles = find_roles(tables[0], options.label_column, paths or None)
    reading = labelled(origin, tables, files, roles)
    others = [index for index in range(len(tables[0].names)) if index not in (*roles.values(), *paths)]
    if paths:
        allow_only(options, f"{origin}, a table of image paths", "label_column", "image_size")
        note_unused(reading, tables[0], others)
        reading.linked = [file for table in tables for file in _image_files(table, paths[0])]
        if repeats := len(reading.linked) - len(set(reading.linked)):
            reading.notes.append(f"{repeats:,} rows repeat an image of another row")
        reading.blocks = decode_files(reading.linked, options.image_size, reading.notes)
        return reading
    spare = [index for index in others if not identifies_rows(tables[0], index)]
    if options.text_column or (len(spare) == 1 and holds_no_numbers(tables[0].columns[spare[0]])):
        allow_only(options, f"{origin}, a table of texts", "label_column", "text_column")
        chosen = [tables[0].names.index(name) for name in options.text_column or ()] or spare
        rows = (row for table in tables for row in zip(*(table.columns[i] for i in chosen), strict=True))
        reading.blocks = [text_block(["\n".join(row) for row in rows], reading.notes)]
        return reading
    allow_only(options, f"{origin}, a table of features", "label_column", *(["decimal"] if tables[0].delimiter else []))
    features = _feature_columns(reading, tables, others)
    decimal = options.decimal or find_decimal(tables, features)
    reading.blocks = (read_numbers(table, features, decimal) for table in tables)
    return reading


def _feature_columns(reading: Reading, tables: list[Table], others: list[int]) -> list[int]:
    reasons = {
        "identify or count rows": lambda index: identifies_rows(tables[0], index),
        "are other labels": lambda index: has_label_name(tables[0], index),
        "hold no numbers": lambda index: all(holds_no_numbers(table.columns[index]) for table in tables),
    }
    features = others
    for reason, applies in reasons.items():
        left_out = [index for index in features if applies(index)]
        note_unused(reading, tables[0], left_out, f"{reason}, so they are not features")
        features = [index for index in features if index not in left_out]
    if not features:
        raise ReplayBenchError(f"{reading.origin}: has no column of image paths, and no numbers besides ids")
    return features


def aligned(tables: list[Table]) -> list[Table]:
    """The tables with their columns in the first one's order."""
    names = tables[0].names
    for table in tables:
        if table.names != names:
            if sorted(table.names) != sorted(names) or len(set(names)) < len(names):
                differing = ", ".join(map(repr, sorted(set(table.names) ^ set(names))[:3]))
                raise ReplayBenchError(f"{table.path}: its columns differ from {tables[0].path.name}'s: {differing}")
            table.columns, table.names = [table.columns[table.names.index(name)] for name in names], names
    return tables


def labelled(origin: Path, tables: list[Table], files: PartFiles, roles: dict[str, int]) -> Reading:
    counts = [len(table.lines) for table in tables]
    starts = np.cumsum([0, *counts])

    def where(row: int) -> str:
        index = np.searchsorted(starts, row, side="right") - 1
        return tables[index].where(row - starts[index])

    columns = {
        role: [text for table in tables for text in as_texts(table.columns[index], table.path)]
        for role, index in roles.items()
    }
    parts = [part for part in files.values() if part is not None]
    reading = annotated(origin, columns, where, part_column(parts, counts) if parts else None)
    reading.notes += [note for table in tables for note in table.notes]
    reading.notes.append(", ".join(f"{role} from {tables[0].names[roles[role]]!r}" for role in sorted(roles)))
    return reading


def note_unused(reading: Reading, table: Table, columns: list[int], why: str = "are not used") -> None:
    if columns:
        listed = ", ".join(repr(table.names[index]) for index in columns[:8]) + (", ..." if len(columns) > 8 else "")
        reading.notes.append(f"these columns {why}: {listed}")


def _image_files(table: Table, column: int) -> list[Path]:
    cells = [str(cell).replace("\\", "/") for cell in table.columns[column]]
    folder = table.path.parent
    bases = (folder, folder / "images", folder / table.path.name.partition(".")[0])
    base = next((base for base in bases if _existing(base, cells[0])), folder)
    files = []
    for row, cell in enumerate(cells):
        if not (file := _existing(base, cell)):
            advice = "; to use the table's numbers as features instead, remove this column" if row == 0 else ""
            raise ReplayBenchError(f"{table.cell(row, column)}: there is no image {str(base / cell)!r}{advice}")
        files.append(file)
    return files


def _existing(base: Path, name: str) -> Path | None:
    return next((base / spelling for spelling in (name, decomposed(name)) if (base / spelling).is_file()), None)
