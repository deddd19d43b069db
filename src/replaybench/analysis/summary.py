"""From a plan and its results to estimates, tuned settings, paired comparisons and verdicts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from replaybench.analysis.arms import ArmRuns, difference, runs_of, shared_seeds
from replaybench.analysis.measures import METRICS, Metric
from replaybench.analysis.plan import Arm, Plan, Section, Sweep, Tuning
from replaybench.analysis.results import Result
from replaybench.analysis.statistics import Estimate
from replaybench.analysis.verdicts import OPEN, Verdict, decide

NO_GAIN = "no established gain"


@dataclass(frozen=True, kw_only=True)
class Comparison(Verdict):
    """An arm minus the baseline, on the seeds that both finished. `wins` counts those in which the arm was ahead."""

    difference: Estimate | None
    wins: int
    within: float

    @property
    def is_open(self) -> bool:
        return self.seeds_needed is not None or self.reason in OPEN

    @property
    def short_verdict(self) -> str:
        return f"equal within {self.within:g}" if self.outcome == "equal" else self.outcome

    @property
    def verdict(self) -> str:
        return f"{self.outcome}: {self.reason}" if self.reason else self.short_verdict


@dataclass(frozen=True)
class Tried:
    """One trial of tuning. `mean` is over the `done` runs, and is None if there are none or one diverged."""

    settings: dict[str, Any]
    mean: float | None
    done: int
    planned: int


@dataclass(frozen=True)
class Search:
    """What an arm's trials on validation data found."""

    metric: Metric
    trials: list[Tried]

    @property
    def is_complete(self) -> bool:
        return all(trial.done == trial.planned for trial in self.trials)

    @property
    def chosen(self) -> Tried | None:
        """The best trial, or the first of equals. Nothing is chosen until every trial has had all its seeds."""
        sign = self.metric.sign
        ranked = [(-sign * trial.mean, at) for at, trial in enumerate(self.trials) if trial.mean is not None]
        return self.trials[min(ranked)[1]] if ranked and self.is_complete else None

    @property
    def at_edge(self) -> dict[str, Any]:
        """The chosen settings that lie at an end of their grid. Zero does not count, since no grid can go below it."""
        edges = {}
        for name, value in (self.chosen.settings if self.chosen else {}).items():
            values = [trial.settings[name] for trial in self.trials]
            if all(type(each) in (int, float) for each in values) and value and value in (min(values), max(values)):
                edges[name] = value
        return edges


@dataclass(frozen=True)
class ArmSummary(ArmRuns):
    paper: dict[str, float] = field(default_factory=dict)
    bound: bool = False
    search: Search | None = None
    comparison: Comparison | None = None


@dataclass(frozen=True)
class ControlSummary:
    """`gain` is the strategy's lead over the baseline and `surviving` that over the control, on the same seeds."""

    strategy: str
    control: str
    arm: ArmSummary
    gain: Estimate | None
    surviving: Estimate | None
    share: float | None
    finding: str


@dataclass(frozen=True)
class SectionSummary:
    """`arms` holds the baseline, the strategies and the bounds in the plan's order, but not the controls."""

    title: str
    metric: Metric
    baseline: ArmSummary | None
    arms: list[ArmSummary]
    controls: list[ControlSummary]
    sweep: Sweep | None = None

    @property
    def every_arm(self) -> list[ArmSummary]:
        return [*self.arms, *(control.arm for control in self.controls)]

    @property
    def differences(self) -> dict[str, Estimate]:
        return {arm.label: found for arm in self.arms if arm.comparison and (found := arm.comparison.difference)}

    @property
    def on_validation(self) -> bool:
        runs = (run for arm in self.every_arm for run in arm.runs)
        return not self.metric.is_users and any(run["spec"].get("evaluate_on") == "validation" for run in runs)

    @property
    def loss_words(self) -> str:
        """Which loss the runs measure, if any."""
        return next((run.get("measure", "") for arm in self.arms for run in arm.runs), "")


def summarise(plan: Plan, results: Mapping[str, Result]) -> list[SectionSummary]:
    return [section for table in summarise_tables(plan, results) for section in table]


def summarise_tables(plan: Plan, results: Mapping[str, Result]) -> list[list[SectionSummary]]:
    return [_table(sections, results) for sections in plan.tables()]


def search_of(tuning: Tuning, results: Mapping[str, Result]) -> Search:
    trials = []
    for trial in tuning.trials:
        runs = [results[run] for run in trial.runs if run in results]
        values = [run["metrics"][tuning.metric] for run in runs if tuning.metric in run["metrics"]]
        diverged = sum(run["status"] == "diverged" for run in runs)
        mean = fmean(values) if values and not diverged else None
        trials.append(Tried(trial.settings, mean, len(values) + diverged, len(trial.runs)))
    return Search(METRICS[tuning.metric], trials)


def _table(sections: list[Section], results: Mapping[str, Result]) -> list[SectionSummary]:
    """Holm's correction is over all the comparisons in a table, which for a sweep has several sections."""
    metric, within = sections[0].measure, sections[0].within
    by_section = [
        {arm.label: _arm(arm, results, metric) for arm in section.arms if arm.explains is None} for section in sections
    ]
    contests = [
        (section, arms, arm, arms[section.baseline])
        for section, arms in zip(sections, by_section, strict=True)
        for arm in arms.values()
        if section.baseline not in (None, arm.label) and not arm.bound
    ]
    differences = [
        difference(arm, baseline, metric.name, shared_seeds(arm, baseline), section.sequential)
        for section, _, arm, baseline in contests
    ]
    verdicts = decide([found and found.times(metric.sign) for found in differences], within / metric.scale)
    for (_, arms, arm, baseline), found, verdict in zip(contests, differences, verdicts, strict=True):
        allowed = vars(_allowing_for_lost_runs(verdict, arm, baseline))
        comparison = Comparison(**allowed, difference=found, wins=_wins(arm, baseline), within=within)
        arms[arm.label] = replace(arm, comparison=comparison)
    return [_section(section, arms, results) for section, arms in zip(sections, by_section, strict=True)]


def _section(section: Section, arms: dict[str, ArmSummary], results: Mapping[str, Result]) -> SectionSummary:
    baseline, metric = None if section.baseline is None else arms[section.baseline], section.measure
    controls = [
        _control(arm.control or arm.label, _arm(arm, results, metric), arms[arm.explains], baseline, section.sequential)
        for arm in section.arms
        if arm.explains is not None
    ]
    return SectionSummary(section.title, metric, baseline, list(arms.values()), controls, section.sweep)


def _arm(arm: Arm, results: Mapping[str, Result], metric: Metric) -> ArmSummary:
    search = search_of(arm.tuning, results) if arm.tuning else None
    return ArmSummary(**vars(runs_of(arm, results, metric)), paper=arm.paper, bound=arm.bound, search=search)


def _wins(arm: ArmRuns, baseline: ArmRuns) -> int:
    seeds, metric = shared_seeds(arm, baseline), arm.metric
    pairs = zip(arm.values(metric.name, seeds), baseline.values(metric.name, seeds), strict=True)
    return sum(metric.sign * (value - other) > 1e-12 * abs(other) for value, other in pairs)


def _allowing_for_lost_runs(verdict: Verdict, arm: ArmRuns, baseline: ArmRuns) -> Verdict:
    arm_lost, baseline_lost = _lost_runs(arm, baseline), _lost_runs(baseline, arm)
    if verdict.outcome in ("better", "equal") and arm_lost:
        return Verdict("undecided", verdict.holm_p, arm_lost)
    if verdict.outcome in ("worse", "equal") and baseline_lost:
        return Verdict("undecided", verdict.holm_p, f"baseline {baseline_lost}")
    if verdict.outcome == "undecided" and (arm_lost == "diverged" or (arm.diverged and not arm.finished)):
        return Verdict("undecided", verdict.holm_p, "diverged")
    return verdict


def _lost_runs(arm: ArmRuns, rival: ArmRuns) -> str:
    """Why `arm` cannot be called the winner, if so. Runs that it lost and `rival` did not may have been its worst."""
    # Seeds that `rival` was never given do not count against `arm`.
    if any(seed in rival.finished or rival.missing for seed in arm.diverged.keys() - rival.diverged.keys()):
        return "diverged"
    if arm.missing and rival.finished.keys() - arm.finished.keys():
        return "incomplete"
    return ""


def _control(
    kind: str, control: ArmSummary, strategy: ArmSummary, baseline: ArmSummary | None, sequential: bool
) -> ControlSummary:
    seeds = shared_seeds(strategy, control, baseline) if baseline else shared_seeds(strategy, control)

    def lead(first: ArmRuns, second: ArmRuns | None) -> Estimate | None:
        found = second and difference(first, second, first.metric.name, seeds, sequential)
        return found.times(first.metric.sign) if found else None

    gain, surviving, control_gain = lead(strategy, baseline), lead(strategy, control), lead(control, baseline)
    share = None
    if gain is None or surviving is None or control_gain is None:
        finding = "no paired runs" if baseline else "no baseline"
    elif strategy.comparison is None or strategy.comparison.outcome != "better":
        finding = NO_GAIN
    elif lost := _lost_runs(control, strategy):
        finding = f"undecided: control {lost}"
    elif gain.low <= 0:
        finding = "undecided: too few seeds"
    else:
        share, finding = surviving.mean / gain.mean, _finding(surviving, control_gain)
    return ControlSummary(strategy.label, kind, control, gain, surviving, share, finding)


def _finding(surviving: Estimate, control_gain: Estimate) -> str:
    if surviving.low > 0:
        return "part of the gain survives" if control_gain.low > 0 else "the gain survives"
    if surviving.high < 0:
        return "the control does better"
    return "the control gains too" if control_gain.low > 0 else "undecided"
