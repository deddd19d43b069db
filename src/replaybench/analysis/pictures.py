"""The pictures that runs left in the output folder, ready to embed."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from replaybench.analysis.results import Result
from replaybench.analysis.summary import ArmSummary


@dataclass(frozen=True)
class Picture:
    uri: str
    width: int
    run: Result


def first_picture(arm: ArmSummary, name: str, folder: Path) -> Picture | None:
    """The picture of the first finished seed that has one, so that nobody chooses the nicest."""
    for run in arm.finished.values():
        if name in run["files"] and (picture := _read(folder, run, name)):
            return picture
    return None


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _read(folder: Path, run: Result, name: str) -> Picture | None:
    try:
        # Results may come from someone else and the page goes to someone else, so nothing outside the folder gets in.
        path = (folder / run["files"][name]).resolve()
        if not path.is_relative_to(folder.resolve()) or not path.is_file():
            return None
        content = path.read_bytes()
        with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
            image.load()
            return Picture(data_uri(content, "image/png"), image.width, run)
    except (OSError, ValueError, RuntimeError, SyntaxError, Image.DecompressionBombError):
        return None
