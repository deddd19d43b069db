import math

import numpy as np
import pytest
import torch
from internals import learner_for, trained
from streams import COLOUR, result_of
from torch import nn

from replaybench import ReplayBenchError
from replaybench.methods.generative import GENERATORS
from replaybench.models.gan import GAN, WassersteinGAN
from replaybench.models.vae import VAE
from replaybench.spec import Spec
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.loop import train

GENERATIVE = {"method": "generative"}
REAL, LABELS = torch.tensor([1.0, 0.0]).expand(2, 1, 1, 2), torch.tensor([0, 1])


def by_hand(kind, classes=0):
    """For images of two pixels. All its layers give 0, so it draws grey ones: (0.5, 0.5)."""
    generator = kind(Spec(vae_latent=1, gan_latent=1), (1, 1, 2), classes, True)
    for weight in generator.parameters():
        weight.data.zero_()
    if kind is not VAE:
        slopes = torch.tensor([[3.0, -4.0], [0.0, 2.0]])[: classes or 1]
        generator.discriminator.forward = lambda x: ((x + 1) / 2 if kind is GAN else x).flatten(1) @ slopes.T
    return generator


def losses_of(generator):
    return [
        objective.losses(REAL, LABELS, np.random.default_rng(0)).tolist()
        for objective in generator.objectives().values()
    ]


def softplus(score):
    return math.log(1 + math.exp(score))


def test_the_vaes_loss_by_hand():
    vae = by_hand(VAE)
    vae.encoder[-1].bias.data = torch.tensor([2.0, math.log(3)])
    np.testing.assert_allclose(losses_of(vae), [[2 * math.log(2) + (4 + 3 - 1 - math.log(3)) / 2] * 2], rtol=1e-6)


def test_the_gans_losses_by_hand():
    # Class 0 scores the real image 3 and the grey one -0.5. Class 1 scores them 0 and 1.
    first, second = [softplus(-3) + softplus(-0.5), softplus(0.5)], [softplus(0) + softplus(1), softplus(-1)]
    np.testing.assert_allclose(np.transpose(losses_of(by_hand(GAN))), [first, first], rtol=1e-6)
    np.testing.assert_allclose(np.transpose(losses_of(by_hand(GAN, classes=2))), [first, second], rtol=1e-6)


def test_the_wasserstein_losses_by_hand():
    # The slopes' lengths are 5 and 2.
    first, second = [-0.5 - 3 + 10 * 4**2, 0.5], [1 - 0 + 10 * 1**2, -1]
    assert np.transpose(losses_of(by_hand(WassersteinGAN))).tolist() == [first, first]
    assert np.transpose(losses_of(by_hand(WassersteinGAN, classes=2))).tolist() == [first, second]


def test_the_penalty_is_taken_between_the_images_and_trains_the_critic():
    gan, rng, weight = by_hand(WassersteinGAN), np.random.default_rng(0), torch.tensor(1.0, requires_grad=True)
    gan.discriminator.forward = lambda pixels: weight * pixels[..., 0].flatten(1).square()
    gan.discriminator_losses(REAL, LABELS, np.random.default_rng(0)).sum().backward()
    gan.noise(2, rng, "cpu")
    slopes = 2 * (0.5 + 0.5 * rng.random(2, np.float32))
    assert weight.grad.item() == pytest.approx((0.25 - 1 + 20 * (slopes - 1) * slopes).sum())


@pytest.mark.parametrize(("name", "turns"), [("gan", 14), ("wgan-gp", 2)])
def test_the_budget_is_spent_on_each_task_but_the_last_and_counted_in_flops(name, turns):
    learner = trained(**GENERATIVE, generator=name, generator_steps=7, generator_batch=6, gan_latent=5, updates=2)
    source, width = learner.source, learner.source.generator.discriminator[1].out_features
    steps = {
        key: source.optimizer.state[objective.weights[0]]["step"]
        for key, objective in source.generator.objectives().items()
    }
    assert steps == {"discriminator": 14, "player": turns}

    code, image, score = 2 * 5 * width, 2 * 64 * width, 2 * width  # One product with each layer's weights.
    decode, judge = code + image, image + score
    discriminator = decode + 2 * (2 * judge + score)
    # The penalty: a pass, its slope, and the slope's gradient, which goes through the first layer three times.
    discriminator += (name == "wgan-gp") * (2 * judge + 3 * image + score)
    player = decode + 2 * judge + decode + image
    assert [learner.network.cost.prices[kind] for kind in ("decode", *steps)] == [decode, discriminator, player]
    prices = learner.network.cost.prices
    classifier = 2 * (90 * prices["training"] + 60 * (prices["training"] + prices["forward"] + decode))
    generator = 6 * (14 * discriminator + turns * player) + 7 * 3 * decode
    assert learner.network.cost.totals["flops"] == classifier + generator


def test_the_generators_batches_weigh_tasks_equally_and_hold_no_earlier_sample():
    learner, batches = learner_for(**GENERATIVE, generator_steps=1, generator_batch=6, tasks=4), []
    learner.source._train = lambda number, rows, old, share: batches.append((number, rows, old, share))
    train(learner, Checkpoints())
    assert [(number, len(rows), share) for number, rows, _, share in batches] == [(0, 6, 1), (1, 3, 0.5), (2, 2, 1 / 3)]
    for task, (_, rows, old, _) in zip(learner.network.tasks, batches, strict=False):
        assert set(rows) <= set(task.train)
        assert len(rows) + (len(old[0]) if old else 0) == 6


@pytest.mark.parametrize("name", ["vae", "gan", "wgan-gp"])
def test_a_conditional_generator_draws_the_class_that_it_is_asked_for(name):
    steps = 150 if name == "wgan-gp" else 60
    learner = trained(**GENERATIVE, generator=name, conditional=True, generator_steps=steps, tasks="2,4")
    generator, inputs, rows = learner.source.generator, learner.network.inputs, learner.network.tasks[0].train
    means = torch.stack([inputs.x(rows[inputs.labels(rows) == label]).mean(0) for label in (0, 1)])
    drawn = generator.decode(torch.zeros(2, generator.latent), LABELS)
    assert torch.cosine_similarity((drawn[0] - drawn[1]).flatten(), (means[0] - means[1]).flatten(), 0) > 0.5
    assert learner.source.usage.by_class[:2].all() and not learner.source.usage.by_class[2:].any()
    assert "classifier" not in learner.source.frozen


def test_colour_images_get_a_convolutional_gan_and_a_sheet():
    settings = {"generator": "wgan-gp", "conditional": True, "generator_steps": 3, "generator_batch": 2}
    learner = trained(**GENERATIVE, **settings, data=COLOUR, model="mlp", select="loss")
    assert isinstance(learner.source.generator.discriminator[0], nn.Conv2d)
    assert {name: grid.shape for name, grid in learner.source.pictures().items()} == {"generated.png": (2, 16, 3, 8, 8)}


def test_a_generator_that_diverges_is_reported():
    assert result_of(**GENERATIVE, generator="gan", gan_lr=1e30, generator_steps=4)["status"] == "diverged"


@pytest.mark.parametrize(
    ("settings", "unused"),
    [
        ({"generator": "gan", "vae_lr": 0.1}, "vae_lr"),
        ({"gan_latent": 3}, "gan_latent"),
        ({"generator_batch": 8}, "generator_batch"),
        ({"conditional": True, "soft_labels": True}, "soft_labels"),
        ({"method": "replay", "generator": "gan"}, "generator"),
    ],
)
def test_a_setting_of_another_generator_has_no_effect(settings, unused):
    with pytest.raises(ReplayBenchError, match=f"the setting {unused} has no effect"):
        result_of(**GENERATIVE | settings)


def test_a_generators_batch_needs_room_for_a_new_and_a_generated_sample():
    with pytest.raises(ReplayBenchError, match="generator_batch should be greater than or equal to 2"):
        result_of(generator_batch=1)


def test_a_new_generator_needs_only_its_line_in_the_table(monkeypatch):
    class Narrow(VAE):
        @classmethod
        def defaults(cls, is_dense):
            return {"vae_latent": 2}

    monkeypatch.setitem(GENERATORS, "narrow", Narrow)
    result = result_of(**GENERATIVE, generator="narrow")
    assert (result["status"], result["spec"]["vae_latent"], result["spec"]["gan_lr"]) == ("finished", 2, None)
    with pytest.raises(ReplayBenchError, match="unknown generator 'narow'; did you mean 'narrow'"):
        result_of(**GENERATIVE, generator="narow")
