"""Reading and checking the result files in OUT/runs."""

import json
import logging
import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from replaybench.analysis import items
from replaybench.analysis.measures import METRICS, RENAMED_IN_FORMAT_3, figures_of, metrics_of
from replaybench.errors import ReplayBenchError

FORMAT = 3

Result = dict[str, Any]
AnyPath = str | os.PathLike[str]
_Share = Annotated[float, Field(ge=0, le=1)]


class DamagedResult(ReplayBenchError):
    """A result file that cannot be used. Repeating its run replaces it."""


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Spec(_Part):
    seed: int


class _Data(_Part):
    name: str
    kind: str
    checksum: str
    class_names: list[str]
    columns: dict[str, list[str]]
    notes: list[str]


class _Task(_Part):
    name: str
    classes: list[str]
    train: NonNegativeInt
    test: PositiveInt


class _Point(_Part):
    samples: NonNegativeInt
    task: NonNegativeInt


class _AccuracyPoint(_Point):
    accuracies: list[_Share]


class _LossPoint(_Point):
    losses: list[NonNegativeFloat]


class _Cost(_Part):
    train_s: NonNegativeFloat
    select_s: NonNegativeFloat
    eval_s: NonNegativeFloat
    flops: NonNegativeFloat
    select_flops: NonNegativeFloat
    stored_bytes: NonNegativeInt = 0


class _ReplayedItem(_Part):
    label: str
    count: NonNegativeInt


class _Replay(_Part):
    by_class: list[NonNegativeFloat]
    by_age: list[NonNegativeFloat]
    evenness: _Share | None
    never_replayed: _Share | None
    most_replayed: list[_ReplayedItem]


class _AnyResult(_Part):
    format: Literal[3]
    id: str
    status: Literal["finished", "diverged"]
    spec: _Spec
    code: dict[str, str]
    metrics: dict[str, float]
    files: dict[str, str]
    files_read: dict[str, str]
    versions: dict[str, Any]


class _JudgedResult(_AnyResult):
    kind: Literal["judged"]
    cost: dict[Literal["train_s"], NonNegativeFloat]


class _Result(_AnyResult):
    revisions: dict[str, int]
    data: _Data
    tasks: list[_Task] = Field(min_length=1)
    cost: _Cost
    replay: _Replay | None
    items: dict[str, Any] = {}


class _AccuracyResult(_Result):
    accuracy_matrix: list[list[_Share]]
    curve: list[_AccuracyPoint]
    omega_reference: str = ""


class _LossResult(_Result):
    measure: str
    loss_matrix: list[list[NonNegativeFloat]]
    curve: list[_LossPoint]


def read_result(path: AnyPath) -> Result:
    """The result in today's format, after checking everything that analysis relies on."""
    try:
        result = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise DamagedResult(f"cannot read the result {path}: {error.strerror}") from error
    except ValueError as error:
        raise DamagedResult(f"the result {path} is damaged: it is not valid JSON") from error
    return checked_result(result, path)


def checked_result(result: Any, path: AnyPath) -> Result:
    refuse_newer_format(result, path, FORMAT)
    refuse_newer_format(result.get("items") if isinstance(result, dict) else None, path, items.FORMAT)
    try:
        if isinstance(result, dict) and result.get("format") in (1, 2):
            result = _upgraded(result)
        if is_judged(result):
            _JudgedResult.model_validate(result)
        else:
            (_LossResult if holds_losses(result) else _AccuracyResult).model_validate(result)
            _check_figures(result)
            _complete_metrics(result)
    except ValidationError as error:
        raise DamagedResult(f"the result {path} is damaged: {first_problem(error)}") from error
    except (ValueError, LookupError) as error:
        raise DamagedResult(f"the result {path} is damaged: {error}") from error
    return result


def _upgraded(result: Result) -> Result:
    """A result of format 1 or 2 in today's. A field of the wrong type is left for validation to report."""
    upgraded = result | {"format": FORMAT, "files_read": {}}
    if is_judged(result):
        return upgraded
    for key in ("metrics", "items"):
        if isinstance(result.get(key), dict):
            upgraded[key] = {RENAMED_IN_FORMAT_3.get(name, name): value for name, value in result[key].items()}
    if isinstance(result.get("data"), dict):
        upgraded["data"] = {"columns": {}, "notes": []} | result["data"]
    return upgraded | {"revisions": {}}


def _check_figures(result: Result) -> None:
    """Raises a ValueError if the matrix, curve and items could not have come from one run."""
    matrix, curve, stored = matrix_of(result), curve_of(result), result["metrics"]
    tasks, finished, on_losses = len(result["tasks"]), result["status"] == "finished", holds_losses(result)
    if any(len(row) != tasks for row in matrix) or (finished and len(matrix) != tasks):
        raise ValueError(f"its matrix is not {tasks} x {tasks}")
    if result["replay"] and len(result["replay"]["by_class"]) != len(result["data"]["class_names"]):
        raise ValueError("replay.by_class does not have one count per class")
    reached = [point["task"] + 1 for point in result["curve"]]
    if reached != sorted(reached) or reached != list(map(len, curve)) or max(reached, default=0) > tasks:
        raise ValueError("curve does not follow the tasks")
    if not finished:
        if stored:
            raise ValueError("it diverged, yet has metrics")
        return
    for metric in metrics_of(on_losses):
        if metric.is_required and metric.name not in stored:
            raise ValueError(f"metrics lacks {metric.name}")
    if "items" in result:
        items.ItemOutcomes(result).check(matrix, stored)
    if any(point != matrix[seen - 1][:seen] for seen, point in dict(zip(reached, curve, strict=True)).items()):
        raise ValueError("curve does not agree with the matrix")


def _complete_metrics(result: Result) -> None:
    """Checks the stored metrics against the matrix and curve, and adds any that the run's release did not compute."""
    stored, on_losses = result["metrics"], holds_losses(result)
    if result["status"] == "diverged":
        return
    known = [metric for name, metric in METRICS.items() if name in stored]
    curve = curve_of(result) if any(metric.of_curve for metric in known) else None
    implied = figures_of(matrix_of(result), curve, on_losses)
    is_blurry = result["spec"].get("scenario") == "blurry"
    for metric in known:
        name, value = metric.name, stored[metric.name]
        is_implied = name in implied and not (is_blurry and metric.differs_when_blurry)
        if is_implied and not math.isclose(value, implied[name], rel_tol=1e-6, abs_tol=1e-9):
            raise ValueError(f"metrics.{name} does not agree with the matrix and curve")
        most = math.inf if on_losses or metric.needs_offline else 1 + 1e-6  # A run can beat the offline reference.
        if metric.is_loss != on_losses or not (is_implied or 0 <= value <= most):
            raise ValueError(f"metrics.{name} cannot be {value}")
    stored |= {name: value for name, value in implied.items() if name not in stored and METRICS[name].of_matrix}


def holds_losses(result: object) -> bool:
    return isinstance(result, dict) and "loss_matrix" in result


def matrix_of(result: Result) -> list[list[float]]:
    """Row i holds each task's accuracy or loss after task i."""
    return result["loss_matrix" if holds_losses(result) else "accuracy_matrix"]


def curve_of(result: Result) -> list[list[float]]:
    """At each evaluation, the accuracy or loss of each task seen so far."""
    return [point["losses" if holds_losses(result) else "accuracies"] for point in result["curve"]]


def is_judged(result: object) -> bool:
    """Whether `judge` made it from a user's training function, so that it holds only the numbers returned."""
    return isinstance(result, dict) and "kind" in result


def result_files(folder: AnyPath) -> list[Path]:
    return sorted(Path(folder, "runs").glob("[!.]*.json"))


def read_results(folder: AnyPath) -> dict[str, Result]:
    """The results under `folder`/runs by id. A damaged one is left out with a warning."""
    results = {}
    for path in result_files(folder):
        try:
            result = read_result(path)
        except DamagedResult as error:
            logging.getLogger("replaybench").warning("%s; it is left out", error)
        else:
            results[result["id"]] = result
    return results


def flat_record(result: Result) -> dict[str, Any]:
    renamed = {"loss": "loss_function"} if holds_losses(result) else {}  # The setting would clash with the metric.
    return {
        "id": result["id"],
        "status": result["status"],
        **{renamed.get(name, name): value for name, value in result["spec"].items()},
        **result["metrics"],
        **result["cost"],
        **({} if is_judged(result) else {"data_checksum": result["data"]["checksum"]}),
        **{f"{name}_checksum": checksum for name, checksum in result["code"].items()},
    }


def refuse_newer_format(stored: object, path: AnyPath, newest: int = 1) -> None:
    """A file from a later version is not damaged, so it must be neither skipped nor overwritten."""
    version = stored.get("format") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > newest:
        raise ReplayBenchError(f"{path} has format {version}, but this replaybench reads format {newest}; upgrade it")


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    message = "should be an object" if problem["type"] == "model_type" else problem["msg"].removeprefix("Value error, ")
    place = ".".join(map(str, problem["loc"]))
    return f"{place}: {message}" if place else message
