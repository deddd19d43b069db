"""Telling what kind of data a path holds."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from replaybench.data.cache import cache_folder
from replaybench.data.dataset import TRAIN, Dataset, ReadOptions
from replaybench.data.formats.archives import ARCHIVE_SUFFIXES, unpack
from replaybench.data.formats.images import is_image_name
from replaybench.data.formats.listing import files_under
from replaybench.data.own.arrays import read_npz_files
from replaybench.data.own.folders import has_class_folders, read_image_folder
from replaybench.data.own.parquet import read_parquet
from replaybench.data.own.tables import PartFiles, read_text_tables
from replaybench.data.parts import part_in_name
from replaybench.data.reading import Reading, cached_reading
from replaybench.errors import ReplayBenchError

_PLAIN_SUFFIXES = (".data", ".data-numeric", ".test", ".dat", ".txt", ".data.gz", ".test.gz", ".txt.gz")
# In a folder the first kind that is there wins.
_READERS: dict[tuple[str, ...], Callable[[Path, PartFiles, ReadOptions], Reading]] = {
    (".parquet",): read_parquet,
    (".npz",): read_npz_files,
    (".csv", ".tsv", ".tab", ".csv.gz", ".tsv.gz"): read_text_tables,
    (".jsonl", ".ndjson", ".jsonl.gz"): read_text_tables,
    (".xlsx",): read_text_tables,
    _PLAIN_SUFFIXES: read_text_tables,
}
_NOT_DATA = re.compile(
    r".*(sample|gender).?submission.*|submission.?(format|sample|example).*|(readme|licen[cs]e)\.txt", re.IGNORECASE
)
_FILES_OF_NAMED_SETS = {
    r".*idx\d-ubyte.*": "mnist or fashion-mnist",
    r"data_batch_1(\.bin)?|cifar-10-(binary|python)\..*": "cifar10",
    r"fine_label_names\.txt|cifar-100-(binary|python)\..*": "cifar100",
    r"mini-imagenet-cache-.*": "miniimagenet",
    r"RAVEN_\d+_\w+\.npz": "raven",
    r"PGM_.+_\d+\.npz": "pgm",
}
_FORMS = "an image folder, or an npz, CSV, TSV, JSONL, xlsx or parquet file, or a zip or tar archive of one"


def load_path(path: Path, options: ReadOptions) -> Dataset:
    path, files = _place_and_files(path)
    with ExitStack() as kept_open:

        def read() -> Reading:
            return kept_open.enter_context(_opened(path, files, options))

        return cached_reading(path.name, path, options, files, read)


def opened_path(path: Path, options: ReadOptions) -> AbstractContextManager[Reading]:
    """The reading behind `load_path`, whose samples can be decoded while it is open."""
    return _opened(*_place_and_files(path), options)


def _place_and_files(path: Path) -> tuple[Path, list[Path]]:
    if not path.is_dir():
        # A file's own link is not followed: Hugging Face's cache links named files to blobs without an extension.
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
    readers = [reader for suffixes, reader in _READERS.items() if path.name.lower().endswith(suffixes)]
    if not readers:
        raise ReplayBenchError(f"{path}: this kind of file cannot be read; give {_FORMS}")
    yield readers[0](path, {path: None}, options)


@contextmanager
def _unpacked(archive: Path) -> Iterator[Path]:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".unpacked-", dir=cache_folder().resolve())
    except OSError as error:
        raise ReplayBenchError(f"cannot use {cache_folder()}: {error.strerror}") from error
    with scratch:
        try:
            unpack(archive, Path(scratch.name))
            yield Path(scratch.name)
        except ReplayBenchError as error:
            raise ReplayBenchError(str(error).replace(scratch.name, str(archive))) from error


def _read_folder(folder: Path, files: list[Path], options: ReadOptions) -> Reading:
    has_images = any(is_image_name(file.name) for file in files)
    if not has_class_folders(folder, files):
        _refuse_named_set(folder, files)
        for suffixes, read in _READERS.items():
            if found := _data_files(files, suffixes, has_images):
                chosen = _part_files(folder, found)
                reading = read(folder if len(chosen) > 1 else next(iter(chosen)), chosen, options)
                if skipped := [file.name for file in found if file not in chosen]:
                    reading.notes.append(f"these files name no part and are not used: {', '.join(skipped[:5])}")
                if has_images and reading.columns and all(role != "image" for _, role in reading.columns):
                    reading.notes.append("its images are not used; if a column names them, --image-size N reads them")
                return reading
    if not has_images:
        raise ReplayBenchError(f"{folder}: holds no data that can be read; give {_FORMS}")
    return read_image_folder(folder, files, options)


def _data_files(files: list[Path], suffixes: tuple[str, ...], has_images: bool) -> list[Path]:
    found = [file for file in files if file.name.lower().endswith(suffixes)]
    if suffixes == _PLAIN_SUFFIXES and has_images:  # Most text files beside images are notes.
        return [file for file in found if part_in_name(file.name) is not None or "label" in file.name.lower()]
    return [file for file in found if not _NOT_DATA.fullmatch(file.name)]


def _part_files(folder: Path, files: list[Path]) -> PartFiles:
    """A single file, or the files of one data set that their names or folders assign to parts."""
    if len(files) == 1:
        return {files[0]: None}
    parts, homes = {}, set()
    for file in files:
        for holder in (file, file.parent):
            if holder != folder and (part := part_in_name(holder.name)) is not None:
                parts[file] = part
                # Shards differ only by their numbers; anything else marks another data set or version.
                homes.add((part, holder.parent, re.sub(r"-\d+-of-\d+.*", "", holder.name)))
                break
    # adult.data beside adult.test, or labels.csv beside test.csv.
    rest = [file for file in files if file not in parts and re.search(r"\.data\b|^labels\.", file.name.lower())]
    if parts and TRAIN not in parts.values() and len(rest) == 1:
        parts[rest[0]] = TRAIN
        homes.add((TRAIN, rest[0].parent, rest[0].name))
    if not parts or len({home[1] for home in homes}) > 1 or len(homes) > len(set(parts.values())):
        listed = ", ".join(str(file.relative_to(folder)) for file in files[:4])
        raise ReplayBenchError(
            f"{folder}: holds several data files ({listed}); give one, or a folder with one train and one test file"
        )
    return dict(sorted(parts.items(), key=lambda item: item[1]))


def _refuse_named_set(folder: Path, files: list[Path]) -> None:
    for pattern, name in _FILES_OF_NAMED_SETS.items():
        if any(re.fullmatch(pattern, file.name) for file in files):
            raise ReplayBenchError(f"{folder}: looks like {name}; give that name to --data, with --root {folder}")
