"""A user's file of requests: lines of text, or JSON records."""

import os
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from replaybench.errors import ReplayBenchError
from replaybench.pretrained.chats import Request
from replaybench.pretrained.records import Record, as_record, holds_records, records_in, request_in, suffix_of, text_of

_MOST_GIVEN = 100_000  # Far more than are ever replayed. A stream may never end.


def read_requests(path: Path) -> list[Request]:
    """The distinct requests, in the file's order."""
    if suffix_of(path) != ".txt" and not holds_records(path):
        raise ReplayBenchError(f"{path}: requests come in a .txt file with one on each line, or in .jsonl or .json")
    text = text_of(path, remedy="save it as UTF-8")
    if holds_records(path):
        return _distinct(records_in(path, text), str(path))
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return _distinct(((f"{path}: line {number:,}", as_record(line)) for number, line in lines if line), str(path))


def requests_given(name: str, given: Any) -> list[Request]:
    """From a file, or from the strings or records that such a file would hold."""
    if isinstance(given, str | os.PathLike):
        return read_requests(Path(given))
    is_data_frame = hasattr(given, "columns")  # Iterating over one gives its columns.
    if is_data_frame or isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        raise ReplayBenchError(f"{name} must be a list of requests or a file's path, not {type(given).__name__}")
    items = enumerate(islice(given, _MOST_GIVEN))
    return _distinct(((f"{name}: item {number:,}", as_record(item)) for number, item in items), name)


def _distinct(records: Iterable[tuple[str, Record]], origin: str) -> list[Request]:
    requests = dict.fromkeys(
        tuple((turn.role, turn.content) for turn in request_in(record, place)) for place, record in records
    )
    if not requests:
        raise ReplayBenchError(f"{origin}: holds no requests")
    return [[{"role": role, "content": content} for role, content in request] for request in requests]
