"""Where runs train: in this process, or in local worker processes. Dask is in `cluster.py`."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Protocol

import loky
import psutil
import torch

from replaybench.allocator import keep_freed_memory
from replaybench.running.judged_run import JudgedRun
from replaybench.running.signals import STOP_SIGNALS, stop_signals_handled, stop_signals_held
from replaybench.running.worker import Group, Reply, train, train_in_worker
from replaybench.training.checkpoints import OnStep

_FEEDER_PATIENCE_S = 2


class Executor(Protocol):
    width: float  # How many groups to have under way at once.

    @property
    def workers(self) -> int: ...

    def submit(self, group: Group) -> Future[list[Reply]]: ...

    def stop(self) -> None:
        """Ask the runs under way to save and return. Calls of a user's function cannot save, and are given up."""

    def close(self, is_complete: bool) -> None: ...


class ThisProcess:
    width: float = 1
    workers = 1

    def __init__(self, should_stop: Callable[[], bool], on_step: OnStep, raises: bool) -> None:
        self.should_stop, self.on_step, self.raises = should_stop, on_step, raises

    def submit(self, group: Group) -> Future[list[Reply]]:
        future: Future[list[Reply]] = Future()
        group = [(run, replace(attempt, is_here=True)) for run, attempt in group]
        future.set_result(train(group, self.should_stop, self.on_step, self.raises))
        return future

    def stop(self) -> None:
        pass

    def close(self, is_complete: bool) -> None:
        pass


def is_users_function(group: Group) -> bool:
    return any(isinstance(run, JudgedRun) for run, _ in group)


class LocalProcesses:
    """A pool of one process for each job slot, so that a killed worker takes no other run with it.

    The pools are loky's, so a user's script needs no `__main__` guard.
    """

    def __init__(self, width: int, gpus: int = 0) -> None:
        self.width: float = width
        self.workers, self._gpus = width, gpus
        self._gpu_of: dict[loky.ProcessPoolExecutor, int] = {}
        # Workers save and stop when the first pipe closes, and exit with the second. Killing this process closes both.
        self._stop_line, self._stop_end = Pipe(duplex=False)
        self._exit_line, self._exit_end = Pipe(duplex=False)
        self._pools: dict[loky.ProcessPoolExecutor, Future[list[Reply]]] = {}
        self._others_feeders = _feeder_threads()

    def submit(self, group: Group) -> Future[list[Reply]]:
        for pool in [pool for pool, last in self._pools.items() if last.done()]:
            # A worker that a signal has stopped would refuse every later run, and a CUDA fault may outlast its run.
            last = self._pools.pop(pool)
            if not last.exception() and not any(
                reply.status == "stopped" or "CUDA" in reply.reason for reply in last.result()
            ):
                with suppress(BrokenExecutor):
                    return self._start(pool, group)
            pool.shutdown(kill_workers=True)
        # Each run sets its own thread count; NumPy's BLAS would otherwise start a thread per core in every worker.
        env = dict.fromkeys(("OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1")
        env["LOKY_MAX_MEMORY_LEAK_SIZE"] = str(1 << 50)  # Loky would take a large run for a leak, and warn.
        gpu = min(range(self._gpus), key=[self._gpu_of[pool] for pool in self._pools].count, default=0)
        # A user's code may name cuda:0, as the Hugging Face Trainer does, so it is shown no other GPU.
        sees_one_gpu = self._gpus > 1 and is_users_function(group)
        if sees_one_gpu:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            env["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu].strip() if visible else str(gpu)
        arguments = self._stop_line, self._exit_line, 0 if sees_one_gpu else gpu
        pool = loky.ProcessPoolExecutor(1, initializer=_prepare_worker, initargs=arguments, env=env)
        self._gpu_of[pool] = gpu
        with stop_signals_held():
            return self._start(pool, group)

    def stop(self) -> None:
        self._stop_end.close()

    def close(self, is_complete: bool) -> None:
        # Everything is on disk by now, and waiting for torch to unload would add a second.
        for pool in self._pools:
            pool.shutdown(kill_workers=True)
        for end in (self._stop_end, self._stop_line, self._exit_end, self._exit_line):
            end.close()
        # A pool does not wait for this daemon thread, which may be the one to release its semaphores. If Python exits
        # in the middle of that, the resource tracker prints a warning.
        for feeder in _feeder_threads() - self._others_feeders:
            feeder.join(_FEEDER_PATIENCE_S)

    def _start(self, pool: loky.ProcessPoolExecutor, group: Group) -> Future[list[Reply]]:
        self._pools[pool] = pool.submit(_work, group)
        return self._pools[pool]


def _feeder_threads() -> set[threading.Thread]:
    return {thread for thread in threading.enumerate() if thread.name == "QueueFeederThread"}


_STOP = threading.Event()
_CANNOT_SAVE = threading.Event()
_WORKING = threading.Lock()


def _work(group: Group) -> list[Reply]:
    with _WORKING:
        if not is_users_function(group):
            return train_in_worker(group, _STOP.is_set)
        _CANNOT_SAVE.set()
        try:
            # The system ends the process, so the function cannot catch the signal and return half a result.
            with stop_signals_handled(signal.SIG_DFL):
                return train_in_worker(group, _STOP.is_set)
        finally:
            _CANNOT_SAVE.clear()


def _exit_with_children() -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.terminate()
    os._exit(1)


def _prepare_worker(stop_line: Connection, exit_line: Connection, gpu: int) -> None:
    keep_freed_memory()
    if gpu:
        torch.cuda.set_device(gpu)

    def stop_with_parent() -> None:
        wait([stop_line])  # On Windows, poll() raises if the pipe has closed already.
        _STOP.set()
        if _CANNOT_SAVE.is_set():
            _exit_with_children()
        wait([exit_line])
        with _WORKING:
            os._exit(1)

    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: _STOP.set())
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=stop_with_parent, daemon=True).start()
