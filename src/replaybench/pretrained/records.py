"""The JSON records that language models are tuned on: `messages`, ShareGPT, prompt and completion, and Alpaca."""

import gzip
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from replaybench.data.formats.opening import as_text_file, open_data, refuse_binary
from replaybench.data.limits import MAX_TABLE_BYTES, check_bytes
from replaybench.errors import ReplayBenchError, shown

_CHATS = ("messages", "conversations", "conversation")
_REQUESTS = ("prompt", "instruction")
REQUEST_FIELDS = (*_CHATS, *_REQUESTS)  # In order of preference.
_MATERIALS = ("input", "context")  # What a request is about, as Alpaca and Dolly call it.
_ANSWERS = ("completion", "output", "response")
_MORE_OF_AN_ANSWER = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    "tool": "tool",
}
_NOT_BLANK = re.compile(r"\S")

Record = dict[str, Any]


class Turn(NamedTuple):
    role: str
    content: str
    is_learned: bool = False


@dataclass(frozen=True)
class Chat:
    """At least one turn is learned. Where there is no chat template, `separator` stands between the turns."""

    turns: tuple[Turn, ...]
    separator: str = "\n"

    def __str__(self) -> str:
        return self.separator.join(turn.content for turn in self.turns)


def suffix_of(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def holds_records(file: Path) -> bool:
    return suffix_of(file) in (".jsonl", ".ndjson", ".json")


def text_of(file: Path, encoding: str | None = None, **remedy: str) -> str:
    with open_data(file, "text") as stream:
        size = stream.seek(MAX_TABLE_BYTES + 1) if isinstance(stream, gzip.GzipFile) else file.stat().st_size
        check_bytes(file, size, MAX_TABLE_BYTES, "; give a part of it")
        stream.seek(0)
        with as_text_file(stream, file, encoding, **remedy) as content:
            text = content.read()
    refuse_binary(file, text)
    return text


def records_in(file: Path, text: str) -> Iterator[tuple[str, Record]]:
    """Each record, after its place. JSON values may follow each other in any layout, or be in one list."""
    decoder = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal)  # A number stays as it was written.
    position, line, counted_to = 0, 1, 0
    try:
        while start := _NOT_BLANK.search(text, position):
            line, counted_to = line + text.count("\n", counted_to, start.start()), start.start()
            value, position = decoder.raw_decode(text, start.start())
            if isinstance(value, list):
                yield from ((f"{file}: record {number:,}", as_record(each)) for number, each in enumerate(value, 1))
            else:
                yield f"{file}: line {line:,}", as_record(value)
    except json.JSONDecodeError as error:
        raise ReplayBenchError(f"{file}: line {error.lineno:,} is not JSON ({error.msg})") from None
    except RecursionError:
        raise ReplayBenchError(f"{file}: its JSON is nested too deeply") from None


def as_record(value: Any) -> Record:
    return dict(value) if isinstance(value, Mapping) else {"messages" if isinstance(value, list) else "text": value}


def encodable(text: str) -> str:
    """Half of an emoji is valid JSON, but no tokenizer takes it."""
    return text.encode(errors="replace").decode()


def is_chat(record: Record) -> bool:
    """Whether it has the fields of a request and its answer."""
    fields = _plainly_named(record)
    has_messages = any(isinstance(fields.get(name), list) for name in _CHATS)
    return has_messages or bool(fields.keys() & _REQUESTS and fields.keys() & _ANSWERS)


def request_in(record: Record, place: str) -> list[Turn]:
    """The turns up to the user's last. A record that has only a `text` is a request too."""
    fields = _plainly_named(record)
    if not (name := _first_of(fields, (*REQUEST_FIELDS, "text"))):
        raise ReplayBenchError(f"{place} has none of the fields {', '.join(map(repr, (*REQUEST_FIELDS, 'text')))}")
    turns = _opening(fields, name, place)
    users_turns = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if not users_turns or not turns[users_turns[-1]].content.strip():
        raise ReplayBenchError(f"{place} has no request from the user")
    return turns[: users_turns[-1] + 1]


def chat_in(record: Record, place: str) -> Chat | None:
    """None if its answer is empty. In a list of messages all answers are learned, and in a prompt none is."""
    fields = _plainly_named(record)
    name = _first_of(fields, REQUEST_FIELDS)
    turns = _opening(fields, name, place) if name else []
    is_answered = name in _CHATS and any(turn.role == "assistant" for turn in turns[-1:])
    answer = None if is_answered else _answer_field(fields, place)
    if answer and not name:
        raise ReplayBenchError(f"{place} has an answer in {answer!r}, but no request")
    if answer:
        given = fields[answer]
        turns = [turn._replace(is_learned=False) for turn in turns]
        turns += _turns(str(given) if isinstance(given, Decimal) else given, "assistant", answer, place)
    for messages in (fields[each] for each in (name, answer) if each and isinstance(fields[each], list)):
        _refuse_partly_read(messages, place)
    if not any(turn.is_learned for turn in turns):
        return None
    is_continuation = (name, answer) == ("prompt", "completion") and isinstance(fields["prompt"], str)
    return Chat(tuple(turns), "" if is_continuation and len(turns) == 2 else "\n")


def _plainly_named(record: Record) -> Record:
    return {str(name).strip().lower(): value for name, value in record.items()}


def _first_of(fields: Record, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if fields.get(name) is not None), None)


def _answer_field(fields: Record, place: str) -> str | None:
    names = [name for name in _ANSWERS if fields.get(name) not in (None, "", [])]
    if other := next((name for name in names if fields[name] != fields[names[0]]), None):
        raise ReplayBenchError(f"{place} has one answer in {names[0]!r} and another in {other!r}; remove one of them")
    return names[0] if names else None


def _opening(fields: Record, name: str, place: str) -> list[Turn]:
    """The turns in the named field, with those that other fields put before them."""
    value = fields[name]
    if name in _REQUESTS and isinstance(value, str):
        value = "\n\n".join(str(fields[each]) for each in (name, *_MATERIALS) if fields.get(each))
    turns = _turns(value, "user", name, place)
    if name in _REQUESTS and (history := fields.get("history")):
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise ReplayBenchError(f"{place} should hold pairs of a request and its answer in 'history'")
        earlier = (each for pair in history for each in zip(pair, ("user", "assistant"), strict=True))
        turns[:0] = [turn for text, role in earlier for turn in _turns(text, role, "history", place)]
    if fields.get("system") and not any(turn.role == "system" for turn in turns):
        turns[:0] = _turns(fields["system"], "system", "system", place)
    return turns


def _turns(value: Any, role: str, field: str, place: str) -> list[Turn]:
    """A text is one turn of `role`."""
    messages = [{"role": role, "content": value}] if isinstance(value, str) else value
    if not isinstance(messages, list) or not all(isinstance(message, Mapping) for message in messages):
        raise ReplayBenchError(f"{place} should hold text, or messages with a 'role' and 'content', in {field!r}")
    return [_turn(_plainly_named(message), place) for message in messages]


def _turn(message: Record, place: str) -> Turn:
    speaker, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    if not (role := _ROLES.get(str(speaker).strip().lower())):
        raise ReplayBenchError(f"{place} has a message whose role is {shown(speaker)}; use system, user or assistant")
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text", "")) for part in content)
    if content is None and message.keys() & {"content", "value", *_MORE_OF_AN_ANSWER}:
        content = ""
    if not isinstance(content, str | Decimal):
        raise ReplayBenchError(f"{place} has a message from {speaker} without text in 'content' or 'value'")
    text = encodable(str(content))
    return Turn(role, text, is_learned=role == "assistant" and bool(text.strip()) and message.get("weight") != 0)


def _refuse_partly_read(messages: list[Any], place: str) -> None:
    if name := next((name for message in messages for name in _MORE_OF_AN_ANSWER if message.get(name)), None):
        raise ReplayBenchError(
            f"{place} has a part of an answer in {name!r}, which is not read; write it into the message's 'content'"
        )
