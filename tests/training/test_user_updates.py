"""A user's loss or method can reach the model and the optimiser. Whatever it does there, one id has one result."""

import copy

import pytest
import torch
from streams import comparable, noisy_net, result_of, run_for, trained
from torch import nn

from replaybench import Loss, Method, ReplayBenchError
from replaybench.experiments.designer import Designer
from replaybench.running.result import execute
from replaybench.running.user_parts import from_reference
from replaybench.training.checkpoints import Checkpoints

FORWARD = 2 * (64 * 400 + 400 * 400 + 400 * 6)
BACKWARD = 2 * FORWARD - 2 * 64 * 400


class WithHead(Loss, nn.Module):
    needs_features = True

    def __init__(self):
        nn.Module.__init__(self)
        self.head = nn.Linear(16, 6)

    def new(self, step, batch):
        return super().new(step, batch) + self.target.loss(self.head(batch.features), batch.y)


class Fisher(Method):
    def end_task(self, task):
        self.model.eval()
        for batch in task.batches(10):
            self.target.loss(self.model(batch.x), batch.y).backward()


class Freezing(Method):
    def begin_task(self, task):
        if task.number:
            self.model[1].requires_grad_(False)
            self.model[2].eval()


class Hooking(Method):
    def end_task(self, task):
        self.model[1].weight.register_hook(lambda gradient: gradient / 2)


class Growing(Method):
    def end_task(self, task):
        self.model.add_module(f"extra{task.number}", nn.Linear(6, 6))


class TeacherLeftTraining(Method):
    teacher = None

    def end_task(self, task):
        self.teacher = copy.deepcopy(self.model).eval()

    def state_dict(self):
        return {"teacher": self.teacher and self.teacher.state_dict()}

    def load_state_dict(self, state):
        self.teacher = copy.deepcopy(self.model)
        self.teacher.load_state_dict(state["teacher"])


class ModuleScore(nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = {}

    def forward(self, pool, view, rng):
        self.counts |= {item: self.counts.get(item, 0) - 1 for item in pool.ids.tolist()}
        return [self.counts[item] for item in pool.ids.tolist()]


def counting_loss():
    calls = []
    return lambda step: calls.append(1) or step.new_loss() / len(calls) + step.old_loss()


@pytest.mark.parametrize(
    ("part", "warning"),
    [
        ({"loss": WithHead}, None),
        ({"method": Fisher}, None),
        ({"method": Freezing}, None),
        ({"method": Hooking}, "model changes"),
        ({"method": Growing}, None),
        ({"method": TeacherLeftTraining}, "teacher changes"),
        ({"select": ModuleScore()}, "counts changes"),
        ({"loss": counting_loss()}, "calls changes"),
    ],
)
def test_a_run_resumes_or_says_why_it_starts_again(part, warning, tmp_path, caplog):
    run, done = run_for(model=noisy_net, momentum=0.5, **part), [0]
    Designer().check([run])
    assert [warning in line for line in caplog.messages if "cannot be saved" in line] == [True] * bool(warning)
    checkpoints = {"path": tmp_path / "run.ckpt", "on_step": lambda tasks, _: done.append(tasks)}
    with pytest.raises(KeyboardInterrupt):
        execute(run, Checkpoints(**checkpoints, should_stop=lambda: done[-1] > 2.2))
    torch.rand(1)
    done.clear()
    assert comparable(execute(run, Checkpoints(**checkpoints), True)) == comparable(execute(run, Checkpoints(), True))
    assert (done[0] > 2.2) == (warning is None)


def test_a_parts_own_layer_is_seeded_and_trained(tmp_path):
    first, again, other = (
        run_for(model=noisy_net, loss=WithHead, seed=n).new_parts().loss.head.weight for n in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert not torch.allclose(trained(model=noisy_net, loss=WithHead).parts.loss.head.weight, first)
    (tmp_path / "mine.py").write_text("import torch\nlayer = torch.nn.Linear(2, 2)\n")
    assert len({(torch.rand(1), from_reference(f"{tmp_path}/mine.py:layer").checksum)[1] for _ in "ab"}) == 1


def test_what_a_task_hook_leaves_on_the_model_does_not_reach_training():
    weights = [trained(model=noisy_net, method=method).network.model.state_dict() for method in (Fisher, "replay")]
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
    users = run_for(method=type("Mine", (Method,), {"defaults": defaults}))
    assert users.settings | {"method": "replay"} == run_for(**defaults).settings


@pytest.mark.parametrize(("name", "hook"), [("gradient", "gradients"), ("on_task_end", "end_task")])
def test_a_misspelt_hook_is_refused_and_a_helper_is_not(name, hook):
    members = {name: lambda self, argument: None}
    with pytest.raises(ReplayBenchError, match=f"Mine has {name}, which no step calls; did you mean {hook}"):
        Designer().check([run_for(method=type("Mine", (Method,), members))])
    members["begin_task"] = eval(f"lambda self, task: self.{name}(task)")
    Designer().check([run_for(method=type("Mine", (Method,), members))])


def test_a_method_that_asks_for_no_replay_gets_a_warning(caplog):
    Designer().check([run_for(method=lambda step: ((loss := step.new_loss()).backward(), loss)[1])])
    assert "asked for no replay" in caplog.text
