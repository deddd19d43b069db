"""Short runs whose picks, FLOPs and weights are pinned in format1/pins.json, with mid-task checkpoints beside it.

The first release wrote both files. A change that moves a pin changes users' published numbers, so it needs a new
revision of its part. Where a default or a part has been corrected since, a case spells out what it was.
"""

import hashlib
import io
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from internals import run_for
from streams import COLOUR, GREY, PUZZLES, noisy_net

from replaybench.methods.er_ace import Asymmetric
from replaybench.methods.source import Usage
from replaybench.methods.table import LOSSES
from replaybench.parts import restricted_cross_entropy
from replaybench.running.result import execute

FILES = Path(__file__).with_name("format1")
TINY = {part: (x[:, :, :4, :4], y) for part, (x, y) in GREY.items()}
NOISY = {"data": TINY, "channels": "first", "model": noisy_net, "batch": 5, "momentum": 0.5, "lr": 0.05}
SMALL = {"memory": 24, "replay_batch": 4}
REPLAY = NOISY | SMALL | {"candidates": 12}
GENERATIVE = NOISY | {"method": "generative", "vae_latent": 1, "replay_batch": 4, "candidates": 8}
RESNET = {"data": COLOUR, "tasks": 2, "samples_per_task": 12, "batch": 6, "lr": 1e-4, "candidates": 8} | SMALL
RAVEN = PUZZLES | {"samples_per_task": 4, "base_epochs": 1, "replay_batch": 3, "optimizer": "sgd"}


class FirstAsymmetric(Asymmetric):
    """ER-ACE at revision 0, which left the classes that are yet to come out of both softmaxes."""

    def new(self, step, batch):
        return restricted_cross_entropy(batch.logits, batch.y, batch.labels)

    def old(self, step, batch):
        return self.target.loss(batch.logits.masked_fill(~step.seen_classes, -torch.inf), batch.y)


def discounted_loss(pool, view, rng):
    return view.losses(pool).numpy() / pool.uses + 0.01 * rng.random(len(pool))


# These have a checkpoint too. The built-in networks' would take a megabyte or more each.
CHECKPOINTED = {
    "replay": REPLAY,
    "generative": GENERATIVE | {"select": "mir"},
    "finetune": NOISY | {"method": "finetune"},
    **{name: NOISY | {"method": name, "epochs": 2} for name in ("finetune-batch", "distillation", "ewc", "cumulative")},
    "offline": NOISY | {"method": "offline", "epochs": 3, "patience": 1, "validation": 0.15},
    "gdumb": NOISY | {"method": "gdumb", "epochs": 2, "memory": 24, "lr_restarts": False, "crop": 0, "weight_decay": 0},
    "er-ace": REPLAY | {"loss": "er-ace"},
    "der++": REPLAY | {"loss": "der++", "select": "min-replays"},
    "scr": REPLAY | {"loss": "scr", "crop": 1, "flip": True},
    **{f"keep {name}": REPLAY | {"keep": name} for name in ("class-balanced", "ring", "herding", "gss")},
    **{
        name: REPLAY | {"select": name}
        for name in (
            "entropy:hard",
            "margin:easy",
            "bald",
            "kmeans",
            "coreset",
            "mir",
            "placebo",
            "aser",
            "bald:cached",
        )
    },
    **{name: NOISY | SMALL | {"select": name} for name in ("max-loss", "max-time", "class-balanced", "grasp")},
    **{name: REPLAY | {"select": name} for name in ("min-margin:top", "loss:proportional", "entropy:balanced")},
    "own score": REPLAY | {"select": discounted_loss, "loss": "der++"},
    **{
        f"control {name}": REPLAY | {"select": "loss", "control": name} for name in ("class-matched", "compute-matched")
    },
    "placebo that updates": REPLAY | {"select": "mir", "control": "placebo", "scoring_norm": "update"},
    "after a base": REPLAY | {"select": "max-loss", "loss": "der++", "base_epochs": 2, "freeze_norm": True},
    "cached with herding": REPLAY | {"select": "min-confidence", "keep": "herding", "loss": "der++"},
    "every lever": REPLAY
    | {"select": "max-loss", "loss": "er-ace", "updates": 2, "crop": 1, "average": 0.2, "predict": "ncm"}
    | {"reestimate_norm": True, "passes": "joint", "loss_scale": "tasks", "eval_every": 2},
}
CASES = CHECKPOINTED | {
    "ewc, proximal": NOISY | {"method": "ewc", "epochs": 1, "momentum": 0},
    "mir under adamw": REPLAY | {"select": "mir", "optimizer": "adamw", "momentum": None, "lr": 0.001, "model": None},
    "generative, hard labels": GENERATIVE | {"soft_labels": False, "base_epochs": 1, "updates": 2, "flip": True},
    **{f"mlp {name}": SMALL | {"select": name} for name in ("random", "entropy", "bald", "kmeans", "mir", "max-loss")},
    "mlp, unbounded": {"memory": "unbounded", "select": "min-margin", "loss_scale": "mean", "exclude_current": False},
    "mlp, plain": SMALL | {"select": "mir", "fast_paths": False},
    "mlp, best": SMALL | {"preset": "best", "crop": 1},
    "mlp, generative": {"method": "generative", "select": "entropy"},
    "mlp, der++": SMALL | {"loss": "der++", "select": "mir", "head": "cosine"},
    "resnet mir": RESNET | {"select": "mir", "scoring_norm": "update"},
    "resnet, best": RESNET | {"preset": "best", "crop": 1, "optimizer": "sgd"},
    "puzzles": RAVEN | {"select": "min-margin"},
    "puzzles, balanced der++": RAVEN | {"select": "max-time:balanced", "loss": "der++"},
}


def identity(case):
    """At revision 0, and on a machine where `auto` is not the CPU.

    A function's checksum depends on Python's version, so built-ins stand in.
    """
    run = run_for(**{name: value for name, value in CASES[case].items() if not callable(value)})
    with (
        mock.patch("replaybench.training.run.device_of", lambda name: torch.device("cuda")),
        mock.patch("replaybench.training.run.revisions_for", lambda settings: {}),
    ):
        return [run.id, run.first_task_key()]


def observed(case, checkpoints):
    picks, record = {None: []}, Usage.record

    def recording(usage, labels, ages, rows):
        picks.setdefault(usage, []).append(" ".join(map(str, labels if rows is None else rows)))
        record(usage, labels, ages, rows)

    with mock.patch.object(Usage, "record", recording), mock.patch.dict(LOSSES, {"er-ace": FirstAsymmetric()}):
        output = execute(run_for(**CASES[case]), checkpoints, save_model=True)
    weights = torch.cat([part.flatten().double() for part in torch.load(io.BytesIO(output.files["model.pt"])).values()])
    directions = np.random.default_rng(0).standard_normal((4, len(weights)), np.float32)
    return {
        "picks": list(picks.values())[-1],  # Any before the last are rehearsals.
        "flops": [output.result["cost"][name] for name in ("flops", "select_flops")],
        "replay": output.result["replay"] and [output.result["replay"][key] for key in ("by_age", "never_replayed")],
        "projections": [round(value, 6) for value in (directions @ weights.numpy()).tolist()],
        "bits": _digest(weights),
        "matrix": output.result["accuracy_matrix"],
    }


def arithmetic():
    """Equal on machines that round alike, where the weights must then be equal to the last bit."""
    values = torch.from_numpy(np.random.default_rng(0).standard_normal((20, 20, 8, 8), np.float32))
    flat = values.flatten(1)
    outputs = [flat @ flat.T, torch.conv2d(values, values[..., :3, :3]), flat.log_softmax(1), flat.var(1)]
    bits = _digest(torch.cat([output.flatten() for output in outputs]))
    return f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()} {bits}"


def _digest(values):
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16]
