import numpy as np
import pytest
from internals import plain_dataset

from replaybench.data import factors
from replaybench.data.dataset import TEST, TRAIN
from replaybench.data.scenarios import make_tasks
from replaybench.errors import ReplayBenchError
from replaybench.spec import Spec

SEVEN = plain_dataset(np.repeat(np.arange(7), 20))
DOMAINS = plain_dataset(np.arange(120) % 2, task=np.arange(120) // 40, level=np.arange(120) % 3)


def tasks_of(dataset, **settings):
    return make_tasks(dataset, Spec(**settings))


def rows(tasks, part):
    return sorted(np.hstack([getattr(task, part) for task in tasks]))


def test_an_uneven_split_drops_no_class():
    assert [task.classes.tolist() for task in tasks_of(SEVEN, tasks=3)] == [[0, 1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(("dataset", "scenario"), [(SEVEN, "class"), (SEVEN, "instance"), (DOMAINS, "domain")])
def test_every_sample_is_in_exactly_one_task_and_part(dataset, scenario):
    tasks = tasks_of(dataset, scenario=scenario, tasks=3, validation=0.25)
    assert rows(tasks, "test") == np.flatnonzero(dataset.part == TEST).tolist()
    assert sorted(rows(tasks, "train") + rows(tasks, "validation")) == np.flatnonzero(dataset.part == TRAIN).tolist()
    assert len(rows(tasks, "validation")) == (dataset.part == TRAIN).sum() // 4


def test_instance_tasks_hold_every_class_evenly():
    for task in tasks_of(SEVEN, scenario="instance", tasks=4):
        assert np.bincount(SEVEN.y[task.train]).tolist() == [4] * 7


def test_the_seed_changes_the_stream_but_not_what_is_held_out():
    first, second = (tasks_of(SEVEN, seed=seed, validation=0.2, evaluate_on="validation") for seed in (0, 1))
    assert first[0].train.tolist() != second[0].train.tolist()
    assert rows(first, "test") == rows(second, "test") == rows(first, "validation")


def test_class_orders():
    def order(**settings):
        return [int(task.classes[0]) for task in tasks_of(SEVEN, tasks=7, **settings)]

    assert order(seed=3) == list(range(7))
    assert order(class_order="seeded") == order(class_order="seeded") != order(class_order="seeded", seed=1)
    assert order(class_order="c6,c0,c1,c2,c3,c5,c4") == [6, 0, 1, 2, 3, 5, 4]


def test_orders_present_the_same_samples_by_level():
    easy, hard = (
        tasks_of(DOMAINS, scenario="domain", tasks=3, samples_per_task=20, order=order)[1].train
        for order in ("easy-first", "hard-first")
    )
    assert sorted(easy) == sorted(hard)
    assert DOMAINS.level[easy].tolist() == sorted(DOMAINS.level[easy]) == DOMAINS.level[hard].tolist()[::-1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tasks": 8}, "7 classes"),
        ({"samples_per_task": 33}, "has only 32"),
        ({"order": "easy-first"}, "difficulty levels"),
        ({"scenario": "domain"}, "no domains"),
        ({"class_order": "c0,c1"}, "exactly once"),
        ({"evaluate_on": "validation"}, "no validation samples"),
    ],
)
def test_impossible_streams_are_refused(settings, cause):
    with pytest.raises(ReplayBenchError, match=cause):
        tasks_of(SEVEN, **settings)


def test_factors_at_their_three_levels():
    white, black, rng = np.full((3, 40, 40), 200, np.uint8), np.zeros((3, 40, 40), np.uint8), np.random.default_rng(0)
    assert [factors.illumination(white, level, black, rng).max() for level in range(3)] == [200, 120, 60]
    covered = [(factors.occlusion(white, level, black, rng) == 128).mean() for level in range(3)]
    assert covered == pytest.approx([0, 0.25, 0.5], abs=0.011)
    assert [factors.object_size(white, level, black, rng).any((0, 1)).sum() for level in range(3)] == [40, 28, 18]
    cluttered = [np.mean([factors.clutter(black, level, white, rng).mean() for _ in range(9)]) for level in range(3)]
    assert 0 == cluttered[0] < cluttered[1] < cluttered[2]


def test_factors_spread_every_class_over_twelve_cells():
    source = plain_dataset(np.repeat(np.arange(2), 60))
    altered = factors.with_factors(source)
    train = altered.part == TRAIN
    assert set(np.bincount(((altered.task * 3 + altered.level) * 2 + altered.y)[train])) == {4}
    unchanged = (altered.take(slice(None)) == source.x).all((1, 2, 3))
    assert np.array_equal(unchanged, altered.level == 0)
    assert "simulated" in altered.name
    assert altered.checksum != source.checksum
