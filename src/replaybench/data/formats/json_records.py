"""Tables as JSON: one record on each line, or one array of records."""

import json
import re
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
from pyarrow import types

from replaybench.data.formats.opening import read_as_utf8
from replaybench.data.formats.records import from_arrow
from replaybench.data.formats.table import Table
from replaybench.data.limits import MAX_COLUMNS
from replaybench.errors import ReplayBenchError

_DEEPEST = 32
_FEWEST_REFUSED_CELLS = 50_000_000
_ARRAY_START, _SPACE = re.compile(r"\s*\[\s*"), re.compile(r"\s*")
_AFTER_ELEMENT, _ARRAY_END = re.compile(r"\s*(,\s*|(?=\]))"), re.compile(r"\]\s*")

Record = tuple[int, slice, Any]  # Its first line, its place in the text, and its content.


def read_json(path: Path, encoding: str | None) -> Table:
    content, lines = _surveyed(path, read_as_utf8(path, encoding))
    if re.search(b"NaN", content):  # No JSON, but Python writes it for a missing number.
        content = re.sub(rb'("(?:[^"\\\n]|\\.)*+")|NaN', lambda found: found[1] or b"null", content)

    def parse(strings: Sequence[str] = ()) -> Any:
        # In one block, so that Arrow counts rows from the start.
        whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
        stated = pyarrow.json.ParseOptions(explicit_schema=pa.schema(dict.fromkeys(strings, pa.string())))
        return pyarrow.json.read_json(pa.BufferReader(pa.py_buffer(content)), whole, stated)

    try:
        records = parse()
        if dates := [field.name for field in records.schema if types.is_timestamp(field.type)]:
            records = parse(dates).select(records.column_names)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise ReplayBenchError(f"{path}: {_fault(lines, str(error))}") from error
    while any(types.is_struct(field.type) for field in records.schema):
        records = records.flatten()
    if not records.num_columns:
        raise ReplayBenchError(f"{path}: has no rows")
    table = from_arrow(path, records, records.num_rows)
    table.lines, table.unit = lines, "line"
    return table


def _surveyed(path: Path, content: Any) -> tuple[Any, np.ndarray]:
    """The records one after another, and the line on which each starts.

    Arrow names no line for bad syntax, and gives every key a cell in every row before it can be stopped.
    """
    text, elements, lines = str(content, "utf-8"), bytearray(), array("i")
    is_array = bool(_ARRAY_START.match(text))
    keys: dict[str, Any] = {}
    count, most_cells = 0, max(_FEWEST_REFUSED_CELLS, 2 * len(content))
    for line, place, record in _records(path, text):
        if not isinstance(record, dict):
            raise ReplayBenchError(f"{path}: line {line} is not a JSON object; each sample needs one")
        try:
            count += _add_keys(keys, record, _DEEPEST)
        except RecursionError:
            raise ReplayBenchError(f"{path}: line {line} is nested too deeply") from None
        lines.append(line)
        if count > MAX_COLUMNS or count * len(lines) > most_cells:
            raise ReplayBenchError(
                f"{path}: has {count:,} different keys by line {line}; "
                "every key is a column, so the records of a table must share theirs"
            )
        if is_array:
            elements += text[place].encode() + b"\n"
    if not lines:
        raise ReplayBenchError(f"{path}: has no rows")
    return elements if is_array else content, np.asarray(lines)


def _records(path: Path, text: str) -> Iterator[Record]:
    """The elements of an array, or else values that follow each other."""
    opening, constants = _ARRAY_START.match(text), set[str]()
    # Only the keys matter here, and numbers are slow to convert.
    decoder = json.JSONDecoder(parse_float=len, parse_int=len, parse_constant=constants.add)
    line, start, gap = 1, 0, opening or _SPACE.match(text)
    while gap and not (_ARRAY_END.fullmatch(text, gap.end()) if opening else gap.end() == len(text)):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg} in line {error.lineno}"
            raise ReplayBenchError(f"{path}: line {line} is not a JSON object ({cause})") from None
        except RecursionError:
            raise ReplayBenchError(f"{path}: line {line} is nested too deeply") from None
        if infinite := constants - {"NaN"}:
            raise ReplayBenchError(f"{path}: line {line}: {min(infinite)} is not finite; mend it, or write null")
        yield line, slice(start, end), record
        gap = (_AFTER_ELEMENT if opening else _SPACE).match(text, end)
    if not gap:
        raise ReplayBenchError(f"{path}: its array has no comma or closing bracket after the record in line {line}")


def _add_keys(keys: dict[str, Any], value: dict[str, Any] | list[Any], depth: int) -> int:
    """Adds the value's keys to the tree of those seen so far, and counts the new ones."""
    if not depth:
        raise RecursionError
    if isinstance(value, list):
        if {dict, list}.isdisjoint(map(type, value)):
            return 0
        return sum(_add_keys(keys, item, depth - 1) for item in value if isinstance(item, dict | list))
    count = 0
    for key, item in value.items():
        if key not in keys:
            keys[key], count = {}, count + 1
        if type(item) in (dict, list):
            count += _add_keys(keys[key], item, depth - 1)
    return count


def _fault(lines: np.ndarray, error: str) -> str:
    error, _, row = " ".join(error.split()).removeprefix("JSON parse error: ").partition(" in row ")
    place = f"line {lines[int(row)]}: " if row.isdigit() and int(row) < len(lines) else ""
    return f"{place}{error}" + "; give a field one type, and null where it is missing" * ("changed" in error)
