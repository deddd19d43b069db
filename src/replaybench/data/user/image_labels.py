"""Whether a folder's images get their labels from a table or from the names of their folders."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from replaybench.data.dataset import TRAIN, ReadOptions
from replaybench.data.entities import NO_GROUPS, ONLY_COPIES
from replaybench.data.formats.images import Decoding, is_image_name
from replaybench.data.formats.opening import open_data
from replaybench.data.formats.table import plain_name
from replaybench.data.parts import part_in_name
from replaybench.data.reading import Reading
from replaybench.data.user.columns import LABEL_NAMES
from replaybench.data.user.data_files import JSON_SUFFIXES, PLAIN_SUFFIXES, may_hold_data, read_data_files
from replaybench.data.user.folders import has_class_folders, read_image_folder
from replaybench.errors import ReplayBenchError

_FOLDERS = "folders"  # As `label_column`, the names of the images' folders.
_OR_FOLDERS = f"to go by the folders' names alone, use --set label_column={_FOLDERS}"
_NAMES_LABELS = re.compile("metadata|label|annotation", re.IGNORECASE)
_PACKED_SUFFIXES = (".parquet", ".xlsx")
_SEARCHED_BYTES = 1 << 16


def read_folder_with_images(folder: Path, files: list[Path], options: ReadOptions) -> Reading:
    if options.label_column == _FOLDERS:
        return read_image_folder(folder, files, replace(options, label_column=None))
    images = [file for file in files if is_image_name(file.name)]
    tables = _tables(files, images)
    if has_class_folders(folder, files):
        stems, homes = {image.stem for image in images}, {image.parent.name for image in images}
        listing = [table for table in tables if _may_list(table, stems, len(homes))]
        return _beside_class_folders(folder, files, listing, options)
    if not tables:
        return read_image_folder(folder, files, options)
    reading = read_data_files(folder, tables, options)
    if reading.linked:
        _note_unlisted(reading, images)
    elif reading.columns and all(role != "image" for _, role in reading.columns):
        _leave_out_images(folder, reading, len(images), options)
    return reading


def _tables(files: list[Path], images: list[Path]) -> list[Path]:
    """The files that may be tables. Text and JSON files beside images are usually notes, or describe one image."""
    stems = {image.stem for image in images}
    found = [file for file in files if may_hold_data(file)]
    return [
        file
        for file in found
        if not file.name.lower().endswith(PLAIN_SUFFIXES + JSON_SUFFIXES)
        or (_names_labels_or_part(file) and file.stem not in stems)
    ]


def _names_labels_or_part(table: Path) -> bool:
    return bool(_NAMES_LABELS.search(table.name)) or part_in_name(table.name) is not None


def _may_list(table: Path, stems: set[str], folder_count: int) -> bool:
    """Whether a file mentions the images.

    It is searched as text, since even one that fails to parse may hold labels.
    """
    if table.name.lower().endswith((".npz", *_PACKED_SUFFIXES)):
        return table.name.lower().endswith(_PACKED_SUFFIXES)
    with open_data(table, "a table") as stream:
        # UTF-16 has zero bytes between its letters.
        start = stream.read(_SEARCHED_BYTES).replace(b"\0", b"").decode(errors="replace")
    words = set(re.split(r"""[\s,;:"'/\\|{}\[\]]+""", start))
    # Images may be named by numbers, and a list of classes numbers those too, so more matches than classes are needed.
    return any(map(is_image_name, words)) or len(words & stems) > folder_count


def _beside_class_folders(folder: Path, files: list[Path], listing: list[Path], options: ReadOptions) -> Reading:
    names_group = options.group_column not in (None, NO_GROUPS, ONLY_COPIES)
    is_asked_for = bool(options.label_column or options.task_column or options.classless_target or names_group)
    by_table = _read_listing(folder, listing, options, is_asked_for)
    if by_table is None:
        return read_image_folder(folder, files, options)
    images = [file for file in files if is_image_name(file.name)]
    if is_asked_for:
        return _note_unlisted(by_table, images)
    # The other options apply only to a table.
    options = ReadOptions(image_size=options.image_size, group_column=options.group_column)
    labels = [name for name, role in by_table.columns if role == "label"]
    is_called_label = len(labels) > 1 or plain_name(labels[0]) in LABEL_NAMES
    if not is_called_label and 2 * len(by_table.class_names) > len(by_table.y):
        # Most rows differ, so these are captions and not classes.
        return read_image_folder(folder, files, options)
    try:
        by_folders = read_image_folder(folder, files, options)
    except ReplayBenchError:
        return _note_unlisted(by_table, images)

    same_labels, same_parts = _agreement(by_table, by_folders)
    if same_labels and same_parts and not _says_more(by_table):
        return by_folders
    is_whole = set(_files_of(by_folders)) <= set(by_table.linked)
    is_metadata = all(table.name.lower().startswith("metadata.") for table in listing)
    if is_whole and (same_labels or (is_metadata and is_called_label)):
        by_table.notes.append(f"the labels are from {_name_of(by_table, listing)}, and not from the folders' names")
        return _note_unlisted(by_table, images)
    clash = "other labels than their folders' names" if not same_labels else "parts, tasks or groups"
    raise ReplayBenchError(
        f"{folder}: {_name_of(by_table, listing)} gives {'the' if is_whole else 'some of the'} images {clash}; "
        f"to go by it, use --set label_column={','.join(labels)!r}; {_OR_FOLDERS}"
    )


def _read_listing(folder: Path, listing: list[Path], options: ReadOptions, is_asked_for: bool) -> Reading | None:
    """None if no table gives the images labels. One whose name promises labels or parts is never passed over."""
    promising = list(filter(_names_labels_or_part, listing))
    if not listing:
        return None
    try:
        reading = read_data_files(folder, promising or listing, options)
    except ReplayBenchError as error:
        if not promising and not is_asked_for:
            return None
        raise ReplayBenchError(f"{error}; or, {_OR_FOLDERS}") from error
    if not reading.linked and promising and not promising[0].name.lower().endswith(_PACKED_SUFFIXES):
        raise ReplayBenchError(
            f"{promising[0]}: mentions the images, but no column holds their paths; add one, or, {_OR_FOLDERS}"
        )
    return reading if reading.linked else None


def _name_of(reading: Reading, listing: list[Path]) -> str:
    """The table's file name for messages. A reading of several tables has their folder as its origin."""
    return next((table for table in listing if table == reading.origin), listing[0]).name


def _files_of(by_folders: Reading) -> list[Path]:
    assert isinstance(by_folders.blocks, Decoding)
    return [picture for picture in by_folders.blocks.pictures() if isinstance(picture, Path)]


def _agreement(by_table: Reading, by_folders: Reading) -> tuple[bool, bool]:
    """Whether the table agrees with the folders on the classes, even under other names, and whether on the parts."""
    row_of = {file: row for row, file in enumerate(_files_of(by_folders))}
    shared = np.array([file in row_of for file in by_table.linked])
    rows = [row_of[file] for file in by_table.linked if file in row_of]
    pairs = {
        (by_table.class_names[listed], by_folders.class_names[named])
        for listed, named in set(zip(by_table.y[shared], by_folders.y[rows], strict=True))
    }
    is_one_to_one = len(pairs) == len({listed for listed, _ in pairs}) == len({named for _, named in pairs})
    is_swapped = any(listed != named and listed in by_folders.class_names for listed, named in pairs)
    same_parts = (by_table.part == TRAIN).all() or (by_table.part[shared] == by_folders.part[rows]).all()
    return is_one_to_one and not is_swapped, bool(same_parts and shared.all())


def _says_more(by_table: Reading) -> bool:
    """Whether the table tells more than folders can: tasks, levels, or which images are of one entity."""
    known = [codes[codes >= 0] for codes in by_table.identifiers.values()]
    links_rows = any(len(by_table.class_names) < len(np.unique(codes)) < len(codes) for codes in known)
    return by_table.task is not None or by_table.level is not None or links_rows


def _note_unlisted(reading: Reading, images: list[Path]) -> Reading:
    listed = set(reading.linked)
    if unlisted := [image for image in images if image not in listed]:
        reading.notes.append(f"{len(unlisted):,} images are in no table and are not used, such as {unlisted[0].name}")
    return reading


def _leave_out_images(folder: Path, reading: Reading, count: int, options: ReadOptions) -> None:
    """Notes that the images are unused. If there is one for most rows they may be the samples, so that is refused."""
    if 2 * count > len(reading.y) and not (options.text_column or options.feature_columns):
        raise ReplayBenchError(
            f"{folder}: holds {count:,} images, and a table with samples of its own; give the table's file to use "
            "those, or, if one of its columns names the images, --image-size N to use them"
        )
    reading.notes.append(f"the folder's {count:,} images are not used")
