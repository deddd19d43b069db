"""What the mixer refuses before training, so that nothing is lost or stored wrongly after it."""

from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler, default_collate

from replaybench import ReplayBenchError, ReplayBuffer
from replaybench.integrations.host import Host
from replaybench.integrations.joining import Joiner
from replaybench.integrations.mixing import Mixer

HERE = Path(__file__).parent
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
    mixer.storer.check_sampled_whole(DataLoader(ROWS, 2, shuffle=True))
    mixer.storer.check_sampled_whole(DataLoader(ROWS, batch_sampler=[[7, 6, 5], [0, 1, 2, 3, 4]]))
    with pytest.raises(ReplayBenchError, match="Subset"):
        mixer.storer.check_sampled_whole(DataLoader(ROWS, **options))


@pytest.mark.parametrize("keep", ["gss", "herding", "class-balanced"])
def test_a_storage_policy_that_would_fail_after_training_fails_before_it(keep):
    with pytest.raises(ReplayBenchError, match=f"keep={keep} needs"):
        (storer := started(ReplayBuffer(10, keep=keep)).storer).check_storable(storer.examples())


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
    return Joiner(mixer, {"x": 0}, said).joined(left_padded(new), left_padded([torch.ones(2)]))["x"][0].tolist()


def test_the_side_is_seen_or_said_and_never_guessed():
    assert mixed_with_longer([2, 3], None) == mixed_with_longer([2, 2], "left") == [0, 1]
    with pytest.raises(ReplayBenchError, match="replay_pad_side="):
        mixed_with_longer([2, 2], None)


def test_a_side_that_the_batches_contradict_is_refused():
    with pytest.raises(ReplayBenchError, match="on the left, but the replay_buffer on the right"):
        Joiner(started(ReplayBuffer(9, pad={"x": 0}), [torch.ones(1), torch.ones(2)], left_padded), {}, None)
    joiner = Joiner(started(ReplayBuffer(9), [{"attention_mask": torch.ones(2)}]), {"attention_mask": 0}, None)
    with pytest.raises(ReplayBenchError, match="replay_pad_side="):
        joiner.joined(*[{"attention_mask": torch.tensor([[0, 1]])}] * 2)


def numbered(numbers):
    return [(torch.zeros(2), torch.tensor(float(number))) for number in numbers]


def held(buffer):
    return sorted(buffer.samples()[1].tolist())


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_a_removed_sample_stays_out_when_its_data_set_grows_or_is_reordered(has_ids, seed):
    generator, buffer, removed = torch.Generator().manual_seed(seed), ReplayBuffer(100), set()
    buffer.add([torch.zeros(1, 2), torch.tensor([-1.0])], ids=[0] if has_ids else None)
    for size in (5, 6, 6, 9):
        buffer = trained_on(numbered(torch.randperm(size, generator=generator)), buffer, seed=size)
        assert held(buffer) == sorted(set(range(-1, size)) - removed)
        draw = buffer.draw(1)
        assert buffer.remove(draw.ids) == 1
        removed.add(draw.samples[1].item())


def test_an_edited_row_of_a_large_data_set_is_stored_once():
    buffer, numbers = ReplayBuffer(100), list(range(96))
    for edits in ((1, 4), (500, 4), (500, 501), (500, 4)):
        numbers[1], numbers[4] = edits  # The fingerprint reads neither row.
        buffer = trained_on(numbered(numbers), buffer)
    assert held(buffer) == [*range(96), 500, 501]


def test_a_sample_is_removed_by_its_id_in_any_data_set_even_before_that_is_trained_on():
    buffer = trained_on(numbered([3, 2, 1, 0]), trained_on(numbered([0, 1, 2]), ReplayBuffer(100)))
    older = buffer.state_dict()
    assert buffer.remove([2**40 + 1, 2 * 2**40]) == 1 and held(buffer) == [0, 1, 3]
    buffer.load_state_dict(older)
    assert held(trained_on(numbered([0, 2, 4]), buffer)) == [1, 3, 4]


@pytest.mark.parametrize("removes", [False, True])
def test_a_buffer_of_format_2_learns_its_samples_content(removes):
    def stored(numbers):
        mixer = started(buffer, numbered(numbers))
        mixer.new = len(numbers)
        mixer.store_new_samples()

    buffer = ReplayBuffer(100)
    stored([0, 1, 2])
    state = {key: value for key, value in buffer.state_dict().items() if key != "digests"}
    buffer.load_state_dict(state | {"format": 2})
    buffer.remove([1] if removes else [])
    stored([3, 2, 1, 0])
    assert held(buffer) == ([0, 2, 3] if removes else [0, 1, 2, 3])


def test_a_replay_state_of_format_1_still_opens():
    # Never regenerate this file. Of the rows 0 to 9, one had been replayed beside 5 new samples, at a share of 0.25.
    mixer = Mixer(range(10), None, 0.25, "min-replays:top")
    mixer.start(Host([], torch.tensor, lambda batch: batch, 0, 0, 1))
    mixer.load_state_dict(torch.load(HERE / "replay-format-1.pt", weights_only=True))
    assert (len(mixer.draw(25, None, None, None, 25)), mixer.replayed_share) == (9, 0.25)
    assert mixer.state_dict()["buffer"]["columns"]["uses"].tolist() == [2] * 10


def test_replay_states_of_format_2_still_open():
    # Never regenerate this file. One state is after a draw of 4 from range(1000). The other holds a buffer of
    # format 3 that was trained on numbered([0, 1, 2]), and from which 1 was removed.
    states = torch.load(HERE / "replay-format-2.pt", weights_only=True)
    whole, resumed = (started(None, old=range(1000)) for _ in range(2))
    whole.draw(4, None, None, None, 4)
    resumed.load_state_dict(states["dataset"])
    assert resumed.draw(4, None, None, None, 4) == whole.draw(4, None, None, None, 4)
    assert "buffer" not in whole.state_dict()
    started(buffer := ReplayBuffer(100)).load_state_dict(states["buffer"])
    assert held(trained_on(numbered([3, 2, 1, 0]), buffer)) == [0, 2, 3]


def test_a_cached_strategy_scores_a_few_rows_for_each_draw_in_small_passes():
    passes = []

    def losses(model, rows):
        passes.append(rows.tolist())
        return rows.double()

    mixer = Mixer(range(5000), None, 0.5, "max-loss")
    mixer.start(Host([], torch.tensor, lambda batch: batch, 0, 0, 1, item_losses=losses))
    for draws in (1, 2, 3):
        picks = mixer.draw(2, None, torch.nn.Identity(), None, largest_pass=8)
        scored = {row for rows in passes for row in rows}
        assert (len(scored), len(scored & set(picks))) == (50 * draws, 2)
    assert max(map(len, passes)) == 8


def test_processes_take_a_streams_rows_in_turn_and_resume_in_it():
    def streaming(rank):
        mixer = Mixer(dict.fromkeys(range(5)).keys(), None, 0.5, None)
        mixer.start(Host([], torch.tensor, lambda batch: batch, 0, rank, 2))
        return mixer

    first, second, resumed = streaming(0), streaming(1), streaming(1)
    assert [mixer.draw(2, None, None, None, 2) for mixer in (first, second)] == [[0, 2], [1, 3]]
    resumed.load_state_dict(second.state_dict())
    assert [mixer.draw(2, None, None, None, 2) for mixer in (first, second, resumed)] == [[4, 1], [0, 2], [0, 2]]
