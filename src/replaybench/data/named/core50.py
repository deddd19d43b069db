"""CORe50: 50 objects in eleven recordings. Three recordings are the official test part, and the rest are tasks."""

from pathlib import Path

import numpy as np

from replaybench.data.dataset import TEST, TRAIN, Dataset, ReadOptions
from replaybench.data.formats.images import decode_files, is_image_name
from replaybench.data.formats.listing import files_under
from replaybench.data.named.search import data_root, places
from replaybench.data.reading import Reading, cached_reading, note_unofficial_counts
from replaybench.errors import ReplayBenchError

_TRAINED = ("s1", "s2", "s4", "s5", "s6", "s8", "s9", "s11")
_TESTED = ("s3", "s7", "s10")
_OBJECTS = tuple(f"o{number}" for number in range(1, 51))

_Frame = tuple[Path, int, int]  # File, recording and object. The test recordings are numbered after the others.


def load_core50(options: ReadOptions) -> Dataset:
    origin, frames = _find(options)
    return cached_reading(
        "core50", origin, options, [frame[0] for frame in frames], lambda: _read(origin, frames, options)
    )


def _find(options: ReadOptions) -> tuple[Path, list[_Frame]]:
    root = data_root(options)
    for place in places(root):
        if any((place.path / name / "o1").is_dir() for name in place.folders if name in _TRAINED + _TESTED):
            return place.path, _frames(place.path)
    raise ReplayBenchError(
        f"core50 is not under {root}; unzip core50_128x128.zip there, or point --root at a folder with "
        "s1/o1/*.png to s11/o50/*.png"
    )


def _frames(origin: Path) -> list[_Frame]:
    frames = []
    for recording, recording_name in enumerate(_TRAINED + _TESTED):
        for label, name in enumerate(_OBJECTS):
            folder = origin / recording_name / name
            files = [file for file in files_under(folder) if is_image_name(file.name)] if folder.is_dir() else []
            if not files:
                raise ReplayBenchError(
                    f"{origin}: has no frames in {recording_name}/{name}, so it is not all of CORe50"
                )
            frames += [(file, recording, label) for file in files]
    return frames


def _read(origin: Path, frames: list[_Frame], options: ReadOptions) -> Reading:
    files, recordings, labels = zip(*frames, strict=True)
    task = np.array(recordings)
    is_test = task >= len(_TRAINED)
    # Test frames belong to no task. Dealt out in turn, they make a mean over the tasks the official accuracy.
    task[is_test] = np.arange(is_test.sum()) % len(_TRAINED)
    notes: list[str] = []
    blocks, part = decode_files(files, options.image_size, notes), np.where(is_test, TEST, TRAIN)
    reading = Reading(origin, blocks, np.array(labels), _OBJECTS, part, notes, task=task, task_names=_TRAINED)
    note_unofficial_counts(reading, 119_894, 44_972)
    return reading
