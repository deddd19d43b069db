"""Every argument of the buffer and the parts, with every kind of value that is wrong for it."""

import pytest
import torch
from selection.toys import batch, filled, network, rng
from torch import nn
from wrong_types import faults_of

from replaybench import ReplayBuffer, parts

X, Y = batch(4)
MODEL = network(nn.BatchNorm1d(6))


def used(**options):
    """Some values can only be found wrong beside samples and a model."""
    filled(**{"select": "kmeans"} | options).sample(2, MODEL)


def updated(**options):
    buffer = filled("max-loss", n=4)
    buffer.update(**{"draw": buffer.draw(4, MODEL)} | options)


def drawing(method):
    right = {"k": 2, "model": MODEL, "incoming": (X, Y), "optimizer": torch.optim.SGD(MODEL.parameters(), 0.1)}
    return lambda **options: getattr(filled("mir"), method)(**right | options)


def given(function, **right):
    return lambda **options: function(**right | options)


# For each argument, the kinds of value that are not wrong for it.
CALLS = {
    "ReplayBuffer": (
        used,
        dict.fromkeys(("select", "seed", "keep", "scoring_norm", "pad_side"), "")
        | dict.fromkeys(("capacity", "candidates", "forward", "features", "labels", "transform", "loss", "pad"), "none")
        | {"storage": "none text"},
    ),
    "add": (
        given(lambda **options: ReplayBuffer(9, "max-loss").add(**options), batch=(X, Y)),
        dict.fromkeys(("batch", "task", "uses"), "") | dict.fromkeys(("model", "logits", "ids", "scores"), "none"),
    ),
    **{
        method: (drawing(method), dict.fromkeys(("k", "model", "incoming", "optimizer"), "") | {"exclude_task": "none"})
        for method in ("sample", "draw")
    },
    "update": (given(updated, logits=X), dict.fromkeys(("draw", "logits"), "")),
    "update with scores": (given(updated, scores=Y), {"scores": ""}),
    "remove": (given(lambda ids: filled().remove(ids), ids=[0]), {"ids": ""}),
    "load_state_dict": (given(filled().load_state_dict, state=filled().state_dict()), {"state": ""}),
    "restricted_cross_entropy": (
        given(parts.restricted_cross_entropy, logits=X, labels=Y, classes=Y),
        dict.fromkeys(("logits", "labels", "classes"), ""),
    ),
    "crop_and_flip": (
        given(parts.crop_and_flip, images=torch.zeros(2, 1, 5, 5), rng=rng()),
        dict.fromkeys(("images", "rng", "crop"), "") | {"flip": "none"},
    ),
    "warp": (
        given(parts.warp, images=torch.zeros(2, 1, 5, 5), rng=rng()),
        dict.fromkeys(("images", "rng", "strength"), ""),
    ),
    "AveragedWeights": (given(parts.AveragedWeights, model=MODEL, rate=0.1), dict.fromkeys(("model", "rate"), "")),
    "AveragedWeights.load_state_dict": (
        given((average := parts.AveragedWeights(MODEL, 0.1)).load_state_dict, state=average.state_dict()),
        {"state": ""},
    ),
    "reestimate_norm": (given(parts.reestimate_norm, model=MODEL, inputs=X), dict.fromkeys(("model", "inputs"), "")),
    "NearestClassMean": (
        given(parts.NearestClassMean, features=X, labels=Y),
        dict.fromkeys(("features", "labels"), ""),
    ),
    "NearestClassMean()": (given(parts.NearestClassMean(X, Y), features=X), {"features": ""}),
}


@pytest.mark.parametrize(("call", "arguments"), CALLS.values(), ids=CALLS)
def test_a_wrong_type_is_refused_in_one_line(call, arguments):
    call()
    assert faults_of(call, arguments) == []
