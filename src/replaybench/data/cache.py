"""Decode a source once into a memory-mapped file that all processes share."""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock
from pydantic import TypeAdapter

from replaybench.data.dataset import Dataset
from replaybench.data.intake import Intake
from replaybench.data.limits import GIB, MAX_UNPACKED_BYTES, check_bytes
from replaybench.errors import ReplayBenchError, explaining_os_errors

FORMAT = 6
_COLUMNS = ("y", "part", "task", "level", "targets", "groups")
_DESCRIBED = ("name", "kind", "class_names", "task_names", "target", "target_names", "columns", "notes", "checksum")
_INTAKE = TypeAdapter(Intake)

Store = Callable[[Iterable[np.ndarray]], np.ndarray]


def cache_folder() -> Path:
    return Path(os.environ.get("REPLAYBENCH_CACHE") or platformdirs.user_cache_dir("replaybench")).expanduser()


def check_disk(origin: object, needed: int, advice: str = "") -> None:
    """Refuses what the cache's disk has no room for."""
    folder = cache_folder().absolute()
    free = shutil.disk_usage(next(filter(os.path.exists, (folder, *folder.parents)))).free
    if needed > free:
        room = f"{needed / GIB:,.1f} GiB in {folder}, where {free / GIB:,.1f} GiB are free"
        raise ReplayBenchError(f"{origin}: needs {room}{advice}")


def check_room(size: int, resizable: bool = True) -> None:
    """Refuses decoded samples that would pass the limit or fill the disk."""
    remedy = "; choose a smaller --image-size" if resizable else "; use fewer samples"
    check_bytes("the decoded data set", size, MAX_UNPACKED_BYTES, remedy)
    check_disk("the decoded data set", size, f"{remedy}, or set REPLAYBENCH_CACHE to a folder on a larger disk")


def within_room(blocks: Iterable[np.ndarray], count: int) -> Iterator[np.ndarray]:
    """Passes the blocks on, after checking from the first that `count` such samples will fit the cache."""
    for number, block in enumerate(blocks):
        if not number:
            check_room(count * block[:1].nbytes, resizable=block.ndim == 4)
        yield block


def cached(
    identity: object, sources: Iterable[Path], build: Callable[[Store], Dataset], linked: Sequence[Path] = ()
) -> Dataset:
    """The data set that `build` makes, rebuilt only when a source file changes.

    `identity` names the source and the options, by its repr. `build` calls the store that it is given once, with
    blocks of samples shaped (n, ...); it gets back the mapped `x`. Only one block is in memory at a time.
    Source files that only `build` can discover, such as the images that a table lists, it appends to `linked`.
    """
    folder = cache_folder().absolute() / "decoded" / hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
    stamp = _stamp(sources)
    with explaining_os_errors("use", folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not _is_current(folder, stamp):
                _rebuild(folder, stamp, build, linked)
            return open_entry(folder)


def open_entry(folder: Path) -> Dataset:
    meta = json.loads((folder / "meta.json").read_text(encoding="utf-8"))
    with np.load(folder / "columns.npz") as stored:
        columns = {name: stored[name] for name in stored.files}
    x = np.memmap(folder / meta["samples"], meta["dtype"], "r", shape=tuple(meta["shape"]))
    described = {name: _with_tuples(meta[name]) for name in _DESCRIBED}
    return Dataset(x=x, folder=folder, intake=_INTAKE.validate_python(meta["intake"]), **columns, **described)


def _with_tuples(value: Any) -> Any:
    """JSON gives lists where the data set had tuples."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _stamp(sources: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    with explaining_os_errors("read", "the data"):
        for path in sources:
            stat = path.stat()
            digest.update(os.fsencode(f"{path}|{stat.st_size}|{stat.st_mtime_ns}|{stat.st_ctime_ns}\n"))
    return digest.hexdigest()


def _is_current(folder: Path, stamp: str) -> bool:
    try:
        meta = json.loads((folder / "meta.json").read_text(encoding="utf-8"))
        whole = meta["written"] == _sizes_and_times(folder / meta["samples"])
        same = meta["format"] == FORMAT and meta["stamp"] == stamp
        return whole and same and meta["linked_stamp"] == _stamp(map(Path, meta["linked"]))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _sizes_and_times(samples: Path) -> list[list[int]]:
    return [[stat.st_size, stat.st_mtime_ns] for stat in map(Path.stat, (samples, samples.with_name("columns.npz")))]


def _rebuild(folder: Path, stamp: str, build: Callable[[Store], Dataset], linked: Sequence[Path]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    # Windows can neither delete nor overwrite a file that is still mapped. A later rebuild removes it.
    samples = next(path for n in itertools.count() if not (path := folder / f"x{n or ''}.bin").exists())
    try:
        dataset = build(lambda blocks: _write_blocks(samples, blocks))
        columns = {name: getattr(dataset, name) for name in _COLUMNS if getattr(dataset, name) is not None}
        np.savez(folder / "columns.npz", **columns)
        meta = {name: getattr(dataset, name) for name in _DESCRIBED}
        meta |= {"format": FORMAT, "stamp": stamp, "samples": samples.name, "written": _sizes_and_times(samples)}
        meta |= {"shape": dataset.x.shape, "dtype": dataset.x.dtype.str, "intake": asdict(dataset.intake)}
        meta |= {"linked": [str(path) for path in linked], "linked_stamp": _stamp(linked)}
        # This is written last, so an entry without it is known to be unfinished.
        (folder / "meta.json").write_text(json.dumps(meta), encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _write_blocks(path: Path, blocks: Iterable[np.ndarray]) -> np.ndarray:
    count = 0
    with path.open("wb") as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block).data)
            count += len(block)
    if not count:
        raise ReplayBenchError("the data set holds no samples")
    return np.memmap(path, block.dtype, "r", shape=(count, *block.shape[1:]))
