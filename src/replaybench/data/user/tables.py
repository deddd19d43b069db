"""Tables of features, texts or image paths, with a label for each row."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from replaybench.data.dataset import TRAIN, ReadOptions, allow_only
from replaybench.data.formats.delimited import read_delimited
from replaybench.data.formats.header import width_without_header
from replaybench.data.formats.images import decode_files
from replaybench.data.formats.json_records import read_json
from replaybench.data.formats.numbers import as_numbers, compacted, find_decimal
from replaybench.data.formats.opening import open_data
from replaybench.data.formats.plain_columns import with_written_vectors
from replaybench.data.formats.table import Table, Texts, is_missing, joined
from replaybench.data.formats.workbooks import read_workbook
from replaybench.data.intake import Intake, TableForm
from replaybench.data.parts import PartFiles
from replaybench.data.reading import Reading
from replaybench.data.texts import text_blocks
from replaybench.data.user import columns as role
from replaybench.data.user.columns import LABEL_NAMES, Roles
from replaybench.data.user.input_columns import find_identifiers, settle_inputs
from replaybench.data.user.labels import annotated, as_texts, order_tasks
from replaybench.data.user.listed import image_files
from replaybench.data.user.table_values import add_features, read_classes, read_targets, unlabelled
from replaybench.errors import ReplayBenchError

_NOTES = {
    role.IDENTIFIER: "seem to identify or count rows, so they are not features",
    role.OTHER_LABEL: "are other labels, so they are not used",
    role.EMPTY: "are empty or constant, so they are not used",
    role.WORDS: "hold names, dates or other text, so they are not features",
    role.UNUSED: "are not used",
    role.ONE_HOT: "are categories, with one 0/1 feature for each value",
}


def read_text_tables(origin: Path, files: PartFiles, options: ReadOptions) -> Reading:
    tables = [read_table_file(path, _header_names(options), options) for path in files]
    return read_tables(origin, tables, files, options)[0]


def read_table_file(path: Path, names: list[str], options: ReadOptions, delimiter: str | None = None) -> Table:
    """`names` mark a row as the header."""
    if path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
        return read_json(path, options.encoding)
    if path.suffix.lower() == ".xlsx":
        return read_workbook(path, names, options.header, options.worksheet)
    with open_data(path, "a table") as stream:
        if stream.read(4) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise ReplayBenchError(f"{path}: is a workbook or an archive, not text; save it as CSV or xlsx")
    return read_delimited(path, names, options.header, options.encoding, delimiter)


def _header_names(options: ReadOptions) -> list[str]:
    """The names that mark a row as the header."""
    label = options.label_column
    names = [*LABEL_NAMES] if label in (None, "first", "last") else [label, *label.split(",")]
    names += ["tags"] if options.wants_tags else []
    return [*names, *(options.text_column or ()), *(options.feature_columns or ()), *(options.drop_columns or ())]


def read_tables(
    origin: Path, tables: list[Table], files: PartFiles, options: ReadOptions, holds_images: bool = False
) -> tuple[Reading, Table, list[int]]:
    """The reading, the rows that it is made of, and their label columns. Images that the files hold are left to add."""
    if options.wants_plain_text:
        raise ReplayBenchError(f"{origin}: is a table of labelled samples, which target={options.target} cannot use")
    if len(tables[0].names) + holds_images < 2:
        raise ReplayBenchError(f"{tables[0].paths[0]}: has no columns separated by commas, semicolons, tabs or spaces")
    tables = list(map(with_written_vectors, tables))
    pa.default_memory_pool().release_unused()
    roles = Roles(tables[0], options, holds_images)
    labels = roles.columns("label")
    table = _one_table(tables, files, labels)
    settle_inputs(roles, table)
    for each in tables:
        each.columns.clear()  # Otherwise these tables would keep each column's text after it has become numbers.
    features, texts = roles.columns(role.FEATURE, role.ONE_HOT), roles.columns("text")
    has_images = holds_images or roles.columns("image")
    _check_options(origin, table, options, "texts" if texts else "images" if has_images else "features")
    _mend_overflow(table, roles)

    table = _without(table, unlabelled(table, labels, options), "no label")
    if texts:
        empty = [c.among([""]) if isinstance(c := table.columns[i], Texts) else np.isnan(c) for i in texts]
        table = _without(table, np.all(empty, axis=0), "no text")
    if options.missing == "drop":
        table = _without(table, np.any([is_missing(table.columns[i]) for i in features], axis=0), "a missing cell")
    numeric = sorted(roles.columns(role.FEATURE) + (labels if _labels_have_decimals(options) else []))
    decimal = options.decimal or find_decimal(table, numeric)
    identifiers = find_identifiers(roles, table)  # This comes first, because float32 features drop digits of long ids.
    for index in roles.columns(role.FEATURE):
        table.columns[index] = compacted(table, index, decimal)
        pa.default_memory_pool().release_unused()

    reading = _labelled(origin, table, files, roles, decimal)
    reading.identifiers = identifiers
    form = TableForm(
        decimal=decimal,
        delimiter=table.delimiter,
        encoding=options.encoding,
        worksheet=options.worksheet,
        width_without_header=width_without_header(table),
        fills_gaps=options.missing != "drop",
    )
    reading.intake = Intake(fields=tuple(table.names[index] for index in roles.columns("text", "image")), table=form)
    if features:
        add_features(reading, table, roles, decimal)
    elif texts:
        reading.blocks = text_blocks(joined_texts(table, texts), origin, reading.notes)
    elif not holds_images:
        reading.linked = _linked_images(table, roles.columns("image")[0], reading.part)
        reading.blocks = decode_files(reading.linked, options.image_size, reading.notes)
    return reading, table, labels


def joined_texts(table: Table, columns: list[int]) -> list[str]:
    rows = zip(*(as_texts(table.columns[index], table.paths[0]) for index in columns), strict=True)
    return ["\n".join(filter(None, row)) for row in rows]


def _labels_have_decimals(options: ReadOptions) -> bool:
    return options.classless_target is not None and not options.wants_tags


def _check_options(origin: Path, table: Table, options: ReadOptions, kind: str) -> None:
    usable = {
        "features": ["missing", "categories", "feature_columns"],
        "texts": ["text_column"],
        "images": ["image_size"],
    }[kind]
    if table.paths[0].suffix.lower() == ".xlsx":
        usable += ["header", "worksheet"]
    elif table.paths[0].suffix.lower() != ".parquet":
        usable += ["header", "encoding"] if table.delimiter else ["encoding"]
    if (kind == "features" or _labels_have_decimals(options)) and any(isinstance(c, Texts) for c in table.columns):
        usable.append("decimal")
    allow_only(
        options, f"{origin}, a table of {kind}", "label_column", "task_column", "drop_columns", "target", *usable
    )


def _mend_overflow(table: Table, roles: Roles) -> None:
    """Rejoins a last text column that unquoted commas have split.

    Other extra cells mean shifted values, and are refused.
    """
    if table.overflow is None:
        return
    last = len(table.names) - 1
    if roles.given[last] == "text":
        texts = zip(as_texts(table.columns[last], table.paths[0]), table.overflow, strict=True)
        table.columns[last] = Texts.of_values(text + rest for text, rest in texts)
        table.notes.append(f"cells to the right of {table.names[last]!r} are taken as the rest of its text")
    elif roles.given[last] != role.DROPPED:
        row = int(np.argmin(table.overflow.among([""])))
        raise ReplayBenchError(
            f"{table.where(row)} has a cell to the right of the last column, {table.names[last]!r}; "
            "quote numbers and texts that hold commas, or give that cell's column a name"
        )


def _one_table(tables: list[Table], files: PartFiles, labels: list[int]) -> Table:
    """All the files that have labels, with their columns in the first one's order."""
    first, kept = tables[0], []
    notes = [note for table in tables for note in table.notes]
    for table in tables:
        path, places = table.paths[0], [table.names.index(n) for i in labels if (n := first.names[i]) in table.names]
        hidden = len(labels) == 1 and places and (as_numbers(table.columns[places[0]], "point") == -1).all()
        lacking = not places and set(table.names) <= set(first.names)
        if files[path] not in (None, TRAIN) and (
            lacking or (hidden and -1 not in as_numbers(first.columns[labels[0]], "point"))
        ):
            notes.append(f"{path.name} has no labels, so it is not used")
            continue
        if table.names != first.names:
            if sorted(table.names) != sorted(first.names) or len(set(first.names)) < len(first.names):
                differing = ", ".join(map(repr, sorted(set(table.names) ^ set(first.names))[:3]))
                advice = (
                    "; if neither has a header, use --set header=false" if any("header" in n for n in notes) else ""
                )
                raise ReplayBenchError(f"{path}: its columns differ from {first.paths[0].name}'s: {differing}{advice}")
            table = replace(table, columns=[table.columns[table.names.index(name)] for name in first.names])
        kept.append(table)
    return replace(
        first,
        paths=[table.paths[0] for table in kept],
        columns=[joined(columns) for columns in zip(*(table.columns for table in kept), strict=True)],
        overflow=_joined_overflow(kept),
        lines=np.concatenate([table.lines for table in kept]),
        files=np.repeat(
            np.arange(len(kept), dtype=np.min_scalar_type(len(kept))), [len(table.lines) for table in kept]
        ),
        delimiter=";" if any(table.delimiter == ";" for table in kept) else first.delimiter,
        notes=notes,
    )


def _joined_overflow(tables: list[Table]) -> Texts | None:
    if all(table.overflow is None for table in tables):
        return None
    return Texts.joined([table.overflow or Texts.of_values([""] * len(table.lines)) for table in tables])


def _without(table: Table, rows: np.ndarray, what: str) -> Table:
    if rows.all():
        raise ReplayBenchError(f"{table.paths[0]}: every row has {what}")
    if not rows.any():
        return table
    first = table.where(int(rows.argmax())).removeprefix(str(table.paths[table.files[rows.argmax()]].parent))[1:]
    table.notes.append(f"rows with {what} are left out: {rows.sum():,}, the first at {first}")
    return table.take(~rows)


def _labelled(origin: Path, table: Table, files: PartFiles, roles: Roles, decimal: str) -> Reading:
    labels, options = roles.columns("label"), roles.options
    columns = {"label": ["all"] * len(table.lines) if options.classless_target else read_classes(table, labels)}
    for index in roles.columns("task", "split", "level"):
        columns[roles.given[index]] = as_texts(table.columns[index], origin)
    parts = [files[path] for path in table.paths]
    reading = annotated(origin, columns, table.where, None if None in parts else np.array(parts, np.int8)[table.files])
    if options.task_column or options.classless_target:
        order_tasks(reading)
    if options.classless_target:
        reading.targets, reading.target_names = read_targets(table, labels, options, decimal)
    reading.columns = roles.described()
    reading.notes += table.notes
    named = [name for name in ("label", "level", "split", "task", "text") if roles.columns(name)]
    reading.notes.append(", ".join(f"{name} from {roles.listed(roles.columns(name))}" for name in named))
    for name, why in _NOTES.items():
        if found := roles.columns(name):
            usable = name in (role.IDENTIFIER, role.WORDS) and roles.columns(role.FEATURE, role.ONE_HOT)
            advice = "; --set feature_columns=NAME uses one" if usable else ""
            reading.notes.append(f"these columns {why}: {roles.listed(found)}{advice}")
    return reading


def _linked_images(table: Table, column: int, part: np.ndarray) -> list[Path]:
    def in_file(number: int) -> list[Path]:
        rows = np.flatnonzero(table.files == number)
        cells = as_texts(table.columns[column][rows], table.paths[number])
        return image_files(table.paths[number], cells, part[rows], lambda row: table.cell(rows[row], column))

    return [file for number in np.unique(table.files) for file in in_file(number)]
