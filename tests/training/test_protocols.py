"""The named protocols, and the settings that they brought."""

import numpy as np
import pytest
import torch
from internals import learner_for, run_for, trained
from PIL import Image
from streams import COLOUR, GREY, recorded, result_of, saved

import replaybench
from replaybench.data.repeats import rotation_origins
from replaybench.errors import ReplayBenchError
from replaybench.settings.protocols import PROTOCOLS
from replaybench.spec import checked
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.loop import train

SPLIT = {"protocol": "buzzega-split-mnist", "data": "mnist-5k"}
CIFAR = {"protocol": "buzzega-cifar100", "data": COLOUR, "tasks": 3}


def values(names, **settings):
    run = run_for(**settings)
    return tuple(run.settings[name] for name in names.split())


@pytest.mark.parametrize("name", PROTOCOLS)
def test_a_protocol_is_a_table_of_valid_settings(name):
    protocol = PROTOCOLS[name]
    lines = [line for by_memory in protocol.learners.values() for line in by_memory.values()]
    for table in (protocol.settings, protocol.quick, protocol.replay, *lines):
        assert checked(dict(table)) == table


def test_a_method_gets_its_papers_values_for_its_buffer():
    names = "lr der_alpha der_beta replay_batch loss_scale mlp_width"
    assert values(names, **SPLIT, memory=200) == (0.01, None, None, 10, "mean", 100)
    assert values(names, **SPLIT, method="der++", memory=200) == (0.03, 0.2, 1.0, 128, "sum", 100)
    assert values(names, **SPLIT, loss="der++") == (0.03, 1.0, 0.5, 10, "sum", 100)
    assert values("lr batch", **SPLIT, keep="gss") == (0.1, 128)
    assert values("lr head replay_first_task epochs", **CIFAR, method="er-ace") == (0.03, "linear", False, 50)
    assert values("lr replay_first_task", **CIFAR, loss="er-ace") == (0.03, False)
    assert values("epochs keep momentum lr_drops", **CIFAR, method="gdumb", memory=2000) == (250, "reservoir", 0, None)
    assert values("epochs lr batch", **SPLIT, method="gdumb") == (128, 0.05, 16)


def test_what_the_user_gives_wins_and_is_not_defeated():
    assert values("lr mlp_width select", **SPLIT, lr=0.5, mlp_width=7, select="mir") == (0.5, 7, "mir")
    assert values("lr", **SPLIT, optimizer="adam") == (0.001,)
    assert values("lr", protocol="online-cifar10", data=COLOUR, optimizer="adam") == (0.0005,)
    assert values("replay_batch", **SPLIT, method="der++", memory=50) == (50,)
    vandeven = {"protocol": "vandeven-mnist", "data": "mnist-5k"}
    assert values("epochs steps_per_task storing keep", **vandeven) == (None, 2000, "task-share", None)
    assert values("epochs steps_per_task keep", **vandeven, epochs=2, keep="ring") == (2, "off", "ring")
    assert values("validation", **SPLIT, evaluate_on="validation") == (0.15,)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, None),
        ({"select": "mir"}, None),
        ({"memory": 250}, "for replay with memory=250; the nearest are for 200. This run has optimizer=sgd, lr=0.01,"),
        ({"method": "er-ace"}, "no published values for er-ace. This run has optimizer=sgd, lr=0.1,"),
        ({"method": "ewc"}, "no published values for ewc. This run has optimizer=sgd, lr=0.03,"),
    ],
)
def test_values_that_are_not_the_papers_are_said_to_be_so(settings, said, caplog):
    result_of(protocol="buzzega-split-mnist", tasks=2, **settings)
    assert said in caplog.text if said else "published" not in caplog.text


def test_a_protocol_takes_a_users_parts_in_a_comparison():
    def mine(step):
        return step.new_loss() + step.old_loss()

    records = replaybench.compare(
        ["mir"], protocol="buzzega-rotated-mnist:quick", tasks=2, loss=mine, seeds=2, jobs=1, device="cpu"
    )
    assert {(each["protocol"], each["scenario"], each["lr"]) for each in records} == {
        ("buzzega-rotated-mnist:quick", "rotated", 0.2)
    }
    with pytest.raises(ReplayBenchError, match="buzzega-cifar10"):
        replaybench.run(protocol="buzega-cifar10")


@pytest.mark.parametrize("degrees", [0, 17.3, 90, 151.9])
def test_a_rotation_is_pillows(degrees):
    image = np.random.default_rng(0).integers(1, 256, (28, 20), dtype=np.uint8)
    ours = np.append(image, 0)[rotation_origins(28, 20, degrees)].reshape(28, 20)
    assert (ours != np.asarray(Image.fromarray(image).rotate(degrees))).mean() < 0.005  # Pillow has fixed-point sums.


def test_each_permuted_task_has_every_image_under_one_permutation_of_its_own():
    run = run_for(data=COLOUR, scenario="permuted", tasks=3)
    images = np.concatenate([COLOUR["train"][0], COLOUR["test"][0]]).reshape(120, 3, 64)

    def permutation(run, task):
        shown = run.dataset.take(np.concatenate([np.sort(task.train), task.test])).reshape(120, 3, 64)
        return tuple(int(np.flatnonzero((images == shown[..., [at]]).all((0, 1)))[0]) for at in range(64))

    found = {permutation(each, task) for each in (run, run.with_seed(1)) for task in each.tasks}
    assert len(found) == 6 and tuple(range(64)) not in found
    assert all(sorted(each) == list(range(64)) for each in found)
    assert len(run.dataset.x) == 120


def test_a_replayed_image_keeps_its_own_tasks_form_on_any_device():
    inputs = learner_for(data=COLOUR, scenario="rotated", tasks=3).network.inputs
    rows = np.array([5, 245, 125, 6])
    one_by_one = torch.cat([inputs.x(rows[[at]]) for at in range(4)])
    assert torch.equal(inputs.x(rows), one_by_one) and not torch.equal(one_by_one[0], one_by_one[1])
    inputs.keep_on_device()
    assert torch.equal(inputs.x(torch.from_numpy(rows)), one_by_one)


def test_small_test_sets_of_a_repeated_stream_take_the_images_in_turn():
    run = run_for(scenario="permuted", tasks=3, test_per_task=10)
    assert sorted(run.dataset.groups[np.concatenate([task.test for task in run.tasks])]) == list(range(90, 120))


def test_shared_labels_number_the_classes_within_each_task():
    settings = {"scenario": "shared-labels", "tasks": 3, "class_order": "5,0,1,2,3,4"}
    run = run_for(**settings)
    labels = np.concatenate([GREY["train"][1], GREY["test"][1]])
    assert (run.dataset.y == np.array([1, 0, 1, 0, 1, 0])[labels]).all()
    assert [set(labels[task.train]) for task in run.tasks] == [{5, 0}, {1, 2}, {3, 4}]
    assert saved(**settings).weights["head.weight"].shape == (2, 400)


def test_the_seed_reorders_all_tasks_or_the_later_ones():
    def orders(shuffle):
        run = run_for(tasks=3, shuffle_tasks=shuffle)
        return {tuple(task.classes[0] for task in run.with_seed(seed).tasks) for seed in range(30)}

    assert orders("later") == {(0, 2, 4), (0, 4, 2)}
    assert len(orders("all")) == 6


def test_a_pooled_test_weighs_every_sample_alike():
    run = run_for(tasks="4,1,1", pooled_test=True)
    assert [len(task.test) for task in run.tasks] == [10] * 3
    assert sorted(np.concatenate([task.test for task in run.tasks])) == list(range(90, 120))
    assert all(len(set(run.dataset.y[task.test])) == 6 for task in run.tasks)


@pytest.mark.parametrize("steps", [2, 3, 7])
def test_a_task_lasts_its_steps_and_stores_each_sample_that_arrived_once(steps):
    run = recorded(tasks=3, steps_per_task=steps)
    arrived = [row for rows, _ in run.steps for row in rows]
    assert len(run.steps) == 3 * steps
    assert sorted(run.stored) == sorted(set(arrived))


def test_held_out_samples_cost_no_steps():
    assert trained(method="bic", tasks=3, memory=40, steps_per_task=7, held_out_share=0.5).progress.steps == 21


def test_every_epoch_can_feed_the_buffer():
    assert sorted(recorded(tasks=3, epochs=2, storing="every-epoch").stored) == sorted([*range(90)] * 2)


def test_a_task_share_is_even_and_arrives_at_the_tasks_end():
    run = recorded(tasks=3, memory=12, replay_batch=12, storing="task-share")
    assert np.bincount(GREY["train"][1][run.stored]).tolist() == [2] * 6
    assert [sum(map(len, old)) for _, old in run.steps] == [0] * 3 + [4] * 3 + [8] * 3


def test_the_rate_drops_within_each_task():
    learner, rates = learner_for(tasks=2, batch=45, epochs=4, lr_drops="1,3"), []
    learn = learner.source.learn
    learner.source.learn = lambda *given: rates.append(learner.network.optimizer.param_groups[0]["lr"]) or learn(*given)
    train(learner, Checkpoints())
    assert rates == pytest.approx([0.1, 0.01, 0.01, 0.001] * 2)


def test_colours_are_scaled_as_given_and_a_shift_can_bring_in_black():
    scale = {"pixel_mean": "0.2,0.4,0.6", "pixel_std": [0.1, 0.2, 0.4]}
    inputs = learner_for(data=COLOUR, crop=2, crop_fill="black", **scale).network.inputs
    pixels = COLOUR["train"][0][0, :, 0, 0] / 255
    shifted = inputs.batch(np.array([0]), {"corners": np.zeros((2, 1), np.int64)}).x[0]
    assert shifted[:, 0, 0].tolist() == pytest.approx([-2, -2, -1.5])
    assert shifted[:, 2, 2].tolist() == pytest.approx((pixels - [0.2, 0.4, 0.6]) / [0.1, 0.2, 0.4], abs=1e-5)


def test_widths_and_xaviers_weights():
    mlp = learner_for(mlp_width=100, mlp_init="xavier").network.model
    assert mlp.second.weight.abs().max().item() == pytest.approx((6 / 200) ** 0.5, rel=0.01)
    assert not mlp.head.bias.any()
    full = learner_for(data=COLOUR, resnet_width=64).network.model
    assert sum(weight.numel() for weight in full.parameters()) == 11_173_962 - 4 * 513  # Ten classes give 11,173,962.
    columns = saved(method="progressive", test_mask="task", mlp_width=5).weights
    assert columns["columns.2.own.second.weight"].shape == (5, 5)


def test_one_run_gives_class_and_task_incremental_accuracy():
    settings = {"data": "mnist-5k", "method": "finetune", "samples_per_task": 50, "mlp_width": 20}
    both = result_of(**settings, test_within_tasks=True)["metrics"]
    assert both["accuracy"] == result_of(**settings)["metrics"]["accuracy"]
    assert both["task_incremental_accuracy"] == pytest.approx(
        result_of(**settings, test_mask="task")["metrics"]["accuracy"]
    )
    assert both["task_incremental_accuracy"] > both["accuracy"]
    with pytest.raises(ReplayBenchError, match="needs test_within_tasks=true"):
        replaybench.compare("mir", data=GREY, metric="task_incremental")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scenario": "shared-labels", "tasks": 4}, "equally many classes"),
        ({"scenario": "rotated", "data": (np.eye(40), np.arange(40) % 2)}, "needs images"),
        ({"lr_drops": 3, "epochs": 3}, "lr_drops has no effect with epochs=3"),
        ({"lr_drops": "a"}, "lr_drops should be"),
        ({"steps_per_task": 3, "epochs": 2}, "epochs has no effect with steps_per_task"),
        ({"storing": "task-share", "keep": "ring"}, "keep has no effect with storing=task-share"),
        ({"pixel_mean": "0,0,0"}, "no effect on grey images"),
        ({"pixel_std": "1,0,1"}, "three numbers above 0"),
        ({"resnet_width": 64}, "no effect with model mlp"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(ReplayBenchError, match=message):
        result_of(**settings)
