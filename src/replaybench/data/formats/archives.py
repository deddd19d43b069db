"""Tar and zip archives. Only plain files are read, and only inside the archive's own folder."""

import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from replaybench.data.formats.listing import is_litter
from replaybench.data.formats.opening import blaming, open_data
from replaybench.data.limits import MAX_ARCHIVE_MEMBERS, MAX_ARRAY_BYTES, MAX_UNPACKED_BYTES, check_bytes
from replaybench.errors import ReplayBenchError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_EXPECTED = "a tar or zip archive"


def read_members(archive: Path, names: list[str]) -> Iterator[tuple[str, bytes]]:
    """The files of these names, from any folder of the archive, in the archive's order."""
    with blaming(archive, _EXPECTED):
        for member, size, stream in _checked_members(archive):
            if member.name in names:
                check_bytes(f"{archive}: {member}", size, MAX_ARRAY_BYTES)
                yield member.name, stream.read()


def unpack(archive: Path, folder: Path) -> None:
    with blaming(archive, _EXPECTED):
        for member, _, stream in _checked_members(archive):
            (folder / member).parent.mkdir(parents=True, exist_ok=True)
            with (folder / member).open("xb") as file:
                shutil.copyfileobj(stream, file)


def _checked_members(archive: Path) -> Iterator[tuple[PurePosixPath, int, IO[bytes]]]:
    total = 0
    for count, (name, size, stream) in enumerate(_members(archive), 1):
        member = PurePosixPath(name.replace("\\", "/"))
        if member.is_absolute() or ".." in member.parts or any(part[1:2] == ":" for part in member.parts):
            raise ReplayBenchError(f"{archive}: the member {name!r} points outside the archive's folder")
        if count > MAX_ARCHIVE_MEMBERS:
            raise ReplayBenchError(f"{archive}: has more than the limit of {MAX_ARCHIVE_MEMBERS:,} files")
        total += size
        check_bytes(archive, total, MAX_UNPACKED_BYTES)
        if not any(map(is_litter, member.parts)):
            yield member, size, stream


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    with open_data(archive, _EXPECTED) as stream:
        is_zip = stream.read(2) == b"PK"
        stream.seek(0)
        yield from _zip_members(stream) if is_zip else _tar_members(stream, archive)


def _zip_members(stream: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes]]]:
    with zipfile.ZipFile(stream) as archive:
        for entry in archive.infolist():
            if not entry.filename.endswith(("/", "\\")):
                with archive.open(entry) as content:
                    yield _zip_name(entry), entry.file_size, content


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without setting the flag that says so."""
    try:
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename


def _tar_members(stream: IO[bytes], origin: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    with tarfile.open(fileobj=stream, mode="r:*") as archive:
        for entry in archive:
            if entry.isfile() and (content := archive.extractfile(entry)):
                yield entry.name, entry.size, content
            elif not entry.isdir():
                raise ReplayBenchError(f"{origin}: the member {entry.name!r} is a link or a device, not a plain file")
    # Gzip verifies its checksum only at the end of the stream, which tarfile does not reach.
    while stream.read(1 << 20):
        pass
