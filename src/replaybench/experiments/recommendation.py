"""Choosing what to replay on a data set: a tuned comparison with automatic seeds, on validation data."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from replaybench.analysis.arms import difference, shared_seeds
from replaybench.analysis.statistics import ALPHA
from replaybench.analysis.summary import ArmSummary, SectionSummary
from replaybench.analysis.text import change, size
from replaybench.errors import ReplayBenchError
from replaybench.experiments.advice import Advice, usable
from replaybench.experiments.comparison import listed_values, numbered_label
from replaybench.experiments.design import ArmDesign, Design
from replaybench.experiments.designer import Designer
from replaybench.experiments.findings import Watch
from replaybench.experiments.procedure import AUTO, Procedure
from replaybench.experiments.race import run_race
from replaybench.experiments.replay_shares import recommend_share
from replaybench.running.execution import Execution
from replaybench.settings.checks import why_nothing_is_replayed
from replaybench.settings.presets import averaging_rate
from replaybench.training.run import Run

DEFAULT_BUDGET = "10m"
_LR_FACTORS = (1.0, 0.3, 3.0)
_SEEDS_TO_TUNE = 2
# Apart from tuning's seeds, and from those of a later `compare`.
_FIRST_SEED = 3000
# Yang et al. found BALD best with 2 and 5 classes in a task, and poor with 121. The line between is ours.
_FEW_CLASSES = 10
_BEST = "preset best"
_AVERAGED = "random, averaged weights"
_WITHOUT_REPLAY = ("slda", "ncm")
_WIDEST_FOR_LDA = 4096  # Its matrix grows with the square of the features, and solving it with the cube.

log = logging.getLogger("replaybench")


def recommend(
    settings: Mapping[str, Any], procedure: Procedure, execution: Execution, command: str, watch: Watch | None = None
) -> Advice:
    start, designer, budget = time.monotonic(), Designer(), procedure.budget or 0
    shared = {name: value for name, value in settings.items() if value is not None}
    selects = listed_values(shared.pop("select", None), "select")
    for name in ("method", "preset", "control", "seed", "evaluate_on"):
        if name in shared:
            raise ReplayBenchError(f"recommend chooses {name} itself")
    plain = designer.run_for(shared)
    if plain.dataset.target == "next-token" and len(plain.tasks) < 2:
        raise ReplayBenchError("recommend needs an old text and a new one, as in --data old.txt,new.txt")
    if reason := why_nothing_is_replayed(plain.spec, plain.parts):
        raise ReplayBenchError(reason)
    if not budget:
        if selects or procedure.metric or procedure.within is not None:
            raise ReplayBenchError("select, metric and within have no effect with a budget of 0")
        designer.check([plain])
        return _unmeasured(designer, shared, plain)
    deadline = start + budget
    if plain.dataset.target == "next-token":
        return recommend_share(designer, shared, selects, procedure, deadline, _FIRST_SEED, execution, command, watch)
    contenders = _contenders(designer, shared, selects or shortlist(plain), {} if selects else _recipes(plain))
    steady = "steady_accuracy" if plain.dataset.target == "class" else "steady_loss"
    design = _design(designer, shared, contenders, procedure.over(Procedure(metric=steady)))
    designer.check(design.first_runs(), runs_here=execution.dask is None)
    race = run_race(design, deadline, execution, command, watch)
    baseline = race.section.baseline
    assert baseline and baseline.search
    if baseline.search.is_complete and not baseline.search.chosen:
        raise ReplayBenchError("random replay diverged at every learning rate tried; give a lower one as lr")
    best, reason = _verdict(race.section, race.is_decided)
    chosen = (
        shared | contenders[best.label] | (best.search.chosen.settings if best.search and best.search.chosen else {})
    )
    run = designer.run_for(chosen)
    reason = f"{reason} {race.what_is_lacking}".strip()
    return Advice(best.label, reason, usable(chosen, run), run, race.is_decided, race.findings)


def shortlist(run: Run) -> list[str]:
    """The strategies that section 4.6 of Yang et al. makes worth trying. Most need classes."""
    if run.dataset.target != "class":
        return ["loss:hard", "mir"]
    if max(len(task.classes) for task in run.tasks) > _FEW_CLASSES or _is_fine_tuned(run):
        return ["entropy:hard", "confidence:hard", "margin:hard"]
    return ["entropy:hard", "bald:hard"]


def _is_fine_tuned(run: Run) -> bool:
    return run.spec.model.startswith("hf:")


def _recipes(run: Run) -> dict[str, dict[str, Any]]:
    """The best preset was found for small classifiers that are trained from scratch. Its averaging suits any model."""
    if run.dataset.target != "class" or _is_fine_tuned(run):
        updates = sum(len(task.train) for task in run.tasks) / run.spec.batch * run.spec.updates * run.spec.epochs
        return {} if run.spec.average else {_AVERAGED: {"average": float(f"{averaging_rate(updates):.2g}")}}
    without_replay = list(_WITHOUT_REPLAY) if run.dataset.kind == "features" else []
    if without_replay and run.dataset.x.shape[1] > _WIDEST_FOR_LDA:
        without_replay.remove("slda")
    return {**{method: {"method": method} for method in without_replay}, _BEST: {"preset": "best"}}


def _contenders(
    designer: Designer, shared: Mapping[str, Any], selects: list[Any], recipes: Mapping[str, dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Each contender's settings, by label."""
    runs = [designer.run_for(shared, {"select": select}) for select in ("random", *selects)]
    own = {
        numbered_label(run, runs): {"select": select} for run, select in zip(runs, ("random", *selects), strict=True)
    }
    if len(own) < 2:
        raise ReplayBenchError("select needs a strategy other than random")
    return (
        {"random": own["random"]}
        | {label: arm for label, arm in recipes.items() if _works(designer, shared, arm)}
        | own
    )


def _works(designer: Designer, shared: Mapping[str, Any], arm: dict[str, Any]) -> bool:
    try:
        designer.maker.make({**shared, **arm})
    except ReplayBenchError as reason:
        log.info("%s is left out: %s", *arm.values(), reason)
        return False
    return True


def _design(
    designer: Designer, shared: Mapping[str, Any], contenders: Mapping[str, dict[str, Any]], procedure: Procedure
) -> Design[Run]:
    settings, arms = {**shared, "evaluate_on": "validation"}, []
    for label, own in contenders.items():
        run = designer.run_for(settings, own, label)
        rates = [float(f"{run.spec.lr * factor:.2g}") for factor in _LR_FACTORS]
        arms.append(
            ArmDesign(label, run) if "lr" in run.unused else designer.tuned(ArmDesign(label, run), {"lr": rates})
        )
    name = arms[0].run.dataset.name
    omega = procedure.metric == "omega"
    section = designer.section(name, AUTO, arms, "random", settings, False, omega, procedure, _FIRST_SEED)
    section.seeds_to_tune = _SEEDS_TO_TUNE
    if section.reference:
        section.reference.bound = True
    return Design(f"What to replay on {name}", "", [section])


def _verdict(section: SectionSummary, is_decided: bool) -> tuple[ArmSummary, str]:
    """The arm to use, and why."""
    metric, baseline = section.metric, section.baseline
    assert baseline
    gains = {label: own.times(metric.sign) for label, own in section.differences.items()}
    better = [arm for arm in section.arms if arm.comparison and arm.comparison.outcome == "better"]
    if is_decided and (found := _without_replay(section)):
        return found
    if not better:
        return baseline, f"Nothing is shown to beat it in {metric.words} on validation data." * is_decided
    best = max(better, key=lambda arm: gains[arm.label].mean)
    times = [best.estimates[cost].mean / baseline.estimates[cost].mean for cost in ("train_s", "flops")]
    return best, (
        f"It beat random by {change(gains[best.label], metric).removeprefix('+')} {metric.unit} on validation data "
        f"({gains[best.label].n} seeds), for {times[0]:.1f} times its time and {times[1]:.1f} times its FLOPs."
        + " It leads the others that beat random, but was not tested against them."
        * (len(better) > 1)
    )


def _without_replay(section: SectionSummary) -> tuple[ArmSummary, str] | None:
    """The best arm that replays nothing, if it is shown to be no worse than every arm that does, within the margin."""
    metric, arms = section.metric, [arm for arm in section.arms if arm.finished and not arm.bound]
    free = [arm for arm in arms if arm.label in _WITHOUT_REPLAY and not arm.diverged]
    replaying = [arm for arm in section.arms if arm.label not in _WITHOUT_REPLAY and not arm.bound]
    if not free or not all(arm.finished for arm in replaying):
        return None
    best = max(free, key=lambda arm: metric.sign * arm.estimates[metric.name].mean)
    assert best.comparison
    within, leads = best.comparison.within, []
    for rival in replaying:
        found = difference(best, rival, metric.name, shared_seeds(best, rival), sequential=True)
        # Every rival must be ruled out, so only the choice among the arms without replay needs a correction.
        if not found or metric.sign * found.mean - found.margin_at(ALPHA / len(free)) <= -within / metric.scale:
            return None
        leads.append((found.times(metric.sign), rival))
    lead, closest = min(leads, key=lambda pair: pair[0].mean)
    stored = [size(arm.estimates["stored_bytes"].mean) for arm in (best, closest) if "stored_bytes" in arm.estimates]
    return best, (
        f"You do not need replay: on validation data, no contender with replay beats it by {within:g} or more. "
        f"Against the best of them, {closest.label}, it gains {change(lead, metric)} {metric.unit} ({lead.n} seeds)"
        + (f", and stores {stored[0]} against {stored[1]}." if len(stored) == 2 else ".")
    )


def _unmeasured(designer: Designer, shared: dict[str, Any], plain: Run) -> Advice:
    """What docs/results.md supports, for want of a measurement on the user's data."""
    choice, settings, reason = "random", {"select": "random"}, ""
    if plain.dataset.kind == "puzzles":
        reason = "On our generated puzzles, no policy is shown to beat it."
    elif plain.dataset.target == "next-token":
        choice = f"random at {plain.spec.replay_share:.0%}"
    elif plain.spec.encoder and "slda" in _recipes(plain):
        choice, settings = "slda", {"method": "slda"}
        reason = "It replays nothing, and on an encoder's features it often beats replay."
    elif _BEST in _recipes(plain):
        choice, settings = _BEST, {"preset": "best"}
        reason = "On MNIST and CIFAR-10 it is far ahead of random replay."
    run = designer.run_for(shared | settings)
    reason = f"{reason} Nothing was measured on your data; give a budget to test this.".strip()
    return Advice(choice, reason, usable(shared | settings, run), run)
