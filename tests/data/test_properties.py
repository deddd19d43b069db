import csv
import io
import pickle

import numpy as np
import pytest
from data.builders import idx_bytes, labels, noise, read, write
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from replaybench.data.dataset import TEST
from replaybench.data.formats.array_files import read_idx
from replaybench.data.formats.pickles import read_pickled_dict
from replaybench.errors import ReplayBenchError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@given(
    x=arrays(np.float32, (4, 3), elements=st.floats(allow_nan=False, allow_infinity=False, width=32)),
    names=st.lists(st.text('abé猫,;"|', min_size=1, max_size=4), min_size=2, max_size=2, unique=True),
    delimiter=st.sampled_from(",;\t"),
    mark=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    title=st.sampled_from(["", "Results, 2nd run; final\r\n\r\n"]),
)
def test_a_table_is_read_exactly_or_called_ambiguous(folder, x, names, delimiter, mark, encoding, title):
    text = io.StringIO()
    rows = [
        [repr(value).replace(".", mark) for value in row] + [name]
        for row, name in zip(x.tolist(), names * 2, strict=True)
    ]
    csv.writer(text, delimiter=delimiter).writerows([["a", "b", "c", "label"], *rows])
    path = write(folder / f"{hash((title, text.getvalue(), encoding))}.csv", (title + text.getvalue()).encode(encoding))
    try:
        dataset = read(path)
    except ReplayBenchError as error:
        assert "may have decimals or thousands" in str(error)
        dataset = read(path, decimal="point" if mark == "." else "comma")
    assert np.array_equal(dataset.x, x) and labels(dataset) == names * 2


def is_tested(y):
    return read((np.arange(len(y)) + 0.5, y)).part == TEST


@given(st.lists(st.integers(2, 40), min_size=2, max_size=6), st.integers(0, 99))
def test_the_split_tests_a_fifth_of_every_class(counts, seed):
    y = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(counts)), counts))
    tested = np.bincount(y[is_tested(y)], minlength=len(counts))
    assert (tested >= 1).all() and (tested < counts).all() and (np.abs(tested - np.divide(counts, 5)) < 0.61).all()


def test_the_split_is_fixed():
    assert np.flatnonzero(is_tested(np.arange(20) % 2)).tolist() == [2, 6, 7, 15]


@given(st.lists(st.integers(-(2**62), 2**62), min_size=2, max_size=5, unique=True))
def test_integer_labels_are_numbered_in_numeric_order(values):
    dataset = read((np.zeros((2 * len(values), 2)), values * 2))
    assert dataset.class_names == tuple(map(str, sorted(values))) and labels(dataset) == list(map(str, values * 2))


def damaged(content):
    edits = st.lists(st.tuples(st.integers(0, len(content) - 1), st.binary(max_size=2)), min_size=1, max_size=3)

    def apply(edits):
        result = bytearray(content)
        for position, replacement in edits:
            result[position : position + 1] = replacement
        return bytes(result)

    return edits.map(apply)


def npz_bytes():
    np.savez(content := io.BytesIO(), x=noise(4, 2), y=[0, 1, 0, 1])
    return content.getvalue()


READERS = {
    "data.idx": (idx_bytes(noise(2, 2, 2)), lambda path: read_idx(path, 3)),
    "data.pkl": (pickle.dumps({"x": noise(2, 2)}), lambda path: read_pickled_dict(io.BytesIO(path.read_bytes()), path)),
    "data.npz": (npz_bytes(), read),
    "data.csv": (b'a;label;task\n1,5;"p";0\n2;q;0\n3;p;0\n4;q;0\n', read),
}


@pytest.mark.parametrize("name", READERS)
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_in_one_line_that_names_it(folder, name, data):
    content, reader = READERS[name]
    content = data.draw(damaged(content))
    try:
        reader(write(folder / str(hash(content)) / name, content))
    except ReplayBenchError as error:
        assert name in str(error) and "\n" not in str(error)
