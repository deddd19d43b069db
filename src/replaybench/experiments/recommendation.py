"""Choosing what to replay on a data set: a tuned comparison with automatic seeds, on validation data."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from replaybench.analysis.statistics import FEWEST_SEEDS
from replaybench.analysis.summary import ArmSummary, SectionSummary, summarise
from replaybench.analysis.text import change, counted
from replaybench.errors import ReplayBenchError
from replaybench.experiments.comparison import listed_values, numbered_label
from replaybench.experiments.design import ArmDesign, Design
from replaybench.experiments.designer import Designer
from replaybench.experiments.findings import Findings, Watch, train_design
from replaybench.experiments.procedure import AUTO, Procedure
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

log = logging.getLogger("replaybench")


@dataclass(frozen=True)
class Advice:
    """`settings` make `run`. `findings` is None if nothing was run."""

    choice: str
    reason: str
    settings: dict[str, Any]
    run: Run
    averages: bool = False  # Whether the choice holds for averaged weights only.
    findings: Findings | None = None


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
    contenders = _contenders(designer, shared, selects or shortlist(plain), with_recipe=not selects)
    procedure = procedure.over(Procedure(metric="steady_accuracy"))
    design, note = _race(designer, shared, contenders, procedure), ""
    designer.check(design.first_runs(), runs_here=execution.dask is None)
    if shorter := _affordable_samples(design.first_runs(), execution, budget - (time.monotonic() - start)):
        note = f" To fit the budget, the race used at most {shorter:,} training samples per task."
        design = _race(designer, shared | {"samples_per_task": shorter}, contenders, procedure)
    design.description, design.budget = note.strip(), max(0, budget - (time.monotonic() - start))
    log.info("racing %s against random", ", ".join(list(contenders)[1:]))
    findings = train_design(design, execution, command, watch)
    if findings.failures:
        raise ReplayBenchError("; ".join(findings.failure_lines()))
    [section] = summarise(findings.plan, findings.results)
    assert section.baseline and section.baseline.search
    if section.baseline.search.is_complete and not section.baseline.search.chosen:
        raise ReplayBenchError("random replay diverged at every learning rate tried; give a lower one as lr")
    best, reason = _verdict(section, findings.out_of_time)
    if best is None:
        return _unmeasured(designer, shared, plain, reason + note, findings)
    assert best.search and best.search.chosen
    # Made afresh, since a preset's settings depend on the length of the stream.
    chosen = shared | contenders[best.label] | best.search.chosen.settings
    run = designer.run_for(chosen)
    averages = section.metric.name == "steady_accuracy" and not run.spec.average
    return Advice(best.label, reason + note, chosen, run, averages, findings)


def shortlist(run: Run) -> list[str]:
    """The strategies that section 4.6 of Yang et al. makes worth trying."""
    if max(len(task.classes) for task in run.tasks) > _FEW_CLASSES:
        return ["entropy:hard", "confidence:hard", "margin:hard"]
    return ["entropy:hard", "bald:hard"]


def _contenders(
    designer: Designer, shared: Mapping[str, Any], selects: list[Any], with_recipe: bool
) -> dict[str, dict[str, Any]]:
    """By label. Random replay and the likeliest winner come first, in case the budget ends early."""
    runs = [designer.run_for(shared, {"select": select}) for select in ("random", *selects)]
    own = {
        numbered_label(run, runs): {"select": select} for run, select in zip(runs, ("random", *selects), strict=True)
    }
    if not with_recipe and len(own) < 2:
        raise ReplayBenchError("select needs a strategy other than random")
    return {"random": own["random"], _BEST: {"preset": "best"}} | own if with_recipe else own


def _race(
    designer: Designer, shared: Mapping[str, Any], contenders: Mapping[str, dict[str, Any]], procedure: Procedure
) -> Design[Run]:
    settings, arms = {**shared, "evaluate_on": "validation"}, []
    for label, own in contenders.items():
        run = designer.run_for(settings, own)
        rates = [float(f"{run.spec.lr * factor:.2g}") for factor in _LR_FACTORS]
        arms.append(designer.tuned(ArmDesign(label, run), {"lr": rates}))
    name = arms[0].run.dataset.name
    omega = procedure.metric == "omega"
    section = designer.section(name, AUTO, arms, "random", settings, False, omega, procedure, _FIRST_SEED)
    section.seeds_to_tune = _SEEDS_TO_TUNE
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


def _rivals(section: SectionSummary) -> list[ArmSummary]:
    return [arm for arm in section.arms if arm.comparison]


def _unmeasured(
    designer: Designer, shared: dict[str, Any], plain: Run, why: str, findings: Findings | None = None
) -> Advice:
    """What docs/results.md supports, for want of a measurement on the user's data."""
    if plain.dataset.kind == "puzzles":
        reason = "On our generated puzzles, no policy is shown to beat it."
        return Advice("random", f"{why} {reason}", shared | {"select": "random"}, plain, findings=findings)
    settings = shared | {"preset": "best"}
    reason = "It is a starting point, from our results on MNIST and CIFAR-10, where it is far ahead of random replay."
    return Advice(_BEST, f"{reason} {why}", settings, designer.run_for(settings), findings=findings)


def _affordable_samples(runs: list[Run], execution: Execution, seconds: float) -> int | None:
    """A shorter stream, if the whole one would leave too few seeds to decide anything."""
    rounds = len(_LR_FACTORS) * _SEEDS_TO_TUNE + _SEEDS_TO_AFFORD
    needed = rounds * sum(map(estimated_seconds, runs)) / min(len(runs), execution.width(runs))
    # In halves, so that a repeated command is likely to find the same runs.
    shorter = longest = max(len(task.train) for task in runs[0].tasks)
    while needed > seconds and shorter // 2 >= _FEWEST_BATCHES * runs[0].spec.batch:
        shorter, needed = shorter // 2, needed / 2
    return shorter if shorter < longest else None
