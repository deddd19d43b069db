import pickle

import numpy as np
import pytest
from data.builders import labels, notes, read, refusal, write, write_image
from PIL import Image

from replaybench.data.dataset import TEST, TRAIN

# In label order, which is not the alphabetical one.
CLASSES = {"train": "n13133613", "val": "n01855672", "test": "n07613480"}


def write_copy(root, form):
    """Five images a class, whose red is the label and whose green is their rank."""
    for label, (part, name) in enumerate(CLASSES.items()):
        files = [f"{name}{rank:08}.png" for rank in range(5)]
        if form == "pickles":
            images = np.zeros((5, 84, 84, 3), np.uint8) + np.uint8([[[[label, 4 - row, 0]]] for row in range(5)])
            content = pickle.dumps({"image_data": images, "class_dict": {name: [4, 3, 2, 1, 0]}})
            write(root / f"mini-imagenet-cache-{'validation' if part == 'val' else part}.pkl", content)
            continue
        if form == "lists":
            write(root / f"{part}.csv", "filename,label\n" + "".join(f"{file},{name}\n" for file in files))
        for rank, file in enumerate(files):
            overlapping = f"{'val' if rank == 1 else 'train'}/{name}"
            folder = {"lists": "images", "disjoint": f"{part}/{name}", "overlapping": overlapping, "flat": name}[form]
            image = Image.new("RGB", (300, 100), "white")
            image.paste((label, rank, 0), (90, 0, 210, 100))  # Cropping removes the white; squashing would not.
            write_image(root / folder / file, image)


@pytest.mark.parametrize("form", ["lists", "pickles", "disjoint", "overlapping", "flat"])
def test_every_form_gives_the_same_labels_split_and_pixels(tmp_path, form):
    write_copy(tmp_path / "mini-imagenet", form)
    dataset = read("miniimagenet", tmp_path)
    assert dataset.x.shape == (15, 3, 84, 84) and dataset.class_names == tuple(CLASSES.values())
    assert dataset.x[:, :, 0, 0].tolist() == [[label, rank, 0] for label in range(3) for rank in range(5)]
    assert dataset.y.tolist() == [0] * 5 + [1] * 5 + [2] * 5
    assert dataset.part.tolist() == ([TRAIN] * 4 + [TEST]) * 3
    assert "not the usual 100" in notes(dataset)


def test_incomplete_copies_and_other_cuts_of_imagenet_are_refused(tmp_path):
    write_copy(tmp_path / "a", "pickles")
    (tmp_path / "a/mini-imagenet-cache-test.pkl").unlink()
    assert "no such file for test" in refusal("miniimagenet", tmp_path / "a")
    write_copy(tmp_path / "b", "lists")
    (tmp_path / "b/images/n0185567200000002.png").unlink()
    assert "n0185567200000002.png" in refusal("miniimagenet", tmp_path / "b")
    write_copy(tmp_path / "c/imagenette", "overlapping")
    assert "miniimagenet is not under" in refusal("miniimagenet", tmp_path / "c")


def test_the_real_sample(real_data):
    dataset = read("miniimagenet", real_data)
    assert dataset.x.shape == (2000, 3, 84, 84)
    landmarks = [dataset.class_names[label] for label in (0, 63, 64, 80, 99)]
    assert landmarks == ["n01532829", "n13133613", "n01855672", "n01930112", "n07613480"]
    assert np.bincount(dataset.y[dataset.part == TEST]).tolist() == [4] * 100
    first = Image.open(real_data / "miniimagenet-sample/images/n0185567200000003.jpg")
    assert np.array_equal(dataset.x[labels(dataset).index("n01855672")].transpose(1, 2, 0), first)
