"""A plan says which runs are compared with which: sections of arms, each arm one setting over several seeds."""

import json
from collections import Counter
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from replaybench.analysis.results import Folder, first_problem, refuse_newer_format
from replaybench.errors import ReplayBenchError
from replaybench.spec import Control, Scope, settings_in

# Runs that differ in one of these solve different problems, so their accuracies are never compared.
PROBLEM_SETTINGS = settings_in(Scope.PROBLEM)


class Arm(BaseModel):
    model_config = ConfigDict(extra="forbid")

    label: str
    runs: list[str]
    paper: dict[str, float] = {}
    explains: str | None = None
    control: Control | None = None


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid")

    title: str
    baseline: str | None = None
    arms: list[Arm]

    @model_validator(mode="after")
    def _labels_resolve(self) -> Self:
        for (label, _), count in Counter((arm.label, arm.explains) for arm in self.arms).items():
            if count > 1:
                raise ValueError(f"two arms are labelled {label!r}")
        strategies = {arm.label for arm in self.arms if arm.explains is None}
        for name in [self.baseline, *(arm.explains for arm in self.arms)]:
            if name is not None and name not in strategies:
                raise ValueError(f"no strategy is labelled {name!r}")
        return self


class Plan(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    title: str
    description: str = ""
    command: str = ""
    sections: list[Section]

    def run_ids(self) -> set[str]:
        return {run for section in self.sections for arm in section.arms for run in arm.runs}


def read_plan(folder: Folder) -> Plan | None:
    path = Path(folder, "plan.json")
    remedy = "repeat the command that wrote it, or report with --all"
    try:
        stored = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ReplayBenchError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ReplayBenchError(f"{path} is damaged (not valid JSON); {remedy}") from error
    refuse_newer_format(stored, path)
    try:
        return Plan.model_validate(stored)
    except ValidationError as error:
        raise ReplayBenchError(f"{path} is damaged ({first_problem(error)}); {remedy}") from error
