import numpy as np
import pytest
from streams import GREY, noisy_net, recorded, result_of, saved

import replaybench
from replaybench import ReplayBenchError


def test_later_epochs_replay_but_store_nothing_twice():
    for select in ("random", "grasp"):
        run = recorded(epochs=3, memory="unbounded", select=select)
        assert len(run.steps) == 27
        assert all(old for _, old in run.steps[9:])
        assert sorted(run.stored) == list(range(90))


def test_a_share_thins_a_sorted_task_evenly_and_stores_all_that_it_trains_on():
    run = recorded(tasks="1,5", replay_share=0.5, order="given", epochs=2, memory="unbounded")
    new = np.unique(np.concatenate([new for new, _ in run.steps]))
    assert np.bincount(GREY["train"][1][new]).tolist() == [15] + [7] * 5
    assert sorted(run.stored) == new.tolist()


@pytest.mark.parametrize("settings", [{"replay_share": 0.01}, {"scenario": "blurry", "eval_every": 20}], ids=str)
def test_a_stream_too_short_for_its_settings_is_refused(settings, tmp_path):
    with pytest.raises(ReplayBenchError, match=r"too short|has \d steps"):
        replaybench.run(data=GREY, out=tmp_path, **settings)


def test_a_given_order_is_the_datas_own_and_tasks_can_have_their_own_class_counts():
    run = recorded(order="given", tasks="4,1,1")
    assert [task["classes"] for task in run.result["tasks"]] == [["0", "1", "2", "3"], ["4"], ["5"]]
    assert [row for new, _ in run.steps for row in new] == list(range(90))
    with pytest.raises(ReplayBenchError, match="adds up to 5 classes"):
        result_of(tasks=[3, 2])


@pytest.mark.parametrize("share", [0, 0.05, 0.25])
def test_every_share_trains_on_as_many_samples_and_holds_over_time(share):
    steps = recorded(tasks="2,4", batch=4, replay_share=share).steps[8:]
    replayed = [sum(map(len, old)) for _, old in steps]
    assert [len(new) + old for (new, _), old in zip(steps, replayed, strict=True)] == [4] * 15
    assert sum(replayed) == round(60 * share)


def test_a_pretrained_task_is_replayed_and_tested_but_never_trained_on():
    run, known = recorded(model=noisy_net, pretrained_tasks=1), set(range(30))
    steps, other_rate = run.steps, result_of(model=noisy_net, pretrained_tasks=1, lr=1e-30)
    assert run.result["accuracy_matrix"][0] == other_rate["accuracy_matrix"][0]
    assert len(steps) == 6
    assert not known & set(np.concatenate([new for new, _ in steps]))
    assert set(steps[0][1][0]) <= known


@pytest.mark.parametrize(
    "settings",
    [{"method": name} for name in ("ewc", "generative", "cumulative")]
    + [{"keep": "herding"}, {"select": "random:balanced"}, {"exclude_current": True}, {"replay_first_task": False}]
    + [{"loss_scale": "tasks"}, {"test_mask": "task"}, {"epochs": 2}, {"base_epochs": 1}],
    ids=str,
)
def test_what_needs_boundaries_is_refused_in_a_blurry_stream(settings):
    with pytest.raises(ReplayBenchError, match="where tasks end"):
        result_of(scenario="blurry", **settings)


def test_stored_bytes_count_samples_sums_and_what_parts_keep():
    def stored_bytes(**settings):
        return result_of(**settings)["cost"]["stored_bytes"]

    assert stored_bytes(memory=20) == 20 * (64 + 8)
    assert stored_bytes(memory=20, loss="der++") == 20 * (64 + 8 + 6 * 4)
    assert stored_bytes(method="finetune") == 0
    assert stored_bytes(method="offline", epochs=1) == 90 * (64 + 8)
    assert stored_bytes(method="ncm") == 6 * (64 + 1) * 8
    ewc = saved(method="ewc", epochs=1)
    assert ewc.result["cost"]["stored_bytes"] == 2 * sum(weight.nbytes for weight in ewc.weights.values())
