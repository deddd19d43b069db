import random

import numpy as np
import pytest
import torch
from streams import COLOUR, PUZZLES, noisy_net, recorded, result_of, saved

import replaybench


def test_replay_options_change_what_is_drawn():
    run = recorded(exclude_current=False, replay_first_task=True)
    (first_batch, first_draws), (_, [second_draw]) = run.steps[:2]
    assert not first_draws
    assert set(second_draw) == set(first_batch)
    assert run.result["replay"]["by_age"][0] > 20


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
    rarely, often = saved(**settings), saved(**settings, eval_every=1)
    torch.testing.assert_close(rarely.weights, often.weights, rtol=0, atol=0)
    assert often.result["accuracy_matrix"] == rarely.result["accuracy_matrix"]
    assert [point["samples"] for point in often.result["curve"]] == list(range(10, 100, 10))
    assert often.flops == rarely.flops


@pytest.mark.parametrize(("norm", "moves_statistics"), [("running", False), ("batch", False), ("update", True)])
def test_placebo_equals_random_unless_scoring_updates_statistics(norm, moves_statistics):
    plain, placebo = saved(model=noisy_net).weights, saved(model=noisy_net, select="placebo", scoring_norm=norm).weights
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
        {"method": "offline", "epochs": 5, "patience": 1},
        {"preset": "best", "crop": 1, "updates": 2},
        {"select": "kmeans", "loss": "der++"},
        {"data": COLOUR, "select": "mir", "tasks": 2, "samples_per_task": 10, "replay_batch": 4, "lr": 0.001},
        PUZZLES | {"select": "min-margin", "base_epochs": 1, "optimizer": "sgd"},
    ],
    ids=lambda settings: "-".join(str(value) for value in settings.values() if not isinstance(value, dict)),
)
def test_fast_paths_give_the_plain_result(settings):
    fast, plain = saved(**settings), saved(**settings, fast_paths=False)
    assert fast.result["replay"] == plain.result["replay"]
    torch.testing.assert_close(fast.weights, plain.weights, rtol=1e-3, atol=2e-4)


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
    settings = PUZZLES | {"select": select, "base_epochs": 1, "samples_per_task": 3, "test_per_task": 1}
    rehearsed = result_of(**settings, control="compute-matched")["matched"]["select_flops"]
    assert rehearsed == result_of(**settings)["cost"]["select_flops"] > 0


def test_test_masks_limit_the_prediction():
    unmasked, by_task = (result_of(method="finetune", lr=0.5, test_mask=mask) for mask in ("none", "task"))
    assert unmasked["accuracy_matrix"][0][1] == 0
    assert by_task["accuracy_matrix"][0][1] >= 0.3
    assert result_of(method="finetune", lr=1e-6, test_mask="seen")["accuracy_matrix"][0][1:] == [0, 0]


def test_accuracy_on_mnist_5k_stays_where_it_belongs():
    records = replaybench.compare("entropy:hard,entropy:easy", method="replay,finetune", seeds=2, jobs=1, device="cpu")

    def mean_accuracy(select):
        return np.mean([record["accuracy"] for record in records if record["select"] == select])

    assert 0.17 < mean_accuracy(None) < 0.21
    assert 0.72 < mean_accuracy("random") < 0.89
    assert 0.80 < mean_accuracy("entropy:hard") < 0.92
    assert mean_accuracy("entropy:easy") < 0.65


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("settings", [{"select": "mir"}, {"preset": "best"}, {"method": "generative"}, PUZZLES])
def test_cuda_trains_as_the_cpu_does(settings):
    on_gpu, on_cpu = saved(**settings, device="cuda"), saved(**settings)
    torch.testing.assert_close(on_gpu.weights, on_cpu.weights, rtol=0.05, atol=0.02)
