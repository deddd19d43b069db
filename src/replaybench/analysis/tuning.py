"""What an arm's trials on validation data found."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from replaybench.analysis.measures import METRICS, Metric
from replaybench.analysis.plan import Tuning
from replaybench.analysis.results import Result


@dataclass(frozen=True)
class Tried:
    """`mean` is over the `done` runs, and is None if there are none or one diverged."""

    settings: dict[str, Any]
    mean: float | None
    done: int
    planned: int


@dataclass(frozen=True)
class Search:
    metric: Metric
    trials: list[Tried]

    @property
    def is_complete(self) -> bool:
        return all(trial.done == trial.planned for trial in self.trials)

    @property
    def chosen(self) -> Tried | None:
        """The best trial, or the first of equals. Nothing is chosen until every trial has had all its seeds."""
        sign = self.metric.sign
        ranked = [(-sign * trial.mean, at) for at, trial in enumerate(self.trials) if trial.mean is not None]
        return self.trials[min(ranked)[1]] if ranked and self.is_complete else None

    @property
    def at_edge(self) -> dict[str, Any]:
        """The chosen numbers that are the least or greatest tried. Zero is left out, as a grid cannot go below it."""
        edges = {}
        for name, value in (self.chosen.settings if self.chosen else {}).items():
            values = [trial.settings[name] for trial in self.trials]
            if all(type(each) in (int, float) for each in values) and value and value in (min(values), max(values)):
                edges[name] = value
        return edges


def search_of(tuning: Tuning, results: Mapping[str, Result]) -> Search:
    trials = []
    for trial in tuning.trials:
        runs = [results[run] for run in trial.runs if run in results]
        values = [run["metrics"][tuning.metric] for run in runs if tuning.metric in run["metrics"]]
        diverged = sum(run["status"] == "diverged" for run in runs)
        mean = statistics.fmean(values) if values and not diverged else None
        trials.append(Tried(trial.settings, mean, len(values) + diverged, len(trial.runs)))
    return Search(METRICS[tuning.metric], trials)
