"""Tiny-ImageNet as it unzips. Its `val` folder is the test part, since the images in `test` have no labels."""

from pathlib import Path

import numpy as np

from replaybench.data.dataset import TEST, TRAIN, Dataset, ReadOptions
from replaybench.data.formats.images import decode_files, is_image_name
from replaybench.data.formats.listing import files_under
from replaybench.data.formats.opening import read_as_utf8
from replaybench.data.named.search import data_root, places
from replaybench.data.parts import part_column
from replaybench.data.reading import Reading, cached_reading, note_unofficial_counts
from replaybench.errors import ReplayBenchError

_CLASS_LIST, _TEST_LABELS = "wnids.txt", "val/val_annotations.txt"


def load_tiny_imagenet(options: ReadOptions) -> Dataset:
    origin = _find(options)
    files = [origin / _CLASS_LIST, *files_under(origin / "train"), *files_under(origin / "val")]
    return cached_reading("tiny-imagenet", origin, options, files, lambda: _read(origin, options))


def _find(options: ReadOptions) -> Path:
    root = data_root(options)
    for place in places(root):
        if _CLASS_LIST in place.files and "train" in place.folders:
            if not (place.path / _TEST_LABELS).is_file():
                raise ReplayBenchError(f"{place.path}: has no {_TEST_LABELS}, which holds the test images' labels")
            return place.path
    raise ReplayBenchError(
        f"tiny-imagenet is not under {root}; unzip tiny-imagenet-200.zip, from Stanford's course CS231n, there, or "
        f"point --root at the folder with {_CLASS_LIST}, train/ and val/"
    )


def _read(origin: Path, options: ReadOptions) -> Reading:
    names = tuple(words[0] for words in _lines(origin / _CLASS_LIST))
    if not names or len(set(names)) < len(names):
        raise ReplayBenchError(f"{origin / _CLASS_LIST}: must list each class once")
    labels = {name: label for label, name in enumerate(names)}
    train = [(file, labels[name]) for name in names for file in _images_under(origin / "train" / name)]
    test = _test_images(origin, labels)
    files, y = zip(*train, *test, strict=True)
    notes: list[str] = []
    blocks = decode_files(files, options.image_size, notes)
    reading = Reading(origin, blocks, np.array(y), names, part_column([TRAIN, TEST], [len(train), len(test)]), notes)
    note_unofficial_counts(reading, 100_000, 10_000)
    return reading


def _test_images(origin: Path, labels: dict[str, int]) -> list[tuple[Path, int]]:
    """They are found by name, since many tutorials move them into a folder for each class."""
    listing, files = origin / _TEST_LABELS, {file.name: file for file in _images_under(origin / "val")}
    images = []
    for name, *rest in _lines(listing):
        if not rest or rest[0] not in labels:
            raise ReplayBenchError(f"{listing}: gives {name} no class from {_CLASS_LIST}")
        if name not in files:
            raise ReplayBenchError(f"{listing}: lists {name} twice, or it is not under {origin / 'val'}")
        images.append((files.pop(name), labels[rest[0]]))
    if files or not images:
        raise ReplayBenchError(f"{listing}: has no line for {next(iter(files), 'any image')}")
    return images


def _images_under(folder: Path) -> list[Path]:
    return [file for file in files_under(folder) if is_image_name(file.name)]


def _lines(path: Path) -> list[list[str]]:
    return [line.split() for line in str(read_as_utf8(path, None), "utf-8").splitlines() if line.strip()]
