"""Telling what kind of data a path holds."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from replaybench.data.cache import cache_folder
from replaybench.data.dataset import Dataset, ReadOptions
from replaybench.data.formats.archives import ARCHIVE_SUFFIXES, unpack
from replaybench.data.formats.images import is_image_name
from replaybench.data.formats.listing import files_under
from replaybench.data.reading import Reading, cached_reading
from replaybench.data.user.data_files import DATA_SUFFIXES, may_hold_data, read_data_files
from replaybench.data.user.folders import has_class_folders
from replaybench.data.user.image_labels import read_folder_with_images
from replaybench.errors import ReplayBenchError, explaining_os_errors

_VERSION = 2  # Raise this when the same files are understood differently.
_FILES_OF_NAMED_SETS = {
    r".*idx\d-ubyte.*": "mnist or fashion-mnist",
    r"data_batch_1(\.bin)?|cifar-10-(binary|python)\..*": "cifar10",
    r"fine_label_names\.txt|cifar-100-(binary|python)\..*": "cifar100",
    r"mini-imagenet-cache-.*": "miniimagenet",
    r"RAVEN_\d+_\w+\.npz": "raven",
    r"PGM_.+_\d+\.npz": "pgm",
}
_FORMS = "an image folder, or an npz, CSV, TSV, JSON, xlsx or parquet file, or a zip or tar archive of one"


def load_path(path: Path, options: ReadOptions) -> Dataset:
    path, files = _place_and_files(path)
    with ExitStack() as kept_open:

        def read() -> Reading:
            return kept_open.enter_context(_opened(path, files, options))

        return cached_reading(path.name, (_VERSION, path), options, files, read)


def opened_path(path: Path, options: ReadOptions) -> AbstractContextManager[Reading]:
    """The reading behind `load_path`, whose samples can be decoded while it is open."""
    return _opened(*_place_and_files(path), options)


def _place_and_files(path: Path) -> tuple[Path, list[Path]]:
    if not path.is_dir():
        # A link to a file is not followed, because Hugging Face's cache links named files to blobs without an
        # extension.
        path = path.parent.resolve() / path.name
        return path, [path]
    path, cache = path.resolve(), str(cache_folder().resolve() / "decoded")
    return path, [file for file in files_under(path) if not str(file).startswith(cache)]


@contextmanager
def _opened(path: Path, files: list[Path], options: ReadOptions) -> Iterator[Reading]:
    if path.is_dir():
        yield _read_folder(path, files, options)
        return
    _refuse_named_set(path.parent, [path])
    if path.name.lower().endswith(ARCHIVE_SUFFIXES):
        with _unpacked(path) as folder:
            reading = _read_folder(folder, list(files_under(folder)), options)
            reading.linked = []  # The unpacked files are temporary, and the archive stands for them.
            yield reading
        return
    if not path.name.lower().endswith(DATA_SUFFIXES):
        raise ReplayBenchError(f"{path}: this kind of file cannot be read; give {_FORMS}")
    yield read_data_files(path.parent, [path], options)


@contextmanager
def _unpacked(archive: Path) -> Iterator[Path]:
    with explaining_os_errors("use", cache_folder()):
        cache_folder().mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".unpacked-", dir=cache_folder().resolve())
    with scratch:
        try:
            unpack(archive, Path(scratch.name))
            yield Path(scratch.name)
        except ReplayBenchError as error:
            raise ReplayBenchError(str(error).replace(scratch.name, str(archive))) from error


def _read_folder(folder: Path, files: list[Path], options: ReadOptions) -> Reading:
    if not has_class_folders(folder, files):
        _refuse_named_set(folder, files)
    if any(is_image_name(file.name) for file in files):
        return read_folder_with_images(folder, files, options)
    if not (found := list(filter(may_hold_data, files))):
        raise ReplayBenchError(f"{folder}: holds no data that can be read; give {_FORMS}")
    return read_data_files(folder, found, options)


def _refuse_named_set(folder: Path, files: list[Path]) -> None:
    for pattern, name in _FILES_OF_NAMED_SETS.items():
        if any(re.fullmatch(pattern, file.name) for file in files):
            raise ReplayBenchError(f"{folder}: looks like {name}; give that name to --data, with --root {folder}")
