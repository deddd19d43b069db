"""Named sets of settings. Each sits between the data's defaults and what the user gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaybench.data.dataset import Dataset
from replaybench.data.scenarios import as_streamed, make_tasks
from replaybench.methods.table import METHODS
from replaybench.settings.authors import usual_augmentation
from replaybench.spec import Spec


@dataclass(frozen=True)
class Preset:
    summary: str
    # Gets the spec as it stands without the preset.
    settings: Callable[[Spec, Dataset], dict[str, Any]]
    method: str | None = None  # Set for a recipe, which is one learner; a preset without it suits every method.


def _training_rows(spec: Spec, dataset: Dataset) -> list[np.ndarray]:
    """For seed 0 and testing, so that a preset's settings are the same for all seeds and while tuning."""
    return [task.train for task in make_tasks(dataset, spec.model_copy(update={"seed": 0, "evaluate_on": "test"}))]


def _best(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    """Tuned on validation data of MNIST and CIFAR-10; docs/recommend.md has the method."""
    stream = np.concatenate(_training_rows(spec, dataset))
    counts = np.bincount(as_streamed(dataset, spec.model_copy(update={"seed": 0})).y[stream])
    settings: dict[str, Any]
    if dataset.kind == "puzzles":
        settings = {}  # No policy is shown to beat random replay on puzzles.
    elif dataset.kind == "features" or dataset.is_small_and_grey:
        # Steps are cheap here. Without augmentation, more of them only fit the buffer more closely.
        shifts = {"crop": 2, "updates": 6} if usual_augmentation(dataset) else {"updates": 3}
        # Warps imitate other people's handwriting. On Fashion-MNIST's aligned photos they lose four points.
        warps = {"crop": 1, "warp": 0.3} if spec.data in ("mnist", "mnist-5k") and usual_augmentation(dataset) else {}
        settings = {"select": "loss", **shifts, **warps}
    else:
        settings = usual_augmentation(dataset) | _for_convolutions(spec)
    if dataset.kind != "puzzles" and counts.max() > 2 * counts[counts > 0].min():
        settings["keep"] = "class-balanced"
    updates = spec.updates if "updates" in spec.model_fields_set else settings.get("updates", 1)
    steps = len(stream) / spec.batch if spec.steps_per_task == "off" else spec.steps_per_task * spec.task_count
    return settings | {"average": averaging_rate(steps * updates)}


def _for_convolutions(spec: Spec) -> dict[str, Any]:
    # Muon needs batch norm after each convolution, which a user's network may lack. It also yields to an optimiser
    # that the user or a protocol has chosen.
    is_chosen = bool(spec.model_fields_set & {"optimizer", "momentum", "weight_decay"})
    uses_muon = spec.optimizer == "muon" or (spec.model == "resnet18" and not is_chosen)
    settings = {"optimizer": "muon", "lr": 0.02} if uses_muon else {"lr": 0.03}
    # Replay gets as much as keeps a stream of five tasks within twice the FLOPs of random replay.
    skips_first_task = uses_muon and spec.task_count > 1 and not spec.replay_first_task
    replay_batch = round((2.9 if skips_first_task else 2.5) * spec.batch)
    return settings | {
        "loss": "er-ace",
        "passes": "joint",
        "replay_batch": replay_batch if spec.memory == "unbounded" else min(replay_batch, spec.memory),
        "exclude_current": False,
        "replay_first_task": not skips_first_task,
        "predict": "ncm",
        "reestimate_norm": True,
    }


def averaging_rate(updates: float) -> float:
    """Averages over about the last 25th of the stream."""
    return min(0.5, 25 / updates)


def _generative(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    stream = sum(map(len, _training_rows(spec, dataset)))
    return {"updates": 2, "replay_batch": 3 * spec.batch, "average": averaging_rate(2 * stream / spec.batch)}


def _raven_published(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    settings: dict[str, Any] = {"model": "rel-base", "lr": 3e-4, "base_epochs": 50, "replay_batch": 32}
    if spec.method in METHODS and METHODS[spec.method].restarts:
        return settings | {"epochs": 250, "patience": 10, "min_epochs": 50}
    return settings | ({"epochs": 50} if spec.epochs > 1 else {})  # A method that streams keeps its one pass.


def _raven_quick(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    return {"samples_per_task": min(200, *map(len, _training_rows(spec, dataset))), "base_epochs": 10}


PRESETS = {
    "best": Preset("the strongest replay recipe that we found", _best, "replay"),
    "generative": Preset(
        "generative replay with two updates, more replay and averaged weights", _generative, "generative"
    ),
    "raven-published": Preset("Hayes and Kanan's setting: Rel-Base, 50 epochs, r = 32", _raven_published),
    "raven-quick": Preset("a small stream of puzzles: 200 problems a task", _raven_quick),
}
# What a preset changes in how the data is read, which must be known before there is a data set.
READING = {"raven-published": {"image_size": 80}, "raven-quick": {"per_configuration": 1000}}
