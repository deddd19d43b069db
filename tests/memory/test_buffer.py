import gc
import subprocess
import sys
import warnings
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from selection.toys import batch, filled, frozen, needs_of, network
from torch import nn
from torch.nn.functional import cross_entropy

from replaybench import ReplayBenchError, ReplayBuffer
from replaybench.memory.policies import POLICIES

Pair = namedtuple("Pair", "x y")
X, Y = batch(12)


def cached(buffer):
    return buffer.state_dict()["columns"]["score"]


@pytest.mark.parametrize(
    "pack",
    [
        lambda x, y: x,
        lambda x, y: (x, y),
        lambda x, y: [x, y],
        Pair,
        lambda x, y: {"image": x, "label": y, "more": [y, {"again": x}]},
    ],
)
def test_samples_come_back_in_their_structure(pack):
    buffer = ReplayBuffer(20, "entropy")
    buffer.add(pack(X, Y))
    draw = buffer.draw(4, network())
    expected = pack(X[draw.slots], Y[draw.slots])
    assert type(draw.samples) is type(expected)
    assert frozen(draw.samples) == frozen(expected)
    assert draw.slots.tolist() == filled("entropy").draw(4, network()).slots.tolist()


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64", "float16", "bfloat16", "bool", "complex64"])
def test_types_are_kept(dtype):
    buffer, values = ReplayBuffer(5), torch.tensor([0, 1, 200]).to(getattr(torch, dtype))
    buffer.add((values, values[:, None]))
    assert frozen(buffer.samples()) == frozen((values, values[:, None]))


def test_the_user_says_how_to_call_the_model_and_where_labels_are():
    expected = filled("loss").draw(4, network()).slots.tolist()
    buffer = ReplayBuffer(
        20,
        "loss",
        labels=lambda samples: (samples["name"] + 7) // 100,
        transform=lambda samples: samples | {"half": samples["half"] * 2},
        forward=lambda model, samples: model(samples["half"]),
    )
    buffer.add({"half": X / 2, "name": Y * 100 - 7})
    draw = buffer.draw(4, network())
    assert draw.slots.tolist() == expected
    assert torch.equal(draw.samples["half"], X[expected])


def test_storage_shares_nothing_with_inputs_or_outputs():
    buffer, x = ReplayBuffer(20, "max-loss"), X.clone().requires_grad_()
    derived, y = x * 1, Y.clone()
    buffer.add((derived, y), logits=network()(derived))
    alive = [weakref.ref(part.untyped_storage()) for part in (x, derived, y)]
    del x, derived, y
    gc.collect(0)
    assert [reference() for reference in alive] == [None] * 3
    for samples in (buffer.sample(12), buffer.samples(), buffer.state_dict()["samples"]):
        samples[0].zero_()
    assert frozen(buffer.samples()) == frozen((X, Y))


def test_a_model_that_changes_its_input_does_not_change_the_draw():
    draw = filled("max-loss").draw(4, nn.Sequential(nn.ReLU(inplace=True), network()))
    assert torch.equal(draw.samples[0], X[draw.slots])


def test_storage_is_allocated_once_however_long_the_stream():
    buffer = filled(capacity=30)
    contents = buffer._memory.contents
    arrays = [*contents.tensors, *contents.columns.values()]
    for _ in range(50):
        buffer.add((X, Y))
        buffer.sample(3)
    assert all(a is b for a, b in zip(arrays, [*contents.tensors, *contents.columns.values()], strict=True))
    assert {len(array) for array in arrays} == {30}


@pytest.mark.parametrize("capacity", [10**12, 10**30])
@pytest.mark.parametrize("keep", POLICIES)
def test_a_capacity_that_no_memory_holds_costs_only_what_is_stored(capacity, keep):
    buffer, restored = (ReplayBuffer(capacity, "max-loss", keep=keep) for _ in range(2))
    for _ in range(3):
        buffer.add((X, Y), model=MODEL)
    restored.load_state_dict(buffer.state_dict())
    restored.add((X, Y), model=MODEL)
    assert frozen(restored.samples()) == frozen((X.repeat(4, 1), Y.repeat(4)))
    assert len(restored.sample(capacity, MODEL)[0]) == 48


def test_samples_that_no_memory_holds_are_refused_in_one_line():
    buffer = ReplayBuffer(10)
    with pytest.raises(ReplayBenchError, match=r"^the buffer cannot get memory for 10 samples; .*storage=$"):
        buffer.add(torch.zeros(1, 1).expand(2, 10**15))
    buffer.add((X, Y))
    assert len(buffer) == 10


def test_an_unbounded_buffer_keeps_everything():
    buffer = ReplayBuffer(None)
    for part in torch.arange(5000).split(700):
        buffer.add(part)
    assert torch.equal(buffer.samples(), torch.arange(5000))


@pytest.mark.parametrize("select", ["random", "max-loss", "min-margin:balanced", "max-time", "class-balanced"])
def test_cached_strategies_load_only_the_items_chosen(select):
    loaded = []
    buffer = ReplayBuffer(None, select, transform=lambda samples: loaded.append(len(samples[0])) or samples)
    x, y = batch(500)
    buffer.add((x, y), logits=x)
    buffer.sample(6)
    assert loaded == [6]


def test_cached_scores_are_filled_in_once_and_refreshed_only_when_drawn():
    buffer, model = filled("max-loss"), network()
    buffer.sample(1, model)
    expected = cross_entropy(model(X).double(), Y, reduction="none").detach()
    nn.init.zeros_(model[2].weight), nn.init.zeros_(model[2].bias)
    expected[buffer.draw(3, model).slots] = np.log(3)
    assert cached(buffer) == pytest.approx(expected, abs=1e-6)


def test_a_late_update_skips_replaced_items():
    buffer = ReplayBuffer(3, "min-logit-distance", keep="ring")
    buffer.add((X[:3], Y[:3]), logits=torch.ones(3, 3))
    draw = buffer.draw(3)
    buffer.add((X[:1], Y[:1]), logits=torch.full((1, 3), 7.0))
    buffer.update(draw, torch.tensor(draw.slots + 2.0)[:, None].expand(3, 3))
    assert cached(buffer).tolist() == [-7, -3, -4]


def test_an_update_for_items_that_a_loaded_state_lacks_is_skipped():
    buffer = filled("max-loss")
    draw = buffer.draw(12, network())
    buffer.load_state_dict(filled("max-loss", n=2).state_dict())
    buffer.update(draw, torch.zeros(12, 3))
    assert cached(buffer).tolist() == pytest.approx([np.log(3)] * 2)


@pytest.mark.parametrize("select", ["mir:cached", "bald:cached", "aser:cached"])
def test_scores_that_logits_cannot_give_wait_for_the_next_draw(select):
    buffer, model = ReplayBuffer(20, select), network()
    buffer.add((X, Y), logits=model(X))
    draw = buffer.draw(2, model, **needs_of(model))
    assert cached(buffer).isfinite().all()
    with pytest.raises(ReplayBenchError, match="logits alone"):
        buffer.update(draw, torch.zeros(2, 3))


def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(nn.Linear(4, 3))


def mir_with(model, optimizer=None, **changes):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    return lambda buffer: buffer.sample(2, model, **{"incoming": (X, Y), "optimizer": optimizer} | changes)


MODEL, DIVERGED = network(), torch.full((12, 3), torch.nan)
REFUSED_CALLS = [
    ("random", lambda b: b.add((X.double(), Y)), "float32 samples of shape"),
    ("random", lambda b: b.add((X[:, :2], Y)), r"shape \(2,\)"),
    ("random", lambda b: b.add({"x": X, "y": Y}), "structure"),
    ("random", lambda b: b.add((X, Y[:3])), "same first dimension"),
    ("random", lambda b: b.add((X[0], Y[0])), "batch of one"),
    ("random", lambda b: b.add((X, Y.numpy())), "must be a tensor"),
    ("random", lambda b: b.add((X, Y), task=-1), "task must be"),
    ("random", lambda b: b.sample(-1), "k must be"),
    ("random", lambda b: b.sample(2, exclude_task="0"), "exclude_task must be"),
    ("random", lambda b: b.sample(2, len), "nn.Module"),
    ("entropy", lambda b: b.sample(2), "pass model="),
    ("entropy", lambda b: b.sample(2, nn.Flatten(0)), "logits shaped"),
    ("entropy", lambda b: b.sample(2, nn.Linear(4, 1)), "only one"),
    ("entropy", lambda b: b.sample(2, network().double()), "torch.float32 inputs"),
    ("entropy", lambda b: b.sample(2, scripted()), "TorchScript"),
    ("loss", lambda b: b.sample(2, nn.Linear(4, 2)), "label 2 is not one of the model's 2 outputs"),
    ("kmeans", lambda b: b.sample(2, nn.Identity()), "features="),
    ("bald", lambda b: b.sample(2, nn.Identity()), "no nn.Linear"),
    ("aser", lambda b: b.sample(2, MODEL), "pass incoming="),
    ("mir", lambda b: b.sample(2, MODEL, incoming=(X, Y)), "optimizer="),
    ("mir", mir_with(MODEL, incoming=X), "integer label"),
    ("mir", mir_with(MODEL, incoming=(X[:0], Y[:0])), "no samples"),
    ("mir", mir_with(network().requires_grad_(False)), "no trained weight"),
    ("mir", lambda b: mir_with(MODEL, torch.optim.Adam(network().parameters()))(b), "no trained weight"),
    ("mir", lambda b: mir_with(MODEL, torch.optim.LBFGS(MODEL.parameters()))(b), "LBFGS"),
    ("max-loss", lambda b: b.sample(2, nn.Flatten(0)), "logits shaped"),
    ("max-loss", lambda b: b.add((X, Y), logits=X[:3]), r"shaped \(12, classes\)"),
    ("max-loss", lambda b: b.add((X, Y), logits=X[:, 0]), r"shaped \(12, classes\)"),
    ("max-loss", lambda b: b.add((X, Y), logits=DIVERGED), "NaN"),
    ("max-loss", lambda b: b.add((X, Y - 1), logits=X), "label -1"),
    ("max-loss", lambda b: b.update((X, Y), X), "result of draw"),
]


@pytest.mark.parametrize(("select", "call", "message"), REFUSED_CALLS)
def test_a_refused_call_says_why_in_a_line_and_changes_nothing(select, call, message):
    buffer = ReplayBuffer(15, select)
    buffer.add((X, Y), logits=X)
    before = frozen(buffer.state_dict())
    with pytest.raises(ReplayBenchError, match=message) as refusal:
        call(buffer)
    assert "\n" not in str(refusal.value)
    assert frozen(buffer.state_dict()) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity must be"),
        ({"capacity": 2.5}, "capacity must be"),
        ({"transform": False}, "transform should be a function"),
        ({"seed": None}, "seed must be"),
        ({"candidates": 1}, "2 samples among 1 candidates"),
        ({"keep": "rng"}, "did you mean 'ring'"),
        ({"keep": "ring", "capacity": None}, "keeps everything"),
        ({"keep": "herding"}, "pass model="),
        ({"scoring_norm": "bach"}, "did you mean 'batch'"),
        ({"labels": 5}, "finds nothing"),
        ({"labels": 0}, "one integer per sample"),
        ({"labels": lambda samples: Y[:3]}, "3 labels for 12 samples"),
        ({"select": "kmeans", "features": "trunk"}, "unknown layer"),
        ({"select": "kmeans", "features": lambda model, samples: samples}, "must be a tensor"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ReplayBenchError, match=message):
        filled(**options).sample(2, MODEL)


@given(
    keep=st.sampled_from(list(POLICIES)),
    select=st.sampled_from(["random", "min-replays", "class-balanced"]),
    capacity=st.integers(1, 9),
    seed=st.integers(0, 2**70),
    batches=st.lists(st.lists(st.sampled_from([-(2**63), -1, 0, 7, 2**63 - 1]), max_size=7), min_size=1, max_size=5),
    k=st.integers(0, 11),
)
def test_a_buffer_always_holds_distinct_whole_items_of_the_stream(keep, select, capacity, seed, batches, k):
    labels = (lambda samples: samples[1] % 3) if keep == "gss" else None
    buffer = ReplayBuffer(capacity, select, seed=seed, keep=keep, labels=labels)
    y = torch.tensor([label for part in batches for label in part], dtype=torch.int64)
    x, seen = batch(len(y))[0], 0
    for rows in torch.arange(len(y)).split([len(part) for part in batches]):
        buffer.add((x[rows], y[rows], rows), model=MODEL)
        seen += len(rows)
        assert len(buffer) == min(seen, capacity)
        if seen:
            assert len(buffer.samples()[2].unique()) == len(buffer)
            draw = buffer.draw(k)
            assert len(set(draw.ids)) == len(draw.ids) == min(k, len(buffer))
            assert frozen(draw.samples) == frozen((x[draw.ids], y[draw.ids], torch.arange(len(y))[draw.ids]))


def test_importing_the_buffer_loads_no_data_training_or_experiment_code():
    code = "import sys; from replaybench import ReplayBuffer, parts; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    packages = {name.split(".")[1] for name in loaded if name.startswith("replaybench.")}
    assert "memory" in packages
    assert not packages & {"data", "training", "experiments", "integrations"}
    assert not {"transformers", "lightning"} & set(loaded)
