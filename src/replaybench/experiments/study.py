"""A study, which every comparison of runs starts as, and how a study file is expanded into one."""

import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from replaybench.data.sources import DATA_SETS
from replaybench.errors import ReplayBenchError, unknown_name
from replaybench.experiments.design import Design
from replaybench.experiments.designer import BOUNDS, CONTENDERS, Designer, Outline, full_label
from replaybench.experiments.procedure import Procedure, seed_list
from replaybench.experiments.study_file import SectionTable, StudyFile, read_study, study_path, with_todays_names
from replaybench.methods.table import METHODS
from replaybench.running.execution import Execution
from replaybench.running.user_parts import is_reference
from replaybench.selection import strategies
from replaybench.spec import Scope, settings_in
from replaybench.training.run import Run

_PROBLEM = settings_in(Scope.SOURCE | Scope.PROBLEM)
_MACHINE, _CODE = settings_in(Scope.MACHINE), settings_in(Scope.CODE)


@dataclass(frozen=True)
class Study:
    """`open_study` reads one from a file, and `compare` and `recommend` build one in memory."""

    title: str
    outlines: list[Outline]
    procedure: Procedure = field(default_factory=Procedure)  # The caller's, for its budget and labels.
    designer: Designer = field(default_factory=Designer)  # It keeps the data that it has read.
    description: str = ""
    file_labels: Mapping[str, str] = field(default_factory=dict)
    overridden: frozenset[str] = frozenset()  # The settings that the caller gave.
    left_out: tuple[Outline, ...] = ()

    def only(self, outlines: list[Outline]) -> "Study":
        others = (outline for outline in self.outlines if outline not in outlines)
        return replace(self, outlines=outlines, left_out=(*self.left_out, *others))

    def design(self) -> Design[Run]:
        sections = [self.designer.section(outline) for outline in self.outlines]
        present = {arm.label for section in sections for arm in section.arms}
        labels = {label: shown for label, shown in self.file_labels.items() if label in present}
        labels |= self.procedure.labels
        return Design(self.title, self.description, sections, budget=self.procedure.budget, labels=labels)

    def checked_design(self, execution: Execution) -> Design[Run]:
        """Refuses whatever is known not to work, before anything trains."""
        design = self.design()
        design.refuse_shard(execution.shard)
        # A setting of the file's may be meant only for sections that are left out.
        excused = {name for outline in self.left_out for name in outline.shared} - self.overridden
        self.designer.check(design.first_runs(), runs_here=execution.dask is None, excused=excused)
        return design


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
    tables = file.tables()
    if quick and not any(table.quick for table in tables):
        raise ReplayBenchError(f"{path} has no [quick] table, so --quick would change nothing")
    if overrides.get("seed") is not None:
        raise ReplayBenchError("a study takes --seeds, not a seed")
    overrides = {name: value for name, value in overrides.items() if value is not None}
    every = {
        outline: table
        for table in tables
        for outline in _outlines(table, path, overrides=overrides, seeds=seeds, quick=quick, asked=procedure)
    }
    known = dict.fromkeys([*(label for outline in every for label in outline.arms), *BOUNDS])
    if unknown := next((label for label in file.labels if label not in known), None):
        raise unknown_name("arm", unknown, known)
    chosen = [outline for outline, table in every.items() if not (quick and table.quick is False)]
    if only is not None:
        chosen = _titled(only, chosen)
    changes = [*overrides, *procedure.tune, *procedure.sweep]
    description, changed = file.description, ", ".join(name for name in changes if name not in _MACHINE)
    if (quick or changed) and any(outline.paper for outline in chosen):
        cause = "This is the quick scale" if quick else f"This run changes {changed}"
        description += f" {cause}, so its figures are not comparable with the paper's."
    return Study(
        title=(file.title or path.stem) + " (quick)" * quick,
        outlines=list(every),
        procedure=procedure,
        description=description.strip(),
        file_labels=file.labels,
        overridden=frozenset(overrides),
    ).only(chosen)


def _titled(text: str, outlines: list[Outline]) -> list[Outline]:
    """A whole title wins over a part of one, so that cifar10 does not bring cifar100."""
    whole = [outline for outline in outlines if text.lower() in outline.title.lower().split(", ")]
    if found := whole or [outline for outline in outlines if text.lower() in outline.title.lower()]:
        return found
    raise unknown_name("section", text, [outline.title for outline in outlines])


def _outlines(
    table: SectionTable, path: Path, overrides: Mapping[str, Any], seeds: Any, quick: bool, asked: Procedure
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
    shared = _for_a_run(stored, path) | dict(overrides)
    # If the grid varies the learner, each value of any other setting is a section, so that each has a fair baseline.
    has_contenders = table.arm or any(name in table.grid for name in CONTENDERS)
    between = [name for name in table.grid if name in _PROBLEM or (has_contenders and name not in CONTENDERS)]
    within = {name: values for name, values in table.grid.items() if name not in between}
    for fixed in _combinations({name: table.grid[name] for name in between}):
        varied = [_possible(settings) for settings in _combinations(within) if settings or not table.arm]
        arms = {_label(settings): _for_a_run(settings, path) for settings in varied}
        for arm in table.arm:
            if arm.label in arms:
                raise ReplayBenchError(f"{path}: two arms are called {arm.label}")
            if key := next((key for key in arm.settings if key in _PROBLEM), None):
                raise ReplayBenchError(f"{path}: {key} changes the problem, so it belongs to a section, not an arm")
            arms[arm.label] = _for_a_run(arm.settings, path)
        data = (every := {**stored, **overrides, **fixed}).get("data", every.get("protocol", "mnist-5k"))
        name = str(data) if isinstance(data, str | os.PathLike) else "data from Python"
        name = table.title if table.title and not isinstance(table, StudyFile) else name
        words = [
            f"{key}={value}" for key, value in fixed.items() if not (key in ("data", "protocol") and value == name)
        ]
        outline = Outline(
            title=", ".join([name, *words]),
            shared=shared | _for_a_run(fixed, path),
            arms=arms,
            seeds=seeds,
            procedure=procedure,
            baseline=table.baseline,
            controls=bool(table.controls),
            omega=table.omega,
            paper=table.paper,
            allows_twins=True,
        )
        if not procedure.sweep:
            yield outline
        for key, values in procedure.sweep.items():
            for value in values:
                swept = {key: value} if asked.sweep else _for_a_run({key: value}, path)
                yield replace(outline, shared=outline.shared | swept).as_column(outline.title, key, value)


def _combinations(grid: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _possible(arm: dict[str, Any]) -> dict[str, Any]:
    """A method that takes no strategy is one arm, however many strategies the grid lists."""
    method = METHODS.get(str(arm.get("method")))
    return {name: value for name, value in arm.items() if name != "select" or method is None or method.takes_a_strategy}


def _label(arm: dict[str, Any]) -> str:
    """A built-in strategy goes by its full name, however the file spells it."""
    select = arm.get("select")
    is_built_in = isinstance(select, str) and not is_reference(select)
    return full_label(arm | {"select": strategies.parse(str(select)).name} if is_built_in else arm)


def _for_a_run(settings: Mapping[str, Any], study: Path) -> dict[str, Any]:
    """A study file's settings as a run takes them. Its paths are relative to the file."""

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

    return {name: located(name, value) for name, value in with_todays_names(settings).items()}
