"""What a worker does with a run, and what it replies."""

import logging
import threading
import traceback
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Literal

import torch

from replaybench.errors import Interrupted, ReplayBenchError, one_line
from replaybench.files import held_lock, is_installed
from replaybench.running.folder import Folder, Needs
from replaybench.running.judged_run import AnyRun, JudgedRun
from replaybench.running.result import Output, output_of
from replaybench.running.signals import stop_signals_raised
from replaybench.training.checkpoints import SECONDS_BETWEEN_CHECKPOINTS, Checkpoints, OnStep
from replaybench.training.devices import device_of, repeatable_process
from replaybench.training.engine.group import in_turns, wait_for_lock
from replaybench.training.files_read import FilesRead
from replaybench.training.run import MissingData


@dataclass(frozen=True)
class Attempt:
    """How a worker is to go about a run."""

    out: Path
    needs: Needs = field(default_factory=Needs)
    checkpoint_every: float = SECONDS_BETWEEN_CHECKPOINTS
    waits: bool = False  # If another process is training the same run, wait for it.
    goes_alone: bool = False  # Its group's process died, perhaps because of this run.
    sends_data: bool = False  # The worker cannot see our cache.
    is_here: bool = False  # It trains in the caller's process, which a signal must not end.


@dataclass(frozen=True)
class Reply:
    """An output, or why there is none."""

    output: Output | None = None
    status: Literal["done", "busy", "stopped", "no data", "failed", "lost"] = "done"
    reason: str = ""
    warnings: tuple[str, ...] = ()


Group = list[tuple[AnyRun, Attempt]]  # Runs that take turns in one process. Most runs are a group of one.


def group_key(run: AnyRun, attempt: Attempt) -> object:
    """Equal for runs that can be in one group; None for a run that goes alone."""
    if isinstance(run, JudgedRun) or run.spec.engine != "graph" or attempt.goes_alone:
        return None
    return run.spec.device, run.spec.threads, run.data.checksum


def train(
    group: Group, should_stop: Callable[[], bool], on_step: OnStep = lambda done, total: None, raises: bool = False
) -> list[Reply]:
    first = group[0][0]
    with repeatable_process(first.spec.threads):
        if isinstance(first, JudgedRun) or first.spec.engine != "graph":
            try:
                return [_attempt(*group[0], should_stop, on_step)]
            except (Exception, SystemExit) as error:
                return [_as_reply(error, first, raises)]
        attempts = [partial(_attempt, run, attempt, should_stop, on_step) for run, attempt in group]
        with closing(in_turns(attempts, device_of(first.spec.device))) as outcomes:
            replies = {position: _as_reply(outcome, first, raises) for position, outcome in outcomes}
    return [replies[position] for position in range(len(group))]


def _as_reply(outcome: Reply | BaseException, run: AnyRun, raises: bool) -> Reply:
    if isinstance(outcome, Reply):
        return outcome
    error = outcome if isinstance(run, JudgedRun) else _explained(outcome)
    if raises:
        raise error
    return failure(error)


def _explained(error: BaseException) -> BaseException:
    """Says what to lower after a lack of memory. On a CPU, only the message of torch's error tells."""
    if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
        return error
    remedy = "lower batch, replay_batch, candidates, image_size or jobs"
    explained = ReplayBenchError(f"out of memory; {remedy} ({one_line(error):.200})")
    explained.__cause__ = error
    return explained


def _attempt(run: AnyRun, attempt: Attempt, should_stop: Callable[[], bool], on_step: OnStep) -> Reply:
    folder, files_read = Folder(attempt.out), FilesRead(attempt.out)
    try:
        if should_stop():
            raise Interrupted
        wait = partial(wait_for_lock, lambda: should_stop() or not attempt.waits)
        with held_lock(folder.lock_target(run.id), wait):
            result = folder.finished(run.id)
            if result and folder.suffices(result, attempt.needs):
                return Reply(folder.output(result))
            with files_read.recording(run.named_paths):
                if isinstance(run, JudgedRun):
                    with stop_signals_raised() if attempt.is_here else nullcontext():
                        output = Output(run.call(), {})
                else:
                    shared = run.first_task_key()
                    paths = folder.checkpoint_path(run.id), folder.checkpoint_path(shared) if shared else None
                    checkpoints = Checkpoints(*paths, should_stop, attempt.checkpoint_every, on_step, files_read)
                    output = output_of(run, checkpoints, attempt.needs.model is not None)
            output.result["files_read"] = files_read.digests()
            folder.store(output)
            return Reply(output)
    except Interrupted:
        return Reply(status="stopped" if should_stop() else "busy")


def train_in_worker(group: Group, should_stop: Callable[[], bool]) -> list[Reply]:
    """Never raises, and brings the runs' warnings back to the user."""
    log, heard = logging.getLogger("replaybench"), BufferingHandler(capacity=1000)
    thread = threading.get_ident()
    heard.addFilter(lambda record: record.thread == thread)  # A Dask worker may hold other runs too.
    log.addHandler(heard)
    try:
        first, *others = train(group, should_stop)
    except Exception as error:
        first, *others = [failure(error)] * len(group)
    finally:
        log.removeHandler(heard)
    return [replace(first, warnings=tuple(record.getMessage() for record in heard.buffer)), *others]


def failure(error: BaseException) -> Reply:
    """One line, which points into the user's own code if the error came through it."""
    if isinstance(error, MissingData):
        return Reply(status="no data", reason="the data set changed or left the cache during the command")
    frames = traceback.extract_tb(error.__traceback__)
    users_frames = [
        frame for frame in frames if not (frame.filename.startswith("<frozen") or is_installed(Path(frame.filename)))
    ]
    place = (
        f" ({users_frames[-1].filename}, line {users_frames[-1].lineno})"
        if users_frames and not isinstance(error, ReplayBenchError)
        else ""
    )
    return Reply(status="failed", reason=one_line(error) + place)
