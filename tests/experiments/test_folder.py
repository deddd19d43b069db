"""What the output folder holds, and what happens when that is damaged."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from experiments.commands import TINY, command, numbers, stored, succeed

from replaybench.errors import ReplayBenchError
from replaybench.files import write_atomically
from replaybench.running.folder import Folder
from replaybench.training.checkpoints import read_state, write_state

pytestmark = pytest.mark.usefixtures("no_report", "here")
COMPARE = ("compare", *TINY, "--select", "mir", "--jobs", 1, "--out", "out")
RUN = ("run", *TINY, "--select", "mir", "--save-model")


def fill_disk(patch, where=""):
    """Writes to paths with this in them fail as they do on a full disk: at the flush, with the file begun."""
    opened, open_file, fsync = {}, Path.open, os.fsync

    def remembered(path, *arguments, **keywords):
        file = open_file(path, *arguments, **keywords)
        opened[file.fileno()] = str(path)
        return file

    def failing(descriptor):
        if where in opened[descriptor]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    patch.setattr(Path, "open", remembered)
    patch.setattr(os, "fsync", failing)


@pytest.fixture
def checkpoint(monkeypatch, here):
    """Of a run that could not store its result."""
    with monkeypatch.context() as patch:
        fill_disk(patch, "/runs/")
        assert command(*RUN, "--out", "out").code == 1
    [path] = (here / "out" / "checkpoints").glob("mir-*.ckpt")
    return path


def test_finished_runs_are_skipped(trained):
    first = succeed(*COMPARE, "--seeds", 2)
    assert len(trained) == 4
    again = succeed(*COMPARE, "--seeds", 2)
    assert len(trained) == 4 and again.out == first.out
    assert "4 of 4 runs are finished already" in again.err
    succeed(*COMPARE, "--seeds", 3)
    assert [run_id.split("-")[1] for run_id in trained[4:]] == ["seed2", "seed2"]


def test_a_run_is_the_same_alone_and_in_a_comparison(trained):
    succeed(*COMPARE, "--seeds", 1, "--save-model")
    succeed(*RUN, "--out", "alone")
    [(run_id, alone)] = numbers("alone").items()
    assert numbers("out")[run_id] == alone


def test_a_failed_write_leaves_the_old_file_and_no_other(monkeypatch, here):
    write_atomically(here / "folder" / "file", "old")
    fill_disk(monkeypatch)
    with pytest.raises(ReplayBenchError, match=r"cannot write .*file: No space left"):
        write_atomically(here / "folder" / "file", "new")
    assert {path.name: path.read_text() for path in (here / "folder").iterdir()} == {"file": "old"}


@pytest.mark.parametrize("where", ["/checkpoints/", "/runs/", "plan.json"])
def test_a_full_disk_is_named_and_harms_no_finished_run(monkeypatch, where):
    succeed(*COMPARE, "--seeds", 1)
    before = stored("out")
    with monkeypatch.context() as patch:
        fill_disk(patch, where)
        ran = command(*COMPARE, "--seeds", 2)
    assert ran.code == 1 and "No space left on device" in ran.err.splitlines()[-1]
    assert stored("out") == before
    succeed(*COMPARE, "--seeds", 2)
    succeed(*COMPARE[:-1], "whole", "--seeds", 2)
    assert numbers("out") == numbers("whole")


@pytest.mark.parametrize(
    "damage",
    [lambda raw: b"", lambda raw: raw[:-100], lambda raw: raw[:9000] + bytes([raw[9000] ^ 1]) + raw[9001:]],
    ids=["empty", "cut", "one bit"],
)
def test_a_damaged_checkpoint_is_named_and_its_run_starts_again(checkpoint, damage):
    checkpoint.write_bytes(damage(checkpoint.read_bytes()))
    assert f"warning: the checkpoint {checkpoint} is damaged" in succeed(*RUN, "--out", "out").err
    succeed(*RUN, "--out", "whole")
    assert numbers("out") == numbers("whole")


def test_a_newer_checkpoint_is_refused_and_kept(checkpoint):
    newer = checkpoint.read_bytes().replace(b"checkpoint 3 ", b"checkpoint 4 ", 1)
    checkpoint.write_bytes(newer)
    ran = command(*RUN, "--out", "out")
    assert ran.code == 1 and f"{checkpoint} has format 4" in ran.err
    assert checkpoint.read_bytes() == newer


def test_a_checkpoint_that_is_not_plain_data_counts_as_damaged(here, caplog):
    write_state(here / "odd.ckpt", {"model": Folder(here)})
    assert read_state(here / "odd.ckpt", torch.device("cpu")) is None
    assert "odd.ckpt is damaged" in caplog.text


@pytest.mark.parametrize("damage", ["cut", "no metrics", "another run's"])
def test_a_damaged_result_is_set_aside_and_only_its_run_is_repeated(here, trained, damage):
    succeed(*COMPARE, "--seeds", 1)
    expected, (path, other) = numbers("out"), sorted((here / "out" / "runs").iterdir())
    text = {
        "cut": path.read_text()[:200],
        "no metrics": json.dumps(json.loads(path.read_text()) | {"metrics": {}}),
        "another run's": other.read_text(),
    }[damage]
    path.write_text(text)
    assert f"{path} is damaged" in succeed(*COMPARE, "--seeds", 1).err
    assert trained[2:] == [path.stem]
    assert numbers("out") == expected
    assert path.with_suffix(".damaged").read_text() == text


def test_a_newer_result_is_refused_and_kept(here):
    succeed(*RUN, "--out", "out")
    [path] = (here / "out" / "runs").iterdir()
    path.write_text('{"format": 4}')
    ran = command(*RUN, "--out", "out")
    assert ran.code == 1 and "has format 4" in ran.err
    assert path.read_text() == '{"format": 4}'


def test_a_run_without_its_model_is_repeated_when_one_is_wanted(here, trained):
    succeed(*RUN[:-1], "--out", "out")
    succeed(*RUN, "--out", "out")
    succeed(*RUN, "--out", "out")
    assert len(trained) == 2
    shutil.rmtree(here / "out" / "files")
    succeed(*RUN, "--out", "out")
    assert (here / "out" / "files" / trained[2] / "model.pt").is_file()


def test_a_failing_run_stops_no_other_and_is_listed_last(here):
    (here / "rules.py").write_text("def broken(pool, view, rng):\n    return 1 / 0\n")
    ran = command("compare", *TINY, "--select", "rules.py:broken,mir", "--seeds", 2, "--jobs", 1, "--out", "out")
    last = ran.err.splitlines()[-1]
    assert ran.code == 1 and "mir" in ran.out
    assert last.startswith(
        f"error: 2 runs failed: broken failed with ZeroDivisionError: division by zero ({here / 'rules.py'}, line 2)"
    )
    assert "broken-seed0-" in last and "broken-seed1-" in last
    assert len(stored("out")) == 4


@pytest.mark.parametrize("shards", [("1/3", "2/3", "3/3"), ("0/3", "1/3", "2/3")])
def test_shards_do_each_run_once_and_agree_with_one_process(trained, shards):
    for shard in shards:
        succeed(*COMPARE, "--seeds", 2, "--omega", "--shard", shard)
    assert len(trained) == len(set(trained)) == 6
    succeed(*COMPARE[:-1], "whole", "--seeds", 2, "--omega")
    assert numbers("out") == numbers("whole")
