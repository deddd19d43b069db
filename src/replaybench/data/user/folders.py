"""Image folders: class/*.png or domain/class/*.png, each also under train/ and test/."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaybench.data.dataset import TRAIN, ReadOptions, allow_only
from replaybench.data.formats.images import decode_files, is_image_name
from replaybench.data.formats.listing import composed, list_folder
from replaybench.data.parts import PART_WORDS, part_in_name
from replaybench.data.reading import Reading
from replaybench.data.user.labels import numbered
from replaybench.errors import ReplayBenchError

_Steps = tuple[str, ...]  # The names on the path from the top folder to a file.
_PART = "|".join(PART_WORDS)
_IMAGES = re.compile(rf"(({_PART})[-_ ]?)?(images|imgs)([-_ ]?({_PART}|part[-_ ]?\d+))?", re.IGNORECASE)
_ONE_PART = re.compile(rf"({_PART})[-_ ]?(set|data|image|img|v?\d)?", re.IGNORECASE)

_OTHER_IMAGES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".svg")
_LIST_THEM = "list the images in a CSV with the columns path, label and optionally task and split"


class _Sample(NamedTuple):
    file: Path
    part: int
    folders: _Steps  # The folders above it that may name its domain and class.


def only_holds_images(name: str) -> bool:
    """Whether a folder's name, such as `images`, `train_images` or `test1`, says nothing about a class."""
    return bool(_IMAGES.fullmatch(name) or _ONE_PART.fullmatch(name))


def has_class_folders(folder: Path, files: list[Path]) -> bool:
    """Whether subfolders name classes. Images that a table lists usually lie in one folder, or in one for each part."""
    parents = {file.parent for file in files if is_image_name(file.name)} - {folder}
    return len({parent.name for parent in parents if not only_holds_images(parent.name)}) > 1


def read_image_folder(folder: Path, files: list[Path], options: ReadOptions) -> Reading:
    allow_only(options, f"{folder}, an image folder", "image_size")
    depth = len(folder.parts)
    images = [file.parts[depth:] for file in files if is_image_name(file.name)]
    _refuse_other_images(folder, files)
    notes = _note_other_files(files)
    # Step into a folder that only wraps the data, as unpacked archives often have.
    while len(tops := {steps[0] for steps in images if len(steps) > 1}) == 1 and _wraps(images, *tops):
        folder, images = folder.joinpath(*tops), [steps[1:] for steps in images]
    if loose := [steps[0] for steps in images if len(steps) == 1]:
        notes.append(f"{len(loose):,} images outside the class folders are not used, such as {loose[0]}")
    images = [steps for steps in images if len(steps) > 1]
    if parts := _part_folders(folder, images):
        samples = _labelled_samples(folder, images, parts, notes)
    else:
        samples = _with_inner_parts([_Sample(folder.joinpath(*steps), TRAIN, steps[:-1]) for steps in images])
    if not samples:
        raise ReplayBenchError(f"{folder}: its images are in no class folders, and no table gives their labels")
    samples.sort(key=lambda sample: sample.part)
    class_step = int(_has_domains(folder, samples))
    y, class_names = numbered([_readable(sample.folders[class_step]) for sample in samples])
    blocks = decode_files([sample.file for sample in samples], options.image_size, notes)
    reading = Reading(folder, blocks, y, class_names, np.array([sample.part for sample in samples]), notes)
    if class_step:
        reading.task, reading.task_names = numbered([_readable(sample.folders[0]) for sample in samples])
        notes.append(f"read as <domain>/<class>, so the tasks are {', '.join(reading.task_names[:8])}")
    known = {_readable(name) for steps in {steps[:-1] for steps in images} for name in steps}
    for parent in [folder / name for name in parts] or [folder]:
        if empty := [name for name in map(_readable, list_folder(parent)[0]) if name not in known]:
            notes.append(f"folders without images are not classes: {', '.join(empty[:5])}")
    return reading


def _readable(name: str) -> str:
    return composed(name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def _wraps(images: list[_Steps], top: str) -> bool:
    return all(len(steps) > 2 for steps in images) and top.lower() not in PART_WORDS


def _refuse_other_images(folder: Path, files: list[Path]) -> None:
    """Refuses images in formats that cannot be read, unless a readable one has the same name. They would be lost."""
    others = [file for file in files if file.suffix.lower() in _OTHER_IMAGES and file.parent != folder]
    readable = {file.with_suffix("") for file in files if is_image_name(file.name)} if others else set()
    if lost := [file for file in others if file.with_suffix("") not in readable]:
        more = f" and {len(lost) - 1:,} more" if lost[1:] else ""
        raise ReplayBenchError(f"{lost[0]}{more}: this image format cannot be read; save as PNG or JPEG, or move away")


def _note_other_files(files: list[Path]) -> list[str]:
    others = Counter(file.suffix.lower() or "no extension" for file in files if not is_image_name(file.name))
    listed = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common(5))
    return [f"files that are not readable images are not used: {listed}"] if others else []


def _part_folders(folder: Path, images: list[_Steps]) -> dict[str, int]:
    """The part of each top folder, or nothing if they are classes. A class may be called `train` too."""
    tops = {top: part_in_name(top) for top in dict.fromkeys(steps[0] for steps in images)}
    parts = {top: part for top, part in tops.items() if part is not None}
    nested = {steps[0] for steps in images if len(steps) > 2}
    # Names such as test1 and test2 may be classes, so they count as parts only if two kinds of part are named.
    named_alone = only_holds_images if len(set(parts.values())) > 1 else lambda top: top.lower() in PART_WORDS
    only_parts = len(parts) == len(tops) and all(map(named_alone, tops))
    if not only_parts and not any(top in nested for top in parts):
        return {}
    if strays := [top for top in tops if top not in parts]:
        raise ReplayBenchError(f"{folder / strays[0]}: lies beside {next(iter(parts))}, but is no part; move it away")
    if len(set(parts.values())) < len(parts):
        raise ReplayBenchError(f"{folder}: several of {', '.join(parts)} name the same part; keep one")
    return parts


def _labelled_samples(folder: Path, images: list[_Steps], parts: dict[str, int], notes: list[str]) -> list[_Sample]:
    samples: list[_Sample] = []
    for top in sorted(parts, key=parts.__getitem__):
        found = [_Sample(folder.joinpath(*steps), parts[top], steps[1:-1]) for steps in images if steps[0] == top]
        found = _unwrapped(found, top)
        homes = {sample.folders for sample in found}
        known = {_readable(sample.folders[0]) for sample in samples}
        # A competition's test images have no labels. They lie in the part's folder, or in one such as `unknown`.
        if len(homes) == 1 and not known.intersection(map(_readable, *homes)) and (known or homes == {()}):
            flat = homes
        else:
            flat = {home for home in homes if len(home) == 1 and _IMAGES.fullmatch(home[0])}
        if unused := [sample.file for sample in found if sample.folders in flat]:
            place = unused[0].parent.relative_to(folder)
            notes.append(f"{len(unused):,} images in {place} have no labels, so they are not used")
        found = [sample for sample in found if sample.folders not in flat]
        if unlabelled := next((sample for sample in found if not sample.folders), None):
            raise ReplayBenchError(f"{unlabelled.file}: is in no class folder, so it has no label")
        samples += found
    return samples


def _unwrapped(samples: list[_Sample], top: str) -> list[_Sample]:
    """The samples without the extra folder of train/train/ or train/images/."""
    while len(firsts := {sample.folders[:1] for sample in samples}) == 1 and (first := firsts.pop()):
        if first[0] != top and not (only_holds_images(first[0]) and part_in_name(first[0]) in (None, samples[0].part)):
            break
        samples = [sample._replace(folders=sample.folders[1:]) for sample in samples]
    return samples


def _with_inner_parts(samples: list[_Sample]) -> list[_Sample]:
    """Takes the parts from the second folder, if the layout is like cat/train/ or photo/train/cat/."""
    names = {sample.folders[1] if len(sample.folders) > 1 else "" for sample in samples}
    parts = {name: part for name in names if only_holds_images(name) and (part := part_in_name(name)) is not None}
    if len(set(parts.values())) < len(names) or len(_shared_subfolders(samples, 1)) < 2:
        return samples
    return [_Sample(file, parts[folders[1]], (folders[0], *folders[2:])) for file, _, folders in samples]


def _shared_subfolders(samples: list[_Sample], step: int) -> dict[str, list[str]]:
    """For each folder name at this depth that occurs under several top folders, those top folders."""
    owners: dict[str, set[str]] = {}
    for folders in dict.fromkeys(sample.folders for sample in samples if len(sample.folders) > step):
        owners.setdefault(_readable(folders[step]), set()).add(_readable(folders[0]))
    return {name: sorted(tops) for name, tops in owners.items() if len(tops) > 1}


def _has_domains(folder: Path, samples: list[_Sample]) -> bool:
    """True for photo/cat beside sketch/cat. Subfolders that only one class has just sort that class's images."""
    shared = _shared_subfolders(samples, 1)
    if len(shared) < 2:
        # In amazon/images/mug the class is last, but in cat/images/night it is first, so this is ambiguous.
        if shared and len(deeper := _shared_subfolders(samples, 2)) > 1:
            raise ReplayBenchError(
                f"{folder}: the classes may be its top folders, or {next(iter(deeper))} and its like; "
                f"move those up to <domain>/<class>, or {_LIST_THEM}"
            )
        return False
    names = {_readable(sample.folders[1]) if len(sample.folders) > 1 else "" for sample in samples}
    # One subfolder called `train` may be a class. Both `train` and `test`, or any `images`, are not.
    no_classes = sum(map(only_holds_images, names)) > 1 or any(map(_IMAGES.fullmatch, names))
    if no_classes or "" in names or 2 * len(shared) < len(names):
        name, (first, second, *_) = next(iter(shared.items()))
        raise ReplayBenchError(
            f"{folder}: both {first} and {second} have a subfolder {name}, so it is unclear which level holds "
            f"the classes; {_LIST_THEM}"
        )
    return True
