"""The output folder. Every file in it appears whole or not at all."""

import itertools
import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from replaybench import metrics
from replaybench.analysis.plan import Plan
from replaybench.analysis.results import DamagedResult, Result, read_result
from replaybench.data.intake import Intake
from replaybench.errors import ReplayBenchError
from replaybench.files import held_lock, write_atomically
from replaybench.running.judged_run import AnyRun
from replaybench.running.result import Output
from replaybench.saved.description import DESCRIPTION, NewerModel, read_description
from replaybench.training.files_read import changed
from replaybench.training.run import Run


@dataclass(frozen=True)
class Needs:
    """What a stored result must have to stand for its run."""

    model: Intake | None = None  # If a saved model is wanted, the inputs that it must take.
    metrics: frozenset[str] = frozenset()

    @classmethod
    def of(cls, run: AnyRun, save_model: bool, metrics: frozenset[str]) -> "Needs":
        return cls(run.data.intake if save_model and isinstance(run, Run) else None, metrics)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def result_path(self, run_id: str) -> Path:
        return self.path / "runs" / f"{run_id}.json"

    def lock_target(self, run_id: str) -> Path:
        return self.path / run_id

    def checkpoint_path(self, key: str) -> Path:
        return self.path / "checkpoints" / f"{key}.ckpt"

    def finished(self, run_id: str, only_look: bool = False) -> Result | None:
        """The stored result. A damaged one counts as absent, and is set aside unless `only_look`."""
        path = self.result_path(run_id)
        if not path.is_file():
            return None
        try:
            result = read_result(path)
            if result["id"] != run_id:
                raise DamagedResult(f"the result {path} is damaged: it belongs to another run")
        except DamagedResult as error:
            if only_look:
                return None
            aside = path.with_suffix(".damaged")
            logging.getLogger("replaybench").warning("%s; it is now %s, and its run is repeated", error, aside.name)
            with suppress(OSError):
                path.replace(aside)
            return None
        return result

    def has_model(self, result: Result, intake: Intake) -> bool:
        """Runs on equal samples have one id, even if their columns or categories have other names."""
        paths = {name: self.path / path for name, path in result["files"].items() if not name.endswith(".png")}
        if DESCRIPTION not in paths or not all(path.is_file() for path in paths.values()):
            return False
        try:
            saved = read_description(paths[DESCRIPTION].parent)
        except NewerModel:
            raise
        except ReplayBenchError:
            return False
        return replace(saved.intake, encoder=None) == replace(intake, encoder=None)

    def suffices(self, result: Result | None, needs: Needs) -> bool:
        """Whether the result can be reused. If not, its run is repeated, and it stays until the new one replaces it."""
        if result is None or self.changed_files(result):
            return False
        if result["status"] == "diverged":
            return True
        return needs.metrics <= result["metrics"].keys() and (not needs.model or self.has_model(result, needs.model))

    def changed_files(self, result: Result) -> list[str]:
        return changed(result["files_read"], self.path)

    def store(self, output: Output) -> None:
        result = output.result
        self._keep_what_it_replaces(result)
        for name, content in output.files.items():
            write_atomically(self.path / result["files"][name], content)
        self._write(result)
        self.forget_checkpoint(result["id"])

    def output(self, result: Result) -> Output:
        paths = {name: self.path / path for name, path in result["files"].items()}
        return Output(result, {name: path.read_bytes() for name, path in paths.items() if path.is_file()})

    def forget_checkpoint(self, key: str) -> None:
        path = self.checkpoint_path(key)
        for leftover in (path, *path.parent.glob(f".{path.name}.*.partial")):
            leftover.unlink(missing_ok=True)

    def with_omega(self, result: Result, reference_id: str) -> Result:
        """Omega needs another run, the offline one, so it joins a result once both are there."""
        if result.get("omega_reference") == reference_id:
            return result
        # An omega from another reference must go, even if this one gives none.
        updated = {key: value for key, value in result.items() if key != "omega_reference"}
        updated["metrics"] = {name: value for name, value in result["metrics"].items() if name != "omega"}
        reference = self.finished(reference_id)
        if reference and result["status"] == reference["status"] == "finished":
            offline = [sum(row) / len(row) for row in reference["accuracy_matrix"]]
            if all(offline):
                updated["metrics"]["omega"] = metrics.omega(result["accuracy_matrix"], offline)
                updated["omega_reference"] = reference_id
        if updated != result:
            with held_lock(self.lock_target(result["id"])):
                self._write(updated)
        return updated

    def store_plan(self, plan: Plan) -> None:
        write_atomically(self.path / "plan.json", plan.model_dump_json(indent=1))

    def check_writable(self) -> None:
        try:
            (self.path / "runs").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ReplayBenchError(f"cannot use {self.path} as the output folder: {error.strerror}") from error

    def _keep_what_it_replaces(self, result: Result) -> None:
        """A repeated run may give other figures, or lack one that only an earlier release measured."""
        if (before := self.finished(result["id"], only_look=True)) is None:
            return
        figures = {name: value for name, value in before["metrics"].items() if name != "omega"}  # That joins later.
        if not figures.items() <= result["metrics"].items():
            folders = (Folder(self.path / "earlier" / f"replaced-{number}") for number in itertools.count(1))
            aside = next(path for folder in folders if not (path := folder.result_path(result["id"])).exists())
            write_atomically(aside, self.result_path(result["id"]).read_bytes())

    def _write(self, result: Result) -> None:
        write_atomically(self.result_path(result["id"]), as_json(result))


def as_json(result: Result) -> str:
    """A line per top-level key: readable, and small enough to commit."""
    lines = (f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in result.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"
