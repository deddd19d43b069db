import math
from collections import Counter

import numpy as np
import pytest
import torch
from selection.toys import batch, echo, filled, network, pool_of, rng
from torch import nn

from replaybench import ReplayBenchError, ReplayBuffer
from replaybench.selection import covering, rules
from replaybench.selection.strategies import parse, split_suffixes
from replaybench.selection.view import ModelView

LOW, HIGH = [0.4756, 0.3659, 0.1585], [0.1887, 0.2453, 0.5660]


def assert_frequencies(picks, expected):
    counts = Counter(picks)
    for key, p in dict(expected).items():
        assert abs(counts[key] / len(picks) - p) <= 4 * math.sqrt(p * (1 - p) / len(picks)), (key, counts)


def column(buffer, name):
    return buffer.state_dict()["columns"][name].numpy()


@pytest.mark.parametrize("seed", range(5))
def test_coreset_equals_a_plain_implementation(seed):
    points, expected = rng(seed).standard_normal((30, 5)), [0]
    while len(expected) < 8:
        expected.append(max(range(30), key=lambda i: min(math.dist(points[i], points[j]) for j in expected)))
    assert covering.coreset(pool_of(points), 8, echo(), rng()).slots.tolist() == expected


@pytest.mark.parametrize("seed", range(5))
def test_kmeans_equals_lloyd_on_the_features(seed):
    points = rng(seed).standard_normal((50, 3))
    centres = points[covering.plus_plus_seeds(((points[:, None] - points) ** 2).sum(2), 4, rng(seed))]
    for _ in range(50):
        distances = np.linalg.norm(points[:, None] - centres, axis=2)
        clusters = distances.argmin(1)
        centres = np.array([points[clusters == cluster].mean(0) for cluster in range(4)])
    found = covering.kmeans(pool_of(points), 4, echo(), rng(seed)).slots
    assert clusters[found].tolist() == [0, 1, 2, 3]
    assert distances[found, range(4)] == pytest.approx([distances[clusters == c, c].min() for c in range(4)])


def test_kmeans_seeds_in_proportion_to_squared_distance():
    points, draws = np.array([0.0, 1, 2]), rng()
    seconds = [covering.plus_plus_seeds((points[:, None] - points) ** 2, 2, draws)[1] for _ in range(2000)]
    assert_frequencies(seconds, {0: 0, 1: 0.2, 2: 0.8})


@pytest.mark.parametrize("rule", [covering.kmeans, covering.coreset])
def test_identical_candidates_still_give_k_distinct_items(rule):
    assert len(set(rule(pool_of(torch.ones(9, 2)), 4, echo(), rng()).slots)) == 4


@pytest.mark.parametrize(
    ("select", "sign", "expected"),
    [
        ("min-logit-distance", -1, LOW),
        ("min-confidence", -1, LOW),
        ("min-margin", -1, LOW),
        ("min-margin:easy", -1, HIGH),
        ("max-loss", 1, HIGH),
        ("max-loss:easy", 1, LOW),
    ],
)
def test_cached_policies_draw_with_the_published_probabilities(select, sign, expected):
    pool, rule, draws = filled(n=3)._memory.stored(), parse(select).rule, rng()
    pool.set_column("score", sign * np.array([0.2, 0.5, 2.2]))
    assert_frequencies([rule(pool, 1, None, draws).slots[0] for _ in range(3000)], enumerate(expected))


@pytest.mark.parametrize(("select", "name"), [("min-replays", "uses"), ("max-time", "last_used")])
def test_history_policies_draw_by_the_inverse_of_the_shifted_count(select, name):
    pool, rule, draws = filled(n=3)._memory.stored(), parse(select).rule, rng()
    pool.set_column(name, np.array([5, 6, 7]))
    picks = [rule(pool, 1, None, draws).slots[0] for _ in range(3000)]
    assert_frequencies(picks, enumerate([6 / 11, 3 / 11, 2 / 11]))


def test_proportional_draws_are_successive_draws_without_replacement():
    rule, draws = rules.proportional(lambda pool, view, rng: [0.2, 0.5, 2.2], 1, False), rng()
    pool = pool_of(torch.zeros(3))
    pairs = [tuple(rule(pool, 2, None, draws).slots) for _ in range(3000)]
    assert_frequencies(
        pairs, {(i, j): HIGH[i] * HIGH[j] / (1 - HIGH[i]) * (i != j) for i in range(3) for j in range(3)}
    )


def test_random_is_uniform_over_the_tasks_that_are_not_excluded():
    buffer = ReplayBuffer(100, candidates=2)
    for task, n in enumerate([40, 4, 40]):
        buffer.add(torch.zeros(n), task=task % 2)
    picks = [slot for _ in range(300) for slot in buffer.draw(2, exclude_task=0).slots]
    assert len(picks) == 600
    assert_frequencies(picks, dict.fromkeys(range(40, 44), 1 / 4))


@pytest.mark.parametrize(("tasks", "total"), [(2, 32), (3, 30), (4, 32), (5, 30), (6, 30), (7, 28)])
def test_balanced_draws_drop_the_remainder(tasks, total):
    slots = filled("min-replays:balanced", n=32, tasks=tasks, capacity=None).draw(32).slots
    assert len(set(slots)) == total
    assert np.bincount(slots // 32).tolist() == [total // tasks] * tasks


def test_a_task_of_fewer_than_k_items_is_drawn_with_replacement():
    buffer = filled("min-replays:balanced")
    buffer.add(batch(1), task=1)
    slots = buffer.draw(8).slots.tolist()
    assert (slots.count(12), len(set(slots)), column(buffer, "uses")[12]) == (4, 5, 5)


def test_more_tasks_than_k_all_get_turns():
    buffer = filled("random:balanced", n=4, tasks=5)
    draws = [set(buffer.draw(2).slots // 4) for _ in range(30)]
    assert {len(tasks) for tasks in draws} == {2}
    assert set.union(*draws) == set(range(5))


def test_class_balanced_draws_even_out_and_skip_a_class_that_runs_out():
    buffer = ReplayBuffer(100, "class-balanced")
    buffer.add((torch.zeros(36), torch.tensor([-5] * 30 + [7] * 4 + [2**62] * 2)))
    assert Counter(y for _ in range(3) for y in buffer.sample(4)[1].tolist()) == {-5: 4, 7: 4, 2**62: 4}
    assert Counter(buffer.sample(14)[1].tolist()) == {-5: 8, 7: 4, 2**62: 2}


def grasp_buffer(copies=1):
    """One class whose mean points along the first axis, at cosine distances 0.2, 0.2, 0.4 and 0.4."""
    buffer = ReplayBuffer(100, "grasp", features="")
    points = torch.tensor([[4.0, 3], [4, -3], [3, 4], [3, -4]]).repeat(copies, 1)
    buffer.add((points, torch.zeros(len(points), dtype=torch.int64)))
    return buffer


def test_grasp_adds_the_largest_distance_to_the_item_drawn():
    buffer, expected = grasp_buffer(), np.array([0.2, 0.2, 0.4, 0.4])
    for _ in range(4):
        expected[buffer.draw(1, nn.Identity()).slots] += expected.max()
        assert column(buffer, "score") == pytest.approx(expected)


def test_grasp_draws_by_inverse_distance():
    pool, draws, picks = grasp_buffer()._memory.stored(), rng(), []
    for _ in range(800):
        pool.set_column("score", np.array([0.2, 0.2, 0.4, 0.4]))
        picks.append(rules.grasp(pool, 1, None, draws).slots[0])
    assert_frequencies(picks, enumerate([1 / 3, 1 / 3, 1 / 6, 1 / 6]))


def test_grasp_measures_again_once_a_tenth_is_new_even_if_it_came_item_by_item():
    buffer, model, passes = grasp_buffer(copies=5), nn.Identity(), []
    model.register_forward_hook(lambda layer, inputs, output: passes.append(len(output)))
    for _ in range(5):
        buffer.sample(1, model)
        buffer.add((torch.ones(1, 2), torch.tensor([0])))
    assert passes == [20, 23]


def test_grasp_distances_do_not_overflow():
    buffer = grasp_buffer()
    for _ in range(600):
        buffer.sample(4, nn.Identity())
    assert np.isfinite(column(buffer, "score")).all()


def controlled(control, model, counts):
    memory = filled("loss", n=90)._memory
    memory.strategy = memory.strategy.controlled(control) if control else memory.strategy
    return memory.choose(10, ModelView(model, count=lambda *counted: counts.append(counted)))


def test_placebo_does_the_work_and_picks_what_random_picks():
    counts, by_chance = [], filled(n=90).draw(10).slots.tolist()
    assert controlled("placebo", network(), counts).slots.tolist() == by_chance
    assert counts == [("forward", 50)]
    assert filled("placebo", n=90).draw(10, network()).slots.tolist() == by_chance


def test_class_matched_keeps_the_classes_but_not_the_items():
    real, matched = (controlled(control, network(), []) for control in (None, "class-matched"))
    assert sorted(matched.labels) == sorted(real.labels)
    assert len(set(matched.slots)) == 10
    assert len(set(matched.slots) & set(real.slots)) < 7


@pytest.mark.parametrize(
    ("select", "name"),
    [("entropy", "entropy:hard"), ("mir:hard:live", "mir"), ("max-loss:balanced:top", "max-loss:top:balanced")],
)
def test_equal_strategies_get_one_name(select, name):
    assert parse(select).name == parse(name).name == name


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ("entrpy", "did you mean 'entropy'"),
        ("entropy:esy", "did you mean 'easy'"),
        ("kmeans:hard", "no :hard form"),
        ("max-time:cached", "no :cached form"),
        ("loss:easy:hard", "cannot be both"),
        (3, "name or a score function"),
        (lambda pool: 0, "three arguments"),
    ],
)
def test_bad_strategies_are_refused(select, message):
    with pytest.raises(ReplayBenchError, match=message):
        parse(select)


def test_suffixes_are_split_from_a_file_and_function():
    assert split_suffixes("f.py:score:easy:cached") == ("f.py:score", ["easy", "cached"])
    assert split_suffixes("f.py:hard") == ("f.py:hard", [])
