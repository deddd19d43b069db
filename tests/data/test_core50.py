import numpy as np
import pytest
from data.builders import read, refusal, write_image
from internals import run_for

from replaybench.data.dataset import TEST


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A frame's red is its recording, and its green is its object."""
    root = tmp_path_factory.mktemp("core50")
    for s, o in np.ndindex(11, 50):
        write_image(
            root / f"core50_128x128/s{s + 1}/o{o + 1}/C_{s + 1:02}_{o + 1:02}_000.png", (s + 1, o + 1, 0), (8, 8)
        )
    return root


def test_labels_are_objects_and_three_recordings_are_the_test_part(root):
    dataset = read("core50", root)
    recording, number, _ = dataset.x[:, :, 0, 0].T
    assert (number == dataset.y + 1).all() and dataset.class_names[9] == "o10"
    assert ((dataset.part == TEST) == np.isin(recording, [3, 7, 10])).all()


def streams(root, protocol):
    """For a few seeds, each task's recordings and objects. Every seed must test each official frame once."""
    run = run_for(protocol=protocol, data=None, root=str(root))
    frames = run.dataset.x[:, :2, 0, 0]
    for seed in range(3):
        tasks = run.with_seed(seed).tasks
        assert (
            sorted(np.concatenate([task.test for task in tasks])) == np.flatnonzero(run.dataset.part == TEST).tolist()
        )
        assert np.ptp([len(task.test) for task in tasks]) <= 1
        yield [[tuple(np.unique(column).tolist()) for column in frames[task.train].T] for task in tasks]


def test_new_instances_are_one_recording_each_in_the_seeds_order(root):
    orders = {tuple(recordings for recordings, _ in tasks) for tasks in streams(root, "core50-ni")}
    assert len(orders) == 3
    assert all(sorted(order) == [(1,), (2,), (4,), (5,), (6,), (8,), (9,), (11,)] for order in orders)


def test_new_classes_start_with_each_categorys_first_object(root):
    orders = {tuple(objects for _, objects in tasks) for tasks in streams(root, "core50-nc")}
    later = {tuple(range(first, first + 25, 5)) for first in (2, 3, 4, 5, 27, 28, 29, 30)}
    assert len(orders) == 3
    assert all(order[0] == tuple(range(1, 50, 5)) and set(order[1:]) == later for order in orders)


def test_a_part_of_it_is_refused(tmp_path):
    assert "core50 is not under" in refusal("core50", tmp_path)
    write_image(tmp_path / "s1/o1/C_01_01_000.png", 0)
    assert "no frames in s1/o2" in refusal("core50", tmp_path)
