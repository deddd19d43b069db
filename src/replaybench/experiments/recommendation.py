"""Choosing a strategy for a data set: the paper's rule of thumb, then a race."""

import logging
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from replaybench.errors import ReplayBenchError
from replaybench.experiments import race
from replaybench.experiments.designer import Designer
from replaybench.experiments.race import Contender
from replaybench.running.estimate import estimated_seconds
from replaybench.running.execution import Execution
from replaybench.running.runner import Runner
from replaybench.settings.traits import is_small_and_grey
from replaybench.training.run import Run

# The paper found BALD best with 2 and 5 classes in a task, and poor with 121. The line between is ours.
_FEW_CLASSES = 10
_SEEDS_TO_AFFORD = 6
_FEWEST_BATCHES = 5

log = logging.getLogger("replaybench")


@dataclass(frozen=True)
class Rule:
    """What section 4.6 of Yang et al. advises, and the strategies worth trying by it."""

    choice: str
    reason: str
    shortlist: tuple[str, ...]


@dataclass
class Advice:
    settings: dict[str, Any]  # As the user gave them.
    profile: str
    rule: Rule
    run: Run  # The recommended one.
    baseline: Contender | None = None  # None if there was no race.
    rivals: list[Contender] = field(default_factory=list)
    winner: tuple[Contender, float] | None = None
    notes: list[str] = field(default_factory=list)


def seconds_in(budget: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(s|m|min|h)?", budget.strip().lower())
    if not match or (not match[2] and float(match[1])):
        raise ReplayBenchError(f"--budget should be a time with its unit, such as 90s, 10m or 2h, or 0; not {budget!r}")
    return float(match[1]) * {"h": 3600, "m": 60, "min": 60}.get(match[2], 1)


def recommend(settings: Mapping[str, Any], budget: float, execution: Execution) -> Advice:
    deadline, designer = time.monotonic() + budget, Designer()
    for name in ("select", "method", "preset", "control", "seed", "evaluate_on"):
        if name in settings:
            raise ReplayBenchError(f"recommend chooses {name} itself")
    plain = designer.run_for(settings)
    rule = paper_rule(plain)
    advice = Advice(dict(settings), profile_of(plain), rule, designer.run_for(settings, {"select": rule.choice}))
    if not budget:
        designer.check([advice.run])
        return advice
    contenders = _contenders(designer, {**settings, "evaluate_on": "validation"}, rule)
    designer.check([contender.run for contender in contenders], runs_here=execution.dask is None)
    if shorter := _affordable_samples(contenders, execution, deadline - time.monotonic()):
        advice.notes.append(f"To fit the budget, the race used at most {shorter:,} training samples per task.")
        contenders = _contenders(designer, {**settings, "evaluate_on": "validation", "samples_per_task": shorter}, rule)
    advice.baseline, *advice.rivals = contenders
    log.info("racing %s against random", ", ".join(rival.label for rival in advice.rivals))
    with Runner(execution, deadline) as runner:
        race.race(runner, advice.baseline, advice.rivals)
    if len(advice.baseline.results) >= race.FEWEST_SEEDS:
        advice.winner = race.winner(advice.baseline, advice.rivals)
        best = advice.winner[0] if advice.winner else advice.baseline
        # Made afresh, since a preset's settings depend on the length of the stream.
        advice.run = designer.run_for({**settings, "lr": best.run.spec.lr}, _own_settings(best.label))
    return advice


def profile_of(run: Run) -> str:
    dataset, tasks = run.dataset, run.tasks
    scenario = "domain" if run.spec.scenario == "factors" else run.spec.scenario
    classes = "" if dataset.kind == "puzzles" else f" of up to {max(len(task.classes) for task in tasks)} classes"
    return (
        f"{dataset.name}: {scenario}-incremental, {len(tasks)} tasks{classes}, "
        f"{sum(len(task.train) for task in tasks):,} training samples shaped {dataset.x.shape[1:]}"
    )


def paper_rule(run: Run) -> Rule:
    dataset = run.dataset
    if max(len(task.classes) for task in run.tasks) > _FEW_CLASSES:
        reason = "with many classes in a task, the simple scores work best, and hard samples beat easy ones"
        return Rule("entropy:hard", reason, ("entropy:hard", "confidence:hard", "margin:hard"))
    if dataset.kind == "features" or is_small_and_grey(dataset):
        return Rule("random", "on simple data, no strategy made a difference", ("entropy:hard", "bald:hard"))
    reason = "on complex data with few classes in a task, BALD forgot least, and hard samples beat easy ones"
    return Rule("bald:hard", reason, ("bald:hard", "entropy:hard"))


def _contenders(designer: Designer, settings: Mapping[str, Any], rule: Rule) -> list[Contender]:
    labels = ["random", *rule.shortlist, "preset best"]
    return [Contender(label, designer.run_for(settings, _own_settings(label))) for label in labels]


def _own_settings(label: str) -> dict[str, str]:
    return {"preset": "best"} if label == "preset best" else {"select": label}


def _affordable_samples(contenders: list[Contender], execution: Execution, seconds: float) -> int | None:
    """A shorter stream, if the whole one would leave too few seeds to decide anything."""
    runs = [contender.run for contender in contenders]
    rounds = len(race.LR_FACTORS) * len(race.SEARCH_SEEDS) + _SEEDS_TO_AFFORD
    needed = rounds * sum(map(estimated_seconds, runs)) / min(len(runs), execution.width(runs))
    if needed <= seconds:
        return None
    longest = max(len(task.train) for task in runs[0].tasks)
    # In halves, so that a repeated command is likely to find the same runs.
    shorter = longest
    while needed > seconds and shorter // 2 >= _FEWEST_BATCHES * runs[0].spec.batch:
        shorter, needed = shorter // 2, needed / 2
    return shorter if shorter < longest else None
