"""The readers follow what a target declares, so a new one works on every kind of source."""

import numpy as np
import pyarrow as pa
import pytest
from data.builders import labels, read, refusal, write
from pyarrow import parquet

from replaybench.targets import TARGETS, Target
from replaybench.targets.built_in import Classification

X = np.random.default_rng(0).random((20, 2)).round(3)
SHARES = np.arange(20) % 5 / 4
FORMS = ("arrays", "dicts", "npz", "csv", "parquet")


class Share(Target):
    allowed = "between 0 and 1"

    def allows(self, values):
        return (values >= 0) & (values <= 1)


@pytest.fixture(autouse=True)
def new_targets(monkeypatch):
    monkeypatch.setitem(TARGETS, "share", Share())
    monkeypatch.setitem(TARGETS, "grade", Classification())


def source(form, y, folder):
    if form == "arrays":
        return X, y
    if form == "dicts":
        return [{"x": x, "label": label} for x, label in zip(X, y, strict=True)]
    path = folder / f"data.{form}"
    if form == "npz":
        np.savez(path, x=X, y=y)
    elif form == "csv":
        rows = (f"{a};{b};{label}\n".replace(".", ",") for (a, b), label in zip(X, y, strict=True))
        write(path, "a;b;label\n" + "".join(rows))
    else:
        parquet.write_table(pa.table({"a": X[:, 0], "b": X[:, 1], "label": y}), path)
    return path


@pytest.mark.parametrize("form", FORMS)
def test_a_new_target_of_numbers_is_read_and_checked(form, tmp_path):
    dataset = read(source(form, SHARES, tmp_path), target="share")
    assert dataset.target == "share" and dataset.targets[:, 0].tolist() == SHARES.tolist()
    assert "is not between 0 and 1" in refusal(source(form, 2 * SHARES, tmp_path), target="share")


@pytest.mark.parametrize("form", FORMS)
def test_a_new_target_of_classes_is_read_as_classes(form, tmp_path):
    grades = np.array(["good", "poor"] * 10)
    dataset = read(source(form, grades, tmp_path), target="grade")
    assert (dataset.target, dataset.targets, labels(dataset)) == ("grade", None, grades.tolist())


def test_an_unknown_target_is_refused_with_the_nearest_name():
    assert "did you mean 'regression'" in refusal((X, SHARES), target="regresion")
