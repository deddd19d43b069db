"""Which run's model a user means."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from replaybench.analysis.results import read_result, result_files
from replaybench.errors import ReplayBenchError, check_type
from replaybench.saved.description import DESCRIPTION, WEIGHTS

_MOST_LISTED = 6


def folder_of_model(path: Path, run: str | Mapping[str, Any] | None) -> Path:
    """`path` is an output folder, or one run's folder of files, or a file in that."""
    name = run.get("id", run) if isinstance(run, Mapping) else run
    check_type("run", name, str | None, "a run's id or its result")
    if not path.exists():
        raise ReplayBenchError(f"{path}: no such file or folder")
    folder = path if path.is_dir() else path.parent
    if path.is_dir() and (ids := [file.stem for file in result_files(path)]):
        return _of_run(path, _chosen(path, ids, name and str(name)))
    if not (folder / DESCRIPTION).is_file():
        if (folder / WEIGHTS).is_file():
            raise _only_weights(folder)
        raise ReplayBenchError(f"{path}: holds no saved model; give the output folder of a run with --save-model")
    if name is not None:
        _chosen(path, [folder.resolve().name], str(name))
    return folder


def _chosen(out: Path, ids: list[str], name: str | None) -> str:
    found = [each for each in ids if name is None or each == name or each.startswith(f"{name}-")]
    if len(found) == 1:
        return found[0]
    listed = found or ids
    shown = ", ".join(listed[:_MOST_LISTED]) + (" and more" if len(listed) > _MOST_LISTED else "")
    if not found:
        raise ReplayBenchError(f"{out}: holds no run {name!r}, but {shown}")
    raise ReplayBenchError(f"{out}: holds {len(found)} runs; choose one with run=ID, among {shown}")


def _of_run(out: Path, run_id: str) -> Path:
    """Goes by the result, since a run that was repeated without saving leaves its earlier model's files behind."""
    result, folder = read_result(out / "runs" / f"{run_id}.json"), out / "files" / run_id
    if result["status"] == "diverged":
        raise ReplayBenchError(f"{out}: the run {run_id} diverged, so it has no model")
    if DESCRIPTION in result["files"]:
        return folder
    if WEIGHTS in result["files"]:
        raise _only_weights(folder)
    raise ReplayBenchError(f"{out}: the run {run_id} saved no model; repeat it with --save-model, or save_model=True")


def _only_weights(folder: Path) -> ReplayBenchError:
    return ReplayBenchError(
        f"{folder}: has weights but no {DESCRIPTION}, as earlier releases saved them, so how its inputs were prepared "
        f"is unknown; repeat the run with --save-model, or read {WEIGHTS} with torch.load"
    )
