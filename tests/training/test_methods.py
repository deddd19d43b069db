import copy
import math
from unittest import mock

import numpy as np
import pytest
import torch
from internals import learner_for, rows_of_steps, run_for, trained
from streams import COLOUR, PUZZLES, noisy_net, result_of
from torch.nn.functional import cross_entropy

from replaybench.methods.agem import projected
from replaybench.methods.scr import supervised_contrastive_loss
from replaybench.methods.source import gini
from replaybench.targets import TARGETS, Classification
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.loop import train
from replaybench.training.network import initial_model
from replaybench.training.rehearsal import in_mid_stream
from replaybench.training.step import Passes, plans
from replaybench.training.step import step as take_step


def one_step(task=1, **settings):
    """The gradients of a batch of a later task, not augmented, with the first task behind it."""
    learner, _ = in_mid_stream(run_for(**settings))
    with torch.no_grad():
        for weight in learner.network.model.parameters():
            weight += 0.01
    learner.progress.task, learner.network.inputs.augments = task, False
    schedule = learner.begin_task()
    method, loss, source = learner.parts_in_use(is_base=False)
    passes = Passes(learner, next(plans(learner, schedule, schedule.rows[:10])), loss, source)
    return learner, passes, method.gradients(passes).item()


@pytest.mark.parametrize(("scale", "new", "old"), [("sum", 1, 1), ("mean", 10 / 15, 5 / 15), ("tasks", 1 / 3, 2 / 3)])
def test_loss_scales(scale, new, old):
    _, step, loss = one_step(task=2, loss_scale=scale, replay_batch=5)
    parts = [cross_entropy(batch.logits, batch.y).item() for batch in (step.new, *step.replayed)]
    assert loss == pytest.approx(new * parts[0] + old * parts[1])


def test_separate_passes_keep_batch_statistics_apart():
    for passes, count in (("separate", 2), ("joint", 1)):
        learner, _, _ = one_step(model=noisy_net, passes=passes)
        assert learner.network.model[2].num_batches_tracked == count


def test_der_holds_one_draw_to_its_stored_logits_and_another_to_its_labels():
    learner, step, loss = one_step(loss="der++", der_alpha=0.3, der_beta=0.7)
    first, second = step.replayed
    assert set(first.rows) != set(second.rows)
    stored = initial_model(learner.run)(first.x)
    torch.testing.assert_close(first.stored["logits"], stored)
    replay = 0.3 * (first.logits - stored).square().mean() + 0.7 * cross_entropy(second.logits, second.y)
    assert loss == pytest.approx((cross_entropy(step.new.logits, step.new.y) + replay).item())


def test_the_contrastive_loss_by_hand():
    projections = torch.tensor([[2.0, 0], [3, 0], [0, 1], [0, 5]])
    loss = supervised_contrastive_loss(projections, torch.tensor([7, 7, 9, 9]), temperature=0.5)
    assert loss.item() == pytest.approx(-math.log(math.e**2 / (math.e**2 + 2)))


def test_scr_contrasts_both_batches_and_a_copy_of_each():
    learner, step, loss = one_step(loss="scr", crop=1, replay_batch=5)
    model, batches = learner.network.model, [step.new, *step.replayed] * 2  # one_step does not augment.
    x, y = torch.cat([batch.x for batch in batches]), torch.cat([batch.y for batch in batches])
    assert len(y) == 30
    assert loss == pytest.approx(supervised_contrastive_loss(model(x), y, temperature=0.1).item())
    assert model.first.weight.grad.any()


def test_distillation_by_hand():
    learner, step, loss = one_step(method="distillation", distill_lambda=3)
    taught = (initial_model(learner.run)(step.new.x) / 2).softmax(1)
    mismatch = -(taught * (step.new.logits / 2).log_softmax(1)).sum(1).mean()
    assert loss == pytest.approx((cross_entropy(step.new.logits, step.new.y) + 3 * 4 * mismatch).item())


def test_ewc_by_hand():
    learner, step, loss = one_step(method="ewc", data="mnist-5k", samples_per_task=50, ewc_lambda=7, optimizer="adam")
    anchor, rows, importance = initial_model(learner.run), learner.network.tasks[0].train, 0
    for part in (rows[:32], rows[32:]):
        logits = anchor(learner.network.inputs.x(part))
        gradients = torch.autograd.grad(cross_entropy(logits, logits.argmax(1)), list(anchor.parameters()))
        importance += sum(gradient.square().sum().item() for gradient in gradients)
    penalty = loss - cross_entropy(step.new.logits, step.new.y).item()
    assert penalty == pytest.approx(7 * importance * 0.01**2, rel=1e-2)


def test_ewc_under_sgd_takes_the_implicit_step_of_the_same_penalty():
    learner, step, _ = one_step(method="ewc", ewc_lambda=1e6)
    weight, ewc = learner.network.model.head.weight, learner.parts.method
    before, gradient = weight.detach().clone(), weight.grad.clone()
    ewc.apply(step)
    pull = 2 * 1e6 * ewc.importance["head.weight"] * (weight - ewc.anchor["head.weight"])
    torch.testing.assert_close(weight, before - 0.1 * (gradient + pull), atol=1e-3, rtol=0)
    assert pull.abs().max() > 0.1
    assert result_of(method="ewc", ewc_lambda=1e6)["status"] == "finished"


def rows_trained_on(**settings):
    learner, seen = learner_for(**settings), {}

    def recording(learner, schedule, rows):
        seen.setdefault(schedule.task, []).extend(rows)
        return plans(learner, schedule, rows)

    with mock.patch("replaybench.training.step.plans", recording):
        train(learner, Checkpoints())
    return learner, seen


@pytest.mark.parametrize(
    ("method", "counts"),
    [
        ("finetune-batch", [60, 60, 60]),
        ("cumulative", [60, 120, 180]),
        ("offline", [60, 120, 180]),
        ("gdumb", [24] * 3),
    ],
)
def test_schedules(method, counts):
    learner, seen = rows_trained_on(method=method, epochs=2, **({"memory": 12} if method == "gdumb" else {}))
    assert [len(rows) for rows in seen.values()] == counts
    last = np.bincount(learner.network.dataset.y[seen[2]], minlength=6).tolist()
    assert last == {"finetune-batch": [0, 0, 0, 0, 30, 30], "gdumb": [4] * 6}.get(method, [30] * 6)


@pytest.mark.parametrize(("method", "restarts"), [("offline", True), ("gdumb", True), ("cumulative", False)])
def test_which_methods_start_a_new_network(method, restarts):
    learner = trained(method=method, epochs=1)
    learner.progress.task = 1
    learner.begin_task()
    assert torch.equal(learner.network.model.head.weight, initial_model(learner.run).head.weight) == restarts


def test_early_stopping_watches_the_loss_and_keeps_the_most_accurate_weights(monkeypatch):
    script, kept = iter([(3, 0.1), (2, 0.5), (2.5, 0.9), (2.2, 0.3), (2.1, 0.2), (0, 1)]), []

    def validate(network, model, rows):
        assert not set(rows) & set(network.tasks[0].train) and not set(rows) & set(network.tasks[0].test)
        kept.append(copy.deepcopy(network.model.state_dict()))
        return next(script)

    monkeypatch.setattr("replaybench.training.schedule.loss_and_merit", validate)
    learner = trained(method="offline", tasks=1, epochs=20, patience=2, validation=0.15)
    assert len(kept) == 5
    torch.testing.assert_close(learner.network.model.state_dict(), kept[2])


def test_the_raven_protocol():
    learner, seen = rows_trained_on(**PUZZLES, select="min-replays", base_epochs=5, replay_batch=4, seed=1)
    assert [task.name for task in learner.network.tasks] == ["Up-Down", "Center", "Out-InCenter"]
    assert [len(rows) for rows in seen.values()] == [30, 6, 6]
    stored = learner.source.memory.stored()
    assert learner.source.stored_rows().tolist() == np.hstack([task.train for task in learner.network.tasks]).tolist()
    replays = learner.source.usage.by_row[learner.source.stored_rows()]
    assert (stored.uses - replays).tolist() == [5] * 6 + [1] * 12
    assert replays.sum() == 12 * 4
    # Adam starts afresh after the base task.
    assert {int(state["step"]) for state in learner.network.optimizer.state.values()} == {12}


def test_cached_scores_are_those_before_the_update():
    learner = trained(**PUZZLES, select="max-loss", base_epochs=1, fast_paths=False)
    learner.progress.task = 2
    schedule, before = learner.begin_task(), copy.deepcopy(learner.network.model).eval()
    take_step(learner, schedule, schedule.rows[:1])
    learner.source.state()  # The step's scores reach the memory on saving.
    stored = learner.source.memory.stored()
    fresh = stored[stored.last_used == stored.last_used.max()]
    x, y = fresh.samples
    assert len(fresh) == 9
    assert fresh.scores == pytest.approx(cross_entropy(before(x), y, reduction="none").tolist(), rel=1e-4)


def test_candidates_are_shuffled_and_the_label_follows():
    inputs = learner_for(**PUZZLES).network.inputs
    batch, rng = inputs.batch(np.arange(6)), np.random.default_rng(0)
    first, second = (inputs.augmented(batch, inputs.draw_augmentation(6, rng)) for _ in range(2))
    assert not torch.equal(first.x, second.x)
    assert torch.equal(first.x[:, :8], batch.x[:, :8])
    assert torch.equal(first.x[range(6), 8 + first.y], batch.x[range(6), 8 + batch.y])


@pytest.mark.parametrize("select", ["entropy", "bald", "kmeans", "coreset", "mir", "min-logit-distance:balanced"])
def test_the_first_papers_strategies_run_on_puzzles(select):
    result = result_of(**PUZZLES, select=select, base_epochs=1, replay_batch=3, samples_per_task=4)
    assert result["status"] == "finished"
    assert sum(result["replay"]["by_age"]) >= 8 * 2


def test_rel_base_trains_on_real_files_with_its_norm_frozen(real_data):
    settings = {"data": "raven", "root": str(real_data / "raven-sample"), "preset": "raven-published"}
    published = run_for(**settings).spec
    assert (published.base_epochs, published.replay_batch, published.lr, published.base_lr) == (50, 32, 3e-4, 3e-4)
    learner = learner_for(**settings, method="finetune", base_epochs=0)
    before, schedule = copy.deepcopy(learner.network.model), learner.begin_task()
    for row in schedule.rows[:2]:
        take_step(learner, schedule, row[None])
    after = learner.network.model
    assert not torch.equal(after.head.weight, before.head.weight)
    assert torch.equal(after.hidden[2].weight, before.hidden[2].weight)
    assert not torch.equal(after.hidden[2].running_mean, before.hidden[2].running_mean)


def test_generative_replay_uses_frozen_copies():
    learner, step, _ = one_step(method="generative", select="entropy", candidates=20, replay_batch=5)
    (old,) = step.replayed
    assert (len(old), old.rows) == (5, None)
    # one_step moved the live classifier after the copies were made.
    assert torch.equal(old.labels, initial_model(learner.run)(old.x)[:, :2].argmax(1))
    assert old.y[:, 2:].sum() == 0


def test_generative_replay_remembers_digits():
    assert result_of(data="mnist-5k", method="generative")["metrics"]["accuracy"] > 0.55


def test_colour_images_get_a_convolutional_vae_and_pictures():
    learner = trained(data=COLOUR, model="mlp", method="generative")
    assert isinstance(learner.source.generator.encoder[0], torch.nn.Conv2d)
    shapes = {name: grid.shape for name, grid in learner.source.pictures().items()}
    assert shapes == {"generated.png": (2, 16, 3, 8, 8), "reconstructions.png": (3, 16, 3, 8, 8)}


def test_gini_by_hand():
    assert (gini(np.array([3, 3, 3])), gini(np.array([0, 0, 0, 8]))) == (0, 0.75)


def test_early_stopping_holds_out_whole_groups():
    rng, patient = np.random.default_rng(0), np.arange(400) // 5
    data = {"x": rng.normal(size=(400, 3)), "y": patient % 4, "patient_id": patient}
    rows = [dict(zip(data, values, strict=True)) for values in zip(*data.values(), strict=True)]
    learner = learner_for(data=rows, method="offline")
    groups, held_out = learner.network.dataset.groups, learner.network.rows_for_stopping
    learner.progress.task = 1
    trained_on = learner.begin_task().rows
    assert len(held_out) >= 20 and not set(groups[held_out]) & set(groups[trained_on])


@pytest.mark.parametrize(
    ("reference", "expected"), [([0.0, 2], [1, 0]), ([0.0, -2], [1, -1]), ([0.0, 0], [1, -1]), ([-1.0, 0], [0, -1])]
)
def test_agem_projects_only_a_harmful_gradient(reference, expected):
    assert projected(torch.tensor([1.0, -1]), torch.tensor(reference)).tolist() == expected


def test_agem_is_its_definition_written_out():
    learner, projections = learner_for(method="agem", memory=20), 0
    model, x = copy.deepcopy(learner.network.model), learner.network.inputs.samples
    steps = rows_of_steps(learner)
    for new, old in steps:
        weights = list(model.parameters())
        g, *q = (
            torch.nn.utils.parameters_to_vector(
                torch.autograd.grad(cross_entropy(model(x(rows)[0]), x(rows)[1]), weights)
            )
            for rows in (new, *old)
        )
        if q and g @ q[0] < 0:
            g, projections = g - (g @ q[0]) / (q[0] @ q[0]) * q[0], projections + 1
        torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(weights) - 0.1 * g, weights)
    assert projections > 2
    torch.testing.assert_close(learner.network.model.state_dict(), model.state_dict())


def test_what_is_learned_is_apart_from_what_groups(monkeypatch):
    class Parity(Classification):
        def of(self, dataset):
            return dataset.y.astype(np.int64) % 2

    monkeypatch.setitem(TARGETS, "class", Parity())
    for select in ("loss", "mir", "max-loss", "loss:balanced"):
        learner = trained(select=select, keep="class-balanced", memory=12, updates=5)
        x, _ = learner.network.inputs.samples(np.arange(90))
        assert learner.network.model(x).argmax(1).unique().tolist() == [0, 1]
        assert np.mean(learner.progress.matrix[-1]) > 0.8
        assert np.bincount(learner.source.memory.stored().labels).tolist() == [2] * 6


def test_the_targets_losses_by_hand():
    logits = torch.tensor([[0.0, math.log(3)]])
    assert TARGETS["regression"].losses(torch.tensor([[1.0, 4.0]]), torch.tensor([[0.0, 1.0]])).tolist() == [5]
    assert TARGETS["multi-label"].loss(logits, torch.tensor([[1.0, 0.0]])) == pytest.approx(math.log(2 * 4) / 2)
    # The first position predicts the second token, and the last predicts nothing.
    sequence = torch.stack([logits[0], -logits[0], 99 * logits[0]])[None]
    assert TARGETS["next-token"].loss(sequence, torch.tensor([[0, 1, 1]])) == pytest.approx(math.log(4 / 3 * 4) / 2)
