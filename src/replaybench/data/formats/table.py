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
    """A column of cells as they were written. Equal cells mostly share one value, which is stored and parsed once."""

    def __init__(self, values: Any, codes: np.ndarray) -> None:
        self.values = values  # An Arrow array of strings, maybe chunked, each of which is in use.
        self.codes = codes.astype(np.min_scalar_type(len(values)), copy=False)

    @classmethod
    def of(cls, strings: Any) -> "Texts":
        encoded = strings.dictionary_encode()
        return cls(encoded.dictionary, encoded.indices.to_numpy())

    @classmethod
    def of_values(cls, values: Iterable[object]) -> "Texts":
        return cls.of(pa.array(map(as_text, values), pa.string()))

    @classmethod
    def joined(cls, pieces: Sequence["Texts"]) -> "Texts":
        values = pa.chunked_array(
            [part for piece in pieces for part in getattr(piece.values, "chunks", [piece.values])]
        )
        codes, row, value = np.empty(sum(map(len, pieces)), np.uint32), 0, 0
        for piece in pieces:
            codes[row : row + len(piece)] = piece.codes.astype(np.uint32) + value
            row, value = row + len(piece), value + len(piece.values)
        if len(values) > max(len(codes) / 4, 1000):  # Finding the few repeats would cost more memory than it saves.
            return cls(values, codes)
        shared = cls.of(values.combine_chunks())
        return cls(shared.values, shared.codes[codes])

    def __len__(self) -> int:
        return len(self.codes)

    def __iter__(self) -> Iterator[str]:
        return map(self.values.to_pylist().__getitem__, self.codes.tolist())

    def __getitem__(self, rows: np.ndarray | slice) -> "Texts":
        codes, used = self.codes[rows], np.zeros(len(self.values), bool)
        used[codes] = True
        if used.all():
            return Texts(self.values, codes)
        return Texts(self.values.filter(used), used.cumsum(dtype=np.int32)[codes] - 1)

    def each(self, of_values: Any) -> np.ndarray:
        """Turns an array with an entry for each of `values` into one with an entry for each row."""
        return np.asarray(of_values)[self.codes]

    def among(self, cells: Iterable[str]) -> np.ndarray:
        return self.each(pc.is_in(self.values, pa.array(cells, pa.string())))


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
    overflow: Texts | None = None  # What a few rows hold to the right of the last column, with its delimiters.

    def where(self, row: int) -> str:
        return f"{self.paths[self.files[row]]}: {self.unit} {self.lines[row]}"

    def cell(self, row: int, column: int) -> str:
        return f"{self.where(row)}, column {self.names[column]!r}"

    def value(self, row: int, column: int) -> str:
        return str(*self.columns[column][row : row + 1])

    def take(self, rows: np.ndarray) -> "Table":
        columns = [column[rows] for column in self.columns]
        overflow = None if self.overflow is None else self.overflow[rows]
        return replace(self, columns=columns, lines=self.lines[rows], files=self.files[rows], overflow=overflow)


def joined(columns: Sequence[Column]) -> Column:
    if len(columns) == 1:
        return columns[0]
    if all(isinstance(column, np.ndarray) for column in columns):
        return np.concatenate([np.asarray(column) for column in columns])
    return Texts.joined([each if isinstance(each, Texts) else Texts.of_values(each.tolist()) for each in columns])


def is_missing(column: Column) -> np.ndarray:
    return column.among(MISSING) if isinstance(column, Texts) else np.isnan(column)


def as_text(value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return "" if value is None else composed(str(value)).strip()


def plain_name(name: str) -> str:
    """`Fine Label`, `fine-label` and `fine_label` are one name."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
