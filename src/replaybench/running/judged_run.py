"""A call of the training function that `judge` was given, as a run that workers and the output folder can handle."""

import hashlib
import json
import math
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from replaybench.analysis.results import FORMAT, Result
from replaybench.errors import ReplayBenchError
from replaybench.running.result import versions
from replaybench.training.devices import repeatable_process
from replaybench.training.run import Run, UserFunction, run_id

# A run's flat record uses these names itself.
RESERVED = ("id", "status", "arm", "seed", "train_s", "train_checksum")


@dataclass(frozen=True)
class JudgedSpec:
    seed: int
    threads: int


@dataclass(frozen=True)
class JudgedRun:
    """`function` has the arm's arguments bound, so its checksum covers them. `arguments` shows them as plain data."""

    label: str
    arguments: dict[str, Any]
    function: UserFunction
    spec: JudgedSpec

    @cached_property
    def id(self) -> str:
        identity = json.dumps([self.label, self.function.checksum, self.spec.seed, self.spec.threads])
        return run_id(self.label, self.spec.seed, hashlib.sha256(identity.encode()).hexdigest()[:16])

    @property
    def named_paths(self) -> tuple[str, ...]:
        return self.function.paths

    def with_seed(self, seed: int) -> "JudgedRun":
        return replace(self, spec=replace(self.spec, seed=seed))

    def first_task_key(self) -> None:
        return None

    def call(self) -> Result:
        seed = self.spec.seed
        with repeatable_process(self.spec.threads):
            train = self.function.load()
            # Arms are compared seed by seed, which must hold even if the function seeds nothing itself.
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.manual_seed(seed)
            start = time.perf_counter()
            numbers = self._numbers(train(seed))
        finished = all(map(math.isfinite, numbers.values()))
        return {
            "format": FORMAT,
            "kind": "judged",
            "id": self.id,
            "status": "finished" if finished else "diverged",
            "spec": {"arm": self.label, "seed": seed, **self.arguments},
            "code": {"train": self.function.checksum},
            "metrics": numbers if finished else {},
            "cost": {"train_s": time.perf_counter() - start},
            "files": {},
            "files_read": {},  # The worker fills this in.
            # Which device the function used is unknown, so this is the one that it could have used.
            "versions": versions(device_name=torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"),
        }

    def _numbers(self, returned: object) -> dict[str, float]:
        if not isinstance(returned, Mapping) or not returned:
            raise ReplayBenchError(f"train should return a dict of numbers, not {returned!r:.60}")
        numbers = {}
        for name, value in returned.items():
            if not isinstance(name, str) or name in RESERVED or name in self.arguments:
                raise ReplayBenchError(f"train cannot call a number {name!r}; give it a name that is not in use")
            plain = value.tolist() if hasattr(value, "tolist") else value
            if not isinstance(plain, int | float):
                raise ReplayBenchError(f"train should return one number as {name!r}, not a {type(plain).__name__}")
            numbers[name] = float(plain)
        return numbers


AnyRun = Run | JudgedRun
