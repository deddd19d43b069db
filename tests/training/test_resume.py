import itertools

import pytest
import torch
from internals import MAKER, comparable, resumed_after_every_step, run_for
from streams import COLOUR, GREY, PUZZLES, REGRESSION, noisy_net

from replaybench.errors import Interrupted
from replaybench.methods.table import METHODS
from replaybench.running.result import execute
from replaybench.spec import Scope, settings_in
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.learner import Learner
from replaybench.training.loop import train

NOISY = {"model": noisy_net, "samples_per_task": 20}
CASES = {
    **{method: NOISY | {"method": method} for method in METHODS},
    "ncm": {"method": "ncm", "samples_per_task": 20},
    "slda": {"method": "slda", "samples_per_task": 20, "random_features": 30},
    "progressive": {"method": "progressive", "test_mask": "task", "samples_per_task": 12, "momentum": 0.5},
    "epochs at a share": NOISY | {"epochs": 2, "replay_share": 0.15, "select": "max-loss", "pretrained_tasks": 1},
    "blurry": NOISY | {"scenario": "blurry", "eval_every": 1, "test_mask": "seen"},
    "regression": NOISY | {"data": REGRESSION, "target": "regression", "select": "mir", "eval_every": 1},
    "gdumb": NOISY | {"method": "gdumb", "epochs": 2, "memory": 20},
    "offline": NOISY | {"method": "offline", "epochs": 3, "patience": 1},
    "offline, averaged": NOISY | {"method": "offline", "epochs": 1, "average": 0.3},
    "cumulative": NOISY | {"method": "cumulative", "epochs": 2},
    "generative, scored": NOISY | {"method": "generative", "select": "mir", "base_epochs": 1},
    "conditional gan": NOISY | {"method": "generative", "generator": "gan", "conditional": True, "generator_steps": 3},
    "wgan-gp": NOISY | {"method": "generative", "generator": "wgan-gp", "generator_steps": 7, "base_epochs": 1},
    "ewc after a base": NOISY | {"method": "ewc", "base_epochs": 2, "optimizer": "adam", "freeze_norm": True},
    "every lever": NOISY
    | {"select": "max-loss", "keep": "class-balanced", "memory": 15, "loss": "er-ace", "updates": 2, "crop": 1}
    | {"average": 0.2, "predict": "ncm", "reestimate_norm": True, "optimizer": "adamw", "eval_every": 1},
    "muon, warped": {"data": COLOUR, "tasks": 3, "samples_per_task": 18, "batch": 6, "test_per_task": 4}
    | {"resnet_width": 2, "optimizer": "muon", "warp": 0.2},
    "der++ with gss": NOISY | {"loss": "der++", "keep": "gss", "memory": 15, "momentum": 0.5},
    "herding and grasp": NOISY | {"keep": "herding", "select": "grasp", "memory": 15},
    "scr": NOISY | {"loss": "scr", "crop": 1, "replay_batch": 8, "keep": "ring", "memory": 15},
    "authors' scr": NOISY | {"method": "scr", "replay_batch": 8, "memory": 20, "average": 0.2},
    "authors' gdumb": NOISY | {"method": "gdumb", "epochs": 4, "memory": 10, "cutmix": 0.5},
    "authors' mir": NOISY | {"method": "mir", "loss": "er-ace", "memory": 15},
    "authors' aser": NOISY | {"method": "aser", "memory": 25, "candidates": 12},
    "compute-matched": NOISY | {"select": "entropy", "control": "compute-matched", "replay_batch": 2},
    "permuted, by steps": NOISY | {"scenario": "permuted", "tasks": 3, "steps_per_task": 3, "storing": "task-share"},
    "rotated, at a falling rate": NOISY
    | {"scenario": "rotated", "tasks": 3, "epochs": 2, "lr_drops": 1, "storing": "every-epoch", "loss": "der++"},
    "shared labels": NOISY | {"scenario": "shared-labels", "class_order": "seeded", "shuffle_tasks": "all"},
    "puzzles": PUZZLES | {"select": "min-replays:balanced", "base_epochs": 2, "samples_per_task": 3},
}

_ALONE = {"test_per_task": 4, "evaluate_on": "validation", "method": "finetune", "lr": 0.3, "batch": 4, "updates": 2}
_ALONE |= {"freeze_norm": True, "memory": 30, "keep": "ring", "select": "mir", "candidates": 20, "replay_batch": 3}
_ALONE |= {"exclude_current": False, "replay_first_task": True, "scoring_norm": "update", "loss": "er-ace"}
_ALONE |= {"loss_scale": "mean", "passes": "joint", "predict": "ncm", "average": 0.3, "reestimate_norm": True}
_ALONE |= {"test_mask": "seen", "eval_every": 1, "patience": 1, "min_epochs": 1}
OTHER_VALUES = {name: {name: value} for name, value in _ALONE.items()} | {
    "control": {"select": "mir", "control": "placebo"},
    "epochs": {"method": "cumulative", "epochs": 1},
    **{name: {name: 3} for name in ("lda_ridge", "random_features")},
    "replay_share": {"replay_share": 0.2, "loss_scale": "sum", "passes": "separate"},
    "review": {"review": 0.5},
    "ewc_lambda": {"method": "ewc", "ewc_lambda": 3},
    **{name: {"loss": "der++", name: 3} for name in ("der_alpha", "der_beta")},
    **{name: {"method": "distillation", name: 3} for name in ("distill_lambda", "temperature")},
    **{name: {"method": "generative", name: 1} for name in ("vae_latent", "vae_lr", "soft_labels")},
    **{name: {"method": "generative", name: 1} for name in ("conditional", "generator_steps")},
    **{
        name: {"method": "generative", "generator": "gan", name: 2}
        for name in ("generator_batch", "gan_latent", "gan_lr")
    },
    "generator": {"method": "generative", "generator": "gan", "generator_steps": 1},
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_equals_an_uninterrupted_one_bit_for_bit(case, tmp_path):
    run, stops = run_for(**CASES[case]), 0
    expected = execute(run, Checkpoints(), save_model=True)
    assert expected.result["status"] == "finished"
    assert comparable(resumed_after_every_step(run, tmp_path)) == comparable(expected)

    def die_in_the_next_task(done, total):
        if done > stops + 1:
            raise Interrupted

    for stops in itertools.count():  # noqa: B007
        try:
            output = execute(run, Checkpoints(tmp_path / "ends.ckpt", on_step=die_in_the_next_task), True)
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


@pytest.mark.parametrize("scope", [Scope.AFTER_BASE, Scope.DRAWS])
def test_every_setting_that_claims_no_part_in_shared_work_has_none(scope):
    """Each is changed in turn, and what would be shared must come out the same."""

    def first_task(settings):
        run, _ = MAKER.make(common | settings)
        learner, shared = Learner(run), []
        with pytest.raises(Interrupted):
            train(learner, Checkpoints(should_stop=lambda: shared.append(1) or len(shared) == steps))
        return run.first_task_key(), learner.network.model.state_dict()

    common = {"data": GREY, "device": "cpu", "model": noisy_net, "crop": 1, "validation": 0.2, "base_lr": 0.05}
    common, steps = (common | {"base_epochs": 2}, 2) if scope is Scope.AFTER_BASE else (common | {"average": 0.1}, 3)
    key, weights = first_task({})
    for name in settings_in(scope):
        if name != "preset":  # It only sets the others.
            changed_key, changed_weights = first_task(OTHER_VALUES[name])
            assert changed_key == key, name
            torch.testing.assert_close(changed_weights, weights, rtol=0, atol=0, msg=name)
