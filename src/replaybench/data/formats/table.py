"""Columns read from a CSV or parquet file, with the place of each row for messages."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Column = Sequence[str] | np.ndarray  # Text as it was written, or values whose type the file states.


@dataclass
class Table:
    path: Path
    names: list[str]
    columns: list[Column]
    lines: Sequence[int]  # Each row's number in the file.
    delimiter: str | None = None
    notes: tuple[str, ...] = ()

    def where(self, row: int) -> str:
        return f"{self.path}: {'line' if self.delimiter else 'row'} {self.lines[row]}"

    def cell(self, row: int, column: int) -> str:
        return f"{self.where(row)}, column {self.names[column]!r}"


def plain_name(name: str) -> str:
    """`Fine Label`, `fine-label` and `fine_label` are one name."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
