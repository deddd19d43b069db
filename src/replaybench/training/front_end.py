"""Training Rel-AIR's front end without labels, once for all the runs on a data set."""

import io
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from replaybench.data.cache import cache_folder
from replaybench.data.progress import with_progress
from replaybench.errors import ReplayBenchError
from replaybench.files import held_lock, write_atomically
from replaybench.models.raven.air import AIR, shrunk
from replaybench.models.raven.rel_air import SCALES, FrontEnd
from replaybench.randomness import Streams
from replaybench.selection.isolation import kept_random_state, seed_global_generators
from replaybench.training.devices import device_of
from replaybench.training.run import Run

FORMAT = 1  # Raise this with any change to AIR or its training, so that caches are rebuilt.
_BATCH, _RATE, _LARGEST_GRADIENT = 64, 1e-3, 100


def front_end_files(run: Run, on_step: Callable[[], None] = lambda: None) -> dict[str, Path]:
    """By configuration. Those that the cache lacks are trained first."""
    folder = cache_folder() / "air" / f"{FORMAT}-{run.dataset.checksum[:24]}-{run.spec.air_steps}"
    files = {configuration: folder / f"{configuration}.pt" for configuration in SCALES}
    for configuration, path in files.items():
        with held_lock(path), kept_random_state():
            if not path.exists():
                logging.getLogger("replaybench").info("training the front end for %s, into %s", configuration, folder)
                torch.save(_trained(run, configuration, on_step).state_dict(), weights := io.BytesIO())
                write_atomically(path, weights.getvalue())
    return files


def load_front_end(run: Run, front_end: FrontEnd) -> None:
    for configuration, path in front_end_files(run).items():
        try:
            front_end[configuration].load_state_dict(torch.load(path, "cpu", weights_only=True))
        except Exception as error:
            raise ReplayBenchError(f"{path} is damaged; delete it to train it again") from error


def _trained(run: Run, configuration: str, on_step: Callable[[], None]) -> AIR:
    dataset, device = run.dataset, device_of(run.spec.device)
    rows = np.flatnonzero(dataset.is_training & (dataset.task == dataset.task_names.index(configuration)))
    seed_global_generators(rng := Streams(0).at(f"front end for {configuration}"))
    air = AIR(SCALES[configuration]).to(device)
    optimizer, steps = (
        torch.optim.Adam(air.parameters(), _RATE, fused=device.type != "mps"),
        run.spec.air_steps * air.slots,
    )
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
