"""The protocol's details, which show only from inside a run: its inputs, candidates and prices."""

import copy

import numpy as np
import pytest
import torch
from internals import learner_for, rows_of_steps, run_for, trained
from streams import COLOUR, GREY
from torch import nn
from torch.nn.functional import cross_entropy
from training.test_user_models import Recurrent

from replaybench.memory.drawing import Drawing
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.flops import prices_of
from replaybench.training.inputs import moments_so_far
from replaybench.training.loop import train
from replaybench.training.network import initial_model
from replaybench.training.step import step


def weights(learner):
    return learner.network.model.state_dict()


@pytest.mark.parametrize(
    "settings", [{}, {"model": "resnet18", "samples_per_task": 10, "tasks": 2, "fast_paths": False}]
)
def test_the_loop_is_the_protocol_written_out(settings):
    learner = learner_for(memory=20, **settings)
    model = copy.deepcopy(learner.network.model)
    draws = rows_of_steps(learner)

    data, optimizer = learner.network.dataset, torch.optim.SGD(model.parameters(), 0.1)
    x, y = torch.tensor(data.take(slice(None))) / 255, torch.tensor(data.y).long()
    assert np.array_equal(
        np.concatenate([new for new, _ in draws]), np.hstack([t.train for t in learner.network.tasks])
    )
    for new, old in draws:
        task = next(number for number, each in enumerate(learner.network.tasks) if new[0] in each.train)
        assert len(new) == 10
        loss = cross_entropy(model(x[new]), y[new])
        if task == 0:
            assert not old
        else:
            (old,) = old
            assert 0 < len(set(old)) == len(old) <= 10
            assert y[old].max() < learner.network.tasks[task].classes.min()
            loss = loss + cross_entropy(model(x[old]), y[old])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.testing.assert_close(weights(learner), model.state_dict())
    model.eval()
    last_row = [(model(x[t.test]).argmax(1) == y[t.test]).double().mean().item() for t in learner.network.tasks]
    assert learner.progress.matrix[-1] == pytest.approx(last_row)


def test_strategies_share_weights_stream_buffer_and_candidates(monkeypatch):
    draw = Drawing.candidates

    def history(select):
        learner, candidates = learner_for(select=select, memory=25, candidates=12), []
        start = copy.deepcopy(weights(learner))

        def watching(*arguments):
            pool = draw(*arguments)
            candidates.append(pool.ids.tolist())
            return pool

        monkeypatch.setattr(Drawing, "candidates", watching)
        train(learner, Checkpoints())
        return start["first.weight"].tolist(), learner.source.stored_rows().tolist(), candidates

    reference = history("random")
    assert len(reference[2]) == 6
    for select in ("entropy:easy", "bald", "kmeans", "mir", "aser"):
        assert history(select) == reference


def test_folded_batch_norm_gives_the_same_logits():
    model = trained(data=COLOUR, tasks=2, samples_per_task=10).network.model.eval()
    plain = learner_for(data=COLOUR, fast_paths=False).network.model.eval()
    plain.load_state_dict(model.state_dict())
    x = torch.randn(5, 3, 8, 8)
    torch.testing.assert_close(model(x), plain(x), rtol=1e-4, atol=1e-4)


def test_features_are_standardised_by_the_first_task():
    x, y = GREY["train"]
    learner = learner_for(data=(x.reshape(len(x), -1) * 1000.0 + 5e4, y))
    train(learner, Checkpoints())
    seen = learner.network.inputs.x(learner.network.tasks[0].train)
    torch.testing.assert_close(seen.mean(0), torch.zeros(64), atol=1e-4, rtol=0)
    torch.testing.assert_close(seen.std(0, correction=0), torch.ones(64))


def test_inputs_are_scaled_as_the_protocol_says():
    for data, low in ((GREY, 0), (COLOUR, -1)):
        learner = learner_for(data=data)
        pixels = torch.tensor(learner.network.dataset.take(slice(3))) / 255
        torch.testing.assert_close(learner.network.inputs.x(np.arange(3)), low + (1 - low) * pixels)


def test_default_sizes_follow_the_protocol(real_data):
    mnist, cifar = (run_for(data=name, root=str(real_data)) for name in ("mnist", "cifar10"))
    assert [len(task.train) for task in mnist.tasks] == [1000] * 5
    assert {(len(task.train), len(task.validation), len(task.test)) for task in cifar.tasks} == {(9750, 250, 2000)}
    assert sum(weight.numel() for weight in initial_model(cifar).parameters()) == 1_094_750
    assert initial_model(cifar).replay_features(torch.zeros(2, 3, 32, 32)).shape == (2, 80)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_cuda_step_of_random_replay_does_not_wait_for_the_device():
    learner = trained(device="cuda")
    learner.progress.task = 2
    schedule = learner.begin_task()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(learner, schedule, schedule.rows[:10])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert learner.progress.steps == 10


def test_the_moments_are_those_of_all_rows_so_far():
    x = np.random.default_rng(0).normal(size=(400, 4))
    tasks = np.split(x * np.repeat([1, 100], 200)[:, None] + 1e4, [10, 250])
    expected = [[rows.mean(0), rows.std(0)] for rows in (np.concatenate(tasks[:count]) for count in (1, 2, 3))]
    np.testing.assert_allclose(moments_so_far(tasks), expected, rtol=1e-6)


def test_grouped_convolutions_and_recurrent_layers_are_priced():
    grouped = nn.Sequential(nn.Conv2d(1, 16, 1), nn.Conv2d(16, 16, 3, padding=1, groups=16))
    first, depthwise = 2 * 64 * 16, 2 * 64 * 16 * 9
    pair = torch.zeros(2, 1, 8, 8)
    assert prices_of(grouped, pair) == {"forward": first + depthwise, "training": 2 * first + 3 * depthwise}
    assert prices_of(Recurrent(), pair)["forward"] == 8 * 2 * (8 + 5) * 4 * 5 + 2 * 5 * 6
