"""Printing results."""

import textwrap
from collections.abc import Mapping

from replaybench.analysis import tables
from replaybench.analysis.headline import headline
from replaybench.analysis.plan import Plan
from replaybench.analysis.results import Result
from replaybench.analysis.summary import summarise
from replaybench.analysis.text import printable
from replaybench.cli.terminal import duration, show_table


def show_sections(plan: Plan, results: Mapping[str, Result]) -> None:
    for section in summarise(plan, results):
        for table in (tables.section_table(section, compact=True), tables.controls_table(section, compact=True)):
            if table:
                print(f"\n{printable(table.title)}")
                show_table(table.header, table.rows, [column.numeric for column in table.columns])
                print(textwrap.fill(table.note, 100))
        print("\n" + textwrap.fill(printable(headline(section)), 100, break_on_hyphens=False))


def show_run(result: Result) -> None:
    tasks = result["tasks"]
    rows = [
        [f"{number}: {task['name']}", *(f"{100 * accuracy:.1f}" for accuracy in row)]
        for number, (task, row) in enumerate(zip(tasks, result["accuracy_matrix"], strict=False), start=1)
    ]
    if rows:
        header = ["Accuracy % after task", *(f"on {number + 1}" for number in range(len(tasks)))]
        show_table(header, rows, [False] + [True] * len(tasks))
    if result["status"] == "diverged":
        print(f"diverged in task {len(rows) + 1}")
        return
    print()
    show_table([], [[name, f"{value:.4f}"] for name, value in result["metrics"].items()], [False, True])
    cost = result["cost"]
    print(
        f"\ntraining {duration(cost['train_s'])}, of which selection {duration(cost['select_s'])}; "
        f"testing {duration(cost['eval_s'])}; {cost['flops'] / 1e9:,.1f} GFLOPs"
    )
