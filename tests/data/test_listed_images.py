import numpy as np
import pytest
from data.builders import labels, notes, read, refusal, write, write_image

from replaybench.data.dataset import TEST

NAMES = [f"{number:04}" for number in (3, 14, 15, 92, 65, 35)]


def write_images(folder, first_value=0, names=NAMES):
    for value, name in enumerate(names, first_value):
        write_image(folder / f"{name}.png", value)


def table(extension="", header="id,breed"):
    return "\n".join([header, *(f"{name}{extension},{'ab'[row % 2]}" for row, name in enumerate(NAMES))])


@pytest.mark.parametrize(
    ("name", "train", "test", "extension"),
    [
        ("labels.csv", "train", "test", ".png"),
        ("labels.csv", "train", "test", ""),
        ("train.csv", "train_images", "test_images", ".png"),
        ("trainLabels.csv", "train/train", "test/test", ""),
        ("train.csv", "images/train", "images/test", ".png"),
        ("train.csv", "jpeg/train", "jpeg/test", ""),
        ("labels.csv", "photos", "test", ""),
    ],
)
def test_competition_layouts(tmp_path, name, train, test, extension):
    write(tmp_path / name, table(extension))
    write(tmp_path / "sample_submission.csv", table(extension))
    write_images(tmp_path / train)
    write_images(tmp_path / test, 100)
    for source in (tmp_path, tmp_path / name):
        dataset = read(source)
        assert dataset.x[:, 0, 0, 0].tolist() == list(range(6)) and labels(dataset) == list("ababab")


def test_each_part_takes_its_own_images_of_the_same_names(tmp_path):
    for part, value in (("train", 0), ("test", 100)):
        write(tmp_path / f"{part}.csv", table())
        write_images(tmp_path / f"{part}_images", value)
    dataset = read(tmp_path)
    assert np.array_equal(dataset.x[:, 0, 0, 0] >= 100, dataset.part == TEST) and len(dataset.y) == 12
    assert read(tmp_path / "test.csv").x.min() == 100
    rows = [f"{row},{part}" for part in ("train", "test") for row in table().splitlines()[1:]]
    assert read(write(tmp_path / "all.csv", "\n".join(["id,breed,split", *rows]))).checksum == dataset.checksum
    (tmp_path / f"test_images/{NAMES[2]}.png").unlink()
    assert f"no image '{NAMES[2]}'" in refusal(tmp_path)


def test_a_test_table_without_labels(tmp_path):
    write(tmp_path / "train.csv", table(".png", "image,label"))
    write(tmp_path / "test.csv", "\n".join(["image", *(f"{name}.png" for name in NAMES)]))
    write_images(tmp_path / "train_images")
    write_images(tmp_path / "test_images", 100)
    dataset = read(tmp_path)
    assert dataset.x[:, 0, 0, 0].tolist() == list(range(6)) and "test.csv has no labels" in notes(dataset)


def test_images_in_several_folders_must_have_names_of_their_own(tmp_path):
    write(tmp_path / "labels.csv", table())
    write_images(tmp_path / "images_part_1", 0, NAMES[:2])
    write_images(tmp_path / "images_part_2", 2, NAMES[2:])
    assert read(tmp_path).x[:, 0, 0, 0].tolist() == list(range(6))
    write_images(tmp_path / "masks", 9)
    assert "give its whole path" in refusal(tmp_path / "labels.csv", image_size=4)


def test_features_beside_as_many_images_need_a_choice(tmp_path):
    rows = (f"{name},{row}.5,{'ab'[row % 2]}" for row, name in enumerate(NAMES))
    write(tmp_path / "train.csv", "\n".join(["id,margin,label", *rows]))
    write_images(tmp_path / "images")
    assert "give the table's file" in refusal(tmp_path) and "--image-size N" in refusal(tmp_path)
    assert (read(tmp_path / "train.csv").kind, read(tmp_path, image_size=4).kind) == ("features", "images")
    for name in NAMES[1:]:
        (tmp_path / f"images/{name}.png").unlink()
    assert "1 images are not used" in notes(read(tmp_path))


@pytest.mark.parametrize("names", [("adult.data", "adult.test"), ("train.txt", "test.txt")])
def test_a_folder_of_plain_text_tables(tmp_path, names):
    for name, rows in zip(names, ("1.5,a\n2.5,b\n3.5,a\n", "4.5,b\n5.5,a\n"), strict=True):
        write(tmp_path / name, "size,label\n" + rows)
    write(tmp_path / "README.txt", "Sizes")
    assert read(tmp_path).x[read(tmp_path).part == TEST, 0].tolist() == [4.5, 5.5]
