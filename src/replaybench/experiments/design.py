"""An experiment before it runs: sections of arms, each arm a run for every seed."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from replaybench.analysis import plan
from replaybench.analysis.statistics import FEWEST_SEEDS
from replaybench.errors import ReplayBenchError
from replaybench.experiments.study_file import refuse_too_many_runs
from replaybench.running.own_training import OwnRun
from replaybench.training.run import Run

_Run = TypeVar("_Run", Run, OwnRun)
_FIRST_TUNING_SEED = 2000
_SEEDS_OF_A_BOUND = 2  # With automatic seeds, which it has no verdict to earn.


@dataclass(frozen=True)
class TrialDesign:
    """Settings to try on validation data, and the arm's run if they are chosen."""

    settings: dict[str, Any]
    on_validation: Run
    final: Run


@dataclass
class ArmDesign(Generic[_Run]):
    """With `trials`, `run` is the first one's until they have chosen."""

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
        """Seeds of their own keep the search's luck out of the comparison."""
        taken = set(self.seeds)
        spare = (seed for seed in itertools.count(_FIRST_TUNING_SEED) if seed not in taken)
        return [trial.on_validation.with_seed(seed) for seed in itertools.islice(spare, self.seeds_to_tune)]

    def tuning(self, arm: ArmDesign[_Run]) -> plan.Tuning | None:
        trials = [
            plan.Trial(settings=own.settings, runs=[run.id for run in self.trial_runs(own)]) for own in arm.trials
        ]
        return plan.Tuning(metric=self.tuning_metric, trials=trials) if trials else None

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

    @property
    def follows_results(self) -> bool:
        return any(section.automatic or any(arm.trials for arm in section.arms) for section in self.sections)

    def runs(self, block: int | None = None) -> list[_Run]:
        """Arm by arm, so that runs under way together have different seeds and wait for no shared first task.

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
        """By run. A result of an earlier release may lack its section's metric, and its run is then repeated."""
        needed: dict[str, frozenset[str]] = {}
        for section in self.sections:
            if section.higher_is_better is None:  # A user's own function would return the same numbers again.
                alone: Design = Design(self.title, "", [section])
                for run in (*alone.runs(), *alone.trial_runs()):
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

    def plan(self, command: str) -> plan.Plan:
        sections = [section.planned() for section in self.sections]
        whole = plan.Plan(title=self.title, description=self.description, command=command, sections=sections)
        return whole.relabelled(self.labels)
