"""Listing what a command would run, and how long it would take."""

from dataclasses import replace

from replaybench.analysis.text import counted, printable
from replaybench.cli.terminal import duration, show_table
from replaybench.data.sources import DATA_SETS
from replaybench.errors import ReplayBenchError
from replaybench.experiments.design import Design
from replaybench.experiments.designer import Outline
from replaybench.experiments.procedure import MOST_AUTOMATIC_SEEDS, seed_list
from replaybench.experiments.study import Study
from replaybench.running.execution import Execution
from replaybench.running.folder import Folder, Needs
from replaybench.settings.protocols import with_protocols_data
from replaybench.spec import checked, without_keywords
from replaybench.training.engine.capturable import why_not_captured
from replaybench.training.rehearsal import estimated_seconds
from replaybench.training.run import Run


def show_study(study: Study, execution: Execution) -> None:
    """A section whose data set has not been downloaded is listed without an estimate."""
    absent = {outline: reason for outline in study.outlines if (reason := _why_no_data(study, outline))}
    if present := [outline for outline in study.outlines if outline not in absent]:
        # Times are estimated on this machine, so the runs must work here even if they are meant for a cluster.
        _show_design(study.only(present).checked_design(replace(execution, dask=None)), execution)
    for outline, reason in absent.items():
        print(f"\n{printable(outline.title)}: no estimate, since {reason}")
        show_table(["Arm", "Runs"], [[label, str(len(seed_list(outline.seeds)))] for label in outline.arms], [1])


def _why_no_data(study: Study, outline: Outline) -> str | None:
    """Why a named data set cannot be read, if so. The user's own data is checked later, where a fault is an error."""
    given = checked(without_keywords(with_protocols_data(outline.shared)))
    if (data := given.get("data")) in DATA_SETS:
        try:
            study.designer.maker.dataset(data, given)
        except ReplayBenchError as reason:
            return str(reason)
    return None


def _show_design(design: Design, execution: Execution) -> None:
    share, folder = execution.runs_of_shard([*design.trial_runs(), *design.runs()]), Folder(execution.out)
    metrics = design.metrics_needed()
    needs = {run.id: Needs.of(run, execution.save_model, metrics[run.id]) for run in share}
    left = {run_id for run_id in needs if not folder.suffices(folder.finished(run_id, only_look=True), needs[run_id])}
    seconds: dict[str, float] = {}
    for section in design.sections:
        rows = []
        for arm in section.arms:
            every = [*section.runs(arm), *(run for trial in arm.trials for run in section.trial_runs(trial))]
            runs = [run for run in every if run.id in left and run.id not in seconds]
            each = estimated_seconds(runs[0]) if runs else 0
            seconds |= {run.id: each for run in runs}
            times = [duration(each), duration(each * len(runs))] if runs else ["-", "-"]
            rows.append([arm.label, str(len(every)), str(len(runs)), *times])
        seeds = ", ".join(map(str, section.seeds[: section.count(section.arms[0])]))
        more = f", then up to {MOST_AUTOMATIC_SEEDS} for undecided arms (not in this estimate)" * section.automatic
        print(f"\n{printable(section.title)}: seeds {seeds}{more}")
        show_table(["Arm", "Runs", "To do", "Time for each", "Time for all"], rows, numeric=range(1, 5))
        for arm in section.arms:
            if arm.run.spec.engine == "graph" and (reason := why_not_captured(arm.run)):
                print(printable(f"{arm.label} goes a step at a time: {reason}."))
    width = min(execution.width(share), max(1, len(left)))
    wall = max([sum(seconds.values()) / width, *seconds.values()])
    print(
        f"\n{counted(len(share), 'run')}, {len(left):,} to do: "
        f"about {duration(wall)} on this machine with {counted(width, 'job')}."
    )
    pending = [run for run in share if isinstance(run, Run) and run.id in left]
    for model, family in {run.spec.model: run.family for run in pending}.items():
        if work := family.work_before([run for run in pending if run.spec.model == model]):
            print(f"That leaves out {work}, which come first and are then cached.")
    if any(arm.run.spec.engine == "graph" for section in design.sections for arm in section.arms):
        print("These estimates are for plain steps. They do not allow for what the graph engine saves.")
