"""MNIST and Fashion-MNIST. Their files have the same names, so their content tells them apart."""

import lzma
import re
from itertools import chain
from pathlib import Path

import numpy as np

from replaybench.data.dataset import TEST, TRAIN, Dataset, ReadOptions
from replaybench.data.formats.array_files import read_idx, read_npz
from replaybench.data.formats.images import resized
from replaybench.data.formats.listing import list_folder
from replaybench.data.formats.opening import blaming
from replaybench.data.named.download import download
from replaybench.data.named.search import Place, data_root, places
from replaybench.data.parts import last_fifths_as_test, part_column
from replaybench.data.reading import Reading, cached_reading, note_unofficial_counts
from replaybench.errors import ReplayBenchError

_CLASSES = {
    "mnist": tuple("0123456789"),
    "fashion-mnist": (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
}
_IDX_NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
_KERAS_KEYS = ("x_train", "y_train", "x_test", "y_test")
# Counts and sums identify a set in any row order and compression, which a file's checksum would not.
_MNIST_COUNTS = (
    [5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949],
    [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009],
)
_FASHION_FIRST_LABELS = ([9, 0, 0, 3, 0, 2, 7, 2, 5, 5], [9, 2, 1, 1, 6, 1, 4, 6, 5, 7])
_PIXEL_SUMS = {"mnist": (1_567_298_545, 264_923_200), "fashion-mnist": (3_431_114_169, 573_469_082)}

_PACKAGED = Path(__file__).with_name("mnist-5k.xz")


def load_mnist(name: str, options: ReadOptions) -> Dataset:
    files = _find(name, data_root(options))
    return cached_reading(name, files, options, files, lambda: _read(name, files, options))


def _find(name: str, root: Path) -> list[Path]:
    """The four IDX files, or Keras's one npz."""
    remark = ""
    for place in places(root):
        if f"{name}.npz" in place.files:
            return [place.path / f"{name}.npz"]
        files = _idx_files(place)
        if not files:
            continue
        holder = _identify(files, place.path, root, name)
        missing = [idx_name for idx_name in _IDX_NAMES if idx_name not in files]
        if holder != name:
            remark = remark or f" ({place.path} holds {holder})"
        elif missing:
            remark = f" ({place.path} lacks {', '.join(missing)})"
        else:
            return list(files.values())
    folder = root / name
    if folder.is_dir() and (present := _idx_files(Place(folder, *list_folder(folder)))):
        holder = _identify(present, folder, root, name)
        if holder != name:
            raise ReplayBenchError(f"{folder}: holds {holder}, not {name}")
    download(name, root, remark)
    return [folder / f"{idx_name}.gz" for idx_name in _IDX_NAMES]


def _idx_files(place: Place) -> dict[str, Path]:
    found = {}
    for name in _IDX_NAMES:
        spellings = (name, name.replace("-idx", ".idx"))
        paths = [place.path / file for base in spellings for file in (base, f"{base}.gz") if file in place.files]
        # Some archives wrap each file in a folder of its own name.
        paths += [place.path / folder / file for folder in spellings if folder in place.folders for file in spellings]
        if path := next((path for path in paths if path.is_file()), None):
            found[name] = path
    return found


def _identify(files: dict[str, Path], folder: Path, root: Path, asked: str) -> str:
    """Which set these files hold. The labels decide, or else the folder's name, or else --root pointing here."""
    named = _named_by_folder(folder, root) or (asked if folder == root else "unidentified IDX files")
    for index in (1, 3):
        if _IDX_NAMES[index] in files:
            try:
                if known := _named_by_labels(read_idx(files[_IDX_NAMES[index]], 1), index // 2):
                    return known
            except ReplayBenchError:
                if named == asked:
                    raise
    return named


def _named_by_folder(folder: Path, root: Path) -> str | None:
    for name in reversed(folder.relative_to(root.parent).parts):
        if re.search("fashion|f[-_]?mnist", name, re.IGNORECASE):
            return "fashion-mnist"
        if match := re.search("[a-z]*mnist", name.lower()):
            return match[0]  # KMNIST and QMNIST use these file names too.
    return None


def _named_by_labels(labels: np.ndarray, half: int) -> str | None:
    if [np.sum(labels == digit) for digit in range(10)] == _MNIST_COUNTS[half]:
        return "mnist"
    return "fashion-mnist" if labels[:10].tolist() == _FASHION_FIRST_LABELS[half] else None


def _read(name: str, files: list[Path], options: ReadOptions) -> Reading:
    origin = files[0] if len(files) == 1 else files[0].parent
    if len(files) == 1:
        arrays, files = _read_keras(files[0]), files * 4
    else:
        arrays = [read_idx(path, dimensions) for path, dimensions in zip(files, (3, 1, 3, 1), strict=True)]
    images, labels = arrays[0::2], arrays[1::2]
    official = [_check_half(name, half, images[half], labels[half], *files[2 * half : 2 * half + 2]) for half in (0, 1)]
    blocks = chain.from_iterable(resized(half[:, None], options.image_size) for half in images)
    part = part_column([TRAIN, TEST], [len(half) for half in labels])
    reading = Reading(origin, blocks, np.concatenate(labels), _CLASSES[name], part)
    if not all(official):
        reading.notes.append(f"the content of {origin} is not the official {name}")
    note_unofficial_counts(reading, 60_000, 10_000)
    return reading


def _read_keras(path: Path) -> list[np.ndarray]:
    found = read_npz(path, _KERAS_KEYS.__contains__)
    arrays = [array for key in _KERAS_KEYS if (array := found.get(key)) is not None]
    if len(arrays) != 4 or any(array.dtype.kind not in "iu" for array in arrays):
        raise ReplayBenchError(f"{path}: needs the integer arrays {', '.join(_KERAS_KEYS)}")
    return [arrays[0], arrays[1].ravel(), arrays[2], arrays[3].ravel()]


def _check_half(
    name: str, half: int, images: np.ndarray, labels: np.ndarray, image_file: Path, label_file: Path
) -> bool:
    """Refuse a broken or mixed-up training (0) or test (1) half. True if it is the official one."""
    if images.shape[1:] != (28, 28) or images.dtype != np.uint8:
        raise ReplayBenchError(f"{image_file}: holds {images.dtype} {images.shape}, not 28x28 images of bytes")
    if len(images) != len(labels):
        raise ReplayBenchError(
            f"{image_file}: has {len(images):,} images, but {label_file.name} {len(labels):,} labels"
        )
    total = images.sum(dtype=np.int64)
    by_pixels = next((known for known, sums in _PIXEL_SUMS.items() if sums[half] == total), None)
    by_labels = _named_by_labels(labels, half)
    for holder, file in ((by_pixels, image_file), (by_labels, label_file)):
        if holder not in (None, name):
            raise ReplayBenchError(f"{file}: belongs to {holder}, not {name}")
    if by_labels and not by_pixels and len(labels) == (60_000, 10_000)[half]:
        raise ReplayBenchError(f"{image_file}: corrupt; the labels are those of {name}, but the pixels are not")
    return by_pixels == name


def load_mnist_5k(options: ReadOptions) -> Dataset:
    """The 5,000 digits that ship inside the package. mnist-5k.txt has their credit and layout."""

    def read() -> Reading:
        with blaming(_PACKAGED, "the packaged digits"):
            images = np.frombuffer(lzma.decompress(_PACKAGED.read_bytes()), np.uint8).reshape(5000, 1, 28, 28)
        y = np.repeat(np.arange(10), 500)
        part = last_fifths_as_test([500] * 10)
        return Reading(_PACKAGED, resized(images, options.image_size), y, _CLASSES["mnist"], part)

    return cached_reading("mnist-5k", _PACKAGED, options, [_PACKAGED], read)
