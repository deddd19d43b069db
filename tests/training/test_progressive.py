import copy

import pytest
import torch
from internals import learner_for
from streams import COLOUR, REGRESSION, noisy_net, result_of

from replaybench import ReplayBenchError
from replaybench.methods.progressive import Column, Columns
from replaybench.models.classifiers import MLP
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.loop import train

PROGRESSIVE = {"method": "progressive", "test_mask": "task"}


def test_a_third_column_by_hand():
    model = Columns(lambda: MLP((1,), 1), 1)
    model.columns = torch.nn.ModuleList(Column(MLP((1,), 1, width=1), earlier) for earlier in range(3))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_({"bias": 0, "scale": 0.5, "weight": 2}[name.split(".")[-1]])
        # An adapter gives 2 ReLU(2 * 0.5 * the sum of its inputs), and every first layer 2.
        # Second layers: 4, 4 + 2 * 2 = 8, and 4 + 2 * (2 + 2) = 12. Heads: 8, 16 + 2 * 4, and 24 + 2 * (4 + 8).
        assert [model(torch.ones(1, 1), task).item() for task in range(3)] == [8, 24, 48]
        model.columns[2].into_head.reduce.weight.neg_()
        assert model(torch.ones(1, 1), 2).item() == 24


@pytest.mark.parametrize("settings", [{"momentum": 0.9, "weight_decay": 0.1}, {"optimizer": "adamw"}])
def test_only_the_tasks_own_column_moves(settings):
    learner = learner_for(**PROGRESSIVE, **settings, scenario="instance", tasks=3)
    model, x = learner.network.model, learner.network.inputs.x(learner.network.tasks[0].test)
    stages = [copy.deepcopy(model)]
    train(learner, Checkpoints(on_step=lambda done, _: done % 1 or stages.append(copy.deepcopy(model))))
    assert len(stages) == 4
    for task in range(3):
        before, after = stages[task].state_dict(), stages[task + 1].state_dict()
        moved = {name for name in before if not torch.equal(before[name], after[name])}
        assert moved == {name for name in before if name.startswith(f"columns.{task}.")}
        assert torch.equal(stages[task + 1](x), model(x, task))
        assert len({row[task] for row in learner.progress.matrix[task:]}) == 1


def test_the_first_column_starts_as_any_other_methods_network():
    first, plain = learner_for(**PROGRESSIVE).network.model.columns[0].own, learner_for().network.model
    torch.testing.assert_close(first.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_each_task_is_tested_on_its_own_column():
    learner = learner_for(**PROGRESSIVE, scenario="instance", tasks=3)
    for label, column in enumerate(learner.network.model.columns):
        column.own.head.bias.data[label] = 100
    for label, (task, outcomes) in enumerate(zip(learner.network.tasks, learner.test(3), strict=True)):
        assert outcomes.tolist() == (learner.network.inputs.labels(task.test) == label).tolist()


def test_flops_and_bytes_grow_with_the_columns():
    first, second, head = 64 * 400, 400 * 400, 400 * 6

    def multiplications(earlier):
        frozen = sum(first + second + (n + 1) * second * (n > 0) for n in range(earlier))
        adapters = (2 * earlier * second + second + head) * (earlier > 0)
        # A trained layer also needs its weights' gradient and, unless it reads the sample, its input's.
        return frozen + 2 * first + 3 * (second + head + adapters)

    cost = result_of(**PROGRESSIVE)["cost"]
    assert cost["flops"] == 2 * 30 * sum(map(multiplications, range(3)))
    column, adapters = first + second + head + 806, [2 * n * second + second + head + 2 for n in (1, 2)]
    assert cost["stored_bytes"] == 4 * (2 * column + sum(adapters))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"test_mask": None}, "set test_mask=task"),
        ({"test_mask": "seen"}, "set test_mask=task"),
        ({"test_mask": None, "scenario": "blurry"}, "blurry stream"),
        ({"data": COLOUR}, "not of resnet18; set model=mlp"),
        ({"model": noisy_net}, "set model=mlp"),
        ({"head": "cosine"}, "set head=linear"),
        ({"precision": "bf16"}, "set precision=float32"),
        ({"base_epochs": 1}, "in place of base_epochs"),
        ({"scenario": "instance", "tasks": 33}, "at most 32 tasks"),
        ({"data": REGRESSION, "target": "regression"}, "needs classes"),
    ],
)
def test_what_it_cannot_serve_is_refused(settings, reason):
    with pytest.raises(ReplayBenchError, match=reason):
        result_of(**PROGRESSIVE | settings)
