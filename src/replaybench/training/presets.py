"""Named sets of settings. Each sits between the data's defaults and what the user gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaybench.data.dataset import Dataset
from replaybench.data.scenarios import make_tasks
from replaybench.training.methods import METHODS
from replaybench.training.spec import Spec
from replaybench.training.traits import usual_augmentation

_AVERAGED_SHARES = 25  # The weights are averaged over about the last 25th of the stream.


@dataclass(frozen=True)
class Preset:
    summary: str
    # Gets the spec as it stands without the preset.
    settings: Callable[[Spec, Dataset], dict[str, Any]]
    method: str | None = None  # Set for a recipe, which is one learner; a preset without it suits every method.


def _best(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    """Tuned on validation data of MNIST and CIFAR-10; docs/recipe.md has the method."""
    stream = np.concatenate([task.train for task in make_tasks(dataset, spec)])
    settings: dict[str, Any] = {"average": min(0.5, _AVERAGED_SHARES * spec.batch / len(stream) / spec.updates)}
    if dataset.kind == "puzzles":
        return settings | {"select": "min-replays"}
    counts = np.bincount(dataset.y[stream])
    replay_batch = round(2.5 * spec.batch)
    return (
        settings
        | usual_augmentation(dataset)
        | {
            "loss": "er-ace",
            "lr": 0.03,
            "passes": "joint",
            "replay_batch": replay_batch if spec.memory == "unbounded" else min(replay_batch, spec.memory),
            "replay_first_task": True,
            "exclude_current": False,
            "keep": "class-balanced" if counts.max() > 2 * counts[counts > 0].min() else "reservoir",
            "predict": "ncm",
            "reestimate_norm": True,
        }
    )


def _generative(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    return {}


def _raven_published(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    settings: dict[str, Any] = {"model": "rel-base", "lr": 3e-4, "base_epochs": 50, "replay_batch": 32}
    if METHODS[spec.method].restarts:
        return settings | {"epochs": 250, "patience": 10, "min_epochs": 50}
    return settings | {"epochs": 50}


def _raven_quick(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    return {"samples_per_task": min(200, *(len(task.train) for task in make_tasks(dataset, spec))), "base_epochs": 10}


PRESETS = {
    "best": Preset("the strongest replay recipe that we found", _best, "replay"),
    "generative": Preset("generative replay with several updates per batch", _generative, "generative"),
    "raven-published": Preset("Hayes and Kanan's setting: Rel-Base, 50 epochs, r = 32", _raven_published),
    "raven-quick": Preset("a small stream of puzzles: 200 problems a task", _raven_quick),
}
# What a preset changes in how the data is read, which must be known before there is a data set.
READING = {"raven-published": {"image_size": 80}, "raven-quick": {"per_configuration": 1000}}
