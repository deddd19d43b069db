"""What a worker is sent, and what it does with it."""

import logging
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Literal

from replaybench.data.cache import open_entry
from replaybench.data.dataset import Dataset
from replaybench.errors import Interrupted, ReplayBenchError, one_line
from replaybench.experiments.folder import Folder
from replaybench.experiments.jobs import Job
from replaybench.experiments.one_run import Outcome, execute
from replaybench.experiments.user_code import UserFunction
from replaybench.experiments.user_modules import is_installed
from replaybench.files import held_lock
from replaybench.training.checkpoints import SECONDS_BETWEEN_CHECKPOINTS, Checkpoints, OnStep
from replaybench.training.spec import Spec


@dataclass(frozen=True)
class Order:
    """A job without its data, which the worker maps from the cache."""

    spec: Spec
    unused: frozenset[str]
    functions: dict[str, UserFunction]
    data_folder: Path | None
    data_checksum: str
    out: Path
    save_model: bool = False
    checkpoint_every: float = SECONDS_BETWEEN_CHECKPOINTS
    waits: bool = False  # Whether to wait for another process that is on the same run.


@dataclass(frozen=True)
class Reply:
    """An outcome, or why there is none."""

    outcome: Outcome | None = None
    status: Literal["done", "busy", "stopped", "no data", "failed", "lost"] = "done"
    reason: str = ""
    warnings: tuple[str, ...] = ()


def fulfil(
    order: Order,
    dataset: Dataset,
    should_stop: Callable[[], bool],
    on_step: OnStep = lambda done, total: None,
) -> Reply:
    job, folder = Job(order.spec, order.unused, dataset, order.functions), Folder(order.out)
    shared = job.first_task_key()
    paths = folder.checkpoint_path(job.id), folder.checkpoint_path(shared) if shared else None
    try:
        if should_stop():
            raise Interrupted
        with held_lock(folder.lock_target(job.id), lambda: should_stop() or not order.waits):
            if result := folder.finished(job.id, order.save_model):
                return Reply(folder.outcome(result))
            outcome = execute(job, Checkpoints(*paths, should_stop, order.checkpoint_every, on_step), order.save_model)
            folder.store(outcome)
            return Reply(outcome)
    except Interrupted:
        return Reply(status="stopped" if should_stop() else "busy")


def fulfil_in_worker(order: Order, should_stop: Callable[[], bool], dataset: Dataset | None = None) -> Reply:
    """Never raises, and brings the run's warnings back to the user."""
    log, heard = logging.getLogger("replaybench"), BufferingHandler(capacity=1000)
    thread = threading.get_ident()
    heard.addFilter(lambda record: record.thread == thread)  # A Dask worker may hold other runs too.
    log.addHandler(heard)
    try:
        dataset = dataset or _mapped(order.data_folder, order.data_checksum)
        reply = fulfil(order, dataset, should_stop)
    except _NoData:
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


class _NoData(Exception):
    pass


@lru_cache(maxsize=4)
def _mapped(folder: Path | None, checksum: str) -> Dataset:
    try:
        if folder is not None and (dataset := open_entry(folder)).checksum == checksum:
            return dataset
    except (OSError, ValueError):
        pass
    raise _NoData
