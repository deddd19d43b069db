"""What the mixer refuses before training, so that nothing is lost or stored wrongly after it."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler, default_collate

from replaybench import ReplayBenchError, ReplayBuffer
from replaybench.integrations.mixing import Host, Mixer

ROWS = TensorDataset(torch.rand(8, 2), torch.rand(8))


def started(buffer, rows=ROWS, collate=default_collate, old=None, seed=0):
    mixer = Mixer(old, buffer, 0.5, None)
    mixer.start(Host(rows, collate, lambda batch: batch, seed=seed, rank=0, processes=1))
    return mixer


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": SubsetRandomSampler(range(4))},
        {"sampler": WeightedRandomSampler([1] * 4 + [0] * 4, 8)},
        {"batch_sampler": [[0, 1]]},
        {"sampler": [0, 1, 2, 3] * 2},
    ],
)
def test_rows_that_a_sampler_holds_out_are_never_stored(options):
    mixer = started(ReplayBuffer(10))
    mixer.check_sampled_whole(DataLoader(ROWS, 2, shuffle=True))
    mixer.check_sampled_whole(DataLoader(ROWS, batch_sampler=[[7, 6, 5], [0, 1, 2, 3, 4]]))
    with pytest.raises(ReplayBenchError, match="Subset"):
        mixer.check_sampled_whole(DataLoader(ROWS, **options))


@pytest.mark.parametrize("keep", ["gss", "herding", "class-balanced"])
def test_a_storage_policy_that_would_fail_after_training_fails_before_it(keep):
    with pytest.raises(ReplayBenchError, match=f"keep={keep} needs"):
        started(ReplayBuffer(10, keep=keep)).check_storable()


@pytest.mark.parametrize(
    ("change", "size"), [(lambda held: held.add(ROWS[4:], ids=range(4, 8)), 8), (lambda held: held.remove([3]), 3)]
)
def test_an_older_checkpoint_does_not_undo_a_folders_later_changes(change, size, tmp_path):
    mixer = started(buffer := ReplayBuffer(10, storage=tmp_path))
    buffer.add(ROWS[:4], ids=range(4))
    mixer.load_state_dict(state := mixer.state_dict())
    change(buffer)
    with pytest.raises(ReplayBenchError, match="folder has changed"):
        mixer.load_state_dict(state)
    assert len(buffer) == size


def noisy(rows):
    x, y = default_collate(rows)
    return [x + torch.rand(()), y]


def trained_on(rows, buffer, seed=0):
    """Gives a new buffer with the state that this one has afterwards."""
    mixer, restored = started(buffer, rows, noisy, seed=seed), ReplayBuffer(100)
    mixer.new = len(rows)
    mixer.store_new_samples()
    restored.load_state_dict(buffer.state_dict())
    return restored


@pytest.mark.parametrize("has_ids", [True, False])
def test_the_same_data_is_stored_once_and_its_removed_rows_stay_out(has_ids):
    buffer, other = ReplayBuffer(100), TensorDataset(ROWS.tensors[0], -ROWS.tensors[1])
    buffer.add([torch.zeros(1, 2), torch.zeros(1)], ids=[0] if has_ids else None)
    buffer = trained_on(ROWS, buffer)
    assert buffer.remove([2**40 + 2 if has_ids else 3]) == 1
    buffer = trained_on(list(ROWS), trained_on(other, buffer), seed=1)
    expected = [0, *ROWS[:2][1].tolist(), *ROWS[3:][1].tolist(), *other.tensors[1].tolist()]
    assert sorted(buffer.samples()[1].tolist()) == sorted(expected)


def left_padded(rows):
    return {"x": pad_sequence(rows, True, 0, "left")}


def mixed_with_longer(lengths, said):
    new = [torch.ones(1)] * 2
    mixer = started(None, new, left_padded, old=[torch.ones(length) for length in lengths])
    mixer.start_padding({"x": 0}, said)
    return mixer.joined(left_padded(new), [left_padded([torch.ones(2)])])["x"][0].tolist()


def test_the_side_is_seen_or_said_and_never_guessed():
    assert mixed_with_longer([2, 3], None) == mixed_with_longer([2, 2], "left") == [0, 1]
    with pytest.raises(ReplayBenchError, match="replay_pad_side="):
        mixed_with_longer([2, 2], None)


def test_a_side_that_the_batches_contradict_is_refused():
    with pytest.raises(ReplayBenchError, match="on the left, but the replay_buffer on the right"):
        started(ReplayBuffer(9, pad={"x": 0}), [torch.ones(1), torch.ones(2)], left_padded).start_padding({}, None)
    mixer = started(ReplayBuffer(9), [{"attention_mask": torch.ones(2)}])
    mixer.start_padding({"attention_mask": 0}, None)
    with pytest.raises(ReplayBenchError, match="replay_pad_side="):
        mixer.joined({"attention_mask": torch.tensor([[0, 1]])}, [])
