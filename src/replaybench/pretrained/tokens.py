"""Texts as rows of a model's tokens."""

from dataclasses import replace

import numpy as np

from replaybench.data.cache import Store, cached
from replaybench.data.dataset import Dataset
from replaybench.data.progress import with_progress
from replaybench.errors import ReplayBenchError
from replaybench.pretrained.backbones import recipe_of
from replaybench.pretrained.hub import Pretrained
from replaybench.pretrained.loading import quietly, refuse_other_input, token_limit, tokenizer_of

_VERSION = 1
_BLOCK = 1000


def tokenized(source: Dataset, pretrained: Pretrained, max_tokens: int | None, default: int) -> Dataset:
    """Rows are as wide as the longest text needs, and filled up on the right with -1."""

    def build(store: Store) -> Dataset:
        refuse_other_input(pretrained, "text")
        limit = token_limit(pretrained, max_tokens, default)
        if limit <= (markers := tokenizer_of(pretrained).num_special_tokens_to_add()):
            raise ReplayBenchError(f"max_tokens={limit} leaves no room beside {pretrained.name}'s {markers} markers")
        starts = with_progress(range(0, len(source.x), _BLOCK), "Tokenizing")
        blocks = [_block(source.take(slice(start, start + _BLOCK)), pretrained, limit) for start in starts]
        width, cut = max(rows.shape[1] for rows, _ in blocks), sum(count for _, count in blocks)
        x = store(np.pad(rows, ((0, 0), (0, width - rows.shape[1])), constant_values=-1) for rows, _ in blocks)
        notes = (f"{cut:,} texts are cut to {limit} tokens; max_tokens changes that",) if cut else ()
        return replace(source, kind="tokens", x=x, notes=notes, checksum="")

    identity = ("tokens", _VERSION, source.name, source.checksum, pretrained.revision, max_tokens, default)
    dataset = cached(identity, [], build)
    return replace(dataset, notes=source.notes + dataset.notes)


def _block(encoded: np.ndarray, pretrained: Pretrained, limit: int) -> tuple[np.ndarray, int]:
    """The rows, and how many of them were cut."""
    tokenizer, lowers_case = tokenizer_of(pretrained), recipe_of(pretrained).lowers_case
    texts = [text.decode().strip() for text in encoded]
    texts = [text.lower() for text in texts] if lowers_case else texts
    with quietly(pretrained, "tokenize the texts"):
        tokens = tokenizer(texts)["input_ids"]
        too_long = [index for index, own in enumerate(tokens) if len(own) > limit]
        for index in too_long:
            tokens[index] = tokenizer(texts[index], truncation=True, max_length=limit)["input_ids"]
    tokens = [own or [tokenizer.eos_token_id or 0] for own in tokens]  # An empty row would have no mean.
    rows = np.full((len(tokens), max(map(len, tokens))), -1, np.int32)
    for row, own in zip(rows, tokens, strict=True):
        row[: len(own)] = own
    return rows, len(too_long)
