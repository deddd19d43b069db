"""MiniImageNet: images with CSV lists, cache pickles, or class folders.

A copy's own train, val and test are usually disjoint sets of classes, made for few-shot learning. They are merged,
and each class is split again: its first 80% to train on, the rest to test. "First" is in the order of the list, of
a pickle's `class_dict`, or of the file names. Images of another size are scaled, and cropped to the centre.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaybench.data.dataset import Dataset, ReadOptions
from replaybench.data.formats.delimited import read_delimited
from replaybench.data.formats.images import decode_files, is_image_name, resized
from replaybench.data.formats.listing import files_under, list_folder
from replaybench.data.formats.opening import blaming, open_data
from replaybench.data.formats.pickles import read_pickled_dict
from replaybench.data.named.search import Place, data_root, places
from replaybench.data.parts import PART_WORDS, last_fifths_as_test
from replaybench.data.reading import Reading, cached_reading, note_unofficial_counts
from replaybench.errors import ReplayBenchError

_NAME = "miniimagenet"
_SIDE = 84
_WORDNET_ID = re.compile(r"n\d{8}")

# WordNet ids in label order: Ravi and Larochelle's train (64), val (16) and test (20) lists.
_IDS = """
n01532829 n01558993 n01704323 n01749939 n01770081 n01843383 n01910747 n02074367 n02089867 n02091831
n02101006 n02105505 n02108089 n02108551 n02108915 n02111277 n02113712 n02120079 n02165456 n02457408
n02606052 n02687172 n02747177 n02795169 n02823428 n02966193 n03017168 n03047690 n03062245 n03207743
n03220513 n03337140 n03347037 n03400231 n03476684 n03527444 n03676483 n03838899 n03854065 n03888605
n03908618 n03924679 n03998194 n04067472 n04243546 n04251144 n04258138 n04275548 n04296562 n04389033
n04435653 n04443257 n04509417 n04515003 n04596742 n04604644 n04612504 n06794110 n07584110 n07697537
n07747607 n09246464 n13054560 n13133613 n01855672 n02091244 n02114548 n02138441 n02174001 n02950826
n02971356 n02981792 n03075370 n03417042 n03535780 n03584254 n03770439 n03773504 n03980874 n09256479
n01930112 n01981276 n02099601 n02110063 n02110341 n02116738 n02129165 n02219486 n02443484 n02871525
n03127925 n03146219 n03272010 n03544143 n03775546 n04146614 n04149813 n04418357 n04522168 n07613480
"""
CLASSES = tuple(_IDS.split())


class _Copy(NamedTuple):
    identity: object
    files: list[Path]
    read: Callable[[], Reading]


def load_miniimagenet(options: ReadOptions) -> Dataset:
    found = _find(options)
    return cached_reading(_NAME, found.identity, options, found.files, found.read)


def read_miniimagenet(options: ReadOptions) -> Reading:
    return _find(options).read()


def _find(options: ReadOptions) -> _Copy:
    root = data_root(options)
    for place in places(root):
        # Other subsets of ImageNet look alike. A copy with unusual classes is therefore accepted only if its path says
        # "mini" or --root points at it.
        vouched = place.path == root or "mini" in str(place.path.relative_to(root.parent)).lower()
        if pickles := _three_files(place, r"mini-imagenet-cache-(\w+)\.pkl", required=True):
            return _from_pickles(pickles, options)
        lists = _three_files(place, r"(\w+)\.csv", required=vouched and "images" in place.folders)
        if lists and "images" in place.folders and (vouched or _mentions_first_class(lists[0])):
            return _from_lists(lists, options)
        classes = _class_folders(place) if place.path == root or place.path.name.lower() not in PART_WORDS else {}
        if set(classes) == set(CLASSES) or (vouched and 0 < len(classes) <= len(CLASSES)):
            return _from_class_folders(place.path, classes, options)
    raise ReplayBenchError(
        f"miniimagenet is not under {root}, and has no official download; point --root at images/ with train.csv, "
        "val.csv and test.csv, at the three mini-imagenet-cache-*.pkl, or at class folders such as n01532829/"
    )


def _three_files(place: Place, pattern: str, required: bool) -> list[Path]:
    """The train, val and test files. If `required`, finding only some of them is an error."""
    matches = [match for file in place.files if (match := re.fullmatch(pattern, file)) and match[1] in PART_WORDS]
    found = {PART_WORDS[match[1]]: place.path / match[0] for match in matches}
    if required and 0 < len(found) < 3:
        missing = [word for word in ("train", "val", "test") if PART_WORDS[word] not in found]
        raise ReplayBenchError(f"{place.path}: has {matches[0][0]}, but no such file for {' or '.join(missing)}")
    return [found[part] for part in sorted(found)] if len(found) == 3 else []


def _mentions_first_class(path: Path) -> bool:
    with blaming(path, "a list of images"), path.open("rb") as file:
        return CLASSES[0].encode() in file.read(1024)


def _class_folders(place: Place) -> dict[str, list[Path]]:
    parts = sorted((name for name in place.folders if name.lower() in PART_WORDS), key=lambda n: PART_WORDS[n.lower()])
    classes: dict[str, list[Path]] = {}
    for parent in [place.path / name for name in parts] or [place.path]:
        for name in filter(_WORDNET_ID.fullmatch, list_folder(parent)[0] if parts else place.folders):
            classes.setdefault(name, []).append(parent / name)
    return classes


def _from_class_folders(origin: Path, classes: dict[str, list[Path]], options: ReadOptions) -> _Copy:
    images = {
        name: sorted(
            (file for folder in folders for file in files_under(folder) if is_image_name(file.name)),
            key=lambda file: file.name,
        )
        for name, folders in classes.items()
    }
    files = [file for class_files in images.values() for file in class_files]
    return _Copy(origin, files, lambda: _read_files(origin, images, options))


def _from_lists(lists: list[Path], options: ReadOptions) -> _Copy:
    origin = lists[0].parent

    def read() -> Reading:
        images: dict[str, list[Path]] = {}
        for path in lists:
            table = read_delimited(path, ["label", "class"])
            if len(table.columns) != 2:
                raise ReplayBenchError(f"{path}: needs the two columns filename and label")
            for file, name in zip(*table.columns, strict=True):
                images.setdefault(name, []).append(origin / "images" / file)
        reading = _read_files(origin, images, options)
        reading.linked = [file for files in images.values() for file in files]
        return reading

    return _Copy(lists, lists, read)


def _read_files(origin: Path, images: dict[str, list[Path]], options: ReadOptions) -> Reading:
    reading = _labelled(origin, {name: len(files) for name, files in images.items()})
    files = [file for name in reading.class_names for file in images[name]]
    reading.blocks = decode_files(files, options.image_size or _SIDE, reading.notes, crop=True)
    return reading


def _from_pickles(pickles: list[Path], options: ReadOptions) -> _Copy:
    def read() -> Reading:
        classes: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for path in pickles:
            for name, images, rows in _pickled_classes(path):
                if name in classes:
                    raise ReplayBenchError(f"{path}: repeats the class {name!r} of another cache file")
                classes[name] = images, rows
        reading = _labelled(pickles[0].parent, {name: len(rows) for name, (_, rows) in classes.items()})
        reading.blocks = _pickled_blocks((classes[name] for name in reading.class_names), options.image_size or _SIDE)
        return reading

    return _Copy(pickles, pickles, read)


def _pickled_classes(path: Path) -> list[tuple[str, np.ndarray, np.ndarray]]:
    with open_data(path, "a MiniImageNet cache with image_data and class_dict") as stream:
        content = read_pickled_dict(stream, path)
        images = content["image_data"]
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] != 3 or not images.size:
            raise ValueError(f"image_data is {images.dtype} {images.shape}")
        classes = [(name, images, np.fromiter(rows, np.int64)) for name, rows in content["class_dict"].items()]
        if not np.array_equal(np.sort(np.concatenate([rows for *_, rows in classes])), np.arange(len(images))):
            raise ValueError("class_dict does not list each image once")
        return classes


def _pickled_blocks(classes: Iterable[tuple[np.ndarray, np.ndarray]], side: int) -> Iterator[np.ndarray]:
    for images, rows in classes:
        yield from resized(images[rows].transpose(0, 3, 1, 2), side, crop=True)


def _labelled(origin: Path, counts: dict[str, int]) -> Reading:
    """Labels and parts for samples that will come class by class, in label order."""
    names = tuple(name for name in CLASSES if name in counts) + tuple(name for name in counts if name not in CLASSES)
    y = np.repeat(np.arange(len(names)), [counts[name] for name in names])
    reading = Reading(origin, (), y, names, last_fifths_as_test(counts[name] for name in names))
    if names != CLASSES:
        reading.notes.append(f"the {len(names)} classes of this copy are not the usual 100, so its tasks differ")
    note_unofficial_counts(reading, 48_000, 12_000)
    return reading
