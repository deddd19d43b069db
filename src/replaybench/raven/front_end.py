"""Training Rel-AIR's front end without labels, once for all the runs on a data set."""

import io
import logging
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

from replaybench.data.cache import cache_folder
from replaybench.data.dataset import Dataset
from replaybench.data.progress import with_progress
from replaybench.errors import ReplayBenchError
from replaybench.files import held_lock, pause, write_atomically
from replaybench.models.family import RunOfFamily
from replaybench.randomness import Streams
from replaybench.raven.networks.air import AIR, shrunk
from replaybench.raven.networks.rel_air import SCALES, FrontEnd
from replaybench.selection.isolation import kept_random_state, seed_global_generators

FORMAT = 1  # Raise this with any change to AIR or its training, and give rel-air a new revision too.
_BATCH, _RATE, _LARGEST_GRADIENT = 64, 1e-3, 100


def _paths(run: RunOfFamily) -> dict[str, Path]:
    folder = cache_folder() / "air" / f"{FORMAT}-{run.dataset.checksum[:24]}-{run.spec.air_steps}"
    return {configuration: folder / f"{configuration}.pt" for configuration in SCALES}


def steps_to_train(runs: Iterable[RunOfFamily]) -> int:
    """How many steps it takes to train the front ends that these runs need and the cache lacks."""
    steps = {
        path: run.spec.air_steps * len(SCALES[configuration])
        for run in runs
        for configuration, path in _paths(run).items()
    }
    return sum(count for path, count in steps.items() if not path.exists())


def front_end_files(run: RunOfFamily, on_step: Callable[[], None] = lambda: None) -> dict[str, Path]:
    """Each configuration's weights file, trained first if the cache lacks it.

    `on_step` is called at each step, and while waiting for another process. It may raise to stop the work.
    """
    files = _paths(run)
    missing = {configuration: path for configuration, path in files.items() if not path.exists()}
    if missing and torch.get_default_dtype() != torch.float32:
        # Otherwise the cache would give later runs other weights than they would train.
        raise ReplayBenchError(
            f"rel-air's front end needs torch's default dtype float32, not {torch.get_default_dtype()}"
        )
    rows = {configuration: _training_rows(run.dataset, configuration) for configuration in missing}

    def wait() -> None:
        on_step()
        pause()

    for configuration, path in missing.items():
        logging.getLogger("replaybench").info("training the front end for %s, into %s", configuration, path.parent)
        with held_lock(path, wait), kept_random_state():
            if not path.exists():  # Another process may have trained it while this one waited.
                air = _trained(run, configuration, rows[configuration], on_step)
                torch.save(air.state_dict(), weights := io.BytesIO())
                write_atomically(path, weights.getvalue())
    return files


def load_front_end(run: RunOfFamily, front_end: FrontEnd) -> None:
    for configuration, path in front_end_files(run).items():
        try:
            front_end[configuration].load_state_dict(torch.load(path, "cpu", weights_only=True))
        except Exception as error:
            raise ReplayBenchError(f"{path} is damaged; delete it to train it again") from error


def _training_rows(dataset: Dataset, configuration: str) -> np.ndarray:
    rows = np.flatnonzero(dataset.is_training & (dataset.task == dataset.task_names.index(configuration)))
    if not len(rows):
        raise ReplayBenchError(
            f"rel-air learns from all seven configurations, but {configuration} has no training problems"
        )
    return rows


def _trained(run: RunOfFamily, configuration: str, rows: np.ndarray, on_step: Callable[[], None]) -> AIR:
    dataset, device = run.dataset, run.device
    seed_global_generators(rng := Streams(0).at(f"front end for {configuration}"))
    air = AIR(SCALES[configuration]).to(device)
    optimizer = torch.optim.Adam(air.parameters(), _RATE, fused=device.type != "mps")
    steps = run.spec.air_steps * air.slots
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 3 * (1 - step / steps)))
    for _ in with_progress(range(steps), f"Finding the objects of {configuration}"):
        on_step()
        pixels = dataset.x[rng.choice(rows, _BATCH), rng.integers(dataset.x.shape[1], size=_BATCH)]
        optimizer.zero_grad()
        air.loss(shrunk(1 - torch.from_numpy(pixels).to(device) / 255)).backward()
        if not torch.nn.utils.clip_grad_norm_(air.parameters(), _LARGEST_GRADIENT).isfinite():
            raise ReplayBenchError(f"the front end for {configuration} diverged; try other air_steps")
        optimizer.step()
        schedule.step()
    return air
