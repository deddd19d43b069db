"""Listing folders in a fixed order, without the litter of operating systems."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from replaybench.errors import explaining_os_errors

_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def composed(text: str) -> str:
    """macOS stores an accented letter as two code points, other systems as one."""
    return unicodedata.normalize("NFC", text)


def decomposed(text: str) -> str:
    return unicodedata.normalize("NFD", text)


def list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """The names of the subfolders and of the files."""
    with explaining_os_errors("read", folder), os.scandir(folder) as scan:
        entries = sorted((e for e in scan if not is_litter(e.name)), key=lambda entry: composed(entry.name))
        return [e.name for e in entries if e.is_dir()], [e.name for e in entries if not e.is_dir()]


def files_under(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:  # A link back to a folder above.
        return
    folders, files = list_folder(folder)
    yield from (folder / name for name in files)
    for name in folders:
        yield from files_under(folder / name, (*ancestors, real))
