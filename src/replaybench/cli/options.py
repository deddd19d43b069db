"""Options that several commands share."""

import functools
import inspect
import logging
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from replaybench.errors import ReplayBenchError

# Values stay text here: the spec converts and checks them, for flags and --set alike.
_SETTINGS = {
    "data": ("NAME|PATH", "A data set's name, or your own folder or file. Default: mnist-5k."),
    "root": ("DIR", "Where named data sets are found or downloaded. Default: REPLAYBENCH_DATA, else your cache."),
    "image_size": ("N", "Resize images to N x N."),
    "scenario": ("NAME", "class, domain, instance, factors or blurry."),
    "tasks": ("N|A,B,C", "N tasks, or each task's number of classes; of domains, the first N."),
    "samples_per_task": ("N|all", "Training samples in each task."),
    "order": ("NAME", "Within each task: shuffled, given, easy-first or hard-first."),
    "select": ("NAME", "A strategy, or my_file.py:my_score. See: replaybench list."),
    "method": ("NAME", "A learner, such as replay, finetune or offline."),
    "preset": ("NAME", "A named set of settings, such as best."),
    "model": ("NAME", "A network's name, hf:NAME, or my_file.py:build. See: replaybench list."),
    "encoder": ("NAME|DIR", "Train on the features of this frozen pretrained image or text encoder."),
    "memory": ("N|unbounded", "Items in the buffer."),
    "candidates": ("N|all", "Items that a strategy chooses among at each step."),
    "replay_batch": ("N", "Items replayed at each step."),
    "batch": ("N", "New samples at each step."),
    "lr": ("RATE", "Learning rate."),
    "scoring_norm": ("NAME", "Batch-norm statistics in scoring: running, batch or update."),
    "eval_every": ("N", "Also test every N steps, for anytime and worst-case accuracy."),
    "seed": ("N", "The seed; with --seeds, the first one."),
    "device": ("NAME", "auto, cpu, cuda, cuda:N or mps."),
    "threads": ("N", "CPU threads for each run. Default: 1."),
}
_LISTS = ("select", "method")

Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder for results.")]
Seeds = Annotated[
    str | None, typer.Option(metavar="N|auto", help="How many seeds. auto adds them until each arm is decided.")
]
Budget = Annotated[str | None, typer.Option(metavar="TIME", help="With --seeds auto: stop after 90s, 10m, 2h, ...")]
Metric = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="What verdicts are on: accuracy, steady, anytime, worst-case, forgetting, ..."),
]
Within = Annotated[
    float | None, typer.Option(metavar="POINTS", help="A difference inside this is called equal. Default: 1.")
]
Tune = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=A,B,C", help="Choose each arm's best value on validation data; repeatable."),
]
Sweep = Annotated[list[str] | None, typer.Option(metavar="KEY=A,B,C", help="One table of arms by these values.")]
Bounds = Annotated[bool | None, typer.Option(help="Also show fine-tuning and offline training, untested.")]
Label = Annotated[list[str] | None, typer.Option(metavar="ARM=TEXT", help="Show an arm under this label; repeatable.")]
Jobs = Annotated[int | None, typer.Option(metavar="N", help="Local processes. Default: one per GPU, else per core.")]
Dask = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's cluster.")]
Shard = Annotated[str | None, typer.Option(metavar="i/n", help="Run only the i-th of n equal shares.")]
SaveModel = Annotated[bool, typer.Option("--save-model", help="Write the trained weights to OUT/files/.")]
TensorBoard = Annotated[bool, typer.Option("--tensorboard", help="Write TensorBoard events to OUT/tensorboard/.")]
CheckpointEvery = Annotated[float, typer.Option(metavar="SECONDS", help="Time between checkpoints within a task.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List the runs and estimate their time; train nothing.")]
DEFAULT_OUT = Path("replaybench-results")


def with_settings(*names: str, without: str = "") -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the flags for these settings, or for all, and --set. It gets them as `settings`."""
    flags = {name: _SETTINGS[name] for name in names or _SETTINGS if name != without}
    flags["set"] = "KEY=VALUE", "Any other setting; repeatable. See: replaybench list --settings."

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            settings = _gathered({name: arguments.pop(name) or [] for name in flags})
            _refuse_absurd(settings, arguments)
            command(settings=settings, **arguments)

        declared = [
            parameter for name, parameter in inspect.signature(command).parameters.items() if name != "settings"
        ]
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[
                    list[str] | None, typer.Option(f"--{name.replace('_', '-')}", metavar=metavar, help=text)
                ],
            )
            for name, (metavar, text) in flags.items()
        ]
        wrapper.__signature__ = inspect.Signature([*declared, *added])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in [*declared, *added]}
        return wrapper

    return decorate


def warn_of_repeats(arguments: list[str]) -> None:
    flags = Counter(word[2:].partition("=")[0] for word in arguments if word.startswith("--"))
    for flag, count in flags.items():
        if count > 1 and flag not in ("set", "tune", "sweep", "label", *_LISTS):
            logging.getLogger("replaybench").warning("--%s is given more than once; the last counts", flag)


def seed_count(seeds: str | None) -> int | str | None:
    try:
        return seeds if seeds in (None, "auto") else int(str(seeds))
    except ValueError:
        raise typer.BadParameter(f"{seeds!r} is not a whole number or auto.", param_hint="--seeds") from None


def grid(flag: str, given: list[str] | None) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for text in given or ():
        name, _, values = (part.strip() for part in text.partition("="))
        if not (name and values):
            raise ReplayBenchError(f"--{flag} takes a setting and its values, as in memory=100,200; not {text!r}")
        found.setdefault(name.replace("-", "_"), []).extend(value.strip() for value in values.split(","))
    return found


def labels(given: list[str] | None) -> dict[str, str]:
    """An arm's own label may hold equals signs, as in lr=0.1. Then the two are divided by one with spaces round it."""
    pairs = [text.partition(" = " if " = " in text else "=") for text in given or ()]
    if bad := next((pair for pair in pairs if not all(pair)), None):
        raise ReplayBenchError(f"--label takes ARM=TEXT, not {''.join(bad)!r}")
    return {label.strip(): shown.strip() for label, _, shown in pairs}


def _refuse_absurd(settings: dict[str, str], arguments: dict[str, Any]) -> None:
    """Every run is checked as it is made. This spares the user the seconds that torch takes to load."""
    from replaybench.experiments.procedure import seed_list
    from replaybench.experiments.study_file import refuse_too_many_runs
    from replaybench.settings.limits import refuse_absurd
    from replaybench.spec import checked, without_keywords

    may_have_keywords = "name" in arguments or any(".py:" in value for value in settings.values())  # A study may.
    refuse_absurd(checked(without_keywords(settings) if may_have_keywords else settings))
    if isinstance(seeds := seed_count(arguments.get("seeds")), int):
        varied = [values for flag in ("tune", "sweep") for values in grid(flag, arguments.get(flag)).values()]
        arms = max(len(settings.get(name, "").split(",")) for name in _LISTS)
        refuse_too_many_runs(len(seed_list(seeds)) * arms * math.prod(map(len, varied)))


def _gathered(given: dict[str, list[str]]) -> dict[str, str]:
    settings = {}
    for name, values in given.items():
        if values and name != "set":
            settings[name] = ",".join(values) if name in _LISTS else values[-1]
    for pair in given["set"]:
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not (name and equals and value):
            raise ReplayBenchError(f"--set takes key=value, not {pair!r}")
        if settings.setdefault(name := name.replace("-", "_"), value) != value:
            raise ReplayBenchError(f"{name} is given twice, as {settings[name]} and as {value}")
    return settings
