"""One run, from its checkpoint to its result, in whichever process runs it."""

import io
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from replaybench import metrics
from replaybench.analysis import items
from replaybench.analysis.results import FORMAT, Result
from replaybench.errors import Diverged
from replaybench.pictures import sheet_png
from replaybench.running.process_state import own_process_state
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.devices import device_of
from replaybench.training.engine.group import Turns, alone
from replaybench.training.evaluation import class_means
from replaybench.training.learner import Learner, Progress
from replaybench.training.loop import training
from replaybench.training.matching import compute_matched
from replaybench.training.run import Run
from replaybench.version import __version__


@dataclass(frozen=True)
class Output:
    result: Result
    files: dict[str, bytes]


def execute(run: Run, checkpoints: Checkpoints, save_model: bool = False) -> Output:
    with own_process_state(run.spec.threads):
        return alone(executing(run, checkpoints, save_model), device_of(run.spec.device))


def executing(run: Run, checkpoints: Checkpoints, save_model: bool) -> Turns[Output]:
    trained, to_spend = compute_matched(run) if run.spec.control == "compute-matched" else (run, None)
    learner = Learner(trained)
    checkpoints.resume(learner)
    try:
        yield from training(learner, checkpoints)
        steady = learner.test(len(learner.network.tasks), is_steady=True)
    except Diverged:
        return Output(_result(run, learner, "diverged", {}), {})
    files = _files(learner, save_model)
    result = _result(run, learner, "finished", files)
    if steady:
        result["metrics"]["steady_accuracy"] = float(np.mean([task.mean() for task in steady]))
    if len(learner.progress.curve_items) == len(learner.progress.curve):  # A format 1 checkpoint kept none.
        result["items"] = _items(learner, steady or None)
    if to_spend is not None:
        result["matched"] = {"replay_batch": trained.spec.replay_batch, "select_flops": to_spend}
    return Output(result, files)


def _items(learner: Learner, steady: list[np.ndarray] | None) -> dict[str, Any]:
    rows = [task.test for task in learner.network.tasks]

    def unpacked(tests: list[list[bytes]]) -> list[list[np.ndarray]]:
        return [
            [
                np.unpackbits(np.frombuffer(bits, np.uint8), count=len(own)) > 0
                for bits, own in zip(test, rows, strict=False)
            ]
            for test in tests
        ]

    return items.encode(rows, unpacked(learner.progress.matrix_items), unpacked(learner.progress.curve_items), steady)


def _result(run: Run, learner: Learner, status: str, files: dict[str, bytes]) -> Result:
    dataset, progress, usage = run.dataset, learner.progress, learner.source.usage
    names, device = list(dataset.class_names), learner.network.device
    return {
        "format": FORMAT,
        "id": run.id,
        "status": status,
        "spec": run.settings,
        "data": {"name": dataset.name, "kind": dataset.kind, "checksum": dataset.checksum, "class_names": names},
        "code": run.code,
        "tasks": [
            {"name": t.name, "classes": [names[c] for c in t.classes], "train": len(t.train), "test": len(t.test)}
            for t in learner.network.tasks
        ],
        "accuracy_matrix": progress.matrix,
        "curve": progress.curve,
        "metrics": _metrics(progress, bool(run.spec.eval_every)) if status == "finished" else {},
        "cost": learner.network.cost.totals,
        "replay": usage.summary() if usage and status == "finished" else None,
        "files": {name: f"files/{run.id}/{name}" for name in files},
        "versions": {
            "replaybench": __version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
            "device": device.type if run.spec.device in ("auto", "cuda") else str(device),
            "device_name": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "instruction_set": torch.backends.cpu.get_cpu_capability(),
        },
    }


def _metrics(progress: Progress, along_the_stream: bool) -> dict[str, Any]:
    of_matrix = [metrics.accuracy, metrics.forgetting, metrics.average_accuracy]
    if len(progress.matrix) > 1:
        of_matrix += [metrics.backward_transfer, metrics.forward_transfer]
    of_curve = [metrics.anytime_accuracy, metrics.worst_case_accuracy] if along_the_stream else []
    return {f.__name__: f(progress.matrix) for f in of_matrix} | {f.__name__: f(progress.curve) for f in of_curve}


def _files(learner: Learner, save_model: bool) -> dict[str, bytes]:
    dataset, usage = learner.network.dataset, learner.source.usage
    files = {name: sheet_png(grid) for name, grid in learner.source.pictures().items()}
    if usage and dataset.kind != "features" and len(rows := usage.most_replayed()):
        files["most-replayed.png"] = sheet_png(dataset.take(rows)[None])
    if save_model:
        model = learner.model_to_test()
        files["model.pt"] = _saved(model.state_dict())
        if learner.spec.predict == "ncm" and (
            means := class_means(learner.network, model, learner.source.stored_rows())
        ):
            files["class-means.pt"] = _saved({"classes": means.classes, "means": means.means})
    return files


def _saved(tensors: Mapping[str, Any]) -> bytes:
    on_host = {name: value.cpu().contiguous() if torch.is_tensor(value) else value for name, value in tensors.items()}
    torch.save(on_host, stored := io.BytesIO())
    return stored.getvalue()
