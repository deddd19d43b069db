"""Tensors and plain data as a file's bytes, and a cache of them that processes share."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from replaybench.errors import ReplayBenchError
from replaybench.files import held_lock, pause, write_atomically


def as_bytes(state: object) -> bytes:
    torch.save(state, content := io.BytesIO())
    return content.getvalue()


def cached(path: Path, make: Callable[[], object], wait: Callable[[], None] = pause) -> Any:
    """The file's content, made first if it is missing. `wait` is called while another process is making it."""
    if not path.exists():
        with held_lock(path, wait):
            if not path.exists():  # Another process may have made it while this one waited.
                write_atomically(path, as_bytes(make()))
    try:
        return torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        raise ReplayBenchError(f"{path} is damaged; delete it to make it again") from error
