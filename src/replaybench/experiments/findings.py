"""Training a design: the runs, omega, and the report."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replaybench.analysis.plan import Plan, read_plan
from replaybench.analysis.results import Result
from replaybench.analysis.statistics import FEWEST_SEEDS
from replaybench.analysis.tensorboard import write_events
from replaybench.errors import ReplayBenchError
from replaybench.experiments.design import Design
from replaybench.experiments.designer import Designer
from replaybench.files import held_lock
from replaybench.running.execution import Execution
from replaybench.running.folder import Folder
from replaybench.running.judged_run import AnyRun
from replaybench.running.runner import Ended, Runner

log = logging.getLogger("replaybench")


@dataclass
class Findings:
    """`results` includes tuning's runs. `asked` holds the ids of the runs that this command has been given so far."""

    plan: Plan
    results: dict[str, Result] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    asked: set[str] = field(default_factory=set)
    out_of_time: bool = False

    @property
    def ended(self) -> set[str]:
        return self.results.keys() | self.failures.keys()

    def compared(self) -> list[Result]:
        """The results without tuning's, in the plan's order."""
        ids = (run for section in self.plan.sections for arm in section.arms for run in arm.runs)
        return [self.results[run] for run in dict.fromkeys(ids) if run in self.results]

    def failure_lines(self) -> list[str]:
        """A line for each cause, with its runs."""
        by_reason: dict[str, list[str]] = {}
        for run_id, reason in self.failures.items():
            by_reason.setdefault(reason, []).append(run_id)
        return [
            f"{len(runs)} run{'s' * (len(runs) > 1)} failed: {reason} [{', '.join(runs)}]"
            for reason, runs in by_reason.items()
        ]


Watch = Callable[[Findings], None]
# How a race orders its first runs. It gets the results, which grow as runs end, and yields what to train next.
Opening = Callable[[Mapping[str, Result]], Iterable[Sequence[AnyRun]]]


def train_design(
    design: Design, execution: Execution, command: str, watch: Watch | None = None, opening: Opening | None = None
) -> Findings:
    """Tunes, trains, and adds seeds while the design wants them. `watch` is called whenever a run ends."""
    design.refuse_shard(execution.shard)
    findings, folder = Findings(design.plan(command)), Folder(execution.out.absolute())
    _warn_of_added_seeds(findings.plan, folder.path)

    def note(ended: Ended) -> None:
        findings.results |= ended.results
        findings.failures |= ended.failures
        if watch:
            watch(findings)

    def train(runs: Sequence[AnyRun], is_tuning: bool = False, keeps_first_tasks: bool = False) -> None:
        # Which runs are compared is not known until tuning has chosen.
        findings.plan = design.plan(command).early_look(()) if is_tuning else design.plan(command)
        folder.store_plan(findings.plan)
        new = [run for run in runs if run.id not in findings.asked]
        findings.asked |= {run.id for run in new}
        try:
            note(runner.train(new, design.metrics_needed(), note))
            if not keeps_first_tasks:
                runner.forget_first_tasks()
        finally:
            _join_omega(design, findings, folder)

    deadline = time.monotonic() + (math.inf if design.budget is None else design.budget)
    with Runner(execution, deadline) as runner:
        if opening:
            for runs in opening(findings.results):
                train(runs, keeps_first_tasks=True)
        elif trials := design.trial_runs():
            train(trials, is_tuning=True)
            for section in design.sections:
                for arm in section.arms:
                    section.adopt_tuned_settings(arm, findings.results)
        if execution.shard:
            share = execution.runs_of_shard(design.runs())
            log.info("shard %s has %d of the %d runs", execution.shard, len(share), len(design.runs()))
            train(share)
        else:
            block = max(FEWEST_SEEDS, execution.width(design.first_runs()))
            train(design.runs(block))
            while findings.asked <= findings.ended and design.add_seeds(findings.results):
                train(design.runs(block))
    _announce(execution, findings.results.values())
    if execution.shard:  # The tables also show what other shards have finished in this folder.
        others = (run.id for run in design.runs() if run.id not in findings.results)
        findings.results |= {run_id: result for run_id in others if (result := folder.finished(run_id))}
        _join_omega(design, findings, folder)
    if not findings.asked <= findings.ended:
        findings.out_of_time, findings.plan = True, findings.plan.early_look(findings.ended)
        folder.store_plan(findings.plan)
    return findings


def train_one(settings: dict[str, Any], execution: Execution, raises: bool) -> Result:
    designer = Designer()
    run = designer.run_for(settings)
    designer.check([run])
    reference = designer.plain_run(settings, "offline") if run.dataset.kind == "puzzles" else None
    with Runner(execution, raises=raises) as runner:
        ended = runner.train([run])
        runner.forget_first_tasks()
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


def _join_omega(design: Design, findings: Findings, folder: Folder) -> None:
    for run_id, reference_id in design.references().items():
        if run_id in findings.results:
            findings.results[run_id] = folder.with_omega(findings.results[run_id], reference_id)


def _warn_of_added_seeds(plan: Plan, out: Path) -> None:
    with suppress(ReplayBenchError):  # A damaged plan is about to be replaced.
        earlier = [set(arm.runs) for section in (read_plan(out) or plan).sections for arm in section.arms]
        now = [set(arm.runs) for section in plan.sections if not section.sequential for arm in section.arms]
        if sum(any(len(old) > 1 and old < new for old in earlier) for new in now) > 1:
            log.warning("adding seeds until a verdict appears invites false ones; --seeds auto allows for that")


def _announce(execution: Execution, results: Iterable[Result]) -> None:
    diverged = []
    for result in results:
        if execution.tensorboard:
            write_events(result, execution.out / "tensorboard")
        if result["status"] == "diverged":
            diverged.append(result["id"])
    if diverged:
        log.warning("diverged, with a NaN or infinite loss (try a lower lr): %s", ", ".join(diverged))
