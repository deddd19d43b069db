"""An experiment before it runs: sections of arms, each arm a job for every seed."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from replaybench.analysis import plan
from replaybench.errors import ReplayBenchError
from replaybench.experiments.execution import own_process_state
from replaybench.experiments.jobs import Job, JobMaker
from replaybench.selection.isolation import evaluation_copy, norm_layers
from replaybench.training.checks import refuse_conflicts
from replaybench.training.evaluation import final_features
from replaybench.training.presets import PRESETS
from replaybench.training.setup import device_of

CONTROLS = ("placebo", "class-matched", "compute-matched")

log = logging.getLogger("replaybench")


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


class Designer:
    """Shared settings go to the arms that can use them. One that no arm can use is refused."""

    def __init__(self) -> None:
        self.maker = JobMaker()
        self._used: set[str] = set()
        self._unused: dict[str, str] = {}
        self._excused: set[str] = set()

    def job(self, settings: Mapping[str, Any], own: Mapping[str, Any] | None = None) -> Job:
        """`own` is what sets this arm apart, so all of it must have an effect."""
        merged = {**settings, **(own or {})}
        job, unused = self.maker.make(merged)
        self._used |= {name for name, value in merged.items() if value is not None} - unused.keys()
        self._unused |= unused
        _refuse({name: reason for name, reason in unused.items() if name in (own or {})})
        return job

    def excuse(self, names: Iterable[str]) -> None:
        """These settings may be meant for arms that were left out."""
        self._excused.update(names)

    def section(
        self,
        title: str,
        seeds: Sequence[int],
        arms: list[Arm],
        baseline: str | None,
        shared: Mapping[str, Any],
        controls: bool = False,
        omega: bool | None = None,
    ) -> Section:
        for position, arm in enumerate(arms):
            if twin := next((other for other in arms[:position] if other.job.id == arm.job.id), None):
                raise ReplayBenchError(
                    f"{arm.label} is listed twice" + f", also as {twin.label}" * (twin.label != arm.label)
                )
            if any(other.label == arm.label for other in arms[:position]):
                raise ReplayBenchError(f"two different arms are called {arm.label}")
        section = Section(title, seeds, list(arms), baseline)
        if omega or (omega is None and arms[0].job.dataset.kind == "puzzles"):
            section.reference = next((arm.job for arm in arms if arm.job.spec.method == "offline"), None)
            if section.reference is None:
                section.reference = self.offline_reference(shared)
                section.arms.append(Arm("offline", section.reference))
        if controls:
            section.arms += [control for arm in arms for control in _controls_of(arm)]
            if not any(arm.explains for arm in section.arms):
                raise ReplayBenchError("controls need a strategy other than random to explain")
        return section

    def offline_reference(self, shared: Mapping[str, Any]) -> Job:
        settings = {**shared, "method": "offline", "select": None}
        if (preset := PRESETS.get(str(settings.get("preset")))) and preset.method:
            settings["preset"] = None
        return self.job(settings)

    def check(self, jobs: Sequence[Job], runs_here: bool = True) -> None:
        """The last checks before training, for which the stream and the model must be built."""
        _refuse({name: reason for name, reason in self._unused.items() if name not in self._used | self._excused})
        has_norm: dict[object, bool] = {}
        scoring_norm_matters = False
        for job in jobs:
            setup, spec = job.setup(), job.spec
            if runs_here:
                device_of(spec.device)
            key = spec.model, job.dataset.checksum, spec.predict
            if key not in has_norm:
                with own_process_state(1):
                    model = evaluation_copy(setup.new_model())
                    if spec.predict == "ncm":
                        final_features(model, torch.zeros(2, *job.dataset.x.shape[1:]))
                has_norm[key] = bool(norm_layers(model))
            scoring_norm_matters |= has_norm[key] and (setup.strategy.uses_model or "own" in setup.strategy.needs)
        for lines in dict.fromkeys([_described(job) for job in jobs]):
            log.info("%s", lines)
        if any(job.spec.scoring_norm != "running" for job in jobs) and not scoring_norm_matters:
            log.warning("scoring_norm changes nothing here: nothing is scored by a model with batch norm")
        if any(job.spec.tasks == 1 and job.settings["select"] and not job.spec.replay_first_task for job in jobs):
            log.warning("nothing is replayed, since there is one task and replay_first_task is off")
        for name in ("reestimate_norm", "freeze_norm"):
            if name in self._used and any(getattr(job.spec, name) for job in jobs) and not any(has_norm.values()):
                log.warning("%s changes nothing here: the model has no batch norm", name)


def _controls_of(arm: Arm) -> list[Arm]:
    job, setup = arm.job, arm.job.setup()
    if not setup.method.replays or setup.strategy.name.split(":")[0] in ("random", "placebo"):
        return []
    if job.spec.control:
        raise ReplayBenchError("give controls or one control, not both")
    controls = []
    for control in CONTROLS:
        controlled = replace(job, spec=job.spec.model_copy(update={"control": control}))
        try:
            refuse_conflicts(controlled.spec, job.dataset, setup.strategy)
        except ReplayBenchError as reason:
            log.info("%s has no %s control: %s", arm.label, control, reason)
        else:
            controls.append(Arm(f"{arm.label}, {control}", controlled, explains=arm.label))
    return controls


def _described(job: Job) -> str:
    names, spec = job.dataset.class_names, job.spec
    varies = (spec.class_order == "seeded") or job.settings["task_order"] == "by-seed"
    lines = [f"{job.dataset.name}, {spec.scenario} scenario" + f" (the order of seed {spec.seed})" * varies]
    for number, task in enumerate(job.setup().tasks, start=1):
        classes = ", ".join(names[label] for label in task.classes) if len(task.classes) <= 10 else len(task.classes)
        held = f"classes {classes}" if isinstance(classes, str) else f"{classes} classes"
        what = held if spec.scenario == "class" else task.name + f", {held}" * (job.dataset.kind != "puzzles")
        lines.append(f"  task {number}: {what}; {len(task.train):,} to train, {len(task.test):,} {spec.evaluate_on}")
    return "\n".join(lines)


def _refuse(unused: Mapping[str, str]) -> None:
    for name, reason in unused.items():
        raise ReplayBenchError(f"the setting {name} has no effect {reason}")


def seed_list(seeds: Any, first: int = 0) -> list[int]:
    """A count of seeds, or the seeds themselves."""
    if type(seeds) is int and seeds >= 1:
        return list(range(first, first + seeds))
    if isinstance(seeds, list | tuple | range) and seeds and all(type(seed) is int and seed >= 0 for seed in seeds):
        if len(set(seeds)) < len(seeds):
            raise ReplayBenchError(f"a seed is listed twice in {list(seeds)}")
        return list(seeds)
    raise ReplayBenchError(f"seeds should be a count of 1 or more, or a list of whole numbers, not {seeds!r}")
