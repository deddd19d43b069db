import numpy as np
from data.builders import labels, notes, read, refusal, write

from replaybench.data.dataset import TEST, TRAIN


def write_copy(folder, classes=77):
    rows = "".join(f'"Where, then,\nis card {n}?",card_arrival{n or ""}\n' for n in range(classes))
    for name in ("train.csv", "test.csv"):
        write(folder / name, "text,category\n" + rows)


def test_the_real_files(real_data):
    dataset = read("banking77", real_data)
    assert (dataset.name, dataset.kind, len(dataset.class_names)) == ("banking77", "text", 77)
    assert np.bincount(dataset.part)[[TRAIN, TEST]].tolist() == [10_003, 3_080] and "this copy" not in notes(dataset)
    assert (dataset.x[0], labels(dataset)[0]) == (b"I am still waiting on my card?", "card_arrival")


def test_a_copy_is_told_from_other_tables(tmp_path):
    for name in ("train.csv", "test.csv"):
        write(tmp_path / name, "text,label\nhello,a\nbye,b\n")
    assert "put train.csv, test.csv from https://" in refusal("banking77", tmp_path)
    write_copy(tmp_path / "intents")
    dataset = read("banking77", tmp_path)
    assert dataset.x[0] == b"Where, then,\nis card 0?" and "this copy has 77 training" in notes(dataset)
    write_copy(tmp_path / "intents", classes=5)
    assert "it has 5 classes, not 77" in refusal("banking77", tmp_path)
