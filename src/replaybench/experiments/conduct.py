"""Carrying out a design: the runs, omega, and the report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replaybench.analysis.plan import Plan
from replaybench.analysis.results import Result, flat_record
from replaybench.analysis.tensorboard import write_events
from replaybench.errors import ReplayBenchError
from replaybench.experiments.design import Design, Designer
from replaybench.experiments.folder import Folder
from replaybench.experiments.runner import Execution, Runner
from replaybench.files import held_lock


@dataclass(frozen=True)
class Findings:
    plan: Plan
    results: dict[str, Result]
    failures: dict[str, str]
    report: Path | None

    def records(self) -> list[dict[str, Any]]:
        return [flat_record(result) for result in self.results.values()]


def conduct(
    designer: Designer, design: Design, execution: Execution, command: str, with_report: bool = True
) -> Findings:
    designer.check(design.first_jobs(), runs_here=execution.dask is None)
    plan, jobs = design.plan(command), design.jobs()
    with Runner(execution) as runner:
        runner.folder.store_plan(plan)
        tally = runner.run(execution.own_share(jobs))
    folder = runner.folder
    # Other shards' runs may be there too.
    results = {job.id: result for job in jobs if (result := tally.results.get(job.id) or folder.finished(job.id))}
    for section in design.sections:
        for job in (job for arm in section.arms for job in section.jobs(arm)) if section.reference else ():
            assert section.reference is not None
            reference = results.get(section.reference.with_seed(job.spec.seed).id)
            if reference and job.id in results:
                results[job.id] = folder.with_omega(results[job.id], reference)
    _log_to_tensorboard(execution, [results[run_id] for run_id in tally.results])
    return Findings(plan, results, tally.failures, _report(execution, plan) if results and with_report else None)


def conduct_one(settings: dict[str, Any], execution: Execution, raises: bool) -> Result:
    designer = Designer()
    job = designer.job(settings)
    designer.check([job])
    with Runner(execution, raises=raises) as runner:
        tally = runner.run([job])
    if tally.failures:
        raise ReplayBenchError(tally.failures[job.id])
    result = tally.results[job.id]
    if job.dataset.kind == "puzzles" and (reference := runner.folder.finished(designer.offline_reference(settings).id)):
        result = runner.folder.with_omega(result, reference)
    _log_to_tensorboard(execution, [result])
    return result


def _report(execution: Execution, plan: Plan) -> Path:
    from replaybench.analysis.report import write_report

    # Another command may have put its own plan here in the meantime.
    with held_lock(execution.out / "report"):
        Folder(execution.out).store_plan(plan)
        return write_report(execution.out)


def _log_to_tensorboard(execution: Execution, results: list[Result]) -> None:
    for result in results if execution.tensorboard else ():
        write_events(result, execution.out / "tensorboard")
