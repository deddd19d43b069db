"""From what a user gave to a full spec. Later layers win: data and method, protocol, preset, user."""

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
from replaybench.settings.protocols import Protocol, entry_for, learner_of, protocol_of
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
    "tiny-imagenet": {"tasks": 10},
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
_OPTIMISER = ("optimizer", "lr", "lr_drops", "momentum", "weight_decay")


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
    protocol = protocol_of(given.get("protocol"))
    stated = _usable(protocol.settings, protocol, family, dataset, given)
    if method.restarts or method.keeps_sums:  # These take as long as they need, and not as long as a task lasts.
        stated = {name: value for name, value in stated.items() if name not in ("epochs", "steps_per_task")}
    settings = _for_data(dataset, family, stated | given) | _replay_of(protocol, Spec(**given))
    settings |= _for_method(method, dataset, given) | stated
    if given.get("encoder") and method.keeps_sums:
        settings["standardize"] = False  # The angles between an encoder's features mean something as they are.
    if "replay_batch" in given:
        settings.pop("replay_share", None)
    if (settings | given).get("replay_share", "off") != "off" and method.source == "buffer":
        settings |= _AT_A_SHARE
    settings["method"] = method_name
    if method_name in AUTHORS_SETTINGS:
        settings |= AUTHORS_SETTINGS[method_name](Spec(**settings | given), dataset)
        settings |= {} if method.restarts else stated
    entry = entry_for(protocol, Spec(**settings | given), has_source=method.source is not None)
    # GDumb comes with its authors' optimiser, and has no use for another learner's rate.
    if entry and (entry.learner == method_name or method.schedule != "buffer"):
        published = _usable(entry.settings, protocol, family, dataset, given)
        settings, stated = settings | published, stated | published
    if "replay_batch" in stated and isinstance(memory := (settings | given)["memory"], int):
        settings["replay_batch"] = min(settings["replay_batch"], memory)
    of_preset = preset.settings(Spec(**settings | given), dataset) if preset else {}
    settings |= of_preset
    # A method's defaults count as chosen, so they bring the same further defaults as the user's settings do.
    chosen = {name: value for name, value in checked(dict(method.defaults)).items() if settings[name] == value} | given
    if chosen.get("loss") not in (None, of_preset.get("loss")) and method.replays and method.source == "buffer":
        of_loss = _for_loss(loss_of(chosen["loss"], users_parts), dataset)
        chosen |= {name: value for name, value in of_loss.items() if name not in stated} | given
    settings |= chosen
    spec = Spec(**settings)
    if spec.evaluate_on == "validation":
        spec.validation = chosen.get("validation", 0.0 if dataset.has_validation else spec.validation or 0.15)
    if "base_lr" not in settings:
        spec.base_lr = spec.lr
    if "weight_decay" not in settings:
        spec.weight_decay = {"adamw": 0.01, "muon": 0.1}.get(spec.optimizer, 0.0)
    has_its_rate = dataset.kind == "puzzles" or family.is_pretrained or "lr" in stated
    if "lr" not in chosen and chosen.get("optimizer", "sgd") != "sgd" and not has_its_rate:
        spec.lr = 0.02 if spec.optimizer == "muon" else 0.001
        spec.base_lr = chosen.get("base_lr", spec.lr)
    if "candidates" not in settings:
        # A generator has no whole buffer to draw from.
        strategy = strategy_of("random", {}) if method.source == "generator" else strategy_of(spec.select, users_parts)
        spec.candidates = default_candidates(strategy, spec.largest_draw)
        if spec.candidates != "all":
            spec.candidates = target.candidates(spec.candidates, spec.batch, spec.largest_draw)
    return spec


def _usable(
    table: Mapping[str, Any], protocol: Protocol, family: Family, dataset: Dataset, given: dict[str, Any]
) -> dict[str, Any]:
    """A protocol's settings, without those that would defeat something that the user chose."""
    dropped = {"data", "image_size"}  # The data has been read by now.
    if family.is_pretrained or given.get("optimizer") not in (None, protocol.settings.get("optimizer")):
        dropped.update(_OPTIMISER)  # The protocol's rate would ruin the one, and does not suit the other.
    if dataset.kind != "images":
        dropped.add("model")
    if "epochs" in given:
        dropped.add("steps_per_task")
    if "keep" in given:
        dropped.add("storing")
    return {name: value for name, value in table.items() if name not in dropped}


def _replay_of(protocol: Protocol, given: Spec) -> dict[str, Any]:
    settings = dict(protocol.replay)
    if learner_of(given) in ("der++", "er-ace") and settings.get("loss_scale") == "mean":
        del settings["loss_scale"], settings["passes"]  # These losses are defined as sums over separate passes.
    if "keep" in given.model_fields_set and settings.get("storing") == "task-share":
        del settings["storing"]
    return settings


def _for_data(dataset: Dataset, family: Family, given: dict[str, Any]) -> dict[str, Any]:
    scenario = given.get("scenario", "class" if dataset.task is None else "domain")
    by_class = min(5, max(2, len(dataset.class_names) // 2))
    tasks = dict.fromkeys(("class", "blurry", "shared-labels"), by_class).get(scenario)
    tasks = 5 if scenario in ("instance", "permuted", "rotated") else tasks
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
    if (
        "patience" in method.reads
        and not given.keys() & {"epochs", "steps_per_task"}
        and given.get("patience") != "off"
    ):
        settings |= _UNTIL_IT_STOPS_IMPROVING
    if method.source == "generator":
        settings |= generator_of(Spec(**given).generator).defaults(dataset.is_small_and_grey)
    return settings | checked(dict(method.defaults))


def _for_loss(loss: Loss, dataset: Dataset) -> dict[str, Any]:
    return (usual_augmentation(dataset) if loss.needs_augmentation else {}) | checked(dict(loss.defaults))
