"""Records in memory-mapped files.

A file holds cells of one size, and a cell holds a record's stamp and then the record. No cell that the last save
names is written to before the next save, so a killed process leaves that save whole.
"""

import gc
import io
import mmap
import os
import pickle
import zlib
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from replaybench.errors import ReplayBenchError
from replaybench.files import write_atomically
from replaybench.selection.arguments import shown

_STAMP = 8  # Bytes. They are all zero in a wiped cell.


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ReplayBenchError(f"storage must be a folder's path, not {shown(path)}")
        self.path = Path(path).expanduser().absolute()
        self.index = self.path / "buffer.pt"
        self.seen = 0  # Samples offered by the last save.
        self._free: dict[int, array[int]] = {}
        self._lock = FileLock(self.path / "buffer.lock", blocking=False, thread_local=False)
        with self._in_words():
            self.path.mkdir(parents=True, exist_ok=True)
            if not self._locked() and not (gc.collect() and self._locked()):  # A buffer lets go when it is collected.
                raise ReplayBenchError(f"another buffer is using {self.path}; delete it, or give each its own folder")

    def _locked(self) -> bool:
        try:
            return bool(self._lock.acquire())
        except Timeout:
            return False

    def close(self) -> None:
        self._lock.release()

    def last_save(self) -> Any:
        try:
            return torch.load(self.index, weights_only=True) if self.index.exists() else None
        except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError) as error:
            raise ReplayBenchError("it is damaged, or is not a buffer's index") from error

    def save(self, state: Mapping[str, Any]) -> None:
        self._flush()
        torch.save(state, content := io.BytesIO())
        write_atomically(self.index, content.getvalue())
        self.seen = state["seen"]

    def keep_only(self, places: np.ndarray) -> None:
        """Every other cell may be written to."""
        with self._in_words():
            self._free = {}
            for size, file in self._files().items():
                is_free = np.ones(file.stat().st_size // size, bool)
                is_free[places[places[:, 0] == size, 1]] = False
                self._free[size] = array("q", np.flatnonzero(is_free)[::-1].tobytes())

    def write(self, records: list[bytes]) -> np.ndarray:
        """Returns each one's place: its cell's size and number, and its own length and stamp."""
        places = np.array([(_cell_size(len(record)), 0, len(record), _stamp_of(record)) for record in records])
        for size in np.unique(places[:, 0]).tolist():
            free, path = self._free.get(size), self._file(size)
            # A full disk is an error here, where writing through a map would kill the process.
            with self._in_words(), path.open("r+b" if path.exists() else "wb") as file:
                new_cells = count(file.seek(0, os.SEEK_END) // size)
                for row in np.flatnonzero(places[:, 0] == size).tolist():
                    places[row, 1] = cell = free.pop() if free else next(new_cells)
                    file.seek(cell * size)
                    file.write((int(places[row, 3]).to_bytes(_STAMP, "little") + records[row]).ljust(size, b"\0"))
        return places

    def release(self, size: int, cell: int) -> None:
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

    def holds(self, places: np.ndarray) -> bool:
        with self._in_words():
            for size in np.unique(places[:, 0]).tolist():
                _, cells, _, stamps = places[places[:, 0] == size].T
                found = self._stamps(size)
                if cells.max() >= len(found) or (found[cells] != stamps).any():
                    return False
        return True

    def wipe_free_cells(self) -> None:
        with self._in_words():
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

    def _stamps(self, size: int) -> np.ndarray:
        if not self._file(size).exists():
            return np.empty(0, np.int64)
        # Not through a map, which would hold a page of every cell at once.
        with self._file(size).open("rb", buffering=0) as file:
            stamps = np.empty(file.seek(0, os.SEEK_END) // size, np.int64)
            for cell in range(len(stamps)):
                file.seek(cell * size)
                stamps[cell] = int.from_bytes(file.read(_STAMP), "little", signed=True)
        return stamps

    def _maps(self, places: np.ndarray) -> Iterator[tuple[int, mmap.mmap]]:
        """A map lasts for one read, so the pages that it touched do not stay with the process."""
        for size in np.unique(places[:, 0]).tolist():
            with (
                self._in_words(),
                self._file(size).open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as cells,
            ):
                yield size, cells

    def _flush(self) -> None:
        with self._in_words():
            for path in self._files().values():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())

    def _file(self, size: int) -> Path:
        return self.path / f"cells-{size}.bin"

    def _files(self) -> dict[int, Path]:
        sizes = {path.stem.removeprefix("cells-"): path for path in self.path.glob("cells-*.bin")}
        return {int(size): path for size, path in sizes.items() if size.isdecimal()}

    @contextmanager
    def _in_words(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ReplayBenchError(f"cannot use {error.filename or self.path}: {error.strerror}") from error


def _cell_size(length: int) -> int:
    """Sizes go up in steps of about 6%, so that there are few files and a freed cell soon fits another record."""
    step = max(16, 1 << (length + _STAMP).bit_length() >> 5)
    return -(-(length + _STAMP) // step) * step


def _stamp_of(record: bytes) -> int:
    return 1 << 32 | zlib.crc32(record)


class FiledRecords:
    """Each slot's place in a folder."""

    def __init__(self, folder: Folder, places: Tensor | None = None) -> None:
        self.folder = folder
        self._places = np.empty((0, 4), np.int64) if places is None else places.cpu().numpy().copy()
        self._is_saved = np.ones(len(self._places), bool)
        self._size = len(self._places)
        if not folder.holds(self._places):
            raise ReplayBenchError(
                f"{folder.path} lacks samples that this state names; a folder keeps those of its own last save only"
            )

    def __len__(self) -> int:
        return self._size

    def get(self, slots: np.ndarray) -> list[bytes]:
        return self.folder.read(self._places[slots])

    def put(self, slots: np.ndarray, records: list[bytes]) -> None:
        places = self.folder.write(records)  # First, since the disk may be full.
        replaced = slots[slots < self._size]
        for size, cell in self._places[replaced[~self._is_saved[replaced]], :2].tolist():
            self.folder.release(size, cell)
        self._size = max(self._size, int(slots.max()) + 1)
        if self._size > len(self._places):
            room = self._size + self._size // 4
            self._places, self._is_saved = np.resize(self._places, (room, 4)), np.resize(self._is_saved, room)
        self._places[slots], self._is_saved[slots] = places, False

    def keep(self, slots: np.ndarray) -> None:
        self._places, self._is_saved, self._size = self._places[slots], self._is_saved[slots], len(slots)

    def mark_saved(self) -> None:
        self._is_saved[:] = True
        self.folder.keep_only(self._places[: self._size])

    def state(self) -> dict[str, Any]:
        return {"folder": os.fspath(self.folder.path), "places": torch.tensor(self._places[: self._size])}
