"""The files of a saved model: a description in JSON, and tensors that load without running code."""

import hashlib
import io
import json
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from replaybench.data.formats.opening import blaming
from replaybench.data.intake import Intake, ModelReference
from replaybench.errors import ReplayBenchError
from replaybench.tensor_files import as_bytes

FORMAT = 1
DESCRIPTION, WEIGHTS, CLASS_MEANS, EXTRAS = "model.json", "model.pt", "class-means.pt", "extras.pt"
PRETRAINED = "pretrained"  # The folder that transformers or PEFT opens.


class NewerModel(ReplayBenchError):
    pass


class SavedTask(BaseModel):
    name: str
    classes: list[int]


class UsersPart(BaseModel):
    keywords: dict[str, Any]
    is_needed: bool  # The model cannot predict without it.


class Description(BaseModel):
    format: int = FORMAT
    target: str
    names: list[str]  # Of the classes, quantities or tags.
    tasks: list[SavedTask]
    seen_classes: list[int]
    intake: Intake
    input_shape: tuple[int, ...]  # As the network takes a sample.
    outputs: int | None
    settings: dict[str, Any]
    method_keywords: dict[str, Any]  # A built-in method's hyperparameters.
    users_parts: dict[str, UsersPart]  # By the setting that named each.
    base: ModelReference | None  # What an `hf:` model was fine-tuned from.
    whole_copy: str | None  # The revision of the folder `pretrained`, if that can stand in for the base.
    checksums: dict[str, str]  # Of the files of tensors.


def read_description(folder: Path) -> Description:
    path = folder / DESCRIPTION
    with blaming(path, "a saved model's description"):
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise NewerModel(f"{path}: has format {stored['format']}, which needs a newer replaybench")
        return Description.model_validate(stored)


def checksum_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def as_file(values: dict[str, Any]) -> bytes:
    on_host = {name: value.cpu().contiguous() if torch.is_tensor(value) else value for name, value in values.items()}
    return as_bytes(on_host)


def read_tensors(folder: Path, name: str, description: Description, device: torch.device) -> Any:
    with blaming(folder / name, "a file of tensors"):
        content = (folder / name).read_bytes()
        if checksum_of(content) != description.checksums[name]:
            raise ReplayBenchError(f"{folder / name}: is damaged, or is not the file that was saved with {DESCRIPTION}")
        return torch.load(io.BytesIO(content), device, weights_only=True)
