"""A user's loss or method can reach the model and the optimiser. Whatever it does there, one id has one result."""

import pytest
import torch
from streams import noisy_net, result_of, saved

from replaybench import Method, ReplayBenchError

FORWARD = 2 * (64 * 400 + 400 * 400 + 400 * 6)
BACKWARD = 2 * FORWARD - 2 * 64 * 400


class Fisher(Method):
    def end_task(self, task):
        self.model.eval()
        for batch in task.batches(10):
            self.target.loss(self.model(batch.x), batch.y).backward()


def test_what_a_task_hook_leaves_on_the_model_does_not_reach_training():
    weights = [saved(model=noisy_net, method=method).weights for method in (Fisher, "replay")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("fast_paths", [True, False])
def test_each_call_for_the_loss_sees_the_weights_as_they_are_and_is_paid_for(fast_paths):
    def sharpness_aware(step):
        first, head = step.loss(), step.optimizer.param_groups[0]["params"][-1]
        head.data[0] += 1
        (second := step.loss()).backward()
        head.data[0] -= 1
        assert first != second
        return second

    assert result_of(method=sharpness_aware, fast_paths=fast_paths)["cost"]["flops"] == 2 * 150 * (FORWARD + BACKWARD)


def test_further_backward_passes_are_paid_for():
    def thrice(step):
        loss = step.loss()
        step.set_gradient(sum(step.gradient(loss) for _ in range(3)) / 3)
        return loss

    assert result_of(method=thrice)["cost"]["flops"] == 150 * (FORWARD + 3 * BACKWARD)


@pytest.mark.parametrize("defaults", [{"optimizer": "adam"}, {"loss": "er-ace"}, {"candidates": 20}])
def test_a_parts_defaults_act_as_the_same_settings_would(defaults):
    users = result_of(method=type("Mine", (Method,), {"defaults": defaults}))
    assert users["spec"] | {"method": "replay"} == result_of(**defaults)["spec"]


@pytest.mark.parametrize(("name", "hook"), [("gradient", "gradients"), ("on_task_end", "end_task")])
def test_a_misspelt_hook_is_refused_and_a_helper_is_not(name, hook):
    members = {name: lambda self, argument: None}
    with pytest.raises(ReplayBenchError, match=f"Mine has {name}, which no step calls; did you mean {hook}"):
        result_of(method=type("Mine", (Method,), members))
    members["begin_task"] = eval(f"lambda self, task: self.{name}(task)")
    result_of(method=type("Mine", (Method,), members))


def test_a_method_that_asks_for_no_replay_gets_a_warning(caplog):
    result_of(method=lambda step: ((loss := step.new_loss()).backward(), loss)[1])
    assert "asked for no replay" in caplog.text
