"""The look-ahead steps a copy, whatever a framework has done to the optimiser."""

import pytest
import torch
from accelerate import Accelerator
from selection.toys import batch, network, pool_of, surroundings
from torch.nn.functional import cross_entropy
from torch.optim import SGD, AdamW, Optimizer

from replaybench import ReplayBenchError
from replaybench.selection.view import ModelView

NEW, OLD = batch(5, seed=1), batch(8)


def accelerated(optimizer):
    return Accelerator(cpu=True).prepare(optimizer)


def subclassing_wrapper(optimizer):
    """Passes for the optimiser's own class, and hands everything on to it."""

    class Wrapper(type(optimizer)):
        def __init__(self):
            self._inner = optimizer

        def __getattr__(self, name):
            return getattr(optimizer, name)

        def step(self):
            optimizer.step()

    return Wrapper()


def copied_with_its_patches(optimizer):
    """A scheduler replaces `step` on the instance."""

    class Whole(type(optimizer)):
        def __getstate__(self):
            return vars(self)

    optimizer.__class__ = Whole
    return optimizer


def hooked(optimizer):
    optimizer.register_step_pre_hook(lambda *_: optimizer.zero_grad())
    return optimizer


def scores(model, optimizer):
    view = ModelView(model, incoming=lambda: pool_of(*NEW), optimizer=optimizer)
    return view.lookahead().losses(pool_of(*OLD)) - view.losses(pool_of(*OLD))


def with_pending_gradients():
    model = network()
    cross_entropy(model(OLD[0]), OLD[1]).backward()
    return model


@pytest.mark.parametrize("kind", [SGD, AdamW])
@pytest.mark.parametrize(
    "wrap",
    [accelerated, subclassing_wrapper, copied_with_its_patches, hooked, lambda o: subclassing_wrapper(accelerated(o))],
)
def test_a_wrapped_and_scheduled_optimiser_gives_the_plain_ones_scores(wrap, kind):
    model = with_pending_gradients()
    expected, inner = scores(model, kind(model.parameters(), 0.1)), kind(model.parameters(), 0.1)
    wrapped = wrap(inner)
    schedule = torch.optim.lr_scheduler.LambdaLR(wrapped if wrap is accelerated else inner, lambda step: 1.0)
    before = surroundings(model, inner)
    assert torch.equal(scores(model, wrapped), expected) and expected.abs().min() > 0
    assert surroundings(model, inner) == before and schedule.last_epoch == 0


def bound_by_its_class(model):
    class Bound(AdamW):
        def step(self):
            AdamW.step(real)

    AdamW(model.parameters())
    real = Bound(model.parameters(), 0.1)
    return real


def never_copied(model):
    class Shared(AdamW):
        def __deepcopy__(self, memo):
            return self

    return Shared(model.parameters(), 0.1)


def chained(model):
    class Chain(Optimizer):
        def step(self):
            for part in self.parts:
                part.step()

    chain = Chain(model.parameters(), {})
    chain.parts = [SGD(layer.parameters(), 0.1) for layer in (model[0], model[2])]
    return chain


@pytest.mark.parametrize("make", [bound_by_its_class, never_copied, chained])
def test_an_optimiser_whose_copy_would_reach_the_real_one_is_refused_untouched(make):
    model = with_pending_gradients()
    optimizer = make(model)
    before = surroundings(model, optimizer)
    with pytest.raises(ReplayBenchError, match="cannot look ahead"):
        scores(model, optimizer)
    assert surroundings(model, optimizer) == before
