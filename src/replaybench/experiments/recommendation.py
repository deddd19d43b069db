"""Choosing what to replay on a data set: a tuned comparison with automatic seeds, on validation data."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from replaybench.analysis.arms import difference, shared_seeds
from replaybench.analysis.statistics import ALPHA, FEWEST_SEEDS
from replaybench.analysis.summary import ArmSummary, SectionSummary, summarise
from replaybench.analysis.text import change, counted, listed, size
from replaybench.errors import ReplayBenchError
from replaybench.experiments.advice import Advice, usable
from replaybench.experiments.comparison import listed_values, numbered_label
from replaybench.experiments.design import ArmDesign, Design
from replaybench.experiments.designer import Designer
from replaybench.experiments.findings import Findings, Watch, train_design
from replaybench.experiments.procedure import AUTO, Procedure
from replaybench.experiments.replay_shares import recommend_share
from replaybench.running.estimate import estimated_seconds
from replaybench.running.execution import Execution
from replaybench.training.run import Run

DEFAULT_BUDGET = "10m"
_LR_FACTORS = (1.0, 0.3, 3.0)
_SEEDS_TO_TUNE = 2
# Apart from tuning's seeds, and from those of a later `compare`.
_FIRST_SEED = 3000
_SEEDS_TO_AFFORD = FEWEST_SEEDS + 2
_FEWEST_BATCHES = 5
# Yang et al. found BALD best with 2 and 5 classes in a task, and poor with 121. The line between is ours.
_FEW_CLASSES = 10
_BEST = "preset best"
_WITHOUT_REPLAY = ("slda", "ncm")
_WIDEST_FOR_LDA = 4096  # Its matrix grows with the square of the features, and solving it with the cube.

log = logging.getLogger("replaybench")


@dataclass
class _Savings:
    left_out: list[str] = field(default_factory=list)
    seeds_to_tune: int = _SEEDS_TO_TUNE
    samples: int | None = None

    @property
    def words(self) -> str:
        cuts = [f"left out {listed(self.left_out)}"] if self.left_out else []
        cuts += ["tuned on one seed"] * (self.seeds_to_tune < _SEEDS_TO_TUNE)
        cuts += [f"used at most {self.samples:,} training samples per task"] if self.samples else []
        return f"To fit the budget, the race {'; it '.join(cuts)}." if cuts else ""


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
    if not budget:
        if selects or procedure.metric or procedure.within is not None:
            raise ReplayBenchError("select, metric and within have no effect with a budget of 0")
        designer.check([plain])
        return _unmeasured(designer, shared, plain, "Nothing was measured on your data; give a budget to test this.")
    deadline = start + budget
    if plain.dataset.target == "next-token":
        return recommend_share(designer, shared, selects, procedure, deadline, _FIRST_SEED, execution, command, watch)
    contenders = _contenders(designer, shared, selects or shortlist(plain), {} if selects else _recipes(plain))
    procedure = procedure.over(
        Procedure(metric="steady_accuracy" if plain.dataset.target == "class" else "steady_loss")
    )
    race = partial(_race, designer, shared, contenders, procedure)
    # Omega's offline arm is the one that a shared `epochs` is meant for.
    design = designer.designed(race) if procedure.metric == "omega" else race()
    designer.check(design.first_runs(), runs_here=execution.dask is None)
    savings = _savings(design, shortlist(plain) if "ncm" in contenders else [], execution, deadline)
    contenders = {label: own for label, own in contenders.items() if label not in savings.left_out}
    design = _race(
        designer, shared | ({"samples_per_task": savings.samples} if savings.samples else {}), contenders, procedure
    )
    design.sections[0].seeds_to_tune = savings.seeds_to_tune
    design.description, design.budget = savings.words, max(0, deadline - time.monotonic())
    log.info("racing %s against random", ", ".join(list(contenders)[1:]))
    findings = train_design(design, execution, command, watch)
    if findings.failures:
        raise ReplayBenchError("; ".join(findings.failure_lines()))
    [section] = summarise(findings.plan, findings.results)
    assert section.baseline and section.baseline.search
    if section.baseline.search.is_complete and not section.baseline.search.chosen:
        raise ReplayBenchError("random replay diverged at every learning rate tried; give a lower one as lr")
    best, reason = _verdict(section, findings.out_of_time)
    reason = f"{reason} {savings.words}".strip() if findings.results else reason
    if best is None:
        return _unmeasured(designer, shared, plain, reason, findings)
    tuned = best.search.chosen.settings if best.search and best.search.chosen else {}
    # Made afresh, since a preset's settings depend on the length of the stream.
    chosen = shared | contenders[best.label] | tuned
    run = designer.run_for(chosen)
    chosen |= {"epochs": run.spec.epochs} if "epochs" in chosen else {}
    averages = section.metric.name.startswith("steady") and not run.spec.average and "lr" not in run.unused
    return Advice(best.label, reason, usable(chosen, run), run, averages, findings)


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
    """The best preset was found for small classifiers that are trained from scratch."""
    if run.dataset.target != "class" or _is_fine_tuned(run):
        return {}
    without_replay = list(_WITHOUT_REPLAY) if run.dataset.kind == "features" else []
    if without_replay and run.dataset.x.shape[1] > _WIDEST_FOR_LDA:
        without_replay.remove("slda")
    return {**{method: {"method": method} for method in without_replay}, _BEST: {"preset": "best"}}


def _contenders(
    designer: Designer, shared: Mapping[str, Any], selects: list[Any], recipes: Mapping[str, dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    """By label. Random replay and the likeliest winner come first, in case the budget ends early."""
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


def _race(
    designer: Designer, shared: Mapping[str, Any], contenders: Mapping[str, dict[str, Any]], procedure: Procedure
) -> Design[Run]:
    settings, arms = {**shared, "evaluate_on": "validation"}, []
    for label, own in contenders.items():
        run = designer.run_for(settings, own)
        rates = [float(f"{run.spec.lr * factor:.2g}") for factor in _LR_FACTORS]
        arms.append(
            ArmDesign(label, run) if "lr" in run.unused else designer.tuned(ArmDesign(label, run), {"lr": rates})
        )
    name = arms[0].run.dataset.name
    omega = procedure.metric == "omega"
    section = designer.section(name, AUTO, arms, "random", settings, False, omega, procedure, _FIRST_SEED)
    if section.reference:
        section.reference.bound = True
    return Design(f"What to replay on {name}", "", [section])


def _verdict(section: SectionSummary, out_of_time: bool) -> tuple[ArmSummary | None, str]:
    """The arm to use, if the runs name one, and why."""
    metric, baseline = section.metric, section.baseline
    assert baseline
    gains = {label: own.times(metric.sign) for label, own in section.differences.items()}
    better = [arm for arm in section.arms if arm.comparison and arm.comparison.outcome == "better"]
    more = " The budget ran out; repeat the command to carry on." * out_of_time
    if found := _without_replay(section):
        return found[0], found[1] + more
    if better:
        best = max(better, key=lambda arm: gains[arm.label].mean)
        times = [best.estimates[cost].mean / baseline.estimates[cost].mean for cost in ("train_s", "flops")]
        return best, (
            f"It beat random by {change(gains[best.label], metric).removeprefix('+')} {metric.unit} on validation data "
            f"({gains[best.label].n} seeds), for {times[0]:.1f} times its time and {times[1]:.1f} times its FLOPs."
            + " It leads the others that beat random, but was not tested against them." * (len(better) > 1)
            + more
        )
    if (
        out_of_time
        and min((gains[arm.label].n if arm.label in gains else 0) for arm in _rivals(section)) < FEWEST_SEEDS
    ):
        done = sum(trial.done for arm in section.arms if arm.search for trial in arm.search.trials)
        done += sum(len(arm.runs) for arm in section.arms)
        return (
            None,
            f"The budget ran out after {counted(done, 'run')}, too few to decide; repeat the command to carry on.",
        )
    return baseline, f"Nothing is shown to beat it in {metric.words} on validation data.{more}"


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


def _rivals(section: SectionSummary) -> list[ArmSummary]:
    return [arm for arm in section.arms if arm.comparison]


def _unmeasured(
    designer: Designer, shared: dict[str, Any], plain: Run, why: str, findings: Findings | None = None
) -> Advice:
    """What docs/results.md supports, for want of a measurement on the user's data."""
    if plain.dataset.kind == "puzzles":
        reason = "On our generated puzzles, no policy is shown to beat it."
        return Advice("random", f"{why} {reason}", shared | {"select": "random"}, plain, findings=findings)
    if plain.spec.encoder and "slda" in _recipes(plain):
        run = designer.run_for(settings := shared | {"method": "slda"})
        reason = "It is a starting point: it replays nothing, and on an encoder's features it often beats replay."
        return Advice("slda", f"{reason} {why}", usable(settings, run), run, findings=findings)
    if _BEST not in _recipes(plain):
        choice = f"random at {plain.spec.replay_share:.0%}" if plain.dataset.target == "next-token" else "random"
        return Advice(choice, f"It is a starting point. {why}", shared | {"select": "random"}, plain, findings=findings)
    settings = shared | {"preset": "best"}
    reason = "It is a starting point, from our results on MNIST and CIFAR-10, where it is far ahead of random replay."
    return Advice(_BEST, f"{reason} {why}", settings, designer.run_for(settings), findings=findings)


def _savings(design: Design[Run], spare: list[str], execution: Execution, deadline: float) -> _Savings:
    """What must go, if the whole race would leave too few seeds to decide anything. `spare` arms go first."""
    arms, savings = design.sections[0].arms, _Savings()
    seconds = {arm.label: estimated_seconds(arm.run) for arm in arms}
    available = (deadline - time.monotonic()) * min(len(arms), execution.width(design.first_runs()))

    def needed() -> float:
        kept = (arm for arm in arms if arm.label not in savings.left_out)
        return sum((len(arm.trials) * savings.seeds_to_tune + _SEEDS_TO_AFFORD) * seconds[arm.label] for arm in kept)

    # Where replay may not be needed at all, a short stream would answer another question.
    if spare and needed() > available:
        savings.left_out = spare
    if spare and needed() > available:
        savings.seeds_to_tune = 1
    # In halves, so that a repeated command is likely to find the same runs.
    samples, cost = max(len(task.train) for task in arms[0].run.tasks), needed()
    while cost > available and samples // 2 >= _FEWEST_BATCHES * arms[0].run.spec.batch:
        savings.samples = samples = samples // 2
        cost /= 2
    return savings
