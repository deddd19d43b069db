"""One run, from its checkpoint to its result, in whichever process runs it."""

import platform
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from replaybench.analysis import items
from replaybench.analysis.identity import revisions_for
from replaybench.analysis.measures import figures_of
from replaybench.analysis.results import FORMAT, Result
from replaybench.data.dataset import Dataset
from replaybench.errors import Diverged
from replaybench.pictures import sheet_png
from replaybench.saved.writing import files_of_model
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.devices import repeatable_process
from replaybench.training.learner import Learner
from replaybench.training.loop import train
from replaybench.training.matching import compute_matched
from replaybench.training.run import Run
from replaybench.version import __version__


@dataclass(frozen=True)
class Output:
    result: Result
    files: dict[str, bytes]


def execute(run: Run, checkpoints: Checkpoints, save_model: bool = False) -> Output:
    """One run, without a worker or an output folder."""
    with repeatable_process(run.spec.threads):
        return output_of(run, checkpoints, save_model)


def output_of(run: Run, checkpoints: Checkpoints, save_model: bool) -> Output:
    trained, to_spend = compute_matched(run) if run.spec.control == "compute-matched" else (run, None)
    learner = Learner(trained)
    checkpoints.resume(learner)
    try:
        steady = train(learner, checkpoints)
    except Diverged:
        return Output(_result(run, learner, "diverged", {}), {})
    within = learner.test(len(learner.network.tasks), mask="task") if run.spec.test_within_tasks else None
    files = _files(learner, save_model)
    result = _result(run, learner, "finished", files)
    if steady:
        name = "steady_loss" if learner.network.target.is_loss else "steady_accuracy"
        result["metrics"][name] = _mean_of_tasks(steady)
    if within:
        result["metrics"]["task_incremental_accuracy"] = _mean_of_tasks(within)
    if len(learner.progress.curve_items) == len(learner.progress.curve):  # A format 1 checkpoint holds no items.
        result["items"] = _items(learner, steady, within)
    if to_spend is not None:
        result["matched"] = {"replay_batch": trained.spec.replay_batch, "select_flops": to_spend}
    return Output(result, files)


def _items(learner: Learner, steady: list[np.ndarray] | None, within: list[np.ndarray] | None) -> dict[str, Any]:
    rows, target = [task.test for task in learner.network.tasks], learner.network.target
    matrix, curve = (
        [
            [target.unpacked(content, len(of_task)) for content, of_task in zip(test, rows, strict=False)]
            for test in tests
        ]
        for tests in (learner.progress.matrix_items, learner.progress.curve_items)
    )
    anytime = learner.anytime_scores() if learner.spec.eval_every else None
    return items.encode(rows, matrix, curve, steady, anytime, learner.network.dataset.groups, within)


def _result(run: Run, learner: Learner, status: str, files: dict[str, bytes]) -> Result:
    dataset, usage = run.dataset, learner.source.usage
    names, device = list(dataset.class_names), learner.network.device
    return {
        "format": FORMAT,
        "id": run.id,
        "status": status,
        "spec": run.settings,
        "data": _data(dataset),
        "code": run.code,
        "revisions": revisions_for(run.settings),
        "tasks": [
            {"name": t.name, "classes": [names[c] for c in t.classes], "train": len(t.train), "test": len(t.test)}
            for t in learner.network.tasks
        ],
        **_evaluations(learner),
        "metrics": _metrics(learner) if status == "finished" else {},
        "cost": learner.network.cost.totals | {"stored_bytes": _stored_bytes(learner)},
        "replay": usage.summary() if usage and status == "finished" else None,
        "files": {name: f"files/{run.id}/{name}" for name in files},
        "files_read": {},  # The worker fills this in.
        "versions": versions(
            device=device.type if run.spec.device in ("auto", "cuda") else str(device),
            device_name=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        ),
    }


def versions(**of_device: str) -> dict[str, str]:
    return {
        "replaybench": __version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
        **of_device,
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
    }


def _stored_bytes(learner: Learner) -> int:
    """A buffer that nothing ever reads does not count."""
    spec = learner.spec
    is_idle = spec.replay_share == 0 and spec.predict == "logits" and not spec.reestimate_norm
    return 0 if is_idle else int(learner.stored_bytes())


def _data(dataset: Dataset) -> dict[str, Any]:
    by_role: dict[str, list[str]] = {}
    for name, role in dataset.columns:
        by_role.setdefault(role, []).append(name)
    return {
        "name": dataset.name,
        "kind": dataset.kind,
        "checksum": dataset.checksum,
        "class_names": list(dataset.class_names),
        "columns": by_role,
        "notes": list(dataset.notes),
    }


def _evaluations(learner: Learner) -> dict[str, Any]:
    progress, target = learner.progress, learner.network.target
    if not target.is_loss:
        return {"accuracy_matrix": progress.matrix, "curve": progress.curve}
    curve = [{"samples": at["samples"], "task": at["task"], "losses": at["accuracies"]} for at in progress.curve]
    return {"measure": target.words, "loss_matrix": progress.matrix, "curve": curve}


def _metrics(learner: Learner) -> dict[str, float]:
    curve = [point["accuracies"] for point in learner.progress.curve] if learner.spec.eval_every else None
    found = figures_of(learner.progress.matrix, curve, learner.network.target.is_loss)
    if "anytime_accuracy" in found and (scores := learner.anytime_scores()) is not None:
        ends = np.cumsum([len(task.test) for task in learner.network.tasks])
        found["anytime_accuracy"] = _mean_of_tasks(np.split(scores, ends[:-1]))
    return found


def _mean_of_tasks(outcomes: list[np.ndarray]) -> float:
    return float(np.mean([task.mean(dtype=float) for task in outcomes]))


def _files(learner: Learner, save_model: bool) -> dict[str, bytes]:
    dataset, usage = learner.network.dataset, learner.source.usage
    files = {name: sheet_png(grid) for name, grid in learner.source.pictures().items()}
    if usage and dataset.kind in ("images", "puzzles") and len(rows := usage.most_replayed()):
        files["most-replayed.png"] = sheet_png(dataset.take(rows)[None])
    if save_model:
        files |= files_of_model(learner)
    return files
