import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from selection.toys import frozen

from replaybench import ReplayBenchError, ReplayBuffer

FORMAT_2 = Path(__file__).with_name("format2")


def rows(ids):
    """Item i is i + 1, repeated up to 40 times."""
    ids = torch.tensor(list(ids))
    return {"x": (ids[:, None] + 1) * (torch.arange(40) <= ids[:, None] * 7 % 40), "y": ids % 2}


def content(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


@given(
    calls=st.lists(st.sampled_from(["add", "add", "add", "save", "crash", "remove"]), max_size=12),
    options=st.sampled_from([{}, {"pad": {"x": 0}}, {"keep": "ring"}, {"keep": "ring", "pad": {"x": 0}}]),
)
def test_a_folder_acts_as_memory_does_and_opens_at_its_last_save(calls, options):
    with tempfile.TemporaryDirectory() as folder:
        filed, plain = ReplayBuffer(4, storage=folder, **options), ReplayBuffer(4, **options)
        saved = plain.state_dict()
        for step, call in enumerate(calls):
            if call == "add":
                for buffer in (filed, plain):
                    buffer.add(rows(range(3 * step, 3 * step + 3)))
            elif call == "remove" and len(plain):
                assert filed.remove(filed.draw(1).ids) == plain.remove(plain.draw(1).ids) == 1
                saved = plain.state_dict()
            elif call == "save":
                filed.save()
                saved = plain.state_dict()
            elif call == "crash":
                buffer = filed = None
                filed = ReplayBuffer(4, storage=folder, **options)
                plain.load_state_dict(saved)
            assert len(filed) == len(plain)
            assert not len(plain) or frozen(filed.sample(4)) == frozen(plain.sample(4))


WRITER = """
import itertools, sys, torch
from replaybench import ReplayBuffer
buffer = ReplayBuffer(50, keep=lambda pool, view, rng: pool.ids, storage=sys.argv[1])
for step in itertools.count():
    buffer.add(torch.arange(20 * step, 20 * step + 20)[:, None].expand(20, 500))
    if step % 5 == 4:
        buffer.save()
    if step == 17:
        print(flush=True)
"""


def test_kill_9_goes_back_to_a_save(tmp_path):
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            with pytest.raises(ReplayBenchError, match="another buffer") as refusal:
                ReplayBuffer(50, storage=tmp_path)
            assert "delete" not in str(refusal.value)
        finally:
            writer.kill()
    samples = ReplayBuffer(50, keep=lambda pool, view, rng: pool.ids, storage=tmp_path).samples()
    end = int(samples.max()) + 1
    assert end >= 300 and end % 100 == 0
    assert torch.equal(samples.sort(0).values, torch.arange(end - 50, end)[:, None].expand(50, 500))


def test_the_folder_does_not_grow_with_the_stream(tmp_path):
    buffer = ReplayBuffer(10, keep="ring", storage=tmp_path)
    for step in range(100):
        buffer.add(rows([2 * step, 2 * step + 1]))
        if step % 30 == 0:
            buffer.save()
    assert sum(path.stat().st_size for path in tmp_path.glob("cells-*")) < 22 * 1.1 * 41 * 8


def test_removed_samples_leave_no_bytes_even_if_they_were_pushed_out_before(tmp_path):
    buffer = ReplayBuffer(2, keep=lambda pool, view, rng: pool.ids, storage=tmp_path)
    secrets = [b"pushed out since", b"held and removed", b"held and is kept"]
    for number, secret in enumerate(secrets):
        buffer.add(torch.tensor([list(secret)], dtype=torch.uint8), ids=[number])
        if number < 2:
            earlier = buffer.state_dict()
    assert all(secret in content(tmp_path) for secret in secrets)
    buffer.remove([0, 1])
    assert [secret in content(tmp_path) for secret in secrets] == [False, False, True]
    with pytest.raises(ReplayBenchError, match="saved since"):
        buffer.load_state_dict(earlier)
    assert bytes(buffer.samples()[0].tolist()) == secrets[2]


def test_a_folder_goes_back_to_its_last_save_and_no_further(tmp_path):
    buffer, states = ReplayBuffer(9, storage=tmp_path), []
    for step in range(3):
        states.append(buffer.state_dict())
        buffer.add(rows([step]))
    buffer.load_state_dict(states[2])
    del buffer
    buffer = ReplayBuffer(9, storage=tmp_path)
    with pytest.raises(ReplayBenchError, match="saved since"):
        buffer.load_state_dict(states[1])
    assert len(buffer) == 2


def test_a_state_from_elsewhere_brings_no_removed_bytes_into_a_folder(tmp_path):
    plain, filed = ReplayBuffer(9), ReplayBuffer(9, storage=tmp_path)
    plain.add(torch.tensor([list(b"removed"), list(b"is kept")], dtype=torch.uint8), ids=[0, 1])
    filed.remove([0])
    filed.load_state_dict(plain.state_dict())
    assert [secret in content(tmp_path) for secret in (b"removed\0", b"is kept")] == [False, True]


@pytest.mark.parametrize("options", [{}, {"pad": {"x": 0}}])
def test_a_state_moves_into_a_folder_and_then_refers_to_it(tmp_path, options):
    plain, filed = ReplayBuffer(9, **options), ReplayBuffer(9, storage=tmp_path)
    plain.add(rows(range(20)))
    filed.load_state_dict(plain.state_dict())
    del filed
    filed = ReplayBuffer(9, storage=tmp_path)
    assert frozen(filed.samples()) == frozen(plain.samples())
    with pytest.raises(ReplayBenchError, match="pass storage="):
        plain.load_state_dict(filed.state_dict())


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("buffer.pt", lambda data: data[:100], r"buffer\.pt: it is damaged"),
        ("cells-*", lambda data: data[:100], "lacks samples"),
        ("cells-*", lambda data: data[:20] + b"?" + data[21:], r"cells-\d+\.bin is damaged"),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(tmp_path, pattern, damage, message):
    buffer = ReplayBuffer(9, storage=tmp_path)
    buffer.add(rows(range(5)))
    buffer.save()
    del buffer
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(ReplayBenchError, match=message):
        ReplayBuffer(9, storage=tmp_path).samples()
    assert path.read_bytes() == damaged


def test_bad_uses_are_refused(tmp_path):
    ReplayBuffer(9, storage=tmp_path).save()
    with pytest.raises(ReplayBenchError, match=r"buffer\.pt: .*capacity=9") as refusal:
        ReplayBuffer(8, storage=tmp_path)
    assert refusal.tb and not len(ReplayBuffer(9, storage=tmp_path))
    with pytest.raises(ReplayBenchError, match="cannot use"):
        ReplayBuffer(9, storage=tmp_path / "buffer.pt")
    with pytest.raises(ReplayBenchError, match="needs ReplayBuffer"):
        ReplayBuffer(9).save()


@pytest.mark.parametrize(("name", "width"), [("folder", 29), ("buffer.pt", 29), ("unpadded.pt", 40)])
def test_format_2_still_opens(tmp_path, name, width):
    # Never regenerate these files. They were offered rows(range(4)) with the ids 10 to 13, and 11 was removed.
    buffer = ReplayBuffer(4, storage=shutil.copytree(FORMAT_2 / name, tmp_path / "copy") if name == "folder" else None)
    if name != "folder":
        buffer.load_state_dict(torch.load(FORMAT_2 / name, weights_only=True))
    buffer.add(rows([0, 1, 4]), ids=[10, 11, 14])
    draw, expected = buffer.draw(4), rows([0, 2, 3, 4])
    assert sorted(draw.ids) == [10, 12, 13, 14]
    assert torch.equal(draw.samples["x"][draw.ids.argsort()], expected["x"][:, :width])
