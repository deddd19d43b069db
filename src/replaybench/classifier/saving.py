"""A classifier's file: a NumPy archive of plain arrays, one of which holds a description in JSON."""

import io
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch

from replaybench.classifier.summary import Summary
from replaybench.data.formats.opening import blaming, refuse_impostor
from replaybench.errors import ReplayBenchError
from replaybench.files import write_atomically

_KIND, _FORMAT = "replaybench.IncrementalClassifier", 1


@dataclass(frozen=True)
class Description:
    encoder: str | None
    revision: str | None
    is_folder: bool
    random_features: int | str  # As the user gave it.
    columns: list[str] | None


def write(path: Path, description: Description, summary: Summary) -> None:
    about = {"kind": _KIND, "format": _FORMAT, "is_embedding": summary.is_embedding, "model": asdict(description)}
    arrays = {name: tensor.numpy() for name, tensor in summary.moments.state_dict().items()}
    arrays["products"] = arrays["products"][_lower_half(len(summary.origin))]
    arrays |= {"classes": summary.classes, "origin": summary.origin.numpy(), "residue": summary.residue.numpy()}
    content = io.BytesIO()
    np.savez(content, about=json.dumps(about), **arrays)
    write_atomically(path, content.getvalue())


def read(path: Path) -> tuple[Description, Summary]:
    with blaming(path, "a saved IncrementalClassifier"), path.open("rb") as file:
        refuse_impostor(path, file.read(512))
        file.seek(0)
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:  # Reading checks each array's CRC.
            about = json.loads(archive["about"].item())
            if about["kind"] != _KIND:
                raise ValueError(f"it holds {about['kind']}")
            if about["format"] > _FORMAT:
                raise ReplayBenchError(f"{path}: has format {about['format']}, which needs a newer replaybench")
            arrays = {name: archive[name] for name in archive.files if name != "about"}
        return Description(**about["model"]), _summary_of(arrays, about["is_embedding"])


def _summary_of(arrays: dict[str, np.ndarray], is_embedding: bool) -> Summary:
    inputs, random_features = arrays["frequencies"].shape
    summary = Summary.empty(arrays.pop("classes"), inputs, random_features, is_embedding)
    width = len(summary.origin)
    products, half = np.empty((width, width)), _lower_half(width)
    products[half] = products.T[half] = arrays["products"]
    tensors = {name: torch.from_numpy(array) for name, array in (arrays | {"products": products}).items()}
    origin, residue = tensors.pop("origin").reshape(width), tensors.pop("residue").reshape(width)
    summary.moments.load_state_dict(tensors)
    return replace(summary, origin=origin, residue=residue)


def _lower_half(width: int) -> np.ndarray:
    """The products are symmetric, so the file holds only these of them."""
    return np.tri(width, dtype=bool)
