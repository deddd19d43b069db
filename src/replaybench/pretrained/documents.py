"""The documents of a text file, a JSON Lines file, or a folder of them."""

import gzip
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from replaybench.data.formats.listing import files_under
from replaybench.data.formats.opening import as_text_file, blaming, open_data, refuse_binary
from replaybench.data.limits import MAX_TABLE_BYTES, check_bytes
from replaybench.errors import ReplayBenchError

_RECORDS = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_ABOUT_THE_DATA = ("readme", "license", "licence", "copying")
_DESCRIPTIONS = re.compile(
    r"(labels?|label_?(map|names)|id2label|label2id|classes|dataset.(infos?|metadata))\.(json|txt)"
)
_NOT_BLANK = re.compile(r"\S")


@dataclass
class Documents:
    by_file: dict[Path, list[str]] = field(default_factory=dict)
    fields: list[str] = field(default_factory=list)  # Those of JSON records that were read.
    notes: list[str] = field(default_factory=list)


def files_of(path: Path) -> list[Path]:
    return list(files_under(path)) if path.is_dir() else [path]


def read_documents(path: Path, text_column: tuple[str, ...], encoding: str | None = None) -> Documents:
    """A JSON record is a document, and so is any other file."""
    found, left_out, size, empty = Documents(), [], 0, 0
    for file in files_of(path):
        if file != path and _is_not_corpus(file):
            left_out.append(file.name)
            continue
        if _suffix(file) in _TABLES:
            raise ReplayBenchError(f"{file}: target=next-token reads text and JSON Lines; save this table as .jsonl")
        text = _text(file, path, size, encoding)
        size += len(text)
        texts = _of_records(file, text, text_column, found.fields) if _suffix(file) in _RECORDS else [text]
        found.by_file[file] = [text for text in texts if text.strip()]
        empty += len(texts) - len(found.by_file[file])
    if not any(found.by_file.values()):
        raise ReplayBenchError(f"{path}: holds no text")
    if left_out:
        more = f" and {len(left_out) - 3:,} more files" if left_out[3:] else ""
        found.notes.append(f"left out {', '.join(left_out[:3])}{more}")
    if empty:
        found.notes.append(f"left out {empty:,} documents without text")
    if found.fields not in ([], ["text"]):
        found.notes.append(f"the text is from {', '.join(found.fields)}")
    return found


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _is_not_corpus(file: Path) -> bool:
    with blaming(file, "text"):
        name = file.name.lower()
        if name.split(".")[0] in _ABOUT_THE_DATA or _DESCRIPTIONS.fullmatch(name) or not file.stat().st_size:
            return True
        with file.open("rb") as content:
            return _suffix(file) not in (".txt", *_RECORDS, *_TABLES) and b"\0" in content.read(4096)


def _text(file: Path, task: Path, earlier_bytes: int, encoding: str | None) -> str:
    with open_data(file, "text") as stream:
        size = stream.seek(MAX_TABLE_BYTES + 1) if isinstance(stream, gzip.GzipFile) else file.stat().st_size
        check_bytes(task, earlier_bytes + size, MAX_TABLE_BYTES, "; give a part of it")
        stream.seek(0)
        with as_text_file(stream, file, encoding) as content:
            text = content.read()
    refuse_binary(file, text)
    return text


def _records(file: Path, text: str) -> Iterator[Any]:
    """JSON values one after another, which covers JSON Lines, indented records and one list of them all."""
    decoder, position = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal), 0
    try:
        while start := _NOT_BLANK.search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            yield from value if isinstance(value, list) else [value]
    except json.JSONDecodeError as error:
        raise ReplayBenchError(f"{file}: line {error.lineno:,} is not JSON ({error.msg})") from None
    except RecursionError:
        raise ReplayBenchError(f"{file}: its JSON is nested too deeply") from None


def _of_records(file: Path, text: str, text_column: tuple[str, ...], used: list[str]) -> list[str]:
    records = [record if isinstance(record, dict) else {"text": record} for record in _records(file, text)]
    if not records:
        return []
    present = list(dict.fromkeys(name for record in records for name in record))
    # Tasks differ in their fields, so each file takes those of the named ones that it has.
    fields = [name for name in text_column if name in present] or _obvious_field(file, records, present)
    used += [name for name in fields if name not in used]
    texts = []
    for number, record in enumerate(records, 1):
        values = {name: record[name] for name in fields if record.get(name) is not None}
        if wrong := [name for name, value in values.items() if not isinstance(value, str | Decimal)]:
            raise ReplayBenchError(f"{file}: {wrong[0]!r} of record {number:,} is not text; write it out as one string")
        # Half of an emoji is valid JSON, but no tokenizer takes it.
        texts.append("\n".join(map(str, values.values())).encode(errors="replace").decode())
    return texts


def _obvious_field(file: Path, records: list[dict[str, Any]], present: list[str]) -> list[str]:
    if "text" in present:
        return ["text"]
    with_text = [name for name in present if any(isinstance(record.get(name), str) for record in records)]
    nested = [name for name in present if any(isinstance(record.get(name), list | dict) for record in records)]
    if len(with_text) == 1 and not nested:
        return with_text
    remedy = "write each document out as one string, in a field 'text'"
    if not with_text:
        raise ReplayBenchError(f"{file}: no field holds a string; {remedy}")
    # The example names every string, since one that left an answer out would be followed all the same.
    choice = f"name those with the text, as in --set text_column={','.join(with_text):.200}"
    if nested:  # A chat's turns may be there, with only its id beside them.
        choice = f"if the text is in {nested[0]!r}, {remedy}; if not, name its fields in text_column"
    raise ReplayBenchError(f"{file}: has the fields {', '.join(map(repr, present[:8]))}; {choice}")
