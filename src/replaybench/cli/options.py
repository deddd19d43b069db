"""Flags that several commands share."""

# ruff: noqa: RUF009  # The calls in Flags only make dataclass fields.

import functools
import inspect
import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from replaybench.errors import ReplayBenchError

if TYPE_CHECKING:
    from replaybench.experiments.procedure import Procedure
    from replaybench.running.execution import Execution

# The settings that have a flag. Their values stay text here, since the spec converts and checks them.
SETTINGS = {
    "protocol": ("NAME", "A paper's stream, network, optimiser and hyperparameters, such as buzzega-split-mnist."),
    "data": ("NAME|PATH", "A data set's name, or your own folder or file. Default: mnist-5k."),
    "root": ("DIR", "Where named data sets are found or downloaded. Default: $REPLAYBENCH_DATA, or else your cache."),
    "image_size": ("N", "Resize images to N x N."),
    "scenario": ("NAME", "How the data is split into tasks, such as class, domain, instance, blurry or permuted."),
    "tasks": ("N|A,B,C", "The number of tasks, or each task's number of classes. With domains, N takes the first N."),
    "samples_per_task": ("N|all", "How many training samples each task has."),
    "order": ("NAME", "The order of the samples within a task: shuffled, given, easy-first or hard-first."),
    "select": ("NAME", "How to choose what to replay: a strategy from replaybench list, or my_file.py:my_score."),
    "method": ("NAME", "The way to learn, such as replay, finetune or offline."),
    "preset": ("NAME", "A named set of settings, such as best."),
    "model": ("NAME", "The network: a name from replaybench list, hf:NAME, or my_file.py:build."),
    "encoder": ("NAME|DIR", "Train on the features of this frozen pretrained image or text encoder."),
    "memory": ("N|unbounded", "How many items the replay buffer holds."),
    "candidates": ("N|all", "How many items of the buffer a strategy chooses among at each step."),
    "replay_batch": ("N", "How many items are replayed at each step."),
    "batch": ("N", "How many new samples each step has."),
    "lr": ("RATE", "The learning rate."),
    "scoring_norm": ("NAME", "Which batch-norm statistics are used to score candidates: running, batch or update."),
    "eval_every": ("N", "Also test every N steps. Anytime and worst-case accuracy need this."),
    "seed": ("N", "The random seed or, with --seeds, the first of them."),
    "device": ("NAME", "Where to train: auto, cpu, cuda, cuda:N or mps."),
    "threads": ("N", "How many CPU threads each run uses. Default: 1."),
    "set": ("KEY=VALUE", "Any setting that replaybench list --settings shows. Repeatable."),
}
_LISTS = ("select", "method")


def _flag(help: str, metavar: str | None = None, default: Any = None) -> Any:
    return field(default=default, metadata={"help": help, "metavar": metavar})


@dataclass
class Flags:
    """The shared flags as the user gave them. A flag that a command does not take keeps its default."""

    settings: dict[str, Any]
    seeds: str | None = _flag("How many seeds each arm gets. With auto, they are added until it is decided.", "N|auto")
    budget: str | None = _flag("With --seeds auto, stop after this long, such as 90s, 10m or 2h.", "TIME")
    metric: str | None = _flag("What arms are judged by, such as accuracy or forgetting. See replaybench list.", "NAME")
    within: float | None = _flag("A smaller difference counts as equal. Default: 1 point, or 0.01 of a loss.", "POINTS")
    tune: list[str] | None = _flag("Give each arm the value that is best on validation data. Repeatable.", "KEY=A,B,C")
    sweep: list[str] | None = _flag("Repeat the comparison for each value, and show all in one table.", "KEY=A,B,C")
    bounds: bool | None = _flag("For scale, also show training without replay and training on all the data so far.")
    label: list[str] | None = _flag("Show an arm under another name. Repeatable.", "ARM=TEXT")
    out: Path = _flag("The folder for the results.", "DIR", default=Path("replaybench-results"))
    dry_run: bool = _flag("List the runs and estimate their time, without training.", default=False)
    jobs: int | None = _flag("How many runs to train at once. Default: one for each GPU, or else for each core.", "N")
    dask: str | None = _flag("Train on the cluster of this Dask scheduler.", "ADDRESS")
    shard: str | None = _flag("Divide the runs into n equal shares, and train only the i-th.", "i/n")
    save_model: bool = _flag("Keep each trained model in OUT/files/, for replaybench.load_model.", default=False)
    tensorboard: bool = _flag("Write TensorBoard events to OUT/tensorboard/.", default=False)
    checkpoint_every: float = _flag("How often to save progress within a task.", "SECONDS", default=120)

    def seed_count(self) -> int | str | None:
        try:
            return self.seeds if self.seeds in (None, "auto") else int(str(self.seeds))
        except ValueError:
            raise typer.BadParameter(f"{self.seeds!r} is not a whole number or auto.", param_hint="--seeds") from None

    def labels(self) -> dict[str, str]:
        """An arm's name may hold an equals sign, as in lr=0.1. Then " = ", with its spaces, comes before the text."""
        pairs = [text.partition(" = " if " = " in text else "=") for text in self.label or ()]
        if bad := next((pair for pair in pairs if not all(pair)), None):
            raise ReplayBenchError(f"--label takes ARM=TEXT, not {''.join(bad)!r}")
        return {label.strip(): shown.strip() for label, _, shown in pairs}

    def procedure(self) -> "Procedure":
        from replaybench.experiments.procedure import procedure_from

        return procedure_from(
            metric=self.metric,
            within=self.within,
            budget=self.budget,
            bounds=self.bounds,
            tune=_grid("tune", self.tune),
            sweep=_grid("sweep", self.sweep),
            labels=self.labels(),
        )

    def execution(self) -> "Execution":
        from replaybench.running.execution import Execution

        names = ("jobs", "dask", "shard", "save_model", "tensorboard", "checkpoint_every")
        return Execution(self.out, **{name: getattr(self, name) for name in names})


SHARED = {flag.name: flag for flag in fields(Flags) if flag.metadata}


def with_flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command these flags from SHARED and SETTINGS. It receives them all in its argument `flags`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            settings = _gathered({name: arguments.pop(name) or [] for name in names if name in SETTINGS})
            flags = Flags(settings, **{name: arguments.pop(name) for name in names if name in SHARED})
            if "set" in names:
                _refuse_absurd(flags, is_study="name" in arguments)
            command(flags=flags, **arguments)

        declared = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "flags"]
        parameters = [*declared, *map(_parameter, names)]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    """A flag as Typer expects to find it in a command's signature."""
    spelling = f"--{name.replace('_', '-')}"
    if flag := SHARED.get(name):
        spelling += f"/--no-{name}" if flag.type == bool | None else ""
        kind, default, option = flag.type, flag.default, typer.Option(spelling, **flag.metadata)
    else:
        metavar, text = SETTINGS[name]
        kind, default, option = list[str] | None, None, typer.Option(spelling, metavar=metavar, help=text)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def warn_of_repeats(arguments: list[str]) -> None:
    flags = Counter(word[2:].partition("=")[0] for word in arguments if word.startswith("--"))
    for flag, count in flags.items():
        if count > 1 and flag not in ("set", "tune", "sweep", "label", *_LISTS):
            logging.getLogger("replaybench").warning("--%s is given more than once; the last counts", flag)


def _grid(flag: str, given: list[str] | None) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for text in given or ():
        name, _, values = (part.strip() for part in text.partition("="))
        if not (name and values):
            raise ReplayBenchError(f"--{flag} takes a setting and its values, as in memory=100,200; not {text!r}")
        found.setdefault(name.replace("-", "_"), []).extend(value.strip() for value in values.split(","))
    return found


def _refuse_absurd(flags: Flags, is_study: bool) -> None:
    """Each run is checked again when it is made. Checking here first spares the user the wait for torch to load."""
    from replaybench.experiments.procedure import seed_list
    from replaybench.experiments.study_file import refuse_too_many_runs
    from replaybench.settings.limits import refuse_absurd
    from replaybench.spec import checked, without_keywords

    settings = flags.settings
    # A method or a user's part takes settings that the spec does not know, and a study file may name such a part.
    may_have_keywords = is_study or "method" in settings or any(".py:" in value for value in settings.values())
    refuse_absurd(checked(without_keywords(settings) if may_have_keywords else settings))
    if isinstance(seeds := flags.seed_count(), int):
        varied = [*_grid("tune", flags.tune).values(), *_grid("sweep", flags.sweep).values()]
        arms = max(len(settings.get(name, "").split(",")) for name in _LISTS)
        refuse_too_many_runs(len(seed_list(seeds)) * arms * math.prod(map(len, varied)))


def _gathered(given: dict[str, list[str]]) -> dict[str, str]:
    settings = {}
    for name, values in given.items():
        if values and name != "set":
            settings[name] = ",".join(values) if name in _LISTS else values[-1]
    for pair in given.get("set", ()):
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not (name and equals and value):
            raise ReplayBenchError(f"--set takes key=value, not {pair!r}")
        if settings.setdefault(name := name.replace("-", "_"), value) != value:
            raise ReplayBenchError(f"{name} is given twice, as {settings[name]} and as {value}")
    return settings
