"""Where and how runs are carried out."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import loky

from replaybench.analysis.tensorboard import require_tensorboard
from replaybench.errors import ReplayBenchError
from replaybench.running.judged_run import AnyRun
from replaybench.training.checkpoints import SECONDS_BETWEEN_CHECKPOINTS, OnStep
from replaybench.training.devices import gpus_for
from replaybench.training.run import Run

_MOST_JOBS = 1024


@dataclass(frozen=True)
class Execution:
    """None of these changes a result."""

    out: Path
    jobs: int | None = None
    dask: Any = None
    shard: str | None = None
    save_model: bool = False
    tensorboard: bool = False
    checkpoint_every: float = SECONDS_BETWEEN_CHECKPOINTS
    on_step: OnStep = lambda done, total: None

    def __post_init__(self) -> None:
        object.__setattr__(self, "out", self.out.expanduser())
        if file := next(filter(os.path.isfile, (self.out, *self.out.parents)), None):
            raise ReplayBenchError(f"cannot use {self.out} as the output folder: {file} is a file")
        if self.jobs is not None and (type(self.jobs) is not int or not 1 <= self.jobs <= _MOST_JOBS):
            raise ReplayBenchError(f"jobs should be a whole number from 1 to {_MOST_JOBS:,}, not {self.jobs!r}")
        if self.jobs is not None and self.dask is not None:
            raise ReplayBenchError("give --jobs or --dask, not both: on a cluster, its workers set the number of jobs")
        if self.dask is not None and not (hasattr(self.dask, "get_executor") or _is_address(self.dask)):
            raise ReplayBenchError(f"dask should be an address such as tcp://host:8786 or a client, not {self.dask!r}")
        if not self.checkpoint_every >= 0:
            raise ReplayBenchError(f"checkpoint_every should be 0 or more seconds, not {self.checkpoint_every}")
        if self.tensorboard:
            require_tensorboard()
        self.runs_of_shard([])  # This refuses a bad shard now.

    def runs_of_shard(self, runs: Sequence[AnyRun]) -> Sequence[AnyRun]:
        if self.shard is None:
            return runs
        index, _, count = str(self.shard).partition("/")
        if not (index.isdecimal() and count.isdecimal() and int(index) <= int(count) > 0):
            raise ReplayBenchError(f"--shard should be i/n with i from 1 to n, such as 2/4, not {self.shard!r}")
        # Job arrays count from 0 or from 1. With shard 0 the same as shard n, both cover every run once.
        return runs[(int(index) - 1) % int(count) :: int(count)]

    def width(self, runs: Sequence[AnyRun]) -> int:
        threads = max((run.spec.threads for run in runs), default=1)
        return self.jobs or gpus_of(runs) or max(1, loky.cpu_count() // threads)


def gpus_of(runs: Sequence[AnyRun]) -> int:
    """A user's training function is taken to use a GPU if there is one."""
    return max(map(gpus_for, {run.spec.device if isinstance(run, Run) else "auto" for run in runs}), default=0)


def _is_address(value: object) -> bool:
    return isinstance(value, str) and ":" in value
