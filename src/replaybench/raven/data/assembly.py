"""From problems to a `Dataset`, the same way for read and generated ones."""

from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from replaybench.data.cache import Store, within_room
from replaybench.data.dataset import Dataset
from replaybench.data.parts import PART_WORDS
from replaybench.data.progress import with_progress
from replaybench.errors import ReplayBenchError
from replaybench.raven.data.configurations import CANDIDATES, CONFIGURATIONS, PANEL_SIDE

_SMALLEST_SIDE = 8
_CONFIGURATION_NAMES = tuple(configuration.name for configuration in CONFIGURATIONS)


class Entry(NamedTuple):
    """Where a problem belongs."""

    task: int
    k: int
    split: str


def checked_size(size: int | None, default: int) -> int:
    if size is not None and not _SMALLEST_SIDE <= size <= PANEL_SIDE:
        raise ReplayBenchError(f"a puzzle's image size must be from {_SMALLEST_SIDE} to {PANEL_SIDE}, not {size}")
    return size or default


def check_count(per_configuration: int | None) -> None:
    if per_configuration is not None and per_configuration < 1:
        raise ReplayBenchError(f"problems per configuration must be at least 1, not {per_configuration}")


def shrink(panels: np.ndarray, size: int) -> np.ndarray:
    """Average the pixels that each new one covers. Interpolating would step over thin outlines at small sizes."""
    side = panels.shape[-1]
    column = Image.fromarray(panels.reshape(-1, side))
    if side % size == 0:
        column = column.reduce(side // size)  # The same filter, faster.
    else:
        column = column.resize((size, size * len(panels)), Image.Resampling.BOX)
    return np.asarray(column).reshape(-1, size, size)


def assemble(
    name: str,
    problems: Iterable[tuple[Entry, np.ndarray, int]],
    most: int,
    size: int,
    store: Store,
    notes: tuple[str, ...] = (),
    task_names: tuple[str, ...] = _CONFIGURATION_NAMES,
) -> Dataset:
    """Stores the problems one at a time.

    Each is an entry, its panels and its target, and `most` bounds their number.
    """
    targets, parts, tasks = array("b"), array("b"), array("b")

    def blocks() -> Iterator[np.ndarray]:
        for entry, panels, target in with_progress(problems, f"Preparing {name}", most):
            targets.append(target)
            parts.append(PART_WORDS[entry.split])
            tasks.append(entry.task)
            yield shrink(panels, size)[None]

    x = store(within_room(blocks(), most))
    return Dataset(
        name=name,
        kind="puzzles",
        x=x,
        y=np.array(targets, np.int64),
        part=np.array(parts, np.int8),
        class_names=tuple(map(str, range(CANDIDATES))),
        task=np.array(tasks, np.int64),
        task_names=task_names,
        notes=notes,
    )
