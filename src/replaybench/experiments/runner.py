"""Running many jobs: skipping the finished, surviving failures, and stopping cleanly."""

import logging
import math
import os
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import loky

from replaybench.analysis.results import Result
from replaybench.analysis.tensorboard import require_tensorboard
from replaybench.errors import Interrupted, ReplayBenchError, one_line
from replaybench.experiments.executors import STOP_SIGNALS, Executor, LocalProcesses, ThisProcess
from replaybench.experiments.folder import Folder
from replaybench.experiments.jobs import Job
from replaybench.experiments.orders import Order, Reply
from replaybench.training.checkpoints import SECONDS_BETWEEN_CHECKPOINTS, OnStep

_SECONDS_TO_SAVE = 60
_TRIES = 2

log = logging.getLogger("replaybench")


@dataclass(frozen=True)
class Execution:
    """Where and how runs are carried out. None of it changes a result."""

    out: Path
    jobs: int | None = None
    dask: Any = None
    shard: str | None = None
    save_model: bool = False
    tensorboard: bool = False
    checkpoint_every: float = SECONDS_BETWEEN_CHECKPOINTS
    on_run: Callable[[int, int], None] = lambda done, total: None
    on_step: OnStep = lambda done, total: None

    def __post_init__(self) -> None:
        object.__setattr__(self, "out", self.out.expanduser())
        if file := next(filter(os.path.isfile, (self.out, *self.out.parents)), None):
            raise ReplayBenchError(f"cannot use {self.out} as the output folder: {file} is a file")
        if self.jobs is not None and (type(self.jobs) is not int or self.jobs < 1):
            raise ReplayBenchError(f"jobs should be a whole number of 1 or more, not {self.jobs!r}")
        if self.jobs is not None and self.dask is not None:
            raise ReplayBenchError("give --jobs or --dask, not both: on a cluster, its workers set the number of jobs")
        if self.dask is not None and not (hasattr(self.dask, "get_executor") or _is_address(self.dask)):
            raise ReplayBenchError(f"dask should be an address such as tcp://host:8786 or a client, not {self.dask!r}")
        if not self.checkpoint_every >= 0:
            raise ReplayBenchError(f"checkpoint_every should be 0 or more seconds, not {self.checkpoint_every}")
        if self.tensorboard:
            require_tensorboard()
        self.own_share([])

    def own_share(self, jobs: Sequence[Job]) -> Sequence[Job]:
        if self.shard is None:
            return jobs
        index, _, count = str(self.shard).partition("/")
        if not (index.isdecimal() and count.isdecimal() and int(index) <= int(count) > 0):
            raise ReplayBenchError(f"--shard should be i/n with i from 1 to n, such as 2/4, not {self.shard!r}")
        # Job arrays count from 0 or from 1. With shard 0 the same as shard n, both cover every run once.
        return jobs[(int(index) - 1) % int(count) :: int(count)]

    def width(self, jobs: Sequence[Job]) -> int:
        threads = max((job.spec.threads for job in jobs), default=1)
        return self.jobs or max(1, loky.cpu_count() // threads)


@dataclass
class Tally:
    results: dict[str, Result] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


class Runner:
    """A context within which Ctrl-C and SIGTERM make runs save and stop. A second one stops at once."""

    def __init__(self, execution: Execution, deadline: float = math.inf, raises: bool = False) -> None:
        self.execution, self.deadline, self.raises = execution, deadline, raises
        self.folder = Folder(execution.out.absolute())
        self._signal: int | None = None
        self._executor: Executor | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self.folder.check_writable()
        if threading.current_thread() is threading.main_thread():
            self._handlers = {n: signal.signal(n, self._on_signal) for n in STOP_SIGNALS}
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._executor:
            self._executor.close(is_complete=kind is None)
        if self._signal and kind is None:
            raise Interrupted(self._signal)

    def run(self, jobs: Sequence[Job]) -> Tally:
        """Returns early, with what has finished, at the deadline."""
        tally, unique = Tally(), list({job.id: job for job in jobs}.values())
        for job in unique:
            if result := self.folder.finished(job.id, self.execution.save_model):
                tally.results[job.id] = result
        waiting = [job for job in unique if job.id not in tally.results]
        if tally.results:
            log.info("%d of %d runs are finished already in %s", len(tally.results), len(unique), self.execution.out)
        self.execution.on_run(len(tally.results), len(unique))
        if waiting:
            self._executor = self._executor or self._new_executor(waiting)
            self._drain(self._executor, deque((job, self._order(job)) for job in waiting), tally, len(unique))
        if self._signal:
            raise Interrupted(self._signal)
        self._forget_first_tasks(waiting, tally)
        return tally

    def _forget_first_tasks(self, jobs: Sequence[Job], tally: Tally) -> None:
        """Base weights stay: they are dear, and later methods share them."""
        keys = {job.id: job.first_task_key() for job in jobs}
        needed = {key for run_id, key in keys.items() if run_id not in tally.results}
        for key in set(keys.values()) - needed:
            if key and key.startswith("first-"):
                self.folder.checkpoint_path(key).unlink(missing_ok=True)

    def _drain(self, executor: Executor, queue: deque[tuple[Job, Order]], tally: Tally, total: int) -> None:
        running: dict[Future[Reply], tuple[Job, Order]] = {}
        tries: Counter[str] = Counter()
        give_up_at = math.inf
        while (running and time.monotonic() < give_up_at) or (queue and not self._should_stop()):
            while queue and len(running) < executor.width and not self._should_stop():
                job, order = queue.popleft()
                running[executor.submit(order, job.dataset)] = job, order
            if self._should_stop() and give_up_at == math.inf:
                executor.stop()
                give_up_at = time.monotonic() + _SECONDS_TO_SAVE
            for future in wait(running, 0.1, FIRST_COMPLETED).done:
                job, order = running.pop(future)
                if again := self._settle(job, order, _reply_of(future), tally, tries):
                    queue.append((job, again))
                self.execution.on_run(len(tally.results) + len(tally.failures), total)
        if give_up_at < math.inf:  # Its workers would refuse the jobs of a later call.
            self._executor = None
            executor.close(is_complete=False)

    def _settle(self, job: Job, order: Order, reply: Reply, tally: Tally, tries: Counter[str]) -> Order | None:
        """Records a reply, or returns the order to try next."""
        for warning in reply.warnings:
            log.warning("%s", warning)
        if reply.outcome:
            try:
                if not self.folder.finished(job.id, order.save_model):
                    self.folder.store(reply.outcome)
                tally.results[job.id] = reply.outcome.result
            except ReplayBenchError as error:
                tally.failures[job.id] = str(error)
            return None
        if reply.status == "busy":
            return replace(order, waits=True)
        if reply.status == "no data" and self.execution.dask is not None and order.data_folder:
            return replace(order, data_folder=None)
        if not self._should_stop() or reply.status == "failed":
            tries[job.id] += 1
            if reply.status in ("lost", "stopped") and tries[job.id] < _TRIES:
                return order
            tally.failures[job.id] = reply.reason or "its worker was told to stop"
        return None

    def _order(self, job: Job) -> Order:
        data, options = job.dataset, (self.execution.save_model, self.execution.checkpoint_every)
        return Order(job.spec, job.unused, job.functions, data.folder, data.checksum, self.folder.path, *options)

    def _new_executor(self, jobs: Sequence[Job]) -> Executor:
        if self.execution.dask is not None:
            try:
                from replaybench.experiments.cluster import Cluster
            except ImportError as error:
                raise ReplayBenchError("--dask needs the dask extra: pip install 'replaybench[dask]'") from error
            return Cluster(self.execution.dask, self.folder.path)
        width = self.execution.width(jobs)
        return (
            LocalProcesses(width) if width > 1 else ThisProcess(self._should_stop, self.execution.on_step, self.raises)
        )

    def _should_stop(self) -> bool:
        return self._signal is not None or time.monotonic() >= self.deadline

    def _on_signal(self, number: int, frame: object) -> None:
        if self._signal:
            raise KeyboardInterrupt
        self._signal = number


def _is_address(value: object) -> bool:
    return isinstance(value, str) and ":" in value


def _reply_of(future: Future[Reply]) -> Reply:
    try:
        return future.result()
    except BrokenExecutor:
        return Reply(status="lost", reason="its worker process died, perhaps for lack of memory")
    except CancelledError:
        return Reply(status="lost", reason="lost the Dask scheduler, or it cancelled the run")
    except Exception as error:
        return Reply(status="lost", reason=one_line(error))
