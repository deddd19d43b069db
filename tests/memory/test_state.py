import io
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from selection.toys import batch, filled, frozen, needs_of, network

from replaybench import ReplayBenchError, ReplayBuffer
from replaybench.memory.policies import POLICIES
from replaybench.selection.strategies import RECIPES


def through_a_file(buffer):
    file = io.BytesIO()
    torch.save(buffer.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    ("select", "keep", "capacity"),
    [
        *((select, "reservoir", 10) for select in RECIPES),
        *(("min-replays:balanced", keep, 10) for keep in POLICIES),
        ("bald:cached", "reservoir", 20),
        ("max-loss", "reservoir", None),
    ],
)
def test_a_restored_buffer_continues_identically(select, keep, capacity):
    model = network()

    def advance(buffer, steps):
        drawn = []
        for step in steps:
            buffer.add(batch(6, step, classes=2 + step % 2), task=step // 2, model=model)
            drawn.append(buffer.sample(4, model, **needs_of(model)))
        return frozen([drawn, buffer.state_dict()])

    original, restored = (ReplayBuffer(capacity, select, keep=keep, seed=seed) for seed in (5, 6))
    advance(original, range(3))
    restored.load_state_dict(through_a_file(original))
    assert advance(restored, range(3, 5)) == advance(original, range(3, 5))


def test_an_empty_state_empties_the_buffer():
    buffer = filled()
    buffer.load_state_dict(through_a_file(ReplayBuffer(100)))
    buffer.add(torch.ones(2))
    assert buffer.samples().tolist() == [1, 1]


def test_structures_survive_and_named_tuples_keep_their_fields():
    (x, y), original, restored = batch(3), ReplayBuffer(5), ReplayBuffer(5)
    original.add({"pair": namedtuple("Pair", "x y")(x, y), "list": [x, ()], "tuple": (y,)})
    restored.load_state_dict(through_a_file(original))
    assert repr(restored.samples()) == repr(original.samples())
    assert torch.equal(restored.samples()["pair"].y, y)


def test_another_strategy_does_not_inherit_cached_scores():
    original, other, fresh = filled("max-loss"), ReplayBuffer(100, "min-margin"), filled("min-margin")
    original.sample(1, network())
    other.load_state_dict(original.state_dict())
    for buffer in (other, fresh):
        buffer.sample(1, network())
    assert other.state_dict()["columns"]["score"] == pytest.approx(fresh.state_dict()["columns"]["score"], abs=1e-6)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(format=4), "format 4"),
        (lambda state: state.update(capacity=7), "capacity=7"),
        (lambda state: state.update(keep="ring"), "keep='ring'"),
        (lambda state: state.pop("seen"), "not a whole buffer state"),
        (lambda state: state.update(seen=3), "damaged"),
        (lambda state: state["samples"].pop(), "damaged"),
        (lambda state: state["samples"].clear(), "damaged"),
        (lambda state: state["columns"].pop("uses"), "damaged"),
        (lambda state: state["columns"].update(label=torch.arange(2)), "damaged"),
    ],
)
def test_a_refused_state_leaves_the_buffer_as_it_was(damage, message):
    buffer, state = filled(n=4), filled(seed=1).state_dict()
    before = frozen(buffer.state_dict())
    damage(state)
    with pytest.raises(ReplayBenchError, match=message):
        buffer.load_state_dict(state)
    assert frozen(buffer.state_dict()) == before


def test_a_buffer_that_cannot_find_the_loaded_labels_says_so():
    original, restored, samples = ReplayBuffer(5, labels="kind"), ReplayBuffer(5), {"kind": torch.arange(3)}
    original.add(samples)
    restored.load_state_dict(original.state_dict())
    with pytest.raises(ReplayBenchError, match="labels= differs"):
        restored.add(samples)


def test_a_state_of_format_1_still_opens():
    # Never regenerate this file. Item i of 10 was x = (i, i) as uint8, with label i % 2 and logits (i, i).
    state = torch.load(Path(__file__).with_name("buffer-format-1.pt"), weights_only=True)
    buffer = ReplayBuffer(4, "min-logit-distance", keep="class-balanced")
    buffer.load_state_dict(state)
    x, y = buffer.samples()["x"], buffer.samples()["y"]
    assert (x.dtype, sorted(y.tolist())) == (torch.uint8, [0, 0, 1, 1])
    assert torch.equal(x[:, 0] % 2, y.byte())
    draw = buffer.draw(4)
    assert draw.samples["x"][:, 0].tolist() == draw.ids.tolist()
    buffer.add({"x": x[:1], "y": torch.tensor([2])}, logits=torch.zeros(1, 3))
    now = buffer.state_dict()
    assert (now["seen"], now["draws"], now["seed"], now["notes"][0]) == (11, 2, 7, [5, 1])
    assert (state["format"], now["format"]) == (1, 3)
    assert 10 in now["columns"]["id"]
