"""Training time beside Avalanche and a plain PyTorch loop."""

import math
from functools import partial
from statistics import mean, median

from benchmarks.contenders import Work, in_avalanche, in_plain_loop, in_replaybench
from benchmarks.timing import show
from replaybench.running.maker import RunMaker

MNIST = {"data": "mnist", "test_per_task": 200}
CIFAR = {"data": "cifar10", "samples_per_task": 60, "test_per_task": 60}
# What Avalanche's ReplayPlugin does, for all three to follow: one pass over both batches, and when it is fed online,
# replay from everything so far.
JOINT = {"passes": "joint", "loss_scale": "mean"}
EVERYTHING = {"exclude_current": False, "replay_first_task": True}
# Name, settings, whether Avalanche is fed online, and the targets against it and the plain loop.
JOBS = [
    ("MNIST, random, online", MNIST | JOINT | EVERYTHING, True, 6, None),
    ("MNIST, random, by task", MNIST, False, 6, 1.4),
    ("MNIST, MIR, online", MNIST | {"select": "mir"}, True, 4, None),
    ("CIFAR-10, random, online", CIFAR | JOINT | EVERYTHING, True, 1.2, None),
    ("CIFAR-10, MIR, online", CIFAR | {"select": "mir"}, True, 1.6, None),
    ("CIFAR-10, MIR, online, ours in bf16", CIFAR | {"select": "mir", "precision": "bf16"}, True, 2, None),
]


def run(data: str, repeats: int) -> None:
    maker = RunMaker()
    for name, settings, online, over_avalanche, over_plain in (run for run in JOBS if run[1]["data"] == data):
        contenders = {
            "replaybench": in_replaybench,
            "Avalanche": partial(in_avalanche, online=online),
            "plain loop": in_plain_loop,
        }
        run, _ = maker.make(settings | {"device": "cpu"})
        warm_up, _ = maker.make(settings | {"device": "cpu", "samples_per_task": 20, "test_per_task": 10, "tasks": 2})
        for contender in contenders.values():
            contender(warm_up)
        turns = [{who: train(run.with_seed(seed)) for who, train in contenders.items()} for seed in range(repeats)]
        works = {who: [turn[who] for turn in turns] for who in contenders}
        seconds = {who: median(work.seconds for work in each) for who, each in works.items()}
        for rival, target in (("Avalanche", over_avalanche), ("plain loop", over_plain)):
            figures = f"{seconds[rival]:.2f} s / {seconds['replaybench']:.2f} s"
            show(f"{name}: {rival} / replaybench", figures, seconds[rival] / seconds["replaybench"], at_least=target)
            _check_same_work(name, rival, works["replaybench"], works[rival])


def _check_same_work(name: str, rival: str, ours: list[Work], theirs: list[Work]) -> None:
    """Avalanche's MIR starts replaying a batch late, hence the tolerances."""
    tolerances = {"trained": {"rel_tol": 0.03}, "scored": {"rel_tol": 0.05}, "accuracy": {"abs_tol": 0.1}}
    for measure, tolerance in tolerances.items():
        found, other = (mean(getattr(work, measure) for work in works) for works in (ours, theirs))
        if not math.isclose(found, other, **tolerance):
            print(f"| {name}: {rival} DID OTHER WORK | {measure}: {other:g} against {found:g} | | | |")
