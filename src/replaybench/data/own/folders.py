"""Image folders: class/*.png, or train/class/*.png beside test/class/*.png."""

from collections import Counter
from pathlib import Path

import numpy as np

from replaybench.data.dataset import TRAIN, ReadOptions
from replaybench.data.formats.images import decode_files, is_image_name
from replaybench.data.formats.listing import composed, list_folder
from replaybench.data.options import allow_only
from replaybench.data.own.labels import numbered
from replaybench.data.parts import PART_WORDS, part_in_name
from replaybench.data.reading import Reading
from replaybench.errors import ReplayBenchError

_Steps = tuple[str, ...]  # The way from the top folder to a file.


def has_class_folders(folder: Path, files: list[Path]) -> bool:
    """False where images lie flat in one folder, or in one per part, as they do beside a table that lists them."""
    parents = {file.parent for file in files if is_image_name(file.name)} - {folder}
    return len({parent.name for parent in parents if parent.name.lower() not in (*PART_WORDS, "images")}) > 1


def read_image_folder(folder: Path, files: list[Path], options: ReadOptions) -> Reading:
    allow_only(options, f"{folder}, an image folder", "image_size")
    depth = len(folder.parts)
    images = [file.parts[depth:] for file in files if is_image_name(file.name)]
    notes = _note_other_files(files)
    # A folder that only wraps another, as unpacked archives often do.
    while len(tops := {steps[0] for steps in images if len(steps) > 1}) == 1 and _wraps(images, *tops):
        folder, images = folder.joinpath(*tops), [steps[1:] for steps in images]
    if loose := [steps[0] for steps in images if len(steps) == 1]:
        if len(loose) == len(images):
            raise ReplayBenchError(f"{folder}: its images are in no class folders, and no table gives their labels")
        notes.append(f"{len(loose):,} images outside the class folders are not used, such as {loose[0]}")
    images = [steps for steps in images if len(steps) > 1]
    parts = _part_folders(folder, images)
    class_step = 1 if parts else 0
    _refuse_a_level_of_classes_below(folder, images, class_step)
    images.sort(key=lambda steps: parts.get(steps[0], TRAIN))
    y, class_names = numbered([_readable(steps[class_step]) for steps in images])
    for parent in [folder / name for name in parts] or [folder]:
        if empty := [name for name in list_folder(parent)[0] if _readable(name) not in class_names]:
            notes.append(f"folders without images are not classes: {', '.join(map(_readable, empty[:5]))}")
    blocks = decode_files([folder.joinpath(*steps) for steps in images], options.image_size, notes)
    return Reading(folder, blocks, y, class_names, np.array([parts.get(steps[0], TRAIN) for steps in images]), notes)


def _readable(name: str) -> str:
    return composed(name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def _wraps(images: list[_Steps], top: str) -> bool:
    return all(len(steps) > 2 for steps in images) and top.lower() not in PART_WORDS


def _note_other_files(files: list[Path]) -> list[str]:
    others = Counter(file.suffix.lower() or "no extension" for file in files if not is_image_name(file.name))
    listed = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common(5))
    return [f"files that are not readable images are not used: {listed}"] if others else []


def _part_folders(folder: Path, images: list[_Steps]) -> dict[str, int]:
    """The part of each top folder, or nothing if they are classes. A class may be called `train` too."""
    tops = {top: part_in_name(top) for top in dict.fromkeys(steps[0] for steps in images)}
    parts = {top: part for top, part in tops.items() if part is not None}
    nested = {steps[0] for steps in images if len(steps) > 2}
    only_parts = len(parts) == len(tops) and all(top.lower() in PART_WORDS for top in tops)
    if not only_parts and not any(top in nested for top in parts):
        return {}
    if strays := [top for top in tops if top not in parts]:
        raise ReplayBenchError(f"{folder / strays[0]}: lies beside {next(iter(parts))}, but is no part; move it away")
    if len(set(parts.values())) < len(parts):
        raise ReplayBenchError(f"{folder}: several of {', '.join(parts)} name the same part; keep one")
    if unlabelled := next((steps for steps in images if len(steps) == 2), None):
        raise ReplayBenchError(f"{folder.joinpath(*unlabelled)}: is in no class folder, so it has no label")
    return parts


def _refuse_a_level_of_classes_below(folder: Path, images: list[_Steps], class_step: int) -> None:
    """In photo/cat and sketch/cat, or cat/train and dog/train, the upper folders need not be the classes."""
    owners: dict[str, set[str]] = {}
    for steps in images:
        if len(steps) > class_step + 2:
            owners.setdefault(steps[class_step + 1], set()).add(steps[class_step])
    shared = [name for name, classes in owners.items() if len(classes) > 1]
    if len(shared) > 1:
        first, second = sorted(owners[shared[0]])[:2]
        raise ReplayBenchError(
            f"{folder}: both {first} and {second} have a subfolder {shared[0]}, so it is unclear which level holds "
            "the classes; list the images in a CSV with the columns path, label and optionally task and split"
        )
