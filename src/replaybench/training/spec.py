"""Every setting of one run. The defaults here are the image benchmark's; `defaults.py` adapts them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from replaybench.analysis.plan import Control
from replaybench.errors import ReplayBenchError, unknown_name


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _names(value: Any) -> Any:
    if isinstance(value, str) and "," in value:
        value = value.split(",")
    return [str(name).strip() for name in value] if isinstance(value, list | tuple) else value


Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Rate = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_a_flag)]
ClassOrder = Annotated[Literal["fixed", "seeded"] | list[str], BeforeValidator(_names)]
TaskOrder = Annotated[Literal[1, 2, 3, "by-seed"], BeforeValidator(lambda v: int(v) if v in ("1", "2", "3") else v)]


def _setting(default: Any, meaning: str) -> Any:
    return Field(default=default, description=meaning)


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    data: str = _setting("mnist-5k", "A data set's name, or a path")
    root: str | None = _setting(None, "Where named data sets are")
    image_size: Count | None = _setting(None, "Resize images to this side")
    label_column: str | None = _setting(None, "The label column of a table")
    channels: Literal["first", "last"] | None = _setting(None, "first or last, where an array's shape does not tell")
    decimal: Literal["point", "comma"] | None = _setting(None, "point or comma, where a table does not tell")
    per_configuration: Count | None = _setting(None, "RAVEN problems per configuration")
    standardize: bool = _setting(True, "Scale features to mean 0 and variance 1 over the training stream")

    scenario: Literal["class", "domain", "instance", "factors"] = _setting(
        "class", "class, domain, instance or factors"
    )
    tasks: Count = _setting(5, "Split into this many tasks; of domains, use this many")
    class_order: ClassOrder = _setting("fixed", "fixed, seeded, or all the class names with commas")
    task_order: TaskOrder = _setting("by-seed", "RAVEN's order: 1, 2, 3, or by-seed (seed 0 has order 1)")
    order: Literal["shuffled", "easy-first", "hard-first"] = _setting(
        "shuffled", "Within a task: shuffled, easy-first or hard-first"
    )
    samples_per_task: Count | Literal["all"] = _setting("all", "Training samples per task, chosen by the seed, or all")
    test_per_task: Count | Literal["all"] = _setting("all", "Test samples per task, the same for all seeds, or all")
    validation: Share = _setting(0.0, "Share of each class's training samples held out")
    evaluate_on: Literal["test", "validation"] = _setting("test", "test or validation")

    preset: str | None = _setting(None, "A named set of settings")
    method: str = _setting("replay", "The learner")
    model: str = _setting("mlp", "mlp, resnet18, raven-small, rel-base, or my_file.py:build")
    head: Literal["linear", "cosine"] = _setting("linear", "The last layer: linear, or cosine with scale 10")
    optimizer: Literal["sgd", "adam", "adamw"] = _setting("sgd", "sgd, adam or adamw")
    lr: Rate = _setting(0.1, "Learning rate")
    momentum: Share = _setting(0.0, "SGD's momentum")
    weight_decay: Weight = _setting(0.0, "The optimiser's weight decay")
    batch: Count = _setting(10, "New samples per step")
    updates: Count = _setting(1, "Updates per batch, each with its own replay and augmentation")
    crop: Whole = _setting(0, "Shift images at random by up to this many pixels")
    flip: bool = _setting(False, "Mirror half of the images")
    freeze_norm: bool = _setting(False, "Freeze batch norm's scale and shift after base initialisation")
    epochs: Count = _setting(1, "Passes over a task, for methods that do not stream")
    patience: Count | Literal["off"] = _setting(
        "off", "Stop offline training after more epochs than this without a new least validation loss"
    )
    min_epochs: Whole = _setting(0, "Do not stop early before this epoch")
    base_epochs: Whole = _setting(0, "Train the first task offline for this many epochs")
    base_batch: Count = _setting(32, "Batch size of base initialisation")
    base_lr: Rate = _setting(0.1, "Learning rate of base initialisation")

    memory: Count | Literal["unbounded"] = _setting(500, "Items in the buffer, or unbounded")
    keep: Literal["reservoir", "class-balanced", "ring", "herding", "gss"] = _setting(
        "reservoir", "reservoir, class-balanced, ring, herding or gss"
    )
    select: str = _setting("random", "The strategy")
    candidates: Count | Literal["all"] = _setting(50, "Items that a strategy chooses among, or all")
    replay_batch: Count = _setting(10, "Items replayed per update")
    exclude_current: bool = _setting(True, "From task 2 on, replay earlier tasks only")
    replay_first_task: bool = _setting(False, "Replay during task 1 too")
    scoring_norm: Literal["running", "batch", "update"] = _setting(
        "running", "Batch-norm statistics in scoring: running, batch or update"
    )
    control: Control | None = _setting(None, "placebo, class-matched or compute-matched")

    loss: Literal["ce", "er-ace", "der++", "scr"] = _setting("ce", "ce, er-ace, der++ or scr")
    loss_scale: Literal["sum", "mean", "tasks"] = _setting(
        "sum", "sum of both batches' means, mean over all samples, or tasks (new batch weighs 1/t)"
    )
    passes: Literal["separate", "joint"] = _setting(
        "separate", "separate or joint forward passes for new and replayed samples"
    )
    der_alpha: Weight = _setting(0.1, "DER++: weight of the logit loss")
    der_beta: Weight = _setting(0.5, "DER++: weight of the replayed cross-entropy")
    ewc_lambda: Weight = _setting(10.0, "EWC: weight of the penalty")
    distill_lambda: Weight = _setting(1.0, "Distillation: weight of the teacher's loss")
    temperature: Rate = _setting(2.0, "Distillation: temperature")
    vae_latent: Count = _setting(10, "Generative replay: size of the code")
    vae_lr: Rate = _setting(0.004, "Generative replay: Adam's rate for the VAE")
    soft_labels: bool = _setting(False, "Generative replay: train on the frozen classifier's probabilities")

    predict: Literal["logits", "ncm"] = _setting("logits", "logits, or ncm (nearest class mean of the buffer)")
    average: Share = _setting(0.0, "Test a moving average of the weights with this rate; 0 is off")
    reestimate_norm: bool = _setting(False, "Test with batch-norm statistics taken from the buffer")
    test_mask: Literal["none", "seen", "task"] = _setting(
        "none", "Predict among all classes (none), those seen, or the task's own"
    )
    eval_every: Whole = _setting(0, "Also test every so many steps; 0 is off")

    seed: Whole = _setting(0, "Fixes weights, order, buffer and candidates")
    device: str = _setting("auto", "auto, cpu, cuda, cuda:N or mps")
    threads: Count = _setting(1, "CPU threads")
    fast_paths: bool = _setting(True, "Off gives the plain computation, which agrees within rounding")


def checked(settings: dict[str, Any]) -> dict[str, Any]:
    """The given settings in their proper types. Text such as "0.1" is converted, and None means "not given"."""
    for name in settings:
        if name not in Spec.model_fields:
            raise unknown_name("setting", name, Spec.model_fields)
    given = {name: value for name, value in settings.items() if value is not None}
    try:
        return Spec(**given).model_dump(include=set(given))
    except ValidationError as error:
        problems = error.errors()
        name = str(problems[0]["loc"][0])
        own = [problem for problem in problems if problem["loc"][0] == name]
        if len(own) == 1 and own[0]["type"] == "literal_error":
            known = own[0]["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            raise unknown_name(name, given[name], known) from None
        wants = [problem["msg"].split("should be ")[-1].split(", unable")[0] for problem in own]
        raise ReplayBenchError(f"{name} should be {' or '.join(wants)}, not {given[name]!r}") from None
