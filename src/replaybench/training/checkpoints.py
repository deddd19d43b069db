"""Saving a learner as plain data, and carrying on from it."""

import io
import logging
import pickle
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.serialization import default_restore_location

from replaybench.errors import Interrupted, ReplayBenchError
from replaybench.files import held_lock, write_atomically
from replaybench.part_state import UnsavableState
from replaybench.training.engine.group import wait_for_lock
from replaybench.training.files_read import FilesRead
from replaybench.training.learner import Learner
from replaybench.training.state import checked_state, restore, state_of

FORMAT = 3  # Formats 1 and 2 hold no snapshots for the steady metric, and no files that the user's code read.
_MAGIC = b"replaybench checkpoint"
SECONDS_BETWEEN_CHECKPOINTS = 120.0

OnStep = Callable[[float, int], None]  # Told how many of how many tasks are done.


@dataclass
class Checkpoints:
    path: Path | None = None
    shared_path: Path | None = None  # The state after the first task, where other runs reach the same one.
    should_stop: Callable[[], bool] = lambda: False
    interval: float = SECONDS_BETWEEN_CHECKPOINTS
    on_step: OnStep = lambda done, total: None
    files_read: FilesRead = field(default_factory=FilesRead)
    _last_saved: float = field(default_factory=time.monotonic)

    def resume(self, learner: Learner) -> None:
        if self.path and (state := self._read(self.path, learner)):
            restore(learner, state)

    def save(self, learner: Learner) -> None:
        if self.path:
            try:
                with learner.network.cost.timing(None):
                    self._write(self.path, checked_state(learner))
            except UnsavableState as reason:
                # Any earlier checkpoint was whole, and stays.
                _warn_once(str(reason))
                self.path = None
        self._last_saved = time.monotonic()

    def save_if_due(self, learner: Learner) -> None:
        stop = self.should_stop()
        if stop or time.monotonic() - self._last_saved >= self.interval:
            self.save(learner)
        if stop:
            raise Interrupted

    @contextmanager
    def first_task_shared(self, learner: Learner) -> Iterator[None]:
        """Skips the learner to the end of the first task if another run got there, or else leaves that state.

        The state includes its cost, so every run's reported time and FLOPs include the first task.
        """
        if self.shared_path and learner.progress.task == 0:
            with held_lock(self.shared_path, partial(wait_for_lock, self.should_stop)):
                if (state := self._read(self.shared_path, learner)) is None:
                    yield
                    self._write(self.shared_path, state_of(learner, weights_only=bool(learner.spec.base_epochs)))
                    return
            restore(learner, state)
        yield

    def _write(self, path: Path, state: dict[str, Any]) -> None:
        write_state(path, state | {"files_read": self.files_read.digests()})

    def _read(self, path: Path, learner: Learner) -> dict[str, Any] | None:
        """A state that was trained from a file which has since changed is as good as none."""
        state = read_state(path, learner.network.device)
        return state if state and self.files_read.adopt(state.get("files_read", {})) else None


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("replaybench").warning("%s", message)


def write_state(path: Path, state: dict[str, Any]) -> None:
    body = io.BytesIO()
    torch.save(state, body)
    # torch.load does not notice a changed byte in a tensor.
    write_atomically(path, b"%s %d %d\n" % (_MAGIC, FORMAT, zlib.crc32(body.getbuffer())) + body.getvalue())


def read_state(path: Path, device: torch.device) -> dict[str, Any] | None:
    """None if there is no such checkpoint, or it is damaged: training from the start gives the same result."""
    try:
        header, _, body = path.read_bytes().partition(b"\n")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ReplayBenchError(f"cannot read {path}: {error.strerror}") from error
    version, _, checksum = header.removeprefix(_MAGIC + b" ").partition(b" ")
    if header.startswith(_MAGIC) and version.isdigit() and int(version) > FORMAT:
        raise ReplayBenchError(f"{path} has format {int(version)}, but this replaybench reads {FORMAT}; upgrade it")

    def place(storage: Any, saved_on: str) -> Any:
        """What was on the host stays there; what was on an accelerator goes to this run's device."""
        return default_restore_location(storage, "cpu" if saved_on == "cpu" else str(device))

    if header.startswith(_MAGIC) and checksum == b"%d" % zlib.crc32(body):
        with suppress(pickle.UnpicklingError):
            state = torch.load(io.BytesIO(body), place, weights_only=True)
            return _from_format_1(state) if version == b"1" else state
    logging.getLogger("replaybench").warning("the checkpoint %s is damaged; its run starts again", path)
    return None


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    if "objective" in state:
        # Only regularisers had state there that is not derived now.
        state |= {"parts": {"method": state.pop("objective")}, "resting": [], "frozen": []}
    if memory := state.get("source", {}).get("memory"):
        # DER++'s logits were the third part of a sample.
        state["source"]["columns"] = dict(zip(["logits"], memory["samples"][2:], strict=False))
        memory["samples"], memory["structure"] = memory["samples"][:2], memory["structure"] and (None, None)
    return state
