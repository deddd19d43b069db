"""Listing what a command would run, and how long it would take."""

from replaybench.analysis.text import counted, printable
from replaybench.cli.terminal import duration, show_table
from replaybench.experiments.design import Design
from replaybench.experiments.designer import Designer
from replaybench.experiments.study import Study
from replaybench.running.estimate import estimated_seconds
from replaybench.running.execution import Execution
from replaybench.running.folder import Folder


def show_study(designer: Designer, study: Study, execution: Execution) -> None:
    """A section whose data set is not here yet is listed all the same."""
    absent = {outline: reason for outline in study.outlines if (reason := outline.why_no_data(designer))}
    if present := [outline for outline in study.outlines if outline not in absent]:
        show_design(designer, study.only(present).design(designer), execution)
    for outline, reason in absent.items():
        print(f"\n{printable(outline.title)}: no estimate, since {reason}")
        show_table(["Arm", "Runs"], [[label, str(len(outline.seeds))] for label in outline.arms], [False, True])


def show_design(designer: Designer, design: Design, execution: Execution) -> None:
    designer.check(design.first_runs())
    own, folder = execution.own_share(design.runs()), Folder(execution.out)
    left = {run.id for run in own if not folder.finished(run.id, execution.save_model, only_look=True)}
    seconds: dict[str, float] = {}
    for section in design.sections:
        rows = []
        for arm in section.arms:
            runs = [run for run in section.runs(arm) if run.id in left]
            each = estimated_seconds(runs[0]) if runs else 0
            seconds |= {run.id: each for run in runs}
            times = [duration(each), duration(each * len(runs))] if runs else ["-", "-"]
            rows.append([arm.label, str(len(section.seeds)), str(len(runs)), *times])
        print(f"\n{printable(section.title)}: seeds {', '.join(map(str, section.seeds))}")
        show_table(["Arm", "Runs", "To do", "Each", "In all"], rows, [False, True, True, True, True])
    width = min(execution.width(own), max(1, len(left)))
    wall = max([sum(seconds.values()) / width, *seconds.values()])
    print(
        f"\n{counted(len(own), 'run')}, {len(left):,} to do: "
        f"about {duration(wall)} on this machine with {counted(width, 'job')}."
    )
