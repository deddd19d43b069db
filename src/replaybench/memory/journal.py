"""Changes that happen whole or not at all.

Before code writes, it notes how to undo the write. Every undo step is safe to repeat. So if a second Ctrl-C interrupts
the undoing, it can be finished before the buffer is next used.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from replaybench.memory import samples

Result = TypeVar("Result")
Rows = np.ndarray | Tensor  # With a row for each slot.


class Journal:
    """Outside `run` nothing is noted, so the benchmark's loop, which has checkpoints instead, pays nothing."""

    def __init__(self) -> None:
        self._is_open = False
        self._undo_steps: list[Callable[[], object]] = []
        self._noted_slots: set[int] = set()

    def run(self, begin: Callable[[], None], change: Callable[[], Result]) -> Result:
        """Runs `change`, and undoes it if it raises. `begin` makes the first notes. A nested call joins the outer."""
        if self._is_open:
            return change()
        self.undo_unfinished()
        # Not a context manager, since Ctrl-C can strike as its __exit__ is called.
        try:
            self._is_open, self._noted_slots = True, set()
            begin()
            result = change()
            self._is_open, self._undo_steps = False, []
        except BaseException:
            self._is_open = False
            self.undo_unfinished()
            raise
        return result

    def undo_unfinished(self) -> None:
        while self._undo_steps and not self._is_open:
            self._undo_steps[-1]()
            self._undo_steps.pop()

    def note(self, undo: Callable[[], object]) -> None:
        if self._is_open:
            self._undo_steps.append(undo)

    def note_attributes(self, owner: object) -> None:
        """Lets assignments to the owner's attributes be undone, but not writes into the values that they hold."""
        self.note(partial(vars(owner).update, dict(vars(owner))))

    def note_rows(self, rows: Rows, slots: np.ndarray) -> None:
        if self._is_open:
            self.note(partial(write_rows, rows, slots.copy(), read_rows(rows, slots)))

    def note_items(self, parts: Iterable[Rows], slots: np.ndarray) -> None:
        """A slot is noted only before its first write, so the notes never exceed one copy of the buffer."""
        if self._is_open and (fresh := set(slots.tolist()) - self._noted_slots):
            slots = np.fromiter(fresh, np.int64)
            for rows in parts:
                self.note_rows(rows, slots)
            self._noted_slots |= fresh


def read_rows(rows: Rows, slots: np.ndarray) -> Rows:
    return rows[slots] if isinstance(rows, np.ndarray) else next(samples.rows_of([rows], slots))


def write_rows(rows: Rows, slots: np.ndarray, values: Rows) -> None:
    if isinstance(rows, np.ndarray):
        rows[slots] = values
    else:
        samples.write(rows, slots, torch.as_tensor(values))
