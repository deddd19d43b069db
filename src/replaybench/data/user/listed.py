"""Finding the image files that a table lists, in the folders beside it, as competitions ship them."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from replaybench.data.dataset import TRAIN
from replaybench.data.formats.images import is_image_name
from replaybench.data.formats.listing import composed, decomposed, list_folder
from replaybench.data.parts import part_in_name
from replaybench.data.reading import Reading
from replaybench.data.user.folders import only_holds_images
from replaybench.errors import ReplayBenchError

_SAMPLED_CELLS = 20


def names_images(table: Path, cells: Sequence[str]) -> bool:
    """Whether most of the first cells name images beside the table, if only without their extension."""
    search, first = _Search(table), cells[:_SAMPLED_CELLS]
    return 2 * sum(bool(search.matches(str(cell), search.folders)) for cell in first) > len(first)


def image_files(table: Path, cells: Sequence[str], parts: np.ndarray, where: Callable[[int], str]) -> list[Path]:
    """Each row's file. Its part decides between train/1.png and test/1.png."""
    names = [str(cell).replace("\\", "/") for cell in cells]
    for base in (table.parent, table.parent / "images", table.parent / table.name.partition(".")[0]):
        if _existing(base, names[0]) and all(exact := [_existing(base, name) for name in names]):
            return list(filter(None, exact))
    search, stated = _Search(table), part_in_name(table.name)
    homes: dict[int, list[Path]] = {}
    files = []
    for row, name in enumerate(names):
        part = int(parts[row]) if stated is None else stated
        if part not in homes:
            of_part = [folder for folder, its_part in search.folders.items() if its_part in (None, part)]
            homes[part] = of_part if search.matches(name, of_part) else list(search.folders)
        found = search.matches(name, homes[part])
        if not found:
            advice = "; to use the table's numbers as features instead, remove this column" if row == 0 else ""
            raise ReplayBenchError(f"{where(row)}: there is no image {name!r} in or below {table.parent}{advice}")
        if len(found) > 1:
            raise ReplayBenchError(f"{where(row)}: {name!r} may be {found[0]} or {found[1]}; give its whole path")
        files += found
    return files


def take_parts_from_folders(reading: Reading, root: Path) -> None:
    """Where a table states no parts but its images lie in train/ and test/, those are the parts."""
    if not reading.linked or (reading.part != TRAIN).any() or any(role == "split" for _, role in reading.columns):
        return
    by_folder = {folder: _part_of(folder, root) for folder in {file.parent for file in reading.linked}}
    named = set(by_folder.values()) - {None}
    if TRAIN in named and len(named) > 1:
        reading.part = np.array([by_folder[file.parent] or TRAIN for file in reading.linked], np.int8)
        reading.notes.append("the parts follow the images' folders")


def _part_of(folder: Path, root: Path) -> int | None:
    steps = Path(os.path.relpath(folder, root)).parts if folder.anchor == root.anchor else ()
    return next((part for step in steps if (part := part_in_name(step)) is not None), None)


def _existing(base: Path, name: str) -> Path | None:
    spellings = (base / name, base / decomposed(name))
    return next(filter(os.path.isfile, spellings), None)  # Path.is_file raises on a name that is too long.


def _listed(folder: Path) -> tuple[list[str], list[str]]:
    readable = os.path.isdir(folder) and os.access(folder, os.R_OK)  # noqa: PTH112 (as in _existing)
    return list_folder(folder) if readable else ([], [])


class _Search:
    """Looks for images in the table's folder, its subfolders, and folders like train/ or images/ inside those."""

    def __init__(self, table: Path) -> None:
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self.folders: dict[Path, int | None] = {table.parent: None}  # Each with the part that its path names.
        for name in list_folder(table.parent)[0]:
            folder, part = table.parent / name, part_in_name(name)
            self.folders[folder] = part
            for inner in _listed(folder)[0]:
                if only_holds_images(inner) or inner == name:
                    self.folders[folder / inner] = part_in_name(inner) if part is None else part

    def matches(self, cell: str, folders: Iterable[Path]) -> list[Path]:
        above, slash, name = cell.replace("\\", "/").rpartition("/")
        homes = dict.fromkeys(folder / (above + slash) if slash else folder for folder in folders)
        return [file for home in homes for file in self._listing(home).get(composed(name), ())]

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        """A folder's images by their names, with and without the extension."""
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            for name in filter(is_image_name, _listed(folder)[1]):
                for key in (name, name.rpartition(".")[0]):
                    listing.setdefault(composed(key), []).append(folder / name)
        return self._listings[folder]
