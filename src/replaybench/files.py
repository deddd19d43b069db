"""Writing files that survive a crash, a full disk or a second process, and telling users' files from libraries'."""

import os
import site
import sysconfig
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from replaybench.errors import ReplayBenchError


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ReplayBenchError(f"cannot write {path}: {error.strerror}") from error


def pause() -> None:
    time.sleep(0.05)


@contextmanager
def held_lock(path: Path, wait: Callable[[], None] = pause) -> Iterator[None]:
    """Locks `path` against other runs, and calls `wait` while one of them holds it. A killed process leaves no lock."""
    lock = FileLock(path.parent / ".locks" / f"{path.name}.lock")
    while not _acquired(lock, path):
        wait()
    try:
        yield
    finally:
        lock.release()


def _acquired(lock: BaseFileLock, path: Path) -> bool:
    try:
        Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        return False
    except OSError as error:
        raise ReplayBenchError(f"cannot write in {path.parent}: {error.strerror}") from error
    return True


def is_installed(file: Path) -> bool:
    """Whether it belongs to Python, to a library or to replaybench, and so not to the user."""
    return "site-packages" in file.parts or "dist-packages" in file.parts or any(map(file.is_relative_to, _libraries()))


@cache
def _libraries() -> list[str | Path]:
    return [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), Path(__file__).parent]
