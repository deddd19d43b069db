"""What a worker does with a run, and what it replies."""

import logging
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Literal

from replaybench.errors import Interrupted, ReplayBenchError, one_line
from replaybench.files import held_lock
from replaybench.running.folder import Folder
from replaybench.running.own_training import AnyRun, OwnRun
from replaybench.running.result import Output, execute
from replaybench.running.user_modules import is_installed
from replaybench.training.checkpoints import SECONDS_BETWEEN_CHECKPOINTS, Checkpoints, OnStep
from replaybench.training.run import MissingData


@dataclass(frozen=True)
class Attempt:
    """How a worker is to go about a run."""

    out: Path
    save_model: bool = False
    checkpoint_every: float = SECONDS_BETWEEN_CHECKPOINTS
    with_steady: bool = False
    waits: bool = False  # For another process that is on the same run.
    sends_data: bool = False  # The worker cannot see our cache.


@dataclass(frozen=True)
class Reply:
    """An output, or why there is none."""

    output: Output | None = None
    status: Literal["done", "busy", "stopped", "no data", "failed", "lost"] = "done"
    reason: str = ""
    warnings: tuple[str, ...] = ()


def train(
    run: AnyRun, attempt: Attempt, should_stop: Callable[[], bool], on_step: OnStep = lambda done, total: None
) -> Reply:
    folder, shared = Folder(attempt.out), run.first_task_key()

    def trained(first_task: Path | None) -> Output:
        if isinstance(run, OwnRun):
            return Output(run.call(), {})
        paths = folder.checkpoint_path(run.id), first_task
        return execute(run, Checkpoints(*paths, should_stop, attempt.checkpoint_every, on_step), attempt.save_model)

    try:
        if should_stop():
            raise Interrupted
        with held_lock(folder.lock_target(run.id), lambda: should_stop() or not attempt.waits):
            result = folder.finished(run.id)
            if result and folder.suffices(result, attempt.save_model, attempt.with_steady):
                return Reply(folder.output(result))
            output = trained(folder.checkpoint_path(shared) if shared else None)
            if not folder.suffices(output.result, False, attempt.with_steady):
                # It carried on from a checkpoint of an earlier release, which kept no averaged weights.
                folder.store(output)
                output = trained(None)
            folder.store(output)
            return Reply(output)
    except Interrupted:
        return Reply(status="stopped" if should_stop() else "busy")


def train_in_worker(run: AnyRun, attempt: Attempt, should_stop: Callable[[], bool]) -> Reply:
    """Never raises, and brings the run's warnings back to the user."""
    log, heard = logging.getLogger("replaybench"), BufferingHandler(capacity=1000)
    thread = threading.get_ident()
    heard.addFilter(lambda record: record.thread == thread)  # A Dask worker may hold other runs too.
    log.addHandler(heard)
    try:
        reply = train(run, attempt, should_stop)
    except MissingData:
        reply = Reply(status="no data", reason="the data set changed or left the cache during the command")
    except (Exception, SystemExit) as error:
        reply = failure(error)
    finally:
        log.removeHandler(heard)
    return replace(reply, warnings=tuple(record.getMessage() for record in heard.buffer))


def failure(error: BaseException) -> Reply:
    """One line, which points into the user's own code if the error came through it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        frame for frame in frames if not (frame.filename.startswith("<frozen") or is_installed(Path(frame.filename)))
    ]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own and not isinstance(error, ReplayBenchError) else ""
    return Reply(status="failed", reason=one_line(error) + place)
