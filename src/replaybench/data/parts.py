"""The training, validation and test parts: their names, and the split of a source that has none."""

import re
from collections.abc import Sequence

import numpy as np

from replaybench.data.dataset import TEST, TRAIN, VALIDATION
from replaybench.randomness import Streams

PART_NAMES = {TRAIN: "train", VALIDATION: "validation", TEST: "test"}
PART_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


def part_in_name(name: str) -> int | None:
    """The part that a name such as `Test`, `seg_train` or `train-00000-of-00001` mentions, if exactly one."""
    parts = {PART_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in PART_WORDS}
    return parts.pop() if len(parts) == 1 else None


def part_column(parts: Sequence[int], counts: Sequence[int]) -> np.ndarray:
    return np.repeat(np.array(parts, np.int8), counts)


def fixed_draws(purpose: str, count: int) -> np.ndarray:
    """Raw bits, because NumPy may change how it shuffles between versions."""
    return Streams(0).at(purpose).bit_generator.random_raw(count)


def split_by_group(groups: np.ndarray, shuffle: bool = True) -> np.ndarray:
    """TEST for a fifth of each group, and at least one of two; TRAIN for the rest. Unshuffled, the last fifth."""
    counts = np.unique(groups, return_counts=True)[1]
    draws = fixed_draws("test split", len(groups)) if shuffle else np.arange(len(groups))
    order = np.lexsort((draws, groups))
    part = np.full(len(groups), TRAIN, np.int8)
    for end, count in zip(counts.cumsum(), counts, strict=True):
        if count > 1:
            part[order[end - max(1, round(count / 5)) : end]] = TEST
    return part
