"""Writing a report's files without losing the earlier report."""

import hashlib
import itertools
import logging
import re
from collections.abc import Mapping
from pathlib import Path

from replaybench.analysis.plan import Plan
from replaybench.errors import ReplayBenchError
from replaybench.files import write_atomically

PAGE, RUNS = "report.html", "tables/runs.csv"
# Only files with these names are a report's. Any others in its folders are the user's, and stay where they are.
_KINDS = "results|metrics|controls|tuning|replay|sweep|differences|tradeoff|stream|matrices|compute|classes|ages"
_EXPORT = re.compile(rf"{RUNS}|(tables|figures)/\d\d+-([a-z0-9-]+-)?({_KINDS})\.(csv|md|tex|svg|pdf)")
_QUESTION = re.compile(rb'<meta name="question" content="\w+">')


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
        old = [*filter(_EXPORT.fullmatch, present), *[PAGE] * (folder / PAGE).exists()]
        if old and not _is_superseded(folder, old, new):
            _set_aside(folder, old)
    except OSError as error:
        raise ReplayBenchError(f"cannot keep the earlier report in {folder}: {error.strerror}") from error
    for name, content in new.items():
        write_atomically(folder / name, content)


def _is_superseded(folder: Path, old: list[str], new: Mapping[str, bytes]) -> bool:
    """Whether the new report asks the same question, of the same results and perhaps more."""
    if not {PAGE, RUNS} <= set(old) <= new.keys():
        return False
    is_same_question = _QUESTION.findall((folder / PAGE).read_bytes()) == _QUESTION.findall(new[PAGE])
    return is_same_question and set((folder / RUNS).read_bytes().splitlines()) <= set(new[RUNS].splitlines())


def _set_aside(folder: Path, names: list[str]) -> None:
    aside = next(path for number in itertools.count(1) if not (path := folder / "earlier" / str(number)).exists())
    for name in names:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(aside / name)
    logging.getLogger("replaybench").info("the earlier report is now in %s", aside)
