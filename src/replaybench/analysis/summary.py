"""From a plan and its results to estimates, paired comparisons and verdicts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from replaybench.analysis.plan import Arm, Plan, Section
from replaybench.analysis.results import Result
from replaybench.analysis.statistics import (
    ALPHA,
    MOST_SEEDS,
    Difference,
    Estimate,
    estimate,
    holm,
    paired_difference,
    seeds_needed,
)
from replaybench.errors import ReplayBenchError

Outcome = Literal["better", "worse", "undecided"]


@dataclass(frozen=True)
class Comparison:
    """An arm's accuracy against the baseline's, on the seeds that both finished."""

    difference: Difference | None
    holm_p: float
    outcome: Outcome
    reason: str = ""
    seeds_needed: int | None = None

    @property
    def verdict(self) -> str:
        return f"{self.outcome}: {self.reason}" if self.reason else self.outcome


@dataclass(frozen=True)
class ArmSummary:
    """`finished` and `diverged` hold runs by seed. `estimates` covers the finished runs' metrics and costs."""

    label: str
    paper: dict[str, float]
    finished: dict[int, Result]
    diverged: dict[int, Result]
    missing: int
    estimates: dict[str, Estimate]
    comparison: Comparison | None = None

    @property
    def runs(self) -> list[Result]:
        return [*self.finished.values(), *self.diverged.values()]

    def accuracies(self, seeds: list[int]) -> list[float]:
        return [self.finished[seed]["metrics"]["accuracy"] for seed in seeds]


@dataclass(frozen=True)
class ControlSummary:
    """`gain` is strategy - baseline and `surviving` is strategy - control, both on the same seeds."""

    strategy: str
    control: str
    arm: ArmSummary
    gain: Difference | None
    surviving: Difference | None
    share: float | None
    finding: str


@dataclass(frozen=True)
class SectionSummary:
    """`arms` holds the baseline and the strategies in the plan's order; control arms are only in `controls`."""

    title: str
    baseline: ArmSummary | None
    arms: list[ArmSummary]
    controls: list[ControlSummary]

    @property
    def every_arm(self) -> list[ArmSummary]:
        return [*self.arms, *(control.arm for control in self.controls)]

    @property
    def on_validation(self) -> bool:
        return any(run["spec"].get("evaluate_on") == "validation" for arm in self.every_arm for run in arm.runs)


def summarise(plan: Plan, results: Mapping[str, Result]) -> list[SectionSummary]:
    return [_section(section, results) for section in plan.sections]


def shared_seeds(*arms: ArmSummary) -> list[int]:
    return sorted(set.intersection(*(set(arm.finished) for arm in arms)))


def _section(section: Section, results: Mapping[str, Result]) -> SectionSummary:
    arms = {arm.label: _arm(arm, results) for arm in section.arms if arm.explains is None}
    baseline = None if section.baseline is None else arms[section.baseline]
    if baseline:
        arms |= _compared([arm for arm in arms.values() if arm is not baseline], baseline)
    controls = [
        _control(arm.control or arm.label, _arm(arm, results), arms[arm.explains], baseline)
        for arm in section.arms
        if arm.explains is not None
    ]
    return SectionSummary(section.title, baseline, list(arms.values()), controls)


def _arm(arm: Arm, results: Mapping[str, Result]) -> ArmSummary:
    planned = set(arm.runs)
    runs = sorted((results[run] for run in planned if run in results), key=lambda run: run["spec"]["seed"])
    if len({run["spec"]["seed"] for run in runs}) < len(runs):
        raise ReplayBenchError(f"the arm {arm.label!r} has two runs with the same seed, so its runs cannot be paired")
    finished = {run["spec"]["seed"]: run for run in runs if run["status"] == "finished"}
    diverged = {run["spec"]["seed"]: run for run in runs if run["status"] == "diverged"}
    figures = [_figures(run) for run in finished.values()]
    # A metric that some runs lack is left out: its mean would be over other seeds than the rest of its row.
    names = [name for name in figures[0] if all(name in own for own in figures)] if figures else []
    estimates = {name: estimate([own[name] for own in figures]) for name in names}
    return ArmSummary(arm.label, arm.paper, finished, diverged, len(planned) - len(runs), estimates)


def _figures(run: Result) -> dict[str, float]:
    usage = {name: (run["replay"] or {}).get(name) for name in ("evenness", "never_replayed")}
    return {name: value for name, value in (run["metrics"] | run["cost"] | usage).items() if value is not None}


def _difference(first: ArmSummary, second: ArmSummary, seeds: list[int]) -> Difference | None:
    return paired_difference(first.accuracies(seeds), second.accuracies(seeds)) if seeds else None


def _compared(arms: list[ArmSummary], baseline: ArmSummary) -> dict[str, ArmSummary]:
    differences = [_difference(arm, baseline, shared_seeds(arm, baseline)) for arm in arms]
    # An arm without results stays in the family, or losing it would make the others' tests easier.
    corrected = holm([difference.p if difference else 1.0 for difference in differences])
    next_level = ALPHA / max(1, sum(p >= ALPHA for p in corrected))
    return {
        arm.label: replace(arm, comparison=_comparison(arm, baseline, difference, p, next_level))
        for arm, difference, p in zip(arms, differences, corrected, strict=True)
    }


def _comparison(
    arm: ArmSummary, baseline: ArmSummary, difference: Difference | None, holm_p: float, next_level: float
) -> Comparison:
    def undecided(reason: str, seeds: int | None = None) -> Comparison:
        return Comparison(difference, holm_p, "undecided", reason, seeds)

    if difference is None:
        return undecided("diverged" if arm.diverged and not arm.finished else "no paired runs")
    if holm_p < ALPHA:
        if difference.mean > 0:
            lost = _lost_runs(arm, baseline)
            return undecided(lost) if lost else Comparison(difference, holm_p, "better")
        lost = _lost_runs(baseline, arm)
        return undecided(f"baseline {lost}") if lost else Comparison(difference, holm_p, "worse")
    if _lost_runs(arm, baseline) == "diverged":
        return undecided("diverged")
    if difference.n == 1:
        return undecided("one seed")
    if difference.identical:
        return undecided("identical")
    seeds = seeds_needed(difference, next_level)
    return undecided(f"~{seeds} seeds" if seeds else f">{max(MOST_SEEDS, difference.n)} seeds", seeds)


def _lost_runs(arm: ArmSummary, rival: ArmSummary) -> str:
    """Why `arm` cannot be called the winner: the runs that it lost, and `rival` did not, may have been its worst."""
    if arm.diverged.keys() - rival.diverged.keys():
        return "diverged"
    if arm.missing and rival.finished.keys() - arm.finished.keys():
        return "incomplete"
    return ""


def _control(kind: str, control: ArmSummary, strategy: ArmSummary, baseline: ArmSummary | None) -> ControlSummary:
    seeds = shared_seeds(strategy, control, baseline) if baseline else shared_seeds(strategy, control)
    gain = _difference(strategy, baseline, seeds) if baseline else None
    surviving = _difference(strategy, control, seeds)
    established = strategy.comparison is not None and strategy.comparison.outcome == "better"
    share = None
    if baseline is None or gain is None or surviving is None:
        finding = "no paired runs" if baseline else "no baseline"
    elif not established:
        finding = "no established gain"
    elif lost := _lost_runs(control, strategy):
        finding = f"undecided: control {lost}"
    elif gain.low <= 0:
        finding = "undecided: too few seeds"
    else:
        share = surviving.mean / gain.mean
        finding = _finding(surviving, paired_difference(control.accuracies(seeds), baseline.accuracies(seeds)))
    return ControlSummary(strategy.label, kind, control, gain, surviving, share, finding)


def _finding(surviving: Difference, control_gain: Difference) -> str:
    if surviving.low > 0:
        return "part of the gain survives" if control_gain.low > 0 else "the gain survives"
    if surviving.high < 0:
        return "the control does better"
    return "the control gains too" if control_gain.low > 0 else "undecided"
