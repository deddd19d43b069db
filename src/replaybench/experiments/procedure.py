"""How a comparison is conducted and judged, whatever its arms are."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from replaybench.analysis.measures import metric_named
from replaybench.analysis.plan import checked_within
from replaybench.errors import ReplayBenchError
from replaybench.settings.limits import refuse_absurd
from replaybench.spec import Scope, checked, settings_in, without_keywords

AUTO = "auto"
MOST_AUTOMATIC_SEEDS = 100
_MOST_SEEDS = 10_000
_MOST_VALUES = 100
_NOT_SWEEPABLE = ("select", "method", "preset", "control", "seed")
# Choosing among these would choose an easier problem, not a better learner.
_NOT_TUNABLE = (*settings_in(Scope.SOURCE | Scope.PROBLEM | Scope.MACHINE), "validation")

Grid = Mapping[str, list[Any]]


@dataclass(frozen=True)
class Procedure:
    """A field that is None or empty was not given, and has its default."""

    metric: str | None = None
    within: float | None = None
    budget: float | None = None
    tune: Grid = field(default_factory=dict)
    sweep: Grid = field(default_factory=dict)
    bounds: bool | None = None
    labels: Mapping[str, str] = field(default_factory=dict)

    def over(self, defaults: "Procedure") -> "Procedure":
        return replace(defaults, **{name: value for name, value in vars(self).items() if value not in (None, {})})

    def refuse_if_set(self, settings: Mapping[str, Any]) -> None:
        for verb, grid in (("tuned", self.tune), ("swept", self.sweep)):
            if name := next((name for name in grid if settings.get(name) is not None), None):
                raise ReplayBenchError(f"{name} is {verb}, so it cannot also be set")
        if name := next((name for name in self.tune if name in self.sweep), None):
            raise ReplayBenchError(f"{name} cannot be both tuned and swept")


def procedure_from(
    *,
    metric: Any = None,
    within: Any = None,
    budget: Any = None,
    tune: Any = None,
    sweep: Any = None,
    bounds: bool | None = None,
    labels: Any = None,
) -> Procedure:
    if labels is not None and not (
        isinstance(labels, Mapping) and all(isinstance(label, str) for label in labels.values())
    ):
        raise ReplayBenchError(f"labels should map arms to their new labels, not {labels!r}")
    if len(swept := _grid("sweep", sweep, _NOT_SWEEPABLE)) > 1:
        raise ReplayBenchError("sweep takes one setting; a study's grid takes several")
    return Procedure(
        metric=None if metric is None else metric_named(metric).name,
        within=None if within is None else checked_within(within),
        budget=None if budget is None else seconds_in(budget),
        tune=_grid("tune", tune, (*_NOT_SWEEPABLE, *_NOT_TUNABLE)),
        sweep=swept,
        bounds=bounds,
        labels=labels or {},
    )


def seconds_in(budget: object) -> float:
    """Text must have a unit, as in 10m. A number is taken as seconds."""
    if isinstance(budget, int | float) and not isinstance(budget, bool) and budget >= 0:
        return budget
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(s|m|min|h)?", str(budget).strip().lower())
    if not match or (not match[2] and float(match[1])):
        raise ReplayBenchError(f"budget should be a time with its unit, such as 90s, 10m or 2h; not {budget!r}")
    return float(match[1]) * {"h": 3600, "m": 60, "min": 60}.get(match[2], 1)


def is_automatic(seeds: Any) -> bool:
    return isinstance(seeds, str) and seeds == AUTO


def seed_list(seeds: Any, first: int = 0) -> list[int]:
    """From a count, or a list of seeds. For "auto" it gives all that an arm may get, in the order of their use."""
    seeds = MOST_AUTOMATIC_SEEDS if is_automatic(seeds) else seeds
    listed = range(first, first + seeds) if type(seeds) is int else seeds
    if isinstance(listed, list | tuple | range) and listed[_MOST_SEEDS:]:
        raise ReplayBenchError(f"seeds should be at most {_MOST_SEEDS:,}")
    if isinstance(listed, list | tuple | range) and listed and all(type(seed) is int and seed >= 0 for seed in listed):
        refuse_absurd({"seed": max(listed)})
        if len(set(listed)) < len(listed):
            raise ReplayBenchError(f"a seed is listed twice in {list(listed)}")
        return list(listed)
    raise ReplayBenchError(f"seeds should be a count of 1 or more, a list of whole numbers or auto, not {seeds!r}")


def _grid(kind: str, given: Any, refused: tuple[str, ...]) -> dict[str, list[Any]]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(each, list | tuple | range) for each in given.values()):
        raise ReplayBenchError(f"{kind} should map a setting to a list of values, not {given!r}")
    if math.prod(len(values[: _MOST_VALUES + 1]) for values in given.values()) > _MOST_VALUES:
        raise ReplayBenchError(f"{kind} takes at most {_MOST_VALUES} values, or combinations of them")
    grid = {}
    for name, listed in given.items():
        if name in refused:
            raise ReplayBenchError(
                f"cannot {kind} {name}; a study's grid can vary it" if name != "seed" else "use seeds"
            )
        values = [(checked(without_keywords({name: value})) or {name: value})[name] for value in listed]
        if len(values) < 2 or None in values or any(value in values[:place] for place, value in enumerate(values)):
            raise ReplayBenchError(f"{kind} needs two or more different values of {name}")
        grid[name] = values
    return grid
