import numpy as np
import pytest
import torch
from internals import learner_for
from streams import COLOUR, REGRESSION, noisy_net, result_of

import replaybench
from replaybench.analysis.items import ItemOutcomes
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.loop import train
from replaybench.training.steady import snapshot_steps

_Y = np.arange(600) % 6
OVERLAPPING = np.random.default_rng(0).normal(size=(600, 6)) + 1.5 * np.eye(6)[_Y], _Y
JITTERY = {"data": OVERLAPPING, "samples_per_task": 30, "model": noisy_net, "batch": 3, "lr": 0.05}


def test_twenty_snapshots_are_spread_over_the_last_two_fifths_of_a_task():
    assert snapshot_steps(100) == list(range(62, 101, 2))
    assert snapshot_steps(10) == [7] * 5 + [8] * 5 + [9] * 5 + [10] * 5
    assert snapshot_steps(1) == [1] * 20


@pytest.mark.parametrize(
    "settings",
    [{}, {"average": 0.3}, {"predict": "ncm"}, {"reestimate_norm": True}, {"data": REGRESSION, "target": "regression"}],
    ids=str,
)
def test_steady_is_the_mean_of_what_the_final_test_would_give_at_those_steps(settings):
    """A task of ten steps puts five snapshots on each of its last four, which then test every item."""
    is_loss = "target" in settings
    settings = JITTERY | settings
    learner, tests = learner_for(**settings), []
    train(learner, Checkpoints(on_step=lambda *_: tests.append(np.concatenate(learner.test(3)))))
    tests, result = np.array(tests[-4:], float), result_of(**settings)
    found = ItemOutcomes(result).scores("steady_loss" if is_loss else "steady_accuracy")
    # Of five snapshots in a row, one tests the same slice as another, so each item counts twice at one of the steps.
    possible = (tests.sum(0) + tests) / 5
    assert np.isclose(found, possible, atol=1e-3).any(0).all()
    assert not np.allclose(found, tests[-1], atol=1e-3)


def test_steady_accuracy_sees_what_scoring_does_to_batch_norm():
    settings = {"data": COLOUR, "tasks": 2, "batch": 5}
    plain, placebo = (
        replaybench.run(**settings, **more) for more in ({}, {"select": "placebo", "scoring_norm": "update"})
    )
    assert plain["items"]["steady_accuracy"] != placebo["items"]["steady_accuracy"]


class Negates(replaybench.Method):
    def end_task(self, task):
        if task.is_last:
            self.model[-1].weight.data.neg_()


class AddsAHook(replaybench.Method):
    def end_task(self, task):
        if task.is_last:
            self.model.register_forward_hook(lambda module, inputs, logits: logits + 5 * (torch.arange(6) < 2))


class Decays(replaybench.Method):
    def apply(self, step):
        step.optimizer.step()
        step.optimizer.param_groups[0]["lr"] *= 0.999


@pytest.mark.parametrize(
    "settings",
    [
        {"method": Negates},
        {"method": AddsAHook},
        {"method": Decays},
        {"review": 0.1},
        {"keep": "herding", "predict": "ncm", "memory": 30},
        {"order": "given"},
        {"method": "gdumb", "epochs": 2},
        {"method": "offline", "epochs": 1},
    ],
    ids=lambda settings: "-".join(getattr(value, "__name__", str(value)) for value in settings.values()),
)
def test_steady_is_the_final_figure_where_snapshots_would_misjudge_the_run(settings):
    items = ItemOutcomes(replaybench.run(**JITTERY, **settings))
    assert np.array_equal(items.scores("steady_accuracy"), items.scores("accuracy"))


def test_a_part_that_leaves_the_model_alone_at_the_end_keeps_its_snapshots():
    class Looks(replaybench.Method):
        def end_task(self, task):
            self.model.eval()(next(task.batches(4)).x)

    plain, looking = (replaybench.run(**JITTERY, **more) for more in ({}, {"method": Looks}))
    assert looking["items"] == plain["items"]
    assert plain["metrics"]["steady_accuracy"] != plain["metrics"]["accuracy"]


def test_a_large_test_set_is_tested_once_in_all():
    y = np.arange(5400) % 4
    x = np.random.default_rng(0).normal(size=(5400, 4)) + np.eye(4)[y]
    result = replaybench.run(data={"train": (x[:300], y[:300]), "test": (x[300:], y[300:])})
    assert set(ItemOutcomes(result).scores("steady_accuracy")) == {0, 1}
    assert result["metrics"]["steady_accuracy"] != result["metrics"]["accuracy"]


@pytest.mark.parametrize("settings", [{"eval_every": 2}, {"method": "offline", "patience": 1}, {"test_per_task": 1}])
def test_a_results_items_add_up_to_its_metrics(settings):
    result = result_of(model=noisy_net, class_order="seeded", **settings)
    items = ItemOutcomes(result)
    assert "steady_accuracy" in result["metrics"]
    for metric, value in result["metrics"].items():
        assert items.task_means(items.scores(metric)).mean() == pytest.approx(value, abs=1e-3)
