"""Texts and chats as the rows that a Trainer learns from: tokens, and labels that leave the prompts out."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from replaybench.analysis.text import counted
from replaybench.data.dataset import TRAIN, VALIDATION
from replaybench.data.formats.opening import blaming
from replaybench.data.parts import PART_NAMES
from replaybench.data.progress import with_progress
from replaybench.errors import ReplayBenchError
from replaybench.pretrained import chats
from replaybench.pretrained.chats import IGNORED
from replaybench.pretrained.corpora import joined_tokens, split_corpora
from replaybench.pretrained.documents import Document, files_of
from replaybench.pretrained.hub import Pretrained
from replaybench.pretrained.loading import quietly, token_limit, tokenizer_of
from replaybench.pretrained.records import Chat, Turn

_TEXT_TOKENS = 256
_CHAT_TOKENS = 1024

log = logging.getLogger("replaybench")

Row = dict[str, np.ndarray]  # `input_ids` and `labels`.


@dataclass(frozen=True)
class Rows:
    """Those of one file or folder."""

    train: list[Row]
    validation: list[Row]


def rows_of(
    paths: Sequence[Path],
    source: Pretrained,
    max_tokens: int | None,
    text_column: tuple[str, ...],
    encoding: str | None,
) -> tuple[Rows, ...]:
    """A race trains many times on the same files, so the last answer is kept until one of them changes."""
    stamps = tuple(_stamp(file) for path in paths for file in files_of(path))
    return _rows_of(tuple(paths), source, max_tokens, text_column, encoding, stamps)


def _stamp(file: Path) -> tuple[object, ...]:
    with blaming(file, "text"):
        status = file.stat()
    return file.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=1)
def _rows_of(
    paths: tuple[Path, ...],
    source: Pretrained,
    max_tokens: int | None,
    text_column: tuple[str, ...],
    encoding: str | None,
    stamps: object,
) -> tuple[Rows, ...]:
    if max_tokens == 1:
        raise ReplayBenchError("max_tokens must be 2 or more, since a sequence's first token is not predicted")
    # The new data is split first, so that what it holds out does not depend on the old files.
    tasks, notes = split_corpora(paths[::-1], text_column, encoding, sparing=True)
    found = []
    for path, parts, note in zip(paths, tasks[::-1], notes[::-1], strict=True):
        log.info("%s", note)
        rows = {part: _rows(parts[part], source, max_tokens, path) for part in (TRAIN, VALIDATION)}
        for part in rows:
            if not rows[part]:
                raise ReplayBenchError(f"{path}: leaves no {PART_NAMES[part]} data; add text that no other file has")
        found.append(Rows(rows[TRAIN], rows[VALIDATION]))
    return tuple(found)


def collated(rows: list[Row]) -> dict[str, torch.Tensor]:
    """Padding goes on the right, where no earlier token can see it, so any token serves."""
    tokens, labels = ([torch.tensor(row[key], dtype=torch.long) for row in rows] for key in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }


def _rows(documents: list[Document], source: Pretrained, max_tokens: int | None, path: Path) -> list[Row]:
    """Texts are joined and cut into sequences. Each chat is a sequence of its own."""
    tokens = joined_tokens([document for document in documents if isinstance(document, str)], source)
    rows = list(_pieces(tokens, tokens, token_limit(source, max_tokens, _TEXT_TOKENS), context=0))
    tokenizer, length, too_long = tokenizer_of(source), token_limit(source, max_tokens, _CHAT_TOKENS), 0
    with quietly(source, f"lay out the chats of {path}"):
        for chat in with_progress([document for document in documents if isinstance(document, Chat)], "Tokenizing"):
            sequences = list(_sequences(chat, tokenizer, path))
            too_long += any(len(tokens) > length for tokens, _ in sequences)
            for sequence in sequences:
                tokens, labels = np.array(sequence, np.int32)
                rows += _pieces(tokens, labels, length, context=length // 2)
    if too_long:
        log.warning(
            "%s: %s of over %d tokens had to be divided, so an answer may not see all of its request; "
            "raise max_tokens if the model allows it",
            path,
            counted(too_long, "chat"),
            length,
        )
    return rows


def _pieces(tokens: np.ndarray, labels: np.ndarray, length: int, context: int) -> Iterator[Row]:
    """Every label is in exactly one piece, with at least `context` tokens before it if the sequence has so many."""
    learned, done = np.flatnonzero(labels != IGNORED), 1  # Nothing predicts a sequence's first token.
    while (next_one := np.searchsorted(learned, done)) < len(learned):
        start = learned[next_one] - max(1, context)
        if context:
            start = max(0, min(start, len(tokens) - length))
        of_piece = labels[start : start + length].copy()
        of_piece[: max(1, done - start)] = IGNORED
        yield {"input_ids": tokens[start : start + length], "labels": of_piece}
        done = start + length


def _sequences(chat: Chat, tokenizer: Any, path: Path) -> Iterator[tuple[list[int], list[int]]]:
    """Tokens and labels, in which each answer follows just what the model will read before it answers.

    That is usually one sequence. A template that rewrites the earlier turns needs one for each answer.
    """
    has_template = chats.is_chat(tokenizer) and not _is_laid_out(chat, tokenizer)
    end = chats.end_of_answer(tokenizer)
    tokens: list[int] = []
    labels: list[int] = []
    for place, turn in enumerate(chat.turns):
        if not turn.is_learned:
            continue
        if has_template:
            before, after = (_in_template(chat.turns[:count], tokenizer) for count in (place, place + 1))
        else:
            texts = [earlier.content for earlier in chat.turns[:place]]
            before, after = (_as_text(chat.separator.join([*texts, last]), tokenizer) for last in ("", turn.content))
        start = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(before, after, strict=False))))
        if start == len(after):
            raise ReplayBenchError(f"{path}: the tokenizer leaves out the answer {turn.content[:40]!r}")
        if end is not None and end not in after[start:]:  # Otherwise the model would not learn to stop.
            after.append(end)
        if after[: len(tokens)] != tokens:
            yield tokens, labels
            labels = []
        start = max(start, len(labels))
        tokens, labels = after, [*labels, *[IGNORED] * (start - len(labels)), *after[start:]]
    yield tokens, labels


def _is_laid_out(chat: Chat, tokenizer: Any) -> bool:
    """Whether it is a prompt that its author has already put into the chat template."""
    if chat.separator:
        return False
    closing = chats.around_request(tokenizer)[1].strip().partition("\n")[0]
    return bool(closing) and closing in chat.turns[0].content


def _in_template(turns: Sequence[Turn], tokenizer: Any) -> list[int]:
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    return chats.prompt_tokens(tokenizer, messages) if messages else []


def _as_text(text: str, tokenizer: Any) -> list[int]:
    """Text that is in a chat template has its special tokens already."""
    return chats.tokens_of(tokenizer, text) if chats.is_chat(tokenizer) else tokenizer.encode(text)
