"""HTML pages: filling their templates, and embedding the pictures that runs left."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from replaybench.analysis.arms import ArmRuns
from replaybench.analysis.results import Result
from replaybench.analysis.text import counted, percent


def filled_page(template: str, /, **content: Any) -> str:
    """Every value is escaped, so users' text stays text."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("replaybench.analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"percent": percent, "counted": counted}
    return templates.get_template(template).render(content)


@dataclass(frozen=True)
class Picture:
    uri: str
    width: int
    run: Result


def first_picture(arm: ArmRuns, name: str, folder: Path) -> Picture | None:
    """The picture of the first finished seed that has one, so that nobody chooses the nicest."""
    for run in arm.finished.values():
        if name in run["files"] and (picture := _read_picture(folder, run, name)):
            return picture
    return None


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _read_picture(folder: Path, run: Result, name: str) -> Picture | None:
    try:
        # A result from someone else could name any file, and the page may be shared, so only the folder is read.
        path = (folder / run["files"][name]).resolve()
        if not path.is_relative_to(folder.resolve()) or not path.is_file():
            return None
        content = path.read_bytes()
        with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
            image.load()
            return Picture(data_uri(content, "image/png"), image.width, run)
    except (OSError, ValueError, RuntimeError, SyntaxError, Image.DecompressionBombError):
        return None
