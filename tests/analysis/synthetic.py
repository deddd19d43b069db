"""Results and plans in the stored format, with figures that a test chooses."""

import json

import numpy as np

from replaybench.analysis.items import encode
from replaybench.analysis.measures import figures_of
from replaybench.analysis.plan import Arm, Plan, Section
from replaybench.analysis.summary import summarise


def result(select="random", seed=0, accuracy=0.8, tasks=2, classes=("a", "b", "c", "d"), code=None, **settings):
    """A run whose last row averages `accuracy`. An accuracy of None makes it a diverged run."""
    finished = accuracy is not None
    matrix = [
        [accuracy if row == tasks - 1 else 1.0 * (column <= row) for column in range(tasks)]
        for row in range(tasks if finished else 0)
    ]
    spec = {"data": "toy", "method": "replay", "select": select, "seed": seed, "control": None, "preset": None}
    spec |= {"memory": 500, "lr": 0.1, "evaluate_on": "test", "root": None, "tasks": tasks} | settings
    name = json.dumps([spec, code]).encode().hex()
    return {
        "format": 3,
        "id": f"seed{seed}-{int(name, 16) % (2**61 - 1):x}",
        "status": "finished" if finished else "diverged",
        "spec": spec,
        "data": {"name": spec["data"], "kind": "images", "checksum": spec["data"] * 4, "class_names": list(classes)}
        | {"columns": {}, "notes": []},
        "revisions": {},
        "files_read": {},
        "code": code or {},
        "tasks": [
            {"name": f"task {task + 1}", "classes": list(classes[task::tasks]), "train": 100, "test": 50}
            for task in range(tasks)
        ],
        "accuracy_matrix": matrix,
        "curve": _curve(matrix, "accuracies"),
        "metrics": figures_of(matrix, None, False) | {"accuracy": accuracy} if finished else {},
        "cost": {"train_s": 2.0 + seed, "select_s": 0.5, "eval_s": 0.1, "flops": 3 * 10**10, "select_flops": 0},
        "replay": {
            "by_class": [10 * (index + 1) for index in range(len(classes))],
            "by_age": [10 * (tasks - age) for age in range(tasks)],
            "evenness": 0.7,
            "never_replayed": 0.1,
            "most_replayed": [{"row": 3, "label": classes[0], "count": 9}, {"row": 5, "label": classes[1], "count": 7}],
        },
        "files": {},
        "versions": {"replaybench": "0.1.0", "torch": "2", "numpy": "2", "python": "3", "device": "cpu"},
    }


def with_items(run, right, order=None):
    """The run as one that ends with these items right. They are dealt to its two tasks in `order`."""
    rows = np.split(np.arange(len(right)) if order is None else order, 2)
    last = [right[task] for task in rows]
    matrix = [[np.ones_like(last[0]), np.zeros_like(last[1])], last]
    run["accuracy_matrix"] = [[float(task.mean()) for task in row] for row in matrix]
    run["curve"] = _curve(run["accuracy_matrix"], "accuracies")
    run["tasks"] = [task | {"test": len(right) // 2} for task in run["tasks"]]
    run["metrics"] = {"accuracy": float(right.mean()), "forgetting": float(1 - last[0].mean()) / 2}
    return run | {"items": encode(rows, matrix, [matrix[0][:1], last])}


def with_losses(run, before, after):
    """The run as one on losses: `before` and `after` its last task, each with a row of items for each of two tasks."""
    items = [list(np.float32(losses)) for losses in (before, after)]
    matrix = [[float(task.mean()) for task in row] for row in items]
    rows = np.split(np.arange(np.size(after)), 2)
    return {key: value for key, value in run.items() if key != "accuracy_matrix"} | {
        "tasks": [task | {"test": len(rows[0])} for task in run["tasks"]],
        "measure": "loss per token",
        "loss_matrix": matrix,
        "curve": _curve(matrix, "losses"),
        "metrics": figures_of(matrix, None, True),
        "items": encode(rows, items, [items[0][:1], items[1]]),
    }


def _curve(matrix, key):
    return [{"samples": 100 * (task + 1), "task": task, key: row[: task + 1]} for task, row in enumerate(matrix)]


def by_id(runs):
    return {run["id"]: run for run in runs}


def comparison(accuracies, baseline="random", bound=None, section=(), **settings):
    """A plan and its results from {label or (label, control): accuracy per seed}. "missing" is planned but absent."""
    arms, runs = [], []
    for key, values in accuracies.items():
        select, control = key if isinstance(key, tuple) else (key, None)
        arm_runs = [
            with_items(result(select, seed, control=control, **settings), value)
            if isinstance(value, np.ndarray)
            else result(select, seed, 0.5 if value == "missing" else value, control=control, **settings)
            for seed, value in enumerate(values)
        ]
        runs += [run for run, value in zip(arm_runs, values, strict=True) if not isinstance(value, str)]
        label, explains = (f"{select}, {control}", select) if control else (select, None)
        arms.append(
            Arm(
                label=label,
                runs=[run["id"] for run in arm_runs],
                explains=explains,
                control=control,
                bound=label == bound,
            )
        )
    section = Section(title="Toy", baseline=baseline, arms=arms, **dict(section))
    return Plan(title="A comparison", command="replaybench compare --data toy", sections=[section]), by_id(runs)


def summary(accuracies, baseline="random", **settings):
    return summarise(*comparison(accuracies, baseline, **settings))[0]


def write_folder(folder, plan, results):
    (folder / "runs").mkdir(parents=True, exist_ok=True)
    for run in results.values():
        (folder / "runs" / f"{run['id']}.json").write_text(json.dumps(run))
    if plan:
        (folder / "plan.json").write_text(plan.model_dump_json())
    return folder
