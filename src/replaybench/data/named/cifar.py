"""CIFAR-10 and CIFAR-100: the binary and Python forms, packed or not, and class folders."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from replaybench.data.dataset import TEST, TRAIN, Dataset, ReadOptions
from replaybench.data.formats.archives import ARCHIVE_SUFFIXES, read_members
from replaybench.data.formats.images import decode_files, is_image_name, resized
from replaybench.data.formats.listing import files_under, list_folder
from replaybench.data.formats.opening import blaming, refuse_impostor
from replaybench.data.formats.pickles import read_pickled_dict
from replaybench.data.limits import MAX_ARRAY_BYTES, check_bytes
from replaybench.data.named.download import DOWNLOADS, download
from replaybench.data.named.search import Place, data_root, places
from replaybench.data.parts import PART_WORDS, part_column
from replaybench.data.reading import Reading, cached_reading, note_unofficial_counts
from replaybench.errors import ReplayBenchError

_PYTHON_FILES = {"cifar10": [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], "cifar100": ["train", "test"]}
_PIXELS = 3 * 32 * 32

# In the official label order.
_TEN = "airplane automobile bird cat deer dog frog horse ship truck"
_HUNDRED = """
apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can castle
caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin elephant flatfish
forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle
mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar
sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle wardrobe whale
willow_tree wolf woman worm
"""
CLASSES = {"cifar10": tuple(_TEN.split()), "cifar100": tuple(_HUNDRED.split())}
_COMMON_MISSPELLINGS = {"cra": "crab", "computer_keyboard": "keyboard"}


def load_cifar(name: str, options: ReadOptions) -> Dataset:
    root, remark = data_root(options), ""
    for place in places(root):
        for batches in _forms(name):
            missing = [batch for batch in batches if batch not in place.files]
            if len(missing) == len(batches) or not _may_hold(name, place, root):
                continue
            if not missing:
                return _from_batch_files(name, [place.path / batch for batch in batches], options)
            remark = f" ({place.path} lacks {', '.join(missing)})"
        if folders := _part_folders(name, place):
            return _from_class_folders(name, folders, options)
        for file in place.files:
            if re.match(rf"cifar[-_]?{name[5:]}(-python|-binary|-batches-\w+)?\.", file.lower()) and (
                file.lower().endswith(ARCHIVE_SUFFIXES)
            ):
                return _from_archive(name, place.path / file, options)
    return _from_archive(name, download(name, root, remark) / next(iter(DOWNLOADS[name].sha256)), options)


def _forms(name: str) -> list[list[str]]:
    return [[f"{batch}.bin" for batch in _PYTHON_FILES[name]], _PYTHON_FILES[name]]


def _may_hold(name: str, place: Place, root: Path) -> bool:
    """Many data sets have files called train.bin and test.bin, so CIFAR-100's need some other sign."""
    signs = {"meta", "fine_label_names.txt"} & set(place.files)
    return name == "cifar10" or place.path == root or bool(signs) or "cifar" in place.path.name.lower()


def _from_batch_files(name: str, files: list[Path], options: ReadOptions) -> Dataset:
    def contents() -> Iterator[tuple[str, bytes]]:
        for file in files:
            with blaming(file, "a CIFAR batch"):
                check_bytes(file, file.stat().st_size, MAX_ARRAY_BYTES)
                yield file.name, file.read_bytes()

    return cached_reading(name, files, options, files, lambda: _read(name, files[0].parent, contents(), options))


def _from_archive(name: str, archive: Path, options: ReadOptions) -> Dataset:
    contents = read_members(archive, list(chain(*_forms(name))))
    return cached_reading(name, archive, options, [archive], lambda: _read(name, archive, contents, options))


def _read(name: str, origin: Path, contents: Iterable[tuple[str, bytes]], options: ReadOptions) -> Reading:
    parsed = {file.removesuffix(".bin"): _parse(name, origin / file, content) for file, content in contents}
    if missing := [batch for batch in _PYTHON_FILES[name] if batch not in parsed]:
        raise ReplayBenchError(f"{origin}: lacks {', '.join(missing)}")
    images, labels = zip(*(parsed[batch] for batch in _PYTHON_FILES[name]), strict=True)
    blocks = chain.from_iterable(resized(batch.reshape(-1, 3, 32, 32), options.image_size) for batch in images)
    part = part_column([TRAIN] * (len(labels) - 1) + [TEST], [len(batch) for batch in labels])
    reading = Reading(origin, blocks, np.concatenate(labels), CLASSES[name], part)
    note_unofficial_counts(reading, 50_000, 10_000)
    return reading


def _parse(name: str, file: Path, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    refuse_impostor(file, content)
    if file.suffix == ".bin":
        label_bytes = 1 if name == "cifar10" else 2  # CIFAR-100 has the coarse label first, then the fine one.
        if len(content) % (label_bytes + _PIXELS):
            raise ReplayBenchError(f"{file}: corrupt; {len(content):,} bytes are no whole number of {name} records")
        records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _PIXELS)
        images, labels = records[:, label_bytes:], records[:, label_bytes - 1]
    else:
        batch = read_pickled_dict(io.BytesIO(content), file)
        with blaming(file, f"a {name} batch"):
            images = batch["data"]
            labels = np.fromiter(batch["labels" if name == "cifar10" else "fine_labels"], np.int64)
            if images.dtype != np.uint8 or images.shape != (len(labels), _PIXELS):
                raise ValueError(f"{len(labels)} labels come with data of {images.dtype} {images.shape}")
    if not np.isin(labels, range(len(CLASSES[name]))).all():
        raise ReplayBenchError(f"{file}: corrupt; it has labels outside 0 to {len(CLASSES[name]) - 1}")
    return images, labels


def _part_folders(name: str, place: Place) -> dict[int, Path] | None:
    """The train and test folders, if the first has exactly this set's class folders."""
    folders = {PART_WORDS[f.lower()]: place.path / f for f in place.folders if f.lower() in PART_WORDS}
    if TRAIN not in folders or TEST not in folders:
        return None
    classes = sorted(map(official_spelling, list_folder(folders[TRAIN])[0]))
    return dict(sorted(folders.items())) if classes == sorted(CLASSES[name]) else None


def _from_class_folders(name: str, folders: dict[int, Path], options: ReadOptions) -> Dataset:
    samples: list[tuple[Path, int, int]] = []
    for part, folder in folders.items():
        for class_folder in list_folder(folder)[0]:
            if official_spelling(class_folder) not in CLASSES[name]:
                raise ReplayBenchError(f"{folder / class_folder}: is not a class of {name}")
            label = CLASSES[name].index(official_spelling(class_folder))
            samples += [(file, label, part) for file in files_under(folder / class_folder) if is_image_name(file.name)]
    origin, files = folders[TRAIN].parent, [sample[0] for sample in samples]

    def read() -> Reading:
        y, part = (np.array([sample[column] for sample in samples], np.int64) for column in (1, 2))
        notes: list[str] = []
        reading = Reading(origin, decode_files(files, options.image_size or 32, notes), y, CLASSES[name], part, notes)
        note_unofficial_counts(reading, 50_000, 10_000)
        return reading

    return cached_reading(name, origin, options, files, read)


def official_spelling(folder_name: str) -> str:
    name = folder_name.lower().replace(" ", "_")
    return _COMMON_MISSPELLINGS.get(name, name)
