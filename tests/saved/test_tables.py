import csv
import logging

import hypothesis
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import strategies as st
from saved.reloading import assert_as_reported, trained

import replaybench
from replaybench import ReplayBenchError


def plants(count=400):
    """The columns have scales of their own, gaps, categories and an id."""
    rng = np.random.default_rng(0)
    kind = np.arange(count) % 4
    frame = pd.DataFrame(
        {
            "id": np.arange(count),
            "Height cm": (1000 + 30 * kind + rng.normal(0, 25, count)).round(3),
            "soil": np.array(["clay", "sand", "loam", None])[(kind + (rng.random(count) < 0.4)) % 4],
            "label": np.array(["ash", "elm", "fir", "oak"])[kind],
            "width": (kind % 2 + rng.normal(0, 0.6, count)).round(3),
            "stems": rng.choice(["1", "2", "many", "several"], count),
            "split": np.where(np.arange(count) < 280, "train", "test"),
        }
    )
    frame.loc[::7, "width"] = np.nan
    return frame


PLANTS = plants()
NEW = PLANTS[PLANTS.split == "test"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plants")
    PLANTS.to_csv(folder / "plants.csv", index=False)
    return trained(folder / "out", data=folder / "plants.csv", tasks=2)


def test_rows_in_every_form_give_the_reported_accuracy(run, tmp_path):
    result, model = run
    assert_as_reported(result, model.predict(NEW), NEW.label)
    assert model.columns == ["Height cm", "soil", "width", "stems"]
    bare = NEW[model.columns[::-1]]
    bare.to_csv(tmp_path / "new.csv", index=False)
    bare.to_csv(tmp_path / "german.csv", index=False, sep=";", decimal=",")
    bare.to_parquet(tmp_path / "new.parquet")
    bare.to_json(tmp_path / "new.jsonl", orient="records", lines=True)
    with (tmp_path / "new.csv").open() as file:
        as_strings = list(csv.DictReader(file))
    forms = [
        *tmp_path.iterdir(),
        as_strings,
        bare.to_dict("records"),
        ({name: cell for name, cell in row.items() if pd.notna(cell)} for row in bare.to_dict("records")),
        bare.convert_dtypes(),
        bare.astype({"soil": "category"}).rename(columns={"Height cm": "height_cm"}),
        pa.Table.from_pandas(bare),
        NEW[model.columns].to_numpy(),
    ]
    for form in forms:
        np.testing.assert_array_equal(model.scores(form), model.scores(NEW))


@hypothesis.settings(max_examples=10)
@hypothesis.given(st.lists(st.integers(0, len(NEW) - 1), min_size=1, max_size=4))
def test_a_rows_scores_do_not_depend_on_the_rows_beside_it(run, rows):
    few = NEW.iloc[rows].to_dict("records")
    np.testing.assert_allclose(run[1].scores(few), run[1].scores(NEW)[rows], atol=1e-5)


def test_cells_that_training_never_met(run, caplog):
    model, row = run[1], {"Height cm": 1040, "soil": "clay", "width": 0.5, "stems": "2"}
    assert (model.scores([row | {"stems": 2.0}]) == model.scores([row])).all()
    first_task = PLANTS[(PLANTS.split == "train") & PLANTS.label.isin(["ash", "elm"])]
    filled = model.scores([row | {"Height cm": first_task["Height cm"].median()}])
    np.testing.assert_allclose(model.scores([row | {"Height cm": None}]), filled, atol=1e-4)
    with caplog.at_level(logging.WARNING, "replaybench"):
        assert (model.scores([row | {"soil": "peat"}]) != model.scores([row])).all()
    assert "row 0, column 'soil': 'peat' is no category" in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (NEW.drop(columns="width"), "no column 'width'"),
        (NEW.assign(width="wide"), "row 0, column 'width': 'wide' is not a finite number"),
        (pd.concat([NEW, NEW.width], axis=1), "has 2 columns called 'width'"),
        ([], "holds no samples"),
        (NEW.iloc[:0], "holds no samples"),
        (NEW.iloc[0].to_dict(), "put a single row in a list"),
        (np.zeros((3, 5)), "5 columns without names, but the model takes 4"),
        ("gone.csv", "cannot read gone.csv"),
    ],
)
def test_bad_rows_are_refused(run, rows, message):
    with pytest.raises(ReplayBenchError, match=message):
        run[1].predict(rows)


@pytest.mark.parametrize(
    "learner",
    [
        {"method": "slda"},  # Its scale follows the tasks, as a restarting method's does.
        {"method": "slda", "random_features": 50},
        {"method": "ncm"},
        {"method": "offline", "epochs": 1},
        {"predict": "ncm", "average": 0.5},
    ],
    ids=str,
)
def test_each_learner_keeps_the_scale_that_it_was_tested_behind(tmp_path, learner):
    PLANTS.to_csv(tmp_path / "plants.csv", index=False)
    result, model = trained(tmp_path / "out", data=tmp_path / "plants.csv", tasks=2, **learner)
    assert_as_reported(result, model.predict(NEW), NEW.label)


def test_a_run_that_dropped_rows_with_gaps_refuses_them(tmp_path):
    PLANTS.to_csv(tmp_path / "plants.csv", index=False)
    result, model = trained(tmp_path / "out", data=tmp_path / "plants.csv", tasks=2, method="slda", missing="drop")
    assert_as_reported(result, model.predict(NEW.dropna()), NEW.dropna().label)
    with pytest.raises(ReplayBenchError, match="is missing, and this model's run filled no gaps"):
        model.predict(NEW)


def test_a_table_without_a_header_is_read_by_position(tmp_path):
    table = PLANTS.assign(label=PLANTS.id % 4)[["label", "Height cm", "width"]]
    for name, rows in (("train", table[:280]), ("test", table[280:])):
        rows.to_csv(tmp_path / f"{name}.csv", index=False, header=False)
    settings = {"data": tmp_path, "label_column": "first", "method": "slda", "tasks": 2}
    result, model = trained(tmp_path / "out", **settings)
    for rows in (tmp_path / "test.csv", table[280:].to_numpy()[:, 1:], pd.read_csv(tmp_path / "test.csv", header=None)):
        assert_as_reported(result, model.predict(rows), table.label[280:])
    (tmp_path / "one.csv").write_text("1,1030.5,\n")
    with pytest.raises(ReplayBenchError, match="its last column is empty"):
        model.predict(tmp_path / "one.csv")


def test_renaming_a_column_saves_the_model_anew(tmp_path):
    for name in ("width", "girth"):
        PLANTS.rename(columns={"width": name}).to_csv(tmp_path / "plants.csv", index=False)
        assert name in trained(tmp_path / "out", data=tmp_path / "plants.csv", tasks=2, method="ncm")[1].columns
    assert len(list((tmp_path / "out" / "runs").iterdir())) == 1


def test_a_frame_given_in_python_keeps_its_column_names(tmp_path):
    x, y = PLANTS[["Height cm", "width"]].fillna(0), PLANTS.label
    parts = {"train": (x[:280], y[:280]), "test": (x[280:], y[280:])}
    result, model = trained(tmp_path, data=parts, tasks=2, method="slda")
    for rows in (x[280:][["width", "Height cm"]], x[280:].to_numpy()):
        assert_as_reported(result, model.predict(rows), y[280:])
    with pytest.raises(ReplayBenchError, match="columns in different orders"):
        trained(tmp_path, data=parts | {"test": (x[280:][["width", "Height cm"]], y[280:])})


def test_a_column_of_vectors_is_read_as_in_the_run(tmp_path):
    table = PLANTS[["label", "split"]].assign(vector=list(PLANTS[["Height cm", "width"]].fillna(0).to_numpy()))
    table.to_parquet(tmp_path / "plants.parquet")
    result, model = trained(tmp_path / "out", data=tmp_path / "plants.parquet", tasks=2, method="slda")
    table[280:].to_csv(tmp_path / "new.csv")
    for rows in (table[280:], table[280:].to_dict("records"), tmp_path / "new.csv"):
        assert_as_reported(result, model.predict(rows), NEW.label)


@pytest.mark.parametrize(("learner", "labels"), [({}, "price"), ({"method": "offline", "epochs": 1}, "price,cost")])
def test_quantities_come_in_their_own_units(tmp_path, learner, labels):
    table = PLANTS.assign(price=5000 + 3 * PLANTS["Height cm"], cost=-PLANTS["Height cm"] / 50)
    table = table[["Height cm", "soil", "label", "split", *(names := labels.split(","))]]
    table.to_csv(tmp_path / "plants.csv", index=False)
    settings = {"target": "regression", "label_column": labels, "task_column": "label"} | learner
    result, model = trained(tmp_path / "out", data=tmp_path / "plants.csv", **settings)
    predicted, new = model.predict(table[280:]), table[280:]
    assert model.names == names and predicted.shape == ((120, 2) if len(names) == 2 else (120,))
    errors = ((predicted.reshape(120, -1) - new[names]) ** 2 / table[:280][names].var(ddof=0)).mean(axis=1)
    assert list(errors.groupby(new.label).mean()) == pytest.approx(result["loss_matrix"][-1], rel=1e-3)


def test_tags_come_as_lists_of_names(tmp_path):
    flags = pd.DataFrame({"tall": PLANTS["Height cm"] > 1045, "wet": PLANTS.soil == "clay"})
    tags = ["|".join(flags.columns[row]) for row in flags.to_numpy()]
    PLANTS[["Height cm", "soil", "split"]].assign(tags=tags).to_csv(tmp_path / "plants.csv", index=False)
    result, model = trained(tmp_path / "out", data=tmp_path / "plants.csv", target="multi-label")
    losses = np.logaddexp(0, np.where(flags[280:], -1, 1) * model.scores(NEW))
    assert losses.mean() == pytest.approx(result["loss_matrix"][-1][0], rel=1e-4)
    assert np.mean(["|".join(found) == true for found, true in zip(model.predict(NEW), tags[280:], strict=True)]) > 0.8


def test_a_data_frames_rows_are_read_by_their_names(tmp_path):
    frame = pd.DataFrame(
        {
            "low": np.arange(40) % 4 + np.linspace(0, 0.1, 40),
            "high": 100 + np.arange(40.0) % 3,
            "label": np.arange(40) % 4,
        }
    )
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    replaybench.run(data=path, method="slda", tasks=2, out=tmp_path / "out", save_model=True)
    rows = [frame.loc[row, ["high", "low"]] for row in range(4)]
    assert replaybench.load_model(tmp_path / "out").predict(rows).tolist() == ["0", "1", "2", "3"]
