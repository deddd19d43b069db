import os
import tracemalloc

import numpy as np
import pytest

import replaybench
from replaybench.data.dataset import TEST, TRAIN, VALIDATION, ReadOptions
from replaybench.errors import ReplayBenchError
from replaybench.raven.data import pgm, read_pgm

COLUMNS = "shape line color number position size type progression XOR OR AND consistent_union".split()  # noqa: SIM905
FIRST = "PGM_attr.rels_train_0.npz"
PANELS = np.repeat(np.arange(16, dtype=np.uint8) * 10, 160 * 160).reshape(16, 160, 160)
PANELS[:, :20] = 255


def encoded(*rules):
    rows = np.zeros((4, 12), np.uint8)
    rows[: len(rules)] = [[column in rule.split() for column in COLUMNS] for rule in rules]
    return rows


def write(path, *rules, **changes):
    arrays = {"image": PANELS.reshape(160, 160, 16), "target": 5, "relation_structure_encoded": encoded(*rules)}
    np.savez(path, **{name: value for name, value in (arrays | changes).items() if value is not None})


@pytest.fixture
def regime(tmp_path):
    folder = tmp_path / "pgm" / "attr.rels"
    folder.mkdir(parents=True)
    for split, count in (("train", 14), ("val", 7), ("test", 7)):
        for number in range(count):
            write(folder / f"PGM_attr.rels_{split}_{number}.npz", f"{pgm.TASKS[number % 7]} OR", target=number % 8)
    return folder


def read(root, **options):
    return read_pgm(ReadOptions(root=str(root), **options))


def test_panels_are_reshaped_and_files_come_in_numeric_order(regime, tmp_path):
    (regime / f"._{FIRST}").write_bytes(b"clutter")
    dataset = read(tmp_path)
    assert dataset.x.shape == (28, 16, 40, 40)
    assert np.array_equal(dataset.x[0], PANELS[:, ::4, ::4])
    assert dataset.y[:14].tolist() == [number % 8 for number in range(14)]
    assert dataset.part.tolist() == [TRAIN] * 14 + [VALIDATION] * 7 + [TEST] * 7
    assert dataset.task.tolist() == list(range(7)) * 4


@pytest.mark.parametrize(
    ("rules", "task"),
    [
        (["shape position OR", "line type OR"], "line type"),
        (["line color XOR", "shape type AND"], "line color"),  # Their union, meta_target, would also allow line type.
        (["shape size progression", "shape color OR", "shape number consistent_union"], "shape size"),
    ],
)
def test_a_problem_belongs_to_the_last_task_among_its_rules(regime, rules, task):
    write(regime / FIRST, *rules)
    dataset = read(regime)
    assert dataset.task_names[dataset.task[0]] == task


def test_the_readmes_key_and_wider_integers_give_the_same_data(regime):
    before, image = read(regime).checksum, PANELS.reshape(160, 160, 16).astype(np.int64)
    rules = encoded("shape color OR")
    np.savez(regime / FIRST, image=image, target=0, meta_matrix=rules.astype(float))
    assert read(regime).checksum == before


def test_a_limit_counts_in_each_task_and_part_and_spares_later_files(regime):
    write(regime / "PGM_attr.rels_train_1.npz", "shape color OR")
    (regime / "PGM_attr.rels_train_13.npz").write_bytes(b"")
    dataset = read(regime, per_configuration=1)
    assert dataset.task[dataset.part == TRAIN].tolist() == [0, 2, 3, 4, 5, 6, 1]
    assert len(dataset.y) == 21


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"image": PANELS[:9]}, r"\(9, 160, 160\)"),
        ({"image": np.full((160, 160, 16), 256)}, "outside 0 to 255"),
        ({"target": 8}, "target is 8"),
        ({"relation_structure_encoded": None}, "'relation_structure_encoded' or 'meta_matrix'"),
        ({"relation_structure_encoded": encoded("line size OR")}, "none of its rules"),
    ],
)
def test_a_bad_file_is_named(regime, changes, cause):
    write(regime / FIRST, "shape color OR", **changes)
    with pytest.raises(ReplayBenchError, match=f"{FIRST}: .*{cause}"):
        read(regime)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("attr.rels/PGM_neutral_train_0.npz", "mixes the regimes attr.rels, neutral"),
        ("attr.rels/PGM_attr.rels_train_0 (1).npz", "expected a name like"),
        ("neutral/PGM_neutral_train_0.npz", "several PGM folders"),
    ],
)
def test_a_stray_file_is_refused(regime, name, cause):
    (regime.parent / name).parent.mkdir(exist_ok=True)
    (regime.parent / name).touch()
    with pytest.raises(ReplayBenchError, match=cause):
        read(regime.parent)


def test_a_root_without_problems_is_refused(tmp_path):
    with pytest.raises(ReplayBenchError, match="no files such as"):
        read(tmp_path)


def test_finding_and_checking_files_holds_no_object_for_each(regime):
    def peak():
        tracemalloc.start()
        try:
            read(regime.parent, per_configuration=1, image_size=8)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak()
    for number in range(14, 3014):
        os.link(regime / FIRST, regime / f"PGM_attr.rels_train_{number}.npz")
    assert peak() - few < 3000 * 30  # A name alone takes 80 bytes.


def test_a_run_follows_the_tasks_and_has_no_raven_order(regime):
    settings = {"data": "pgm", "root": str(regime), "image_size": 16, "base_epochs": 1, "replay_batch": 2, "seed": 1}
    result = replaybench.run(**settings)
    assert [(task["name"], task["train"], task["test"]) for task in result["tasks"]] == [(t, 2, 1) for t in pgm.TASKS]
    assert result["spec"]["task_order"] is None
