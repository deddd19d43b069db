"""The replay state in a Hugging Face Trainer's checkpoints. Each process has a file of its own."""

import json
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from replaybench.errors import ReplayBenchError
from replaybench.files import write_atomically
from replaybench.tensor_files import as_bytes


def is_checkpoint(folder: Any, step: int) -> bool:
    return bool(folder) and Path(folder).name == f"{PREFIX_CHECKPOINT_DIR}-{step}"


def last_whole_checkpoint(folder: Path) -> str:
    """The Trainer writes its own state last, so a checkpoint in which that can be read is whole."""
    steps = {}
    for path in folder.glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}"):
        if (step := path.parent.name.removeprefix(f"{PREFIX_CHECKPOINT_DIR}-")).isdecimal():
            steps[int(step)] = path
    for _, path in sorted(steps.items(), reverse=True):
        try:
            json.loads(path.read_bytes())
        except ValueError:
            continue
        return os.fspath(path.parent)
    raise ReplayBenchError(f"cannot resume, since {folder} holds no whole checkpoint")


def write_state(checkpoint: str | os.PathLike[str], process: int, state: Mapping[str, Any]) -> None:
    write_atomically(_file(checkpoint, process), as_bytes(state))


def read_state(checkpoint: str | os.PathLike[str], process: int) -> Mapping[str, Any]:
    if not (path := _file(checkpoint, process)).exists():
        raise ReplayBenchError(
            f"cannot resume, since {path} is missing; to start from this checkpoint's weights, load them instead"
        )
    try:
        state: Mapping[str, Any] = torch.load(path, weights_only=True)
    except (OSError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
        raise ReplayBenchError(f"{path} is damaged") from error
    return state


def _file(checkpoint: str | os.PathLike[str], process: int) -> Path:
    return Path(checkpoint) / f"replay_state_{process}.pt"
