"""A section of a study as it is asked for, with arms that are still settings, and the labels that arms get."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from replaybench.analysis.plan import Sweep
from replaybench.experiments.procedure import Grid, Procedure
from replaybench.selection.strategies import RECIPES
from replaybench.training.run import Run

CONTENDERS = ("preset", "method", "select")  # The settings that say which learner an arm is.

Arms = dict[str, dict[str, Any]]  # By label, the settings that set each arm apart.


@dataclass(frozen=True, eq=False)
class Outline:
    """A study file, `compare` and `recommend` all write outlines, and `Designer.section` makes their runs."""

    title: str
    shared: dict[str, Any]
    arms: Arms
    seeds: Any
    procedure: Procedure
    baseline: str | None = None  # By default random replay, or else the first arm.
    controls: bool = False
    omega: bool | None = None  # By default, the data and the metric decide.
    first_seed: int = 0
    tune_by_arm: Mapping[str, Grid] = field(default_factory=dict)
    paper: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    sweep: Sweep | None = None

    def as_column(self, table: str, setting: str, value: Any) -> "Outline":
        """This section as one value's column in the table of a sweep."""
        sweep = Sweep(title=f"{table} by {setting}", setting=setting, value=str(value))
        return replace(self, title=f"{self.title}, {sweep}", sweep=sweep)


def full_label(settings: Mapping[str, Any]) -> str:
    """Names every setting of an arm, as in "der entropy:hard, memory=100". Plain replay goes by its strategy alone."""
    preset, method, select = (settings.get(name) for name in CONTENDERS)
    if method == "replay" and select:
        method = None
    elif method in RECIPES:  # Such as mir, which is a strategy's name too.
        method = f"method {method}"
    learner = " ".join(str(word) for word in (preset and f"preset {preset}", method, select) if word)
    others = [f"{name}={value}" for name, value in settings.items() if name not in CONTENDERS]
    return ", ".join(filter(None, [learner, *others])) or "all runs"


def short_label(method: Any, select: Any = None) -> str:
    """Leaves out a strategy that goes without saying: "der" for "der random". Either part may be a user's function."""
    method, select = _name_of(method), "random" if select is None else _name_of(select)
    is_implied = method in RECIPES or (select == "random" and method != "replay")
    return full_label({"method": method, "select": None if is_implied else select})


def labels_of(runs: Sequence[Run]) -> list[str]:
    """Different runs with one name, such as those of two lambdas, are numbered."""
    names = [", ".join(filter(None, [short_label(run.spec.method, run.spec.select), run.spec.control])) for run in runs]
    labels = []
    for name, run in zip(names, runs, strict=True):
        namesakes = list(dict.fromkeys(runs[place].id for place, other in enumerate(names) if other == name))
        labels.append(f"{name} #{namesakes.index(run.id) + 1}" if len(namesakes) > 1 else name)
    return labels


def _name_of(part: Any) -> str:
    if isinstance(part, tuple):
        return ":".join(map(_name_of, part))
    return part if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)
