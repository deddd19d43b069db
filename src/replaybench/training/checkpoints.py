"""Saving a learner as plain data, and carrying on from it."""

import copy
import io
import logging
import pickle
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.serialization import default_restore_location

from replaybench.errors import Interrupted, ReplayBenchError, one_line
from replaybench.files import held_lock, write_atomically
from replaybench.methods.table import Parts
from replaybench.part_state import UnsavableState, load_state, saved_state, unsaved_name
from replaybench.selection.isolation import kept_random_state
from replaybench.tensor_files import as_bytes
from replaybench.training.engine.group import wait_for_lock
from replaybench.training.files_read import FilesRead
from replaybench.training.hooks import tell_parts
from replaybench.training.learner import Learner, Progress
from replaybench.training.schedule import EarlyStopping

FORMAT = 3  # Formats 1 and 2 hold no snapshots for the steady metric, and no files that the user's code read.
_MAGIC = b"replaybench checkpoint"
SECONDS_BETWEEN_CHECKPOINTS = 120.0

OnStep = Callable[[float, int], None]  # It gets the tasks done so far, with a fraction, and their total.


@dataclass
class Checkpoints:
    path: Path | None = None
    shared_path: Path | None = None  # For the state after the first task, if other runs reach the same one.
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
                # An earlier checkpoint is still good, so it is kept.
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
        """Skips to the end of the first task if another run has saved that state, or else saves it for others.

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
        """None also if the user's code read a file on the way to this state, and that file has changed since."""
        state = read_state(path, learner.network.device)
        return state if state and self.files_read.adopt(state.get("files_read", {})) else None


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("replaybench").warning("%s", message)


def write_state(path: Path, state: dict[str, Any]) -> None:
    body = as_bytes(state)
    # torch.load does not notice a changed byte in a tensor.
    write_atomically(path, b"%s %d %d\n" % (_MAGIC, FORMAT, zlib.crc32(body)) + body)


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
        """What was on the CPU stays there; what was on an accelerator goes to this run's device."""
        return default_restore_location(storage, "cpu" if saved_on == "cpu" else str(device))

    if header.startswith(_MAGIC) and checksum == b"%d" % zlib.crc32(body):
        with suppress(pickle.UnpicklingError):
            state = torch.load(io.BytesIO(body), place, weights_only=True)
            return _from_format_1(state) if version == b"1" else state
    logging.getLogger("replaybench").warning("the checkpoint %s is damaged; its run starts again", path)
    return None


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    if "objective" in state:
        # Only a regulariser's state is still needed from it; the rest is now worked out on resuming.
        state |= {"parts": {"method": state.pop("objective")}, "resting": [], "frozen": []}
    if memory := state.get("source", {}).get("memory"):
        # DER++'s logits were the third part of a sample.
        state["source"]["columns"] = dict(zip(["logits"], memory["samples"][2:], strict=False))
        memory["samples"], memory["structure"] = memory["samples"][:2], memory["structure"] and (None, None)
    return state


def state_of(learner: Learner, weights_only: bool = False) -> dict[str, Any]:
    """Plain data. `weights_only` leaves out all that depends on the method, as base initialisation needs."""
    state = {
        "model": learner.network.model.state_dict(),
        "progress": vars(learner.progress),
        "cost": dict(learner.network.cost.totals),
        "loss_total": learner.network.loss_total,
    }
    if weights_only:
        return state
    return state | {
        "optimizer": learner.network.optimizer.state_dict(),
        "parts": _states_of_parts(learner),
        "resting": [name for name, module in learner.network.model.named_modules() if not module.training],
        "frozen": [name for name, weight in learner.network.model.named_parameters() if not weight.requires_grad],
        "source": learner.source.state(),
        "average": learner.average and learner.average.state_dict(),
        "stopping": vars(learner.stopping),
    }


def _states_of_parts(learner: Learner) -> dict[str, Any]:
    states = {}
    for setting, part in learner.parts.by_setting().items():
        try:
            with learner.network.blame(setting):
                states[setting] = saved_state(part)
        except UnsavableState as reason:
            raise _unsavable(learner, [setting], str(reason)) from None
    return states


def checked_state(learner: Learner) -> dict[str, Any]:
    """Refuses a state from which fresh copies of the user's parts would not come out equal to the live ones."""
    state = state_of(learner)
    users_parts = [setting for setting in learner.parts.by_setting() if setting in learner.run.functions]
    if not users_parts:
        return state
    with kept_random_state():
        if learner.run.has_users_update:  # It may have changed the model or the optimiser too.
            twin = Learner(learner.run)
            try:
                restore(twin, copy.deepcopy(state))
            except Exception as error:
                raise _unsavable(learner, users_parts, f"it does not load ({one_line(error)})") from None
            fresh = twin.parts
        else:
            _load_parts(learner, fresh := learner.run.new_parts(), state["parts"])
    for setting in users_parts:
        if name := unsaved_name(
            learner.parts.by_setting()[setting], fresh.by_setting()[setting], learner.network.activations
        ):
            raise _unsavable(learner, [setting], f"{name} changes, and no state_dict() and load_state_dict() keep it")
    return state


def _unsavable(learner: Learner, settings: list[str], reason: str) -> UnsavableState:
    parts = " and ".join(f"{setting}={getattr(learner.spec, setting)}" for setting in settings)
    return UnsavableState(f"the state of {parts} cannot be saved: {reason}. An interrupted run will start again")


def _load_parts(learner: Learner, parts: Parts, states: dict[str, Any]) -> None:
    for setting, part in parts.by_setting().items():
        with learner.network.blame(setting):
            load_state(part, states.get(setting))


def restore(learner: Learner, state: dict[str, Any]) -> None:
    progress = Progress(**state["progress"])
    learner.progress = replace(progress, growth=[])
    if "optimizer" in state:
        learner.start_training(learner.in_base_task())
        learner.source.load(state["source"])
    for hook, task in progress.growth:
        tell_parts(learner, hook, task, learner.network.tasks[task].train)
    learner.network.model.load_state_dict(state["model"])
    learner.progress, learner.network.loss_total = progress, state["loss_total"].to(learner.network.device)
    learner.network.cost.totals.update(state["cost"])
    if "optimizer" in state:
        learner.network.optimizer.load_state_dict(state["optimizer"])
        _load_parts(learner, learner.parts, state["parts"])
        for name, module in learner.network.model.named_modules():
            module.training &= name not in state["resting"]
        for name, weight in learner.network.model.named_parameters():
            weight.requires_grad &= name not in state["frozen"]
        learner.stopping = EarlyStopping(**state["stopping"])
        if learner.average:
            learner.average.load_state_dict(state["average"])
