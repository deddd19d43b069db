import numpy as np
import pytest
import torch
from internals import comparable, resumed_after_every_step, run_for
from streams import PUZZLES

from replaybench.raven.networks import RelBase, ScatteringLearner
from replaybench.running.result import execute
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.flops import flops_of


def products(model, side):
    """Multiply-accumulates for one problem."""
    with torch.no_grad():
        return flops_of(lambda: model.eval()(torch.zeros(1, 16, side, side))) // 2


def worked_products(sides):
    """From the side of each convolution's output."""
    convolutions = sum(side**2 * 9 * pair for side, pair in zip(sides, (16, 16 * 16, 16 * 32, 32 * 32), strict=True))
    panel = convolutions + 32 * sides[-1] ** 2 * 80 + 10 * (256 * 128 + 128 * 8 + 2 * 8 * 8) + 2 * 80 * 80
    candidate = 80 * 5 * (9 * 64 + 64 * 32 + 32) + 400 * 128 + 128
    return 16 * panel + 8 * candidate


@pytest.mark.parametrize(("side", "count"), [(160, 137_286), (80, 131_286)])
def test_the_published_parameters(side, count):
    assert sum(weight.numel() for weight in ScatteringLearner((16, side, side)).parameters()) == count


def test_a_fifteenth_of_rel_bases_arithmetic():
    counted = products(ScatteringLearner((16, 160, 160)), 160)
    assert counted == pytest.approx(worked_products((80, 40, 20, 10)), abs=10)
    assert round(counted / 1e6) == 137
    assert round(products(RelBase((16, 80, 80)), 80) / counted) == 15


def by_the_definition(weights, panels):
    """One problem's logits in NumPy, a panel, a group and a candidate at a time."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def mlp(name, x, layers):
        for layer in range(layers):
            x = linear(f"{name}.{2 * layer}", x.clip(0) if layer else x)
        return x

    def residual(name, x):
        y = x
        for norm, layer in ((f"{name}.branch.{at}", f"{name}.branch.{at + 2}") for at in (0, 3)):
            y = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 1e-5)
            y = linear(layer, (y * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]).clip(0))
        return x + y

    def encode(panel):
        maps = panel[:, :, None]
        for at in range(0, 12, 3):
            windows = np.lib.stride_tricks.sliding_window_view(np.pad(maps, [(1, 1), (1, 1), (0, 0)]), (3, 3), (0, 1))
            maps = np.tensordot(windows[::2, ::2], weights[f"convolutions.{at}.weight"], ([2, 3, 4], [1, 2, 3]))
            scale, shift, mean, variance = (
                weights[f"convolutions.{at + 1}.{name}"] for name in ("weight", "bias", "running_mean", "running_var")
            )
            maps = (maps + weights[f"convolutions.{at}.bias"] - mean) / np.sqrt(variance + 1e-5)
            maps = (maps * scale + shift).clip(0)
        groups = np.split(linear("placing", maps.reshape(-1, 32).T), 10, axis=1)
        attributes = [residual("attributes.1", mlp("attributes.0", group.ravel(), 2)) for group in groups]
        return residual("mixing", np.concatenate(attributes))

    def score(nine):
        five = np.hstack([residual(f"relations.{n}.residual", mlp(f"relations.{n}.mlp", nine.T, 3)) for n in range(5)])
        shares = np.exp(five) / np.exp(five).sum(1, keepdims=True)
        return linear("head", linear("hidden.0", shares.ravel()).clip(0)).item()

    features = [encode(panel) for panel in panels]
    return [score(np.stack([*features[:8], candidate])) for candidate in features[8:]]


@torch.no_grad()
def test_logits_are_those_of_the_definition():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, pixels = ScatteringLearner((16, 20, 36)).double(), torch.randint(256, (2, 16, 20, 36)).double()
        for weight in model.parameters():  # So that no layer is nearly idle, as the residual ones are at first.
            weight += 0.1 * torch.randn_like(weight)
    model(1 - pixels / 255)  # Moves the stored statistics.
    weights = {name: value.numpy() for name, value in model.state_dict().items()}
    expected = by_the_definition(weights, pixels[1].numpy())
    assert np.ptp(expected) > 0.01
    assert model.eval()(1 - pixels / 255)[1].tolist() == pytest.approx(expected, abs=1e-9)


def test_a_run_resumes_exactly_and_counts_its_flops(tmp_path):
    settings = {"model": "scl", "tasks": 2, "samples_per_task": 2, "base_epochs": 1, "replay_batch": 1}
    run = run_for(**PUZZLES | settings)
    expected = execute(run, Checkpoints(), save_model=True)
    assert comparable(resumed_after_every_step(run, tmp_path)) == comparable(expected)
    # Two base problems, then two steps of two. Each product has two gradients, but pixels need none.
    training = 2 * (3 * worked_products((10, 5, 3, 2)) - 16 * 10**2 * 9 * 16)
    assert expected.result["cost"]["flops"] == pytest.approx(6 * training, rel=1e-5)
