import json

import numpy as np
import pytest
from analysis.synthetic import by_id, result, with_items

from replaybench import metrics
from replaybench.analysis.arms import runs_of
from replaybench.analysis.items import ItemOutcomes, encode
from replaybench.analysis.measures import METRICS, figures_of
from replaybench.analysis.plan import Arm

SIZES = [13, 40, 7]


def run(seed, seen=(1, 1, 2, 2, 2, 3, 3), sizes=SIZES):
    """A result with random outcomes, and the metrics that `replaybench.metrics` gives it."""
    rng = np.random.default_rng(seed)

    def tested(tasks=None):
        return [rng.random(size) < rng.uniform(0.2, 0.9) for size in sizes[:tasks]]

    rows = np.split(np.random.default_rng(0).permutation(10 * sum(sizes))[: sum(sizes)], np.cumsum(sizes)[:-1])
    matrix, steady = [tested() for _ in sizes], tested()
    ends = {tasks: position for position, tasks in enumerate(seen)}
    curve = [matrix[tasks - 1][:tasks] if ends[tasks] == at else tested(tasks) for at, tasks in enumerate(seen)]
    accuracies = [[task.mean() for task in row] for row in matrix]
    points = [{"task": len(point) - 1, "accuracies": [task.mean() for task in point]} for point in curve]
    names = set(metrics.__all__) - {"omega"}
    figures = {
        name: getattr(metrics, name)(points if "time" in name or "worst" in name else accuracies) for name in names
    }
    return {
        "tasks": [{"test": size} for size in sizes],
        "items": json.loads(json.dumps(encode(rows, matrix, curve, steady))),
        "rows": np.concatenate(rows),
        "accuracy_matrix": accuracies,
        "metrics": figures | {"steady_accuracy": np.mean([task.mean() for task in steady])},
    }


@pytest.mark.parametrize("seen", [(1, 2, 3), (1, 1, 2, 2, 2, 3, 3)], ids=["task ends", "along the stream"])
@pytest.mark.parametrize("seed", range(3))
def test_the_items_scores_add_up_to_every_metric(seed, seen):
    result, offline = run(seed, seen), run(99)
    items = ItemOutcomes(result)
    assert items.rows.tolist() == result["rows"].tolist()
    omega = metrics.omega(result["accuracy_matrix"], np.mean(offline["accuracy_matrix"], axis=1))
    declared = figures_of(result["accuracy_matrix"], None, on_losses=False)
    for name, value in (declared | result["metrics"] | {"omega": omega}).items():
        found = items.task_means(items.scores(name, ItemOutcomes(offline))).mean()
        assert found == pytest.approx(value, abs=1e-3 if name == "anytime_accuracy" else 1e-12), name


def test_no_item_moves_the_offline_runs_own_omega():
    items = ItemOutcomes(run(0))
    assert items.scores("omega", items) == pytest.approx(1)
    assert items.scores("omega") is None


def test_the_size_does_not_grow_with_the_number_of_evaluations():
    few, many = (len(json.dumps(run(0, sorted((1, 2, 3) * each), [1000] * 3)["items"])) for each in (10, 300))
    assert many < 1.2 * few < 30_000


@pytest.mark.parametrize(
    "damage", [{"matrix": "AAAA"}, {"rows": 3}, {"rows": run(0, sizes=[5, 5, 5])["items"]["rows"]}]
)
def test_damaged_items_are_named(damage):
    result = run(0)
    with pytest.raises(ValueError, match=f"items.{next(iter(damage))}"):
        ItemOutcomes(result | {"items": result["items"] | damage})


def test_items_of_one_group_count_as_one():
    """Ten copies of each test item tell no more than the items alone."""
    rng = np.random.default_rng(0)
    skill = rng.random(40)

    def margin(copies, is_grouped):
        rows, runs = np.split(np.arange(40 * copies), 2), []
        for seed in range(5):
            right = np.repeat(np.random.default_rng(seed).random(40) < skill, copies)
            run = with_items(result(seed=seed), right)
            matrix = [[np.ones(20 * copies, bool), np.zeros(20 * copies, bool)], np.split(right, 2)]
            groups = np.repeat(np.arange(40), copies) if is_grouped else None
            runs.append(run | {"items": encode(rows, matrix, [matrix[0][:1], matrix[1]], groups=groups)})
        arm = Arm(label="random", runs=[run["id"] for run in runs])
        return runs_of(arm, by_id(runs), METRICS["accuracy"]).estimates["accuracy"].items

    alone, grouped, ungrouped = margin(1, False), margin(10, True), margin(10, False)
    assert (grouped.error, grouped.df) == pytest.approx((alone.error, alone.df))
    assert ungrouped.error < alone.error / 2
