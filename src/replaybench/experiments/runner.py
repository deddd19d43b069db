"""Running many jobs: skipping the finished, surviving failures, and stopping cleanly."""

import logging
import math
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from dataclasses import dataclass, field, replace
from typing import Any, Self

from replaybench.analysis.results import Result
from replaybench.errors import Interrupted, ReplayBenchError, one_line
from replaybench.experiments.execution import Execution
from replaybench.experiments.executors import STOP_SIGNALS, Executor, LocalProcesses, ThisProcess
from replaybench.experiments.folder import Folder
from replaybench.experiments.jobs import Job
from replaybench.experiments.orders import Order, Reply

_SECONDS_TO_SAVE = 60
_TRIES = 2

log = logging.getLogger("replaybench")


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


def _reply_of(future: Future[Reply]) -> Reply:
    try:
        return future.result()
    except BrokenExecutor:
        return Reply(status="lost", reason="its worker process died, perhaps for lack of memory")
    except CancelledError:
        return Reply(status="lost", reason="lost the Dask scheduler, or it cancelled the run")
    except Exception as error:
        return Reply(status="lost", reason=one_line(error))
