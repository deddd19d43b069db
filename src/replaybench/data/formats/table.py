"""Columns read from a file, with the place of each row for messages."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replaybench.data.formats.listing import composed

MISSING = ("", "?", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL")


class Texts:
    """Cells as they were written. Each distinct one is stored, and later typed, only once."""

    def __init__(self, distinct: Any, codes: np.ndarray) -> None:
        self.distinct = distinct  # An Arrow array of strings, each of which is in use.
        self.codes = codes.astype(np.min_scalar_type(len(distinct)))

    @classmethod
    def of(cls, strings: Any) -> "Texts":
        encoded = strings.dictionary_encode()
        return cls(encoded.dictionary, encoded.indices.to_numpy())

    @classmethod
    def of_values(cls, values: Iterable[object]) -> "Texts":
        return cls.of(pa.array(map(as_text, values), pa.large_string()))

    def __len__(self) -> int:
        return len(self.codes)

    def __iter__(self) -> Iterator[str]:
        return map(self.distinct.to_pylist().__getitem__, self.codes.tolist())

    def __getitem__(self, rows: np.ndarray | slice) -> "Texts":
        used = np.bincount(self.codes[rows], minlength=len(self.distinct)) > 0
        return Texts(self.distinct if used.all() else self.distinct.filter(used), (used.cumsum() - 1)[self.codes[rows]])

    def each(self, of_distinct: Any) -> np.ndarray:
        """For every row, what was found out about the distinct cells."""
        return np.asarray(of_distinct)[self.codes]

    def among(self, cells: Iterable[str]) -> np.ndarray:
        return self.each(pc.is_in(self.distinct, pa.array(cells, pa.large_string())))


Column = Texts | np.ndarray  # An array holds numbers whose type the file states, and NaN where they are missing.


@dataclass
class Table:
    paths: list[Path]
    names: list[str]
    columns: list[Column]
    lines: np.ndarray  # Each row's number in its file.
    files: np.ndarray  # Each row's place in `paths`.
    unit: str = "line"
    delimiter: str | None = None
    notes: list[str] = field(default_factory=list)

    def where(self, row: int) -> str:
        return f"{self.paths[self.files[row]]}: {self.unit} {self.lines[row]}"

    def cell(self, row: int, column: int) -> str:
        return f"{self.where(row)}, column {self.names[column]!r}"

    def value(self, row: int, column: int) -> str:
        return str(*self.columns[column][row : row + 1])

    def take(self, rows: np.ndarray) -> "Table":
        columns = [column[rows] for column in self.columns]
        return replace(self, columns=columns, lines=self.lines[rows], files=self.files[rows])


def joined(columns: Sequence[Column]) -> Column:
    if len(columns) == 1:
        return columns[0]
    if all(isinstance(column, np.ndarray) for column in columns):
        return np.concatenate([np.asarray(column) for column in columns])
    texts = [column if isinstance(column, Texts) else Texts.of_values(column.tolist()) for column in columns]
    return Texts.of(pa.concat_arrays([column.distinct.take(column.codes) for column in texts]))


def is_missing(column: Column) -> np.ndarray:
    return column.among(MISSING) if isinstance(column, Texts) else np.isnan(column)


def as_text(value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return "" if value is None else composed(str(value)).strip()


def plain_name(name: str) -> str:
    """`Fine Label`, `fine-label` and `fine_label` are one name."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
