import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
from selection.toys import batch, filled, frozen, needs_of, network, pool_of, rng, surroundings
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Adam, AdamW
from torch.testing import assert_close

from replaybench.selection.access import Access
from replaybench.selection.lookahead import stepped_by_own_gradients
from replaybench.selection.view import ModelView

X, Y = batch(8)
NEW = batch(5, seed=1)
OPTIMIZERS = {
    "sgd": partial(SGD, lr=0.3),
    "momentum": partial(SGD, lr=0.3, momentum=0.9, weight_decay=0.1),
    "adam": partial(Adam, lr=0.1),
    "adamw": partial(AdamW, lr=0.1),
}


def backward(model):
    model.zero_grad()
    cross_entropy(model(NEW[0]), NEW[1]).backward()


@pytest.mark.parametrize("ready", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_lookahead_equals_a_real_step_on_a_copy(name, ready):
    model = network()
    model[0].bias.requires_grad_(False)
    optimizer = OPTIMIZERS[name]([{"params": model[0].parameters(), "lr": 0.05}, {"params": model[2].parameters()}])
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    backward(model)
    optimizer.step()
    schedule.step()
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    backward(twin)
    twin_optimizer.step()
    if ready:
        backward(model)
    before = surroundings(model, optimizer)
    stepped = (lambda: stepped_by_own_gradients(optimizer)) if ready else None
    view = ModelView(model, incoming=lambda: pool_of(*NEW), optimizer=optimizer, stepped=stepped)
    ahead = view.lookahead().logits(pool_of(X))
    assert torch.equal(ahead, twin(X).double())
    assert not torch.allclose(ahead, view.logits(pool_of(X)))
    assert surroundings(model, optimizer) == before


@pytest.mark.parametrize(("after", "passes"), [(nn.Identity(), 1), (nn.LogSoftmax(1), 11), (nn.ReLU(True), 11)])
def test_dropout_samples_equal_full_passes_and_share_the_trunk_where_they_can(after, passes):
    model, calls = network().append(after), []
    masks = torch.from_numpy(rng().random((10, 6), "float32") >= 0.5)
    expected = torch.stack([model[2:](model[:2](X) * mask * 2) for mask in masks], 1)
    model[0].register_forward_hook(lambda *_: calls.append(1))
    assert_close(ModelView(model).dropout_logits(pool_of(X), rng()).float(), expected)
    assert len(calls) == passes


def test_large_pools_are_split_and_keep_their_masks():
    x, view = batch(300)[0], ModelView(network())
    assert_close(view.logits(pool_of(x)).float(), network()(x))
    whole, last = view.dropout_logits(pool_of(x), rng()), view.dropout_logits(pool_of(x[-5:]), rng())
    assert_close(whole[-5:].float(), last.float())


@pytest.mark.parametrize("norm", ["running", "batch", "update"])
def test_scoring_norm(norm):
    model = network(nn.BatchNorm1d(6), nn.Dropout())
    twin = copy.deepcopy(model).eval()
    twin[1].train(norm != "running")
    start, expected = frozen(model.state_dict()), twin(X)
    assert torch.equal(ModelView(model, norm=norm).logits(pool_of(X)), expected.double())
    assert frozen(model.state_dict()) == (frozen(twin.state_dict()) if norm == "update" else start)


@pytest.mark.parametrize("select", ["mir", "bald", "entropy"])
def test_update_mode_moves_the_statistics_once_a_draw(select):
    model = network(nn.BatchNorm1d(6)).append(nn.LogSoftmax(1))
    filled(select, scoring_norm="update").sample(2, model, **needs_of(model))
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize("norm", ["batch", "update"])
def test_a_norm_layer_frozen_by_a_train_override_stays_frozen(norm):
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()

    model = Frozen(*network(nn.BatchNorm1d(6)))
    model.train()
    before = surroundings(model)
    assert torch.equal(ModelView(model, norm=norm).logits(pool_of(X)), model(X).double())
    assert surroundings(model) == before


@pytest.mark.parametrize("norm", ["running", "batch", "update"])
def test_buffers_that_change_in_evaluation_mode_are_kept(norm):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            self.calls += 1
            return x

    model = network(Counting())
    ModelView(model, norm=norm).logits(pool_of(X))
    assert model[1].calls == 0


def test_autocast_does_not_share_casts_between_scoring_and_training():
    model = network()
    view = ModelView(model, incoming=lambda: pool_of(*NEW), optimizer=SGD(model.parameters(), 1))
    with torch.autocast("cpu"):
        expected = model(X)
    with torch.autocast("cpu"):
        ahead, now = view.lookahead().logits(pool_of(X)), view.logits(pool_of(X))
        assert torch.equal(model(X), expected)
    assert not torch.equal(ahead, now)


def test_where_features_come_from():
    model = network(nn.ReLU(inplace=True))

    def features(where=None, **options):
        return ModelView(model, Access(features=where)).features(pool_of(X), **options).float()

    assert_close(features(), model[:3](X))
    assert_close(features("0"), model[0](X))
    assert_close(features(lambda model, x: x.view(8, 1, 2, 2)), X.mean(1, keepdim=True))
    model.replay_features = lambda x: 2 * x
    assert_close(features(), 2 * X)
    assert_close(features(final=True), model[:3](X))


def test_scoring_leaves_every_global_generator_alone():
    model = network()
    model.register_forward_hook(lambda _, x, logits: logits + random.random() + np.random.rand() + torch.rand(()))
    before = surroundings(model)
    filled("entropy").sample(3, model)
    assert surroundings(model) == before
