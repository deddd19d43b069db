"""Which settings a run uses, and which combinations it refuses."""

from types import SimpleNamespace

from replaybench.data.dataset import Dataset
from replaybench.errors import ReplayBenchError
from replaybench.methods.base import Loss
from replaybench.methods.table import Parts
from replaybench.spec import ABOUT, Spec


def unused_settings(spec: Spec, dataset: Dataset, parts: Parts) -> dict[str, str]:
    """The settings that would have no effect, each with the reason."""
    run = SimpleNamespace(spec=spec, dataset=dataset, **vars(parts))

    def reason(setting: str) -> str | None:
        run.setting = setting
        for name in ("method", "loss"):
            if setting in getattr(run, name).ignores:
                return f"with {name}={getattr(spec, name)}"
        failed = (condition for condition in ABOUT[setting].conditions if not condition.holds(run))
        return next((condition.otherwise.format_map(vars(run)) for condition in failed), None)

    if reason("loss"):
        run.loss = Loss()
    return {setting: why for setting in ABOUT if (why := reason(setting))}


def refuse_conflicts(spec: Spec, dataset: Dataset, parts: Parts) -> None:
    method, loss, storage, strategy = parts.method, parts.loss, parts.storage, parts.strategy
    puzzles, generated = dataset.kind == "puzzles", method.source == "generator"
    by_class = {
        f"method={spec.method}": method.needs_classes,
        f"select={spec.select}": "classes" in strategy.needs,
        f"keep={spec.keep}": "classes" in storage.needs,
        f"loss={spec.loss}": loss.needs_classes,
        "predict=ncm": spec.predict == "ncm",
        "control=class-matched": spec.control == "class-matched",
        "scenario=class": spec.scenario == "class",
    }
    needing_a_classifier = {
        "it needs predict=ncm": spec.predict != "ncm",
        "nothing can score or store by logits": "logits" in (*strategy.needs, *storage.needs),
        "it cannot use base_epochs": spec.base_epochs > 0,
    }
    conflicts = [
        (
            method.replays and spec.candidates != "all" and spec.candidates < spec.replay_batch,
            f"candidates ({spec.candidates}) must be at least the replay batch ({spec.replay_batch})",
        ),
        (
            method.replays and not generated and spec.memory != "unbounded" and spec.memory < spec.replay_batch,
            f"memory ({spec.memory}) must be at least the replay batch ({spec.replay_batch})",
        ),
        ((spec.preset or "").startswith("raven") and not puzzles, f"--preset {spec.preset} is for RAVEN puzzles"),
        (
            method.restarts and bool({"logits", "features"} & set(storage.needs)),
            f"keep={spec.keep} needs a trained network",
        ),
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
        *((reason is not None, reason) for reason in (method.conflict(spec), loss.conflict(spec))),
        (
            "loss_scale" in method.ignores and loss.overrides("total"),
            f"loss {spec.loss} has no separate new and old part, which method {spec.method} needs",
        ),
        (spec.patience != "off" and spec.average > 0, "patience and average both choose the weights to test; use one"),
        *(
            (loss.outputs is not None and needed, f"loss={spec.loss} trains no classifier, so {consequence}")
            for consequence, needed in needing_a_classifier.items()
        ),
        (
            loss.needs_augmentation and not (spec.crop or spec.flip),
            f"loss={spec.loss} needs augmented images: set crop or flip",
        ),
        (spec.crop >= min(dataset.x.shape[-2:]), f"crop ({spec.crop}) must be less than the images' side"),
        (
            spec.control is not None and strategy.is_control,
            f"{strategy.name} is a control itself, so control={spec.control} would explain nothing",
        ),
    ]
    for conflict, reason in conflicts:
        if conflict:
            raise ReplayBenchError(reason)
