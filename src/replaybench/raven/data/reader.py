"""RAVEN, I-RAVEN and RAVEN-FAIR folders, as published or with their panels already shrunk."""

import itertools
import re
from pathlib import Path

from replaybench.data.cache import Store, cached
from replaybench.data.dataset import Dataset, ReadOptions
from replaybench.data.named.search import data_root, places
from replaybench.errors import ReplayBenchError, explaining_os_errors
from replaybench.raven.data.assembly import Entry, assemble, check_count, checked_size
from replaybench.raven.data.configurations import CONFIGURATIONS
from replaybench.raven.data.npz import read_problem

_FILE_NAME = re.compile(r"RAVEN_([0-9]+)_(train|val|test)\.npz")


def read_raven(options: ReadOptions) -> Dataset:
    size = checked_size(options.image_size, default=80)
    check_count(options.per_configuration)
    root = data_root(options)
    with explaining_os_errors("read", root):
        tree = _find_tree(root)
        files = [file for task in range(len(CONFIGURATIONS)) for file in _list(tree, task, options.per_configuration)]

    def build(store: Store) -> Dataset:
        notes = (f"read {tree}, with panels at {size}x{size}",)
        problems = ((entry, *read_problem(path, size)) for entry, path in files)
        return assemble("raven", problems, len(files), size, store, notes)

    return cached(("raven", str(tree), size, options.per_configuration), (path for _, path in files), build)


def _find_tree(root: Path) -> Path:
    """The nearest folder that holds configuration folders."""
    advice = "point --root at the unpacked download, or use --data raven-generated"
    if not root.is_dir():
        raise ReplayBenchError(f"{root} is not a folder; {advice}")
    for _, equally_near in itertools.groupby(places(root), lambda place: len(place.path.parts)):
        trees = [place.path for place in equally_near if any(known.folder in place.folders for known in CONFIGURATIONS)]
        if len(trees) > 1:
            raise ReplayBenchError(f"several RAVEN folders; choose one with --root: {', '.join(map(str, trees))}")
        if trees:
            return trees[0]
    raise ReplayBenchError(f"no RAVEN folders such as {CONFIGURATIONS[0].folder} in {root}; {advice}")


def _list(tree: Path, task: int, limit: int | None) -> list[tuple[Entry, Path]]:
    configuration = CONFIGURATIONS[task]
    folder = tree / configuration.folder
    if not folder.is_dir():
        raise ReplayBenchError(f"{folder}: the {configuration.name} configuration is missing")
    files: dict[int, tuple[Entry, Path]] = {}
    for path in sorted(folder.iterdir()):
        if path.suffix != ".npz" or path.name.startswith("."):
            continue
        match = _FILE_NAME.fullmatch(path.name)
        if not match:
            raise ReplayBenchError(f"{path}: expected a name like RAVEN_0_train.npz, with train, val or test")
        k = int(match[1])
        if k in files:
            raise ReplayBenchError(f"{path}: problem {k} is also in {files[k][1].name}")
        if limit is None or k < limit:
            files[k] = Entry(task, k, match[2]), path
    if not files:
        below = "" if limit is None else f" numbered below {limit}"
        raise ReplayBenchError(f"{folder}: the {configuration.name} configuration has no npz files{below}")
    return [files[k] for k in sorted(files)]
