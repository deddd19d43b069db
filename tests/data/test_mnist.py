import gzip
import shutil
import struct

import numpy as np
import pytest
from data.builders import HTML, IDX_NAMES, LFS_POINTER, idx_bytes, noise, notes, read, refusal, write, write_idx

from replaybench.data.dataset import TEST, TRAIN

GZ_NAMES = [f"{name}.gz" for name in IDX_NAMES]


@pytest.mark.parametrize(
    ("folder", "names", "packed"),
    [
        ("", IDX_NAMES, False),
        ("", IDX_NAMES, True),
        ("mnist", GZ_NAMES, True),
        ("mnist", GZ_NAMES, False),
        ("MNIST/raw", IDX_NAMES, False),
        ("", [name.replace("-idx", ".idx") for name in IDX_NAMES], False),
        ("", [f"{name}/{name}" for name in IDX_NAMES], False),
    ],
)
def test_idx_forms(tmp_path, folder, names, packed):
    x, y = write_idx(tmp_path / folder, names=names, packed=packed)
    dataset = read("mnist", tmp_path)
    assert dataset.name == "mnist" and np.array_equal(dataset.x, x) and np.array_equal(dataset.y, y)
    assert dataset.part.tolist() == [TRAIN] * 20 + [TEST] * 10
    assert "not the official mnist" in notes(dataset)


def test_the_keras_folder_holds_both_sets(tmp_path):
    fashion, _ = write_idx(tmp_path / "datasets/fashion-mnist", fashion=True, names=GZ_NAMES, packed=True)
    x, y = noise(20, 28, 28), np.arange(20) % 10
    np.savez(tmp_path / "datasets/mnist.npz", x_train=x[:10], y_train=y[:10], x_test=x[10:], y_test=y[10:])
    assert np.array_equal(read("mnist", tmp_path).x[:, 0], x)
    clothes = read("fashion-mnist", tmp_path)
    assert np.array_equal(clothes.x, fashion) and clothes.class_names[clothes.y[0]] == "Ankle boot"


def test_the_root_comes_from_the_option_the_environment_or_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REPLAYBENCH_CACHE", str(tmp_path / "cache"))
    for count, place in enumerate(("cache/mnist", "environment", "option"), 1):
        write_idx(tmp_path / place)
        write(tmp_path / place / IDX_NAMES[0], idx_bytes(np.full((20, 28, 28), count)))
    assert read("mnist").x[0].max() == 1
    monkeypatch.setenv("REPLAYBENCH_DATA", str(tmp_path / "environment"))
    assert read("mnist").x[0].max() == 2
    assert read("mnist", tmp_path / "option").x[0].max() == 3


@pytest.mark.parametrize("folder", ["", "mnist", "MNIST/raw"])
def test_fashion_is_never_taken_for_mnist(tmp_path, folder):
    x, _ = write_idx(tmp_path / folder, fashion=True)
    assert "holds fashion-mnist" in refusal("mnist", tmp_path)
    assert np.array_equal(read("fashion-mnist", tmp_path).x, x)


def test_other_sets_with_the_same_file_names_are_passed_over(tmp_path):
    write_idx(tmp_path / "KMNIST/raw")
    assert "holds kmnist" in refusal("mnist", tmp_path)


@pytest.mark.parametrize(
    ("index", "content", "expected"),
    [
        (0, HTML, "HTML page"),
        (1, LFS_POINTER, "LFS pointer"),
        (2, b"", "empty"),
        (0, idx_bytes(noise(20, 28, 28))[:-1], "declares 15,680 bytes"),
        (0, gzip.compress(idx_bytes(noise(20, 28, 28)))[:-9], "corrupt"),
        (0, struct.pack(">4I", 2051, 2**31, 28, 28), "over the limit of 8 GiB"),
        (0, idx_bytes(noise(19, 28, 28)), "19 images"),
        (0, idx_bytes(noise(20)), "not an IDX file of images"),
    ],
    ids=["html", "lfs", "empty", "short", "short gzip", "huge", "count", "labels as images"],
)
def test_a_bad_file_is_named(tmp_path, index, content, expected):
    write_idx(tmp_path)
    write(tmp_path / IDX_NAMES[index], content)
    message = refusal("mnist", tmp_path)
    assert IDX_NAMES[index] in message and expected in message


def test_real_mnist(real_data, tmp_path):
    mnist = read("mnist", real_data)
    assert mnist.x.shape == (70_000, 1, 28, 28) and not mnist.notes
    assert mnist.y[:10].tolist() == [5, 0, 4, 1, 9, 2, 1, 3, 1, 4]
    assert mnist.x[mnist.part == TEST].sum(dtype=np.int64) == 264_923_200
    assert "holds mnist" in refusal("fashion-mnist", real_data / "mnist")

    shutil.copytree(real_data / "mnist", tmp_path, dirs_exist_ok=True)
    write(tmp_path / IDX_NAMES[2], idx_bytes(255 - mnist.x[60_000:, 0]))
    assert "t10k-images-idx3-ubyte: corrupt" in refusal("mnist", tmp_path)
