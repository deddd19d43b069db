"""Named sets of settings. Each sits between the data's defaults and what the user gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaybench.data.dataset import Dataset
from replaybench.data.scenarios import make_tasks
from replaybench.methods.table import LOSSES, METHODS
from replaybench.settings.traits import is_small_and_grey, usual_augmentation
from replaybench.spec import Spec

_WHOLE_BUFFER = {"exclude_current": False, "replay_first_task": True}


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
    counts = np.bincount(dataset.y[stream])
    settings: dict[str, Any]
    if dataset.kind == "puzzles":
        settings = {"select": "min-replays"}
    elif dataset.kind == "features" or is_small_and_grey(dataset):
        # Steps are cheap here. Without augmentation, more of them only fit the buffer more closely.
        shifts = {"crop": 2, "updates": 6} if usual_augmentation(dataset) else {"updates": 3}
        settings = {"select": "loss", **shifts}
    else:
        settings = usual_augmentation(dataset) | _for_convolutions(spec)
    if dataset.kind != "puzzles" and counts.max() > 2 * counts[counts > 0].min():
        settings["keep"] = "class-balanced"
    updates = spec.updates if "updates" in spec.model_fields_set else settings.get("updates", 1)
    return settings | {"average": _averaging_rate(len(stream) / spec.batch * updates)}


def _for_convolutions(spec: Spec) -> dict[str, Any]:
    replay_batch = round(2.5 * spec.batch)  # The most that stays within twice the FLOPs of random replay.
    return {
        "loss": "er-ace",
        "lr": 0.03,
        "passes": "joint",
        "replay_batch": replay_batch if spec.memory == "unbounded" else min(replay_batch, spec.memory),
        **_WHOLE_BUFFER,
        "predict": "ncm",
        "reestimate_norm": True,
    }


def _averaging_rate(updates: float) -> float:
    """Averages over about the last 25th of the stream."""
    return min(0.5, 25 / updates)


def _generative(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    stream = sum(map(len, _training_rows(spec, dataset)))
    return {"updates": 2, "replay_batch": 3 * spec.batch, "average": _averaging_rate(2 * stream / spec.batch)}


def _raven_published(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    settings: dict[str, Any] = {"model": "rel-base", "lr": 3e-4, "base_epochs": 50, "replay_batch": 32}
    if spec.method in METHODS and METHODS[spec.method].restarts:
        return settings | {"epochs": 250, "patience": 10, "min_epochs": 50}
    return settings | ({"epochs": 50} if spec.epochs > 1 else {})  # A method that streams keeps its one pass.


def _raven_quick(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    return {"samples_per_task": min(200, *map(len, _training_rows(spec, dataset))), "base_epochs": 10}


def _er_ace_published(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    return _WHOLE_BUFFER | {"loss": "er-ace-unseen", "head": "cosine"}


def _mir_published(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    settings = {"select": "mir-least" if is_small_and_grey(dataset) else "mir", "scoring_norm": "update"}
    return settings | ({"candidates": 25, "updates": 3} if spec.data == "miniimagenet" else {})


def _der_published(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    return _WHOLE_BUFFER | {"loss": "der++"}


def _scr_published(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    own = {"loss": "scr", "scr_head": "mlp", "distort": True, "flip": not is_small_and_grey(dataset), "review": 0.1}
    return {**LOSSES["scr"].defaults, **_WHOLE_BUFFER, **own}


def _gdumb_published(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    settings = {"lr": 0.05, "momentum": 0.9, "weight_decay": 1e-6, "lr_restarts": True, "batch": 16, "crop": 4}
    return settings | ({"epochs": 128} if is_small_and_grey(dataset) else {"epochs": 256, "cutmix": 0.5, "flip": True})


def _aser_published(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    classes = len(dataset.class_names)
    candidates = max(classes * (9 if classes <= 10 else 2), 2 * spec.largest_draw)
    return _WHOLE_BUFFER | {"select": "aser-even", "candidates": candidates, "loss_scale": "mean", "passes": "joint"}


PRESETS = {
    "best": Preset("the strongest replay recipe that we found", _best, "replay"),
    "generative": Preset(
        "generative replay with two updates, more replay and averaged weights", _generative, "generative"
    ),
    "er-ace-published": Preset("ER-ACE with its authors' masks and cosine head", _er_ace_published, "replay"),
    "mir-published": Preset("MIR as its authors ran it on each data set", _mir_published, "replay"),
    "der++-published": Preset("DER++ on the whole buffer, from the first step", _der_published, "replay"),
    "scr-published": Preset("SCR with its authors' head, distortions and review", _scr_published, "replay"),
    "gdumb-published": Preset("GDumb with its authors' long training", _gdumb_published, "gdumb"),
    "aser-published": Preset("ASER's retrieval with its authors' candidates", _aser_published, "replay"),
    "raven-published": Preset("Hayes and Kanan's setting: Rel-Base, 50 epochs, r = 32", _raven_published),
    "raven-quick": Preset("a small stream of puzzles: 200 problems a task", _raven_quick),
}
# What a preset changes in how the data is read, which must be known before there is a data set.
READING = {"raven-published": {"image_size": 80}, "raven-quick": {"per_configuration": 1000}}
