"""What a strategy, a precision or a network adds to a run's time."""

from statistics import median

import torch

from benchmarks.libraries import CIFAR
from benchmarks.timing import show
from replaybench.models.adapting import emulates_bfloat16
from replaybench.running.maker import RunMaker
from replaybench.running.result import execute
from replaybench.training.checkpoints import Checkpoints

OVER_RANDOM = {
    "kmeans": 2.5,
    **dict.fromkeys(["coreset", "entropy", "confidence", "margin"], 1.7),
    **dict.fromkeys(["min-logit-distance", "min-confidence", "min-margin", "max-loss", "max-time", "min-replays"], 1.2),
}


def run_mnist(repeats: int) -> None:
    mnist = _costs({"data": "mnist"}, ["random", *OVER_RANDOM, "bald"], repeats)
    for select, target in OVER_RANDOM.items():
        _show_ratio("MNIST", mnist, select, "random", target)
    _show_ratio("MNIST", mnist, "bald", "entropy", 1.15)


def run_cifar10(repeats: int) -> None:
    _show_ratio("CIFAR-10", _costs(CIFAR, ["entropy", "bald"], repeats), "bald", "entropy", 1.15)
    emulated = ", emulated" * emulates_bfloat16(torch.device("cpu"))
    for select in ("random", "mir"):
        (_, full), (_, low) = _costs(CIFAR | {"select": select}, ["float32", "bf16"], repeats, "precision").values()
        show(f"CIFAR-10, training {select}: float32 / bf16{emulated}", f"{full:.2f} s / {low:.2f} s", full / low, 1.4)


def run_puzzles(repeats: int) -> None:
    """The first call trains Rel-AIR's front end, for some minutes that are not timed."""
    center = {"data": "raven-generated", "per_configuration": 10_000, "image_size": 40, "task_order": 1, "tasks": 1}
    center |= {"samples_per_task": 128, "test_per_task": 32, "base_epochs": 1, "precision": "bf16"}
    _show_ratio("RAVEN's Center", _costs(center, ["rel-base", "rel-air"], repeats, "model"), "rel-air", "rel-base", 3)


def _costs(settings: dict, values: list[str], repeats: int, varied: str = "select") -> dict[str, tuple[float, float]]:
    """For each value, the median seconds of a whole run, which trains and tests, and of its training alone."""
    maker = RunMaker()
    runs = {value: maker.make(settings | {varied: value, "device": "cpu"})[0] for value in values}
    turns = [
        {s: execute(run.with_seed(n), Checkpoints()).result["cost"] for s, run in runs.items()} for n in range(repeats)
    ]
    return {
        value: tuple(median(sum(turn[value][clock] for clock in clocks) for turn in turns) for clocks in _CLOCKS)
        for value in values
    }


_CLOCKS = (["train_s", "eval_s"], ["train_s"])


def _show_ratio(data: str, costs: dict[str, tuple[float, float]], select: str, base: str, target: float) -> None:
    (whole, training), (base_whole, base_training) = costs[select], costs[base]
    figures = f"{whole:.2f} s / {base_whole:.2f} s; training alone {training / base_training:.2f}"
    show(f"{data}, a run: {select} / {base}", figures, whole / base_whole, at_most=target)
