"""An arm's runs, and what they give together: estimates over seeds and test items, and mean curves and matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from replaybench.analysis.items import ItemOutcomes
from replaybench.analysis.measures import METRICS, Array, Metric
from replaybench.analysis.plan import Arm
from replaybench.analysis.results import Result, curve_of, is_judged, matrix_of
from replaybench.analysis.statistics import Estimate, ItemNoise, estimate, item_noise, low_outliers, paired_difference
from replaybench.errors import ReplayBenchError

# A run's items, and those of the offline run that its omega is relative to.
_Tested = tuple[ItemOutcomes, ItemOutcomes | None]


@dataclass(frozen=True)
class ArmRuns:
    """An arm's runs by seed. Verdicts are on `metric`, and a run that lacks it counts as missing."""

    label: str
    metric: Metric
    finished: dict[int, Result]
    diverged: dict[int, Result]
    missing: int
    offline: dict[int, Result]

    @property
    def runs(self) -> list[Result]:
        return [*self.finished.values(), *self.diverged.values()]

    def values(self, name: str, seeds: Sequence[int]) -> list[float]:
        return [self.finished[seed]["metrics"][name] for seed in seeds]

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """Each metric and cost. One that some runs lack is left out, since its mean would cover fewer seeds."""
        figures = [_figures(run) for run in self.finished.values()]
        names = [name for name in figures[0] if all(name in run for run in figures)] if figures else []
        tested = self.tested(list(self.finished))
        return {
            name: estimate([run[name] for run in figures], _item_noise(name, tested) if name in METRICS else None)
            for name in names
        }

    @property
    def worst(self) -> float | None:
        values = self.values(self.metric.name, list(self.finished))
        return min(values, key=lambda value: self.metric.sign * value, default=None)

    @cached_property
    def outliers(self) -> dict[int, float]:
        """The seeds that did far worse than the rest."""
        seeds = list(self.finished)
        values = self.values(self.metric.name, seeds)
        return {seeds[at]: values[at] for at in low_outliers([self.metric.sign * value for value in values])}

    def tested(self, seeds: Sequence[int]) -> list[_Tested] | None:
        if not seeds or not all("items" in self.finished[seed] for seed in seeds):
            return None
        offline = {seed: ItemOutcomes(run) for seed, run in self.offline.items() if seed in seeds and "items" in run}
        return [(ItemOutcomes(self.finished[seed]), offline.get(seed)) for seed in seeds]


def runs_of(arm: Arm, results: Mapping[str, Result], metric: Metric) -> ArmRuns:
    planned = set(arm.runs)
    runs = sorted((results[run] for run in planned if run in results), key=lambda run: run["spec"]["seed"])
    by_seed = {run["spec"]["seed"]: run for run in runs}
    if len(by_seed) < len(runs):
        raise ReplayBenchError(f"the arm {arm.label!r} has two runs with the same seed, so its runs cannot be paired")
    finished = {seed: run for seed, run in by_seed.items() if metric.name in run["metrics"]}
    diverged = {seed: run for seed, run in by_seed.items() if run["status"] == "diverged"}
    references = {seed: run.get("omega_reference", "") for seed, run in finished.items()}
    offline = {seed: results[reference] for seed, reference in references.items() if reference in results}
    return ArmRuns(arm.label, metric, finished, diverged, len(planned) - len(finished) - len(diverged), offline)


def shared_seeds(*arms: ArmRuns) -> list[int]:
    return sorted(set.intersection(*(set(arm.finished) for arm in arms)))


def difference(
    first: ArmRuns, second: ArmRuns, name: str, seeds: Sequence[int], sequential: bool = False
) -> Estimate | None:
    """`first` minus `second`. If runs are still to come, the test allows for looking before the end."""
    if not seeds:
        return None
    subtracted = second.tested(seeds)
    noise = _item_noise(name, first.tested(seeds), subtracted) if subtracted else None
    is_early = bool(first.missing or second.missing)
    return paired_difference(first.values(name, seeds), second.values(name, seeds), noise, sequential or is_early)


def unlike_hardware(first: ArmRuns, second: ArmRuns) -> set[str]:
    """The hardware behind each pair of runs that share a seed but were made on different hardware."""
    pairs = ({_hardware(arm.finished[seed]) for arm in (first, second)} for seed in shared_seeds(first, second))
    return {kind for pair in pairs if len(pair) > 1 for kind in pair}


def learning_curve(arm: ArmRuns) -> dict[float, Estimate]:
    """The accuracy or loss on the tasks seen so far, by the number of tasks learnt.

    Its intervals cover seeds alone, since results do not keep each item's outcome along the curve.
    """
    curves = [_curve(run) for run in arm.finished.values() if run.get("curve")]
    if not curves:
        return {}
    # Seeds with another task order are evaluated at other places within a task; task ends always coincide.
    positions = curves[0][0]
    by_seed = np.array([np.interp(positions, *curve) for curve in curves])
    return dict(zip(positions.tolist(), map(estimate, by_seed.T), strict=True))


def mean_matrix(arm: ArmRuns) -> Array | None:
    matrices = [matrix_of(run) for run in arm.finished.values() if not is_judged(run)]
    return np.mean(matrices, axis=0) if len({len(matrix) for matrix in matrices}) == 1 else None


def replay_shares(arm: ArmRuns, by: Literal["by_class", "by_age"]) -> dict[str, float]:
    """Each class's or age's share of a run's replays, averaged over the runs that replayed anything."""
    runs = [run for run in arm.finished.values() if run.get("replay") and any(run["replay"][by])]
    shares: dict[str, float] = {}
    for run in runs:
        counts = run["replay"][by]
        names = run["data"]["class_names"] if by == "by_class" else map(str, range(len(counts)))
        total = sum(counts) * len(runs)
        for name, count in zip(names, counts, strict=True):
            shares[name] = shares.get(name, 0.0) + count / total
    return shares


def _curve(run: Result) -> tuple[Array, Array]:
    ends = {point["task"]: point["samples"] for point in run["curve"]}
    positions = []
    for point in run["curve"]:
        start, end = ends.get(point["task"] - 1, 0), ends[point["task"]]
        positions.append(point["task"] + ((point["samples"] - start) / (end - start) if end > start else 1))
    return np.array(positions), np.array([sum(point) / len(point) for point in curve_of(run)])


def _hardware(run: Result) -> str:
    versions = run["versions"]
    device = str(versions.get("device_name", versions.get("device", "cpu")))
    return f"cpu with {versions.get('instruction_set', 'unknown instructions')}" if device == "cpu" else device


def _figures(run: Result) -> dict[str, float]:
    usage = {name: (run.get("replay") or {}).get(name) for name in ("evenness", "never_replayed")}
    return {name: value for name, value in (usage | run["metrics"] | run["cost"]).items() if value is not None}


def _item_noise(name: str, tested: list[_Tested] | None, minus: Sequence[_Tested] = ()) -> ItemNoise | None:
    """Items are matched by their row or group, since the seed can change an item's task and whether it is tested."""
    if not tested:
        return None
    distinct = {items.units.tobytes(): items.units for items, _ in (*tested, *minus)}
    rows = np.unique(np.concatenate(list(distinct.values())))
    places = {key: np.searchsorted(rows, units) for key, units in distinct.items()}
    table: Array = np.zeros((len(tested), len(rows)))
    for sign, runs in ((1, tested), (-1, minus)):
        for line, (items, offline) in zip(table, runs, strict=False):
            if (scores := items.scores(name, offline)) is None:
                return None
            line += sign * np.bincount(places[items.units.tobytes()], items.deviations(scores), len(rows))
    return item_noise(table, tested[0][0].units_in(name), are_counted=METRICS[name].is_share)
