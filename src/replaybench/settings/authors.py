"""The settings with which each method's authors ran it. docs/settings.md says what still differs from their code."""

from collections.abc import Callable
from typing import Any

from replaybench.data.dataset import Dataset
from replaybench.families import family_of
from replaybench.methods.table import LOSSES
from replaybench.spec import Spec

WHOLE_BUFFER = {"exclude_current": False, "replay_first_task": True}


def _er_ace(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    return WHOLE_BUFFER | {"loss": "er-ace", "head": "cosine"}


def _der(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    return WHOLE_BUFFER | {"loss": "der++"}


def _mir(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    settings = {"select": "mir-least" if dataset.is_small_and_grey else "mir", "scoring_norm": "update"}
    return settings | ({"candidates": 25, "updates": 3} if spec.data == "miniimagenet" else {})


def _scr(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    return {
        **LOSSES["scr"].defaults,
        **WHOLE_BUFFER,
        "loss": "scr",
        "scr_head": "mlp",
        "distort": True,
        "flip": not dataset.is_small_and_grey,
        "review": 0.0 if spec.scenario == "blurry" else 0.1,  # A blurry stream has no end of a task to review at.
    }


def _aser(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    classes = len(dataset.class_names)
    candidates = max(classes * (9 if classes <= 10 else 2), 2 * spec.largest_draw)
    return WHOLE_BUFFER | {"select": "aser-even", "candidates": candidates, "loss_scale": "mean", "passes": "joint"}


def _gdumb(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    settings: dict[str, Any] = {"lr_restarts": True, "batch": 16, "epochs": 128 if dataset.is_small_and_grey else 256}
    # The authors' learning rate would ruin a pretrained network.
    if spec.optimizer == "sgd" and not family_of(spec.model, is_users=True).is_pretrained:
        settings |= {"lr": 0.05, "momentum": 0.9, "weight_decay": 1e-6}
    if dataset.kind == "images":
        settings["crop"] = min(4, min(dataset.x.shape[2:]) // 4)
        settings |= {} if dataset.is_small_and_grey else {"cutmix": 0.5, "flip": True}
    return settings


def _icarl(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    decays = dataset.kind == "images" and not dataset.is_small_and_grey and spec.optimizer == "sgd"
    return _shifts_and_flips(spec, dataset) | ({"weight_decay": 1e-5} if decays else {})


def _shifts_and_flips(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    return {} if dataset.is_small_and_grey else usual_augmentation(dataset)


def _mkd(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    replay_batch = 64 if spec.memory == "unbounded" else min(64, spec.memory)
    settings = WHOLE_BUFFER | {"replay_batch": replay_batch, "loss_scale": "mean", "passes": "joint"}
    if "optimizer" not in spec.model_fields_set:  # Puzzles and pretrained networks bring their own.
        settings |= {"optimizer": "adam", "lr": 0.0005}
    if dataset.kind == "images":  # The authors ran colour images only, and their crops would cut a digit apart.
        settings |= usual_augmentation(dataset) if dataset.is_small_and_grey else {"distort": True, "flip": True}
    return settings


# Each gets the spec as it stands without these settings.
AUTHORS_SETTINGS: dict[str, Callable[[Spec, Dataset], dict[str, Any]]] = {
    "er-ace": _er_ace,
    "der++": _der,
    "mir": _mir,
    "scr": _scr,
    "aser": _aser,
    "gdumb": _gdumb,
    "mkd": _mkd,
    "icarl": _icarl,
    "bic": _shifts_and_flips,
    "wa": _shifts_and_flips,
}


def usual_augmentation(dataset: Dataset) -> dict[str, Any]:
    """A mirrored digit is another digit, so small grey images are only shifted."""
    if dataset.kind != "images" or min(dataset.x.shape[2:]) < 16:
        return {}
    return {"crop": 1} if dataset.is_small_and_grey else {"crop": min(dataset.x.shape[2:]) // 8, "flip": True}
