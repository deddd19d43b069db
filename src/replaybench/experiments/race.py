"""Running `recommend`'s contenders within a budget: the cheapest first, and always on the user's whole stream."""

import logging
import math
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from replaybench.analysis.results import Result
from replaybench.analysis.statistics import FEWEST_SEEDS
from replaybench.analysis.summary import ArmSummary, SectionSummary, summarise
from replaybench.analysis.text import counted, single
from replaybench.errors import ReplayBenchError
from replaybench.experiments.design import ArmDesign, Design, SectionDesign
from replaybench.experiments.findings import Findings, Watch, train_design
from replaybench.running.execution import Execution
from replaybench.training.rehearsal import estimated_seconds
from replaybench.training.run import Run

# A suggested budget allows for workers starting, writing results and slowing one another down.
_SECONDS_TO_START = 10
_SLOWDOWN = 1.25
_SEEDS_TO_TUNE = 2

log = logging.getLogger("replaybench")


@dataclass(frozen=True)
class Race:
    """`seconds_lacking` is about how much longer it would take to finish."""

    findings: Findings
    section: SectionSummary
    seconds_lacking: float

    @property
    def is_decided(self) -> bool:
        """Whether every contender has finished enough seeds for a verdict."""
        return not self.findings.out_of_time or all(map(_has_raced, self.section.arms))

    @property
    def what_is_lacking(self) -> str:
        if not self.findings.out_of_time:
            return ""
        more = f"Repeat the command with a budget of about {as_budget(self.seconds_lacking)}, and it carries on"
        if self.is_decided:
            return f"The budget ran out before every comparison was settled. {more}."
        found = {arm.label: _measured(arm) for arm in self.section.arms}
        measured = "; ".join(f"{label} {figure}" for label, figure in found.items() if figure)
        unrun = ", ".join(label for label, figure in found.items() if not figure)
        sentences = [
            "The budget ran out.",
            f"The {self.section.metric.words} so far, on validation data: {measured}." * bool(measured),
            f"No run finished for {unrun}." * bool(unrun),
            f"{more} until every contender has its seeds.",
        ]
        return " ".join(filter(None, sentences))


def run_race(design: Design[Run], execution: Execution, command: str, deadline: float, watch: Watch | None) -> Race:
    [section] = design.sections
    section.seeds_to_tune = _SEEDS_TO_TUNE
    if section.reference:  # Omega needs the offline arm, but it is no contender.
        section.reference.bound = True
    seconds = {arm.label: estimated_seconds(arm.run) for arm in section.arms}
    width = execution.width(design.first_runs())
    whole = sum(seconds[arm.label] * _runs_of(section, arm, FEWEST_SEEDS) for arm in section.arms)
    contenders = ", ".join(sorted(seconds, key=seconds.__getitem__))
    log.info("racing %s; a first round takes about %s", contenders, as_budget(whole / width))
    design.budget = max(0, deadline - time.monotonic())
    findings = train_design(design, execution, command, watch=watch, opening=partial(_cheapest_first, section, seconds))
    if findings.failures:
        raise ReplayBenchError("; ".join(findings.failure_lines()))
    [summary] = summarise(findings.plan, findings.results)
    return Race(findings, summary, _seconds_lacking(section, summary, findings.results, seconds) / width)


def _cheapest_first(
    section: SectionDesign[Run], seconds: Mapping[str, float], results: Mapping[str, Result]
) -> Iterator[list[Run]]:
    """An arm gets one run as a first look, and later its tuning and first seeds. `results` fills as runs end."""
    # No arm that replays can be judged without the baseline, so it is priced as the cheapest of them.
    replaying = [seconds[arm.label] for arm in section.arms if arm.run.parts.method.replays]
    prices = {**seconds, str(section.baseline): min(replaying)}
    looks = [(prices[arm.label], arm, True) for arm in section.arms]
    rounds = [(prices[arm.label] * _runs_of(section, arm, FEWEST_SEEDS), arm, False) for arm in section.arms]
    section.counts = {arm.label: 0 for arm in section.arms}
    for _, arm, is_a_look in sorted(looks + rounds, key=lambda stage: stage[0]):
        trial_runs = [run for trial in arm.trials for run in section.trial_runs(trial)]
        if is_a_look:
            section.counts[arm.label] = 0 if trial_runs else 1
            yield trial_runs[:1] or section.runs(arm)
            continue
        yield trial_runs
        del section.counts[arm.label]
        section.adopt_tuned_settings(arm, results)
        yield section.runs(arm)


def _runs_of(section: SectionDesign[Run], arm: ArmDesign[Run], seeds: int) -> int:
    return len(arm.trials) * section.seeds_to_tune + seeds


def _seconds_lacking(
    section: SectionDesign[Run], summary: SectionSummary, results: Mapping[str, Result], estimates: Mapping[str, float]
) -> float:
    wanted = {arm.label: (arm.comparison and arm.comparison.seeds_needed) or FEWEST_SEEDS for arm in summary.arms}
    wanted = {label: min(seeds, len(section.seeds)) for label, seeds in wanted.items()}
    wanted[str(section.baseline)] = max(wanted.values())
    total = 0.0
    for arm, found in zip(section.arms, summary.arms, strict=True):
        trials = (run.id for trial in arm.trials for run in section.trial_runs(trial))
        done = [*found.runs, *(results[run] for run in trials if run in results)]
        timed = [run["cost"]["train_s"] + run["cost"]["eval_s"] for run in done if run["status"] == "finished"]
        left = max(0, _runs_of(section, arm, wanted[arm.label]) - len(done))
        total += left * (statistics.fmean(timed) if timed else estimates[arm.label])
    return total


def _has_raced(arm: ArmSummary) -> bool:
    always_diverged = arm.search and arm.search.is_complete and not arm.search.chosen
    return arm.bound or bool(always_diverged) or len(arm.runs) >= FEWEST_SEEDS


def _measured(arm: ArmSummary) -> str:
    metric, unit = arm.metric, "%" * arm.metric.is_share
    if arm.finished:
        return f"{single(arm.estimates[metric.name].mean, metric)}{unit} ({counted(len(arm.finished), 'seed')})"
    trials = arm.search.trials if arm.search and arm.search.metric == metric else []
    if means := [trial.mean for trial in trials if trial.mean is not None]:
        return f"{single(max(means, key=lambda mean: metric.sign * mean), metric)}{unit} (in tuning)"
    return "diverged" if arm.diverged or any(trial.done for trial in trials) else ""


def as_budget(seconds: float) -> str:
    seconds = _SECONDS_TO_START + _SLOWDOWN * seconds
    if seconds < 120:
        return f"{10 * math.ceil(seconds / 10)}s"
    return f"{math.ceil(seconds / 60)}m" if seconds < 7200 else f"{math.ceil(seconds / 3600)}h"
