"""An experiment before it runs: sections of arms, each arm a run for every seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from replaybench.analysis import plan
from replaybench.errors import ReplayBenchError
from replaybench.training.run import Run


@dataclass(frozen=True)
class ArmDesign:
    label: str
    run: Run
    paper: Mapping[str, float] = field(default_factory=dict)
    explains: str | None = None


@dataclass
class SectionDesign:
    title: str
    seeds: Sequence[int]
    arms: list[ArmDesign]
    baseline: str | None
    reference: Run | None = None  # The offline run that omega is relative to.

    def runs(self, arm: ArmDesign) -> list[Run]:
        return [arm.run.with_seed(seed) for seed in self.seeds]


@dataclass
class Design:
    title: str
    description: str
    sections: list[SectionDesign]

    def runs(self) -> list[Run]:
        """Arm by arm, so that runs under way together have different seeds and wait for no shared first task."""
        every = [run for section in self.sections for arm in section.arms for run in section.runs(arm)]
        return list({run.id: run for run in every}.values())

    def first_runs(self) -> list[Run]:
        return [arm.run.with_seed(section.seeds[0]) for section in self.sections for arm in section.arms]

    def references(self) -> dict[str, str]:
        """For each run that gets an omega, the offline run with its seed."""
        return {
            run.id: section.reference.with_seed(run.spec.seed).id
            for section in self.sections
            if section.reference
            for arm in section.arms
            for run in section.runs(arm)
        }

    def plan(self, command: str) -> plan.Plan:
        def planned(section: SectionDesign, arm: ArmDesign) -> plan.Arm:
            ids, control = [run.id for run in section.runs(arm)], arm.run.spec.control if arm.explains else None
            return plan.Arm(label=arm.label, runs=ids, paper=dict(arm.paper), explains=arm.explains, control=control)

        sections = [
            plan.Section(title=own.title, baseline=own.baseline, arms=[planned(own, arm) for arm in own.arms])
            for own in self.sections
        ]
        return plan.Plan(title=self.title, description=self.description, command=command, sections=sections)


def seed_list(seeds: Any, first: int = 0) -> list[int]:
    """A count of seeds, or the seeds themselves."""
    if type(seeds) is int and seeds >= 1:
        return list(range(first, first + seeds))
    if isinstance(seeds, list | tuple | range) and seeds and all(type(seed) is int and seed >= 0 for seed in seeds):
        if len(set(seeds)) < len(seeds):
            raise ReplayBenchError(f"a seed is listed twice in {list(seeds)}")
        return list(seeds)
    raise ReplayBenchError(f"seeds should be a count of 1 or more, or a list of whole numbers, not {seeds!r}")
