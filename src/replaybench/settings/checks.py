"""Which settings a run uses, and which combinations it refuses."""

from typing import Any

from replaybench.data.dataset import VALIDATION, Dataset
from replaybench.errors import ReplayBenchError
from replaybench.methods.table import METHODS
from replaybench.spec import Spec


def unused_settings(spec: Spec, dataset: Dataset) -> dict[str, str]:
    """The settings that would have no effect, each with the reason."""
    method, kind = METHODS[spec.method], dataset.kind
    by_method, buffered = f"with method {spec.method}", method.source == "buffer"
    from_buffer = buffered and method.replays
    has_base = spec.base_epochs > 0 and not method.restarts
    used_when = [
        ("memory keep predict reestimate_norm", buffered, by_method),
        ("select candidates replay_batch scoring_norm control loss_scale passes", method.replays, by_method),
        ("loss exclude_current replay_first_task", from_buffer, by_method),
        ("vae_latent vae_lr soft_labels", method.source == "generator", by_method),
        ("updates", method.schedule == "stream", by_method),
        ("epochs", method.schedule != "stream", f"{by_method}, which makes one pass"),
        ("patience min_epochs", spec.method == "offline", by_method),
        ("order", method.schedule != "cumulative", f"{by_method}, which shuffles all its data"),
        ("base_epochs eval_every", not method.restarts, by_method),
        ("ewc_lambda", spec.method == "ewc", by_method),
        ("distill_lambda temperature", spec.method == "distillation", by_method),
        ("min_epochs", spec.patience != "off", "without patience"),
        ("base_batch base_lr", has_base, "without base_epochs"),
        ("replay_first_task", not has_base, "with base_epochs, which trains the first task offline"),
        ("keep", spec.memory != "unbounded", "with an unbounded memory"),
        ("der_alpha der_beta", from_buffer and spec.loss == "der++", "without loss=der++"),
        ("loss_scale passes head", not (from_buffer and spec.loss == "scr"), "with loss=scr"),
        ("momentum", spec.optimizer == "sgd", f"with optimizer {spec.optimizer}"),
        ("head", spec.model in ("mlp", "resnet18"), f"with model {spec.model}"),
        ("class_order", spec.scenario == "class", f"in the {spec.scenario} scenario"),
        ("task_order", kind == "puzzles" and spec.scenario == "domain", "except on RAVEN's seven tasks"),
        ("test_mask", kind != "puzzles", "on puzzles"),
        ("crop flip", kind == "images", f"on {kind}"),
        ("standardize", kind == "features", f"on {kind}"),
        ("validation", not (dataset.part == VALIDATION).any(), f"on {dataset.name}, which has a validation part"),
    ]
    if from_buffer and spec.keep == "herding" and spec.memory != "unbounded":
        used_when.append(("exclude_current replay_first_task", False, "with herding, which stores at a task's end"))
    return {name: reason for names, used, reason in reversed(used_when) if not used for name in names.split()}


def refuse_conflicts(spec: Spec, dataset: Dataset, parts: Any) -> None:
    strategy = parts.strategy
    method, puzzles = METHODS[spec.method], dataset.kind == "puzzles"
    by_class = {
        f"select={spec.select}": "classes" in strategy.needs,
        f"keep={spec.keep}": spec.keep in ("class-balanced", "ring", "herding"),
        f"loss={spec.loss}": spec.loss in ("er-ace", "scr"),
        "predict=ncm": spec.predict == "ncm",
        "control=class-matched": spec.control == "class-matched",
        "scenario=class": spec.scenario == "class",
    }
    by_logits = "logits" in strategy.needs or spec.keep == "gss"
    generated = method.source == "generator"
    conflicts = [
        (
            method.replays and spec.candidates != "all" and spec.candidates < spec.replay_batch,
            f"candidates ({spec.candidates}) must be at least the replay batch ({spec.replay_batch})",
        ),
        (
            spec.method == "replay" and spec.memory != "unbounded" and spec.memory < spec.replay_batch,
            f"memory ({spec.memory}) must be at least the replay batch ({spec.replay_batch})",
        ),
        ((spec.preset or "").startswith("raven") and not puzzles, f"--preset {spec.preset} is for RAVEN puzzles"),
        (spec.method == "gdumb" and spec.keep in ("herding", "gss"), f"keep={spec.keep} needs a trained network"),
        (spec.method == "gdumb" and puzzles, "gdumb balances classes, but a puzzle's label is only a position"),
        *(
            (puzzles and used, f"{name} needs classes, but a puzzle's label is only a position")
            for name, used in by_class.items()
        ),
        (generated and dataset.kind != "images", f"generative replay needs images, not {dataset.kind}"),
        (
            generated and ("history" in strategy.needs or strategy.balanced),
            f"{spec.select} needs stored items, and generative replay stores none; use a live score",
        ),
        (generated and spec.candidates == "all", "generative replay needs a number of candidates"),
        (
            spec.loss == "er-ace" and spec.exclude_current and spec.predict == "logits" and spec.scenario == "class",
            "with loss=er-ace only replay teaches new classes against old ones, so it must include the current task "
            "(exclude_current=false, and no herding), unless predict=ncm",
        ),
        (spec.patience != "off" and spec.average > 0, "patience and average both choose the weights to test; use one"),
        (spec.loss == "scr" and spec.predict != "ncm", "loss=scr trains no classifier, so it needs predict=ncm"),
        (spec.loss == "scr" and by_logits, "loss=scr trains no classifier, so nothing can score or store by logits"),
        (spec.loss == "scr" and spec.base_epochs > 0, "loss=scr trains no classifier, so it cannot use base_epochs"),
        (spec.loss == "scr" and not (spec.crop or spec.flip), "loss=scr needs augmented images: set crop or flip"),
        (spec.crop >= min(dataset.x.shape[-2:]), f"crop ({spec.crop}) must be less than the images' side"),
        (
            spec.control is not None and strategy.is_control,
            f"{strategy.name} is a control itself, so control={spec.control} would explain nothing",
        ),
    ]
    for conflict, reason in conflicts:
        if conflict:
            raise ReplayBenchError(reason)
