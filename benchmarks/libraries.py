"""Training time beside Avalanche and a plain PyTorch loop."""

import math
from statistics import mean, median

from benchmarks.contenders import Work, in_avalanche, in_plain_loop, in_replaybench
from benchmarks.timing import show
from replaybench.experiments.jobs import JobMaker

MNIST = {"data": "mnist", "test_per_task": 200}
CIFAR = {"data": "cifar10", "samples_per_task": 100, "test_per_task": 10}
# Name, settings, and the targets against Avalanche and the plain loop.
JOBS = [
    ("MNIST, random", MNIST, 6, 1.4),
    ("MNIST, MIR", MNIST | {"select": "mir"}, 4, None),
    # ReplayPlugin makes one pass over both batches. With batch norm that is another algorithm, so all three do it.
    ("CIFAR-10, random", CIFAR | {"passes": "joint", "loss_scale": "mean"}, 1.2, None),
    ("CIFAR-10, MIR", CIFAR | {"select": "mir"}, 1.6, None),
]
CONTENDERS = {"replaybench": in_replaybench, "Avalanche": in_avalanche, "plain loop": in_plain_loop}


def run(repeats: int) -> None:
    maker = JobMaker()
    for name, settings, over_avalanche, over_plain in JOBS:
        job, _ = maker.make(settings | {"device": "cpu"})
        warm_up, _ = maker.make(settings | {"device": "cpu", "samples_per_task": 20, "tasks": 2})
        for contender in CONTENDERS.values():
            contender(warm_up)
        turns = [{who: train(job.with_seed(seed)) for who, train in CONTENDERS.items()} for seed in range(repeats)]
        works = {who: [turn[who] for turn in turns] for who in CONTENDERS}
        seconds = {who: median(work.seconds for work in own) for who, own in works.items()}
        for rival, target in (("Avalanche", over_avalanche), ("plain loop", over_plain)):
            _check_same_work(name, rival, works["replaybench"], works[rival])
            figures = f"{seconds[rival]:.2f} s / {seconds['replaybench']:.2f} s"
            show(f"{name}: {rival} / replaybench", figures, seconds[rival] / seconds["replaybench"], at_least=target)


def _check_same_work(name: str, rival: str, ours: list[Work], theirs: list[Work]) -> None:
    for measure, tolerance in (
        ("trained", {"rel_tol": 0.02}),
        ("scored", {"rel_tol": 0.03}),
        ("accuracy", {"abs_tol": 0.1}),
    ):
        own, other = (mean(getattr(work, measure) for work in works) for works in (ours, theirs))
        if not math.isclose(own, other, **tolerance):
            raise SystemExit(f"{name}: {rival} did not do the same work ({measure}: {other:g} against {own:g})")
