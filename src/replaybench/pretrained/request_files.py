"""A user's file of requests: lines of text, or JSON records."""

import json
import os
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from replaybench.data.formats.opening import as_text_file, open_data, refuse_binary
from replaybench.data.limits import MAX_TABLE_BYTES, check_bytes
from replaybench.errors import ReplayBenchError
from replaybench.pretrained.chats import Request, request_of

_FIELDS = ("messages", "prompt", "instruction", "text")  # In order of preference.
_MOST_GIVEN = 100_000  # Far more than are ever replayed. A stream may never end.


def read_requests(path: Path) -> list[Request]:
    """The distinct requests, in the file's order."""
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".jsonl", ".json"):
        raise ReplayBenchError(f"{path}: requests come in a .txt file with one on each line, or in .jsonl or .json")
    with open_data(path, "a file of requests") as stream:
        check_bytes(path, path.stat().st_size, MAX_TABLE_BYTES, "; give a part of it")
        with as_text_file(stream, path, None, "save it as UTF-8") as content:
            text = content.read()
        refuse_binary(path, text)
        lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
        if suffix == ".txt":
            records = {f"line {number:,}": line for number, line in lines.items()}
        elif text.lstrip().startswith("["):
            records = {f"record {number:,}": record for number, record in enumerate(_parsed(path, 1, text), 1)}
        else:
            records = {f"line {number:,}": _parsed(path, number, line) for number, line in lines.items()}
    return _distinct(records, str(path))


def requests_given(name: str, given: Any) -> list[Request]:
    """From a file, or from the strings or records that such a file would hold."""
    if isinstance(given, str | os.PathLike):
        return read_requests(Path(given))
    if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        raise ReplayBenchError(f"{name} must be a list of requests or a file's path, not {type(given).__name__}")
    return _distinct({f"item {number:,}": record for number, record in enumerate(islice(given, _MOST_GIVEN))}, name)


def _distinct(records: Mapping[str, Any], origin: str) -> list[Request]:
    requests = [_request(record, f"{origin}: {place}") for place, record in records.items()]
    if not requests:
        raise ReplayBenchError(f"{origin}: holds no requests")
    return list({json.dumps(request): request for request in requests}.values())


def _parsed(path: Path, first_line: int, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ReplayBenchError(f"{path}: line {first_line + error.lineno - 1:,} is not JSON ({error.msg})") from None


def _request(record: Any, place: str) -> Request:
    value = _requests_field(record, place) if isinstance(record, dict) else record
    messages = request_of(value) if isinstance(value, str) else value
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise ReplayBenchError(f"{place} should hold text, or messages that each have text as 'role' and 'content'")
    users_turns = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not users_turns or not messages[users_turns[-1]]["content"].strip():
        raise ReplayBenchError(f"{place} has no request from the user")
    # Half of an emoji is valid JSON, but no tokenizer takes it.
    return [
        {key: message[key].encode(errors="replace").decode() for key in ("role", "content")}
        for message in messages[: users_turns[-1] + 1]
    ]


def _requests_field(record: dict[str, Any], place: str) -> Any:
    name = next((name for name in _FIELDS if record.get(name) is not None), None)
    if name is None:
        raise ReplayBenchError(f"{place} has none of the fields {', '.join(map(repr, _FIELDS))}")
    if name == "instruction" and isinstance(record[name], str):
        # Alpaca's records call the material to work on `input`, and Dolly's `context`.
        return "\n\n".join(str(record[field]) for field in (name, "input", "context") if record.get(field))
    return record[name]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
