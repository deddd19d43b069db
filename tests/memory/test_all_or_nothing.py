"""Every change to a buffer, cut short at every point by Ctrl-C or by a full disk."""

import enum
import errno
import inspect
import itertools
import os
import shutil
import signal
import sys
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from selection.toys import frozen, network
from torch.utils.data import TensorDataset, default_collate

from replaybench import ReplayBenchError, ReplayBuffer
from replaybench.integrations.host import Host
from replaybench.integrations.mixing import Mixer
from replaybench.memory.contents import Contents
from replaybench.memory.policies import POLICIES

MODEL = network()
# The code that writes to a buffer. The rest only reads it, so a stop there is one at the next of these calls.
WRITERS = {"buffer", "memory", "contents", "packed", "folder", "journal", "ids", "policies", "pool", "files"}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def rows(start, stop):
    numbers = torch.arange(start, stop)
    return {"x": (numbers[:, None] + 1.0) * (torch.arange(4) <= numbers[:, None] % 4), "y": numbers % 3}


def offer(buffer, start=4, stop=8, model=None):
    buffer.add(rows(start, stop), ids=range(58 + start, 58 + stop), model=model)  # IdSet starts a new word at 64.


def described(buffer):
    """All that a buffer holds. `state_dict` would save a folder, and so hide a bad save."""
    return frozen([len(buffer) and buffer.samples(), buffer._memory.state() | {"records": None}])


def is_interrupted(change, at):
    """Raises KeyboardInterrupt as the call with this number starts, as Python does for a signal."""
    calls = itertools.count()

    def on_call(frame, event, argument):
        package, _, module = frame.f_globals.get("__name__", "").rpartition(".")
        writes = package.startswith("replaybench") and module in WRITERS
        if writes and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(calls) == at:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        with suppress(KeyboardInterrupt):
            change()
    finally:
        sys.settrace(before)
    return next(calls) > at


def check_in_memory(make, change):
    """One buffer is interrupted ever later, until the change goes through."""
    buffer, whole = make(), make()
    before, _ = described(buffer), change(whole)
    assert described(whole) != before
    for at in itertools.count():
        is_interrupted(partial(change, buffer), at)
        if described(buffer) != before:
            break
    assert at > 10 and described(buffer) == described(whole)


def holding_four(capacity=4, select="random", model=None, **options):
    buffer = ReplayBuffer(capacity, select, **options)
    offer(buffer, 0, 4, model)
    return buffer


def later_state(**options):
    offer(buffer := ReplayBuffer(4, seed=1, **options), 0, 12)
    return buffer.state_dict()


@pytest.mark.parametrize(
    "options",
    [
        *({"keep": keep} for keep in POLICIES),
        {"keep": lambda pool, view, rng: pool.ids, "select": "max-loss"},
        {"capacity": None},
        {"pad": {"x": 0}, "keep": "ring"},
        {"pad": {"x": 0}, "capacity": 100},
    ],
)
def test_adding(options):
    model = MODEL if "pad" not in options else None
    check_in_memory(partial(holding_four, model=model, **options), partial(offer, stop=9, model=model))


def test_an_interrupted_first_batch_does_not_fix_the_structure():
    check_in_memory(partial(ReplayBuffer, 4), offer)


@pytest.mark.parametrize("select", ["random", "max-loss", "min-replays:balanced", "grasp", "mir-least"])
def test_drawing(select):
    needs = {"incoming": rows(20, 22), "optimizer": torch.optim.SGD(MODEL.parameters(), 0.1)}
    check_in_memory(partial(holding_four, select=select), lambda buffer: buffer.sample(2, MODEL, **needs))


def test_updating():
    make = partial(holding_four, select="max-loss", model=MODEL)
    check_in_memory(make, partial(ReplayBuffer.update, draw=make().draw(2), logits=torch.zeros(2, 3)))


@pytest.mark.parametrize("options", [{}, {"pad": {"x": 0}}])
def test_removing_and_loading(options):
    def without_one():
        (buffer := holding_four(**options)).remove([59])
        return buffer

    check_in_memory(without_one, lambda buffer: buffer.remove([58, 60, 500]))
    check_in_memory(without_one, partial(ReplayBuffer.load_state_dict, state=later_state(**options)))


def test_a_second_ctrl_c_while_the_first_is_undone(monkeypatch):
    buffer, add_ids = holding_four(keep="ring"), Contents.add_ids
    before = described(buffer)

    def interrupted_at_the_end(*arguments):
        add_ids(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Contents, "add_ids", interrupted_at_the_end)
    for at in itertools.takewhile(partial(is_interrupted, partial(offer, buffer)), itertools.count()):
        assert described(buffer) == before, at


class Counting:
    def __init__(self, state=0):
        self.state = state

    def __call__(self, pool, view, rng):
        return pool.ids

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def test_a_part_that_refuses_its_state_undoes_the_whole_load():
    state = later_state(select=Counting(1), keep=Counting(2)) | {"keep state": {}}
    buffer = holding_four(select=Counting(), keep=Counting())
    before = frozen(buffer.state_dict())
    with pytest.raises(KeyError):
        buffer.load_state_dict(state)
    assert frozen(buffer.state_dict()) == before


@pytest.mark.parametrize("is_filed", [False, True])
def test_a_trainer_stores_all_of_a_data_set_or_none(is_filed, tmp_path):
    def stored(buffer, fails_at=None):
        def collate(samples):
            if next(batches) == fails_at:
                raise KeyboardInterrupt
            return default_collate(samples)

        mixer, batches = Mixer(None, buffer, 0.5, None), itertools.count()
        mixer.start(Host(TensorDataset(torch.arange(10.0, 310)), collate, lambda batch: batch, 0, 0, 1))
        mixer.new = 300
        with suppress(KeyboardInterrupt):
            mixer.store_new_samples()
        return frozen([buffer.samples(), buffer.state_dict()["columns"]])

    buffer, whole = ReplayBuffer(9, storage=tmp_path if is_filed else None), ReplayBuffer(9)
    for each in (buffer, whole):
        each.add([torch.arange(9.0)])
    assert stored(buffer, fails_at=500) == frozen([whole.samples(), whole.state_dict()["columns"]])
    assert stored(buffer) == stored(whole)


# In a folder

FOLDER_CHANGES = {
    "add": partial(offer, start=6, stop=10),
    "save": ReplayBuffer.save,
    "remove": lambda buffer: buffer.remove([59, 63]),
    "load": partial(ReplayBuffer.load_state_dict, state=later_state(keep="ring")),
}


def opened(folder):
    return ReplayBuffer(4, keep="ring", storage=folder)


class Trial:
    """A buffer in a folder, with some samples saved and some not."""

    def __init__(self, folder):
        self.folder, self.buffer = folder, opened(folder)
        offer(self.buffer, 0, 4)
        self.buffer.save()
        offer(self.buffer, 4, 6)

    def after_a_kill(self):
        shutil.rmtree(copy := self.folder.with_name("copy"), ignore_errors=True)
        return described(opened(shutil.copytree(self.folder, copy)))

    def outcome(self):
        return described(self.buffer), self.after_a_kill()

    def check(self, before, after):
        """The buffer is whole, and so is its save, even once later samples have reused every free cell."""
        assert described(self.buffer) in (before[0], after[0])
        offer(self.buffer, 20, 24), offer(self.buffer, 24, 28)
        assert self.after_a_kill() in (before[1], after[1])


def before_and_after(change, tmp_path):
    trial = Trial(tmp_path / "whole")
    before, _ = trial.outcome(), change(trial.buffer)
    return before, trial.outcome()


@pytest.mark.parametrize("change", FOLDER_CHANGES.values(), ids=FOLDER_CHANGES)
def test_ctrl_c_in_a_folder(change, tmp_path):
    before, after = before_and_after(change, tmp_path)
    for at in itertools.count():
        trial = Trial(tmp_path / str(at))
        if not is_interrupted(partial(change, trial.buffer), at):
            break
        trial.check(before, after)
    assert at > 10


@pytest.mark.parametrize("name", ["add", "remove"])
def test_the_usual_save_after_ctrl_c_opens_and_holds_no_removed_bytes(name, tmp_path):
    change = FOLDER_CHANGES[name]
    before, after = before_and_after(change, tmp_path)
    trial, removed = Trial(tmp_path / "trial"), rows(5, 6)["x"].numpy().tobytes()
    for at in itertools.count():
        was_interrupted = is_interrupted(partial(change, trial.buffer), at)
        trial.buffer.save()
        if (found := trial.after_a_kill()) != before[0] or not was_interrupted:
            break
    assert found == after[0]
    assert any(removed in path.read_bytes() for path in trial.folder.iterdir()) == (name != "remove")


def test_opening_a_folder_finishes_a_wipe_that_a_kill_cut_short(tmp_path, monkeypatch):
    trial, removed = Trial(tmp_path / "trial"), rows(5, 6)["x"].numpy().tobytes()
    monkeypatch.setattr(trial.buffer, "_wipe_if_due", lambda: None)
    trial.buffer.remove([63])
    trial.after_a_kill()
    found = [any(removed in path.read_bytes() for path in (tmp_path / name).iterdir()) for name in ("trial", "copy")]
    assert found == [True, False]


@contextmanager
def room_for(length):
    """The system refuses to write past this length in any file, and keeps the part that fits, as a full disk does."""
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (length, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("change", FOLDER_CHANGES.values(), ids=FOLDER_CHANGES)
def test_a_full_disk_changes_nothing_and_the_call_can_be_repeated(change, tmp_path):
    before, after = before_and_after(change, tmp_path)
    trial = Trial(tmp_path / "trial")
    sizes = {path: path.stat().st_size for path in trial.folder.glob("cells-*")}
    for length in (0, 100, 200, 250, 300):
        with pytest.raises(ReplayBenchError, match=f"cannot .*{os.strerror(errno.EFBIG)}"), room_for(length):
            change(trial.buffer)
        assert trial.outcome() == before
        assert sizes == {path: path.stat().st_size for path in trial.folder.glob("cells-*")}
    change(trial.buffer)
    assert trial.outcome() == after


def test_a_save_that_would_not_open_is_refused(tmp_path):
    buffer = opened(tmp_path)
    buffer.save()
    good = Path(tmp_path, "buffer.pt").read_bytes()
    buffer.add(rows(0, 2) | {enum.IntEnum("Part", "EXTRA").EXTRA: torch.ones(2)})
    with pytest.raises(ReplayBenchError, match="plain data"):
        buffer.save()
    assert Path(tmp_path, "buffer.pt").read_bytes() == good


def test_a_state_that_cannot_be_saved_is_refused_and_never_left_out(tmp_path):
    with pytest.raises(ReplayBenchError, match=r"select= has state, but .* holds a range"):
        ReplayBuffer(4, Counting(range(3)))
    buffer = ReplayBuffer(4, keep=(part := Counting(7)), storage=tmp_path)
    buffer.save()
    part.state = range(3)
    with pytest.raises(ReplayBenchError, match="keep= has state"):
        buffer.save()
    assert torch.load(tmp_path / "buffer.pt", weights_only=True)["keep state"] == {"state": 7}
