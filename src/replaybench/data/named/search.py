"""Where named data sets are looked for."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from replaybench.data.cache import cache_folder
from replaybench.data.dataset import ReadOptions
from replaybench.data.formats.listing import list_folder
from replaybench.errors import ReplayBenchError

MAX_DEPTH = 4


@dataclass(frozen=True)
class Place:
    path: Path
    folders: list[str]
    files: list[str]


def data_root(options: ReadOptions) -> Path:
    root = Path(options.root or os.environ.get("REPLAYBENCH_DATA") or cache_folder()).expanduser().resolve()
    if root.exists() and not root.is_dir():
        raise ReplayBenchError(f"{root}: is a file; --root and REPLAYBENCH_DATA name the folder that holds the data")
    return root


def places(root: Path) -> Iterator[Place]:
    """The root and its subfolders, nearest first."""
    waiting = deque([(root, 0)] if root.is_dir() else [])
    while waiting:
        path, depth = waiting.popleft()
        try:
            folders, files = list_folder(path)
        except ReplayBenchError:
            if path == root:
                raise
            continue  # Someone else's folder on a shared disk.
        yield Place(path, folders, files)
        if depth < MAX_DEPTH:
            waiting.extend((path / name, depth + 1) for name in folders)
