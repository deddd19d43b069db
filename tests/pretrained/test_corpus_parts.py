"""A corpus folder's own parts are kept, and no task trains on what another holds out."""

import json

import pytest
from data.builders import write

from replaybench.data.dataset import TEST, TRAIN, VALIDATION
from replaybench.errors import ReplayBenchError
from replaybench.pretrained.corpora import split_corpora


def write_corpus(folder, names):
    """Each file's documents start with its name."""
    for name in names:
        texts = [f"{name} says {number}" for number in range(8)]
        write(folder / name, json.dumps(texts) if name.endswith(".json") else " ".join(texts))
    return folder


def files_by_part(folder):
    (parts,), _ = split_corpora([folder], ())
    return [{text.split()[0] for text in parts[part]} for part in (TRAIN, VALIDATION, TEST)]


@pytest.mark.parametrize("pattern", ["{}.json", "data/{}.json", "wiki.{}.tokens", "{}/a.txt", "set/{}/a.txt"])
def test_parts_are_kept_wherever_they_are_named(tmp_path, pattern):
    names = [pattern.format(part) for part in ("train", "dev", "test")]
    write(tmp_path / "labels.json", '{"good": 0, "bad": 1}')
    assert files_by_part(write_corpus(tmp_path, [*names, "README.md"])) == [{name} for name in names]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.json", "test.json", "more.json"], "more.json: lies beside test.json, but names no part"),
        (["a_train.txt", "a_test.txt", "all.txt"], "all.txt: lies beside a_test.txt"),
        (["input.txt", "val.txt"], "input.txt: lies beside val.txt"),
        (["dev.json", "test.json"], "no file with train in its name"),
    ],
)
def test_a_held_out_file_is_never_pooled(tmp_path, names, message):
    with pytest.raises(ReplayBenchError, match=message):
        split_corpora([write_corpus(tmp_path, names)], ())


@pytest.mark.parametrize(
    "names",
    [
        ["train.py", "test.py", "model.py"],
        ["night_train.txt", "the_test.txt", *(f"another_novel_{number}.txt" for number in range(8))],
    ],
)
def test_a_word_in_a_documents_name_is_no_part(tmp_path, names):
    assert set.union(*files_by_part(write_corpus(tmp_path, names))) == set(names)


@pytest.mark.parametrize("step", [1, -1])
def test_no_task_trains_on_the_end_that_another_holds_out(tmp_path, step):
    book = "".join(f"line {number:03}\n" for number in range(200))
    shelf = json.dumps([book, *(f"{number} " * 50 for number in range(20))])
    tasks, _ = split_corpora([write(tmp_path / "book.txt", book), write(tmp_path / "shelf.json", shelf)][::step], ())
    assert all("line 199" in "".join(parts[TEST]) and "line 199" not in "".join(parts[TRAIN]) for parts in tasks)
