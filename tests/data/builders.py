"""Small data files in the forms that users have, and short ways to read them."""

import gzip
import struct

import numpy as np
import pytest
from PIL import Image

from replaybench.data.dataset import ReadOptions
from replaybench.data.sources import load
from replaybench.errors import ReplayBenchError

HTML = b"<!DOCTYPE html>\n<html><body>Quota exceeded</body></html>"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
IDX_NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")


def read(source, root=None, **options):
    return load(source, ReadOptions(root=root and str(root), **options))


def refusal(source, root=None, **options):
    with pytest.raises(ReplayBenchError) as caught:
        read(source, root, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def labels(dataset):
    return [dataset.class_names[label] for label in dataset.y]


def notes(dataset):
    return " | ".join(dataset.notes)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_image(path, image, size=(4, 4), **save_options):
    """`image` is a PIL image, a grey value or a colour."""
    if not isinstance(image, Image.Image):
        image = Image.new("RGB" if isinstance(image, tuple) else "L", size, image)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **save_options)
    return path


def idx_bytes(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def write_idx(folder, fashion=False, names=IDX_NAMES, packed=False):
    """Twenty training and ten test images. Those of Fashion-MNIST start with its real first labels."""
    train = [9, 0, 0, 3, 0, 2, 7, 2, 5, 5] if fashion else [*range(10)]
    test = [9, 2, 1, 1, 6, 1, 4, 6, 5, 7] if fashion else [*range(10)]
    x, y = noise(30, 28, 28, seed=int(fashion)), np.array([*train, *range(10), *test])
    for name, array in zip(names, (x[:20], y[:20], x[20:], y[20:]), strict=True):
        write(folder / name, gzip.compress(idx_bytes(array)) if packed else idx_bytes(array))
    return x[:, None], y
