import numpy as np
import pytest
import torch
from data.builders import labels, noise, notes, read, refusal
from PIL import Image
from torch.utils.data import Subset, TensorDataset

from replaybench.data.dataset import TEST, TRAIN, VALIDATION

X, Y = noise(6, 3, 8, 9), np.array([0, 1] * 3)
MEAN, DEVIATION = np.array([0.49, 0.48, 0.45])[:, None, None], np.array([0.25, 0.24, 0.26])[:, None, None]
X[0, :, 0, :2] = 0, 255
NORMALISED = ((X / 255 - MEAN) / DEVIATION).astype(np.float32)


def npz(folder, name="data.npz", **arrays):
    np.savez_compressed(folder / name, **arrays)
    return folder / name


@pytest.mark.parametrize(
    "x",
    [
        X,
        X.transpose(0, 2, 3, 1),
        np.asfortranarray(X),
        X.astype(">i4"),
        X / 255,
        X / 127.5 - 1,
        X * np.uint16(257),
        X.astype(np.float16),
        (X / 255).astype(np.float16),
        NORMALISED,
    ],
)
def test_layouts_and_ranges_give_back_the_same_bytes(tmp_path, x):
    dataset = read(npz(tmp_path, x=x, y=Y))
    assert dataset.kind == "images" and dataset.x.dtype == np.uint8 and np.array_equal(dataset.x, X)


def test_grey_binary_and_transparent_arrays():
    assert np.array_equal(read((X[:, 0], Y)).x, X[:, :1])
    assert np.array_equal(read((X[:, 0] > 99, Y)).x, 255 * (X[:, :1] > 99))
    rgba = np.zeros((6, 8, 8, 4), np.uint8)
    rgba[1] = 1, 2, 3, 255
    assert read((rgba, Y), image_size=2, group_column="none").x[:2, :, 1, 1].tolist() == [[255, 255, 255], [1, 2, 3]]


def test_channels_on_both_ends_need_the_option():
    x = noise(6, 3, 5, 3)
    assert "--set channels=first|last" in refusal((x, Y))
    assert np.array_equal(read((x, Y), channels="first").x, x)
    assert np.array_equal(read((x, Y), channels="last").x, x.transpose(0, 3, 1, 2))
    assert "do not have 1, 3 or 4 channels last" in refusal((X, Y), channels="last")


@pytest.mark.parametrize(
    ("y", "names"),
    [
        (np.array([10, 2] * 3), ("2", "10")),
        (np.array([[7.0], [-1.0]] * 3), ("-1", "7")),
        (np.array(["ünd", "eins"] * 3), ("eins", "ünd")),
        (np.array([b"b", b"a"] * 3), ("a", "b")),
        (np.array([[0, 0, 1], [1, 0, 0]] * 3), ("0", "2")),
    ],
)
def test_label_forms(tmp_path, y, names):
    dataset = read(npz(tmp_path, images=X, labels=y))
    assert dataset.class_names == names and dataset.y.tolist() == [1, 0] * 3


def test_npz_parts_names_and_spare_arrays(tmp_path):
    x = np.arange(12.0).reshape(6, 2) - 3.5
    parts = {"X_test": x[4:], "test_labels": Y[4:], "X_train": x[:4], "y_train": Y[:4]}
    dataset = read(npz(tmp_path, **parts, class_names=["no", "yes"], paths=np.array([None])))
    assert dataset.kind == "features" and dataset.x.dtype == np.float32 and np.array_equal(dataset.x, x)
    assert dataset.part.tolist() == [TRAIN] * 4 + [TEST] * 2 and labels(dataset) == ["no", "yes"] * 3
    assert "not used: paths" in notes(dataset)


def test_a_folder_with_an_npz_for_each_part(tmp_path):
    np.savez(tmp_path / "train.npz", X[:4], Y[:4])
    np.savez(tmp_path / "test.npz", X[4:], Y[4:])
    dataset = read(tmp_path)
    assert np.array_equal(dataset.x, X) and dataset.part.tolist() == [TRAIN] * 4 + [TEST] * 2


def with_value(x, index, value):
    x = x.astype(np.float64)
    x[index] = value
    return x


@pytest.mark.parametrize(
    ("arrays", "options", "expected"),
    [
        ({"x": with_value(X[:, 0, 0], (4, 2), np.nan), "y": Y}, {}, "row 4, column 2: nan"),
        ({"x": with_value(X[:, 0, 0], (1, 0), 1e300), "y": Y}, {}, "row 1, column 0: 1e+300"),
        ({"x": with_value(X, 3, np.inf), "y": Y}, {}, "row 3 has NaN or infinite"),
        ({"x": X.astype(np.uint16) * 16, "y": Y}, {}, "run from 0 to 4080"),
        ({"x": with_value(NORMALISED, (0, 0, 5, 5), 0.0031), "y": Y}, {}, "leave out Normalize"),
        ({"x": X, "y": Y, "x_test": X / 255, "y_test": Y}, {}, "different scales"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y + 1}, {}, "no training samples of class '2'"),
        ({"x": X, "y": Y[:5]}, {}, "6 samples, but a label array of shape (5,)"),
        ({"x": X, "y": np.ones((6, 2))}, {}, "one-hot rows, or use --set target=multi-label"),
        ({"x": X, "y": np.full((6, 2), 0.5)}, {}, "--set target=regression"),
        ({"x": X, "y": np.linspace(-1, 1, 6)}, {}, "--set target=regression"),
        ({"x": X, "y": Y + 1}, {"target": "multi-label"}, "is not 0 or 1"),
        ({"x": X, "y": with_value(Y, 2, np.nan)}, {"target": "regression"}, "row 2, column 0: nan"),
        ({"x": X, "y": Y.astype(str)}, {"target": "regression"}, "needs numbers"),
        ({"x": X, "y": Y}, {"target": "next-token"}, "plain text"),
        ({"x": X, "y": with_value(Y, 2, np.nan)}, {}, "row 2: the label is missing"),
        ({"x": X, "y": with_value(Y, 2, 0.5)}, {}, "class '0.5' has one sample"),
        ({"x": X, "y": Y.astype(object)}, {}, "pickled objects"),
        ({"x": X, "features": X, "y": Y}, {}, "keep one"),
        ({"a": X, "b": Y}, {}, "needs arrays x and y"),
        ({"x": X[:, 0, 0], "y": Y}, {"image_size": 8}, "--image-size does not apply"),
        ({"x": X[:, 0], "y": Y}, {"channels": "last"}, "--set channels=last does not apply"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, options, expected):
    message = refusal(npz(tmp_path, **arrays), **options)
    assert "data.npz" in message and expected in message


def test_python_forms_agree():
    tensors = torch.from_numpy(X / 255).requires_grad_(), torch.from_numpy(Y)
    pictures = [Image.fromarray(image.transpose(1, 2, 0)) for image in X]
    expected = read((X, Y))
    assert np.array_equal(expected.x, X) and expected.folder
    for source in (
        tensors,
        TensorDataset(*tensors),
        TensorDataset(torch.from_numpy(NORMALISED), tensors[1]),
        Subset(list(zip(pictures, Y.tolist(), strict=True)), range(6)),
        (pictures, Y),
    ):
        assert read(source).checksum == expected.checksum


def test_python_data_is_cached_by_content():
    x = X.copy()
    folder = read((x, Y)).folder
    assert read((X, Y)).folder == folder
    x[5, 2, 7, 8] += 1
    assert np.array_equal(read((x, Y)).x, x) and read((x, 1 - Y)).y.tolist() == [1, 0] * 3
    pictures = [(Image.new("L", (2, 2), index), index % 2) for index in range(4)]
    read(pictures)
    pictures[3][0].putpixel((0, 0), 50)
    assert read(pictures).x[3, 0, 0, 0] == 50


class Named(list):
    def __init__(self, *classes):
        super().__init__(zip(X, Y, strict=True))
        self.classes = list(classes)


def test_a_dict_of_parts():
    parts = {"test": (X[4:], Y[4:]), "validation": (X[:1], Y[:1]), "train": Named("cat", "dog")}
    dataset = read(parts, group_column="none")
    assert dataset.part.tolist() == [TRAIN] * 6 + [VALIDATION] + [TEST] * 2
    assert np.array_equal(dataset.x[7:], X[4:]) and dataset.class_names == ("cat", "dog")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({"train": (X, Y), "tset": (X, Y)}, "did you mean 'test'"),
        ({"test": (X, Y)}, "needs the key 'train'"),
        ({"train": Named("cat", "dog"), "test": Named("cat", "eel")}, "different `classes`"),
        (X, "ndarray cannot be read"),
        (iter([]), "map-style"),
        ([(X[0], 0, 0, 0)] * 4, "item 0 is not a pair"),
        ([(X[0], 0, 0)] * 3 + [(X[0], 1)], "sample 0 is uint8 (3, 8, 9) with a task"),
        ((X, Y, Y[:5]), "a task array of shape (5,)"),
        ((["a", None, "c", "d"], Y[:4]), "row 1: None is not a text"),
        ((["a.png", "b.png"] * 3, Y), "names of image files"),
        ({"train": (list("abcdef"), Y), "test": (Y, Y)}, "some parts hold texts"),
        ([{"a": "x", "b": "y", "label": 0}] * 4, "'a', 'b' could each be the sample"),
        ([{"text": "x", "mood": 0}] * 4, "label_column=NAME"),
        ([{"text": "x", "label": 0}] * 4 + [{"text": "y"}], "item 4 has no field 'label'"),
        ([(X[0], 0), (X[0], 1), (X[0, :, :4], 0)], "sample 2 is uint8 (3, 4, 9)"),
        (([[1, 2], [3]], [0, 1]), "not a regular array"),
    ],
)
def test_bad_python_data_is_refused(source, expected):
    assert expected in refusal(source)


TASKS, TEXTS = ["dusk"] * 4 + ["dawn"] * 4, [f"tëxt {row}\n" * (row + 1) for row in range(8)]
X8, Y8 = noise(8, 3, 5, 6), [0, 1] * 4
PICTURES = [Image.fromarray(image.transpose(1, 2, 0)) for image in X8]


def texts(dataset):
    return [text.decode() for text in dataset.x]


def test_forms_with_tasks_agree():
    expected = read((X8, Y8, TASKS))
    assert expected.task_names == ("dusk", "dawn") and expected.task.tolist() == [0] * 4 + [1] * 4
    assert np.array_equal(expected.x, X8) and expected.y.tolist() == Y8
    rows = list(zip(PICTURES, Y8, TASKS, strict=True))
    for source, options in (
        ((PICTURES, Y8, TASKS), {}),
        (rows, {}),
        ({"train": [{"id": 7, "photo": x, "label": y, "task": task} for x, y, task in rows]}, {}),
        (
            [{"pixel_values": torch.from_numpy(X8[i]), "a": Y8[i], "b": TASKS[i], "label": 5} for i in range(8)],
            {"label_column": "a", "task_column": "b"},
        ),
    ):
        assert read(source, **options).checksum == expected.checksum
    assert read((X8, Y8, TASKS[::-1])).task_names == ("dawn", "dusk")


def test_three_pairs_are_not_taken_for_three_columns():
    dataset = read({"train": (X, Y), "test": list(zip(X[:3], Y[:3], strict=True))}, group_column="none")
    assert dataset.task is None and np.array_equal(dataset.x[6:], X[:3])


def test_text_forms_agree(tmp_path):
    expected = read((TEXTS, Y8))
    assert expected.kind == "text" and texts(expected) == TEXTS
    rows = list(zip(TEXTS, Y8, strict=True))
    dicts = [{"idx": 0, "question": text, "label": label} for text, label in rows]
    for source in ((np.array(TEXTS, object), Y8), rows, dicts, npz(tmp_path, x=TEXTS, y=Y8)):
        assert read(source).checksum == expected.checksum
    assert texts(read((TEXTS[::-1], Y8))) == TEXTS[::-1]
    assert texts(read(dicts, text_column=("idx", "question"))) == [f"0\n{text}" for text in TEXTS]
    assert "did you mean 'question'" in refusal(dicts, text_column=("questoin",))
    assert "does not apply" in refusal(rows, text_column=("question",))


def test_hugging_face_data_sets():
    datasets = pytest.importorskip("datasets")
    named = datasets.ClassLabel(names=["pos", "neg"])

    def part(y, kind=named, **columns):
        return datasets.Dataset.from_dict({**columns, "label": y}).cast_column("label", kind)

    train, hidden = part(Y8, text=TEXTS), part([-1] * 8, text=TEXTS)
    dataset = read(datasets.DatasetDict(train=train, validation=train.select([1, 0]), test=hidden, unsupervised=hidden))
    assert texts(dataset) == TEXTS + TEXTS[1::-1] and labels(dataset) == ["pos", "neg"] * 4 + ["neg", "pos"]
    assert notes(dataset).count("has no labels") == 2 and "80/20" in notes(dataset)
    assert np.array_equal(read(part(Y8, img=PICTURES, caption=TEXTS)).x, X8)
    swapped = part(Y8, datasets.ClassLabel(names=["neg", "pos"]), text=TEXTS)
    assert "different label names" in refusal({"train": train, "test": swapped})
    tagged = part([[1], [], [0, 1], [0]] * 2, datasets.Sequence(named), text=TEXTS)
    dataset = read(tagged, target="multi-label")
    assert dataset.targets.tolist() == [[0, 1], [0, 0], [1, 1], [1, 0]] * 2 and dataset.target_names == ("pos", "neg")
    assert "target=multi-label" in refusal(tagged)


@pytest.mark.parametrize(
    ("target", "y"), [("regression", np.linspace(-2, 5, 8)), ("multi-label", noise(8, 3) > 127)], ids=["one", "three"]
)
def test_other_targets_are_grouped_by_task(tmp_path, target, y):
    for source in (npz(tmp_path, x=X8, y=y, task=TASKS), (TEXTS, y, TASKS), list(zip(PICTURES, y, TASKS, strict=True))):
        dataset = read(source, target=target)
        assert dataset.target == target and dataset.targets.dtype == np.float32
        assert np.array_equal(dataset.targets, y.reshape(8, -1))
        assert labels(dataset) == TASKS and np.array_equal(dataset.y, dataset.task)
    assert np.array_equal(read((X8, y[::-1]), target=target).targets, y[::-1].reshape(8, -1))
