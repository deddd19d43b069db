import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from selection.toys import frozen

from replaybench import ReplayBenchError, ReplayBuffer

IDS = st.lists(st.sampled_from([-(2**63), -65, -1, 0, 1, 2, 3, 63, 64, 65, 2**63 - 1]), max_size=6)


def offer(buffer, ids, **options):
    values = torch.tensor(list(ids), dtype=torch.int64)
    buffer.add((values[:, None], values % 3), ids=values, **options)


def held(buffer):
    return buffer.samples()[0].flatten().tolist() if len(buffer) else []


@given(
    calls=st.lists(st.tuples(st.sampled_from(["add", "add", "remove"]), IDS), max_size=8),
    options=st.sampled_from([{}, {"keep": "ring"}, {"keep": "class-balanced"}, {"pad": {0: 7}}]),
    capacity=st.integers(1, 6) | st.none(),
)
def test_each_id_is_held_once_and_a_removed_one_never_again(calls, options, capacity):
    capacity = capacity or (20 if "keep" in options else None)
    buffer, offered, removed = ReplayBuffer(capacity, **options), set(), set()
    for call, ids in calls:
        before = set(held(buffer))
        if call == "add":
            offer(buffer, ids)
            assert set(held(buffer)) <= before | (set(ids) - offered - removed)
            offered |= set(ids)
        else:
            assert buffer.remove(ids) == len(before & set(ids))
            assert set(held(buffer)) == before - set(ids)
            removed |= set(ids)
        state, buffer = buffer.state_dict(), ReplayBuffer(capacity, **options)
        buffer.load_state_dict(state)
        assert len(set(held(buffer))) == len(buffer)
        if not removed or (capacity or 20) >= len(offered):
            assert len(buffer) == min(len(offered - removed), capacity or 20)
        if len(buffer):
            draw = buffer.draw(3)
            assert draw.ids.tolist() == draw.samples[0].flatten().tolist()


def test_later_epochs_change_nothing():
    buffer = ReplayBuffer(10)
    offer(buffer, range(100))
    before = frozen(buffer.state_dict())
    offer(buffer, range(99, -1, -1))
    assert frozen(buffer.state_dict()) == before


@pytest.mark.parametrize("removed", [[], [0, 2, 4, 6, 8, 10]])
def test_the_reservoir_is_uniform_over_distinct_samples(removed):
    counts = np.zeros(24)
    for seed in range(400):
        buffer = ReplayBuffer(6, seed=seed)
        offer(buffer, [0, 1, 3] * 5 + list(range(12)))
        buffer.remove(removed)
        offer(buffer, [1, 3, *range(24)])
        counts[held(buffer)] += 1
        assert len(buffer) == 6
    assert chisquare(np.delete(counts, removed)).pvalue > 0.001


def test_without_ids_positions_are_removed_and_the_room_is_used_again():
    buffer = ReplayBuffer(4)
    assert buffer.remove(range(200)) == 0
    buffer.add(torch.arange(100) + 1000)
    gone = buffer.draw(3)
    assert buffer.remove([*gone.ids, 101]) == 3
    assert not np.isin(gone.samples, buffer.state_dict()["samples"][0]).any()
    buffer.add(torch.arange(3))
    assert sorted(buffer.samples().tolist())[:3] == [0, 1, 2]
    assert buffer.remove([101]) == 1


def test_an_older_state_brings_back_nothing_that_was_removed():
    buffer = ReplayBuffer(9)
    offer(buffer, [-70, 1, 2])
    older = buffer.state_dict()
    offer(buffer, [3, 4])
    buffer.remove([-70, 3])
    buffer.load_state_dict(older)
    offer(buffer, [-70, 3, 4])
    assert sorted(held(buffer)) == [1, 2, 4]


def test_a_state_in_which_a_removed_position_is_still_to_come_is_refused():
    buffer, states = ReplayBuffer(9), []
    for part in torch.arange(6).split(2):
        buffer.add(part)
        states.append(buffer.state_dict())
    buffer.remove([3])
    with pytest.raises(ReplayBenchError, match="has removed"):
        buffer.load_state_dict(states[0])
    buffer.load_state_dict(states[1])
    assert buffer.samples().tolist() == [0, 1, 2]


def test_scores_follow_their_items_past_repeats_and_removals():
    buffer = ReplayBuffer(9, "max-loss:top")
    offer(buffer, [5, 5, 6], scores=[1, 9, 2])
    offer(buffer, [6, 7], logits=torch.tensor([[0, 0, 0], [9.0, 0, 0]]))
    draw = buffer.draw(3)
    assert draw.ids.tolist() == [7, 6, 5]
    buffer.remove([5])
    buffer.update(draw, scores=[8, 3, 99])
    assert buffer.state_dict()["columns"]["score"].tolist() == pytest.approx([9, 3], abs=0.001)


@pytest.mark.parametrize(
    ("ids", "message"), [(None, "every batch"), (["a"], "integers"), ([0.5], "integers"), ([1, 2], "2 ids for 1")]
)
def test_bad_ids_are_refused_and_a_refused_sample_can_be_offered_again(ids, message):
    buffer = ReplayBuffer(5, "max-loss")
    offer(buffer, [0])
    with pytest.raises(ReplayBenchError, match=message):
        buffer.add(buffer.samples(), ids=ids)
    with pytest.raises(ReplayBenchError, match="NaN"):
        offer(buffer, [1], logits=torch.full((1, 3), torch.nan))
    offer(buffer, [1])
    assert held(buffer) == [0, 1]
