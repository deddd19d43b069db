import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from saved.reloading import assert_as_reported, images, trained
from streams import PUZZLES

from replaybench import ReplayBenchError
from replaybench.data.dataset import TEST, ReadOptions
from replaybench.loading import load

TRAIN, (X, Y) = images(80, 1), images(80, 2)
ARRAYS = {"data": {"train": TRAIN, "test": (X, Y)}, "tasks": 2}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("images"), **ARRAYS, method="slda", image_size=6)


def test_images_in_every_form_give_the_reported_accuracy(run, tmp_path):
    result, model = run
    assert_as_reported(result, model.predict(X), Y)
    pictures, paths = list(map(Image.fromarray, X[:5])), [tmp_path / f"{row}.png" for row in range(5)]
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path)
    as_tensor = torch.from_numpy(X[:5]).permute(0, 3, 1, 2) / 255
    for form in (pictures, paths, map(str, paths), [path.read_bytes() for path in paths], as_tensor, list(as_tensor)):
        np.testing.assert_array_equal(model.scores(form), model.scores(X[:5]))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (X[0], "put a single one in a list"),
        (X[0, ..., 0], "put a single one in a list"),
        (np.zeros((3, 6, 6)), "may be one colour image"),
        (X - 100.0, "pixels from .* must be 0 to 1"),
        (["gone.png"], "cannot read gone.png"),
        ([np.zeros((5, 5, 5))], r"X\[0\] is not an image"),
    ],
)
def test_what_is_no_list_of_images_is_refused(run, samples, message):
    with pytest.raises(ReplayBenchError, match=message):
        run[1].predict(samples)


@pytest.mark.parametrize("scaled", [lambda x: x / 127.5 - 1, lambda x: (x / 255 - [0.4, 0.5, 0.6]) / 0.25, np.float32])
def test_arrays_are_taken_on_the_runs_scale(tmp_path, scaled):
    x = TRAIN[0].copy()
    x[0, 0, :2] = [[0], [255]]
    parts = {"train": (scaled(x), TRAIN[1]), "test": (scaled(X), Y)}
    result, model = trained(tmp_path, data=parts, tasks=2, method="ncm")
    assert_as_reported(result, model.predict(scaled(X)), Y)
    np.testing.assert_array_equal(model.scores(scaled(X[:3])), model.scores(X[:3]))


def test_listed_files_of_12_bits_keep_their_white(tmp_path):
    for part, (x, y) in ARRAYS["data"].items():
        names = [f"{part}{row}.png" for row in range(len(y))]
        for name, pixels in zip(names, x, strict=True):
            Image.fromarray(pixels[..., 0].astype(np.uint16) * 16).save(tmp_path / name)
        pd.DataFrame({"file": names, "label": y}).to_csv(tmp_path / f"{part}.csv", index=False)
    result, model = trained(tmp_path / "out", data=tmp_path, tasks=2, method="slda")
    for form in (tmp_path / "test.csv", [{"file": tmp_path / name} for name in names]):
        assert_as_reported(result, model.predict(form), Y)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "resnet18", "reestimate_norm": True, "average": 0.5, "samples_per_task": 20},
        {"model": "mlp-bn", "mlp_width": 20, "pixel_mean": [0.4, 0.5, 0.6], "pixel_std": [0.2, 0.3, 0.1]},
        {"model": "mlp", "method": "mkd", "teacher_rate": 0.5, "distill_lambda": 0.1},
        {"model": "mlp", "mlp_width": 20, "method": "bic", "epochs": 2},
        {"model": "mlp", "method": "scr", "scr_head": "mlp"},
        {"model": "mlp", "method": "er-ace", "precision": "bf16"},
    ],
    ids=str,
)
def test_the_model_is_the_one_that_was_tested(tmp_path, settings):
    result, model = trained(tmp_path, **ARRAYS, **settings)
    assert_as_reported(result, model.predict(X), Y)


@pytest.mark.parametrize("method", ["finetune", "progressive"])
def test_a_model_that_was_told_the_task_needs_it(tmp_path, method):
    result, model = trained(tmp_path, **ARRAYS, model="mlp", method=method, test_mask="task")
    assert_as_reported(result, model.predict(X, task=Y // 2), Y)
    assert set(model.predict(X, task="0, 1")) == {"0", "1"}
    for task, message in ((None, "needs each sample's task"), (2, "no number from 0 to 1"), ([0], "has 1 entries")):
        with pytest.raises(ReplayBenchError, match=message):
            model.predict(X, task=task)


def test_a_tasks_permutation_is_applied_to_plain_images(tmp_path):
    result, model = trained(tmp_path, **ARRAYS, scenario="permuted", method="ncm")
    accuracies = [np.mean(model.predict(X, task) == Y.astype(str)) for task in model.tasks]
    assert accuracies == pytest.approx(result["accuracy_matrix"][-1])
    with pytest.raises(ReplayBenchError, match="scenario=permuted, so it needs each sample's task"):
        model.predict(X)


def test_a_number_that_may_be_a_tasks_name_is_refused(tmp_path):
    model = trained(tmp_path, data=(*TRAIN, 1 + TRAIN[1] // 2), method="ncm", test_mask="task")[1]
    assert set(model.predict(X, task="1")) == {"0", "1"}
    with pytest.raises(ReplayBenchError, match="may be a name or a place"):
        model.predict(X, task=1)


def test_classes_that_never_arrived_stay_masked(tmp_path):
    data = (*TRAIN, TRAIN[1])
    model = trained(tmp_path, data=data, scenario="domain", tasks=3, model="mlp", test_mask="seen")[1]
    assert (np.isfinite(model.scores(X)) == [True, True, True, False]).all()
    with pytest.raises(ReplayBenchError, match="leave out `task`"):
        model.predict(X, task=0)


def test_puzzles_are_answered_as_in_the_run(tmp_path):
    result, model = trained(tmp_path, **PUZZLES | {"tasks": 7}, method="finetune", samples_per_task=2)
    data = load(PUZZLES["data"], ReadOptions(per_configuration=10, image_size=20))
    x, y = data.x[data.part == TEST], np.array(data.class_names)[data.y[data.part == TEST]]
    assert np.mean(model.predict(x) == y) == pytest.approx(np.mean(result["accuracy_matrix"][-1]))
    with pytest.raises(ReplayBenchError, match=r"shaped \(samples, 16, 20, 20\)"):
        model.predict(x[0])
