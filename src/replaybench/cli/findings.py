"""Printing results."""

import math
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from rich.cells import cell_len

from replaybench.analysis import caveats, tables
from replaybench.analysis.headline import headline
from replaybench.analysis.measures import metric_for
from replaybench.analysis.plan import Plan
from replaybench.analysis.results import Result, holds_losses, matrix_of
from replaybench.analysis.summary import SectionSummary, summarise_tables
from replaybench.analysis.text import printable, single, size
from replaybench.cli.terminal import duration, progress, say, show_table, table_lines
from replaybench.experiments.findings import Findings, Watch


@contextmanager
def watched() -> Iterator[Watch]:
    """Shows the table filling in, and what is known if the user stops it."""
    latest: Findings | None = None

    def describe(width: int | None) -> list[str]:
        assert latest
        plan = latest.plan.early_look(latest.ended)
        begun = [table for table in plan.tables() if Plan(title="", sections=table).run_ids()] or plan.tables()[:1]
        [sections] = summarise_tables(Plan(title="", sections=begun[-1]), latest.results)
        if width is None:
            return [line for section in sections for line in _decided(section)]
        table = _main_table(sections)
        return _fitted(replace(table, columns=[column for column in table.columns if column.spare < 4]), width)

    def watch(findings: Findings) -> None:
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
    for sections in summarise_tables(plan, results):
        has_runs = any(arm.runs for section in sections for arm in section.arms)
        shown = [*map(tables.tuning_table, sections), _main_table(sections) if has_runs else None]
        for table in filter(None, [*shown, *(tables.controls_table(section, compact=True) for section in sections)]):
            print(f"\n{printable(table.title)}", *_fitted(table, width), sep="\n")
            say(f"{table.note} {caveats.basis(sections)}" if table is shown[-1] else table.note)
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


def _fitted(table: tables.TextTable, width: float) -> list[str]:
    """The table's lines, after dropping its least needed columns until it fits the width."""
    columns = list(table.columns)
    while True:
        kept = replace(table, columns=columns)
        lines = table_lines(kept.header, kept.rows, [column.numeric for column in columns])
        least = max(columns, key=lambda column: column.spare)
        if max(map(cell_len, lines)) <= width or not least.spare:
            return lines
        columns.remove(least)


def show_run(result: Result) -> None:
    tasks, metric = result["tasks"], metric_for(None, holds_losses(result))
    rows = [
        [f"{number}: {task['name']}", *(f"{value:.4f}" if metric.is_loss else single(value, metric) for value in row)]
        for number, (task, row) in enumerate(zip(tasks, matrix_of(result), strict=False), start=1)
    ]
    if rows:
        header = [f"{metric.heading} after task", *(f"on {number + 1}" for number in range(len(tasks)))]
        show_table(header, rows, [False] + [True] * len(tasks))
    if result["status"] == "diverged":
        print(f"diverged in task {len(rows) + 1}")
        return
    print()
    show_table([], [[name, f"{value:.4f}"] for name, value in result["metrics"].items()], [False, True])
    if metric.is_loss:
        say(f"The measure is held-out {result['measure']}, so lower is better.")
    cost = result["cost"]
    print(
        f"\ntraining {duration(cost['train_s'])}, of which selection {duration(cost['select_s'])}; "
        f"testing {duration(cost['eval_s'])}; {cost['flops'] / 1e9:,.1f} GFLOPs"
        + (f"; {size(cost['stored_bytes'])} stored" if "stored_bytes" in cost else "")
    )
