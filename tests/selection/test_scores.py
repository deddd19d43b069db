import itertools
import math

import numpy as np
import pytest
import torch
from selection.toys import echo, filled, network, pool_of, rng
from torch import nn

from replaybench import ReplayBenchError, ReplayBuffer
from replaybench.errors import Diverged
from replaybench.selection import rules, scores
from replaybench.selection.strategies import RECIPES, parse
from replaybench.selection.view import ModelView

LN2 = math.log(2)
# Probabilities (1/2, 1/4, 1/4) with label 0, and (1/8, 1/8, 3/4) with label 1.
LOGITS = torch.tensor([[2.0, 1, 1], [0.5, 0.5, 3]], dtype=torch.float64).log()
BY_HAND = {
    "entropy": [1.5 * LN2, 0.75 * LN2 + 0.75 * math.log(4 / 3)],
    "confidence": [-1 / 2, -3 / 4],
    "margin": [-1 / 4, -5 / 8],
    "top-two-margin": [-1 / 4, -5 / 8],
    "loss": [LN2, 3 * LN2],
    "max-loss": [LN2, 3 * LN2],
    "min-logit-distance": [-LN2, -LN2],
    "min-confidence": [-1 / 2, -1 / 8],
    "min-margin": [-LN2, math.log(6)],
}


def values(name, pool, view):
    return scores.evaluate(RECIPES[name].score, pool, view, rng())


def chosen(select, logits, k):
    return parse(select).rule(pool_of(logits), k, echo(), rng()).slots.tolist()


@pytest.mark.parametrize("name", BY_HAND)
def test_scores_match_values_worked_out_by_hand(name):
    assert values(name, pool_of(LOGITS, [0, 1]), echo()) == pytest.approx(BY_HAND[name], abs=1e-12)


def test_the_three_margins_differ():
    pool = pool_of(torch.tensor([[0.6, 0.3, 0.1]]).log(), [1])
    found = [values(name, pool, echo())[0] for name in ("margin", "top-two-margin", "min-margin")]
    assert found == pytest.approx([-0.5, -0.3, LN2])


def test_bald_is_the_entropy_of_the_mean_less_the_mean_entropy():
    class TwoNetworks(ModelView):
        def dropout_logits(self, pool, rng):
            return torch.tensor([[[1, 0], [0, 1]], [[0.5, 0.5], [0.5, 0.5]], [[1, 0], [0.5, 0.5]]]).log()

    third = 2 * LN2 - 0.75 * math.log(3) - LN2 / 2
    assert values("bald", pool_of(torch.zeros(3)), TwoNetworks(None)) == pytest.approx([LN2, 0, third], abs=1e-6)


def test_mir_by_hand():
    model = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(model.weight)
    # The gradient is (-1/2, 1/2), so a step at rate 1 gives the logits (x/2, -x/2).
    view = ModelView(model, incoming=lambda: pool_of([[1.0]], [0]), optimizer=torch.optim.SGD(model.parameters(), 1))
    expected = [math.log(1 + math.exp(-2)) - LN2, math.log(1 + math.e) - LN2]
    assert values("mir", pool_of([[2.0], [1.0]], [0, 1]), view) == pytest.approx(expected)


def test_mir_least_measures_from_the_least_loss_so_far():
    model, buffer = nn.Linear(1, 2, bias=False), ReplayBuffer(2)
    nn.init.zeros_(model.weight)
    view = ModelView(model, incoming=lambda: pool_of([[1.0]], [0]), optimizer=torch.optim.SGD(model.parameters(), 1))
    buffer.add((torch.tensor([[2.0], [1.0]]), torch.tensor([0, 1])))
    pool, ahead = buffer._memory.stored(), np.log1p(np.exp([-2, 1]))
    assert values("mir-least", pool, view) == pytest.approx(ahead - LN2)
    pool.set_column("score", [0.25, 5])
    assert values("mir-least", pool, view) == pytest.approx(ahead - [0.25, LN2])
    assert pool.scores == pytest.approx([0.25, LN2])


@pytest.mark.parametrize("name", ["entropy", "confidence", "margin", "top-two-margin"])
def test_ranks_survive_where_float32_softmax_saturates(name):
    logits = torch.tensor([[gap, 0.0] for gap in (24, 20, 28, 22)])
    assert (logits.softmax(1).amax(1) == 1).all()
    assert chosen(f"{name}:hard", logits, 4) == chosen(f"{name}:easy", logits, 4)[::-1] == [1, 3, 0, 2]


def test_ties_go_by_candidate_order_in_both_directions():
    assert chosen("entropy:hard", torch.zeros(40, 3), 3) == chosen("entropy:easy", torch.zeros(40, 3), 3) == [0, 1, 2]


def test_a_constant_score_over_the_whole_buffer_does_not_favour_the_first_slots():
    buffer = filled(lambda pool, view, rng: np.zeros(len(pool)), candidates="all")
    assert {buffer.draw(1).slots[0] for _ in range(120)} == set(range(12))


def test_masked_classes_do_not_spoil_entropy():
    assert values("entropy", pool_of([[0, 0, -math.inf]]), echo()) == pytest.approx([LN2])


def test_hayes_and_kanan_test_vector():
    quantity = np.array([0.2, 0.5, 2.2])
    low, high = rules.replay_weights(-quantity, inverse=True), rules.replay_weights(quantity, inverse=False)
    assert low / low.sum() == pytest.approx([0.4756, 0.3659, 0.1585], abs=5e-5)
    assert high / high.sum() == pytest.approx([0.1887, 0.2453, 0.5660], abs=5e-5)


def test_the_shift_to_one_survives_huge_scores():
    assert rules.replay_weights(np.full(2, 1e18), inverse=False) == pytest.approx([1, 1])
    assert rules.replay_weights(np.full(2, 1e18), inverse=True) == pytest.approx([1, 1])


def test_history_scores():
    buffer = ReplayBuffer(5, lambda pool, view, rng: -pool.ids)
    buffer.add(torch.zeros(2), uses=50)
    buffer.sample(1)
    buffer.add(torch.zeros(1))
    buffer.sample(1)
    pool = buffer._memory.stored()
    assert values("max-time", pool, None).tolist() == [0, 2, 1]
    assert values("min-replays", pool, None).tolist() == [-52, -50, -1]


def test_shapley_recursion_by_hand():
    # From nearest to farthest the labels agree as 1, 0, 1, 0, 1.
    found = scores.knn_shapley(np.array([[3.0, 1, 5, 2, 4]]), np.array([[True, True, True, False, False]]))
    assert found[0] == pytest.approx([17 / 60, 17 / 60, 1 / 5, -1 / 20, -1 / 20])


def test_the_recursion_gives_true_shapley_values():
    distances, agrees = rng().random(5), np.array([True, False, False, True, True])

    def worth(members):
        return agrees[sorted(members, key=distances.__getitem__)[:3]].sum() / 3

    expected = np.zeros(5)
    for order in itertools.permutations(range(5)):
        for count, item in enumerate(order):
            expected[item] += (worth(order[: count + 1]) - worth(order[:count])) / 120
    assert scores.knn_shapley(distances[None], agrees[None])[0] == pytest.approx(expected)


def test_aser_by_hand():
    buffer = ReplayBuffer(5)
    buffer.add((torch.tensor([[0.0], [1], [2], [3], [-1]]), torch.tensor([0, 1, 1, 0, 0])))
    view = echo(incoming=lambda: pool_of([[4.0]], [1]))
    old, new = np.array([1 / 4, -1 / 12, -1 / 12, 1 / 4]), np.array([0, 1 / 3, 1 / 3, 0])
    assert values("aser", buffer._memory.stored()[:4], view) == pytest.approx(old - new)


def test_aser_even_is_random_until_the_buffer_overflows_and_then_takes_even_candidates():
    y = torch.tensor([0] * 18 + [1] * 3)
    x, needs = torch.eye(2)[y], {"model": nn.Identity(), "incoming": (torch.eye(2)[:1], torch.tensor([0]))}
    aser, random = (ReplayBuffer(20, name, features="", candidates=4) for name in ("aser-even", "random"))
    for buffer in (aser, random):
        buffer.add((x[:20], y[:20]))
    assert aser.draw(2, **needs).slots.tolist() == random.draw(2).slots.tolist()
    aser.add((x[20:], y[20:]))
    # Two candidates of each class. The new batch's class has at most 1/3 - 1/3, and the other at least 0 - 0.
    assert sorted(aser.sample(4, **needs)[1].tolist()) == [0, 0, 1, 1]
    assert aser.sample(2, **needs)[1].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("result", "message"),
    [(1.0, "one number per item"), ([[1]] * 12, "one number per item"), ("a", "numbers"), ([np.nan] * 12, "NaN")],
)
def test_a_bad_result_of_a_score_is_named(result, message):
    def mine(pool, view, rng):
        return result

    with pytest.raises(ReplayBenchError, match=f"mine .*{message}"):
        filled(mine).sample(2)


@pytest.mark.parametrize("select", ["entropy", "bald", "kmeans", "coreset", "grasp", "max-loss"])
def test_a_nan_model_is_reported_as_diverged(select):
    model = network()
    nn.init.constant_(model[0].weight, math.nan)
    with pytest.raises(Diverged):
        filled(select).sample(2, model)
