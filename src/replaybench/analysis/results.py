"""Reading and checking the result files in OUT/runs."""

import json
import logging
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, ValidationError, model_validator

from replaybench.analysis import items
from replaybench.errors import ReplayBenchError

FORMAT = 1

Result = dict[str, Any]
Folder = str | os.PathLike[str]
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


class _Task(_Part):
    name: str
    classes: list[str]
    train: NonNegativeInt
    test: NonNegativeInt


class _Point(_Part):
    samples: NonNegativeInt
    task: NonNegativeInt
    accuracies: list[_Share] = Field(min_length=1)


class _Cost(_Part):
    train_s: NonNegativeFloat
    select_s: NonNegativeFloat
    eval_s: NonNegativeFloat
    flops: NonNegativeFloat
    select_flops: NonNegativeFloat


class _ReplayedItem(_Part):
    label: str
    count: NonNegativeInt


class _Replay(_Part):
    by_class: list[NonNegativeFloat]
    by_age: list[NonNegativeFloat]
    evenness: float | None
    never_replayed: float | None
    most_replayed: list[_ReplayedItem]


class _AnyResult(_Part):
    format: Literal[1]
    id: str
    status: Literal["finished", "diverged"]
    spec: _Spec
    code: dict[str, str]
    metrics: dict[str, float]
    files: dict[str, str]
    versions: dict[str, Any]


class _JudgedResult(_AnyResult):
    kind: Literal["judged"]
    cost: dict[Literal["train_s"], NonNegativeFloat]


class _Result(_AnyResult):
    data: _Data
    tasks: list[_Task] = Field(min_length=1)
    accuracy_matrix: list[list[_Share]]
    curve: list[_Point]
    cost: _Cost
    replay: _Replay | None
    items: dict[str, Any] = {}
    omega_reference: str = ""

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        tasks, finished = len(self.tasks), self.status == "finished"
        if any(len(row) != tasks for row in self.accuracy_matrix) or (finished and len(self.accuracy_matrix) != tasks):
            raise ValueError(f"accuracy_matrix is not {tasks} x {tasks}")
        if finished and not {"accuracy", "forgetting"} <= self.metrics.keys():
            raise ValueError("metrics lacks accuracy or forgetting")
        if self.replay and len(self.replay.by_class) != len(self.data.class_names):
            raise ValueError("replay.by_class does not have one count per class")
        return self


def read_result(path: Folder) -> Result:
    """The result as it is stored, after checking everything that analysis relies on."""
    try:
        result = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise DamagedResult(f"cannot read the result {path}: {error.strerror}") from error
    except ValueError as error:
        raise DamagedResult(f"the result {path} is damaged: it is not valid JSON") from error
    refuse_newer_format(result, Path(path))
    try:
        (_JudgedResult if is_judged(result) else _Result).model_validate(result)
    except ValidationError as error:
        raise DamagedResult(f"the result {path} is damaged: {first_problem(error)}") from error
    if "items" in result and result["status"] == "finished":
        refuse_newer_format(result["items"], Path(path), items.FORMAT)
        try:
            items.Items(result).check(result["accuracy_matrix"])
        except (ValueError, LookupError) as error:
            raise DamagedResult(f"the result {path} is damaged: {error}") from error
    return result


def is_judged(result: object) -> bool:
    """Whether it is from a user's own training, of which nothing is known but the numbers that it returned."""
    return isinstance(result, dict) and "kind" in result


def result_files(folder: Folder) -> list[Path]:
    return sorted(Path(folder, "runs").glob("[!.]*.json"))


def read_results(folder: Folder) -> dict[str, Result]:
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


def load_results(folder: Folder) -> list[dict[str, Any]]:
    """One flat record per run in an output folder, ready for `pandas.DataFrame`. A diverged run has no metrics."""
    if not Path(folder, "runs").is_dir():
        raise ReplayBenchError(f"{folder} has no runs folder; give the folder that was passed as --out")
    return [flat_record(result) for result in read_results(folder).values()]


def flat_record(result: Result) -> dict[str, Any]:
    return {
        "id": result["id"],
        "status": result["status"],
        **result["spec"],
        **result["metrics"],
        **result["cost"],
        **({} if is_judged(result) else {"data_checksum": result["data"]["checksum"]}),
        **{f"{name}_checksum": checksum for name, checksum in result["code"].items()},
    }


def refuse_newer_format(stored: object, path: Path, newest: int = FORMAT) -> None:
    """A file from a later version is not damaged, so it must be neither skipped nor overwritten."""
    version = stored.get("format") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > newest:
        raise ReplayBenchError(f"{path} has format {version}, but this replaybench reads format {newest}; upgrade it")


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    message = "should be an object" if problem["type"] == "model_type" else problem["msg"].removeprefix("Value error, ")
    place = ".".join(map(str, problem["loc"]))
    return f"{place}: {message}" if place else message
