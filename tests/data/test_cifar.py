import pickle
import shutil

import numpy as np
import pytest
from data.builders import HTML, labels, noise, read, refusal, write, write_image

from replaybench.data.dataset import TEST
from replaybench.data.named.cifar import CLASSES

BATCHES = {"cifar10": [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], "cifar100": ["train", "test"]}


def write_cifar(folder, name, form):
    count = len(CLASSES[name])
    x, y = noise(len(BATCHES[name]), count, 3072), np.arange(count, dtype=np.uint8)[::-1]
    for batch, images in zip(BATCHES[name], x, strict=True):
        if form == "binary":
            write(
                folder / f"{batch}.bin", np.column_stack([y, images] if count == 10 else [y // 5, y, images]).tobytes()
            )
        else:
            key = b"labels" if count == 10 else b"fine_labels"
            write(folder / batch, pickle.dumps({b"data": images, key: y.tolist(), b"coarse_labels": [0] * count}, 2))
    return x.reshape(-1, 3, 32, 32), np.tile(y, len(x))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("form", ["binary", "python"])
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_batch_forms(tmp_path, name, form, packed):
    folder = tmp_path / "datasets" / f"cifar-{name[5:]}-{form}"
    x, y = write_cifar(folder, name, form)
    if packed:
        shutil.make_archive(folder, "gztar", folder.parent, folder.name)
        shutil.rmtree(folder)
    dataset = read(name, tmp_path)
    assert np.array_equal(dataset.x, x) and np.array_equal(dataset.y, y)
    assert labels(dataset)[0] == {"cifar10": "truck", "cifar100": "worm"}[name]
    assert np.flatnonzero(dataset.part == TEST).tolist() == list(range(len(y) - len(CLASSES[name]), len(y)))
    other = "cifar100" if name == "cifar10" else "cifar10"
    assert f"{other} is not under" in refusal(other, tmp_path)


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_class_folders_keep_the_official_labels_despite_misspellings(tmp_path, name):
    for part in ("train", "test"):
        for label, folder in enumerate(CLASSES[name]):
            folder = {"keyboard": "computer_keyboard", "crab": "cra"}.get(folder, folder)
            write_image(tmp_path / "copy" / part / folder / "0.png", (label, part == "test", 0), (32, 32))
    dataset = read(name, tmp_path)
    assert dataset.class_names == tuple(sorted(CLASSES[name])) and len(dataset.class_names) == int(name[5:])
    assert np.array_equal(dataset.x[:, 0, 0, 0], dataset.y)
    assert np.array_equal(dataset.x[:, 1, 0, 0], dataset.part == TEST)


@pytest.mark.parametrize(
    ("content", "expected"),
    [(HTML, "HTML page"), (bytes(3000), "no whole number"), (b"\x0a" * 3073, "labels outside 0 to 9")],
    ids=["html", "short", "label"],
)
def test_a_bad_batch_is_named(tmp_path, content, expected):
    write_cifar(tmp_path, "cifar10", "binary")
    write(tmp_path / "data_batch_3.bin", content)
    message = refusal("cifar10", tmp_path)
    assert "data_batch_3.bin" in message and expected in message


def test_a_missing_batch_and_a_broken_archive_are_named(tmp_path):
    write_cifar(tmp_path / "a", "cifar10", "binary")
    archive = tmp_path / "b/cifar-10-binary.tar.gz"
    shutil.make_archive(tmp_path / "b/cifar-10-binary", "gztar", tmp_path / "a")
    content = bytearray(archive.read_bytes())
    content[50_000] ^= 1
    write(archive, content)
    assert "cifar-10-binary.tar.gz: corrupt" in refusal("cifar10", tmp_path / "b")
    (tmp_path / "a/test_batch.bin").unlink()
    assert "lacks test_batch.bin" in refusal("cifar10", tmp_path / "a")


def test_real_cifar10(real_data):
    cifar = read("cifar10", real_data)
    assert np.bincount(cifar.y).tolist() == [6000] * 10 and not cifar.notes
    sums = cifar.x[cifar.part == TEST].sum(axis=(0, 2, 3), dtype=np.int64)
    assert sums.tolist() == [1_290_492_328, 1_266_775_083, 1_176_108_223]
