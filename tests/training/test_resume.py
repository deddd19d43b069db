import itertools

import pytest
import torch
from streams import PUZZLES, noisy_net, run_for

from replaybench.errors import Interrupted
from replaybench.methods.table import METHODS
from replaybench.running.result import execute
from replaybench.training.checkpoints import Checkpoints

NOISY = {"model": noisy_net, "samples_per_task": 20}
CASES = {
    **{method: NOISY | {"method": method} for method in METHODS},
    "gdumb": NOISY | {"method": "gdumb", "epochs": 2, "memory": 20},
    "offline": NOISY | {"method": "offline", "epochs": 3, "patience": 1},
    "offline, averaged": NOISY | {"method": "offline", "epochs": 1, "average": 0.3},
    "cumulative": NOISY | {"method": "cumulative", "epochs": 2},
    "generative, scored": NOISY | {"method": "generative", "select": "mir", "base_epochs": 1},
    "ewc after a base": NOISY | {"method": "ewc", "base_epochs": 2, "optimizer": "adam", "freeze_norm": True},
    "every lever": NOISY
    | {"select": "max-loss", "keep": "class-balanced", "memory": 15, "loss": "er-ace", "updates": 2, "crop": 1}
    | {"average": 0.2, "predict": "ncm", "reestimate_norm": True, "optimizer": "adamw", "eval_every": 1},
    "der++ with gss": NOISY | {"loss": "der++", "keep": "gss", "memory": 15, "momentum": 0.5},
    "herding and grasp": NOISY | {"keep": "herding", "select": "grasp", "memory": 15},
    "scr": NOISY | {"loss": "scr", "crop": 1, "replay_batch": 8, "keep": "ring", "memory": 15},
    "compute-matched": NOISY | {"select": "entropy", "control": "compute-matched", "replay_batch": 2},
    "puzzles": PUZZLES | {"select": "min-replays:balanced", "base_epochs": 2, "samples_per_task": 3},
}


def comparable(output):
    costs = {name: value for name, value in output.result["cost"].items() if "flops" in name}
    return output.result | {"cost": costs}, output.files


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("saves_on_stop", [True, False], ids=["after every step", "from task ends"])
def test_a_resumed_run_equals_an_uninterrupted_one_bit_for_bit(case, saves_on_stop, tmp_path):
    run, path, stops = run_for(**CASES[case]), tmp_path / "run.ckpt", 0
    expected = execute(run, Checkpoints(), save_model=True)
    assert expected.result["status"] == "finished"

    def die_in_the_next_task(done, total):
        if done > stops + 1:
            raise Interrupted

    for stops in itertools.count():  # noqa: B007
        checkpoints = Checkpoints(path, should_stop=lambda: True)
        try:
            output = execute(
                run, checkpoints if saves_on_stop else Checkpoints(path, on_step=die_in_the_next_task), True
            )
            break
        except Interrupted:
            torch.rand(1)
    assert stops >= 2
    assert comparable(output) == comparable(expected)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"select": "random"}, {"select": "mir", "replay_batch": 4}),
        ({"select": "bald"}, {"select": "min-replays"}),
        ({"base_epochs": 2, "method": "finetune"}, {"base_epochs": 2, "select": "max-loss", "average": 0.1}),
        ({"base_epochs": 2}, {"base_epochs": 2, "method": "ewc"}),
    ],
)
def test_a_shared_first_task_changes_no_result(first, second, tmp_path):
    first, second, shared, steps = run_for(**NOISY, **first), run_for(**NOISY, **second), tmp_path / "shared.ckpt", []
    assert first.first_task_key() == second.first_task_key() != first.with_seed(1).first_task_key()
    execute(first, Checkpoints(shared_path=shared))
    output = execute(second, Checkpoints(shared_path=shared, on_step=lambda done, _: steps.append(done)), True)
    assert min(steps) > 1
    assert comparable(output) == comparable(execute(second, Checkpoints(), True))


@pytest.mark.parametrize("settings", [{"select": "max-loss"}, {"replay_first_task": True}, {"lr": 0.2}, {"memory": 20}])
def test_a_first_task_that_differs_is_not_shared(settings):
    assert run_for(**settings).first_task_key() != run_for().first_task_key()
