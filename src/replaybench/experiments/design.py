"""An experiment before it runs: sections of arms, each arm a run for every seed, and how results change it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from replaybench.analysis import plan
from replaybench.analysis.results import Result
from replaybench.analysis.statistics import FEWEST_SEEDS
from replaybench.analysis.summary import search_of, summarise
from replaybench.errors import ReplayBenchError
from replaybench.experiments.study_file import refuse_too_many_runs
from replaybench.running.judged_run import JudgedRun
from replaybench.spec import Control
from replaybench.training.run import Run

_Run = TypeVar("_Run", Run, JudgedRun)
_FIRST_TUNING_SEED = 2000
_SEEDS_OF_A_BOUND = 2  # A bound is never tested, so with automatic seeds it gets only these.


@dataclass(frozen=True)
class TrialDesign:
    """Settings to try on validation data, and the arm's run if they are chosen."""

    settings: dict[str, Any]
    on_validation: Run
    final: Run


@dataclass
class ArmDesign(Generic[_Run]):
    """In an arm with `trials`, `run` has the first trial's settings until tuning has chosen the best."""

    label: str
    run: _Run
    paper: Mapping[str, float] = field(default_factory=dict)
    explains: str | None = None
    bound: bool = False
    trials: list[TrialDesign] = field(default_factory=list)


@dataclass
class SectionDesign(Generic[_Run]):
    """`counts` says how many of the seeds an arm has been given so far, where that is not all of them."""

    title: str
    seeds: Sequence[int]
    arms: list[ArmDesign[_Run]]
    baseline: str | None
    automatic: bool = False
    metric: str = "accuracy"
    higher_is_better: bool | None = None
    within: float = plan.DEFAULT_WITHIN
    reference: ArmDesign[_Run] | None = None  # The offline arm that omega is relative to.
    sweep: plan.Sweep | None = None
    seeds_to_tune: int = 3
    counts: dict[str, int] = field(default_factory=dict)

    def count(self, arm: ArmDesign[_Run]) -> int:
        first = _SEEDS_OF_A_BOUND if arm.bound and arm is not self.reference else FEWEST_SEEDS
        return self.counts.get(arm.label, first if self.automatic else len(self.seeds))

    def runs(self, arm: ArmDesign[_Run]) -> list[_Run]:
        return [arm.run.with_seed(seed) for seed in self.seeds[: self.count(arm)]]

    @property
    def tuning_metric(self) -> str:
        return "accuracy" if self.metric == "omega" else self.metric  # Omega would need a reference for every trial.

    def trial_runs(self, trial: TrialDesign) -> list[Run]:
        """Tuning uses other seeds than the comparison, so that a lucky trial does not flatter its arm."""
        taken = set(self.seeds)
        spare = (seed for seed in itertools.count(_FIRST_TUNING_SEED) if seed not in taken)
        return [trial.on_validation.with_seed(seed) for seed in itertools.islice(spare, self.seeds_to_tune)]

    def runs_and_trials(self) -> Iterator[_Run | Run]:
        for arm in self.arms:
            yield from self.runs(arm)
            for trial in arm.trials:
                yield from self.trial_runs(trial)

    def tuning(self, arm: ArmDesign[_Run]) -> plan.Tuning | None:
        trials = [
            plan.Trial(settings=trial.settings, runs=[run.id for run in self.trial_runs(trial)]) for trial in arm.trials
        ]
        return plan.Tuning(metric=self.tuning_metric, trials=trials) if trials else None

    def adopt_tuned_settings(self, arm: ArmDesign, results: Mapping[str, Result]) -> None:
        """Gives the arm and its controls the best trial's settings, or no seeds if no trial finished."""
        if not (tuning := self.tuning(arm)):
            return
        chosen = search_of(tuning, results).chosen
        best = next((trial for trial in arm.trials if chosen and trial.settings == chosen.settings), None)
        follower: ArmDesign
        for follower in [arm, *(control for control in self.arms if control.explains == arm.label)]:
            if best:
                follower.run = with_control(best.final, follower.run.spec.control)
            else:
                self.counts[follower.label] = 0

    def planned(self) -> plan.Section:
        arms = [
            plan.Arm(
                label=arm.label,
                runs=[run.id for run in self.runs(arm)],
                paper=dict(arm.paper),
                explains=arm.explains,
                control=arm.run.spec.control if arm.explains and isinstance(arm.run, Run) else None,
                bound=arm.bound,
                tuning=self.tuning(arm),
            )
            for arm in self.arms
        ]
        judging = {name: getattr(self, name) for name in ("metric", "higher_is_better", "within", "sweep")}
        return plan.Section(title=self.title, baseline=self.baseline, arms=arms, sequential=self.automatic, **judging)


@dataclass
class Design(Generic[_Run]):
    """`budget` is in seconds, and `labels` renames arms in what is shown."""

    title: str
    description: str
    sections: list[SectionDesign[_Run]]
    budget: float | None = None
    labels: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.budget is not None and not all(section.automatic for section in self.sections):
            raise ReplayBenchError("budget has no effect without automatic seeds; give --seeds auto")
        refuse_too_many_runs(sum(section.count(arm) for section in self.sections for arm in section.arms))
        self.plan("")  # Bad labels are refused before anything trains.

    def refuse_shard(self, shard: str | None) -> None:
        if shard and any(section.automatic or any(arm.trials for arm in section.arms) for section in self.sections):
            raise ReplayBenchError("shards cannot share automatic seeds or tuning, which depend on results; use --dask")

    def runs(self, block: int | None = None) -> list[_Run]:
        """Arm by arm, since runs with one seed share their first task and, side by side, would wait for each other.

        With `block`, a section's arms get that many seeds at a time, so that its whole table fills in early.
        """
        every = [
            (number, position // block if block else 0, run)
            for number, section in enumerate(self.sections)
            for arm in section.arms
            for position, run in enumerate(section.runs(arm))
        ]
        return list({run.id: run for *_, run in sorted(every, key=lambda placed: placed[:2])}.values())

    def trial_runs(self) -> list[Run]:
        """Seed by seed, so that a short budget still tries everything once."""
        trials = [
            section.trial_runs(trial) for section in self.sections for arm in section.arms for trial in arm.trials
        ]
        return list({run.id: run for runs in zip(*trials, strict=True) for run in runs}.values())

    def first_runs(self) -> list[_Run]:
        return [arm.run.with_seed(section.seeds[0]) for section in self.sections for arm in section.arms]

    def metrics_needed(self) -> dict[str, frozenset[str]]:
        """By run id. A stored result that lacks its section's metric does not count, and its run is repeated."""
        needed: dict[str, frozenset[str]] = {}
        for section in self.sections:
            if section.higher_is_better is None:  # Repeating a run of `judge` would give the same numbers.
                for run in section.runs_and_trials():
                    needed[run.id] = needed.get(run.id, frozenset()) | {section.tuning_metric}
        return needed

    def references(self) -> dict[str, str]:
        """For each run that gets an omega, the offline run with its seed."""
        return {
            run.id: section.reference.run.with_seed(run.spec.seed).id
            for section in self.sections
            if section.reference
            for arm in section.arms
            for run in section.runs(arm)
        }

    def add_seeds(self, results: Mapping[str, Result]) -> bool:
        """Gives each undecided arm a quarter more seeds, and at least two. Returns whether any arm got more.

        Its controls and the baseline get as many. The steps ignore the number of workers, so the verdicts do too.
        """
        if not any(section.automatic for section in self.sections):
            return False
        added = False
        planned = plan.Plan(title=self.title, sections=[section.planned() for section in self.sections])
        for section, summary in zip(self.sections, summarise(planned, results), strict=True):
            if not section.automatic or not summary.baseline or summary.baseline.missing:
                continue
            arms = {arm.label: arm for arm in section.arms}
            for found in summary.arms:
                count = section.count(arms[found.label])
                if not (found.comparison and found.comparison.is_open) or found.missing or count == len(section.seeds):
                    continue
                added, count = True, min(count + max(2, count // 4), len(section.seeds))
                for arm in section.arms:
                    is_needed = arm.label in (found.label, section.baseline) or arm.explains == found.label
                    if is_needed or (arm is section.reference and section.count(arm)):
                        section.counts[arm.label] = max(count, section.count(arm))
        return added

    def plan(self, command: str) -> plan.Plan:
        sections = [section.planned() for section in self.sections]
        whole = plan.Plan(title=self.title, description=self.description, command=command, sections=sections)
        return whole.relabelled(self.labels)


def with_control(run: Run, control: Control | None) -> Run:
    return replace(run, spec=run.spec.model_copy(update={"control": control}))
