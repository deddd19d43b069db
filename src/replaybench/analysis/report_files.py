"""A report and its folder: reading the pictures that runs left, and writing without losing the earlier report."""

import base64
import hashlib
import io
import itertools
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from replaybench.analysis.arms import ArmRuns
from replaybench.analysis.plan import Plan
from replaybench.analysis.results import Result
from replaybench.errors import ReplayBenchError
from replaybench.files import write_atomically

_PAGE, _RUNS = "report.html", "tables/runs.csv"
# Only files with these names are a report's. Any others in its folders are the user's, and stay where they are.
_KINDS = "results|metrics|controls|tuning|replay|sweep|differences|tradeoff|stream|matrices|compute|classes|ages"
_EXPORT = re.compile(rf"{_RUNS}|(tables|figures)/\d\d+-([a-z0-9-]+-)?({_KINDS})\.(csv|md|tex|svg|pdf)")
_QUESTION = re.compile(rb'<meta name="question" content="\w+">')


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


def question_of(plan: Plan) -> str:
    """A hash of what the plan compares. It stays the same as runs are added."""
    sections = [
        (section.title, section.metric, section.within, section.baseline, [arm.label for arm in section.arms])
        for section in plan.sections
    ]
    return hashlib.sha256(repr((plan.title, sections)).encode(errors="replace")).hexdigest()[:16]


def replace_report(folder: Path, files: Mapping[str, bytes | str]) -> None:
    """The earlier report moves to `earlier/N`, unless the new one only adds to it."""
    new = {name: text.encode(errors="replace") if isinstance(text, str) else text for name, text in files.items()}
    try:
        present = (
            path.relative_to(folder).as_posix() for path in [*folder.glob("tables/*"), *folder.glob("figures/*")]
        )
        old = [*filter(_EXPORT.fullmatch, present), *[_PAGE] * (folder / _PAGE).exists()]
        if old and not _is_superseded(folder, old, new):
            _set_aside(folder, old)
    except OSError as error:
        raise ReplayBenchError(f"cannot keep the earlier report in {folder}: {error.strerror}") from error
    for name, content in new.items():
        write_atomically(folder / name, content)


def _is_superseded(folder: Path, old: list[str], new: Mapping[str, bytes]) -> bool:
    """Whether the new report asks the same question, of the same results and perhaps more."""
    if not {_PAGE, _RUNS} <= set(old) <= new.keys():
        return False
    is_same_question = _QUESTION.findall((folder / _PAGE).read_bytes()) == _QUESTION.findall(new[_PAGE])
    return is_same_question and set((folder / _RUNS).read_bytes().splitlines()) <= set(new[_RUNS].splitlines())


def _set_aside(folder: Path, names: list[str]) -> None:
    aside = next(path for number in itertools.count(1) if not (path := folder / "earlier" / str(number)).exists())
    for name in names:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(aside / name)
    logging.getLogger("replaybench").info("the earlier report is now in %s", aside)
