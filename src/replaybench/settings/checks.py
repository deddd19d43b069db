"""Which settings a run uses, and which combinations it refuses."""

from collections.abc import Iterator
from itertools import chain
from types import SimpleNamespace

from replaybench.data.dataset import Dataset
from replaybench.data.scenarios import make_tasks
from replaybench.errors import Conflict
from replaybench.methods.base import Loss
from replaybench.methods.generative import generator_of
from replaybench.methods.table import Parts
from replaybench.selection import scores
from replaybench.spec import ABOUT, Spec
from replaybench.targets import TARGETS

Conflicts = Iterator[tuple[bool, str]]
_BY_CLASS = ("class", "blurry", "shared-labels")


def unused_settings(spec: Spec, dataset: Dataset, parts: Parts) -> dict[str, str]:
    """The settings that would have no effect, each with the reason."""
    run = SimpleNamespace(spec=spec, dataset=dataset, generator=generator_of(spec.generator), **vars(parts))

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
        f"scenario={spec.scenario}": spec.scenario in _BY_CLASS,
    }
    needing_a_classifier = {
        "it needs predict=ncm": spec.predict != "ncm",
        "nothing can score or store by logits": "logits" in (*strategy.needs, *storage.needs),
        "it cannot use base_epochs": spec.base_epochs > 0,
    }
    conflicts = [
        (
            method.replays and spec.candidates != "all" and spec.candidates < spec.largest_draw,
            f"candidates ({spec.candidates}) must be at least the replay batch ({spec.largest_draw})",
        ),
        (
            method.replays and not generated and spec.memory != "unbounded" and spec.memory < spec.largest_draw,
            f"memory ({spec.memory}) must be at least the replay batch ({spec.largest_draw})",
        ),
        ((spec.preset or "").startswith("raven") and not puzzles, f"--preset {spec.preset} is for RAVEN puzzles"),
        (
            method.restarts and bool({"logits", "features"} & set(storage.needs)),
            f"keep={spec.keep} needs a trained network",
        ),
        ((unfit := parts.family.conflict(spec, dataset)) is not None, unfit),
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
        *(
            (loss.outputs is not None and needed, f"loss={spec.loss} trains no classifier, so {consequence}")
            for consequence, needed in needing_a_classifier.items()
        ),
        (
            loss.needs_augmentation and not spec.alters_images,
            f"loss={spec.loss} needs augmented images"
            + (": set crop or flip, or distort" if dataset.kind == "images" else f", not {dataset.kind}"),
        ),
        (spec.crop >= min(dataset.x.shape[-2:]), f"crop ({spec.crop}) must be less than the images' side"),
        (
            spec.control is not None and strategy.is_control,
            f"{strategy.name} is a control itself, so control={spec.control} would explain nothing",
        ),
        (
            spec.preset == "best" and parts.family.is_pretrained,
            "--preset best is tuned for networks that start blank, not for a pretrained one",
        ),
    ]
    for conflict, reason in chain(_of_target(spec, dataset, parts), _of_stream(spec, parts), conflicts):
        if conflict:
            raise Conflict(reason)
    if method.overrides("stream_conflict"):
        classes = [set(task.classes.tolist()) for task in make_tasks(dataset, spec)]
        if refusal := method.stream_conflict(spec, classes):
            raise Conflict(refusal)


def why_nothing_is_replayed(spec: Spec, parts: Parts) -> str | None:
    if not parts.method.replays or spec.task_count > 1 or spec.replay_first_task:
        return None
    return (
        "there is only one task, so nothing would be replayed; give the data tasks (task_column, or scenario=instance)"
        + ", or set replay_first_task=true" * (parts.method.source == "buffer" and not spec.base_epochs)
    )


def _of_target(spec: Spec, dataset: Dataset, parts: Parts) -> Conflicts:
    if TARGETS[dataset.target].has_classes:
        return
    needs, target = parts.strategy.needs, f"target={dataset.target}"
    is_by_loss = (
        parts.strategy.score in (scores.loss, scores.interference, scores.rise_over_least) or "anything" in needs
    )
    needing_classes = {
        f"method={spec.method}": parts.method.needs_classes or parts.method.needs_softmax,
        f"loss={spec.loss}": parts.loss.needs_classes or parts.loss.needs_softmax,
        "predict=ncm": spec.predict == "ncm",
        f"scenario={spec.scenario}": spec.scenario in _BY_CLASS,
    }
    for name, needed in needing_classes.items():
        yield needed, f"{name} needs classes, which {target} does not have"
    yield (
        "logits" in needs and not is_by_loss,
        f"select={spec.select} needs class probabilities; with {target}, select by loss, max-loss or mir",
    )
    if TARGETS[dataset.target].is_sequence:
        for name, needed_by_part in ((f"select={spec.select}", needs), (f"keep={spec.keep}", parts.storage.needs)):
            yield (
                "features" in needed_by_part and "anything" not in needed_by_part,
                f"{name} needs one feature vector a sample, not {target}",
            )


def _of_stream(spec: Spec, parts: Parts) -> Conflicts:
    method, from_buffer = parts.method, parts.method.replays and parts.method.source == "buffer"
    if idle := why_nothing_is_replayed(spec, parts):  # Plain replay is then ordinary training, and is allowed.
        yield spec.select != "random" or spec.method != "replay", idle
    if spec.pretrained_tasks:
        yield spec.pretrained_tasks >= spec.task_count, f"pretrained_tasks leaves none of {spec.task_count} to train"
        yield spec.base_epochs > 0, "base_epochs trains the first task, which pretrained_tasks says is known"
        yield method.source == "generator", "a generator would never learn the pretrained_tasks"
    if spec.storing == "task-share" and spec.memory != "unbounded":
        yield spec.memory < spec.task_count, f"a memory of {spec.memory} has no share for each of the tasks"
    if spec.steps_per_task != "off":
        yield spec.generator_steps != "stream", "with steps_per_task, generator_steps must be stream"
        yield method.keeps_sums, f"method={spec.method} counts each sample once, so it takes no steps_per_task"
    yield spec.pooled_test and spec.test_mask == "task", "under pooled_test, a test sample has no task for test_mask"
    if spec.replay_share != "off":
        yield spec.largest_draw >= spec.batch, f"replay_share leaves no new sample in a batch of {spec.batch}"
        yield parts.loss.draws > 1, f"loss={spec.loss} draws several batches, which replay_share does not allow for"
        yield spec.control == "compute-matched", "control=compute-matched adds replay, which replay_share holds fixed"
    if spec.scenario == "blurry":
        needing_boundaries = {
            f"method={spec.method}": method.overrides("begin_task", "end_task")
            or method.source == "generator"
            or not (method.schedule == "stream" or method.restarts),
            f"loss={spec.loss}": parts.loss.overrides("begin_task", "end_task"),
            f"keep={spec.keep}": parts.storage.at_task_end,
            f"select={spec.select}": parts.strategy.balanced,
            "exclude_current=true": from_buffer and spec.exclude_current,
            "replay_first_task=false": from_buffer and not spec.replay_first_task,
            "loss_scale=tasks": spec.loss_scale == "tasks",
            "test_mask=task": spec.test_mask == "task",
            "epochs": spec.epochs > 1 and not method.restarts,
            "steps_per_task": spec.steps_per_task != "off" and not method.restarts,
            "storing=task-share": spec.storing == "task-share",
            "review": spec.review > 0,
            "base_epochs": spec.base_epochs > 0,
            "pretrained_tasks": spec.pretrained_tasks > 0,
        }
        for name, needed in needing_boundaries.items():
            yield needed, f"{name} needs to know where tasks end, which a blurry stream does not tell"
