"""An arm's curves, matrices and replay counts, averaged over its finished seeds."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from replaybench.analysis.results import Result, curve_of, is_judged, matrix_of
from replaybench.analysis.summary import ArmSummary

Array = NDArray[np.float64]


def mean_curve(arm: ArmSummary) -> tuple[Array, Array] | None:
    """Positions in tasks, and the mean accuracy or loss there on the tasks seen so far."""
    curves = [_curve(run) for run in arm.finished.values() if run.get("curve")]
    if not curves:
        return None
    # Seeds with another task order are evaluated at other places within a task; task ends always coincide.
    positions = curves[0][0]
    return positions, np.mean([np.interp(positions, *curve) for curve in curves], axis=0)


def mean_matrix(arm: ArmSummary) -> Array | None:
    matrices = [matrix_of(run) for run in arm.finished.values() if not is_judged(run)]
    return np.mean(matrices, axis=0) if len({len(matrix) for matrix in matrices}) == 1 else None


def replay_shares(arm: ArmSummary, by: Literal["by_class", "by_age"]) -> dict[str, float]:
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
