"""The documents of a text file, a JSON Lines file, or a folder of them."""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

from replaybench.data.formats.listing import files_under
from replaybench.data.formats.opening import blaming
from replaybench.data.limits import MAX_TABLE_BYTES, check_bytes
from replaybench.errors import ReplayBenchError
from replaybench.pretrained.records import (
    Chat,
    Record,
    chat_in,
    encodable,
    holds_records,
    is_chat,
    records_in,
    suffix_of,
    text_of,
)

_TABLES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_ABOUT_THE_DATA = ("readme", "license", "licence", "copying")
_DESCRIPTIONS = re.compile(
    r"(labels?|label_?(map|names)|id2label|label2id|classes|dataset.(infos?|metadata))\.(json|txt)"
)

Document = str | Chat


@dataclass
class Documents:
    by_file: dict[Path, list[Document]] = field(default_factory=dict)
    fields: list[str] = field(default_factory=list)  # Those of JSON records that were read as plain text.
    notes: list[str] = field(default_factory=list)


def files_of(path: Path) -> list[Path]:
    return list(files_under(path)) if path.is_dir() else [path]


def starts_with_chat(path: Path, encoding: str | None) -> bool:
    """Whether its first JSON record is a request and its answer. One with a label is there to be classified."""
    for file in files_of(path):
        if holds_records(file) and not _is_not_corpus(file):
            for _, record in records_in(file, text_of(file, encoding)):
                return is_chat(record) and "label" not in record
    return False


def read_documents(path: Path, text_column: tuple[str, ...], encoding: str | None = None) -> Documents:
    """A JSON record is a document, and so is any other file."""
    found, left_out, size, empty = Documents(), [], 0, 0
    for file in files_of(path):
        if file != path and _is_not_corpus(file):
            left_out.append(file.name)
            continue
        if suffix_of(file) in _TABLES:
            raise ReplayBenchError(f"{file}: target=next-token reads text and JSON Lines; save this table as .jsonl")
        text = text_of(file, encoding)
        size += len(text)
        check_bytes(path, size, MAX_TABLE_BYTES, "; give a part of it")
        documents = _of_records(file, text, text_column, found.fields) if holds_records(file) else [text]
        found.by_file[file] = [document for document in documents if str(document).strip()]
        empty += len(documents) - len(found.by_file[file])
    if not any(found.by_file.values()):
        raise ReplayBenchError(f"{path}: holds no text, and no chat with an answer")
    if left_out:
        more = f" and {len(left_out) - 3:,} more files" if left_out[3:] else ""
        found.notes.append(f"left out {', '.join(left_out[:3])}{more}")
    if empty:
        found.notes.append(f"left out {empty:,} documents whose text or answer is empty")
    if found.fields not in ([], ["text"]):
        found.notes.append(f"the text is from {', '.join(found.fields)}")
    return found


def _is_not_corpus(file: Path) -> bool:
    with blaming(file, "text"):
        name = file.name.lower()
        if name.split(".")[0] in _ABOUT_THE_DATA or _DESCRIPTIONS.fullmatch(name) or not file.stat().st_size:
            return True
        with file.open("rb") as content:
            is_known = holds_records(file) or suffix_of(file) in (".txt", *_TABLES)
            return not is_known and b"\0" in content.read(4096)


def _of_records(file: Path, text: str, text_column: tuple[str, ...], used: list[str]) -> list[Document]:
    placed = list(records_in(file, text))
    if not (records := [record for _, record in placed]):
        return []
    present = list(dict.fromkeys(name for record in records for name in record))
    # Tasks differ in their fields, so each file takes those of the named ones that it has.
    fields = [name for name in text_column if name in present]
    if not fields and any(map(is_chat, records)):
        return [_among_chats(record, place) for place, record in placed]
    fields = fields or _obvious_field(file, records, present)
    used += [name for name in fields if name not in used]
    return [_joined(record, fields, place) for place, record in placed]


def _among_chats(record: Record, place: str) -> Document:
    if is_chat(record):
        return chat_in(record, place) or _joined(record, ["text"], place)
    if "text" not in record and any(record.values()):
        raise ReplayBenchError(
            f"{place} is among chats, but its fields {', '.join(map(repr, list(record)[:8]))} are not those of a "
            "request and its answer; name them as in the other records"
        )
    return _joined(record, ["text"], place)


def _joined(record: Record, fields: list[str], place: str) -> str:
    values = {name: record[name] for name in fields if record.get(name) is not None}
    if wrong := [name for name, value in values.items() if not isinstance(value, str | Decimal)]:
        raise ReplayBenchError(f"{place} has no text in {wrong[0]!r}; write it out as one string")
    return encodable("\n".join(map(str, values.values())))


def _obvious_field(file: Path, records: list[Record], present: list[str]) -> list[str]:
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
