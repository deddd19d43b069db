"""Expanding a study file into sections of arms."""

import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from replaybench.analysis.plan import Sweep
from replaybench.data.sources import DATA_SETS
from replaybench.errors import ReplayBenchError, unknown_name
from replaybench.experiments.design import ArmDesign, Design, SectionDesign
from replaybench.experiments.designer import BOUNDS, Designer
from replaybench.experiments.procedure import Procedure, seed_list
from replaybench.experiments.study_file import SectionTable, StudyFile, read_study, study_path
from replaybench.methods.table import METHODS
from replaybench.running.user_files import is_reference
from replaybench.selection import strategies
from replaybench.spec import Scope, checked, settings_in, without_keywords

_CONTENDERS = ("preset", "method", "select")
_PROBLEM = settings_in(Scope.SOURCE | Scope.PROBLEM)
_MACHINE, _CODE = settings_in(Scope.MACHINE), settings_in(Scope.CODE)


@dataclass(frozen=True, eq=False)
class Outline:
    """A section as far as it is known without reading any data."""

    title: str
    seeds: Any
    shared: dict[str, Any]
    arms: dict[str, dict[str, Any]]
    table: SectionTable
    procedure: Procedure
    sweep: Sweep | None

    def why_no_data(self, designer: Designer) -> str | None:
        """A named data set that is not here yet is no fault of the study."""
        given = checked(without_keywords(self.shared))
        if (data := given.get("data")) in DATA_SETS:
            try:
                designer.maker.dataset(data, given)
            except ReplayBenchError as reason:
                return str(reason)
        return None

    def section(self, designer: Designer) -> SectionDesign:
        table = self.table
        arms = [
            ArmDesign(label, designer.run_for(self.shared, own, label), table.paper.get(label, {}))
            for label, own in self.arms.items()
        ]
        random = (arm.label for arm in arms if (arm.run.spec.method, arm.run.spec.select) == ("replay", "random"))
        baseline = table.baseline or ("random" if "random" in self.arms else next(random, arms[0].label))
        for label in (baseline, *table.paper):
            if label not in self.arms:
                raise unknown_name("arm", label, self.arms)
        extras = bool(table.controls), table.omega, self.procedure
        return replace(designer.section(self.title, self.seeds, arms, baseline, self.shared, *extras), sweep=self.sweep)


@dataclass(frozen=True)
class Study:
    title: str
    description: str
    outlines: list[Outline]
    procedure: Procedure  # The caller's.
    labels: Mapping[str, str] = field(default_factory=dict)  # The file's.
    overridden: frozenset[str] = frozenset()
    left_out: tuple[Outline, ...] = ()

    def only(self, outlines: list[Outline]) -> "Study":
        others = (outline for outline in self.outlines if outline not in outlines)
        return replace(self, outlines=outlines, left_out=(*self.left_out, *others))

    def design(self, designer: Designer) -> Design:
        designer.excuse({name for outline in self.left_out for name in outline.shared} - self.overridden)
        sections = [outline.section(designer) for outline in self.outlines]
        present = {arm.label for section in sections for arm in section.arms}
        labels = {label: shown for label, shown in self.labels.items() if label in present} | {**self.procedure.labels}
        return Design(self.title, self.description, sections, self.procedure.budget, labels)


def open_study(
    study: str | Path,
    overrides: Mapping[str, Any],
    seeds: Any = None,
    quick: bool = False,
    only: str | None = None,
    procedure: Procedure | None = None,
) -> Study:
    """`overrides`, `seeds` and `procedure` come from the caller, and win over the file."""
    procedure = procedure or Procedure()
    path = study_path(study)
    file = read_study(path)
    tables = [_inheriting(table, file) for table in file.section] or [file]
    if quick and not any(table.quick for table in tables):
        raise ReplayBenchError(f"{path} has no [quick] table, so --quick would change nothing")
    if overrides.get("seed") is not None:
        raise ReplayBenchError("a study takes --seeds, not a seed")
    overrides = {name: value for name, value in overrides.items() if value is not None}
    every = [
        outline for table in tables for outline in _outlines(table, file, path, overrides, seeds, quick, procedure)
    ]
    known = dict.fromkeys([*(label for outline in every for label in outline.arms), *BOUNDS])
    if unknown := next((label for label in file.labels if label not in known), None):
        raise unknown_name("arm", unknown, known)
    chosen = [outline for outline in every if not (quick and outline.table.quick is False)]
    if only is not None:
        chosen = _titled(only, chosen)
    changes = [*overrides, *procedure.tune, *procedure.sweep]
    description, changed = file.description, ", ".join(name for name in changes if name not in _MACHINE)
    if (quick or changed) and any(outline.table.paper for outline in chosen):
        cause = "This is the quick scale" if quick else f"This run changes {changed}"
        description += f" {cause}, so its figures are not comparable with the paper's."
    title = (file.title or path.stem) + " (quick)" * quick
    return Study(title, description.strip(), every, procedure, file.labels, frozenset(overrides)).only(chosen)


def _titled(text: str, outlines: list[Outline]) -> list[Outline]:
    """A whole title wins over a part of one, so that cifar10 does not bring cifar100."""
    whole = [outline for outline in outlines if text.lower() in outline.title.lower().split(", ")]
    if found := whole or [outline for outline in outlines if text.lower() in outline.title.lower()]:
        return found
    raise unknown_name("section", text, [outline.title for outline in outlines])


def _inheriting(table: SectionTable, file: StudyFile) -> SectionTable:
    given = {name: getattr(table, name) for name in table.model_fields_set}
    inherited = {name: getattr(file, name) for name in SectionTable.model_fields if name != "title"}
    grid = {name: values for name, values in file.grid.items() if name not in table.settings} | table.grid
    return table.model_copy(update=inherited | given | {"settings": file.settings | table.settings, "grid": grid})


def _outlines(
    table: SectionTable,
    file: StudyFile,
    path: Path,
    overrides: Mapping[str, Any],
    seeds: Any,
    quick: bool,
    asked: Procedure,
) -> Iterator[Outline]:
    scale = table.quick if quick and table.quick else None
    chosen = (seeds, scale and scale.seeds, table.seeds, 10)
    seed_list(seeds := next(value for value in chosen if value is not None))
    procedure = asked.over(table.procedure)
    procedure.refuse_if_set(overrides)
    for name in (*overrides, *(scale.settings if scale else ()), *procedure.tune, *procedure.sweep):
        if name in table.grid or any(name in arm.settings for arm in table.arm):
            raise ReplayBenchError(f"the study varies {name}, so it cannot be set, tuned or swept for all runs")
    stored = table.settings | (scale.settings if scale else {})
    shared = _located(stored, path) | dict(overrides)
    # With contenders in the grid, every other setting makes a section of its own, so that each has a fair baseline.
    has_contenders = table.arm or any(name in table.grid for name in _CONTENDERS)
    between = [name for name in table.grid if name in _PROBLEM or (has_contenders and name not in _CONTENDERS)]
    within = {name: values for name, values in table.grid.items() if name not in between}
    for fixed in _combinations({name: table.grid[name] for name in between}):
        arms = {
            _label(own): _located(own, path) for own in map(_possible, _combinations(within)) if own or not table.arm
        }
        for arm in table.arm:
            if arm.label in arms:
                raise ReplayBenchError(f"{path}: two arms are called {arm.label}")
            if key := next((key for key in arm.settings if key in _PROBLEM), None):
                raise ReplayBenchError(f"{path}: {key} changes the problem, so it belongs to a section, not an arm")
            arms[arm.label] = _located(arm.settings, path)
        data = {**stored, **overrides, **fixed}.get("data", "mnist-5k")
        name = str(data) if isinstance(data, str | os.PathLike) else "data from Python"
        name = table.title if table is not file and table.title else name
        words = [f"{key}={value}" for key, value in fixed.items() if (key, value) != ("data", name)]
        title, settings = ", ".join([name, *words]), shared | _located(fixed, path)
        if not procedure.sweep:
            yield Outline(title, seeds, settings, arms, table, procedure, None)
        for key, values in procedure.sweep.items():
            for value in values:
                own = {key: value} if asked.sweep else _located({key: value}, path)
                sweep = Sweep(title=f"{title} by {key}", setting=key, value=str(value))
                yield Outline(f"{title}, {key}={value}", seeds, settings | own, arms, table, procedure, sweep)


def _combinations(grid: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _possible(own: dict[str, Any]) -> dict[str, Any]:
    """A method that takes no strategy is one arm, however many strategies the grid lists."""
    method = METHODS.get(str(own.get("method")))
    return {name: value for name, value in own.items() if name != "select" or method is None or method.takes_a_strategy}


def _label(own: Mapping[str, Any]) -> str:
    select = own.get("select")
    if isinstance(select, str) and not is_reference(select):
        select = strategies.parse(select).name
    method = None if select and own.get("method") == "replay" else own.get("method")
    if method in strategies.RECIPES:  # Such as mir, which is a strategy's name too.
        method = f"method {method}"
    words = [f"preset {own['preset']}" if "preset" in own else None, method, select]
    others = [f"{name}={value}" for name, value in own.items() if name not in _CONTENDERS]
    return ", ".join(filter(None, [" ".join(str(word) for word in words if word), *others])) or "all runs"


def _located(settings: Mapping[str, Any], study: Path) -> dict[str, Any]:
    """Paths in a study file are relative to the file."""

    def located(name: str, value: Any) -> Any:
        if not isinstance(value, str) or value.startswith("~"):
            return value
        if name == "root" or (name in _CODE and is_reference(value)):
            return str(study.parent / value)
        if name == "model" and value.startswith("hf:"):
            return "hf:" + located("encoder", value.removeprefix("hf:"))
        if name in ("data", "encoder") and value not in DATA_SETS:
            for paths in ([study.parent / part.strip() for part in parts] for parts in ([value], value.split(","))):
                if all(path.exists() for path in paths):
                    return ",".join(map(str, paths))
        return value

    return {name: located(name, value) for name, value in settings.items()}
