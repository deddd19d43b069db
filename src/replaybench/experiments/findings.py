"""Training a design: the runs, omega, and the report."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replaybench.analysis.plan import Plan
from replaybench.analysis.results import Result
from replaybench.analysis.tensorboard import write_events
from replaybench.errors import ReplayBenchError
from replaybench.experiments.design import Design
from replaybench.experiments.designer import Designer
from replaybench.files import held_lock
from replaybench.running.execution import Execution
from replaybench.running.folder import Folder
from replaybench.running.runner import Runner

log = logging.getLogger("replaybench")


@dataclass(frozen=True)
class Findings:
    plan: Plan
    results: dict[str, Result]
    failures: dict[str, str]

    def failure_lines(self) -> list[str]:
        """A line for each cause, with its runs."""
        by_reason: dict[str, list[str]] = {}
        for run_id, reason in self.failures.items():
            by_reason.setdefault(reason, []).append(run_id)
        return [
            f"{len(runs)} run{'s' * (len(runs) > 1)} failed: {reason} [{', '.join(runs)}]"
            for reason, runs in by_reason.items()
        ]


def train_design(designer: Designer, design: Design, execution: Execution, command: str) -> Findings:
    designer.check(design.first_runs(), runs_here=execution.dask is None)
    plan, runs = design.plan(command), design.runs()
    own = execution.own_share(runs)
    with Runner(execution) as runner:
        runner.folder.store_plan(plan)
        if execution.shard:
            log.info("shard %s has %d of the %d runs", execution.shard, len(own), len(runs))
        ended = runner.train(own)
    folder = runner.folder
    # Other shards' runs may be there too.
    results = {run.id: result for run in runs if (result := ended.results.get(run.id) or folder.finished(run.id))}
    for run_id, reference_id in design.references().items():
        if run_id in results:
            results[run_id] = folder.with_omega(results[run_id], reference_id)
    _announce(execution, (results[run_id] for run_id in ended.results))
    return Findings(plan, results, ended.failures)


def train_one(settings: dict[str, Any], execution: Execution, raises: bool) -> Result:
    designer = Designer()
    run = designer.run_for(settings)
    designer.check([run])
    reference = designer.offline_reference(settings) if run.dataset.kind == "puzzles" else None
    with Runner(execution, raises=raises) as runner:
        ended = runner.train([run])
    if ended.failures:
        raise ReplayBenchError(ended.failures[run.id])
    result = ended.results[run.id]
    if reference and runner.folder.finished(reference.id):
        result = runner.folder.with_omega(result, reference.id)
    _announce(execution, [result])
    return result


def report_on(plan: Plan, out: Path) -> Path:
    from replaybench.analysis.report import write_report

    # Another command may have put its own plan here in the meantime.
    with held_lock(out / "report"):
        Folder(out).store_plan(plan)
        return write_report(out)


def _announce(execution: Execution, results: Iterable[Result]) -> None:
    diverged = []
    for result in results:
        if execution.tensorboard:
            write_events(result, execution.out / "tensorboard")
        if result["status"] == "diverged":
            diverged.append(result["id"])
    if diverged:
        log.warning("diverged, with a NaN or infinite loss (try a lower lr): %s", ", ".join(diverged))
