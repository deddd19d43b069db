"""OpenLORIS-Object. A task is a factor, and its nine segments are three views at each of three levels."""

import re
from pathlib import Path

import numpy as np

from replaybench.data.dataset import TEST, TRAIN, Dataset, ReadOptions
from replaybench.data.formats.images import decode_files, is_image_name
from replaybench.data.formats.listing import files_under, list_folder
from replaybench.data.named.search import Place, data_root, places
from replaybench.data.parts import PART_WORDS
from replaybench.data.reading import Reading, cached_reading
from replaybench.errors import ReplayBenchError

FACTORS = ("illumination", "occlusion", "pixel", "clutter")
_SIDE = 50
# The official label order: the categories of the 69-object release, then those added for the 121-object one.
_CATEGORY_ORDER = """
bottle bowl corkscrew cottonswab cup cushion glasses knife ladle mask paper_cutter pencil plasticbag plug pot scissors
stapler thermometer toy
nail_clippers bracelet comb umbrella socks toothpaste wallet headphone key battery mouse pencilcase tape chopsticks
notebook spoon tissue clamp hat u_disk swimming_glasses
"""
_RANKS = {category: rank for rank, category in enumerate(_CATEGORY_ORDER.split())}

_Branches = dict[tuple[int, int], Path]  # The folder of segments for each (part, task).
_Frame = tuple[Path, str, int, int, int]  # File, object, part, task and level.


def load_openloris(options: ReadOptions) -> Dataset:
    origin, frames = _find(options)
    files = [frame[0] for frame in frames]
    return cached_reading("openloris", origin, options, files, lambda: _read(origin, frames, options))


def read_openloris(options: ReadOptions) -> Reading:
    return _read(*_find(options), options)


def _find(options: ReadOptions) -> tuple[Path, list[_Frame]]:
    root = data_root(options)
    for place in places(root):
        if branches := _split_first(place) or _factor_first(place):
            return place.path, _all_frames(place.path, branches)
    raise ReplayBenchError(
        f"openloris is not under {root}, and has no dependable download; point --root at a folder with "
        "train/illumination/segment1/<object>/*.jpg or illumination/train/task1/<object>/*.jpg, and so on"
    )


def _split_first(place: Place) -> _Branches:
    return {
        (PART_WORDS[name], task): place.path / name / factor
        for name in place.folders
        if name in PART_WORDS
        for task, factor in enumerate(FACTORS)
        if (place.path / name / factor).is_dir()
    }


def _factor_first(place: Place) -> _Branches:
    return {
        (part, task): place.path / factor / name
        for task, factor in enumerate(FACTORS)
        if factor in place.folders
        for name, part in PART_WORDS.items()
        if (place.path / factor / name).is_dir()
    }


def _all_frames(origin: Path, branches: _Branches) -> list[_Frame]:
    for part, word in ((TRAIN, "train"), (TEST, "test")):
        if missing := [factor for task, factor in enumerate(FACTORS) if (part, task) not in branches]:
            raise ReplayBenchError(f"{origin}: has no {word} folder for {', '.join(missing)}")
    return [frame for (part, task), folder in sorted(branches.items()) for frame in _frames(folder, part, task)]


def _frames(branch: Path, part: int, task: int) -> list[_Frame]:
    frames = []
    for segment in list_folder(branch)[0]:
        number = re.fullmatch(r"(?:segment|task)([1-9])", segment)
        if not number:
            raise ReplayBenchError(f"{branch / segment}: is none of segment1 to segment9 or task1 to task9")
        level = (int(number[1]) - 1) // 3
        for name in list_folder(branch / segment)[0]:
            files = files_under(branch / segment / name)
            frames += [(file, name, part, task, level) for file in files if is_image_name(file.name)]
    if not frames:
        raise ReplayBenchError(f"{branch}: holds no images in segment and object folders")
    return frames


def _read(origin: Path, frames: list[_Frame], options: ReadOptions) -> Reading:
    files, objects, part, task, level = zip(*frames, strict=True)
    names = tuple(sorted(set(objects), key=lambda name: (_RANKS.get(name.rpartition("_")[0], len(_RANKS)), name)))
    labels = {name: label for label, name in enumerate(names)}
    notes = [] if len(names) in (69, 121) else [f"this copy has {len(names)} objects; the releases have 69 and 121"]
    return Reading(
        origin,
        decode_files(files, options.image_size or _SIDE, notes),
        np.array([labels[name] for name in objects]),
        names,
        np.array(part, np.int8),
        notes,
        task=np.array(task),
        task_names=FACTORS,
        level=np.array(level),
    )
