"""The last look at jobs before they train, for which their streams and models must be built."""

import logging
from collections.abc import Collection, Sequence

import torch

from replaybench.experiments.jobs import Job
from replaybench.experiments.process_state import own_process_state
from replaybench.selection.isolation import evaluation_copy, norm_layers
from replaybench.training.devices import device_of
from replaybench.training.evaluation import final_features

log = logging.getLogger("replaybench")


def preflight(jobs: Sequence[Job], given: Collection[str], runs_here: bool) -> None:
    """Refuses what cannot run, prints the tasks, and warns of `given` settings that will change nothing."""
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
        if name in given and any(getattr(job.spec, name) for job in jobs) and not any(has_norm.values()):
            log.warning("%s changes nothing here: the model has no batch norm", name)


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
