"""From what a user gave to a full spec. Later layers win: data and method, preset, user."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybench.data.dataset import Dataset
from replaybench.errors import ReplayBenchError, unknown_name
from replaybench.families import family_of
from replaybench.memory.drawing import default_candidates
from replaybench.methods.base import Loss, Method
from replaybench.methods.generative import generator_of
from replaybench.methods.table import loss_of, method_of, strategy_of
from replaybench.models.family import Family
from replaybench.settings.authors import AUTHORS_SETTINGS, usual_augmentation
from replaybench.settings.presets import PRESETS
from replaybench.spec import Spec, checked
from replaybench.targets import TARGETS

_MNIST = {"samples_per_task": 1000}
_BY_NAME: dict[str, dict[str, Any]] = {
    "mnist": _MNIST,
    "fashion-mnist": _MNIST,
    "cifar10": {"validation": 0.025},
    "cifar100": {"tasks": 20, "memory": 5000},
    "banking77": {"tasks": 7},
    "miniimagenet": {"tasks": 20, "memory": 10000},
}
# Hayes and Kanan's protocol, with the network and the epochs cut down to suit a CPU.
_PUZZLES = {
    "model": "raven-small",
    "optimizer": "adam",
    "lr": 0.003,
    "base_epochs": 6,
    "memory": "unbounded",
    "replay_batch": 8,
    "exclude_current": False,
    "loss_scale": "mean",
    "passes": "joint",
}
_BLURRY = {"class_order": "seeded", "exclude_current": False, "replay_first_task": True}
_AT_A_SHARE = {"loss_scale": "mean", "passes": "joint"}  # Every sample of a batch then weighs the same.
# On small data an epoch is a few steps, and less patience ends the training on a plateau.
_UNTIL_IT_STOPS_IMPROVING = {"epochs": 200, "patience": 10}


def resolve(given: dict[str, Any], dataset: Dataset, users_parts: Mapping[str, Any]) -> Spec:
    """`users_parts` holds the user's objects, by the setting that names each."""
    preset = None
    if name := given.get("preset"):
        if name not in PRESETS:
            raise unknown_name("preset", name, PRESETS)
        preset = PRESETS[name]
    method_name = given.get("method") or (preset and preset.method) or "replay"
    method = method_of(method_name, users_parts)
    if preset and preset.method not in (None, method_name):
        raise ReplayBenchError(f"--preset {name} is a recipe for --method {preset.method}, not {method_name}")
    family, target = family_of(given.get("model", "mlp"), is_users="model" in users_parts), TARGETS[dataset.target]
    settings = _for_data(dataset, family, given) | _for_method(method, dataset, given)
    if given.get("encoder") and method.keeps_sums:
        settings["standardize"] = False  # The angles between an encoder's features mean something as they are.
    if "replay_batch" in given:
        settings.pop("replay_share", None)
    if (settings | given).get("replay_share", "off") != "off" and method.source == "buffer":
        settings |= _AT_A_SHARE
    settings["method"] = method_name
    if method_name in AUTHORS_SETTINGS:
        settings |= AUTHORS_SETTINGS[method_name](Spec(**settings | given), dataset)
    of_preset = preset.settings(Spec(**settings | given), dataset) if preset else {}
    settings |= of_preset
    # A method's defaults count as chosen, so they bring the same further defaults as the user's settings do.
    chosen = {name: value for name, value in checked(dict(method.defaults)).items() if settings[name] == value} | given
    if chosen.get("loss") not in (None, of_preset.get("loss")) and method.replays and method.source == "buffer":
        chosen |= _for_loss(loss_of(chosen["loss"], users_parts), dataset) | given
    settings |= chosen
    spec = Spec(**settings)
    if spec.evaluate_on == "validation":
        spec.validation = chosen.get("validation", 0.0 if dataset.has_validation else spec.validation or 0.15)
    if "base_lr" not in settings:
        spec.base_lr = spec.lr
    if "weight_decay" not in settings and spec.optimizer == "adamw":
        spec.weight_decay = 0.01
    has_its_rate = dataset.kind == "puzzles" or family.is_pretrained
    if "lr" not in chosen and chosen.get("optimizer", "sgd") != "sgd" and not has_its_rate:
        spec.lr = 0.001
        spec.base_lr = chosen.get("base_lr", spec.lr)
    if "candidates" not in settings:
        # A generator has no whole buffer to draw from.
        strategy = strategy_of("random", {}) if method.source == "generator" else strategy_of(spec.select, users_parts)
        spec.candidates = default_candidates(strategy, spec.largest_draw)
        if spec.candidates != "all":
            spec.candidates = target.candidates(spec.candidates, spec.batch, spec.largest_draw)
    return spec


def _for_data(dataset: Dataset, family: Family, given: dict[str, Any]) -> dict[str, Any]:
    scenario = given.get("scenario", "class" if dataset.task is None else "domain")
    by_class = min(5, max(2, len(dataset.class_names) // 2))
    tasks = {"class": by_class, "blurry": by_class, "instance": 5}.get(scenario)
    settings = {"scenario": scenario, "tasks": tasks or len(dataset.task_names) or 1}
    if dataset.kind == "puzzles":
        return settings | _PUZZLES
    settings["model"] = "mlp" if dataset.kind == "features" or dataset.is_small_and_grey else "resnet18"
    settings |= _BY_NAME.get(str(given.get("data")), {})
    settings |= _BLURRY if scenario == "blurry" else {}
    settings |= TARGETS[dataset.target].defaults(given) | family.defaults(given)
    if scenario == "factors":
        settings["tasks"] = len(dataset.task_names)
    if dataset.level is not None and np.ptp(dataset.level):
        settings["order"] = "easy-first"  # The paper's default run.
    return settings


def _for_method(method: Method, dataset: Dataset, given: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any]
    if dataset.kind != "puzzles":
        settings = {} if method.schedule == "stream" else {"epochs": 3}
    elif method.schedule == "stream":
        settings = {"batch": 1, "freeze_norm": not method.replays}
    else:
        settings = {"batch": 32, "epochs": 6}
    if "patience" in method.reads and "epochs" not in given and given.get("patience") != "off":
        settings |= _UNTIL_IT_STOPS_IMPROVING
    if method.source == "generator":
        settings |= generator_of(Spec(**given).generator).defaults(dataset.is_small_and_grey)
    return settings | checked(dict(method.defaults))


def _for_loss(loss: Loss, dataset: Dataset) -> dict[str, Any]:
    return (usual_augmentation(dataset) if loss.needs_augmentation else {}) | checked(dict(loss.defaults))
