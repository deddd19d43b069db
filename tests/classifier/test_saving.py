import datetime
import enum
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from replaybench import IncrementalClassifier, ReplayBenchError

X = np.array([[0.0, 1], [1, 0], [9, 1], [8, 0]])
HERE = Path(__file__).parent
Colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"}, type=str)


@pytest.fixture
def saved(tmp_path):
    IncrementalClassifier().fit(X, list("aabb")).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    "pair",
    [
        ["café ☕", "two\nlines"],
        ["01", "1"],
        [b"a", b"b"],
        [-1, 2**62 + 1],
        [True, False],
        [1.0, 2.0],
        [Colour.RED, Colour.BLUE],
        [datetime.date(2020, 1, 2), datetime.date(1999, 3, 4)],
        np.array([3, 200], np.uint8),
        pd.Series(["x", "y"], dtype="category"),
        pd.Series([4, 5], dtype="Int64"),
    ],
    ids=lambda pair: type(pair[0]).__name__,
)
def test_labels_survive_saving(tmp_path, pair):
    IncrementalClassifier().partial_fit(X[::2], pair).save(tmp_path / "model")
    model = IncrementalClassifier.load(tmp_path / "model").partial_fit(X[1::2], pair)
    predicted, given = model.predict(X[::2]).tolist(), pair.tolist() if hasattr(pair, "tolist") else pair
    assert predicted == given and model.class_count_.tolist() == [2, 2]
    assert isinstance(given[0], type(predicted[0]))


def test_settings_and_the_names_of_columns_survive(tmp_path):
    table = pd.DataFrame(X, columns=["width", "height"])
    IncrementalClassifier(random_features=np.int64(8)).fit(table, list("aabb")).save(tmp_path / "new/model")
    model = IncrementalClassifier.load(tmp_path / "new/model")
    assert model.get_params() == {"encoder": None, "random_features": 8, "device": "auto"}
    with pytest.raises(ReplayBenchError, match="same order"):
        model.predict(table[["height", "width"]])


def test_the_size_follows_the_classes_and_not_the_samples(saved):
    size = saved.stat().st_size
    IncrementalClassifier.load(saved).partial_fit(np.tile(X, (500, 1)), list("aabb") * 500).save(saved)
    assert saved.stat().st_size == size


def test_a_failed_save_leaves_the_earlier_file(saved, monkeypatch):
    before, model = saved.read_bytes(), IncrementalClassifier.load(saved).partial_fit(X, list("cccc"))

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ReplayBenchError, match="No space left"):
        model.save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def rewritten(path, **changes):
    with np.load(path) as archive:
        arrays = dict(archive) | changes
    with path.open("wb") as file:
        np.savez(file, **arrays)


def with_a_changed_count(path):
    path.write_bytes(path.read_bytes().replace(np.full(2, 2.0).tobytes(), np.full(2, 3.0).tobytes()))


def with_a_newer_format(path):
    rewritten(path, about=json.dumps({"kind": "replaybench.IncrementalClassifier", "format": 2}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "No such file"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "corrupt"),
        (lambda path: path.write_bytes(pickle.dumps(X)), "not a saved IncrementalClassifier"),
        (lambda path: rewritten(path, classes=np.array([print, len])), "allow_pickle"),
        (lambda path: rewritten(path, classes=np.arange(3)), "corrupt"),
        (with_a_changed_count, "CRC"),
        (with_a_newer_format, "needs a newer replaybench"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused_by_name(saved, damage, message):
    damage(saved)
    with pytest.raises(ReplayBenchError, match=message) as raised:
        IncrementalClassifier.load(saved)
    assert str(saved) in str(raised.value)


def test_a_folder_is_no_file(saved):
    with pytest.raises(ReplayBenchError, match="is a folder"):
        IncrementalClassifier.load(saved).save(saved.parent)


@pytest.mark.parametrize("name", ["table", "embeddings"])
def test_a_file_of_format_1_opens_whole(name):
    """Each was fitted on `X`, labelled a, a, b and c. The embeddings have 16 random features."""
    model = IncrementalClassifier.load(HERE / f"{name}-format-1.npz")
    expected = json.loads((HERE / "format-1-probabilities.json").read_text())[name]
    np.testing.assert_allclose(model.predict_proba(X + 0.3), expected, atol=1e-8)
    assert model.forget(X[1:3], ["a", "b"]).predict(X[[0, 3]]).tolist() == ["a", "c"]
    assert model.class_count_.tolist() == [1, 1]
