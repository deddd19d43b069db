"""Every setting of one run. The defaults here are the image benchmark's; `settings/defaults.py` adapts them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from replaybench.errors import ReplayBenchError, unknown_name


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _names(value: Any) -> Any:
    if isinstance(value, str) and "," in value:
        value = value.split(",")
    return [str(name).strip() for name in value] if isinstance(value, list | tuple) else value


def _several(value: Any) -> Any:
    """Numbers come as a list, as text with commas, or alone."""
    if isinstance(value, str) and value != "off":
        return [number.strip() for number in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def _is_one_name(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, str) and "," not in value)


Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Rate = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_a_flag)]
Portion = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_flag)]
Tasks = Annotated[Count | Annotated[list[Count], Field(min_length=2)], BeforeValidator(_names)]
ClassOrder = Annotated[Literal["fixed", "seeded"] | list[str], BeforeValidator(_names)]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: _names([value] if _is_one_name(value) else value))]
TaskOrder = Annotated[Literal[1, 2, 3, "by-seed"], BeforeValidator(lambda v: int(v) if v in ("1", "2", "3") else v)]
Epochs = Annotated[Annotated[list[Count], Field(min_length=1)] | Literal["off"], BeforeValidator(_several)]
ChannelMeans = Annotated[list[Portion], Field(min_length=3, max_length=3), BeforeValidator(_several)]
ChannelSpreads = Annotated[list[Rate], Field(min_length=3, max_length=3), BeforeValidator(_several)]
Scenario = Literal["class", "domain", "instance", "factors", "blurry", "permuted", "rotated", "shared-labels"]
Control = Literal["placebo", "class-matched", "compute-matched"]


class Scope(Flag):
    """What a setting affects. The default is everything, so a forgotten scope only stops runs from sharing work."""

    EVERYTHING = 0
    READING = auto()  # Only how the data is found and read, which the data's checksum stands for.
    AFTER_BASE = auto()  # Only what follows base initialisation, so runs that differ in it share base weights.
    DRAWS = auto()  # Only what is replayed, so runs share a first task that replays nothing.
    SOURCE = auto()  # Which data set it is.
    PROBLEM = auto()  # What is tested. Runs that differ in it are never compared.
    STREAM = auto()  # What arrives. Runs that differ in it are compared only where a study says so.
    MACHINE = auto()  # Where it runs.
    CODE = auto()  # It may name a user's code, whose checksum then joins the run's id.


@dataclass(frozen=True)
class Condition:
    """`holds` gets an object with the `setting`'s name, the `spec`, the `dataset` and each of the run's parts."""

    holds: Callable[[Any], bool]
    otherwise: str = "with method {spec.method}"


@dataclass(frozen=True)
class About:
    scope: Scope
    conditions: tuple[Condition, ...]  # It applies where all of them hold.


def _setting(default: Any, meaning: str, scope: Scope = Scope.EVERYTHING, *conditions: Condition) -> Any:
    field = Field(default=default, description=meaning)
    field.metadata.append(About(scope, conditions))
    return field


def _on(kind: str) -> Condition:
    return Condition(lambda run: run.dataset.kind == kind, "on {dataset.kind}")


_ALL, _READING, _LATER = Scope.EVERYTHING, Scope.READING, Scope.AFTER_BASE
_SOURCE, _DRAWS, _TESTED = _READING | Scope.SOURCE, _LATER | Scope.DRAWS, _LATER | Scope.PROBLEM

_STORES = Condition(lambda run: run.method.source == "buffer")
_REPLAYS = Condition(lambda run: run.method.replays)
_GENERATES = Condition(lambda run: run.method.source == "generator")
_ITS_GENERATOR_READS_IT = Condition(lambda run: run.setting in run.generator.reads, "with generator {spec.generator}")
_STREAMS = Condition(lambda run: run.method.schedule == "stream")
_CONTINUES = Condition(lambda run: not run.method.restarts)
_HAS_BASE = Condition(lambda run: run.spec.base_epochs > 0 and not run.method.restarts, "without base_epochs")
_A_PART_READS_IT = Condition(
    lambda run: run.setting in (*run.method.reads, *run.loss.reads), "with method {spec.method} and loss {spec.loss}"
)
_CLASSIFIES = Condition(lambda run: run.dataset.has_classes, "with target {dataset.target}")
_ITS_MODEL_READS_IT = Condition(lambda run: run.setting in run.family.reads, "with model {spec.model}")
_STORES_AT_ONCE = Condition(
    lambda run: not run.storage.at_task_end or run.spec.memory == "unbounded",
    "with {spec.keep}, which stores at a task's end",
)
_BOUNDED = Condition(lambda run: run.spec.memory != "unbounded", "with an unbounded memory")
_TAKES_NO_SHARES = Condition(
    lambda run: (
        run.spec.storing != "task-share"
        or not (run.method.replays and _BOUNDED.holds(run) and _STORES_AT_ONCE.holds(run))
    ),
    "with storing=task-share, which stores a random share of each task at its end",
)
_SCALES_COLOURS = (
    _on("images"),
    Condition(lambda run: run.dataset.x.shape[1] == 3, "on grey images"),
    Condition(lambda run: not run.family.is_pretrained, "with model {spec.model}, which scales its own inputs"),
)


def _in(*scenarios: str) -> Condition:
    return Condition(lambda run: run.spec.scenario in scenarios, "in the {spec.scenario} scenario")


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    protocol: str | None = _setting(None, "A paper's stream, network, optimiser and values", Scope.PROBLEM)
    data: str = _setting("mnist-5k", "A data set's name, or a path", _SOURCE)
    root: str | None = _setting(None, "Where named data sets are", _SOURCE | Scope.MACHINE)
    image_size: Count | None = _setting(None, "Resize images to this side", _READING)
    label_column: str | None = _setting(None, "A table's label column; for images, folders takes their names", _SOURCE)
    channels: Literal["first", "last"] | None = _setting(
        None, "first or last, where an array's shape does not tell", _READING
    )
    decimal: Literal["point", "comma"] | None = _setting(None, "point or comma, where a table does not tell", _READING)
    encoding: str | None = _setting(None, "The encoding of text files that are not UTF-8, such as cp1252", _READING)
    worksheet: str | None = _setting(None, "The sheet of a workbook that holds the table", _SOURCE)
    header: bool | None = _setting(None, "Whether a table's first line names its columns", _READING)
    missing: Literal["fill", "drop"] | None = _setting(
        None, "fill a table's missing cells, or drop their rows", _SOURCE
    )
    categories: Literal["drop", "one-hot"] | None = _setting(
        None, "one-hot a table's categories, or drop them", _SOURCE
    )
    drop_columns: Names | None = _setting(None, "Columns of a table to leave out, with commas", _SOURCE)
    feature_columns: Names | None = _setting(None, "Columns to use as features, whatever they look like", _SOURCE)
    text_column: Names | None = _setting(None, "The column or field with the text; several are joined", _SOURCE)
    task_column: str | None = _setting(None, "The column that names each row's task", _SOURCE)
    group_column: str | None = _setting(
        None, "The column whose equal values stay in one part; or copies, or none", _SOURCE
    )
    target: str | None = _setting(None, "What is learned, such as class or regression; see `replaybench list`", _SOURCE)
    encoder: str | None = _setting(None, "A frozen pretrained encoder, by name or folder", _SOURCE)
    per_class: Count | None = _setting(None, "Encode at most this many samples of a class in each part", _SOURCE)
    max_tokens: Count | None = _setting(None, "Cut texts to this many tokens; next-token's sequence length", _SOURCE)
    per_configuration: Count | None = _setting(
        None, "RAVEN problems per configuration, or PGM problems per task and part", _SOURCE
    )
    standardize: bool = _setting(
        True, "Scale features to mean 0 and variance 1 by the first task", _ALL, _on("features")
    )

    scenario: Scenario = _setting(
        "class", "class, domain, instance, factors, blurry, permuted, rotated or shared-labels", Scope.PROBLEM
    )
    tasks: Tasks = _setting(5, "The number of tasks, or each task's number of classes with commas", Scope.PROBLEM)
    blur: Literal["i-blurry", "si-blurry"] = _setting(
        "i-blurry", "i-blurry (even tasks) or si-blurry (uneven ones)", Scope.PROBLEM, _in("blurry")
    )
    disjoint_share: Portion = _setting(0.5, "Share of the classes that stay in one task", Scope.PROBLEM, _in("blurry"))
    blurry_share: Portion = _setting(
        0.1, "Share of the other classes' samples that stray", Scope.PROBLEM, _in("blurry")
    )
    pretrained_tasks: Whole = _setting(
        0,
        "The model knows this many first tasks, which are only replayed and tested",
        Scope.PROBLEM,
        Condition(lambda run: not run.family.starts_blank, "with model {spec.model}, which starts blank"),
    )
    class_order: ClassOrder = _setting(
        "fixed",
        "fixed, seeded, or all the class names with commas",
        Scope.PROBLEM,
        _in("class", "blurry", "shared-labels"),
    )
    shuffle_tasks: Literal["none", "all", "later"] = _setting(
        "none",
        "The seed reorders none of the tasks, all, or the later ones after the first",
        Scope.PROBLEM,
        _in("class", "domain", "factors", "shared-labels"),
    )
    task_order: TaskOrder = _setting(
        "by-seed",
        "RAVEN's order: 1, 2, 3, or by-seed (seed 0 has order 1)",
        Scope.PROBLEM,
        Condition(lambda run: run.dataset.is_raven and run.spec.scenario == "domain", "except on RAVEN's seven tasks"),
    )
    order: Literal["shuffled", "given", "easy-first", "hard-first"] = _setting(
        "shuffled",
        "Within a task: shuffled, given, easy-first or hard-first",
        Scope.STREAM,
        Condition(
            lambda run: run.method.schedule not in ("cumulative", "mixed"),
            "with method {spec.method}, which shuffles all its data",
        ),
    )
    samples_per_task: Count | Literal["all"] = _setting(
        "all", "Training samples per task, chosen by the seed, or all", Scope.STREAM
    )
    test_per_task: Count | Literal["all"] = _setting(
        "all", "Test samples per task, the same for all seeds, or all", _TESTED
    )
    pooled_test: bool = _setting(
        False, "Deal the test samples evenly to the tasks, whatever their class", Scope.PROBLEM, _in("class")
    )
    validation: Share = _setting(
        0.0,
        "Share of each class's training samples held out",
        Scope.STREAM,
        Condition(lambda run: not run.dataset.has_validation, "on {dataset.name}, which has a validation part"),
    )
    evaluate_on: Literal["test", "validation"] = _setting("test", "test or validation", _TESTED)

    preset: str | None = _setting(None, "A named set of settings", _DRAWS)  # What it sets has its own scope.
    method: str = _setting("replay", "The learner, or my_file.py:method", _LATER | Scope.CODE)
    model: str = _setting(
        "mlp",
        "A network's name, hf:NAME, or my_file.py:build",
        Scope.CODE,
    )
    mlp_width: Count = _setting(400, "Units in each hidden layer of the MLP", _ALL, _ITS_MODEL_READS_IT)
    mlp_init: Literal["torch", "xavier"] = _setting(
        "torch", "The MLP's first weights: torch's, or xavier with zero biases", _ALL, _ITS_MODEL_READS_IT
    )
    resnet_width: Count = _setting(20, "Channels in the ResNet's first stage; 64 in full", _ALL, _ITS_MODEL_READS_IT)
    adapter: Literal["none", "lora"] = _setting(
        "none", "Train all of an hf: model, or only lora", _ALL, _ITS_MODEL_READS_IT
    )
    lora_rank: Count = _setting(
        8,
        "LoRA's rank",
        _ALL,
        _ITS_MODEL_READS_IT,
        Condition(lambda run: run.spec.adapter == "lora", "without adapter=lora"),
    )
    air_steps: Count = _setting(
        4000,
        "Training steps of rel-air's front end, for each slot",
        _ALL,
        _ITS_MODEL_READS_IT,
    )
    head: Literal["linear", "cosine"] = _setting(
        "linear", "The last layer: linear, or cosine with scale 10", _ALL, _ITS_MODEL_READS_IT
    )
    optimizer: Literal["sgd", "adam", "adamw", "muon"] = _setting("sgd", "sgd, adam, adamw, or for the ResNet muon")
    lr: Rate = _setting(0.1, "Learning rate", _LATER)
    lr_drops: Epochs = _setting(
        "off",
        "In each task, divide lr by 10 after these numbers of epochs, with commas",
        _ALL,
        Condition(lambda run: not (run.spec.lr_restarts and "lr_restarts" in run.method.reads), "with lr_restarts"),
        Condition(
            lambda run: (
                run.spec.lr_drops == "off"
                or run.spec.steps_per_task != "off"
                or min(run.spec.lr_drops) < run.spec.epochs
            ),
            "with epochs={spec.epochs}",
        ),
    )
    momentum: Share = _setting(
        0.0,
        "SGD's momentum",
        _ALL,
        Condition(lambda run: run.spec.optimizer == "sgd", "with optimizer {spec.optimizer}"),
    )
    weight_decay: Weight = _setting(0.0, "The optimiser's weight decay")
    batch: Count = _setting(10, "New samples per step", _LATER)
    updates: Count = _setting(1, "Updates per batch, each with its own replay and augmentation", _LATER, _STREAMS)
    pixel_mean: ChannelMeans = _setting(
        [0.5, 0.5, 0.5], "Subtracted from red, green and blue, which run from 0 to 1", _ALL, *_SCALES_COLOURS
    )
    pixel_std: ChannelSpreads = _setting([0.5, 0.5, 0.5], "They are then divided by these", _ALL, *_SCALES_COLOURS)
    crop: Whole = _setting(0, "Shift images at random by up to this many pixels", _ALL, _on("images"))
    crop_fill: Literal["mean", "black"] = _setting(
        "mean",
        "What a shift brings into a colour image: the mean colour, or black",
        _ALL,
        *_SCALES_COLOURS[:2],
        Condition(lambda run: run.spec.crop > 0, "without crop"),
    )
    flip: bool = _setting(False, "Mirror half of the images", _ALL, _on("images"))
    warp: Share = _setting(0.0, "Turn, stretch and shear images at random, by up to this much", _ALL, _on("images"))
    distort: bool = _setting(False, "Resized crops, colour jitter and greyscale", _ALL, _on("images"))
    freeze_norm: bool = _setting(False, "Freeze batch norm's scale and shift after base initialisation", _LATER)
    epochs: Count = _setting(
        1,
        "Passes over a task",
        _LATER,
        Condition(lambda run: run.spec.steps_per_task == "off", "with steps_per_task; set that to off"),
    )
    steps_per_task: Count | Literal["off"] = _setting("off", "Train on each task for this many batches, not epochs")
    patience: Count | Literal["off"] = _setting(
        "off",
        "Stop offline training after more epochs than this without a new least validation loss",
        _LATER,
        _A_PART_READS_IT,
    )
    min_epochs: Whole = _setting(
        0,
        "Do not stop early before this epoch",
        _LATER,
        _A_PART_READS_IT,
        Condition(lambda run: run.spec.patience != "off", "without patience"),
    )
    base_epochs: Whole = _setting(0, "Train the first task offline for this many epochs", _ALL, _CONTINUES)
    base_batch: Count = _setting(32, "Batch size of base initialisation", _ALL, _HAS_BASE)
    base_lr: Rate = _setting(0.1, "Learning rate of base initialisation", _ALL, _HAS_BASE)

    memory: Count | Literal["unbounded"] = _setting(500, "Items in the buffer, or unbounded", _LATER, _STORES)
    keep: str = _setting(
        "reservoir",
        "The storage policy, or my_file.py:rule",
        _LATER | Scope.CODE,
        _STORES,
        _BOUNDED,
        _TAKES_NO_SHARES,
    )
    storing: Literal["first-epoch", "every-epoch", "task-share"] = _setting(
        "first-epoch",
        "Offer samples to the buffer in the first-epoch, in every-epoch, or as a task-share at each task's end",
        _ALL,
        _REPLAYS,
        _STORES,
        _BOUNDED,
        _STORES_AT_ONCE,
        Condition(
            lambda run: run.spec.storing != "every-epoch" or run.spec.epochs > 1 or run.spec.steps_per_task != "off",
            "with one epoch",
        ),
    )
    select: str = _setting("random", "The strategy", _DRAWS | Scope.CODE, _REPLAYS)
    candidates: Count | Literal["all"] = _setting(50, "Items that a strategy chooses among, or all", _DRAWS, _REPLAYS)
    replay_batch: Count = _setting(
        10,
        "Items replayed per update",
        _DRAWS,
        _REPLAYS,
        Condition(
            lambda run: run.spec.replay_share == "off" or run.method.source != "buffer",
            "with a replay_share; set that to off",
        ),
    )
    replay_share: Share | Literal["off"] = _setting(
        "off", "Replay takes this share of each batch, in place of new samples", _DRAWS, _REPLAYS, _STORES
    )
    exclude_current: bool = _setting(
        True, "From task 2 on, replay earlier tasks only", _LATER, _REPLAYS, _STORES, _STORES_AT_ONCE, _TAKES_NO_SHARES
    )
    replay_first_task: bool = _setting(
        False,
        "Replay during task 1 too",
        _LATER,
        _REPLAYS,
        _STORES,
        Condition(lambda run: not run.spec.base_epochs, "with base_epochs, which trains the first task offline"),
        _STORES_AT_ONCE,
        _TAKES_NO_SHARES,
    )
    scoring_norm: Literal["running", "batch", "update"] = _setting(
        "running", "Batch-norm statistics in scoring: running, batch or update", _DRAWS, _REPLAYS
    )
    review: Portion = _setting(
        0.0, "After each task, one pass over the buffer at this share of lr; 0 is off", _DRAWS, _REPLAYS, _STORES
    )
    control: Control | None = _setting(None, "placebo, class-matched or compute-matched", _DRAWS, _REPLAYS)

    loss: str = _setting("ce", "The loss, or my_file.py:loss", _LATER | Scope.CODE, _REPLAYS, _STORES)
    loss_scale: Literal["sum", "mean", "tasks"] = _setting(
        "sum", "sum of both batches' means, mean over all samples, or tasks (new batch weighs 1/t)", _LATER, _REPLAYS
    )
    passes: Literal["separate", "joint"] = _setting(
        "separate", "separate or joint forward passes for new and replayed samples", _LATER, _REPLAYS
    )
    der_alpha: Weight = _setting(0.1, "DER++: weight of the logit loss", _LATER, _A_PART_READS_IT)
    der_beta: Weight = _setting(0.5, "DER++: weight of the replayed cross-entropy", _LATER, _A_PART_READS_IT)
    scr_head: Literal["linear", "mlp"] = _setting(
        "linear", "SCR: the projection head, linear or mlp", _ALL, _A_PART_READS_IT, _ITS_MODEL_READS_IT
    )
    cutmix: Portion = _setting(0.0, "GDumb: share of the batches under CutMix", _ALL, _A_PART_READS_IT, _on("images"))
    lr_restarts: bool = _setting(False, "GDumb: a cosine learning rate with restarts", _ALL, _A_PART_READS_IT)
    ewc_lambda: Weight = _setting(10.0, "EWC: weight of the penalty", _LATER, _A_PART_READS_IT)
    distill_lambda: Weight = _setting(1.0, "Distillation: weight of the teacher's loss", _LATER, _A_PART_READS_IT)
    temperature: Rate = _setting(2.0, "Distillation: temperature", _LATER, _A_PART_READS_IT)
    lda_ridge: Rate = _setting(0.01, "LDA: the ridge, as a share of the mean variance", _LATER, _A_PART_READS_IT)
    random_features: Whole = _setting(0, "LDA: work on this many random Fourier features", _LATER, _A_PART_READS_IT)
    generator: str = _setting("vae", "Generative replay: the generator, such as vae or gan", _LATER, _GENERATES)
    conditional: bool = _setting(False, "Generative replay: the generator is told the class", _LATER, _GENERATES)
    generator_steps: Count | Literal["stream"] = _setting(
        "stream", "The generator's steps on each task, or stream: one on each update's samples", _LATER, _GENERATES
    )
    generator_batch: Annotated[Count, Field(ge=2)] = _setting(
        32,
        "Samples in each of the generator's steps",
        _LATER,
        _GENERATES,
        Condition(lambda run: run.spec.generator_steps != "stream", "without a number of generator_steps"),
    )
    vae_latent: Count = _setting(10, "Size of the VAE's code", _LATER, _GENERATES, _ITS_GENERATOR_READS_IT)
    vae_lr: Rate = _setting(0.004, "Adam's rate for the VAE", _LATER, _GENERATES, _ITS_GENERATOR_READS_IT)
    gan_latent: Count = _setting(16, "Size of a GAN's code", _LATER, _GENERATES, _ITS_GENERATOR_READS_IT)
    gan_lr: Rate = _setting(0.002, "Adam's rate for a GAN", _LATER, _GENERATES, _ITS_GENERATOR_READS_IT)
    soft_labels: bool = _setting(
        False,
        "Generative replay: train on the frozen classifier's probabilities",
        _LATER,
        _GENERATES,
        Condition(lambda run: not run.spec.conditional, "with a conditional generator, whose samples have their class"),
    )

    predict: Literal["logits", "ncm"] = _setting(
        "logits", "logits, or ncm (nearest class mean of the buffer)", _LATER, _STORES
    )
    average: Share = _setting(0.0, "Test a moving average of the weights with this rate; 0 is off", _LATER)
    reestimate_norm: bool = _setting(False, "Test with batch-norm statistics taken from the buffer", _LATER, _STORES)
    test_mask: Literal["none", "seen", "task"] = _setting(
        "none",
        "Predict among all classes (none), those seen, or the task's own",
        _TESTED,
        Condition(lambda run: run.dataset.kind != "puzzles", "on puzzles"),
        _CLASSIFIES,
    )
    test_within_tasks: bool = _setting(
        False,
        "At the end, also test among each task's own classes, for task-incremental accuracy",
        _ALL,
        _in("class"),
        Condition(lambda run: run.spec.test_mask != "task", "with test_mask=task, under which every test does"),
        Condition(lambda run: not run.spec.pooled_test, "with pooled_test"),
    )
    eval_every: Whole = _setting(0, "Also test every so many steps; 0 is off", _LATER, _CONTINUES)

    seed: Whole = _setting(0, "Fixes weights, order, buffer and candidates")
    device: str = _setting("auto", "auto, cpu, cuda, cuda:N or mps", Scope.MACHINE)
    threads: Count = _setting(1, "CPU threads", Scope.MACHINE)
    precision: Literal["float32", "bf16"] = _setting("float32", "float32, or bf16 for the network's passes")
    engine: Literal["plain", "graph"] = _setting(
        "plain", "plain, or graph: steps planned ahead and captured, and many runs in one process", Scope.MACHINE
    )
    fast_paths: bool = _setting(True, "Off gives the plain computation, which agrees within rounding")

    @property
    def task_count(self) -> int:
        return self.tasks if isinstance(self.tasks, int) else len(self.tasks)

    @property
    def alters_images(self) -> bool:
        return bool(self.crop or self.flip or self.warp or self.distort or self.cutmix)

    @property
    def largest_draw(self) -> int:
        return self.replay_batch if self.replay_share == "off" else math.ceil(round(self.batch * self.replay_share, 9))


ABOUT = {
    name: next(part for part in field.metadata if isinstance(part, About)) for name, field in Spec.model_fields.items()
}


READ_BY_PARTS = frozenset(name for name, about in ABOUT.items() if _A_PART_READS_IT in about.conditions)


def without_keywords(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Any other name may be a keyword of a user's part, which is known only once that part is loaded."""
    return {name: value for name, value in settings.items() if name in Spec.model_fields}


def settings_in(scope: Scope) -> tuple[str, ...]:
    """The settings that have any part of the scope."""
    return tuple(name for name, about in ABOUT.items() if about.scope & scope)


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
        of_setting = [problem for problem in problems if problem["loc"][0] == name]
        if len(of_setting) == 1 and of_setting[0]["type"] == "literal_error":
            known = of_setting[0]["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            raise unknown_name(name, given[name], known) from None
        if name in ("pixel_mean", "pixel_std"):
            bounds = "from 0 to 1" if name == "pixel_mean" else "above 0"
            raise ReplayBenchError(f"{name} should be three numbers {bounds}, not {given[name]!r}") from None
        wants = [problem["msg"].split("should be ")[-1].split(", unable")[0] for problem in of_setting]
        raise ReplayBenchError(f"{name} should be {' or '.join(wants)}, not {given[name]!r}") from None
