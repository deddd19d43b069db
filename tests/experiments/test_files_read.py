"""A run is repeated when a file that the user's code read has changed, and only then."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from experiments.commands import TINY_SETTINGS
from torch import nn

import replaybench

pytestmark = pytest.mark.usefixtures("here", "no_report")


def judged(train, **arm):
    """The run's value, and its time, which differs whenever the run is repeated."""
    [record] = replaybench.judge(train, {"arm": arm}, metric="value", seeds=1, jobs=1, out="out")
    return record["value"], record["train_s"]


def write_text(value, path="data/value.txt"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(str(value))


def write_parquet(value):
    Path("data").mkdir(exist_ok=True)
    pq.write_table(pa.table({"value": [value]}), "data/value.parquet")


def by_a_computed_name(seed):
    return {"value": float(Path("data", "value").with_suffix(".txt").read_text())}


def in_c_by_a_constant(seed):
    return {"value": pq.read_table("data/value.parquet")["value"][0].as_py()}


def in_c_by_an_argument(seed, path):
    return {"value": pq.read_table(path)["value"][0].as_py()}


def by_listing(seed):
    return {"value": max(float(path.stem) for path in Path("data").iterdir())}


@pytest.mark.parametrize(
    ("train", "arm", "write"),
    [
        (by_a_computed_name, {}, write_text),
        (in_c_by_a_constant, {}, write_parquet),
        (in_c_by_an_argument, {"path": Path("data/value.parquet")}, write_parquet),
        (in_c_by_an_argument, {"path": "data"}, write_parquet),
        (by_listing, {}, lambda value: write_text("", f"data/{value}.txt")),
    ],
    ids=["opened", "named", "an arm's file", "an arm's folder", "listed"],
)
def test_judge_repeats_a_run_whose_input_changed(train, arm, write):
    write(1)
    first = judged(train, **arm)
    assert first[0] == 1 and judged(train, **arm) == first
    write(2)
    assert judged(train, **arm)[0] == 2


def test_a_file_that_is_written_again_unchanged_repeats_nothing():
    write_text(1)
    first = judged(by_a_computed_name)
    write_text(1)
    assert judged(by_a_computed_name) == first


def test_an_input_may_lie_in_the_output_folder_or_be_missing_at_first():
    def train(seed, path):
        try:
            return {"value": float(Path(path + ".txt").read_text())}
        except FileNotFoundError:
            return {"value": 0}

    first = judged(train, path="out/value")
    assert first[0] == 0 and judged(train, path="out/value") == first
    for value in (1, 2):
        write_text(value, "out/value.txt")
        assert judged(train, path="out/value")[0] == value


def test_the_login_to_the_hub_stays_out_of_a_result(here, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(here / "login"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    Path("login").write_text("made-up")
    assert judged(lambda seed: {"value": len(hub.get_token())})[0] == 7
    assert "login" not in next(Path("out/runs").glob("*.json")).read_text()


def test_what_a_run_writes_is_not_its_input():
    def train(seed, weights):
        with Path("log.txt").open("a") as log:
            log.write(".")
        torch.save(torch.ones(1), weights)
        return {"value": len(Path("log.txt").read_text())}

    for name in ("log.txt", "last.pt"):
        Path(name).touch()
    first = judged(train, weights="last.pt")
    for name in ("log.txt", "last.pt"):
        Path(name).write_text("another run's")
    assert judged(train, weights="last.pt") == first


def test_a_copied_project_is_checked_against_its_own_files(here, monkeypatch):
    write_text(1)
    judged(by_a_computed_name)
    for name in ("data", "out"):
        shutil.copytree(name, here / "copy" / name)
    monkeypatch.chdir(here / "copy")
    write_text(2)
    assert judged(by_a_computed_name)[0] == 2


def test_a_folder_of_many_files_keeps_a_result_small():
    def train(seed):
        return {"value": sum(float(Path(f"data/{number}.txt").read_text()) for number in range(150))}

    for number in range(150):
        write_text(0, f"data/{number}.txt")
    first = judged(train)
    assert judged(train) == first and next(Path("out/runs").iterdir()).stat().st_size < 2000
    write_text(10, "data/7.txt")
    assert judged(train)[0] == 10


def test_a_model_that_loads_weights_is_trained_again_and_so_is_its_shared_base():
    def build(shape, n_classes):
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, n_classes))
        model[1].bias.data += torch.from_numpy(np.load("bias.npy"))
        return model

    def matrix(out):
        return replaybench.run(**TINY_SETTINGS, model=build, base_epochs=1, out=out)["accuracy_matrix"]

    np.save("bias.npy", np.zeros(10, np.float32))
    before = matrix("out")
    np.save("bias.npy", 100 * np.eye(10, dtype=np.float32)[9])
    assert before != matrix("out") == matrix("fresh")
