import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.builders import LFS_POINTER, labels, noise, notes, read, refusal, write
from PIL import Image

from replaybench.data.dataset import TEST, TRAIN

X = noise(6, 5, 5, 3)


def write_images(path, images, y):
    cells = []
    for image in images:
        Image.fromarray(image).save(encoded := io.BytesIO(), "PNG")
        cells.append({"bytes": encoded.getvalue(), "path": None})
    features = {"fine_label": {"names": ["zebra", "unused", "ant"]}, "coarse_label": {"names": ["small", "large"]}}
    table = pa.table({"img": cells, "fine_label": y, "coarse_label": [1 - label // 2 for label in y]})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path)


def test_hugging_face_shards(tmp_path):
    for index, name in enumerate(("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001")):
        write_images(tmp_path / f"data/{name}.parquet", X[2 * index : 2 * index + 2], [0, 2])
    dataset = read(tmp_path)
    assert np.array_equal(dataset.x, X.transpose(0, 3, 1, 2)) and dataset.part.tolist() == [TRAIN] * 4 + [TEST] * 2
    assert dataset.class_names == ("zebra", "ant") and dataset.y.tolist() == [0, 1] * 3
    assert "not used: 'coarse_label'" in notes(dataset)
    assert labels(read(tmp_path, label_column="coarse_label")) == ["large", "small"] * 3


def test_a_linked_file_of_features_and_vectors(tmp_path):
    columns = {"id": [5, 9, 2, 7], "size": [0.5, 1, 2, 3], "embedding": [[1, 2], [3, 4], [5, 6], [7, 8]]}
    pq.write_table(pa.table({**columns, "label": pa.array([*"abab"]).dictionary_encode()}), tmp_path / "blob")
    (tmp_path / "data.parquet").symlink_to(tmp_path / "blob")
    dataset = read(tmp_path / "data.parquet")
    assert dataset.x.tolist() == [[0.5, 1, 2], [1, 3, 4], [2, 5, 6], [3, 7, 8]] and labels(dataset) == [*"abab"]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"a": [1, np.inf, 3, 4], "label": [0, 1, 0, 1]}, "row 2, column 'a'"),
        ({"image": [b"words"] * 4, "label": [0, 1, 0, 1]}, "row 1: corrupt"),
    ],
)
def test_bad_cells_are_named(tmp_path, columns, expected):
    pq.write_table(pa.table(columns), tmp_path / "data.parquet")
    assert expected in refusal(tmp_path / "data.parquet")


def test_bad_files_are_named(tmp_path):
    assert "a.parquet: is a Git LFS pointer" in refusal(write(tmp_path / "a.parquet", LFS_POINTER))
    assert "a.parquet: corrupt" in refusal(write(tmp_path / "a.parquet", b"PAR1 and no more"))
    write_images(tmp_path / "b.parquet", X, [0, 2, -1] * 2)
    assert "the label -1 is none of its 3 named classes" in refusal(tmp_path / "b.parquet")


def test_images_without_a_label_are_left_out(tmp_path):
    write_images(tmp_path / "train.parquet", X, [0, 2] * 3)
    table = pq.read_table(tmp_path / "train.parquet")
    pq.write_table(table.set_column(1, "fine_label", pa.array([0, None, 2, 0, 2, 0])), tmp_path / "train.parquet")
    write_images(tmp_path / "test.parquet", X, [-1] * 6)
    dataset = read(tmp_path)
    assert np.array_equal(dataset.x, X[[0, 2, 3, 4, 5]].transpose(0, 3, 1, 2)) and dataset.y.tolist() == [0, 1, 0, 1, 0]
    assert "test.parquet has no labels" in notes(dataset) and "train.parquet: row 2" in notes(dataset)


def test_a_missing_vector_is_a_row_of_gaps(tmp_path):
    columns = {"v": [[1, 2], None, [3, 8], [9, 9]], "label": [0, 1, 0, 1], "split": ["train"] * 3 + ["test"]}
    pq.write_table(pa.table(columns), tmp_path / "data.parquet")
    assert np.nan_to_num(read(tmp_path / "data.parquet").x, nan=-1).tolist() == [[1, 2], [-1, -1], [3, 8], [9, 9]]


def test_texts_with_lists_of_named_labels(tmp_path):
    described = json.dumps({"info": {"features": {"labels": {"feature": {"names": ["joy", "fear", "anger"]}}}}})
    table = pa.table({"text": [*"abcd"], "labels": [[0, 2], [], [1], [2]]}, metadata={"huggingface": described})
    pq.write_table(table, tmp_path / "data.parquet")
    dataset = read(tmp_path / "data.parquet", target="multi-label")
    assert dataset.x.tolist() == [b"a", b"b", b"c", b"d"] and dataset.target_names == ("joy", "fear", "anger")
    assert dataset.targets.tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0], [0, 0, 1]]
