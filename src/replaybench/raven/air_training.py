"""Training Rel-AIR's front end without labels, and finding each problem's objects, once for all runs on a data set."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybench.data.cache import cache_folder
from replaybench.data.dataset import Dataset
from replaybench.data.progress import with_progress
from replaybench.errors import ReplayBenchError
from replaybench.files import pause
from replaybench.models.family import RunOfFamily
from replaybench.randomness import Streams
from replaybench.raven.networks.air import AIR, shrunk
from replaybench.raven.networks.front_end import SCALES, Found, FrontEnd, panel_keys
from replaybench.selection.isolation import kept_random_state, seed_global_generators
from replaybench.tensor_files import cached

FORMAT = 2  # Raise this with any change to AIR or its training, and give rel-air a new revision too.
_BATCH, _RATE, _LARGEST_GRADIENT = 64, 1e-3, 100
_PROBLEMS_IN_A_SEARCH = 32

OnStep = Callable[[], None]


def configurations_in(run: RunOfFamily) -> list[str]:
    rows = np.concatenate([rows for task in run.tasks for rows in (task.train, task.validation, task.test)])
    return [name for name in run.dataset.task_names if _is_of(run.dataset, [name])[rows].any()]


def steps_to_train(runs: Iterable[RunOfFamily]) -> int:
    """How many steps it takes to train the AIRs that these runs need and the cache lacks."""
    steps = {_path(run, name): _steps(run, name) for run in runs for name in configurations_in(run)}
    return sum(count for path, count in steps.items() if not path.exists())


def front_end_of(run: RunOfFamily, on_step: OnStep = lambda: None) -> FrontEnd:
    """Does first what the cache lacks. `on_step` is called at each step, and while waiting. It may raise to stop."""
    names = configurations_in(run)
    rows = {name: _training_rows(run, name) for name in names}
    with kept_random_state():
        weights = {
            name: _cached(_path(run, name), partial(_trained, run, name, rows[name], on_step), on_step)
            for name in names
        }
        front_end = with_weights(weights)
    key = hashlib.sha256(" ".join(names).encode()).hexdigest()[:16]
    front_end.found = Found(**_cached(_path(run, f"objects-{key}"), partial(_found, run, front_end, on_step), on_step))
    return front_end


def with_weights(weights: dict[str, dict[str, Tensor]]) -> FrontEnd:
    airs = {name: AIR(SCALES[name]) for name in weights}
    for name, air in airs.items():
        air.load_state_dict(weights[name])
    return FrontEnd(list(airs), airs)


def _path(run: RunOfFamily, name: str) -> Path:
    folder = f"{FORMAT}-{run.dataset.checksum[:24]}-{run.spec.validation}-{run.spec.air_steps}"
    return cache_folder() / "air" / folder / f"{name}.pt"


def _steps(run: RunOfFamily, configuration: str) -> int:
    return run.spec.air_steps * len(SCALES[configuration])


def _cached(path: Path, make: Callable[[], dict[str, Tensor]], on_step: OnStep) -> Any:
    def wait() -> None:
        on_step()
        pause()

    def made() -> dict[str, Tensor]:
        if (dtype := torch.get_default_dtype()) != torch.float32:
            # Otherwise the cache would give later runs other values than they would work out.
            raise ReplayBenchError(f"rel-air's front end needs torch's default dtype float32, not {dtype}")
        logging.getLogger("replaybench").info("preparing rel-air's front end, into %s", path)
        return make()

    return cached(path, made, wait)


def _is_of(dataset: Dataset, configurations: Iterable[str]) -> np.ndarray:
    assert dataset.task is not None
    return np.isin(dataset.task, [dataset.task_names.index(name) for name in configurations])


def _training_rows(run: RunOfFamily, configuration: str) -> np.ndarray:
    dataset, held_out = run.dataset, np.concatenate([task.validation for task in run.tasks])
    rows = np.flatnonzero(dataset.is_training & _is_of(dataset, [configuration]))
    if not len(rows := np.setdiff1d(rows, held_out)):
        raise ReplayBenchError(f"{configuration} has no training problems, from which rel-air learns its objects")
    return rows


def as_ink(pixels: np.ndarray, device: torch.device) -> Tensor:
    return 1 - torch.from_numpy(pixels).to(device) / 255


def _trained(run: RunOfFamily, configuration: str, rows: np.ndarray, on_step: OnStep) -> dict[str, Tensor]:
    dataset, device, steps = run.dataset, run.device, _steps(run, configuration)
    seed_global_generators(rng := Streams(0).at(f"front end for {configuration}"))
    air = AIR(SCALES[configuration]).to(device)
    optimizer = torch.optim.Adam(air.parameters(), _RATE, fused=device.type != "mps")
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 3 * (1 - step / steps)))
    for _ in with_progress(range(steps), f"Learning the objects of {configuration}"):
        on_step()
        pixels = dataset.x[rng.choice(rows, _BATCH), rng.integers(dataset.x.shape[1], size=_BATCH)]
        optimizer.zero_grad()
        air.loss(shrunk(as_ink(pixels, device))).backward()
        if not torch.nn.utils.clip_grad_norm_(air.parameters(), _LARGEST_GRADIENT).isfinite():
            raise ReplayBenchError(f"the front end for {configuration} diverged; try other air_steps")
        optimizer.step()
        schedule.step()
    return air.state_dict()


def _found(run: RunOfFamily, front_end: FrontEnd, on_step: OnStep) -> dict[str, Tensor]:
    dataset, keys, poses = run.dataset, [], []
    rows = np.flatnonzero(_is_of(dataset, front_end.configurations))
    for start in with_progress(range(0, len(rows), _PROBLEMS_IN_A_SEARCH), "Finding each problem's objects"):
        on_step()
        x = as_ink(dataset.take(rows[start : start + _PROBLEMS_IN_A_SEARCH]), run.device)
        keys.append(panel_keys(x).flatten())
        poses.append(front_end.search(x).flatten(0, 1).cpu())
    in_order = torch.cat(keys).sort(stable=True)
    return Found(in_order.values, torch.cat(poses)[in_order.indices])._asdict()
