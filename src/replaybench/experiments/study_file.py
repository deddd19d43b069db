"""Reading a study's TOML file."""

import codecs
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from replaybench.analysis.results import first_problem, refuse_newer_format
from replaybench.errors import ReplayBenchError, unknown_name
from replaybench.training.spec import Spec

_NAMED = files("replaybench.experiments") / "studies"


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class ArmTable(_Table):
    label: str
    settings: dict[str, Any] = {}


class Scale(_Table):
    seeds: int | list[int] | None = None
    settings: dict[str, Any] = {}


class SectionTable(Scale):
    title: str = ""
    grid: dict[str, list[Any]] = {}
    arm: list[ArmTable] = []
    baseline: str | None = None
    controls: bool | None = None
    omega: bool | None = None
    paper: dict[str, dict[str, float]] = {}
    quick: Scale | Literal[False] | None = None


class StudyFile(SectionTable):
    """The top level is a section itself, and gives the defaults of any further ones."""

    format: Literal[1] = 1
    description: str = ""
    section: list[SectionTable] = []


def named_studies() -> dict[str, Path]:
    paths = sorted(Path(str(file)) for file in _NAMED.iterdir() if file.name.endswith(".toml"))
    return {path.stem: path for path in paths}


def study_path(study: str | Path) -> Path:
    named = named_studies()
    if str(study) in named:
        return named[str(study)]
    if not Path(study).is_file() and len(Path(study).parts) <= 1 and not Path(study).suffix:
        raise unknown_name("study", str(study), named)
    return Path(study)


def read_study(path: Path) -> StudyFile:
    try:
        raw = path.read_bytes()
        is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
        stored = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise ReplayBenchError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ReplayBenchError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise ReplayBenchError(f"{path} is not valid TOML: {error}") from error
    refuse_newer_format(stored, path)
    try:
        study = StudyFile.model_validate(stored)
        for table in (study, *study.section):
            _check_settings(table)
        if not (study.section or study.grid or study.arm or study.settings):
            raise ReplayBenchError("it has no [settings], [grid] or [[section]]")
    except ValidationError as error:
        raise ReplayBenchError(f"{path}: {_problem(error)}") from error
    except ReplayBenchError as error:
        raise ReplayBenchError(f"{path}: {error}") from error
    return study


def _check_settings(table: SectionTable) -> None:
    quick = table.quick.settings if table.quick else {}
    for settings in (table.settings, table.grid, quick, *(arm.settings for arm in table.arm)):
        for name in settings:
            if name in ("seed", "seeds"):
                raise ReplayBenchError("seeds go above the first table, as seeds = 20 or seeds = [3, 4]")
            if name not in Spec.model_fields:
                raise unknown_name("setting", name, Spec.model_fields)
    for name, values in table.grid.items():
        if name in table.settings:
            raise ReplayBenchError(f"{name} is in both [settings] and [grid]")
        if not values or any(value in values[:position] for position, value in enumerate(values)):
            raise ReplayBenchError(f"grid.{name} must list one or more different values")


def _problem(error: ValidationError) -> str:
    unknown = next((problem for problem in error.errors() if problem["type"] == "extra_forbidden"), None)
    if unknown is None:
        return first_problem(error)
    key = str(unknown["loc"][-1])
    if key in Spec.model_fields:
        return f"{key} is a setting, so it belongs under [settings] or [grid]"
    return str(unknown_name("key", key, [*StudyFile.model_fields, "label"]))
