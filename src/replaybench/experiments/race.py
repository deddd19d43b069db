"""Racing contenders against random replay on validation data, until a deadline."""

import itertools
from dataclasses import dataclass, field, replace

import numpy as np

from replaybench.analysis.results import Result
from replaybench.analysis.statistics import ALPHA, Difference, holm, paired_difference
from replaybench.errors import ReplayBenchError
from replaybench.experiments.jobs import Job
from replaybench.experiments.runner import Runner

LR_FACTORS = (1.0, 0.3, 3.0)
# Seeds of their own keep the search's luck out of the race, and both out of a later `compare`.
SEARCH_SEEDS = (2000, 2001)
_FIRST_RACE_SEED = 3000
FEWEST_SEEDS, _MOST_SEEDS = 3, 30
_CLEAR_LOSS = 0.01


@dataclass
class Contender:
    label: str
    job: Job
    runs: list[Result] = field(default_factory=list)
    dropped: str = ""

    def accuracies(self, n: int | None = None) -> list[float]:
        return [_accuracy(run) for run in self.runs[:n]]

    def minus(self, other: "Contender") -> Difference:
        n = min(len(self.runs), len(other.runs))
        return paired_difference(self.accuracies(n), other.accuracies(n))

    def mean_cost(self, name: str) -> float:
        return float(np.mean([run["cost"][name] for run in self.runs]))


def race(runner: Runner, baseline: Contender, rivals: list[Contender]) -> None:
    """Fills in the contenders' runs. A round that the deadline cuts short counts for nobody."""
    everyone = [baseline, *rivals]
    if not _search_learning_rates(runner, everyone):
        return
    for seed in range(_FIRST_RACE_SEED, _FIRST_RACE_SEED + _MOST_SEEDS):
        running = [contender for contender in everyone if not contender.dropped]
        results = _round(runner, [contender.job.with_seed(seed) for contender in running]) if running[1:] else None
        if results is None:
            return
        for contender, result in zip(running, results, strict=True):
            contender.runs.append(result)
        _drop_clear_losers(baseline, running[1:])


def winner(baseline: Contender, rivals: list[Contender]) -> tuple[Contender, float] | None:
    """The most accurate rival that beats the baseline, with its Holm-corrected p-value.

    Nobody stops for being ahead, so looking at the race as it goes adds no false wins. A rival that was dropped for
    trailing counts only if no finisher wins, as when its leader diverged later.
    """
    testable = [rival for rival in rivals if rival.dropped != "diverged" and len(rival.runs) >= FEWEST_SEEDS]
    corrected = holm([rival.minus(baseline).p for rival in testable] + [1.0] * (len(rivals) - len(testable)))
    better = [
        (rival, p)
        for rival, p in zip(testable, corrected, strict=False)
        if p < ALPHA and rival.minus(baseline).mean > 0
    ]
    return max(better, key=lambda pair: (not pair[0].dropped, pair[0].minus(baseline).mean), default=None)


def _search_learning_rates(runner: Runner, contenders: list[Contender]) -> bool:
    """Every contender tries the same multiples of its own default, on the same seeds."""
    tries = [[_with_lr_times(contender.job, factor) for factor in LR_FACTORS] for contender in contenders]
    results = _round(runner, [job.with_seed(seed) for job in itertools.chain(*tries) for seed in SEARCH_SEEDS])
    if results is None:
        return False
    accuracies = np.reshape([_accuracy(run) for run in results], (len(contenders), len(LR_FACTORS), -1)).mean(2)
    for contender, jobs, own in zip(contenders, tries, accuracies, strict=True):
        contender.job = jobs[own.argmax()]
    if not accuracies[0].any():
        raise ReplayBenchError("random replay diverged at every learning rate tried; give a lower one with --set lr=")
    return True


def _drop_clear_losers(baseline: Contender, rivals: list[Contender]) -> None:
    for rival in rivals:
        if rival.runs[-1]["status"] == "diverged":
            rival.dropped = "diverged"
    if len(baseline.runs) < FEWEST_SEEDS:
        return
    standing = [baseline, *(rival for rival in rivals if not rival.dropped)]
    leader = max(standing, key=lambda contender: np.mean(contender.accuracies()))
    for rival in standing[1:]:
        lead = leader.minus(rival)
        if lead.mean > 0 and lead.p / 2 < _CLEAR_LOSS:
            rival.dropped = f"clearly behind {leader.label}"


def _round(runner: Runner, jobs: list[Job]) -> list[Result] | None:
    tally = runner.run(jobs)
    for run_id, reason in tally.failures.items():
        raise ReplayBenchError(f"the run {run_id} failed: {reason}")
    return [tally.results[job.id] for job in jobs] if all(job.id in tally.results for job in jobs) else None


def _with_lr_times(job: Job, factor: float) -> Job:
    """The base rate follows, as it does when a user sets the rate."""
    follows = job.spec.base_epochs and job.spec.base_lr == job.spec.lr
    rates = dict.fromkeys(["lr", "base_lr"] if follows else ["lr"], float(f"{job.spec.lr * factor:.2g}"))
    return replace(job, spec=job.spec.model_copy(update=rates))


def _accuracy(run: Result) -> float:
    """A diverged model classifies nothing."""
    return run["metrics"].get("accuracy", 0.0)
