"""Printing results."""

import math
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from rich.cells import cell_len

from replaybench.analysis import caveats, tables
from replaybench.analysis.headline import headline
from replaybench.analysis.measures import Metric, metric_for, metrics_of
from replaybench.analysis.plan import Plan
from replaybench.analysis.results import Result, holds_losses, matrix_of
from replaybench.analysis.summary import SectionSummary, summarise_tables
from replaybench.analysis.text import printable, single, size
from replaybench.cli.terminal import duration, progress, say, show_table, table_lines

if TYPE_CHECKING:  # These bring torch, which `report` should not wait for.
    from replaybench.experiments.findings import Findings, Watch


@contextmanager
def watched() -> Iterator["Watch"]:
    """Shows the table as it fills in. If the user interrupts, it prints what is known so far."""
    latest: Findings | None = None

    def describe(width: int | None) -> list[str]:
        assert latest
        plan = latest.plan.early_look(latest.ended)
        begun = [table for table in plan.tables() if Plan(title="", sections=table).run_ids()] or plan.tables()[:1]
        [sections] = summarise_tables(Plan(title="", sections=begun[-1]), latest.results)
        if width is None:
            return [line for section in sections for line in _decided(section)]
        table = _main_table(sections)
        needed = [column for column in table.columns if column.spare < 4]
        return table_lines(_fitted(replace(table, columns=needed), width))

    def watch(findings: "Findings") -> None:
        nonlocal latest
        latest = findings
        advance(len(findings.ended), len(findings.asked))

    try:
        with progress("runs", describe) as advance:
            yield watch
    except KeyboardInterrupt:
        if latest and latest.results:
            print(f"\nKnown so far, from {len(latest.results):,} of {len(latest.asked):,} runs:")
            show_sections(latest.plan.early_look(latest.ended), latest.results)
            sys.stdout.flush()
        raise


def show_sections(plan: Plan, results: Mapping[str, Result]) -> None:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf
    explained: set[str] = set()  # A column is explained only under the first table that has it.
    for sections in summarise_tables(plan, results):
        shown = [tables.tuning_table(section) for section in sections]
        if any(arm.runs for section in sections for arm in section.arms):
            main = _main_table(sections)
            shown.append(replace(main, notes=[*main.notes, caveats.basis(sections)]))
        shown += [tables.controls_table(section, compact=True) for section in sections]
        for table in (_fitted(table, width) for table in shown if table):
            print(f"\n{printable(table.title)}", *table_lines(table), "", sep="\n")
            for note in filter(None, [*(note for note in table.legend if note not in explained), *table.notes]):
                say(note, bullet="- ")
            explained.update(table.legend)
        print()
        for sentence in caveats.cautions(sections):
            say(sentence)
        for section in sections:
            say(f"{section.sweep}: {headline(section)}" if section.sweep else headline(section))


def _decided(section: SectionSummary) -> list[str]:
    return [
        printable(f"  {section.title}: {arm.label} is {arm.comparison.verdict} so far")
        for arm in section.arms
        if arm.comparison and arm.comparison.outcome != "undecided"
    ]


def _main_table(sections: list[SectionSummary]) -> tables.TextTable:
    return tables.sweep_table(sections) or tables.section_table(sections[0], compact=True)


def _fitted(table: tables.TextTable, width: float) -> tables.TextTable:
    """The table without as many of its least needed columns as it must lose to fit the width."""
    while max(map(cell_len, table_lines(table))) > width:
        least = max(table.columns, key=lambda column: column.spare)
        if not least.spare:
            break
        table = replace(table, columns=[column for column in table.columns if column is not least])
    return table


def show_run(result: Result) -> None:
    tasks, on_losses, cost = result["tasks"], holds_losses(result), result["cost"]
    final = metric_for(None, on_losses)
    rows = [
        [f"{number}: {task['name']}", *(_figure(value, final) for value in row)]
        for number, (task, row) in enumerate(zip(tasks, matrix_of(result), strict=False), start=1)
    ]
    if rows:
        say(f"Held-out {result['measure']} on each task. Lower is better." if on_losses else "Accuracy on each task")
        numbers = range(1, len(tasks) + 1)
        show_table(["After learning task", *(f"Task {number}" for number in numbers)], rows, numeric=numbers)
    if result["status"] == "diverged":
        print(f"Training diverged in task {len(rows) + 1}.")
        return
    measured = [metric for metric in metrics_of(on_losses) if metric.name in result["metrics"]]
    rows = [[each.words.capitalize(), _figure(result["metrics"][each.name], each), each.meaning] for each in measured]
    print()
    show_table(["Metric", "Value", "Meaning"], rows, numeric=[1], wrap_at=50)
    print()
    say(
        f"Training did {cost['flops'] / 1e9:,.1f} GFLOPs and took {duration(cost['train_s'])}, of which "
        f"{duration(cost['select_s'])} went on choosing and storing items. Testing took {duration(cost['eval_s'])}."
    )
    if "stored_bytes" in cost:
        say(f"The learner keeps {size(cost['stored_bytes'])} besides its network.")


def _figure(value: float, metric: Metric) -> str:
    return single(value, metric) + "%" * metric.is_share
