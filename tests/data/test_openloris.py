import shutil

import pytest
from data.builders import read, refusal, write_image

from replaybench.data.dataset import TEST, TRAIN, VALIDATION

FACTORS = ("illumination", "occlusion", "pixel", "clutter")
OBJECTS = ("cup_10", "paper_cutter_01", "nail_clippers_02", "bracelet_01")  # In the official order.
PARTS = {"train": TRAIN, "validation": VALIDATION, "test": TEST}


def write_tree(root, pattern, parts, segments=(3, 4, 7)):
    for part in parts:
        for task, factor in enumerate(FACTORS):
            for segment in segments:
                folder = root / pattern.format(part=part, factor=factor, segment=segment)
                (folder / "toy_01").mkdir(parents=True)  # Real copies have empty object folders.
                for label, name in enumerate(OBJECTS):
                    write_image(folder / name / "frame0.png", (label, 10 * task + PARTS[part], segment), (8, 6))


@pytest.mark.parametrize(
    ("pattern", "parts"),
    [("{part}/{factor}/segment{segment}", list(PARTS)), ("{factor}/{part}/task{segment}", ["train", "test"])],
)
def test_both_trees(tmp_path, pattern, parts):
    write_tree(tmp_path / "copy", pattern, parts)
    dataset = read("openloris", tmp_path)
    assert dataset.x.shape == (48 * len(parts), 3, 50, 50)
    assert (dataset.class_names, dataset.task_names) == (OBJECTS, FACTORS)
    red, green, blue = dataset.x[:, :, 0, 0].T
    assert (red == dataset.y).all() and (green == 10 * dataset.task + dataset.part).all()
    assert dataset.level.tolist() == [{3: 0, 4: 1, 7: 2}[segment] for segment in blue]


def test_a_missing_factor_is_named(tmp_path):
    assert "openloris is not under" in refusal("openloris", tmp_path)
    write_tree(tmp_path, "{part}/{factor}/segment{segment}", ["train", "test"], segments=[1])
    shutil.rmtree(tmp_path / "test/pixel")
    assert "no test folder for pixel" in refusal("openloris", tmp_path)
