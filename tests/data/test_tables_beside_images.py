"""A table that gives labels or parts is never passed over for the names of folders, or for a new split."""

import json

import pytest
from data.builders import labels, notes, read, refusal, write, write_image

from replaybench.data.dataset import TEST, TRAIN

ANIMALS = [("cat", "dog", "fox")[row % 3] for row in range(12)]


def write_images(root, folders):
    """An image's grey value is its row. Gives the paths from the root."""
    paths = [f"{folder}/img{row:02}.png" for row, folder in enumerate(folders)]
    for row, path in enumerate(paths):
        write_image(root / path, row)
    return paths


def write_table(path, /, **columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if path.suffix == ".csv":
        return write(path, "\n".join(",".join(map(str, row)) for row in [columns, *map(dict.values, rows)]))
    return write(path, json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))


def by_row(dataset, values):
    return [value for _, value in sorted(zip(dataset.x[:, 0, 0, 0], values, strict=True))]


def uploads(root):
    return write_images(root, [f"upload{row % 2}" for row in range(12)])


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv", "metadata.json"])
def test_the_labels_in_metadata_win(tmp_path, name):
    write_table(tmp_path / name, file_name=uploads(tmp_path), label=ANIMALS)
    dataset = read(tmp_path)
    assert by_row(dataset, labels(dataset)) == ANIMALS and f"the labels are from {name}" in notes(dataset)
    assert read(tmp_path, label_column="folders").class_names == ("upload0", "upload1")


def test_each_part_has_its_own_metadata(tmp_path):
    for part in ("train", "test"):
        write_table(tmp_path / part / "metadata.jsonl", file_name=uploads(tmp_path / part), label=ANIMALS)
    dataset = read(tmp_path, group_column="none")
    assert labels(dataset) == 2 * ANIMALS and dataset.part.tolist() == [TRAIN] * 12 + [TEST] * 12


def test_metadata_corrects_folders_with_the_same_names(tmp_path):
    corrected = [*ANIMALS[1:], ANIMALS[0]]
    write_table(tmp_path / "metadata.csv", file_name=write_images(tmp_path, ANIMALS), label=corrected)
    dataset = read(tmp_path)
    assert by_row(dataset, labels(dataset)) == corrected


@pytest.mark.parametrize(
    ("name", "column", "count"),
    [("labels.csv", "label", 12), ("results.csv", "label", 12), ("metadata.csv", "breed", 12),
     ("metadata.csv", "label", 9)],
)  # fmt: skip
def test_other_clashes_are_refused_with_both_ways_out(tmp_path, name, column, count):
    write_table(tmp_path / name, **{"path": uploads(tmp_path)[:count], column: ANIMALS[:count]})
    message = refusal(tmp_path)
    assert name in message and f"label_column='{column}'" in message and "label_column=folders" in message
    dataset = read(tmp_path, label_column=column)
    assert by_row(dataset, labels(dataset)) == ANIMALS[:count]
    assert ("3 images are in no table" in notes(dataset)) == (count == 9)


@pytest.mark.parametrize("name", ["labels.json", "test.txt"])
def test_labels_or_parts_that_are_no_table_are_refused(tmp_path, name):
    paths = uploads(tmp_path)
    write(tmp_path / name, json.dumps(dict(zip(paths, ANIMALS, strict=True))) if "json" in name else "\n".join(paths))
    assert name in refusal(tmp_path) and "label_column=folders" in refusal(tmp_path)


def test_files_that_say_nothing_new_leave_the_folders_in_charge(tmp_path):
    paths = write_images(tmp_path, ANIMALS)
    plain = read(tmp_path).checksum
    for name, columns in {
        "labels.csv": {"path": paths, "label": [row % 3 for row in range(12)]},
        "metadata.jsonl": {"file_name": paths, "text": [f"photo number {row}" for row in range(12)]},
        "credits.csv": {"file": paths, "by": ["me"] * 12, "licence": ["CC0"] * 12},
        "labels.json": {"id": [0, 1, 2], "name": ANIMALS[:3]},
    }.items():
        table = write_table(tmp_path / name, **columns)
        assert read(tmp_path).checksum == plain
        table.unlink()


def test_tables_that_agree_with_the_folders_give_their_parts_and_groups(tmp_path):
    paths = write_images(tmp_path, ANIMALS)
    tables = [
        write_table(tmp_path / "train.csv", path=paths[:6], label=ANIMALS[:6]),
        write_table(tmp_path / "test.csv", path=paths[6:], label=ANIMALS[6:]),
    ]
    dataset = read(tmp_path)
    assert by_row(dataset, dataset.part) == [TRAIN] * 6 + [TEST] * 6
    for table in tables:
        table.unlink()
    write_table(tmp_path / "metadata.csv", path=paths, label=ANIMALS, patient_id=[f"p{row % 6}" for row in range(12)])
    dataset = read(tmp_path)
    parts = by_row(dataset, dataset.part)
    assert parts[:6] == parts[6:] and TEST in parts


@pytest.mark.parametrize("inner", ["", "/upload{}"])
def test_one_table_for_images_in_train_and_test_keeps_those_parts(tmp_path, inner):
    paths = write_images(tmp_path, [("train" if row < 6 else "test") + inner.format(row % 2) for row in range(12)])
    table = write_table(tmp_path / "metadata.csv", file_name=paths, label=ANIMALS)
    for source in (tmp_path, table):
        dataset = read(source)
        assert labels(dataset) == ANIMALS and dataset.part.tolist() == [TRAIN] * 6 + [TEST] * 6


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
@pytest.mark.parametrize("other", ["labels.csv", "labels.json"])
def test_a_list_of_the_labels_does_not_displace_the_parts(tmp_path, suffix, other):
    write_table(tmp_path / f"train.{suffix}", size=[row + 0.5 for row in range(6)], label=ANIMALS[:6])
    write_table(tmp_path / f"test.{suffix}", size=[row + 0.5 for row in range(6, 12)], label=ANIMALS[6:])
    write_table(tmp_path / other, number=[0, 1, 2], label=ANIMALS[:3])
    dataset = read(tmp_path)
    assert dataset.x[dataset.part == TEST, 0].tolist() == [row + 0.5 for row in range(6, 12)]
    assert other in notes(dataset)


def test_a_test_part_in_another_format_is_not_dropped(tmp_path):
    for name in ("train.csv", "test.jsonl"):
        write_table(tmp_path / name, size=[row + 0.5 for row in range(12)], label=ANIMALS)
    assert "test.jsonl: names a part, but cannot be read together with train.csv" in refusal(tmp_path)
