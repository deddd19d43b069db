import numpy as np
import pytest
from streams import GREY, learner_for, noisy_net, result_of, rows_of_steps, run_for, trained

import replaybench
from replaybench import ReplayBenchError
from replaybench.analysis.items import ItemOutcomes
from replaybench.data.scenarios import placed
from replaybench.spec import Spec


def test_later_epochs_replay_but_store_nothing_twice():
    for select in ("random", "grasp"):
        learner = learner_for(epochs=3, memory="unbounded", select=select)
        steps = rows_of_steps(learner)
        assert len(steps) == 27
        assert all(old for _, old in steps[9:])
        assert sorted(learner.source.stored_rows()) == list(range(90))


def test_a_share_thins_a_sorted_task_evenly_and_stores_all_that_it_trains_on():
    learner = learner_for(tasks="1,5", replay_share=0.5, order="given", epochs=2, memory="unbounded")
    new = np.unique(np.concatenate([new for new, _ in rows_of_steps(learner)]))
    assert np.bincount(learner.network.dataset.y[new]).tolist() == [15] + [7] * 5
    assert sorted(learner.source.stored_rows()) == new.tolist()


@pytest.mark.parametrize("settings", [{"replay_share": 0.01}, {"scenario": "blurry", "eval_every": 20}], ids=str)
def test_a_stream_too_short_for_its_settings_is_refused(settings, tmp_path):
    with pytest.raises(ReplayBenchError, match=r"too short|has \d steps"):
        replaybench.run(data=GREY, out=tmp_path, **settings)


def test_uneven_tasks_stay_uneven_when_thinned_and_weigh_no_class_more():
    runs = [run_for(scenario="blurry", blur="si-blurry", samples_per_task=15, seed=seed) for seed in range(8)]
    assert max(np.ptp([len(task.train) for task in run.tasks]) for run in runs) > 10
    assert all(45 <= sum(len(task.train) for task in run.tasks) < 48 for run in runs)
    assert {len(task.test) for run in runs for task in run.tasks} == {10}


def test_a_given_order_is_the_datas_own_and_tasks_can_have_their_own_class_counts():
    tasks = run_for(order="given", tasks="4,1,1").tasks
    assert [task.classes.tolist() for task in tasks] == [[0, 1, 2, 3], [4], [5]]
    assert np.concatenate([task.train for task in tasks]).tolist() == list(range(90))
    with pytest.raises(ReplayBenchError, match="adds up to 5 classes"):
        run_for(tasks=[3, 2]).tasks  # noqa: B018


@pytest.mark.parametrize("share", [0, 0.05, 0.25])
def test_every_share_trains_on_as_many_samples_and_holds_over_time(share):
    steps = rows_of_steps(learner_for(tasks="2,4", batch=4, replay_share=share))[8:]
    replayed = [sum(map(len, old)) for _, old in steps]
    assert [len(new) + old for (new, _), old in zip(steps, replayed, strict=True)] == [4] * 15
    assert sum(replayed) == round(60 * share)


def test_a_pretrained_task_is_replayed_and_tested_but_never_trained_on():
    learner = learner_for(model=noisy_net, pretrained_tasks=1)
    untouched, known = [task.mean() for task in learner.test(3)], set(learner.network.tasks[0].train)
    steps = rows_of_steps(learner)
    assert learner.progress.matrix[0] == untouched
    assert len(steps) == 6
    assert not known & set(np.concatenate([new for new, _ in steps]))
    assert set(steps[0][1][0]) <= known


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


@pytest.mark.parametrize(
    "settings",
    [{"method": name} for name in ("ewc", "generative", "cumulative")]
    + [{"keep": "herding"}, {"select": "random:balanced"}, {"exclude_current": True}, {"replay_first_task": False}]
    + [{"loss_scale": "tasks"}, {"test_mask": "task"}, {"epochs": 2}, {"base_epochs": 1}],
    ids=str,
)
def test_what_needs_boundaries_is_refused_in_a_blurry_stream(settings):
    with pytest.raises(ReplayBenchError, match="where tasks end"):
        run_for(scenario="blurry", **settings)


def test_stored_bytes_count_samples_sums_and_what_parts_keep():
    assert trained(memory=20).stored_bytes() == 20 * (64 + 8)
    assert trained(memory=20, loss="der++").stored_bytes() == 20 * (64 + 8 + 6 * 4)
    assert trained(method="finetune").stored_bytes() == 0
    assert trained(method="offline", epochs=1).stored_bytes() == 90 * (64 + 8)
    assert trained(method="ncm").stored_bytes() == 6 * (64 + 1) * 8
    ewc = trained(method="ewc", epochs=1)
    assert ewc.stored_bytes() == 2 * sum(weight.nbytes for weight in ewc.network.model.parameters())
