"""What the mixer refuses before training, so that nothing is lost or stored wrongly after it."""

import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler, default_collate

from replaybench import ReplayBenchError, ReplayBuffer
from replaybench.integrations.mixing import Host, Mixer

ROWS = TensorDataset(torch.rand(8, 2), torch.rand(8))


def started(buffer):
    mixer = Mixer(None, buffer, 0.25, None)
    mixer.start(Host(ROWS, default_collate, lambda batch: batch, seed=0, rank=0, processes=1))
    return mixer


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": SubsetRandomSampler(range(4))},
        {"sampler": WeightedRandomSampler([1] * 4 + [0] * 4, 8)},
        {"batch_sampler": [[0, 1]]},
    ],
)
def test_rows_that_a_sampler_holds_out_are_never_stored(options):
    mixer = started(ReplayBuffer(10))
    mixer.check_sampled_whole(DataLoader(ROWS, 2, shuffle=True))
    with pytest.raises(ReplayBenchError, match="Subset"):
        mixer.check_sampled_whole(DataLoader(ROWS, **options))


@pytest.mark.parametrize("keep", ["gss", "herding", "class-balanced"])
def test_a_storage_policy_that_would_fail_after_training_fails_before_it(keep):
    with pytest.raises(ReplayBenchError, match=f"keep={keep} needs"):
        started(ReplayBuffer(10, keep=keep)).check_storable()


@pytest.mark.parametrize(
    ("change", "size"), [(lambda own: own.add(ROWS[4:], ids=range(4, 8)), 8), (lambda own: own.remove([3]), 3)]
)
def test_an_older_checkpoint_does_not_undo_a_folders_later_changes(change, size, tmp_path):
    mixer = started(buffer := ReplayBuffer(10, storage=tmp_path))
    buffer.add(ROWS[:4], ids=range(4))
    mixer.load_state_dict(state := mixer.state_dict())
    change(buffer)
    with pytest.raises(ReplayBenchError, match="folder has changed"):
        mixer.load_state_dict(state)
    assert len(buffer) == size
