"""One regime of PGM (Barrett et al., 2018): 1.42 million files in one folder, which is therefore never listed whole."""

import os
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from replaybench.data.cache import Store, cached
from replaybench.data.dataset import Dataset, ReadOptions
from replaybench.data.formats.array_files import read_npz
from replaybench.data.formats.listing import is_litter
from replaybench.data.named.search import MAX_DEPTH, data_root
from replaybench.errors import ReplayBenchError, explaining_os_errors
from replaybench.raven.data.assembly import Entry, assemble, check_count, checked_size
from replaybench.raven.data.configurations import PANEL_SIDE, PANELS
from replaybench.raven.data.npz import check_form, required, target_in

# What a rule can govern, in the order of the stream.
TASKS = ("shape color", "shape number", "shape position", "shape size", "shape type", "line color", "line type")
# Five more columns name the relations.
_RULE_COLUMNS = ("shape", "line", "color", "number", "position", "size", "type")
_TASK_COLUMNS = np.array([[_RULE_COLUMNS.index(word) for word in task.split()] for task in TASKS])
_RULE_KEYS = ("relation_structure_encoded", "meta_matrix")  # The files use the first name, and their README the second.
_SHAPES = {"image": (PANEL_SIDE, PANEL_SIDE, PANELS), "target": (), **dict.fromkeys(_RULE_KEYS, (4, 12))}
_SPLITS = ("train", "val", "test")
_FILE_NAME = re.compile(r"PGM_(.+)_(train|val|test)_(0|[1-9][0-9]{0,8})\.npz")


@dataclass(frozen=True)
class _Regime:
    folder: Path
    name: str
    numbers: dict[str, np.ndarray]  # By split, ascending.

    def path(self, split: str, number: int) -> Path:
        return self.folder / f"PGM_{self.name}_{split}_{number}.npz"


def read_pgm(options: ReadOptions) -> Dataset:
    size, limit = checked_size(options.image_size, default=40), options.per_configuration
    check_count(limit)
    root = data_root(options)
    with explaining_os_errors("read", root):
        regime = _scan(_find_folder(root))

    def build(store: Store) -> Dataset:
        most = sum(min(len(numbers), len(TASKS) * (limit or len(numbers))) for numbers in regime.numbers.values())
        problems = (problem for split in _SPLITS for problem in _problems(regime, split, limit))
        notes = (f"read the {regime.name} regime in {regime.folder}, with panels at {size}x{size}",)
        return assemble("pgm", problems, most, size, store, notes, TASKS)

    paths = (regime.path(split, number) for split in _SPLITS for number in regime.numbers[split])
    return cached(("pgm", str(regime.folder), size, limit), paths, build)


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as scan:
        yield from (entry for entry in scan if not is_litter(entry.name))


def _find_folder(root: Path) -> Path:
    """The nearest folder that holds problems."""
    level = [root] if root.is_dir() else []
    for _ in range(MAX_DEPTH + 1):
        found = [folder for folder in level if any(_FILE_NAME.fullmatch(entry.name) for entry in _entries(folder))]
        if len(found) > 1:
            raise ReplayBenchError(f"several PGM folders; choose one with --root: {', '.join(map(str, found))}")
        if found:
            return found[0]
        below = (Path(entry) for folder in level for entry in _entries(folder) if entry.is_dir())
        level = sorted(folder for folder in below if os.access(folder, os.R_OK | os.X_OK))
    raise ReplayBenchError(f"no files such as PGM_neutral_train_0.npz in {root}; point --root at an unpacked regime")


def _scan(folder: Path) -> _Regime:
    names, numbers = set(), {split: array("i") for split in _SPLITS}
    for entry in _entries(folder):
        if match := _FILE_NAME.fullmatch(entry.name):
            names.add(match[1])
            numbers[match[2]].append(int(match[3]))
        elif entry.name.endswith(".npz"):
            raise ReplayBenchError(
                f"{entry.path}: expected a name like PGM_neutral_train_0.npz, with train, val or test"
            )
    if len(names) > 1:
        raise ReplayBenchError(f"{folder}: mixes the regimes {', '.join(sorted(names))}; give each a folder")
    return _Regime(folder, names.pop(), {split: np.sort(of_split) for split, of_split in numbers.items()})


def _problems(regime: _Regime, split: str, limit: int | None) -> Iterator[tuple[Entry, np.ndarray, int]]:
    kept: Counter[int] = Counter()
    for number in regime.numbers[split]:
        task = _task(path := regime.path(split, number))
        if kept[task] != limit:
            kept[task] += 1
            yield Entry(task, number, split), *_panels_and_target(path)
        elif kept.total() == limit * len(TASKS):
            return


def _task(path: Path) -> int:
    """A problem's task is the last one that any of its rules belongs to, so that no rule is seen before its task."""
    rules = required(path, read_npz(path, _RULE_KEYS.__contains__, partial(_check_header, path)), *_RULE_KEYS)
    tasks = np.flatnonzero(rules[:, _TASK_COLUMNS].all(2).any(0))
    if not len(tasks):
        raise ReplayBenchError(f"{path}: none of its rules governs one of {', '.join(TASKS)}")
    return int(tasks[-1])


def _panels_and_target(path: Path) -> tuple[np.ndarray, int]:
    arrays = read_npz(path, ("image", "target").__contains__, partial(_check_header, path))
    image = required(path, arrays, "image")
    if image.min() < 0 or image.max() > 255:
        raise ReplayBenchError(f"{path}: image has values outside 0 to 255")
    # The files declare the wrong shape: their values lie panel after panel, so transposing would give stripes.
    return image.astype(np.uint8).reshape(PANELS, PANEL_SIDE, PANEL_SIDE), target_in(path, arrays)


def _check_header(path: Path, key: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    check_form(path, key, shape, dtype, _SHAPES[key], kinds="biuf" if key in _RULE_KEYS else "iu")
