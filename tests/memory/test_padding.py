import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from selection.toys import frozen
from torch.nn.utils.rnn import pad_sequence

from replaybench import ReplayBenchError, ReplayBuffer

PAD = {"input_ids": 0, "attention_mask": 0, "labels": -100}


def collated(rows, side="right"):
    """Token 0 is both a word and the padding, and a word of 1 is not learned."""
    tokens = [torch.tensor(row) for row in rows]
    parts = {
        "input_ids": tokens,
        "attention_mask": [torch.ones_like(row, dtype=torch.bool) for row in tokens],
        "labels": [row.masked_fill(row == 1, -100) for row in tokens],
    }
    batch = {key: pad_sequence(part, True, PAD[key], side) for key, part in parts.items()}
    return batch | {"weight": torch.tensor([len(row) for row in rows], dtype=torch.bfloat16)}


def newest(pool, view, rng):
    assert len(pool.samples["input_ids"]) == len(pool)
    return pool.ids


@given(
    batches=st.lists(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=6), min_size=1), min_size=1, max_size=4),
    side=st.sampled_from(["left", "right"]),
    keep=st.sampled_from(["reservoir", newest]),
    capacity=st.integers(1, 8),
    k=st.integers(1, 5),
)
def test_a_draw_is_what_the_collator_makes_of_its_items(batches, side, keep, capacity, k):
    buffer, rows = ReplayBuffer(capacity, keep=keep, pad=PAD, pad_side=side), []
    for batch in batches:
        buffer.add(collated(batch, side))
        rows += batch
        state, buffer = buffer.state_dict(), ReplayBuffer(capacity, keep=keep)
        buffer.load_state_dict(state)
        draw = buffer.draw(k)
        assert frozen(draw.samples) == frozen(collated([rows[one] for one in draw.ids], side))


def test_parts_of_different_widths_are_padded_apart():
    buffer = ReplayBuffer(5, pad={0: -1.5, 1: -100})
    frames = torch.cat([torch.ones(2, 3, 2), torch.full((2, 2, 2), -1.5)], 1)
    buffer.add((frames[:, :3], torch.tensor([[4, -100, -100], [5, -100, -100]])))
    buffer.add((frames, torch.tensor([[6], [7]])))
    assert frozen(buffer.samples()) == frozen((torch.ones(4, 3, 2), torch.tensor([[4], [5], [6], [7]])))


def test_what_is_held_follows_the_tokens():
    buffer = ReplayBuffer(1000, pad=PAD)
    buffer.add(collated([[2] * 2000, *[[2] * 10] * 99]))
    assert len(buffer.state_dict()["records"]["bytes"]) < 1.1 * 17 * (2000 + 99 * 10)


def test_a_state_without_padding_opens_in_a_buffer_with_it():
    old, new = ReplayBuffer(5), ReplayBuffer(5, pad=PAD)
    old.add(collated([[2, 3], [2]]))
    new.load_state_dict(old.state_dict())
    new.add(collated([[3, 3, 3]]))
    assert frozen(new.samples()) == frozen(collated([[2, 3], [2], [3, 3, 3]]))
    with pytest.raises(ReplayBenchError, match="pad_side='right', not"):
        ReplayBuffer(5, pad=PAD, pad_side="left").load_state_dict(new.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"samples\['input_ids'\] has .* pass pad=\{'input_ids': VALUE\}"),
        ({"pad": {"input_ids": 0}}, r"pass pad=\{'attention_mask': VALUE\}"),
        ({"pad": {"input_id": 0}}, "names 'input_id', but"),
        ({"pad": {"weight": 0}}, "no length"),
        ({"pad": {"attention_mask": -100}}, "cannot hold"),
        ({"pad": {"input_ids": None}}, "to numbers"),
        ({"pad": PAD, "pad_side": "lft"}, "did you mean 'left'"),
        ({"pad_side": "left"}, "without pad="),
    ],
)
def test_refusals_name_the_key_and_the_remedy(options, message):
    with pytest.raises(ReplayBenchError, match=message):
        buffer = ReplayBuffer(5, **options)
        for length in (2, 3):
            buffer.add(collated([[2] * length]))


ROW = torch.arange(128)


@pytest.mark.parametrize(
    "rows",
    [
        [{"input_ids": ROW}] * 2,
        [{"input_ids": ROW}],
        [{"input_ids": ROW}, {"input_ids": ROW[:5]}],
        [{"input_ids": [1, 2]}] * 2,
        [(ROW, ROW)] * 2,
        [(torch.zeros(3, 8, 8), 1)] * 2,
        [torch.zeros(3, 8, 8)] * 2,
        [ROW, ROW[:5]],
    ],
)
def test_a_list_of_rows_is_refused(rows):
    with pytest.raises(ReplayBenchError, match=r"single samples.*collat"):
        ReplayBuffer(500).add(rows)


@pytest.mark.parametrize("parts", [[ROW] * 2, [ROW] * 4, [{"y": ROW}], [[ROW, ROW]] * 2, [torch.zeros(128, 8, 8)] * 2])
def test_a_list_that_may_be_rows_or_parts_is_refused_until_a_tuple_has_shown_which(parts):
    buffer = ReplayBuffer(500)
    with pytest.raises(ReplayBenchError, match=r"collat.*tuple\(batch\)"):
        buffer.add(parts)
    buffer.add(tuple(parts)), buffer.add(parts)
    assert (len(buffer), len(buffer.sample(5))) == (256, len(parts))


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        ([torch.zeros(128, 2), ROW], {}),
        ([torch.zeros(128, 8), torch.zeros(128, 2)], {}),
        ([ROW, ROW], {"labels": 1}),
        ([torch.ones(128, 2)] * 2, {"pad": {0: 0}}),
    ],
)
def test_a_list_is_a_loaders_batch_if_its_parts_differ_or_a_setting_names_one(parts, options):
    buffer = ReplayBuffer(500, **options)
    buffer.add(parts)
    assert frozen(buffer.samples()) == frozen(parts)


def test_what_comes_with_a_list_or_after_it_shows_how_to_read_it():
    buffer = ReplayBuffer(500)
    with pytest.raises(ReplayBenchError, match="list of single samples"):
        buffer.add([ROW] * 3, ids=range(3))
    buffer.add([ROW] * 3, ids=range(128))
    with pytest.raises(ReplayBenchError, match=r"single samples.*collat"):
        buffer.add([ROW] * 2, ids=range(2))
    assert len(buffer) == 128
