"""Racing contenders against random replay on validation data, until a deadline."""

import itertools
from dataclasses import dataclass, field, replace

import numpy as np

from replaybench.analysis.results import Result
from replaybench.analysis.statistics import ALPHA, Estimate, holm, paired_difference
from replaybench.errors import ReplayBenchError
from replaybench.running.runner import Runner
from replaybench.training.run import Run

LR_FACTORS = (1.0, 0.3, 3.0)
# Seeds of their own keep the search's luck out of the race, and both out of a later `compare`.
SEARCH_SEEDS = (2000, 2001)
_FIRST_RACE_SEED = 3000
FEWEST_SEEDS, _MOST_SEEDS = 3, 30
_CLEAR_LOSS = 0.01


@dataclass
class Contender:
    label: str
    run: Run
    results: list[Result] = field(default_factory=list)
    dropped: str = ""

    def accuracies(self, n: int | None = None) -> list[float]:
        return [_accuracy(result) for result in self.results[:n]]

    def minus(self, other: "Contender") -> Estimate:
        n = min(len(self.results), len(other.results))
        return paired_difference(self.accuracies(n), other.accuracies(n))

    def mean_cost(self, name: str) -> float:
        return float(np.mean([result["cost"][name] for result in self.results]))


def race(runner: Runner, baseline: Contender, rivals: list[Contender]) -> None:
    """Fills in the contenders' runs. A round that the deadline cuts short counts for nobody."""
    everyone = [baseline, *rivals]
    if not _search_learning_rates(runner, everyone):
        return
    for seed in range(_FIRST_RACE_SEED, _FIRST_RACE_SEED + _MOST_SEEDS):
        running = [contender for contender in everyone if not contender.dropped]
        results = _round(runner, [contender.run.with_seed(seed) for contender in running]) if running[1:] else None
        if results is None:
            return
        for contender, result in zip(running, results, strict=True):
            contender.results.append(result)
        _drop_clear_losers(baseline, running[1:])


def winner(baseline: Contender, rivals: list[Contender]) -> tuple[Contender, float] | None:
    """The most accurate rival that beats the baseline, with its Holm-corrected p-value.

    Nobody stops for being ahead, so looking at the race as it goes adds no false wins. A rival that was dropped for
    trailing counts only if no finisher wins, as when its leader diverged later.
    """
    testable = [rival for rival in rivals if rival.dropped != "diverged" and len(rival.results) >= FEWEST_SEEDS]
    corrected = holm([rival.minus(baseline).p for rival in testable] + [1.0] * (len(rivals) - len(testable)))
    better = [
        (rival, p)
        for rival, p in zip(testable, corrected, strict=False)
        if p < ALPHA and rival.minus(baseline).mean > 0
    ]
    return max(better, key=lambda pair: (not pair[0].dropped, pair[0].minus(baseline).mean), default=None)


def _search_learning_rates(runner: Runner, contenders: list[Contender]) -> bool:
    """Every contender tries the same multiples of its own default, on the same seeds."""
    tries = [[_with_lr_times(contender.run, factor) for factor in LR_FACTORS] for contender in contenders]
    results = _round(runner, [run.with_seed(seed) for run in itertools.chain(*tries) for seed in SEARCH_SEEDS])
    if results is None:
        return False
    accuracies = np.reshape([_accuracy(result) for result in results], (len(contenders), len(LR_FACTORS), -1)).mean(2)
    for contender, runs, own in zip(contenders, tries, accuracies, strict=True):
        contender.run = runs[own.argmax()]
    if not accuracies[0].any():
        raise ReplayBenchError("random replay diverged at every learning rate tried; give a lower one with --set lr=")
    return True


def _drop_clear_losers(baseline: Contender, rivals: list[Contender]) -> None:
    for rival in rivals:
        if rival.results[-1]["status"] == "diverged":
            rival.dropped = "diverged"
    if len(baseline.results) < FEWEST_SEEDS:
        return
    standing = [baseline, *(rival for rival in rivals if not rival.dropped)]
    leader = max(standing, key=lambda contender: np.mean(contender.accuracies()))
    for rival in standing[1:]:
        lead = leader.minus(rival)
        if lead.mean > 0 and lead.p / 2 < _CLEAR_LOSS:
            rival.dropped = f"clearly behind {leader.label}"


def _round(runner: Runner, runs: list[Run]) -> list[Result] | None:
    ended = runner.train(runs)
    for run_id, reason in ended.failures.items():
        raise ReplayBenchError(f"the run {run_id} failed: {reason}")
    return [ended.results[run.id] for run in runs] if all(run.id in ended.results for run in runs) else None


def _with_lr_times(run: Run, factor: float) -> Run:
    """The base rate follows, as it does when a user sets the rate."""
    follows = run.spec.base_epochs and run.spec.base_lr == run.spec.lr
    rates = dict.fromkeys(["lr", "base_lr"] if follows else ["lr"], float(f"{run.spec.lr * factor:.2g}"))
    return replace(run, spec=run.spec.model_copy(update=rates))


def _accuracy(result: Result) -> float:
    """A diverged model classifies nothing."""
    return result["metrics"].get("accuracy", 0.0)
