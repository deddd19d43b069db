"""Contents that hold each item as a record of bytes, without its padding, in memory or in a folder.

A record is the length of each padded part as a 64-bit integer, and then every part's values.
"""

import math
import os
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybench.errors import ReplayBenchError
from replaybench.memory.contents import Contents, with_room
from replaybench.memory.folder import NO_PLACES, RecordFolder
from replaybench.memory.journal import Journal, Rows
from replaybench.memory.padding import Padding


class PackedContents(Contents):
    """Here `tensors` are empty. They only record each part's type, shape and device."""

    def __init__(self, capacity: int | None, journal: Journal, padding: Padding, folder: RecordFolder | None) -> None:
        super().__init__(capacity, journal)
        self.padding, self.folder = padding, folder
        self._entries = NO_PLACES if folder else np.empty(0, object)  # Each slot's place in the folder, or its record.
        # A group number for each part. Parts that were equally wide in every batch share one, and are padded alike.
        self._groups: list[int] = []

    @property
    def places(self) -> np.ndarray:
        """Where in the folder the items are."""
        return self._entries[: self.size]

    def _sample_rows(self) -> list[Rows]:
        return [self._entries]

    def _put_records(self, slots: np.ndarray, records: list[bytes]) -> None:
        if self.folder:
            replaced = self._entries[slots[slots < self.size]]
            self._entries[slots] = self.folder.write(records)
            self.folder.release(replaced)
        else:
            self._entries[slots] = np.array(records, object)

    def _write(self, slots: np.ndarray, tensors: list[Tensor]) -> None:
        headers, parts = [], []
        for tensor, fill in zip(tensors, self.padding.fills(self.structure), strict=True):
            rows = _bytes_of(tensor := tensor.cpu().contiguous())
            if fill is None:
                parts.append(list(rows))
            else:
                headers.append(lengths := self.padding.lengths(tensor, fill).tolist())
                parts.append([row[self.padding.span(n, len(row))] for row, n in zip(rows, lengths, strict=True)])
        header = np.array(headers, "<i8").reshape(len(headers), len(slots)).T
        items = zip(header, *parts, strict=True)
        self._put_records(slots, [b"".join(part.tobytes() for part in item) for item in items])
        kinds = list(zip(self._groups or [0] * len(tensors), (tensor.shape[1:2] for tensor in tensors), strict=True))
        self._groups = [kinds.index(kind) for kind in kinds]

    def _read(self, slots: np.ndarray) -> list[Tensor]:
        fills, entries = self.padding.fills(self.structure), self._entries[slots]
        records = self.folder.read(entries) if self.folder else entries.tolist()
        padded = [part for part, fill in enumerate(fills) if fill is not None]
        header = np.frombuffer(b"".join(record[: 8 * len(padded)] for record in records), "<i8")
        lengths = dict(zip(padded, header.reshape(len(slots), len(padded)).T.tolist(), strict=True))
        starts, tensors = [8 * len(padded)] * len(slots), []
        for part, (kind, fill) in enumerate(zip(self.tensors, fills, strict=True)):
            if fill is None:
                tensor = kind.new_empty((len(slots), *kind.shape[1:]), device="cpu")
            else:
                alike = [n for other in padded if self._groups[other] == self._groups[part] for n in lengths[other]]
                tensor = kind.new_full((len(slots), max(alike, default=0), *kind.shape[2:]), fill, device="cpu")
            for item, row in enumerate(_bytes_of(tensor)):
                used = row if fill is None else row[self.padding.span(lengths[part][item], len(row))]
                used[...] = np.frombuffer(records[item], np.uint8, used.size, starts[item]).reshape(used.shape)
                starts[item] += used.size
            tensors.append(tensor.to(kind.device))
        return tensors

    def _make_room(self, room: int) -> None:
        self._entries = with_room(self._entries, room)

    def _sample_state(self) -> dict[str, Any]:
        if self.folder:
            records = {"folder": os.fspath(self.folder.path), "places": torch.tensor(self.places)}
        else:
            records = _joined(self._entries[: self.size].tolist())
        return {
            "samples": [tensor.new_empty(tensor.shape) for tensor in self.tensors],
            "records": records,
            "pad": {"values": dict(self.padding.values), "side": self.padding.side, "groups": list(self._groups)},
        }

    def _load_samples(self, state: Mapping[str, Any]) -> None:
        self.tensors = [tensor.new_empty((0, *tensor.shape[1:])) for tensor in state["samples"]]
        slots = np.arange(self.size)
        if "folder" in state.get("records", ()):
            assert self.folder is not None
            self._entries, self._groups = state["records"]["places"].cpu().numpy().copy(), state["pad"]["groups"]
            self.folder.check_holds(self._entries)
        elif "records" in state and self.size:
            records, self._groups = _split(state["records"]), state["pad"]["groups"]
            if len(records) == self.size:
                self._make_room(self.size)
                self._put_records(slots, records)
        elif self.size and all(len(tensor) == self.size for tensor in state["samples"]):
            self.padding.check(self.structure, self.tensors)
            self._make_room(self.size)
            self._write(slots, state["samples"])
        self._groups = list(self._groups) or [0] * len(self.tensors)

    def _sample_counts(self) -> set[int]:
        return {len(self._entries)}


def _joined(records: list[bytes]) -> dict[str, Any]:
    content = np.frombuffer(bytearray().join(records), np.uint8)
    ends = torch.tensor([len(record) for record in records], dtype=torch.int64).cumsum(0)
    return {"bytes": torch.from_numpy(content), "ends": ends}


def _split(joined: Mapping[str, Tensor]) -> list[bytes]:
    """Undoes `_joined`. A damaged state, whose ends do not fit its bytes, gives an empty list."""
    content, ends = joined["bytes"].cpu().numpy(), [0, *joined["ends"].tolist()]
    return [content[start:end].tobytes() for start, end in pairwise(ends)] if ends[-1] == len(content) else []


def _bytes_of(tensor: Tensor) -> np.ndarray:
    """A view of a contiguous tensor's memory, shaped (rows, positions, bytes)."""
    shape = len(tensor), math.prod(tensor.shape[1:2]), math.prod(tensor.shape[2:]) * tensor.element_size()
    if not tensor.numel():
        return np.empty(shape, np.uint8)
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().reshape(shape)


def empty_contents(like: Contents, padding: Padding, folder: RecordFolder | None) -> Contents:
    if padding or folder:
        return PackedContents(like.capacity, like.journal, padding, folder)
    return Contents(like.capacity, like.journal)


def contents_like(held: Contents, state: Mapping[str, Any]) -> Contents:
    """Empty contents that can take the state. A buffer that was given no padding takes the state's."""
    saved = Padding(dict(state["pad"]["values"]), state["pad"]["side"]) if "pad" in state else held.padding
    if held.padding and saved != held.padding:
        raise ReplayBenchError(f"the state was saved with {saved}, not {held.padding}")
    if "folder" in state.get("records", ()) and held.folder is None:
        raise ReplayBenchError(f"this state's samples are in a folder; pass storage={state['records']['folder']!r}")
    return empty_contents(held, saved, held.folder)
