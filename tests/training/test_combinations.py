import random

import pytest
from internals import MAKER
from streams import GREY, PUZZLES, noisy_net, result_of

from replaybench import ReplayBenchError
from replaybench.experiments.comparison import EVERY_STRATEGY
from replaybench.methods.table import METHODS
from replaybench.running.result import execute
from replaybench.selection.strategies import RECIPES, SUFFIXES
from replaybench.training.checkpoints import Checkpoints

CHOICES = {
    "method": [*METHODS, "generative"],
    "preset": ["best"],
    "keep": ["class-balanced", "ring", "herding", "gss"],
    "loss": ["er-ace", "der++", "scr"],
    "predict": ["ncm"],
    "average": [0.2],
    "reestimate_norm": [True],
    "updates": [2],
    "crop": [1],
    "flip": [True],
    "warp": [0.2],
    "distort": [True],
    "review": [0.1],
    "optimizer": ["adam", "adamw"],
    "head": ["cosine"],
    "control": ["placebo", "class-matched", "compute-matched"],
    "scoring_norm": ["batch", "update"],
    "exclude_current": [False],
    "replay_first_task": [True],
    "loss_scale": ["mean", "tasks"],
    "passes": ["joint"],
    "candidates": ["all", 6],
    "base_epochs": [1],
    "freeze_norm": [True],
    "eval_every": [1],
    "scenario": ["instance", "factors"],
    "class_order": ["seeded"],
    "test_mask": ["seen", "task"],
}
FEATURES = (GREY["train"][0].reshape(90, -1).astype("float32"), GREY["train"][1])
PROBLEMS = [
    {"data": GREY, "model": noisy_net, "samples_per_task": 14, "batch": 5},
    {"data": GREY, "samples_per_task": 14, "batch": 5},
    {"data": FEATURES, "model": noisy_net, "samples_per_task": 14, "batch": 5},
    PUZZLES | {"samples_per_task": 3, "base_epochs": 1},
]


def drawn_settings(seed):
    rng = random.Random(seed)
    select = ":".join([rng.choice(list(RECIPES)), *rng.sample(SUFFIXES, rng.choice([0, 0, 1]))])
    chosen = {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.25}
    small = {"memory": 12, "replay_batch": 4, "epochs": 1, "lr": 0.01, "tasks": 3, "device": "cpu"}
    return rng.choices(PROBLEMS, [5, 2, 1, 1])[0] | small | {"select": select} | chosen


@pytest.mark.parametrize("block", range(6))
def test_any_combination_runs_or_is_refused_with_a_reason(block):
    ran = 0
    for seed in range(30 * block, 30 * block + 30):
        try:
            run, _ = MAKER.make(drawn_settings(seed))
            assert run.tasks
        except ReplayBenchError as reason:
            assert "\n" not in str(reason)
            continue
        result = execute(run, Checkpoints()).result
        assert (result["status"], len(result["accuracy_matrix"])) == ("finished", 3), seed
        ran += 1
    assert ran >= 10


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"candidates": 5}, "at least the replay batch"),
        ({"method": "generative", "select": "max-loss"}, "needs stored items"),
        ({"loss": "scr", "crop": 1, "select": "entropy"}, "trains no classifier"),
        (PUZZLES | {"loss": "er-ace"}, "only a position"),
        ({"preset": "best", "method": "ewc"}, "recipe for --method replay"),
        ({"preset": "raven-published"}, "for RAVEN puzzles"),
    ],
)
def test_conflicts_name_their_cause(settings, reason):
    with pytest.raises(ReplayBenchError, match=reason):
        result_of(**settings)


def test_what_the_user_gives_wins_over_a_preset():
    run, _ = MAKER.make({"preset": "best", "lr": 0.07, "updates": 2, "crop": 0, "select": "mir"})
    assert (run.spec.lr, run.spec.updates, run.spec.crop, run.spec.select) == (0.07, 2, 0, "mir")
    assert run.spec.average > 0


@pytest.mark.parametrize("select", EVERY_STRATEGY)
def test_every_strategy_trains_a_network_with_batch_norm(select):
    result = result_of(model=noisy_net, select=select, replay_batch=4)
    assert result["status"] == "finished"
    assert sum(result["replay"]["by_class"]) == 6 * 4
