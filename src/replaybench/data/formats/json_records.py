"""Tables as JSON: one record on each line, or one array of records."""

import json
import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from replaybench.data.formats.opening import read_as_utf8
from replaybench.data.formats.plain_columns import from_arrow
from replaybench.data.formats.table import Table
from replaybench.data.limits import MAX_COLUMNS
from replaybench.errors import ReplayBenchError

_DEEPEST = 32
_FEWEST_REFUSED_CELLS = 50_000_000
_BATCH_CHARACTERS = 1 << 21  # Python's objects take ten times the room of their text, so few are held at once.
_ARRAY_START, _SPACE = re.compile(r"\s*\[\s*"), re.compile(r"\s*")
_AFTER_ELEMENT, _ARRAY_END = re.compile(r"\s*(,\s*|(?=\]))"), re.compile(r"\]\s*")
# NaN is not valid JSON, but Python writes it for a missing value.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))

Record = tuple[int, int, Any]  # Its first line, its end in the text, and its content.


def read_json(path: Path, encoding: str | None) -> Table:
    """Every key is a column. The keys of nested objects are joined with a dot."""
    text, lines = str(read_as_utf8(path, encoding), "utf-8"), array("i")
    most_cells = max(_FEWEST_REFUSED_CELLS, 2 * len(text))
    chunks: dict[str, list[Any]] = {}
    batch, batch_start = list[dict[str, Any]](), 0
    for line, end, record in _records(path, text):
        batch.append(cells := flat_cells(f"{path}: line {line}", record))
        lines.append(line)
        if not cells.keys() <= chunks.keys():
            chunks |= {key: [pa.nulls(len(lines) - len(batch))] for key in cells if key not in chunks}
        if len(chunks) > MAX_COLUMNS or len(chunks) * len(lines) > most_cells:
            raise ReplayBenchError(
                f"{path}: has {len(chunks):,} different keys by line {line}; "
                "every key is a column, so the records of a table must share theirs"
            )
        if end - batch_start > _BATCH_CHARACTERS:
            _add_batch(chunks, batch)
            batch, batch_start = [], end
    if not chunks:
        raise ReplayBenchError(f"{path}: has no rows")
    _add_batch(chunks, batch)
    del text, batch
    columns = {key.encode(errors="replace").decode(): _joined(chunks.pop(key)) for key in list(chunks)}
    table = from_arrow(path, pa.table(columns), len(lines))
    table.lines, table.unit = np.asarray(lines), "line"
    return table


def _records(path: Path, text: str) -> Iterator[Record]:
    """The elements of an array, or else values that follow each other."""
    opening = _ARRAY_START.match(text)
    line, start, gap = 1, 0, opening or _SPACE.match(text)
    while gap and not (_ARRAY_END.fullmatch(text, gap.end()) if opening else gap.end() == len(text)):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            record, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg} in line {error.lineno}"
            raise ReplayBenchError(f"{path}: line {line} is not a JSON object ({cause})") from None
        except RecursionError:
            raise ReplayBenchError(f"{path}: line {line} is nested too deeply") from None
        except ValueError:
            raise ReplayBenchError(f"{path}: line {line} holds a number with too many digits") from None
        yield line, end, record
        gap = (_AFTER_ELEMENT if opening else _SPACE).match(text, end)
    if not gap:
        raise ReplayBenchError(f"{path}: its array has no comma or closing bracket after the record in line {line}")


def flat_cells(where: str, record: Any, prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """A record's values by their columns' names. A list is kept only if it holds plain values, and else is text."""
    if not isinstance(record, dict):
        raise ReplayBenchError(f"{where} is not a JSON object; each sample needs one")
    if depth > _DEEPEST:
        raise ReplayBenchError(f"{where} is nested too deeply")
    cells: dict[str, Any] = {}
    width = len(record)
    for key, value in record.items():
        if type(value) is dict:
            cells |= flat_cells(where, value, f"{prefix}{key}.", depth + 1)
        elif type(value) is list:
            cells[prefix + key] = value if {dict, list}.isdisjoint(map(type, value)) else str(value)
            width += len(value)
        else:
            cells[prefix + key] = value
    if width > MAX_COLUMNS:
        raise ReplayBenchError(f"{where} has more than the limit of {MAX_COLUMNS:,} values; save wide data as npz")
    return cells


def _add_batch(chunks: dict[str, list[Any]], batch: list[dict[str, Any]]) -> None:
    for key, column in chunks.items():
        column.append(arrow_column([cells.get(key) for cells in batch]))


def arrow_column(values: list[Any]) -> Any:
    """Values of several types, such as numbers and "n/a", become text, and are then read as a CSV's cells are."""
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return _as_strings(values)


def _joined(chunks: list[Any]) -> Any:
    with suppress(pa.ArrowException):
        return pa.concat_tables([pa.table({"": chunk}) for chunk in chunks], promote_options="permissive")[""]
    return pa.chunked_array([_as_strings(chunk.to_pylist()) for chunk in chunks])


def _as_strings(values: list[Any]) -> Any:
    """JSON can hold half of a surrogate pair, which UTF-8 cannot, so such characters are replaced."""
    return pa.array([None if value is None else str(value).encode(errors="replace") for value in values], pa.string())
