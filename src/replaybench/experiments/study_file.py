"""Reading a study's TOML file."""

import math
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from replaybench.analysis.measures import METRICS
from replaybench.analysis.results import first_problem, refuse_newer_format
from replaybench.data.formats.opening import as_text_file
from replaybench.errors import ReplayBenchError, unknown_name
from replaybench.experiments.procedure import Procedure, procedure_from, seed_list
from replaybench.spec import Spec, checked, without_keywords

_NAMED = Path(__file__).with_name("studies")
_FIGURES = (*METRICS, "accuracy_spread", "train_s", "flops")
_MOST_COMBINATIONS = 10_000
_MOST_RUNS = 100_000
_MOST_CHARACTERS = 1_000_000
# tomllib's time and memory grow with the square of a dotted key's length.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}""")
_PRESETS_THAT_BECAME_METHODS = [f"{name}-published" for name in ("er-ace", "der++", "mir", "scr", "aser", "gdumb")]
_SEEDS_HINT = "seeds go above the first table, as seeds = 20 or seeds = [3, 4]"


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class ArmTable(_Table):
    label: str
    settings: dict[str, Any] = {}


class Scale(_Table):
    seeds: int | list[int] | Literal["auto"] | None = None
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
    metric: str | None = None
    within: float | None = None
    tune: dict[str, list[Any]] = {}
    sweep: dict[str, list[Any]] = {}
    bounds: bool | None = None

    @property
    def procedure(self) -> Procedure:
        return procedure_from(
            metric=self.metric, within=self.within, tune=self.tune, sweep=self.sweep, bounds=self.bounds
        )


class StudyFile(SectionTable):
    """The top level is a section itself, and gives the defaults of any further ones."""

    format: Literal[1] = 1
    description: str = ""
    labels: dict[str, str] = {}
    section: list[SectionTable] = []

    def tables(self) -> list[SectionTable]:
        """Each section, with what it inherits from the top level."""
        return [self._inherited_by(table) for table in self.section] or [self]

    def _inherited_by(self, table: SectionTable) -> SectionTable:
        unset = SectionTable.model_fields.keys() - table.model_fields_set - {"title"}
        inherited = {name: getattr(self, name) for name in unset}
        grid = {name: values for name, values in self.grid.items() if name not in table.settings} | table.grid
        return table.model_copy(update=inherited | {"settings": self.settings | table.settings, "grid": grid})


def named_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_NAMED.glob("*.toml"))}


def study_path(study: str | Path) -> Path:
    named = named_studies()
    if str(study) in named:
        return named[str(study)]
    if not Path(study).is_file() and len(Path(study).parts) <= 1 and not Path(study).suffix:
        raise unknown_name("study", str(study), named)
    return Path(study)


def read_study(path: Path) -> StudyFile:
    stored = _parsed(path)
    refuse_newer_format(stored, path)
    try:
        study = StudyFile.model_validate(stored)
        for table in (study, *study.section):
            if math.prod(map(len, (study.grid | table.grid).values())) > _MOST_COMBINATIONS:
                raise ReplayBenchError(f"a grid takes at most {_MOST_COMBINATIONS:,} combinations")
            _check_settings(table, names_code=".py:" in str(stored))
            _check_paper(table)
            table.procedure.refuse_if_set(table.settings)
        refuse_too_many_runs(sum(map(_planned_runs, study.tables())))
        if not (study.section or study.grid or study.arm or study.settings or study.sweep):
            raise ReplayBenchError("it has no [settings], [grid] or [[section]]")
    except ValidationError as error:
        raise ReplayBenchError(f"{path}: {_problem(error)}") from error
    except ReplayBenchError as error:
        raise ReplayBenchError(f"{path}: {error}") from error
    return study


def refuse_too_many_runs(count: int) -> None:
    """Every run is made and checked before the first starts, so a slip of the finger would fill the memory."""
    if count > _MOST_RUNS:
        raise ReplayBenchError(
            f"{count:,} runs are planned, over the limit of {_MOST_RUNS:,}; use fewer seeds, arms or values"
        )


def with_todays_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Files that were written for version 0.1.0 may use names that have since changed."""
    today = dict(settings)
    if today.get("preset") in _PRESETS_THAT_BECAME_METHODS:
        today["method"] = today.pop("preset").removesuffix("-published")
    if today.get("loss") == "er-ace-unseen":
        today["loss"] = "er-ace"
    return today


def _planned_runs(table: SectionTable) -> int:
    """A low estimate: it leaves out controls and bounds, and counts automatic seeds as one."""
    varied = (*table.grid.values(), *table.tune.values(), *table.sweep.values())
    seeds = 1 if table.seeds == "auto" else len(seed_list(10 if table.seeds is None else table.seeds))
    return seeds * max(1, len(table.arm)) * math.prod(map(len, varied))


def _parsed(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream, as_text_file(stream, path, None, "TOML must be saved as UTF-8") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except OSError as error:
        raise ReplayBenchError(f"cannot read {path}: {error.strerror or error}") from error
    if len(text) > _MOST_CHARACTERS:
        raise ReplayBenchError(f"{path} has more than the limit of {_MOST_CHARACTERS:,} characters")
    try:
        if _DEEP_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ReplayBenchError(f"{path} is not valid TOML: {error}{_faulty_line(text, error)}") from error
    except RecursionError:
        raise ReplayBenchError(f"{path} is nested too deeply") from None
    except ValueError:  # Python converts no more than a few thousand digits.
        raise ReplayBenchError(f"{path} holds a number with too many digits") from None


def _faulty_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    """The line is quoted with repr, to show what an editor hides, such as a no-break space from a web page."""
    place = re.search(r"at line (\d+)", str(error))
    lines = text.split("\n")
    return f": {lines[int(place[1]) - 1][:80]!r}" if place else ""


def _is_keyword(name: str) -> bool:
    """Whether it is a hyperparameter of a built-in method."""
    if name in Spec.model_fields:
        return False
    # This loads torch, which reading a study otherwise spares.
    from replaybench.methods.table import METHODS, keywords_of

    return any(name in keywords_of(method) for method in METHODS)


def _check_settings(table: SectionTable, names_code: bool) -> None:
    """If the study names a user's code, an unknown name may be one of its keywords."""
    quick = table.quick.settings if table.quick else {}
    for settings in (table.settings, table.grid, quick, *(arm.settings for arm in table.arm)):
        for name in settings:
            if name in ("seed", "seeds"):
                raise ReplayBenchError(_SEEDS_HINT)
            if name in StudyFile.model_fields:
                raise ReplayBenchError(f"{name} is not a setting; move it above the table that it is in")
            for value in settings[name] if settings is table.grid else [settings[name]]:
                checked(without_keywords({name: value}) if names_code or _is_keyword(name) else {name: value})
    for name, values in table.grid.items():
        if name in table.settings:
            raise ReplayBenchError(f"{name} is in both [settings] and [grid]")
        if not values or any(value in values[:position] for position, value in enumerate(values)):
            raise ReplayBenchError(f"grid.{name} must list one or more different values")


def _check_paper(table: SectionTable) -> None:
    for label, figures in table.paper.items():
        for name, value in figures.items():
            if name not in _FIGURES:
                raise unknown_name("figure", name, _FIGURES)
            if name in METRICS and METRICS[name].is_share and not abs(value) <= 2:  # Omega may pass 1.
                raise ReplayBenchError(f"the paper's {name} of {label} should be a share such as 0.87, not {value:g}")


def _problem(error: ValidationError) -> str:
    unknown = next((problem for problem in error.errors() if problem["type"] == "extra_forbidden"), None)
    if unknown is None:
        first = error.errors()[0]
        # Pydantic names the member of a union that it tried first.
        for key, wanted in (("seeds", 'a count, a list of whole numbers or "auto"'), ("quick", "a table, or false")):
            if first["loc"][-2:-1] == (key,):
                return f"{key} should be {wanted}, not {first['input']!r}"
        return first_problem(error)
    key = str(unknown["loc"][-1])
    if key == "seed":
        return _SEEDS_HINT
    if key in Spec.model_fields:
        return f"{key} is a setting, so it belongs under [settings] or [grid]"
    return str(unknown_name("key", key, [*StudyFile.model_fields, "label"]))
