"""Contents that hold each item as a record of bytes, without its padding, in memory or in a folder.

A record is the length of each padded part as a 64-bit integer, and then every part's values.
"""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybench.errors import ReplayBenchError
from replaybench.memory.contents import Contents
from replaybench.memory.folder import FiledRecords, Folder
from replaybench.memory.padding import Padding


class HeldRecords:
    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self._records: list[bytes] = []
        if state is not None:
            content, ends = state["bytes"].cpu().numpy(), [0, *state["ends"].tolist()]
            if ends[-1] == len(content):
                self._records = [content[start:end].tobytes() for start, end in pairwise(ends)]

    def __len__(self) -> int:
        return len(self._records)

    def get(self, slots: np.ndarray) -> list[bytes]:
        return [self._records[slot] for slot in slots.tolist()]

    def put(self, slots: np.ndarray, records: list[bytes]) -> None:
        self._records += [b""] * (int(slots.max()) + 1 - len(self))
        for slot, record in zip(slots.tolist(), records, strict=True):
            self._records[slot] = record

    def keep(self, slots: np.ndarray) -> None:
        self._records = self.get(slots)

    def state(self) -> dict[str, Any]:
        content = np.frombuffer(bytearray().join(self._records), np.uint8)
        ends = torch.tensor([len(record) for record in self._records], dtype=torch.int64).cumsum(0)
        return {"bytes": torch.from_numpy(content), "ends": ends}


class PackedContents(Contents):
    """Its `tensors` have no rows, and give only each part's type and shape."""

    def __init__(self, capacity: int | None, padding: Padding, folder: Folder | None) -> None:
        super().__init__(capacity)
        self.padding, self.folder = padding, folder
        self.records: HeldRecords | FiledRecords = FiledRecords(folder) if folder else HeldRecords()
        # Parts that were equally wide in every batch share a number, and come back equally wide.
        self._groups: list[int] = []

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
        self.records.put(
            slots, [b"".join(part.tobytes() for part in item) for item in zip(header, *parts, strict=True)]
        )
        kinds = list(zip(self._groups or [0] * len(tensors), (tensor.shape[1:2] for tensor in tensors), strict=True))
        self._groups = [kinds.index(kind) for kind in kinds]

    def _read(self, slots: np.ndarray) -> list[Tensor]:
        fills, records = self.padding.fills(self.structure), self.records.get(slots)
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
                own = row if fill is None else row[self.padding.span(lengths[part][item], len(row))]
                own[...] = np.frombuffer(records[item], np.uint8, own.size, starts[item]).reshape(own.shape)
                starts[item] += own.size
            tensors.append(tensor)
        return tensors

    def _make_room(self, room: int) -> None:
        pass

    def _keep(self, slots: np.ndarray) -> None:
        self.records.keep(slots)

    def _sample_state(self) -> dict[str, Any]:
        return {
            "samples": [tensor.new_empty(tensor.shape, device="cpu") for tensor in self.tensors],
            "records": self.records.state(),
            "pad": {"values": dict(self.padding.values), "side": self.padding.side, "groups": list(self._groups)},
        }

    def _load_samples(self, state: Mapping[str, Any]) -> None:
        self.tensors = [tensor.new_empty((0, *tensor.shape[1:])) for tensor in state["samples"]]
        if "folder" in state.get("records", ()):
            assert self.folder is not None
            self.records, self._groups = FiledRecords(self.folder, state["records"]["places"]), state["pad"]["groups"]
        elif "records" in state and self.size:
            held, self._groups = HeldRecords(state["records"]), state["pad"]["groups"]
            if len(held) == self.size:
                self.records.put(np.arange(self.size), held.get(np.arange(self.size)))
        elif self.size and all(len(tensor) == self.size for tensor in state["samples"]):
            self.padding.check(self.structure, self.tensors)
            self._write(np.arange(self.size), state["samples"])
        self._groups = list(self._groups) or [0] * len(self.tensors)

    def _sample_counts(self) -> set[int]:
        return {len(self.records)}


def _bytes_of(tensor: Tensor) -> np.ndarray:
    """A contiguous tensor's own memory, shaped (rows, positions, bytes)."""
    shape = len(tensor), math.prod(tensor.shape[1:2]), math.prod(tensor.shape[2:]) * tensor.element_size()
    if not tensor.numel():
        return np.empty(shape, np.uint8)
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().reshape(shape)


def empty_contents(capacity: int | None, padding: Padding, folder: Folder | None) -> Contents:
    return PackedContents(capacity, padding, folder) if padding or folder else Contents(capacity)


def contents_like(own: Contents, state: Mapping[str, Any]) -> Contents:
    """Empty contents that can take the state. A buffer that was given no padding takes the state's."""
    saved = Padding(dict(state["pad"]["values"]), state["pad"]["side"]) if "pad" in state else own.padding
    if own.padding and saved != own.padding:
        raise ReplayBenchError(f"the state was saved with {saved}, not {own.padding}")
    if "folder" in state.get("records", ()) and own.folder is None:
        raise ReplayBenchError(f"this state's samples are in a folder; pass storage={state['records']['folder']!r}")
    return empty_contents(own.capacity, saved, own.folder)
