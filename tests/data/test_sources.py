import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from data.builders import noise, notes, read, refusal, write, write_image

from replaybench.data import cache
from replaybench.data.dataset import TEST, TRAIN


def test_mnist_5k_has_400_and_100_real_digits_of_each_class():
    digits = read("mnist-5k")
    assert (digits.name, digits.kind, digits.x.shape) == ("mnist-5k", "images", (5000, 1, 28, 28))
    assert np.bincount(digits.y[digits.part == TRAIN]).tolist() == [400] * 10
    assert np.bincount(digits.y[digits.part == TEST]).tolist() == [100] * 10
    assert digits.x.sum(dtype=np.int64) == 131_267_102
    assert np.argmin([digits.x[digits.y == digit].mean() for digit in range(10)]) == 1  # Ones take the least ink.
    assert cache.open_entry(digits.folder).checksum == digits.checksum


def test_listing_and_reading_load_no_torch():
    script = (
        "import sys; from replaybench.data import sources; assert 'PIL' not in sys.modules;"
        "sources.load('mnist-5k'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("cifar-10", {}, "did you mean 'cifar10'"),
        ("nowhere/data.csv", {}, "data.csv: no such file"),
        ("mnist-5k", {"label_column": "digit"}, "--set label_column=digit does not apply to mnist-5k"),
        ("cifar10", {"per_configuration": 5}, "--set per_configuration=5 does not apply"),
        ("raven-generated", {"decimal": "comma"}, "--set decimal=comma does not apply"),
        ("mnist-5k", {"image_size": 0}, "--image-size must be"),
        (7, {}, "int cannot be read"),
    ],
)
def test_bad_sources_and_options_are_refused(source, options, expected):
    assert expected in refusal(source, **options)


def test_a_needless_root_is_noted_but_not_cached(tmp_path):
    assert "--root is not used" in notes(read("mnist-5k", tmp_path))
    assert not read("mnist-5k").notes


def test_the_checksum_follows_content_and_the_cache_follows_the_source(tmp_path):
    for index in range(4):
        write_image(tmp_path / "one" / "ab"[index % 2] / f"{index}.png", index)
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    first = read(tmp_path / "one")
    assert read(str(tmp_path / "two")).checksum == first.checksum

    written = (first.folder / "x.bin").stat().st_mtime_ns
    assert (read(tmp_path / "one").folder / "x.bin").stat().st_mtime_ns == written
    write_image(tmp_path / "one/a/0.png", 99)
    changed = read(tmp_path / "one")
    assert changed.x[0, 0, 0, 0] == 99 and changed.checksum != first.checksum
    (tmp_path / "one/a/0.png").rename(tmp_path / "one/a/3.png")
    assert read(tmp_path / "one").x[:, 0, 0, 0].tolist() == [2, 99, 1, 3]


def test_a_damaged_cache_entry_is_rebuilt():
    data = noise(4, 5, 5), [0, 1, 0, 1]
    os.truncate(read(data).folder / "x.bin", 10)
    assert (read(data).x[:, 0] == data[0]).all()


def test_paths_of_other_kinds_get_advice(tmp_path):
    assert "holds no data" in refusal(tmp_path)
    assert "this kind of file cannot be read" in refusal(write(tmp_path / "data.sav", b"$FL2"))
    write(tmp_path / "data_batch_1.bin", b"0")
    assert f"looks like cifar10; give that name to --data, with --root {tmp_path}" in refusal(tmp_path)
