"""The training, validation and test parts: their names, and splits that cut through no group of rows."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from replaybench.data.dataset import TEST, TRAIN, VALIDATION
from replaybench.randomness import Streams

PART_NAMES = {TRAIN: "train", VALIDATION: "validation", TEST: "test"}
PART_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}

PartFiles = dict[Path, int | None]  # Each file with the part that its name states, if it states one.
Members = Counter[int]  # A group's number of rows in each stratum.


def part_in_name(name: str) -> int | None:
    """The part that a name such as `Test`, `seg_train` or `train-00000-of-00001` mentions, if exactly one."""
    parts = {PART_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in PART_WORDS}
    return parts.pop() if len(parts) == 1 else None


def part_column(parts: Sequence[int], counts: Sequence[int]) -> np.ndarray:
    return np.repeat(np.array(parts, np.int8), counts)


def fixed_draws(purpose: str, count: int) -> np.ndarray:
    """Random numbers that never change.

    They are raw bits, because NumPy may change how it shuffles between versions.
    """
    return Streams(0).at(purpose).bit_generator.random_raw(count)


def last_fifths_as_test(counts: Iterable[int]) -> np.ndarray:
    """The parts of samples that come class by class. A class of two or more has at least one test sample."""
    tested = [(count, max(1, round(count / 5)) if count > 1 else 0) for count in counts]
    return np.concatenate([part_column([TRAIN, TEST], [count - test, test]) for count, test in tested])


def held_out(strata: np.ndarray, groups: np.ndarray, share: float, draws: np.ndarray) -> np.ndarray:
    """True for about `share` of each stratum, and for some of it where the groups allow; never for all of it.

    A stratum is a class within a task. `draws` has a random number for each row, and high ones are taken first.
    """
    strata = np.unique(strata, return_inverse=True)[1]
    _, groups, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    sizes, is_alone = np.bincount(strata), group_sizes[groups] == 1
    order = np.argsort(draws, kind="stable")[::-1]
    alone, together = order[is_alone[order]], order[~is_alone[order]]
    members: dict[int, Members] = defaultdict(Counter)
    for group, stratum in zip(groups[together].tolist(), strata[together].tolist(), strict=True):
        members[group][stratum] += 1
    # Groups are ordered by their first row's draw. Ordering by the highest draw would favour large groups.
    turns = draws[np.unique(groups, return_index=True)[1]].tolist()
    members = dict(sorted(members.items(), key=lambda item: turns[item[0]], reverse=True))

    spare = np.bincount(strata[alone], minlength=len(sizes))
    held = np.isin(groups, _chosen_groups(members, sizes.tolist(), spare.tolist(), share))
    # Rows that are in no group fill the rest of each stratum's share.
    wanted = np.minimum(np.maximum(1, np.round(share * sizes)), sizes - 1)
    lacking = wanted - np.bincount(strata[held], minlength=len(sizes))
    alone = alone[np.argsort(strata[alone], kind="stable")]
    places = np.arange(len(alone)) - np.searchsorted(strata[alone], strata[alone])
    held[alone[places < lacking[strata[alone]]]] = True
    return held


def _chosen_groups(members: dict[int, Members], sizes: list[int], spare: list[int], share: float) -> list[int]:
    """The groups to hold out. `spare` counts each stratum's rows that are in no group."""
    wanted = [share * (size - alone) for size, alone in zip(sizes, spare, strict=True)]
    taken = [0] * len(sizes)
    chosen: set[int] = set()

    def take(group: int) -> None:
        if all(taken[stratum] + count < sizes[stratum] for stratum, count in members[group].items()):
            chosen.add(group)
            for stratum, count in members[group].items():
                taken[stratum] += count

    for group, counts in members.items():
        # Take the group if that brings the held-out counts nearer to the wanted ones, by squared distance.
        if sum(n * (n + 2 * (taken[at] - wanted[at])) / sizes[at] for at, n in counts.items()) < 0:
            take(group)
    for group in sorted(members, key=lambda group: members[group].total()):
        if any(not taken[stratum] and not spare[stratum] for stratum in members[group]):
            take(group)
    return sorted(chosen)
