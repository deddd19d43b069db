import copy
import random

import numpy as np
import pytest
import torch
from streams import COLOUR, GREY, PUZZLES, learner_for, noisy_net, result_of, rows_of_steps, run_for, trained
from torch.nn.functional import cross_entropy

from replaybench.experiments.comparison import EVERY_STRATEGY
from replaybench.memory.drawing import Drawing
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.loop import train
from replaybench.training.matching import compute_matched
from replaybench.training.network import initial_model
from replaybench.training.step import step


def weights(learner):
    return learner.network.model.state_dict()


def assert_same_weights(first, second, **tolerance):
    torch.testing.assert_close(weights(first), weights(second), **(tolerance or {"rtol": 0, "atol": 0}))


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


def test_replay_options_change_what_is_drawn():
    learner = learner_for(exclude_current=False, replay_first_task=True)
    draws = rows_of_steps(learner)
    assert not draws[0][1]
    assert set(draws[1][1][0]) == set(draws[0][0])
    assert learner.source.usage.by_age[0] > 20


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


def test_a_run_repeats_exactly_and_leaves_global_randomness_alone():
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    first = result_of(model=noisy_net, select="bald", seed=1, eval_every=1)
    assert states() == before
    torch.rand(3)
    assert result_of(model=noisy_net, select="bald", seed=1, eval_every=1)["curve"] == first["curve"]
    assert result_of(model=noisy_net, select="bald", seed=2, eval_every=1)["curve"] != first["curve"]


def test_evaluating_more_often_never_changes_training():
    settings = {"model": noisy_net, "average": 0.2, "predict": "ncm", "reestimate_norm": True, "crop": 1}
    rarely, often = trained(**settings), trained(**settings, eval_every=1)
    assert_same_weights(rarely, often)
    assert often.progress.matrix == rarely.progress.matrix
    assert [point["samples"] for point in often.progress.curve] == list(range(10, 100, 10))
    assert often.network.cost.totals["flops"] == rarely.network.cost.totals["flops"]


@pytest.mark.parametrize(("norm", "moves_statistics"), [("running", False), ("batch", False), ("update", True)])
def test_placebo_equals_random_unless_scoring_updates_statistics(norm, moves_statistics):
    plain, placebo = (
        weights(trained(model=noisy_net)),
        weights(trained(model=noisy_net, select="placebo", scoring_norm=norm)),
    )
    assert torch.equal(plain["1.weight"], placebo["1.weight"])
    assert torch.equal(plain["2.running_mean"], placebo["2.running_mean"]) != moves_statistics


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"select": "mir"},
        {"select": "mir", "optimizer": "adam"},
        {"select": "max-loss"},
        {"select": "mir", "loss_scale": "mean", "replay_batch": 4},
        {"method": "generative"},
        {"method": "offline"},
        {"preset": "best", "crop": 1, "updates": 2},
        {"select": "kmeans", "loss": "der++"},
        {"data": COLOUR, "select": "mir", "tasks": 2, "samples_per_task": 10, "replay_batch": 4, "lr": 0.001},
        PUZZLES | {"select": "min-margin", "base_epochs": 1, "optimizer": "sgd"},
    ],
    ids=lambda settings: "-".join(str(value) for value in settings.values() if not isinstance(value, dict)),
)
def test_fast_paths_give_the_plain_result(settings):
    fast, plain = trained(**settings), trained(**settings, fast_paths=False)
    assert not fast.source.usage or fast.source.usage.summary() == plain.source.usage.summary()
    assert not fast.source.usage or np.array_equal(fast.source.usage.by_row, plain.source.usage.by_row)
    assert_same_weights(fast, plain, rtol=1e-3, atol=2e-4)


def test_folded_batch_norm_gives_the_same_logits():
    model = trained(data=COLOUR, tasks=2, samples_per_task=10).network.model.eval()
    plain = learner_for(data=COLOUR, fast_paths=False).network.model.eval()
    plain.load_state_dict(model.state_dict())
    x = torch.randn(5, 3, 8, 8)
    torch.testing.assert_close(model(x), plain(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("select", EVERY_STRATEGY)
def test_every_strategy_trains_a_network_with_batch_norm(select):
    result = result_of(model=noisy_net, select=select, replay_batch=4)
    assert result["status"] == "finished"
    assert sum(result["replay"]["by_class"]) == 6 * 4


@pytest.mark.parametrize("select", ["random", "entropy", "kmeans", "mir", "max-loss"])
@pytest.mark.parametrize("method", ["replay", "finetune"])
def test_a_huge_learning_rate_is_reported_as_diverged(method, select):
    result = result_of(method=method, lr=1e12, **({"select": select} if method == "replay" else {}))
    assert (result["status"], result["metrics"]) == ("diverged", {})


def test_flops_are_counted_by_hand():
    forward = 2 * (64 * 400 + 400 * 400 + 400 * 6)
    training = 3 * forward - 2 * 64 * 400  # Inputs need no gradient.
    plain, scored = result_of()["cost"], result_of(select="entropy", candidates=20)["cost"]
    assert (plain["flops"], plain["select_flops"]) == ((90 + 60) * training, 0)
    assert scored["select_flops"] == 6 * 20 * forward == scored["flops"] - plain["flops"]
    assert 0 < scored["select_s"] < scored["train_s"]


def with_softmax(shape, n_classes):
    """BALD has to run all of it for each mask."""
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, n_classes), torch.nn.LogSoftmax(1))


@pytest.mark.parametrize(
    "settings",
    [
        {"select": "mir"},
        {"select": "entropy", "candidates": "all", "samples_per_task": 200, "tasks": 3},
        {"select": "grasp"},
        {"select": "max-loss"},
        {"select": "max-loss", "crop": 1},
        {"select": "bald", "model": with_softmax, "memory": 100, "candidates": 10, "replay_batch": 2},
        {"select": "kmeans", "loss": "der++"},
        {"select": "bald", "method": "generative", "samples_per_task": 20},
    ],
)
def test_the_compute_matched_control_spends_the_strategys_flops(settings):
    settings = {"data": "mnist-5k", "samples_per_task": 100} | settings
    strategy, control = result_of(**settings), result_of(**settings, control="compute-matched")
    assert control["cost"]["select_flops"] == 0
    assert control["matched"]["select_flops"] == strategy["cost"]["select_flops"]
    assert control["cost"]["flops"] == pytest.approx(strategy["cost"]["flops"], rel=0.025)


@pytest.mark.parametrize("select", ["min-margin", "bald", "coreset"])
def test_the_rehearsal_counts_what_selection_costs_on_puzzles(select):
    settings = PUZZLES | {"select": select, "base_epochs": 1}
    _, rehearsed = compute_matched(run_for(**settings))
    assert rehearsed == result_of(**settings)["cost"]["select_flops"] > 0


def test_test_masks_limit_the_prediction():
    unmasked, by_task = (result_of(method="finetune", lr=0.5, test_mask=mask) for mask in ("none", "task"))
    assert unmasked["accuracy_matrix"][0][1] == 0
    assert by_task["accuracy_matrix"][0][1] >= 0.3
    assert result_of(method="finetune", lr=1e-6, test_mask="seen")["accuracy_matrix"][0][1:] == [0, 0]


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


def test_accuracy_on_mnist_5k_stays_where_it_belongs():
    def mean_accuracy(**settings):
        runs = [result_of(data="mnist-5k", seed=seed, **settings) for seed in range(2)]
        return np.mean([run["metrics"]["accuracy"] for run in runs])

    assert 0.17 < mean_accuracy(method="finetune") < 0.21
    assert 0.72 < mean_accuracy() < 0.89
    assert 0.80 < mean_accuracy(select="entropy:hard") < 0.92
    assert mean_accuracy(select="entropy:easy") < 0.65


def test_default_sizes_follow_the_protocol(real_data):
    mnist, cifar = (run_for(data=name, root=str(real_data)) for name in ("mnist", "cifar10"))
    assert [len(task.train) for task in mnist.tasks] == [1000] * 5
    assert {(len(task.train), len(task.validation), len(task.test)) for task in cifar.tasks} == {(9750, 250, 2000)}
    assert sum(weight.numel() for weight in initial_model(cifar).parameters()) == 1_094_750
    assert initial_model(cifar).replay_features(torch.zeros(2, 3, 32, 32)).shape == (2, 80)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("settings", [{"select": "mir"}, {"preset": "best"}, {"method": "generative"}, PUZZLES])
def test_cuda_trains_as_the_cpu_does(settings):
    on_gpu, on_cpu = trained(**settings, device="cuda"), trained(**settings)
    torch.testing.assert_close(weights(on_gpu), weights(on_cpu), rtol=0.05, atol=0.02, check_device=False)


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
