"""What a buffer holds: copies of samples, a few numbers about each, and counters."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybench.errors import ReplayBenchError
from replaybench.memory import samples
from replaybench.memory.policies import DROP

_FIRST_ROOM = 1024


class Contents:
    def __init__(self, capacity: int | None) -> None:
        self.capacity = capacity
        self.size = 0
        self.seen = 0
        self.draws = 0
        self.may_lack_scores = True
        self.structure: Any = None
        self.tensors: list[Tensor] = []
        self.columns: dict[str, np.ndarray] = {name: np.empty(0, np.int64) for name in ("id", "label", "priority")}
        self.notes: dict[int, list[int]] = {}

    def unpack(self, batch: Any) -> tuple[Any, list[Tensor]]:
        """The batch's structure and tensors, or an error if they do not fit those already stored."""
        structure = self.structure if self.tensors else samples.outline(batch)
        tensors = samples.leaves(batch, structure)
        for stored, new in zip(self.tensors, tensors, strict=False):
            if stored.dtype != new.dtype or stored.shape[1:] != new.shape[1:]:
                raise ReplayBenchError(
                    f"the buffer holds {stored.dtype} samples of shape {tuple(stored.shape[1:])}, "
                    f"but this batch has {new.dtype} of shape {tuple(new.shape[1:])}"
                )
        return structure, tensors

    def put(self, slots: np.ndarray, structure: Any, tensors: list[Tensor], columns: dict[str, np.ndarray]) -> None:
        # A later item replaces an earlier one that was given the same slot.
        places = {slot: row for row, slot in enumerate(slots.tolist()) if slot != DROP}
        if places:
            taken, rows = (np.fromiter(part, np.int64) for part in (places.keys(), places.values()))
            if not self.tensors:
                self.structure, self.tensors = structure, [tensor[:0] for tensor in tensors]
                self.columns = {name: values[:0] for name, values in columns.items()}
            self._grow_to(max(self.size, max(places) + 1))
            for stored, new in zip(self.tensors, samples.rows_of(tensors, rows), strict=True):
                samples.write(stored, taken, new)
            for name, values in self.columns.items():
                values[taken] = columns[name][rows]
            self.may_lack_scores |= bool(np.isnan(columns["score"][0]))
        self.seen += len(slots)

    def read(self, slots: np.ndarray) -> Any:
        return samples.read(self.structure, self.tensors, slots)

    def _grow_to(self, size: int) -> None:
        if size > len(self.columns["id"]):
            room = self.capacity or max(_FIRST_ROOM, 2 * size)
            grown = [tensor.new_empty((room, *tensor.shape[1:])) for tensor in self.tensors]
            for new, old in zip(grown, self.tensors, strict=True):
                new[: self.size] = old[: self.size]
            self.tensors = grown
            self.columns = {name: np.resize(values, room) for name, values in self.columns.items()}
        self.size = size

    def state(self) -> dict[str, Any]:
        return {
            "seen": self.seen,
            "draws": self.draws,
            "structure": samples.to_plain(self.structure),
            "samples": [tensor[: self.size].clone() for tensor in self.tensors],
            "columns": {name: torch.tensor(values[: self.size]) for name, values in self.columns.items()},
            "notes": {label: list(note) for label, note in self.notes.items()},
        }

    @classmethod
    def from_state(cls, capacity: int | None, state: Mapping[str, Any]) -> "Contents":
        contents = cls(capacity)
        contents.seen, contents.draws = int(state["seen"]), int(state["draws"])
        contents.notes = {int(label): list(note) for label, note in state["notes"].items()}
        if state["samples"]:
            contents.structure = samples.from_plain(state["structure"])
            contents.tensors = [tensor.clone() for tensor in state["samples"]]
            contents.columns = {name: values.cpu().numpy().copy() for name, values in state["columns"].items()}
            contents.size = len(contents.columns["id"])
        if contents.size != min(contents.seen, capacity or contents.seen) or not contents._is_whole():
            raise ReplayBenchError("this buffer state is damaged: its parts do not fit together")
        return contents

    def _is_whole(self) -> bool:
        lengths = {tensor.shape[0] for tensor in self.tensors} | {len(values) for values in self.columns.values()}
        return not self.tensors or (
            lengths == {self.size}
            and self.columns.keys() - {"label"} == {"id", "task", "uses", "last_used", "score", "priority"}
            and samples.count_leaves(self.structure) == len(self.tensors)
        )
