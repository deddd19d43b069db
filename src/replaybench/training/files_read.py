"""Which files a user's code reads during a run, so that the run is repeated once one of them changes.

Python's audit hooks report every file that Python itself opens. A library that is written in C opens files unseen, so
the paths that the code names count as read too.
"""

import hashlib
import importlib.util
import inspect
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from replaybench.data.cache import cache_folder
from replaybench.files import is_installed

# After a folder's path, these stand for the names in it, and for the names, sizes and times of all files under it.
_NAMES, _TREE = "/*", "/**"
_MOST_FILES_OF_A_FOLDER = 100  # More are recorded as their folder, so that a result stays small.
_OF_THE_SYSTEM = ("/dev", "/etc", "/proc", "/sys")
_OUTPUT = "runs files checkpoints tables figures earlier tensorboard .locks plan.json report.html"
_CREATES = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL

_RECORDING: list["FilesRead"] = []
_IN_HOOK = threading.local()


class FilesRead:
    """Relative paths stay relative, so that a copy of a project is checked against its own files."""

    def __init__(self, out: Path | None = None) -> None:
        self._out = out
        self._first_seen: dict[str, object] = {}
        self._opened: set[str] = set()
        self._may_have_written: set[str] = set()
        self._created: set[str] = set()
        self._adopted: dict[str, str] = {}

    @contextmanager
    def recording(self, named: Iterable[str] | None) -> Iterator[None]:
        """`named` holds the paths that the user's code names. It is None if there is no such code to watch."""
        if named is None:
            yield
            return
        _install_hook()
        self._start = Path.cwd()
        self._ignored = [*map(Path, _OF_THE_SYSTEM), cache_folder().absolute(), *_ours_in(self._out)]
        for path in named:
            self._see(path, _TREE if Path(path).is_dir() else "")
        _RECORDING.append(self)
        try:
            yield
        finally:
            _RECORDING.remove(self)

    def adopt(self, digests: Mapping[str, str]) -> bool:
        """Takes over what was read before a checkpoint, unless any of it has changed."""
        with _unrecorded():
            if changed(digests, self._out):
                return False
        self._adopted |= digests
        return True

    def digests(self) -> dict[str, str]:
        """A digest for each path that was read. What the run itself changed is its output, and is left out."""
        found = dict(self._adopted)
        with _unrecorded():
            intact = [path for path, stamp in self._first_seen.items() if stamp == _stamp(path, self._out)]
            in_folder = Counter(Path(path).parent for path in intact if not path.endswith((_NAMES, _TREE)))
            crowded = {folder for folder, count in in_folder.items() if count > _MOST_FILES_OF_A_FOLDER}
            kept = {f"{Path(path).parent}{_TREE}" if Path(path).parent in crowded else path for path in intact}
            found |= {path: _digest(path, self._out) for path in kept}
        edited = self._opened.difference(intact, self._may_have_written)
        found |= {path: "changed while it was read" for path in edited if Path(path).exists()}
        return dict(sorted(found.items()))

    def note_open(self, path: str, flags: int) -> None:
        if flags & _CREATES:
            self._created.add(self._key(path))
        if flags & (_CREATES | os.O_RDWR):
            self._may_have_written.add(self._key(path))
        if self._key(path) not in self._created and self._see(path, ""):
            self._opened.add(self._key(path))

    def note_listing(self, path: str) -> None:
        self._see(path, _NAMES)

    def _see(self, path: str, suffix: str) -> bool:
        """Notes the path if it is a file or folder of the user's, and returns whether it is."""
        if (key := self._key(path) + suffix) not in self._first_seen:
            whole = Path(path).absolute()
            if is_installed(whole) or _is_hub_token(whole) or any(map(whole.is_relative_to, self._ignored)):
                return False
            # A file that is missing counts too, since the code may do something else once it is there.
            if (stamp := _stamp(key, self._out)) is None and (suffix or whole.exists()):
                return False
            self._first_seen[key] = stamp
        return True

    def _key(self, path: str) -> str:
        return os.path.normpath(path if Path.cwd() == self._start else Path(path).absolute())


def _is_hub_token(path: Path) -> bool:
    """Loading a model reads the user's login. Nothing of it belongs in a result, which may be shared."""
    constants = sys.modules.get("huggingface_hub.constants")
    return any(path == Path(getattr(constants, name, "")) for name in ("HF_TOKEN_PATH", "HF_STORED_TOKENS_PATH"))


def changed(digests: Mapping[str, str], out: Path | None) -> list[str]:
    """The paths that no longer hold what a run read there."""
    paths = (path for path, digest in digests.items() if _digest(path, out) != digest)
    return [path.removesuffix(_TREE).removesuffix(_NAMES) for path in paths]


def _digest(path: str, out: Path | None) -> str:
    stamp = _stamp(path, out)
    return _checksum(Path(path).absolute(), stamp) if isinstance(stamp, tuple) else stamp or "missing"


def _stamp(path: str, out: Path | None) -> tuple[int, ...] | str | None:
    """A value that changes whenever the file or folder does. None if the path does not exist."""
    with suppress(OSError):
        if path.endswith((_NAMES, _TREE)):
            folder = Path(path).parent
            names = (entry.name for entry in folder.iterdir() if entry.absolute() not in _ours_in(out))
            entries = _tree(folder, out) if path.endswith(_TREE) else names
            return hashlib.sha256(repr(sorted(entries)).encode(errors="replace")).hexdigest()
        if Path(path).is_file():
            status = Path(path).stat()
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def _ours_in(out: Path | None) -> list[Path]:
    """What replaybench writes in the output folder. Anything else there may be the user's."""
    return [out / name for name in _OUTPUT.split()] if out else []


def _tree(folder: Path, out: Path | None) -> Iterator[tuple[str, int, int]]:
    ours = _ours_in(out)
    for file in folder.rglob("*"):
        if file.is_file() and not any(map(file.absolute().is_relative_to, ours)):
            status = file.stat()
            yield file.relative_to(folder).as_posix(), status.st_size, status.st_mtime_ns


@lru_cache(maxsize=4096)
def _checksum(path: Path, stamp: tuple[int, ...]) -> str:
    """A checksum of the content, so that saving a file again unchanged repeats no run."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return "unreadable"


@contextmanager
def _unrecorded() -> Iterator[None]:
    before, _IN_HOOK.is_set = getattr(_IN_HOOK, "is_set", False), True
    try:
        yield
    finally:
        _IN_HOOK.is_set = before


@cache
def _install_hook() -> None:
    """This runs only once, since an audit hook cannot be removed."""
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if not _RECORDING or event not in ("open", "os.listdir", "os.scandir") or getattr(_IN_HOOK, "is_set", False):
        return
    if isinstance(arguments[0], int):  # A file that is open already.
        return
    # An error here would be raised by the user's own call.
    with _unrecorded(), suppress(OSError, ValueError):
        path = os.fsdecode(arguments[0] or ".")
        for files in _RECORDING:
            if event != "open":
                if not _is_called_by("importlib"):  # Imports list every folder on the module path.
                    files.note_listing(path)
            elif "__pycache__" in path:
                files.note_open(importlib.util.source_from_cache(path), os.O_RDONLY)
            elif not (path.endswith(".py") and _is_called_by("linecache")):  # A warning shows a line of the script.
                files.note_open(path, arguments[2])


def _is_called_by(package: str) -> bool:
    frame = inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] != package:
        frame = frame.f_back
    return frame is not None
