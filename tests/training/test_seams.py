"""What a paper's method needs of a run, through public names."""

import copy

import pytest
import torch
from streams import GREY, saved
from torch import nn

import replaybench
from replaybench import Loss, Method, ReplayBenchError

SMALL = {"data": GREY, "memory": 20, "samples_per_task": 20}


def small_net(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, classes))


class Scaled(Loss):
    def __init__(self, alpha=1.0, temperature=1, momentum=0.5):
        self.factor = alpha / temperature * momentum

    def old(self, step, batch):
        return self.factor * super().old(step, batch)


def test_a_constructors_keywords_are_settings_and_part_of_the_id():
    default, same, other = (
        replaybench.run(**SMALL, loss=Scaled, **more) for more in ({}, {"alpha": 1}, {"alpha": 0.3})
    )
    assert default["id"] == same["id"] != other["id"]
    assert (default["spec"]["alpha"], other["spec"]["alpha"], other["spec"]["temperature"]) == (1, 0.3, 1)
    by_object = saved(**SMALL, loss=Scaled(alpha=0.5, temperature=2.5)).weights
    torch.testing.assert_close(saved(**SMALL, loss=Scaled, alpha="0.5", temperature=2.5).weights, by_object)


def test_a_setting_that_the_run_uses_is_not_a_parts_keyword():
    torch.testing.assert_close(
        saved(**SMALL, loss=Scaled, momentum=0.9).weights, saved(**SMALL, loss=Scaled(), momentum=0.9).weights
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpah": 1}, "unknown setting 'alpah'; did you mean 'alpha'"),
        ({"alpha": "much"}, "alpha should be like its default, 1.0"),
        ({"alpha": [1]}, "alpha should be a number"),
    ],
)
def test_a_bad_keyword_is_refused(settings, message):
    with pytest.raises(ReplayBenchError, match=message):
        replaybench.run(**SMALL, loss=Scaled, **settings)


def test_a_method_decides_how_to_predict():
    class Constant(Method):
        def predict(self, model, x):
            return torch.eye(6)[[2] * len(x)]

    result = replaybench.run(**SMALL, method=Constant)
    assert result["accuracy_matrix"][-1] == [0, 0.5, 0] and result["spec"]["predict"] is None
    with pytest.raises(ReplayBenchError, match="must return a row of scores for each of 2 samples"):
        replaybench.run(**SMALL, method=type("Bad", (Method,), {"predict": lambda self, model, x: model(x).argmax(1)}))


def test_hooks_read_the_buffer_and_steps_know_their_epoch_and_get_new_views():
    class Looking(Method):
        def begin_task(self, task):
            labels = {label for batch in task.stored(7) for label in batch.labels.tolist()}
            assert task.classes.tolist() == [2 * task.number, 2 * task.number + 1]
            assert labels == set(range(2 * task.number)) and all(len(batch) <= 7 for batch in task.stored(7))

        def gradients(self, step):
            first, second = step.augmented(step.new), step.augmented(step.new)
            assert torch.equal(first.y, step.new.y) and not torch.equal(first.x, second.x)
            return super().gradients(step) * (1 if step.epoch < 2 else torch.nan)

    plain, looking = (replaybench.run(**SMALL, crop=2, epochs=2, **more) for more in ({}, {"method": Looking}))
    assert looking["accuracy_matrix"] == plain["accuracy_matrix"]
    assert replaybench.run(**SMALL, crop=2, epochs=3, method=Looking)["status"] == "diverged"


class Grows(Method):
    def begin_task(self, task):
        if task.number == 1:
            self.model[3] = nn.Linear(16, 6)
            nn.init.zeros_(self.model[3].weight)

    def end_task(self, task):
        if task.number == 1:
            self.model.append(nn.Linear(6, 6, bias=False))
            nn.init.eye_(self.model[4].weight)


@pytest.mark.parametrize("settings", [{"momentum": 0.5}, {"average": 0.5}])
def test_layers_that_a_hook_adds_are_trained(settings):
    weights = saved(**SMALL, model=small_net, method=Grows, **settings).weights
    assert weights["3.weight"].any() and not torch.equal(weights["4.weight"], torch.eye(6))


def test_layers_that_a_step_adds_are_refused():
    def grows(step):
        (loss := step.loss()).backward()
        return loss

    class Late(Method):
        def gradients(self, step):
            self.model.extra = nn.Parameter(torch.ones(1))
            return grows(step)

    with pytest.raises(ReplayBenchError, match="which nothing would train"):
        replaybench.run(**SMALL, method=Late)


def test_a_member_that_the_run_relies_on_is_not_changed_in_silence():
    class Target(Method):
        def end_task(self, task):
            self.target = copy.deepcopy(self.model)

    with pytest.raises(ReplayBenchError, match=r"changes self\.target, which the run relies on"):
        replaybench.run(**SMALL, method=Target)
