import numpy as np
import pytest
import torch
from torch.nn import functional

from replaybench.data.dataset import TRAIN, ReadOptions
from replaybench.errors import ReplayBenchError
from replaybench.raven.data import CONFIGURATIONS, read_raven
from replaybench.raven.data.assembly import shrink
from replaybench.raven.data.drawing import draw_problem
from replaybench.raven.data.problems import make_problem
from replaybench.raven.networks import RelBase, ScatteringLearner, SlotReasoner, SmallReasoner

every = pytest.mark.parametrize("network", [RelBase, ScatteringLearner, SlotReasoner, SmallReasoner])


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def scaled(pixels):
    return 1 - torch.from_numpy(pixels) / 255


def step(model, optimiser, x, y):
    optimiser.zero_grad()
    loss = functional.cross_entropy(model(x), y)
    loss.backward()
    optimiser.step()
    return loss.item()


def test_rel_base_has_the_published_parameters():
    model = RelBase((16, 80, 80))
    stages = [*model.panel_encoder, model.sequence_encoder[0], model.sequence_encoder[2], model]
    counts = [sum(parameter.numel() for parameter in stage.parameters()) for stage in stages]
    assert counts == [204_288, 252_144, 63_104, 180_800, 1_226_673]


def test_rel_base_drops_whole_positions():
    dropped = RelBase((16, 80, 80)).sequence_encoder[0].units[0](torch.rand(2, 9, 400)) == 0
    assert dropped.any() and torch.equal(dropped.any(1), dropped.all(1))


@every
@pytest.mark.parametrize("shape", [(16, 8, 8), (3, 32, 32), (784,)])
def test_other_shapes_are_refused(network, shape):
    with pytest.raises(ReplayBenchError, match="16 panels"):
        network(shape)


@every
@pytest.mark.parametrize("shape", [(16, 32, 32), (16, 21, 38)])
def test_one_problem_trains_every_parameter_through_the_head(network, shape):
    model, outputs = network(shape), []
    model.head.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    logits = model(torch.rand(1, *shape))
    assert logits.shape == (1, 8) and torch.equal(logits.flatten(), outputs[0].flatten())
    logits.square().sum().backward()
    # By its definition, SCL has blocks on a single value, whose layer norm passes no gradient.
    weights = [weight for name, weight in model.named_parameters() if ".residual." not in name]
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in weights)


@every
@torch.no_grad()
def test_candidates_are_scored_apart_and_in_any_order(network):
    model, x = network((16, 32, 32)).eval(), torch.rand(2, 16, 32, 32)
    logits, order = model(x), torch.randperm(8)
    shuffled = torch.cat([x[:, :8], x[:, 8 + order]], 1)
    torch.testing.assert_close(model(shuffled), logits[:, order])
    torch.testing.assert_close(model.replay_features(shuffled), model.replay_features(x))
    x[0, 15] = 0
    assert torch.isclose(model(x), logits, atol=1e-6).flatten().tolist() == [True] * 7 + [False] + [True] * 8


def test_small_reasoner_copes_with_blank_panels():
    model = SmallReasoner((16, 32, 32))
    model(torch.zeros(1, 16, 32, 32)).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_small_reasoner_learns_center():
    problems = [make_problem(CONFIGURATIONS[0], k, seed=5) for k in range(500)]
    x = scaled(np.stack([shrink(draw_problem(problem), 32) for problem in problems]))
    y = torch.tensor([problem.target for problem in problems])
    model = SmallReasoner((16, 32, 32))
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(400, (100, 12)):
        step(model, optimiser, x[rows], y[rows])
    assert (model(x[400:]).argmax(1) == y[400:]).float().mean() > 0.35


def test_rel_base_trains_on_published_files(real_data):
    dataset = read_raven(ReadOptions(root=str(real_data / "raven-sample"), per_configuration=1))
    rows = np.flatnonzero(dataset.part == TRAIN)[:1]
    x, y = scaled(dataset.take(rows)), torch.from_numpy(dataset.y[rows])
    model = RelBase(x.shape[1:])
    optimiser = torch.optim.Adam(model.parameters(), 3e-4)
    losses = []
    for _ in range(3):
        torch.manual_seed(0)  # On one problem, new dropout masks would move the loss more than a step does.
        losses.append(step(model, optimiser, x, y))
    assert losses[-1] < losses[0] / 2
