"""From full-size problems to a `Dataset`, the same way for read and generated ones."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from replaybench.data.cache import Store
from replaybench.data.dataset import Dataset
from replaybench.data.formats.images import within_room
from replaybench.data.parts import PART_WORDS
from replaybench.data.progress import with_progress
from replaybench.data.raven.configurations import CANDIDATES, CONFIGURATIONS, PANEL_SIDE
from replaybench.errors import ReplayBenchError

_SMALLEST_SIDE = 8


class Entry(NamedTuple):
    """Where a problem belongs."""

    task: int
    k: int
    split: str


def checked_size(size: int | None, default: int) -> int:
    if size is not None and not _SMALLEST_SIDE <= size <= PANEL_SIDE:
        raise ReplayBenchError(f"RAVEN's image size must be from {_SMALLEST_SIDE} to {PANEL_SIDE}, not {size}")
    return size or default


def check_count(per_configuration: int | None) -> None:
    if per_configuration is not None and per_configuration < 1:
        raise ReplayBenchError(f"problems per configuration must be at least 1, not {per_configuration}")


def shrink(panels: np.ndarray, size: int) -> np.ndarray:
    """Average the pixels that each new one covers. Interpolating would step over thin outlines at small sizes."""
    column = Image.fromarray(panels.reshape(-1, PANEL_SIDE))
    if PANEL_SIDE % size == 0:
        column = column.reduce(PANEL_SIDE // size)  # The same filter, faster.
    else:
        column = column.resize((size, size * len(panels)), Image.Resampling.BOX)
    return np.asarray(column).reshape(-1, size, size)


def assemble(
    name: str,
    entries: list[Entry],
    problems: Iterable[tuple[np.ndarray, int]],
    size: int,
    store: Store,
    notes: tuple[str, ...] = (),
) -> Dataset:
    """`problems` gives each entry's panels and target; only one of them is in memory at a time."""
    targets = []

    def blocks() -> Iterator[np.ndarray]:
        for panels, target in with_progress(problems, f"Preparing {name}", len(entries)):
            targets.append(target)
            yield shrink(panels, size)[None]

    x = store(within_room(blocks(), len(entries)))
    return Dataset(
        name=name,
        kind="puzzles",
        x=x,
        y=np.array(targets, np.int64),
        part=np.array([PART_WORDS[entry.split] for entry in entries], np.int8),
        class_names=tuple(map(str, range(CANDIDATES))),
        task=np.array([entry.task for entry in entries], np.int64),
        task_names=tuple(configuration.name for configuration in CONFIGURATIONS),
        notes=notes,
    )
