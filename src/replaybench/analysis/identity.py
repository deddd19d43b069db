"""What makes two runs the same run: their settings, and the revisions of the parts that they use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Settings = Mapping[str, Any]

# Each setting's value when it was introduced. Ids leave these values out, so adding a setting renames no run.
# Never change one: change the default in `Spec` instead. Settings that only say how the data is read are not here,
# since the data's checksum stands for them.
ORIGINAL: dict[str, Any] = {
    "standardize": True,
    "scenario": "class",
    "tasks": 5,
    "blur": "i-blurry",
    "disjoint_share": 0.5,
    "blurry_share": 0.1,
    "pretrained_tasks": 0,
    "class_order": "fixed",
    "task_order": "by-seed",
    "order": "shuffled",
    "samples_per_task": "all",
    "test_per_task": "all",
    "validation": 0.0,
    "evaluate_on": "test",
    "preset": None,
    "method": "replay",
    "model": "mlp",
    "adapter": "none",
    "lora_rank": 8,
    "air_steps": 4000,
    "head": "linear",
    "optimizer": "sgd",
    "lr": 0.1,
    "momentum": 0.0,
    "weight_decay": 0.0,
    "batch": 10,
    "updates": 1,
    "crop": 0,
    "flip": False,
    "distort": False,
    "freeze_norm": False,
    "epochs": 1,
    "patience": "off",
    "min_epochs": 0,
    "base_epochs": 0,
    "base_batch": 32,
    "base_lr": 0.1,
    "memory": 500,
    "keep": "reservoir",
    "select": "random",
    "candidates": 50,
    "replay_batch": 10,
    "replay_share": "off",
    "exclude_current": True,
    "replay_first_task": False,
    "scoring_norm": "running",
    "review": 0.0,
    "control": None,
    "loss": "ce",
    "loss_scale": "sum",
    "passes": "separate",
    "der_alpha": 0.1,
    "der_beta": 0.5,
    "scr_head": "linear",
    "cutmix": 0.0,
    "lr_restarts": False,
    "ewc_lambda": 10.0,
    "distill_lambda": 1.0,
    "temperature": 2.0,
    "lda_ridge": 0.01,
    "random_features": 0,
    "generator": "vae",
    "conditional": False,
    "generator_steps": "stream",
    "generator_batch": 32,
    "vae_latent": 10,
    "vae_lr": 0.004,
    "gan_latent": 16,
    "gan_lr": 0.002,
    "soft_labels": False,
    "predict": "logits",
    "average": 0.0,
    "reestimate_norm": False,
    "test_mask": "none",
    "eval_every": 0,
    "seed": 0,
    "device": "auto",
    "threads": 1,
    "precision": "float32",
    "engine": "plain",
    "fast_paths": True,
    "protocol": None,
    "shuffle_tasks": "none",
    "pooled_test": False,
    "mlp_width": 400,
    "mlp_init": "torch",
    "resnet_width": 20,
    "lr_drops": "off",
    "pixel_mean": [0.5, 0.5, 0.5],
    "pixel_std": [0.5, 0.5, 0.5],
    "crop_fill": "mean",
    "steps_per_task": "off",
    "storing": "first-epoch",
    "test_within_tasks": False,
    "warp": 0.0,
}


@dataclass(frozen=True)
class Revision:
    number: int
    is_used_by: Callable[[Settings], bool]


# Raise a part's number when a correction makes the same settings give other results. Runs that use it get new ids,
# and all others keep theirs. A part that is not listed is at revision 0.
REVISIONS = {
    "er-ace": Revision(1, lambda settings: settings.get("loss") == "er-ace"),
    "early stopping": Revision(1, lambda settings: settings.get("patience") not in (None, "off")),
    "rel-air": Revision(1, lambda settings: settings.get("model") == "rel-air"),
    "standardizing": Revision(
        1, lambda settings: settings.get("standardize") or settings.get("target") == "regression"
    ),
}


def departures(settings: Settings) -> dict[str, Any]:
    """The settings that tell a run from others. None stands for a setting that does not apply."""
    return {name: value for name, value in settings.items() if name in ORIGINAL and value not in (None, ORIGINAL[name])}


def revisions_for(settings: Settings) -> dict[str, int]:
    """Today's revision of each corrected part that a run with these settings uses."""
    return {part: revision.number for part, revision in REVISIONS.items() if revision.is_used_by(settings)}
