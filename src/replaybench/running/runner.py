"""Carrying out many runs: skipping the finished, surviving failures, and stopping cleanly."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from dataclasses import dataclass, field, replace
from typing import Self

from replaybench.analysis.results import Result
from replaybench.errors import Interrupted, ReplayBenchError, one_line
from replaybench.running.execution import Execution, gpus_of
from replaybench.running.executors import Executor, LocalProcesses, ThisProcess
from replaybench.running.folder import Folder, Needs
from replaybench.running.judged_run import AnyRun
from replaybench.running.signals import stop_signals_handled
from replaybench.running.worker import Attempt, Group, Reply, group_key
from replaybench.saved.description import WEIGHTS
from replaybench.training.devices import repeatable_process
from replaybench.training.engine.group import LARGEST_GROUP
from replaybench.training.run import Run

_SECONDS_TO_SAVE = 60
_TRIES = 2

log = logging.getLogger("replaybench")


@dataclass
class Ended:
    """The runs that came to an end, by id."""

    results: dict[str, Result] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


class Runner:
    """A context within which Ctrl-C and SIGTERM make runs save and stop. A second one stops at once."""

    def __init__(self, execution: Execution, deadline: float = math.inf, raises: bool = False) -> None:
        self.execution, self.deadline, self.raises = execution, deadline, raises
        self.folder = Folder(execution.out.absolute())
        self._signal: int | None = None
        self._executor: Executor | None = None
        self._handling_signals = stop_signals_handled(self._on_signal)
        self._has_trained = False
        self._first_tasks: list[tuple[str | None, bool]] = []  # Each trained run's key, and whether the run ended.

    def __enter__(self) -> Self:
        self.folder.check_writable()
        self._handling_signals.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._handling_signals.__exit__(None, None, None)
        if self._executor:
            self._executor.close(is_complete=kind is None)
        if self._signal and kind is None:
            raise Interrupted(self._signal)

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    def train(
        self,
        runs: Sequence[AnyRun],
        metrics: Mapping[str, frozenset[str]] | None = None,
        on_end: Callable[[Ended], None] = lambda _: None,
    ) -> Ended:
        """Returns early, with what has finished, at the deadline. `metrics` holds those that a run must have, by id."""
        ended, execution, folder = Ended(), self.execution, self.folder
        queue: deque[tuple[AnyRun, Attempt]] = deque()
        repeated: dict[str, Result] = {}
        for run in {run.id: run for run in runs}.values():
            result = folder.finished(run.id)
            needs = Needs.of(run, execution.save_model, (metrics or {}).get(run.id, frozenset()))
            if result and folder.suffices(result, needs):
                ended.results[run.id] = result
                continue
            if result:  # If it had saved its model, it must save it again.
                repeated[run.id] = result
                needs = Needs.of(run, execution.save_model or WEIGHTS in result.get("files", {}), needs.metrics)
            queue.append((run, Attempt(folder.path, needs, execution.checkpoint_every)))
        waiting = [run for run, _ in queue]
        if ended.results and not self._has_trained:
            log.info("%d of %d runs are finished already in %s", len(ended.results), len(runs), execution.out)
        if repeated:
            changed = next(filter(None, map(folder.changed_files, repeated.values())), None)
            cause = f"read {changed[0]}, which has changed" if changed else "lack what is asked for"
            log.info("%d finished runs are repeated, since they %s", len(repeated), cause)
        self._has_trained = True
        on_end(ended)
        if waiting and not self._should_stop():
            self._prepare_models(waiting)
            self._executor = self._executor or self._new_executor(waiting)
            self._drain(self._executor, queue, ended, on_end)
        for run_id, before in repeated.items():
            if run_id in ended.results and "omega_reference" in before:
                ended.results[run_id] = folder.with_omega(ended.results[run_id], before["omega_reference"])
        self._stop_if_signalled()
        self._first_tasks += [(run.first_task_key(), run.id in ended.results) for run in waiting]
        return ended

    def _prepare_models(self, runs: Sequence[AnyRun]) -> None:
        """A worker could do this too, but would show no progress and could not be stopped."""
        for run in runs:
            if isinstance(run, Run) and self.execution.dask is None:
                with repeatable_process(run.spec.threads):
                    run.family.prepare(run, self._stop_if_signalled)

    def forget_first_tasks(self) -> None:
        """Deletes shared first tasks that no unfinished run needs. Base weights cost more, so they stay."""
        needed = {key for key, has_ended in self._first_tasks if not has_ended}
        for key in {key for key, _ in self._first_tasks} - needed:
            if key and key.startswith("first-"):
                self.folder.checkpoint_path(key).unlink(missing_ok=True)
        self._first_tasks = []

    def _drain(
        self, executor: Executor, queue: deque[tuple[AnyRun, Attempt]], ended: Ended, on_end: Callable[[Ended], None]
    ) -> None:
        running: dict[Future[list[Reply]], Group] = {}
        tries: Counter[str] = Counter()
        give_up_at = math.inf
        # Each worker's share of the queue is split into the fewest groups of even size.
        share = math.ceil(len(queue) / executor.workers)
        size = math.ceil(share / math.ceil(share / LARGEST_GROUP))
        while (running and time.monotonic() < give_up_at) or (queue and not self._should_stop()):
            while queue and len(running) < executor.width and not self._should_stop():
                group = _next_group(queue, size)
                running[executor.submit(group)] = group
            if self._should_stop() and give_up_at == math.inf:
                executor.stop()
                give_up_at = time.monotonic() + _SECONDS_TO_SAVE
            for future in wait(running, 0.1, FIRST_COMPLETED).done:
                group = running.pop(future)
                for (run, attempt), reply in zip(group, _replies_of(future, len(group)), strict=True):
                    if again := self._settle(run, attempt, reply, ended, tries):
                        queue.append((run, again))
                on_end(ended)
        if give_up_at < math.inf:  # Its workers were told to stop, so a later call needs new ones.
            self._executor = None
            executor.close(is_complete=False)

    def _settle(self, run: AnyRun, attempt: Attempt, reply: Reply, ended: Ended, tries: Counter[str]) -> Attempt | None:
        """Records a reply, or returns the attempt to try next. A dead worker's run is tried again, alone."""
        for warning in reply.warnings:
            log.warning("%s", warning)
        if reply.output:
            try:
                # The worker has stored the result, but one of Dask's may have another disk.
                is_remote = self.execution.dask is not None
                if is_remote and not self.folder.suffices(self.folder.finished(run.id), attempt.needs):
                    self.folder.store(reply.output)
                ended.results[run.id] = reply.output.result
            except ReplayBenchError as error:
                ended.failures[run.id] = str(error)
            return None
        if reply.status == "busy":
            return replace(attempt, waits=True)
        if reply.status == "no data" and self.execution.dask is not None and not attempt.sends_data:
            return replace(attempt, sends_data=True)
        if not self._should_stop() or reply.status == "failed":
            tries[run.id] += 1
            if reply.status in ("lost", "stopped") and tries[run.id] < _TRIES:
                return replace(attempt, goes_alone=True)
            ended.failures[run.id] = reply.reason or "its worker was told to stop"
        return None

    def _new_executor(self, runs: Sequence[AnyRun]) -> Executor:
        if self.execution.dask is not None:
            try:
                from replaybench.running.cluster import Cluster
            except ImportError as error:
                raise ReplayBenchError("--dask needs the dask extra: pip install 'replaybench[dask]'") from error
            return Cluster(self.execution.dask, self.folder.path)
        width = self.execution.width(runs)
        return (
            LocalProcesses(width, gpus_of(runs))
            if width > 1
            else ThisProcess(self._should_stop, self.execution.on_step, self.raises)
        )

    def _should_stop(self) -> bool:
        return self._signal is not None or self.is_out_of_time

    def _stop_if_signalled(self) -> None:
        if self._signal:
            raise Interrupted(self._signal)

    def _on_signal(self, number: int, frame: object) -> None:
        if self._signal:
            raise KeyboardInterrupt
        self._signal = number


def _next_group(queue: deque[tuple[AnyRun, Attempt]], size: int) -> Group:
    group = [queue.popleft()]
    while queue and len(group) < size and (key := group_key(*group[0])) and key == group_key(*queue[0]):
        group.append(queue.popleft())
    return group


def _replies_of(future: Future[list[Reply]], count: int) -> list[Reply]:
    try:
        return future.result()
    except BrokenExecutor:
        reason = "its worker process died, perhaps for lack of memory"
    except CancelledError:
        reason = "lost the Dask scheduler, or it cancelled the run"
    except Exception as error:
        reason = one_line(error)
    return [Reply(status="lost", reason=reason)] * count
