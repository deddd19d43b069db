"""An experiment before it runs: sections of arms, each arm a job for every seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from replaybench.analysis import plan
from replaybench.errors import ReplayBenchError
from replaybench.experiments.jobs import Job


@dataclass(frozen=True)
class Arm:
    label: str
    job: Job
    paper: Mapping[str, float] = field(default_factory=dict)
    explains: str | None = None


@dataclass
class Section:
    title: str
    seeds: Sequence[int]
    arms: list[Arm]
    baseline: str | None
    reference: Job | None = None  # The offline run that omega is relative to.

    def jobs(self, arm: Arm) -> list[Job]:
        return [arm.job.with_seed(seed) for seed in self.seeds]


@dataclass
class Design:
    title: str
    description: str
    sections: list[Section]

    def jobs(self) -> list[Job]:
        """Arm by arm, so that runs under way together have different seeds and wait for no shared first task."""
        every = [job for section in self.sections for arm in section.arms for job in section.jobs(arm)]
        return list({job.id: job for job in every}.values())

    def first_jobs(self) -> list[Job]:
        return [arm.job.with_seed(section.seeds[0]) for section in self.sections for arm in section.arms]

    def references(self) -> dict[str, str]:
        """For each run that gets an omega, the offline run with its seed."""
        return {
            job.id: section.reference.with_seed(job.spec.seed).id
            for section in self.sections
            if section.reference
            for arm in section.arms
            for job in section.jobs(arm)
        }

    def plan(self, command: str) -> plan.Plan:
        def planned(section: Section, arm: Arm) -> plan.Arm:
            runs, control = [job.id for job in section.jobs(arm)], arm.job.spec.control if arm.explains else None
            return plan.Arm(label=arm.label, runs=runs, paper=dict(arm.paper), explains=arm.explains, control=control)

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
