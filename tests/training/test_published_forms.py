"""The authors' forms of methods, by worked values. test_engine and test_resume have a case of each."""

import numpy as np
import pytest
import torch
from internals import MAKER, learner_for, run_for, trained
from streams import COLOUR, GREY
from torch.nn.functional import cross_entropy
from training.test_methods import one_step

from replaybench.errors import ReplayBenchError
from replaybench.training import distortions
from replaybench.training.evaluation import final_features
from replaybench.training.rehearsal import in_mid_stream
from replaybench.training.schedule import share_under_restarts
from replaybench.training.step import review, step

WHOLE_BUFFER = {"exclude_current": False, "replay_first_task": True}
FORMS = [
    ("er-ace", GREY, WHOLE_BUFFER | {"loss": "er-ace", "head": "cosine"}),
    ("mir", GREY, {"select": "mir-least", "candidates": 50}),
    ("mir", COLOUR, {"select": "mir", "scoring_norm": "update"}),
    ("der++", GREY, WHOLE_BUFFER | {"loss": "der++"}),
    ("scr", GREY, WHOLE_BUFFER | {"scr_head": "mlp", "distort": True, "flip": False, "review": 0.1, "predict": "ncm"}),
    ("gdumb", GREY, {"epochs": 128, "cutmix": 0, "lr_restarts": True, "lr": 0.05, "momentum": 0.9}),
    ("gdumb", COLOUR, {"epochs": 256, "cutmix": 0.5, "flip": True}),
    ("aser", GREY, WHOLE_BUFFER | {"select": "aser-even", "candidates": 54, "loss_scale": "mean"}),
]


@pytest.mark.parametrize(("name", "data", "expected"), FORMS)
def test_a_methods_name_gives_its_authors_settings(name, data, expected):
    assert expected.items() <= run_for(method=name, data=data).settings.items()


def test_naming_a_methods_own_loss_changes_nothing():
    digits = {"data": "mnist-5k", "method": "scr"}
    assert run_for(**digits, loss="scr").id == run_for(**digits).id


def test_what_cannot_apply_is_said():
    _, unused = MAKER.make({"data": GREY, "cutmix": 0.5, "lr_restarts": True, "scr_head": "mlp"})
    assert unused.keys() == {"cutmix", "lr_restarts", "scr_head"}
    with pytest.raises(ReplayBenchError, match="review needs to know where tasks end"):
        run_for(scenario="blurry", review=0.1)


def test_er_ace_hides_only_old_ones_and_only_from_the_new_batch():
    _, passes, loss = one_step(loss="er-ace", class_order="4,1,5,0,2,3")
    (old,), new, classes = passes.replayed, passes.new, [0, 2, 3, 5]
    of_new = cross_entropy(new.logits[:, classes], torch.tensor([classes.index(y) for y in new.y]))
    assert loss == pytest.approx((of_new + cross_entropy(old.logits, old.y)).item())


def test_the_projection_head_has_two_layers_and_class_means_take_its_input():
    network = learner_for(method="scr").network
    model, x = network.model, network.inputs.x(np.arange(4))
    head, features = model.head, model.replay_features(x)
    hidden = (features @ head.hidden.weight.T + head.hidden.bias).relu()
    torch.testing.assert_close(model(x), hidden @ head.weight.T + head.bias)
    assert torch.equal(final_features(model, x), features)
    assert network.cost.prices["forward"] == 2 * (64 * 400 + 400 * 400 + 400 * 400 + 400 * 128)


def test_a_distortion_by_hand():
    ramp = torch.arange(4.0).expand(1, 1, 4, 4) / 4
    right_half = torch.tensor([[[0.5, 0, 0.5], [0, 1, 0]]])  # Sampled at pixels 1.75, 2.25, 2.75 and the edge.
    window = np.array([1.75, 2.25, 2.75, 3]) / 4
    found = distortions.distorted(ramp, right_half, torch.tensor([[[0.5]]]), torch.tensor([[[1.5]]]))
    assert found[0, 0, 2].tolist() == pytest.approx((1.5 * (window + window.mean()) / 2).clip(max=1))
    red = np.array([1.0, 0, 0])
    assert distortions.colour_change(np.array(1), np.array(1 / 3)) @ red == pytest.approx([0, 1, 0])
    assert distortions.colour_change(np.array(0), np.array(0.05)) @ red == pytest.approx([0.299] * 3)


def test_distortions_are_drawn_at_their_rates():
    drawn = distortions.draw_distortions(np.random.default_rng(0), 4000, 3)
    windows, colours = drawn["windows"], drawn["colours"]
    areas = windows[:, 0, 0] * windows[:, 1, 1]
    assert (areas.min(), areas.max()) == pytest.approx((0.2, 1), abs=0.02)
    assert np.abs(windows).sum(2).max() <= 1 + 1e-6  # No window leaves the image.
    assert (drawn["contrast"] != 1).mean() == pytest.approx(0.8, abs=0.02)
    assert (colours[:, 0] == colours[:, 1]).all(1).mean() == pytest.approx(0.2, abs=0.02)


def test_cutmix_gives_each_class_its_share_of_the_pixels():
    inputs, rng = learner_for(method="gdumb", cutmix=0.5, crop=0).network.inputs, np.random.default_rng(0)
    batch = inputs.batch(np.arange(0, 90, 15))
    batch.x = batch.y.float().view(6, 1, 1, 1).expand(6, 1, 8, 8)  # Each pixel names its class.
    mixed = [inputs.augmented(batch, inputs.draw_augmentation(6, rng)) for _ in range(40)]
    for mix in mixed:
        assert torch.equal(mix.y, (mix.x.view(6, 64, 1) == torch.arange(6)).float().mean(1))
    assert 12 <= sum(mix.y.amax(1).min() < 1 for mix in mixed) <= 26


def test_restarts_follow_torchs_schedule_after_an_epoch_of_warming_up():
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], 1.0), [0.1]
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=1, T_mult=2, eta_min=0.01)
    for _ in range(255):
        rates += schedule.get_last_lr()
        schedule.step()
    assert [share_under_restarts(epoch) for epoch in range(256)] == pytest.approx(rates)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_steps_under_restarts_are_those_of_an_optimiser_at_that_rate(momentum):
    """The buffer is one batch, so each epoch is one step."""
    settings = {"method": "gdumb", "tasks": 1, "memory": 12, "epochs": 4, "lr": 0.1, "weight_decay": 0, "crop": 0}
    twin, learner = learner_for(**settings).network.model, trained(**settings, momentum=momentum)
    x, y = learner.network.inputs.samples(learner.source.stored_rows())
    optimizer = torch.optim.SGD(twin.parameters(), 1, momentum)
    for optimizer.param_groups[0]["lr"] in (0.01, 0.1, 0.1, 0.0505):
        optimizer.zero_grad()
        cross_entropy(twin(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(learner.network.model.state_dict(), twin.state_dict(), atol=1e-6, rtol=0)


def test_a_review_steps_down_the_buffers_loss_at_its_share_of_the_rate():
    learner, schedule = in_mid_stream(run_for(review=0.25, memory=10))
    model = learner.network.model
    x, y = learner.network.inputs.samples(learner.source.stored_rows())
    (gradient,) = torch.autograd.grad(cross_entropy(model(x), y), model.head.weight)
    expected = model.head.weight - 0.25 * 0.1 * gradient
    review(learner, schedule)
    torch.testing.assert_close(model.head.weight, expected, atol=1e-7, rtol=0)


def test_a_review_costs_whole_batches_and_leaves_the_stream_and_the_draws_alone():
    plain, reviewed = (trained(memory=25, review=share) for share in (0, 0.1))
    costs = [learner.network.cost for learner in (plain, reviewed)]
    assert costs[1].totals["flops"] - costs[0].totals["flops"] == 3 * 20 * costs[0].prices["training"]
    assert np.array_equal(plain.source.usage.by_row, reviewed.source.usage.by_row)
    assert plain.progress.steps == reviewed.progress.steps


@pytest.mark.parametrize(
    ("select", "memory", "passes"), [("mir-least", 20, 4 + 4), ("aser-even", 20, 4 + 4 + 10), ("aser-even", 30, 0)]
)
def test_what_a_draw_costs_after_thirty_items(select, memory, passes):
    learner, schedule = in_mid_stream(run_for(select=select, memory=memory, candidates=4, replay_batch=2))
    step(learner, schedule, schedule.rows[:10])
    cost = learner.network.cost
    assert cost.totals["select_flops"] == passes * cost.prices["forward"]
