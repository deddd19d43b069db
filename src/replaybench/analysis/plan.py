"""A plan says which runs are compared with which: sections of arms, each arm one setting over several seeds."""

import itertools
import json
import logging
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from replaybench.analysis.measures import METRICS, RENAMED_IN_FORMAT_3, Metric, metric_for, metric_named
from replaybench.analysis.results import AnyPath, first_problem, refuse_newer_format
from replaybench.errors import ReplayBenchError, unknown_name
from replaybench.spec import Control

FORMAT = 3
DEFAULT_WITHIN = 1.0
_REMEDY = "repeat the command that wrote it, or report with --all"


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Trial(_Part):
    settings: dict[str, Any]
    runs: list[str]


class Tuning(_Part):
    """The runs on validation data from which an arm's settings were chosen."""

    metric: Annotated[str, AfterValidator(lambda name: metric_named(name).name)]
    trials: list[Trial]


class Sweep(_Part):
    """Marks a section as one column of a sweep's table, in which `setting` has this `value`."""

    title: str
    setting: str
    value: str

    def __str__(self) -> str:
        return f"{self.setting}={self.value}"


class Arm(_Part):
    """One set of settings, with a run for each seed."""

    label: str
    runs: list[str]
    paper: dict[str, float] = {}  # Published figures, by metric.
    explains: str | None = None  # For a control, the label of its strategy.
    control: Control | None = None
    bound: bool = False  # A bound is shown for scale, and is not tested.
    tuning: Tuning | None = None


class Section(_Part):
    """Arms that are compared with one baseline."""

    title: str
    baseline: str | None = None
    arms: list[Arm]
    metric: str = "accuracy"
    higher_is_better: bool | None = None  # Set only for a metric from the user's own training.
    within: float = Field(default=DEFAULT_WITHIN, ge=0, allow_inf_nan=False)
    sequential: bool = False  # Whether the number of seeds depended on the results.
    sweep: Sweep | None = None

    @property
    def measure(self) -> Metric:
        if self.higher_is_better is None:
            return METRICS[self.metric]
        return Metric(self.metric, self.metric, self.higher_is_better, "user")

    @property
    def strategies(self) -> list[str]:
        """The labels of the arms that are not controls."""
        return [arm.label for arm in self.arms if arm.explains is None]

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        if self.higher_is_better is None:
            self.metric = metric_named(self.metric).name
        for (label, _), count in Counter((arm.label, arm.explains) for arm in self.arms).items():
            if count > 1:
                raise ValueError(f"two arms are labelled {label!r}")
        for name in [self.baseline, *(arm.explains for arm in self.arms)]:
            if name is not None and name not in self.strategies:
                raise ValueError(f"no strategy is labelled {name!r}")
        return self


class Plan(_Part):
    format: Literal[1, 2, 3] = 3  # Format 1 lacks some keys, and their defaults are right for it.
    title: str
    description: str = ""
    command: str = ""
    sections: list[Section]

    @model_validator(mode="after")
    def _upgraded(self) -> Self:
        for section in self.sections:
            if self.format < 3 and not section.measure.is_users:
                section.metric = RENAMED_IN_FORMAT_3.get(section.metric, section.metric)
                for tuning in (arm.tuning for arm in section.arms if arm.tuning):
                    tuning.metric = RENAMED_IN_FORMAT_3.get(tuning.metric, tuning.metric)
        self.format = 3
        return self

    def run_ids(self) -> set[str]:
        return {run for section in self.sections for arm in section.arms for run in arm.runs}

    def trial_ids(self) -> set[str]:
        tunings = (arm.tuning for section in self.sections for arm in section.arms if arm.tuning)
        return {run for tuning in tunings for trial in tuning.trials for run in trial.runs}

    def tables(self) -> list[list[Section]]:
        """The sections, grouped by table. Those of a sweep share one, and every other section has one to itself."""
        tables = itertools.groupby(self.sections, lambda section: section.sweep.title if section.sweep else object())
        return [list(sections) for _, sections in tables]

    def judged_on(self, metric: str | None, within: float | None) -> "Plan":
        """The same runs with another metric or margin of equality, where one is given."""
        changes: dict[str, Any] = {} if within is None else {"within": checked_within(within)}
        sections = [section.model_copy(update=changes) for section in self.sections]
        for section in sections if metric is not None else ():
            if section.measure.is_users:
                raise ReplayBenchError("for another metric of your own training, call judge again; it repeats no run")
            section.metric = metric_for(metric, section.measure.is_loss).name
        return self.model_copy(update={"sections": sections})

    def against(self, baseline: str) -> "Plan":
        """The same runs with another arm as the baseline. A table that lacks this arm keeps its baseline."""
        known = dict.fromkeys(label for section in self.sections for label in section.strategies)
        if baseline not in known:
            raise unknown_name("arm", baseline, known)
        plan, log = self.model_copy(deep=True), logging.getLogger("replaybench")
        for table in plan.tables():
            if not any(baseline in section.strategies for section in table):
                log.warning("%s has no arm %s, so it keeps its baseline", table[0].title, baseline)
                continue
            for section in (section for section in table if section.baseline != baseline):
                if len(section.strategies) < len(section.arms):
                    log.info("%s: the controls are left out, as they explain gains over another arm", section.title)
                section.arms = [arm for arm in section.arms if arm.explains is None]
                section.baseline = baseline if baseline in section.strategies else None
        return plan

    def early_look(self, ended: Collection[str]) -> "Plan":
        """The plan cut down to the runs that have ended. Its tests allow for having stopped early."""
        plan = self.model_copy(deep=True)
        for section in plan.sections:
            section.sequential |= any(run not in ended for arm in section.arms for run in arm.runs)
            for arm in section.arms:
                arm.runs = [run for run in arm.runs if run in ended]
        return plan

    def relabelled(self, labels: Mapping[str, str]) -> "Plan":
        known = dict.fromkeys(arm.label for section in self.sections for arm in section.arms)
        for label, shown in labels.items():
            if label not in known:
                raise unknown_name("arm", label, known)
            if not isinstance(shown, str) or not shown.strip():
                raise ReplayBenchError(f"the new label of {label} should be some text, not {shown!r}")
        plan = self.model_dump()
        for section in plan["sections"]:
            places = [(arm, key) for arm in section["arms"] for key in ("label", "explains")]
            for part, key in [(section, "baseline"), *places]:
                part[key] = labels.get(part[key], part[key])
        try:
            return Plan.model_validate(plan)
        except ValidationError as error:
            raise ReplayBenchError(first_problem(error).partition(": ")[2]) from error


def checked_within(within: object) -> float:
    if isinstance(within, bool) or not isinstance(within, int | float) or not 0 <= within < float("inf"):
        raise ReplayBenchError(f"within should be a number of 0 or more, not {within!r}")
    return float(within)


def read_plan(folder: AnyPath) -> Plan | None:
    path = Path(folder, "plan.json")
    try:
        stored = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ReplayBenchError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ReplayBenchError(f"{path} is damaged (not valid JSON); {_REMEDY}") from error
    return checked_plan(stored, path)


def checked_plan(stored: object, path: Path) -> Plan:
    refuse_newer_format(stored, path, FORMAT)
    try:
        return Plan.model_validate(stored)
    except ValidationError as error:
        raise ReplayBenchError(f"{path} is damaged ({first_problem(error)}); {_REMEDY}") from error
