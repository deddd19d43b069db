"""`recommend` for a language model: how much to replay, and whether to choose what, at equal tokens."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any

import numpy as np

from replaybench.analysis.plan import read_plan
from replaybench.analysis.results import read_results
from replaybench.analysis.statistics import FEWEST_SEEDS
from replaybench.analysis.summary import ArmSummary, SectionSummary, summarise
from replaybench.analysis.text import change, counted
from replaybench.errors import ReplayBenchError
from replaybench.experiments.advice import Advice, usable
from replaybench.experiments.comparison import numbered_label
from replaybench.experiments.design import ArmDesign, Design
from replaybench.experiments.designer import Designer
from replaybench.experiments.findings import Watch, train_design
from replaybench.experiments.procedure import Procedure
from replaybench.running.execution import Execution
from replaybench.running.result import execute
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.run import Run

SHARES = (0.25, 0.05, 0.01, 0.0)  # Random replay at the first is the baseline, and strategies replay as much.
_SELECTS = ["loss:hard"]
_SIZES = ("samples_per_task", "test_per_task", "max_tokens")
_FEWEST_STEPS, _SHORT_TOKENS = 16, 32
_STEPS_TO_TIME = 3
_EARLY_SEEDS = 2
_SAMPLES_PER_TEST_ITEM = 6
_PLANNED_SHARE = 0.8  # Of the budget. Workers start, write checkpoints and slow one another down.

Arms = Mapping[str, dict[str, Any]]

log = logging.getLogger("replaybench")


@dataclass(frozen=True)
class _Pace:
    """In seconds: a step at random, the choice of what it replays, and whatever a run costs besides steps and tests."""

    step: float
    choice: float
    fixed: float


class _SelectionFirst(Design[Run]):
    """Shares differ by much and strategies by little, so a budget that ends early costs the shares their last seeds."""

    def runs(self, block: int | None = None) -> list[Run]:
        early = self.sections[0].seeds[:_EARLY_SEEDS]
        every = super().runs(_EARLY_SEEDS)
        return sorted(every, key=lambda run: run.spec.seed not in early and run.spec.replay_share != SHARES[0])


def recommend_share(
    designer: Designer,
    shared: dict[str, Any],
    selects: list[Any],
    procedure: Procedure,
    deadline: float,
    first_seed: int,
    execution: Execution,
    command: str,
    watch: Watch | None,
) -> Advice:
    if shared.keys() & {"replay_share", "replay_batch"}:
        raise ReplayBenchError("recommend chooses how much to replay; compare --sweep replay_share=... tries others")
    arms = _arms(designer, shared, selects or _SELECTS)

    def designed(sizes: Mapping[str, Any]) -> Design[Run]:
        settings = {**shared, **sizes, "evaluate_on": "validation"}
        own = [ArmDesign(label, designer.run_for(settings, arm)) for label, arm in arms.items()]
        name = own[0].run.dataset.name
        section = designer.section(name, FEWEST_SEEDS, own, own[0].label, settings, False, False, procedure, first_seed)
        return _SelectionFirst(f"How much to replay on {name}", "", [section])

    runs = designed({}).first_runs()
    if len(runs[0].tasks) < 2:
        raise ReplayBenchError("recommend needs an old text and a new one, as in --data old.txt,new.txt")
    sizes = _earlier_sizes(execution.out, command)
    if sizes is None:
        log.info("timing a few steps")
        sizes = _affordable_sizes(runs, shared, execution, deadline)
        is_cramped = sizes.get("samples_per_task", math.inf) < 2 * _FEWEST_STEPS * runs[0].spec.batch
        if is_cramped and "max_tokens" not in shared and runs[0].dataset.x.shape[1] > _SHORT_TOKENS:
            shorter = {"max_tokens": _SHORT_TOKENS}
            sizes = shorter | _affordable_sizes(designed(shorter).first_runs(), shared, execution, deadline)
    sizes = {name: size for name, size in sizes.items() if name not in shared}
    design = designed(sizes)
    designer.check(design.first_runs(), runs_here=execution.dask is None)
    if sizes:
        listing = ", ".join(f"{name}={size}" for name, size in sizes.items())
        design.description = f"To fit the budget, the runs had {listing}. A longer stream may need another share."
    design.budget = max(0, deadline - monotonic())
    findings = train_design(design, execution, command, watch)
    if findings.failures:
        raise ReplayBenchError("; ".join(findings.failure_lines()))
    [section] = summarise(findings.plan, findings.results)
    label, reason = verdict(section, {label: arm["replay_share"] for label, arm in arms.items()})
    more = "The budget ran out; repeat the command to carry on." * findings.out_of_time
    run = designer.run_for(shared, arms[label])
    reason = " ".join(filter(None, [reason, design.description, more]))
    return Advice(label, reason, usable(shared | arms[label], run), run, findings=findings)


def verdict(section: SectionSummary, shares: Mapping[str, float]) -> tuple[str, str]:
    """The label of the arm to use, and why. `shares` holds each arm's."""
    metric, baseline, differences = section.metric, section.baseline, section.differences
    assert baseline
    if baseline.diverged and not baseline.finished:
        raise ReplayBenchError("random replay diverged; give a lower lr")
    strategies = [arm for arm in section.arms if arm.comparison and shares[arm.label] == shares[baseline.label]]
    others = [arm for arm in section.arms if arm.comparison and shares[arm.label] != shares[baseline.label]]
    if any(arm.label not in differences and not arm.diverged for arm in others):
        return baseline.label, "It is a starting point: too few runs finished to compare the shares."
    eligible = [arm for arm in others if not arm.diverged]
    eligible += [arm for arm in strategies if arm.comparison and arm.comparison.outcome == "better"]
    above = {baseline.label: 0.0} | {arm.label: differences[arm.label].mean for arm in eligible}
    assert others[0].comparison
    within = others[0].comparison.within
    close = [label for label in above if above[label] <= min(above.values()) + within]
    seeds = counted(min((differences[arm.label].n for arm in eligible), default=len(baseline.finished)), "seed")
    rule = (
        f"It is the smallest share whose mean {metric.words} is within {within:g} of the least, on validation data "
        f"({seeds}); the rule goes by means, and the table says which differences are established."
    )
    choice = min(close, key=lambda label: (shares[label], above[label]))
    return choice, " ".join([rule, *(_on_selection(arm, section) for arm in strategies)])


def _on_selection(arm: ArmSummary, section: SectionSummary) -> str:
    assert arm.comparison
    if not (difference := arm.comparison.difference):
        return f"Selection was not measured: {arm.label} has no paired runs."
    finding = {"better": "beats", "undecided": "is not shown to beat"}.get(arm.comparison.outcome, "does not beat")
    return (
        f"Selection {finding} random: {arm.label} changes {section.metric.words} by "
        f"{change(difference, section.metric)} over {counted(difference.n, 'seed')} ({arm.comparison.short_verdict})."
    )


def _arms(designer: Designer, shared: Mapping[str, Any], selects: list[Any]) -> Arms:
    """By label: the baseline, the strategies, and the other shares."""
    first, *rest = SHARES
    own = [{"select": select, "replay_share": first} for select in ("random", *selects)]
    runs = [designer.run_for(shared, arm) for arm in own]
    # A bare "loss at 25%" would read as a figure.
    labels = ["loss:hard" if run.spec.select == "loss" else numbered_label(run, runs) for run in runs]
    arms = {f"{label} at {first:.0%}": arm for label, arm in zip(labels, own, strict=True)}
    if len(arms) < 2:
        raise ReplayBenchError("select needs a strategy other than random")
    return arms | {f"random at {share:.0%}" if share else "no replay": {"replay_share": share} for share in rest}


def _earlier_sizes(out: Path, command: str) -> dict[str, int] | None:
    """Timings vary, and a repeated command must find its runs."""
    with suppress(ReplayBenchError):  # A damaged plan is about to be replaced.
        if (plan := read_plan(out)) and plan.command == command:
            for run_id, result in read_results(out).items():
                if run_id in plan.run_ids():
                    return {name: size for name in _SIZES if type(size := result["spec"].get(name)) is int}
    return None


def _affordable_sizes(
    runs: list[Run], given: Mapping[str, Any], execution: Execution, deadline: float
) -> dict[str, int]:
    """The longest stream that leaves time for every seed, with test sets in proportion."""
    spec, tasks = runs[0].spec, runs[0].tasks
    paces = [_pace(run) for run in runs[1 : len(runs) - len(SHARES) + 1]]
    seconds = _PLANNED_SHARE * (deadline - monotonic()) * min(FEWEST_SEEDS, execution.width(runs))
    step, fixed = min(pace.step for pace in paces), min(pace.fixed for pace in paces)

    def needed(sizes: Mapping[str, int]) -> float:
        steps = [spec.epochs * min(len(task.train), sizes.get(_SIZES[0], math.inf)) / spec.batch for task in tasks]
        first, *later = [0] * spec.pretrained_tasks + steps[spec.pretrained_tasks :]
        tested = (len(tasks) + 1) * sum(min(len(task.test), sizes.get(_SIZES[1], math.inf)) for task in tasks)
        each = fixed + step * (sum(later) + tested / spec.batch / 3)  # A test is the forward third of a step.
        # The arms of a seed share their first task.
        return FEWEST_SEEDS * (step * first + len(runs) * each + sum(later) * sum(pace.choice for pace in paces))

    whole = max(len(task.train) for task in tasks), max(len(task.test) for task in tasks)
    options: list[dict[str, int]] = []
    for steps in _ladder():
        limits = zip(_SIZES, (steps * spec.batch, steps * spec.batch // _SAMPLES_PER_TEST_ITEM), whole, strict=False)
        options.append({name: limit for name, limit, most in limits if limit < most and name not in given})
        if not options[-1] or needed(options[-1]) > seconds:
            break
    return next((sizes for sizes in reversed(options) if needed(sizes) <= seconds), options[0])


def _ladder() -> Iterator[int]:
    """16, 20, 24, 28, 32, 40 and so on."""
    return (_FEWEST_STEPS * quarters // 4 << doublings for doublings in itertools.count() for quarters in (4, 5, 6, 7))


def _pace(run: Run) -> _Pace:
    """From a whole run of a few steps."""
    tasks, ends = run.tasks, [perf_counter()]
    samples = min(_STEPS_TO_TIME * run.spec.batch, max(len(task.train) for task in tasks))
    short = run.changed(samples_per_task=samples, test_per_task=1, epochs=1, eval_every=0)
    result = execute(short, Checkpoints(on_step=lambda done, total: ends.append(perf_counter()))).result
    whole, steps = perf_counter() - ends[0], np.diff(ends)
    if result["status"] == "diverged":
        raise ReplayBenchError("training diverged within a few steps; give a lower lr")
    choice = result["cost"]["select_s"] / (_STEPS_TO_TIME * (len(tasks) - max(1, run.spec.pretrained_tasks)))
    step = max(float(steps[1 - _STEPS_TO_TIME :].mean()) - choice, 1e-6)
    return _Pace(step, choice, fixed=max(0, whole - step * len(steps) - result["cost"]["select_s"]))
