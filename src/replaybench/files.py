"""Writing files so that a crash or a full disk leaves the old content whole."""

import os
import uuid
from pathlib import Path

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
