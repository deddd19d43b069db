"""Records in memory-mapped files.

A file holds cells of one size. A cell holds a stamp, which is a checksum that is never zero, and then the record.
A record's place is four numbers: its cell's size and number, and the record's length and stamp. A save writes the
index, which lists the places. No cell in the index is written to before the next save, so a killed process leaves
the last save whole.
"""

import gc
import io
import mmap
import os
import pickle
import zlib
from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from replaybench.errors import ReplayBenchError, explaining_os_errors, shown
from replaybench.files import write_atomically
from replaybench.tensor_files import as_bytes

_STAMP = 8  # Bytes. They are all zero in a wiped cell.
NO_PLACES = np.empty((0, 4), np.int64)


class RecordFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ReplayBenchError(f"storage must be a folder's path, not {shown(path)}")
        self.path = Path(path).expanduser().absolute()
        self.index = self.path / "buffer.pt"
        self.seen = 0  # How many samples had been offered at the last save.
        self._wipe_is_due = self.path / "wipe-is-due"  # This flag is a file, so that it outlasts a killed process.
        self._free: dict[int, array[int]] = {}
        self._saved: dict[int, np.ndarray] = {}  # For each size, the sorted cells that the index on disk may name.
        self._lock = FileLock(self.path / "buffer.lock", blocking=False, thread_local=False)
        with explaining_os_errors("use", self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            # An unreachable buffer holds its lock until it is garbage-collected.
            if not self._try_lock() and not (gc.collect() and self._try_lock()):
                raise ReplayBenchError(
                    f"another buffer, in this process or another, has {self.path} open; "
                    "carry on with that buffer, wait until its program ends, or give this one another storage= folder"
                )

    def _try_lock(self) -> bool:
        try:
            return bool(self._lock.acquire())
        except Timeout:
            return False

    def close(self) -> None:
        self._lock.release()

    def last_save(self) -> Any:
        try:
            return torch.load(self.index, _where_saved_or_on_cpu, weights_only=True) if self.index.exists() else None
        except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError) as error:
            raise ReplayBenchError("it is damaged, or is not a buffer's index") from error

    def save(self, state: Mapping[str, Any], places: np.ndarray) -> None:
        content = _loadable(state)
        self._flush()
        # Until the index is known to be replaced, the cells of both saves must stay as they are.
        before, after = self._saved, _cells_by_size(places)
        self._saved = before | {size: np.union1d(cells, before.get(size, cells)) for size, cells in after.items()}
        try:
            write_atomically(self.index, content)
        except ReplayBenchError:
            self._saved = before
            raise
        self._flush_directory()
        self.take_as_saved(places, state["seen"])

    def take_as_saved(self, places: np.ndarray, seen: int) -> None:
        self._saved, self.seen = _cells_by_size(places), seen
        self._find_free_cells(places)

    def reclaim(self, places: np.ndarray) -> None:
        """Frees the cells that a failed change wrote. If it filled the disk, the next save needs that room."""
        self._free = {}
        with suppress(OSError, ReplayBenchError):  # Unused cells do no harm, and the next save finds them.
            for size, file in self._files().items():
                length = size * (int(self._used_cells(size, places).max(initial=-1)) + 1)
                if length < file.stat().st_size:
                    os.truncate(file, length)
            self._find_free_cells(places)

    def _used_cells(self, size: int, places: np.ndarray) -> np.ndarray:
        held = places[places[:, 0] == size, 1]
        return np.concatenate([held, self._saved.get(size, held)])

    def _find_free_cells(self, places: np.ndarray) -> None:
        free = {}
        with explaining_os_errors("use", self.path):
            for size, file in self._files().items():
                cells = np.arange(file.stat().st_size // size, dtype=np.int64)
                free[size] = array("q", cells[~np.isin(cells, self._used_cells(size, places))][::-1].tobytes())
        self._free = free

    def write(self, records: list[bytes]) -> np.ndarray:
        """Returns each record's place."""
        places = np.array([(_cell_size(len(record)), 0, len(record), _stamp_of(record)) for record in records])
        for size in np.unique(places[:, 0]).tolist():
            free, path = self._free.get(size), self._file(size)
            # On a full disk a plain write raises an error, whereas a write through mmap would kill the process.
            with explaining_os_errors("use", self.path), path.open("r+b" if path.exists() else "wb") as file:
                new_cells = count(file.seek(0, os.SEEK_END) // size)
                for row in np.flatnonzero(places[:, 0] == size).tolist():
                    places[row, 1] = cell = free.pop() if free else next(new_cells)
                    file.seek(cell * size)
                    file.write((int(places[row, 3]).to_bytes(_STAMP, "little") + records[row]).ljust(size, b"\0"))
        return places

    def release(self, places: np.ndarray) -> None:
        """Frees these cells, except those in the saved index. A place of all zeros is an empty slot, and is skipped."""
        for size, cell in places[places[:, 0] > 0, :2].tolist():
            saved = self._saved.get(size)
            if saved is None or saved.take(saved.searchsorted(cell), mode="clip") != cell:
                self._free.setdefault(size, array("q")).append(cell)

    def read(self, places: np.ndarray) -> list[bytes]:
        records = [b""] * len(places)
        for size, cells in self._maps(places):
            for row in np.flatnonzero(places[:, 0] == size):
                _, cell, length, stamp = places[row].tolist()
                records[row] = cells[cell * size + _STAMP : cell * size + _STAMP + length]
                if _stamp_of(records[row]) != stamp:
                    raise ReplayBenchError(f"{self._file(size)} is damaged")
        return records

    def check_holds(self, places: np.ndarray) -> None:
        with explaining_os_errors("use", self.path):
            for size in np.unique(places[:, 0]).tolist():
                _, cells, _, stamps = places[places[:, 0] == size].T
                found = self._stamps(size)
                if cells.max() >= len(found) or (found[cells] != stamps).any():
                    raise ReplayBenchError(
                        f"{self.path} lacks samples that this state names; a folder keeps those of its last save only"
                    )

    def plan_wipe(self) -> None:
        with explaining_os_errors("use", self.path):
            self._wipe_is_due.touch()

    def wipe_if_due(self) -> None:
        """Overwrites the free cells with zeros. Straight after a save, every cell outside the index is free."""
        if not self._wipe_is_due.exists():
            return
        with explaining_os_errors("use", self.path):
            for size, free in self._free.items():
                stamps = self._stamps(size)
                with self._file(size).open("r+b") as file:
                    file.truncate(len(stamps) * size)  # A killed process may have left part of a cell.
                    for start in (cell * size for cell in free if stamps[cell]):
                        # The stamp goes last, so that an interrupted wipe is taken up again.
                        for offset, length in ((_STAMP, size - _STAMP), (0, _STAMP)):
                            file.seek(start + offset)
                            file.write(bytes(length))
            for leftover in self.path.glob(f".{self.index.name}.*.partial"):
                leftover.unlink()
            self._flush()
            self._wipe_is_due.unlink()

    def _stamps(self, size: int) -> np.ndarray:
        if not self._file(size).exists():
            return np.empty(0, np.int64)
        # Plain reads, since mmap would keep a page of every cell in memory at once.
        with self._file(size).open("rb", buffering=0) as file:
            stamps = np.empty(file.seek(0, os.SEEK_END) // size, np.int64)
            for cell in range(len(stamps)):
                file.seek(cell * size)
                stamps[cell] = int.from_bytes(file.read(_STAMP), "little", signed=True)
        return stamps

    def _maps(self, places: np.ndarray) -> Iterator[tuple[int, mmap.mmap]]:
        """Each file is mapped for one read only, so that the pages read do not stay in the process's memory."""
        for size in np.unique(places[:, 0]).tolist():
            with (
                explaining_os_errors("use", self.path),
                self._file(size).open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as cells,
            ):
                yield size, cells

    def _flush(self) -> None:
        with explaining_os_errors("use", self.path):
            for path in self._files().values():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())

    def _flush_directory(self) -> None:
        """Makes the index's renaming durable. A power cut could otherwise restore an index with reused cells."""
        with suppress(OSError):  # Windows and some network disks cannot flush a folder.
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _file(self, size: int) -> Path:
        return self.path / f"cells-{size}.bin"

    def _files(self) -> dict[int, Path]:
        sizes = {path.stem.removeprefix("cells-"): path for path in self.path.glob("cells-*.bin")}
        return {int(size): path for size, path in sizes.items() if size.isdecimal()}


def _cell_size(length: int) -> int:
    """The size of cell for a record. Steps of about 6% keep the files few, and let a freed cell be reused soon."""
    step = max(16, 1 << (length + _STAMP).bit_length() >> 5)
    return -(-(length + _STAMP) // step) * step


def _stamp_of(record: bytes) -> int:
    return 1 << 32 | zlib.crc32(record)


def _cells_by_size(places: np.ndarray) -> dict[int, np.ndarray]:
    return {size: np.sort(places[places[:, 0] == size, 1]) for size in np.unique(places[:, 0]).tolist()}


def _loadable(state: Mapping[str, Any]) -> bytes:
    """The state as bytes, after a trial load, so that an unreadable save never replaces a good one."""
    try:
        content = as_bytes(state)
        torch.load(io.BytesIO(content), "cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise ReplayBenchError(
            "this buffer cannot be saved as plain data; give its batches strings or ints as keys, and plain tensors"
        ) from error
    return content


def _where_saved_or_on_cpu(storage: Any, device: str) -> Any:
    """A folder that was filled from a GPU must open on a machine without one. None leaves the choice to torch."""
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError):
        return storage
    return None
