"""What a buffer holds: copies of samples, a few numbers about each, and counters."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybench.errors import ReplayBenchError
from replaybench.memory import samples
from replaybench.memory.folder import RecordFolder
from replaybench.memory.ids import Digests, IdSet, digest_of
from replaybench.memory.journal import Journal, Rows, read_rows, write_rows
from replaybench.memory.padding import NO_PADDING, check_shapes
from replaybench.memory.policies import DROP

_COLUMNS = {"id", "task", "uses", "last_used", "score", "priority"}
GIVEN_ID = "own_id"  # The column of the ids that the user gave. Saved buffers hold it under this name.
_OPTIONAL_COLUMNS = {"label", GIVEN_ID}


class Contents:
    """Each part of the samples is one tensor, with a row for each slot."""

    padding = NO_PADDING
    folder: RecordFolder | None = None

    def __init__(self, capacity: int | None, journal: Journal) -> None:
        self.capacity, self.journal = capacity, journal
        self.size = 0
        self.seen = 0
        self.draws = 0
        self.may_lack_scores = True
        self.structure: Any = None
        self.tensors: list[Tensor] = []
        self.columns: dict[str, np.ndarray] = {name: np.empty(0, np.int64) for name in ("id", "label", "priority")}
        self.notes: dict[int, list[int]] = {}
        self.offered, self.removed = IdSet(), IdSet()  # `offered` stays empty unless the user gives ids.
        self.datasets: dict[str, int] = {}  # For each data set that an integration has offered, its block of ids.
        self.digests = Digests()

    @property
    def takes_ids(self) -> bool:
        return bool(self.offered) or not self.seen

    def ids_of(self, slots: np.ndarray) -> np.ndarray:
        """The user's ids, or else positions in the stream."""
        return self.columns[GIVEN_ID if GIVEN_ID in self.columns else "id"][slots]

    def unpack(self, batch: Any) -> tuple[Any, list[Tensor]]:
        """The batch's structure and tensors, or an error if they do not fit those already stored."""
        structure = self.structure if self.tensors else samples.outline(batch)
        tensors = samples.leaves(batch, structure)
        if not self.tensors:
            self.padding.check(structure, tensors)
        for part, (stored, new) in enumerate(zip(self.tensors, tensors, strict=False)):
            if stored.dtype != new.dtype:
                raise ReplayBenchError(
                    f"the buffer holds {stored.dtype} samples of shape {tuple(stored.shape[1:])}, "
                    f"but {samples.name_of(samples.paths(structure)[part])} is {new.dtype}"
                )
            if stored.shape[1:] != new.shape[1:]:
                check_shapes(
                    samples.paths(structure)[part], stored, new, self.padding.fills(structure)[part] is not None
                )
        return structure, tensors

    def put(self, slots: np.ndarray, structure: Any, tensors: list[Tensor], columns: dict[str, np.ndarray]) -> None:
        # A later item replaces an earlier one that was given the same slot.
        places = {slot: row for row, slot in enumerate(slots.tolist()) if slot != DROP}
        if places:
            taken, rows = np.array([list(places), list(places.values())], np.int64)
            if not self.tensors:
                self.structure, self.tensors = structure, [new.new_empty((0, *new.shape[1:])) for new in tensors]
                self.columns = {name: values[:0] for name, values in columns.items()}
            size = max(self.size, max(places) + 1)
            if size > len(self.columns["id"]):
                self._grow(size)
            self.journal.note_items(self._all_rows(), taken[taken < self.size])
            self._write(taken, tensors if len(rows) == len(slots) else list(samples.rows_of(tensors, rows)))
            self.size = size
            for name, values in self.columns.items():
                values[taken] = columns[name][rows]
            self.may_lack_scores |= math.isnan(columns["score"][0])
        self.seen += len(slots)

    def read(self, slots: np.ndarray) -> Any:
        return samples.assemble(self.structure, iter(self._read(slots)))

    def remove(self, slots: np.ndarray) -> None:
        """Deletes these items, and moves the last ones into the gaps."""
        size = self.size - len(slots)
        gaps, vacated = slots[slots < size], np.arange(size, self.size)
        self.journal.note_items(self._all_rows(), np.concatenate([gaps, vacated]))
        for rows in self._all_rows():
            write_rows(rows, gaps, read_rows(rows, np.setdiff1d(vacated, slots)))
            rows[size : self.size] = 0
        self.size = size

    def add_ids(self, id_set: IdSet, ids: np.ndarray) -> None:
        self.journal.note(id_set.restorer(ids))
        id_set.add(ids)

    def note_digests(self, slots: np.ndarray) -> None:
        """Gives a digest to each of these items that has none."""
        slots = slots[~np.isin(self.ids_of(slots), self.digests.ids)]
        self.digests = self.digests.extended(self.ids_of(slots), [digest_of(self.read(one)) for one in slots[:, None]])

    def state(self) -> dict[str, Any]:
        ids = {"offered": self.offered.state(), "removed": self.removed.state()} if self.offered or self.removed else {}
        return {
            "seen": self.seen,
            "draws": self.draws,
            "structure": samples.to_plain(self.structure),
            **self._sample_state(),
            "columns": {name: torch.tensor(values[: self.size]) for name, values in self.columns.items()},
            "notes": {label: list(note) for label, note in self.notes.items()},
            **ids,
            **({"datasets": dict(self.datasets)} if self.datasets else {}),
            **({"digests": self.digests.state()} if self.digests else {}),
        }

    def load(self, state: Mapping[str, Any]) -> None:
        """Call this only on contents that are still empty."""
        self.seen, self.draws = int(state["seen"]), int(state["draws"])
        self.notes = {int(label): list(note) for label, note in state["notes"].items()}
        self.offered, self.removed = IdSet(state.get("offered")), IdSet(state.get("removed"))
        self.datasets = dict(state.get("datasets", {}))
        if "digests" in state:
            self.digests = Digests(*state["digests"].cpu().numpy().copy())
        if state["samples"]:
            self.structure = samples.from_plain(state["structure"])
            self.columns = {name: values.cpu().numpy().copy() for name, values in state["columns"].items()}
            self.size = len(self.columns["id"])
            if len(samples.paths(self.structure)) == len(state["samples"]):
                self._load_samples(state)
        most = min(self.seen, self.capacity or self.seen)
        if self.size > most or (self.size < most and not self.removed) or (state["samples"] and not self._is_whole()):
            raise ReplayBenchError("this buffer state is damaged: its parts do not fit together")

    def _is_whole(self) -> bool:
        lengths = self._sample_counts() | {len(values) for values in self.columns.values()}
        return bool(self.tensors) and lengths == {self.size} and self.columns.keys() - _OPTIONAL_COLUMNS == _COLUMNS

    def _all_rows(self) -> list[Rows]:
        return [*self.columns.values(), *self._sample_rows()]

    def _grow(self, size: int) -> None:
        """Grows the storage as items arrive, so that a huge capacity costs nothing until it is used.

        While growing, the old rows and the new are both in memory. To keep that peak low, the last step goes straight
        to the capacity from at most a quarter of it.
        """
        room = self.capacity if self.capacity and 8 * size >= self.capacity else 2 * size
        try:
            self._make_room(room)
            self.columns = {name: with_room(values, room) for name, values in self.columns.items()}
        except (MemoryError, RuntimeError) as error:  # On a CPU, torch has no error class for a lack of memory.
            remedy = "lower the capacity" + ("" if self.folder else ", or keep the samples in a folder with storage=")
            raise ReplayBenchError(f"the buffer cannot get memory for {room:,} samples; {remedy}") from error

    # How the samples themselves are held.

    def _sample_rows(self) -> list[Rows]:
        return list(self.tensors)

    def _write(self, slots: np.ndarray, tensors: list[Tensor]) -> None:
        for stored, new in zip(self.tensors, tensors, strict=True):
            samples.write(stored, slots, new)

    def _read(self, slots: np.ndarray) -> list[Tensor]:
        return list(samples.rows_of(self.tensors, slots))

    def _make_room(self, room: int) -> None:
        grown = [tensor.new_empty((room, *tensor.shape[1:])) for tensor in self.tensors]
        for new, old in zip(grown, self.tensors, strict=True):
            new[: self.size] = old[: self.size]
        self.tensors = grown

    def _sample_state(self) -> dict[str, Any]:
        return {"samples": [tensor[: self.size].clone() for tensor in self.tensors]}

    def _load_samples(self, state: Mapping[str, Any]) -> None:
        self.tensors = [tensor.clone() for tensor in state["samples"]]

    def _sample_counts(self) -> set[int]:
        return {tensor.shape[0] for tensor in self.tensors}


def with_room(values: np.ndarray, room: int) -> np.ndarray:
    grown = np.zeros((room, *values.shape[1:]), values.dtype)
    grown[: len(values)] = values
    return grown
