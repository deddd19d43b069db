"""Training on a Dask cluster. Dask schedules the runs, and repeats those of a lost worker."""

import hashlib
import logging
import math
import platform
import shutil
import tempfile
import time
import uuid
import warnings
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import distributed
import numpy as np

from replaybench.data.dataset import Dataset
from replaybench.errors import ReplayBenchError, one_line
from replaybench.files import write_atomically
from replaybench.running.executors import is_users_function
from replaybench.running.worker import Group, Reply, train_in_worker
from replaybench.training.run import Data, Run

# Dask has no one error for a scheduler that has gone.
_DISCONNECTED = (OSError, RuntimeError, AttributeError, distributed.client.ClosedClientError)


class Cluster:
    width: float = math.inf

    def __init__(self, client_or_address: Any, out: Path) -> None:
        self._made_client = isinstance(client_or_address, str)
        self.client = _connect(client_or_address) if self._made_client else client_or_address
        if not self.client.nthreads():
            logging.getLogger("replaybench").warning("the cluster has no workers yet; the runs wait for them")
        self._executor = self.client.get_executor(pure=False)
        self._token = f"replaybench-{uuid.uuid4().hex}"
        # A worker that sees this file shares our disk.
        self._marker = out / ".locks" / self._token
        write_atomically(self._marker, "")
        # Named after the output folder, so that a repeated command finds a worker's checkpoints.
        self._scratch = "replaybench-" + hashlib.sha256(f"{platform.node()} {out}".encode()).hexdigest()[:16]
        self._shipped: dict[str, distributed.Future] = {}
        self._runs_can_save = True

    @property
    def workers(self) -> int:
        with suppress(*_DISCONNECTED):
            return max(1, len(self.client.nthreads()))
        return 1

    def submit(self, group: Group) -> Future[list[Reply]]:
        self._runs_can_save = not is_users_function(group)
        try:
            run, shipped = group[0][0], None  # A group has one data set.
            if isinstance(run, Run) and (any(attempt.sends_data for _, attempt in group) or not run.data.folder):
                shipped = self._ship(run.data.open())
            return self._executor.submit(_work, group, self._marker, self._scratch, shipped)
        except _DISCONNECTED as error:
            raise ReplayBenchError("lost the Dask scheduler; repeat the command to carry on") from error

    def stop(self) -> None:
        with suppress(*_DISCONNECTED):
            distributed.Event(self._token, self.client).set()
            if not (self._runs_can_save and self.client.nthreads()):  # Nobody has anything to save.
                self._executor.shutdown(wait=False)

    def close(self, is_complete: bool) -> None:
        self._marker.unlink(missing_ok=True)
        with suppress(*_DISCONNECTED):
            self._executor.shutdown(wait=False)
            if is_complete:
                self.client.run(_remove_scratch, self._scratch, on_error="ignore")
        if self._made_client:
            self.client.close()

    def _ship(self, dataset: Dataset) -> distributed.Future:
        """Sends the data as a task and not by scattering, so that the scheduler can resend it if a worker is lost."""
        if dataset.checksum not in self._shipped:
            copy = replace(dataset, x=np.asarray(dataset.x), folder=None)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                self._shipped[dataset.checksum] = self.client.submit(_unwrap, _Parcel(copy), pure=False)
        return self._shipped[dataset.checksum]


class _Parcel:
    """Hides the data set from Dask, which would take a bare dataclass apart."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset


def _unwrap(parcel: _Parcel) -> Dataset:
    return parcel.dataset


def _connect(address: str) -> distributed.Client:
    try:
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise ReplayBenchError(f"cannot reach the Dask scheduler at {address}: {one_line(error)}") from error


def _work(group: Group, marker: Path, scratch: str, dataset: Dataset | None) -> list[Reply]:
    if not marker.exists():
        group = [(run, replace(attempt, out=Path(tempfile.gettempdir(), scratch))) for run, attempt in group]
    event, asked_at, stopped = distributed.Event(marker.name), -math.inf, False

    def should_stop() -> bool:
        nonlocal asked_at, stopped
        if not stopped and time.monotonic() - asked_at > 1:
            asked_at, stopped = time.monotonic(), event.is_set()
        return stopped

    if dataset:
        group = [(replace(run, data=Data(dataset)), attempt) for run, attempt in group if isinstance(run, Run)]
    return train_in_worker(group, should_stop)


def _remove_scratch(scratch: str) -> None:
    shutil.rmtree(Path(tempfile.gettempdir(), scratch), ignore_errors=True)
