import math
from collections import Counter

import numpy as np
import pytest
import torch
from selection.toys import rng
from streams import result_of
from torch import nn

from replaybench import ReplayBuffer
from replaybench.memory import policies
from replaybench.memory.policies import DROP, Arrival
from replaybench.models.classifiers import MLP
from replaybench.selection.pool import Items, Pool
from replaybench.selection.view import ModelView


def held(keep, capacity, labels, seed=0, batch=5):
    """The stream positions that are held at the end."""
    buffer, labels = ReplayBuffer(capacity, keep=keep, seed=seed), torch.tensor(labels)
    for part in torch.arange(len(labels)).split(batch):
        buffer.add((part, labels[part]))
    return sorted(buffer.samples()[0].tolist())


def assert_rate(count, trials, p):
    assert np.abs(np.asarray(count) / trials - p).max() < 4 * math.sqrt(p * (1 - p) / trials)


@pytest.mark.parametrize("batch", [3, 6])
def test_a_reservoir_holds_every_item_equally_often(batch):
    kept = [held("reservoir", 2, [0] * 6, seed, batch) for seed in range(500)]
    assert_rate(np.bincount(np.ravel(kept), minlength=6), 500, 1 / 3)
    assert len(set(map(tuple, kept))) == 15


def test_class_balanced_keeps_a_small_class_whole_and_evens_out_the_rest():
    labels = [9] * 40 + [-1] * 2 + [2**40] * 30 + [9] * 20
    assert Counter(labels[i] for i in held("class-balanced", 12, labels)) == {9: 5, -1: 2, 2**40: 5}


def test_class_balanced_is_a_reservoir_within_each_class():
    kept = [held("class-balanced", 4, [0] * 4 + [1] * 4, seed, 8) for seed in range(400)]
    assert_rate(np.bincount(np.ravel(kept), minlength=8), 400, 1 / 2)


def test_a_class_that_was_ever_the_largest_cannot_grow_again():
    # Classes 0 and 1 are both full when class 2 takes a slot from one of them.
    labels = [0, 0, 1, 1, 2]
    for seed in range(5):
        counts = [
            Counter(stream[i] for i in held("class-balanced", 4, stream, seed))
            for stream in (labels, labels + [0] * 5, labels + [1] * 5)
        ]
        assert counts[0] == counts[1] == counts[2]


@pytest.mark.parametrize("batch", [1, 4, 20])
def test_ring_keeps_the_newest_of_each_class(batch):
    assert held("ring", 6, [5] * 8 + [-2] * 5, batch=batch) == [5, 6, 7, 10, 11, 12]
    assert held("ring", 6, [5] * 8 + [-2] * 5 + [0] * 3 + [5], batch=batch) == [7, 11, 12, 14, 15, 16]
    assert held("ring", 2, [0, 1, 2, 3], batch=batch) == [2, 3]


def herd(points, picks):
    points, chosen = points / np.linalg.norm(points, axis=1, keepdims=True), []
    for _ in range(picks):
        rest = [i for i in range(len(points)) if i not in chosen]
        chosen.append(min(rest, key=lambda i: math.dist(points[[*chosen, i]].mean(0), points.mean(0))))
    return chosen


def test_herding_equals_a_plain_implementation_and_shrinks_from_the_last_pick():
    points = rng().standard_normal((41, 3))
    buffer = ReplayBuffer(9, keep="herding", features="")

    def add(start, stop, label):
        rows = torch.arange(start, stop)
        buffer.add((torch.from_numpy(points)[rows], torch.full_like(rows, label), rows), model=nn.Identity())
        return set(buffer.samples()[2].tolist())

    first, second = herd(points[:20], 9), [20 + i for i in herd(points[20:40], 4)]
    assert add(0, 20, 7) == set(first)
    assert add(20, 40, -3) == {*first[:5], *second}
    assert add(40, 41, 1) == {*first[:4], *second, 40}


def test_gss_scores_one_plus_the_gradient_cosine_and_drops_what_is_alike():
    model, buffer = nn.Linear(2, 2, bias=False), ReplayBuffer(3, keep="gss")
    nn.init.zeros_(model.weight)
    # With zero weights and one label, gradients have the cosines of the inputs.
    buffer.add((torch.tensor([[1.0, 0]]), torch.tensor([0])), model=model)
    buffer.add((torch.tensor([[3.0, 4], [-3, 4]]), torch.tensor([0, 0])), model=model)
    buffer.add((torch.ones(20, 2), torch.zeros(20, dtype=torch.int64)), model=model)
    columns = buffer.state_dict()["columns"]
    assert columns["id"].tolist() == [0, 1, 2]
    assert columns["priority"].tolist() == pytest.approx([1, 1.6, 0.4])


@pytest.mark.parametrize("init", ["torch", "xavier"])
def test_gss_gets_the_same_cosines_from_two_passes_as_from_a_pass_for_each_item(init):
    torch.manual_seed(0)
    model, x, y = MLP((2, 3), 4, width=8, init=init), torch.randn(7, 2, 3), torch.randint(4, (7,))
    pool = Pool(Items(lambda at: (x[at], y[at]), {"label": y.numpy()}), np.arange(7))
    plain, fast, passes = ModelView(model), ModelView(model, is_stateless=True), []
    others = pool[[0, 1, 2, 3, 5]]
    expected = plain.gradient_cosines(pool, others, batches=3)
    model.register_forward_hook(lambda *_: passes.append(1))
    torch.testing.assert_close(fast.gradient_cosines(pool, others, batches=3), expected)
    assert len(passes) == 2
    assert expected[5, 2].item() == pytest.approx(1)


def test_gss_keeps_and_pays_the_same_without_its_fast_path():
    fast, plain = (result_of(keep="gss", memory=20, fast_paths=on) for on in (True, False))
    assert (fast["replay"], fast["cost"]["flops"]) == (plain["replay"], plain["cost"]["flops"])


def test_gss_replaces_with_the_published_probabilities():
    class Gradients(ModelView):
        def gradient(self, pool):
            return torch.tensor([1.0, 0] if pool.items is stored.items else [-0.6, 0.8])

    stored = Pool(Items(None, {"priority": np.array([0.4, 1.6])}), np.arange(2))
    new = Pool(Items(None, {"priority": np.zeros(1)}), np.arange(1))
    arrival = Arrival(new, 2, 2, lambda: stored, {}, Gradients(None), rng())
    slots = Counter(policies.gss_greedy(arrival)[0] for _ in range(1000))
    for slot, p in {0: 0.2 * 0.4 / 0.8, 1: 0.8 * 1.6 / 2, DROP: 0.26}.items():
        assert_rate(slots[slot], 1000, p)
