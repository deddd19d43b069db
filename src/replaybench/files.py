"""Writing files so that a crash, a full disk or a second process leaves them whole."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from replaybench.errors import Interrupted, ReplayBenchError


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


@contextmanager
def held_lock(path: Path, should_stop: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Keeps other processes from `path`. The system releases the lock if this process is killed."""
    lock = FileLock(path.parent / ".locks" / f"{path.name}.lock")
    while not lock.is_locked:
        try:
            Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0.2)
        except Timeout:
            if should_stop():
                raise Interrupted from None
        except OSError as error:
            raise ReplayBenchError(f"cannot write in {path.parent}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()
