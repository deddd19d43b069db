"""How a blurry stream is dealt and measured."""

import numpy as np
import pytest
from internals import learner_for, rows_of_steps, run_for
from streams import result_of

from replaybench.analysis.items import ItemOutcomes
from replaybench.data.scenarios import placed
from replaybench.spec import Spec


def test_uneven_tasks_stay_uneven_when_thinned_and_weigh_no_class_more():
    runs = [run_for(scenario="blurry", blur="si-blurry", samples_per_task=15, seed=seed) for seed in range(8)]
    assert max(np.ptp([len(task.train) for task in run.tasks]) for run in runs) > 10
    assert all(45 <= sum(len(task.train) for task in run.tasks) < 48 for run in runs)
    assert {len(task.test) for run in runs for task in run.tasks} == {10}


def test_i_blurry_has_the_published_proportions():
    labels = np.arange(50_000) % 10
    home, task = placed(labels, labels >= 0, np.arange(10), Spec(), np.random.default_rng(0))
    counts = np.histogram2d(task, labels, (5, 10))[0]
    assert counts.sum(1).tolist() == [10_000] * 5
    assert counts[:, :5].tolist() == (5000 * np.eye(5)).tolist()
    assert np.abs(counts[:, 5:] - (100 + 4500 * np.eye(5))).max() < 40
    assert home.tolist() == [0, 1, 2, 3, 4] * 2


@pytest.mark.parametrize("blur", ["i-blurry", "si-blurry"])
def test_a_blurry_stream_loses_nothing_and_moves_only_training_samples_of_blurry_classes(blur):
    sizes = set()
    for rng in map(np.random.default_rng, range(60)):
        classes = int(rng.integers(2, 80))
        spec = Spec(tasks=int(rng.integers(1, min(classes, 9) + 1)), blur=blur, blurry_share=0.3)
        labels, order = np.arange(classes).repeat(20), rng.permutation(classes)
        is_training = np.arange(len(labels)) % 4 > 0
        home, task = placed(labels, is_training, order, spec, rng)
        assert set(home) == set(task) == set(range(spec.tasks))
        strays = task != home[labels]
        assert not strays[~is_training | np.isin(labels, order[: round(classes / 2)])].any()
        sizes.add((int(np.ptp(np.bincount(home))) > 1, bool(strays.any())))
    assert (blur == "si-blurry", True) in sizes
    assert blur == "si-blurry" or (True, True) not in sizes


def test_blurry_anytime_accuracy_is_over_the_classes_seen_so_far():
    settings = {"scenario": "blurry", "blur": "si-blurry", "blurry_share": 0.5, "eval_every": 1, "batch": 3}
    learner, points = learner_for(**settings), []
    rows, test, arrived = np.concatenate([task.test for task in learner.network.tasks]), learner.test, []
    labels, learn = learner.network.dataset.y, learner.source.learn

    def note(plan, new, old):
        assert plan.task == 0
        arrived.append(new.rows)
        learn(plan, new, old)

    def record(n_tasks):
        if len(points) < len(arrived):
            points.append(np.concatenate(test(3))[np.isin(labels[rows], labels[np.concatenate(arrived)])].mean())
        return test(n_tasks)

    learner.test, learner.source.learn = record, note
    rows_of_steps(learner)
    result = result_of(**settings)
    assert result["metrics"]["anytime_accuracy"] == pytest.approx(np.mean(points))
    items = ItemOutcomes(result)
    assert items.task_means(items.scores("anytime_accuracy")).mean() == pytest.approx(np.mean(points), abs=1e-3)
    assert result["replay"]["by_age"][1] > 0
