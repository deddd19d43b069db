import pytest
from data.builders import labels, notes, read, refusal, write, write_image

from replaybench.data.dataset import TEST, TRAIN

IDS = ("n07", "n01", "n04")  # The real list is not sorted either.


@pytest.fixture
def copy(tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    write(root / "wnids.txt", "\ufeff" + "\r\n".join(IDS) + "\r\n\r\n")
    for label, name in enumerate(IDS):
        write(root / "train" / name / f"{name}_boxes.txt", f"{name}_0.JPEG\t0\t0\t7\t7\n")
        write_image(root / "train" / name / "images" / f"{name}_0.JPEG", (100 * label, 9, 200), (8, 8))
        write_image(root / "train" / name / "images" / f"{name}_1.JPEG", 100 * label, (8, 8))  # Some are grey.
        write_image(root / "val" / "images" / f"val_{2 - label}.JPEG", 100 * label, (8, 8))
    write_image(root / "test" / "images" / "test_0.JPEG", 50, (8, 8))
    write(root / "val" / "val_annotations.txt", "".join(f"val_{n}.JPEG\t{IDS[2 - n]}\t0\t0\t7\t7\n" for n in range(3)))
    return root


def test_it_reads_as_it_unzips_and_tests_on_val(copy):
    dataset = read("tiny-imagenet", copy.parent)
    assert (dataset.class_names, dataset.x.shape) == (IDS, (9, 3, 8, 8))
    assert dataset.part.tolist() == [TRAIN] * 6 + [TEST] * 3
    assert labels(dataset)[6:] == ["n04", "n01", "n07"]
    assert dataset.x[:, 0, 0, 0].tolist() == pytest.approx(100 * dataset.y, abs=3)
    assert "not 100,000 and 10,000" in notes(dataset)
    (copy / "val" / "n04").mkdir()
    (copy / "val" / "images" / "val_0.JPEG").rename(copy / "val" / "n04" / "val_0.JPEG")
    assert read("tiny-imagenet", copy).checksum == dataset.checksum


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("wnids.txt", None, "tiny-imagenet is not under"),
        ("wnids.txt", "n07\nn07\n", "must list each class once"),
        ("wnids.txt", "n07\nn01\nn04\nn09\n", "n09"),
        ("val/val_annotations.txt", None, "has no val/val_annotations.txt"),
        ("val/val_annotations.txt", "val_0.JPEG\tn04\n", "has no line for val_1.JPEG"),
        ("val/val_annotations.txt", "val_0.JPEG\tn99\n", "gives val_0.JPEG no class"),
        ("val/images/val_1.JPEG", None, "lists val_1.JPEG twice, or it is not under"),
    ],
)
def test_a_damaged_copy_is_refused(copy, file, content, message):
    (copy / file).unlink() if content is None else write(copy / file, content)
    assert message in refusal("tiny-imagenet", copy)
