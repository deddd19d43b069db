"""Texts as rows of a model's tokens."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from replaybench.data.cache import Store, cached, check_disk
from replaybench.data.dataset import Dataset
from replaybench.data.progress import with_progress
from replaybench.errors import ReplayBenchError
from replaybench.pretrained.backbones import recipe_of
from replaybench.pretrained.hub import Pretrained
from replaybench.pretrained.loading import quietly, refuse_other_input, token_limit, tokenizer_of

_VERSION = 2
_BLOCK_BYTES = 1 << 21  # A tokenizer needs a hundred times the memory of its texts.
_MOST_IN_A_BLOCK = 1000
_CHARACTERS_FOR_A_TOKEN = 16  # Four times what is usual.
_MOST_CONFUSED = 0.05  # Of the samples. Real collections have a few texts that differ only near their ends.


@dataclass(frozen=True)
class _Block:
    tokens: np.ndarray  # Those of all its texts, one after another, so that a long text widens no other.
    lengths: np.ndarray
    is_cut: np.ndarray
    has_unknown: np.ndarray
    text_hashes: np.ndarray
    token_hashes: np.ndarray

    def padded(self, width: int) -> np.ndarray:
        rows = np.full((len(self.lengths), width), -1, np.int32)
        rows[np.arange(width) < self.lengths[:, None]] = self.tokens
        return rows


def tokenized(source: Dataset, pretrained: Pretrained, max_tokens: int | None, default: int | None = None) -> Dataset:
    """Rows are as wide as the longest text needs, and filled up on the right with -1.

    Texts are cut to `max_tokens`, else to `default`, else to the most that the model takes.
    """

    def build(store: Store) -> Dataset:
        refuse_other_input(pretrained, "text")
        limit = token_limit(pretrained, max_tokens, default)
        if limit <= (markers := tokenizer_of(pretrained).num_special_tokens_to_add()):
            raise ReplayBenchError(f"max_tokens={limit} leaves no room beside {pretrained.name}'s {markers} markers")
        blocks = [_block(texts, pretrained, limit) for texts in _texts(source)]
        notes = _note_or_refuse_losses(source, blocks, pretrained, limit, is_chosen=max_tokens is not None)
        width = max(int(block.lengths.max()) for block in blocks)
        check_disk(f"{source.name} as tokens", 4 * width * len(source.y), "; lower max_tokens")
        x = store(block.padded(width) for block in blocks)
        return replace(source, kind="tokens", x=x, notes=notes, checksum="")

    identity = ("tokens", _VERSION, source.name, source.checksum, pretrained.revision, max_tokens, default)
    dataset = cached(identity, [], build)
    return replace(dataset, notes=source.notes + dataset.notes)


def _texts(source: Dataset) -> Iterator[list[str]]:
    step = min(_MOST_IN_A_BLOCK, max(1, _BLOCK_BYTES // source.x.itemsize))
    for start in with_progress(range(0, len(source.x), step), "Tokenizing"):
        yield [text.decode() for text in source.take(slice(start, start + step))]


def _block(texts: list[str], pretrained: Pretrained, limit: int) -> _Block:
    tokenizer, lowers_case = tokenizer_of(pretrained), recipe_of(pretrained).lowers_case
    texts = [text.strip().lower() if lowers_case else text.strip() for text in texts]
    with quietly(pretrained, "tokenize the texts"):
        needed = [_needed_start(text, tokenizer, limit) for text in texts]
        tokens = tokenizer(needed)["input_ids"]
        is_cut = np.array([len(row) > limit for row in tokens])
        for index in np.flatnonzero(is_cut):
            tokens[index] = tokenizer(needed[index], truncation=True, max_length=limit)["input_ids"]
    unknown = tokenizer.unk_token_id
    has_unknown = np.array([unknown in row for row in tokens])
    # An empty row would have no mean.
    rows = [np.array(row or [tokenizer.eos_token_id or 0], np.int32) for row in tokens]
    return _Block(
        tokens=np.concatenate(rows),
        lengths=np.array([len(row) for row in rows]),
        is_cut=is_cut,
        has_unknown=has_unknown,
        text_hashes=_hashes([text.encode() for text in texts]),
        token_hashes=_hashes([row.tobytes() for row in rows]),
    )


def _needed_start(text: str, tokenizer: Any, limit: int) -> str:
    """Of a very long text, a beginning that is well past the limit, so that the rest need not be tokenized."""
    start = text[: _CHARACTERS_FOR_A_TOKEN * limit]
    return start if len(text) > 4 * len(start) and len(tokenizer(start)["input_ids"]) > 2 * limit else text


def _hashes(contents: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(content).digest()[:8] for content in contents), np.int64)


def _note_or_refuse_losses(
    source: Dataset, blocks: list[_Block], pretrained: Pretrained, limit: int, is_chosen: bool
) -> tuple[str, ...]:
    """Different texts can get the same tokens by being cut, or by having letters that the tokenizer lacks."""
    is_cut = np.concatenate([block.is_cut for block in blocks])
    has_unknown = np.concatenate([block.has_unknown for block in blocks]) & ~is_cut
    tokens = np.concatenate([block.token_hashes for block in blocks])
    is_merged = _differs_within(tokens, np.concatenate([block.text_hashes for block in blocks]))
    targets = source.y if source.targets is None else np.unique(source.targets, axis=0, return_inverse=True)[1].ravel()
    is_confused = is_merged & _differs_within(tokens, targets)

    def refuse_many(rows: np.ndarray, cause: str) -> None:
        if rows.mean() > _MOST_CONFUSED:
            raise ReplayBenchError(
                f"{source.name}: {rows.sum():,} of {len(rows):,} texts become equal to one with another label, {cause}"
            )

    refuse_many(
        is_confused & has_unknown,
        f"since {pretrained.name} does not know their letters; choose a model for their language",
    )
    if not is_chosen:
        can_read_more = token_limit(pretrained, None, None) > limit
        more = "raise max_tokens" if can_read_more else "choose a model for longer texts"
        refuse_many(
            is_confused & is_cut,
            f"since {pretrained.name} reads only their first {limit:,} tokens; remove the beginning that they share, "
            f"{more}, or accept this with --set max_tokens={limit}",
        )
    notes = []
    if is_cut.any():
        reason = "as max_tokens says" if is_chosen else "the model's own length"
        notes.append(f"{is_cut.sum():,} texts are cut to {limit:,} tokens, {reason}")
    if merged := np.sum(is_merged & (is_cut | has_unknown)):
        notes.append(f"{merged:,} texts get the same tokens as a different text")
    return tuple(notes)


def _differs_within(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each row, whether any two rows with its key have different values."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.isin(inverse, inverse[values != values[first][inverse]])
